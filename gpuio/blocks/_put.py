"""The work of a put.

It first *captures* its new blocks: it writes them from the rows to the first tier, and to the next
ones too until a tier has had room for them all. The rows are then free, and the blocks are copied
from that tier to those below it. They stay pinned until then, so a slow disk fills the first tier
and no other memory, and later puts wait with their rows.
"""

import functools
import itertools

import numpy as np
from numpy.typing import NDArray

from gpuio._core import Checksums, Operation, OperationGroup, io_ops
from gpuio.blocks._block_memory import BlockMemory
from gpuio.blocks._contents import StoreContents
from gpuio.blocks._format import RECORD, Digests, Integers, Records, are_all, checksums_of, is_any
from gpuio.blocks._requests import CAPTURED, PutOp
from gpuio.blocks._tier import TIER_ERRORS, Tier
from gpuio.blocks._writer import Draft, copy_blocks, fill
from gpuio.transports import Transfer


class Put:
    """Within it, a block is known by its *place* among the call's keys."""

    def __init__(
        self, op: PutOp, contents: StoreContents, digests: Digests, memory: BlockMemory
    ) -> None:
        self._op, self._contents, self._digests, self._memory = op, contents, digests, memory
        self._lease = contents.lease(digests)
        self._is_stored = np.zeros(len(digests), np.bool_)
        self._own: Integers = np.zeros(0, np.int64)
        """The blocks that this put has last made pending."""
        self._failure: Exception | None = None

    async def run(self) -> int:
        """Return how many new blocks were stored. A tier that fails does not stop the others."""
        op, contents = self._op, self._contents
        with self._lease:
            await self._capture_all()
            op.parts.set_result(CAPTURED, None)
            op.reset_priority()
            # This includes old blocks, whose own put may have ended before a lower tier had them.
            for source, tier in itertools.combinations(contents.tiers, 2):
                try:
                    await copy_blocks(op, self._lease, source, tier, self._digests)
                except TIER_ERRORS as error:
                    self._note_failure(tier, error)
        self._raise_any_failure()
        return int(np.count_nonzero(self._is_stored))

    async def _capture_all(self) -> None:
        op, contents = self._op, self._contents
        places = np.arange(len(self._digests))
        try:
            # The blocks are pending from the call on, though the rows may not be ready.
            self._announce(places)
            await io_ops.follow_streams(op)
            while places.size:
                await contents.refresh(op)
                own, places = self._announce(places)
                if own.size:
                    await self._capture(own)
                    self._withdraw(own[~self._is_stored[own]])
                # Other puts have the rest. If one of them is cancelled, this put takes over.
                for digest in self._digests[places].tolist():
                    await contents.wait_for_put(op, digest)
        except Exception:
            self._withdraw(np.arange(len(self._digests)))
            raise
        if not is_any(self._is_stored):
            self._raise_any_failure()

    def _announce(self, places: Integers) -> tuple[Integers, Integers]:
        """Make the absent blocks pending. Return those, and the ones that other puts have."""
        places, pending = self._without_present(places), self._contents.pending
        places = places[~self._lease.were_removed(self._digests[places])]
        if places.tobytes() == self._own.tobytes():
            return places, places[:0]
        digests = self._digests[places].tolist()
        all_own = dict.fromkeys(digests, self._op)
        if len(all_own) == len(places) and pending.keys().isdisjoint(all_own.keys()):
            pending.update(all_own)
            self._own = places
            return places, places[:0]
        # Of the places that have one digest, the first is kept.
        new = dict(zip(digests[::-1], places[::-1].tolist(), strict=True))
        taken = [
            each for each in filter(pending.__contains__, new) if pending[each] is not self._op
        ]
        others = np.sort(np.fromiter(map(new.pop, taken), np.int64, len(taken)))
        pending.update(dict.fromkeys(new, self._op))
        self._own = np.sort(np.fromiter(new.values(), np.int64, len(new)))
        return self._own, others

    def _withdraw(self, places: Integers) -> None:
        """Make blocks no longer pending, and wake whoever waits for them."""
        op, pending = self._op, self._contents.pending
        for digest in self._digests[places].tolist() if pending else ():
            if pending.get(digest) is op:
                del pending[digest]
        op.wake_watchers()

    def _without_present(self, places: Integers) -> Integers:
        """Pin the blocks that are present, so that the new ones do not evict their own prefix."""
        is_present, digests = np.zeros(len(places), np.bool_), self._digests[places]
        for tier in self._contents.tiers:
            is_present[self._lease.pin(tier, digests)[0]] = True
        self._withdraw(places[is_present])
        return places[~is_present]

    async def _capture(self, places: Integers) -> None:
        """Write the blocks from their rows to one tier after another, until one has them all."""
        digests = self._digests[places]
        for tier in self._contents.tiers:
            write_batch = functools.partial(self._write_batch, tier, places)
            try:
                await fill(self._op, tier, len(places), tier.blocks_per_write(), write_batch)
            except TIER_ERRORS as error:
                self._note_failure(tier, error)
            if are_all((tier.find(digests.tobytes()) >= 0) | self._lease.were_removed(digests)):
                return

    async def _write_batch(self, tier: Tier, places: Integers, op: Operation, batch: slice) -> int:
        places, format_ = places[batch], self._contents.format
        memory = self._memory.select(places)
        blocks = np.zeros(len(places), RECORD)
        blocks["digest"] = self._digests[places]
        blocks["nbytes"] = memory.block_bytes() + format_.trailer_bytes

        async def write(new: Records) -> None:
            await _write_rows(op, tier, new, memory.select(slice(len(new))))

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


async def _write_rows(op: Operation, tier: Tier, new: Records, memory: BlockMemory) -> None:
    """Write blocks and their trailers to the slots that the records name. Set their checksums."""
    offsets, format_ = tier.offsets_of(new), tier.format

    async def finish(crcs: Checksums, unwritten: list[Transfer]) -> None:
        new["checksum"] = checksums_of(new["digest"], crcs)
        if format_.trailer_bytes:
            trailers = crcs if tier.has_zero_padding else _padded(crcs, format_.trailer_bytes)
            starts = offsets + format_.block_bytes
            unwritten += BlockMemory.of_rows(trailers).transfers(True, starts)
        if unwritten:
            await tier.write(op, new, unwritten)

    if tier.needs_checksums_first:
        await finish(await memory.crcs(op), memory.transfers(True, offsets))
    elif memory.is_on_host():
        await tier.write(op, new, rows := memory.transfers(True, offsets, with_crcs=True))
        await finish(await memory.crcs(op, rows), [])
    else:  # The checksums are computed and written while the rows are on the bus.
        async with OperationGroup(op, tier.operations) as group:
            group.start(op.verb, (), tier.write, new, memory.transfers(True, offsets))
            await finish(await memory.crcs(op), [])


def _padded(crcs: Checksums, nbytes: int) -> NDArray[np.uint8]:
    trailers = np.zeros((len(crcs), nbytes), np.uint8)
    trailers[:, : crcs[0].nbytes] = crcs.view(np.uint8)
    return trailers
