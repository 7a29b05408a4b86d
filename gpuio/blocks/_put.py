"""The work of a put.

It first *captures* its new blocks: it writes them from the rows to the first tier, and to the next
ones too until a tier has had room for them all. The rows are then free, and the blocks are copied
from that tier to those below it. They stay pinned until then, so a slow disk fills the first tier
and no other memory, and later puts wait with their rows.
"""

import functools

import numpy as np

from gpuio._core import Checksums, Operation, io_ops
from gpuio.blocks._block_memory import BlockMemory
from gpuio.blocks._contents import StoreContents
from gpuio.blocks._format import RECORD, Digests, Integers, Records, checksums_of
from gpuio.blocks._requests import CAPTURED, PutOp
from gpuio.blocks._tier import TIER_ERRORS, Tier
from gpuio.blocks._writer import Draft, copy_blocks, fill


class Put:
    """Within it, a block is known by its *place* among the call's keys."""

    def __init__(
        self, op: PutOp, contents: StoreContents, digests: Digests, memory: BlockMemory
    ) -> None:
        self._op, self._contents, self._digests, self._memory = op, contents, digests, memory
        self._lease = contents.lease(digests)
        self._is_stored = np.zeros(len(digests), np.bool_)
        self._failure: Exception | None = None

    async def run(self) -> int:
        """Return how many new blocks were stored. A tier that fails does not stop the others."""
        op, contents = self._op, self._contents
        with self._lease:
            captured = await self._capture_all()
            op.parts.set_result(CAPTURED, None)
            for number, places in captured:
                source = contents.tiers[number]
                _, blocks = self._lease.pin(source, self._digests[places])
                for tier in contents.tiers[number + 1 :]:
                    try:
                        await copy_blocks(op, self._lease, source, blocks, tier)
                    except TIER_ERRORS as error:
                        self._note_failure(tier, error)
        self._raise_any_failure()
        return int(self._is_stored.sum())

    async def _capture_all(self) -> list[tuple[int, Integers]]:
        """Return the places of the captured blocks, with the number of the tier that has them."""
        op, contents, captured = self._op, self._contents, []
        places = np.arange(len(self._digests))
        while True:
            own, places = self._announce(places)
            try:
                await io_ops.follow_streams(op)
                if own.size:
                    await contents.refresh(op)
                    if (new := self._without_present(own)).size:
                        captured.append((await self._capture(new), new))
            finally:
                self._withdraw(own)
            if not places.size:
                break
            # Other puts have these blocks. If one of them is cancelled, this put takes over.
            for digest in self._digests[places].tolist():
                await contents.wait_for_put(op, digest)
        if not self._is_stored.any():
            self._raise_any_failure()
        return captured

    def _announce(self, places: Integers) -> tuple[Integers, Integers]:
        """Make the absent blocks pending. Return those, and the ones that other puts have."""
        places, pending = self._without_present(places), self._contents.pending
        places = places[~self._lease.were_removed(self._digests[places])]
        own, others = [], []
        for place, digest in zip(places.tolist(), self._digests[places].tolist(), strict=True):
            if digest not in pending:
                pending[digest] = self._op
                own.append(place)
            elif pending[digest] is not self._op:
                others.append(place)
        return np.array(own, np.int64), np.array(others, np.int64)

    def _withdraw(self, places: Integers) -> None:
        """Make blocks no longer pending, and wake whoever waits for them."""
        op, pending = self._op, self._contents.pending
        for digest in self._digests[places].tolist() if pending else ():
            if pending.get(digest) is op:
                del pending[digest]
        op.wake_watchers()

    def _without_present(self, places: Integers) -> Integers:
        """Pin the blocks that are present, so that the new ones do not evict their own prefix."""
        is_absent = np.ones(len(places), np.bool_)
        for tier in self._contents.tiers:
            is_absent[self._lease.pin(tier, self._digests[places])[0]] = False
        self._withdraw(places[~is_absent])
        return places[is_absent]

    async def _capture(self, places: Integers) -> int:
        """Write the blocks from their rows. Return the number of the last tier that was tried."""
        digests = self._digests[places]
        for number, tier in enumerate(self._contents.tiers):
            write_batch = functools.partial(self._write_batch, tier, places)
            try:
                await fill(self._op, tier, len(places), tier.blocks_per_write(), write_batch)
            except TIER_ERRORS as error:
                self._note_failure(tier, error)
            if ((tier.find(digests.tobytes()) >= 0) | self._lease.were_removed(digests)).all():
                return number
        return len(self._contents.tiers) - 1

    async def _write_batch(self, tier: Tier, places: Integers, op: Operation, batch: slice) -> int:
        places, format_ = places[batch], self._contents.format
        memory = self._memory.select(places)
        blocks = np.zeros(len(places), RECORD)
        blocks["digest"] = self._digests[places]
        blocks["nbytes"] = memory.sizes.sum(axis=1) + format_.trailer_bytes

        async def write(new: Records) -> None:
            some, offsets = memory.select(slice(len(new))), tier.offsets_of(new)
            crcs = await some.crcs(op)
            new["checksum"] = checksums_of(new["digest"], crcs)
            transfers = some.transfers(True, offsets)
            if format_.trailer_bytes:
                trailers = _trailers_of(crcs, format_.trailer_bytes)
                transfers += trailers.transfers(True, offsets + format_.block_bytes)
            await tier.write(op, new, transfers)

        async with Draft(op, self._lease) as draft:
            written = places[: len(await draft.write(tier, blocks, write))]
            await draft.commit()
        self._is_stored[written] = True
        self._withdraw(written)
        return len(written)

    def _note_failure(self, tier: Tier, error: Exception) -> None:
        tier.note_error(self._op, error)
        if not self._failure:
            self._failure, self._op.source = error, tier.name

    def _raise_any_failure(self) -> None:
        if self._failure:
            try:
                raise self._failure
            finally:
                self._failure = None


def _trailers_of(crcs: Checksums, nbytes: int) -> BlockMemory:
    trailers = np.zeros((len(crcs), nbytes), np.uint8)
    trailers[:, : crcs[0].nbytes] = crcs.view(np.uint8)
    return BlockMemory.of_rows(trailers)
