"""The work of a get.

It goes in rounds. Each round finds the blocks in the first tier that has them, and reads them in
batches. A block counts as restored once its rows have the right checksum. Another round follows if
a damaged block has a copy in a lower tier, or if a put has captured more of the blocks.
"""

import errno
import functools
import math
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

import numpy as np

from gpuio._base.errors import DeadlineError, ShortReadError
from gpuio._core import Operation, OperationGroup, io_ops
from gpuio.blocks._block_memory import BlockMemory
from gpuio.blocks._contents import StoreContents
from gpuio.blocks._format import Digests, Flags, Integers, Records, are_all, checksums_of, is_any
from gpuio.blocks._requests import GetOp
from gpuio.blocks._tier import BATCH_BYTES, TIER_ERRORS, Tier
from gpuio.blocks._writer import BATCHES_PER_TURN, Draft, copy_blocks
from gpuio.transports import Transfer

WINDOW_BYTES = 4 * BATCH_BYTES
MAX_BATCHES = 32
"""A get has at most so many bytes and so many batches in flight."""
DEADLINE_BATCHES = 8
"""A get with a deadline has at least so many batches, since only whole batches count."""
LAST_BATCH_BYTES = BATCH_BYTES // 4
"""A long get into a GPU ends with a batch of at most this size."""
MIN_GROUP_BYTES = 2 << 20
"""Layers are read in groups, if each would make a smaller transfer than this."""
DAMAGE_ERRNOS = errno.EIO, errno.ENOENT, errno.ESTALE, errno.EBADMSG, errno.EUCLEAN


class BlockBatch(NamedTuple):
    """Some pinned blocks of one tier."""

    tier_number: int
    places: Integers
    """Where their keys are among the call's."""
    blocks: Records


class BatchRead(NamedTuple):
    """The result of reading a batch."""

    is_read: Flags
    """Which blocks could be read."""
    transfers: list[Transfer]
    """The transfers that read them all, or none if the batch had to be read in parts."""


Job = tuple[int, Callable[[Operation], Awaitable[None]]]
"""How many bytes a child will move, and its coroutine function."""


class Get:
    """Reads whole blocks. Those of a slow tier are promoted to memory on their way to the rows.

    Other tiers get them in the background, since a write there may wait for a disk or a process.
    """

    def __init__(
        self,
        op: GetOp,
        contents: StoreContents,
        digests: Digests,
        memory: BlockMemory,
        skips_misses: bool,
    ) -> None:
        self._op, self._contents, self._digests, self._memory = op, contents, digests, memory
        self._tiers, self._format = contents.tiers, contents.format
        self._skips_misses = skips_misses
        self._sizes = memory.block_bytes().tobytes() if self._format.layer_count == 1 else None
        """Where blocks may differ in size, a buffer of another length gets no hit."""
        self._lease = contents.lease(digests)
        self._is_done = np.zeros(len(digests), np.bool_)
        self._found_in = np.zeros(len(digests), np.int64)
        self._has_failed = np.zeros((len(self._tiers), len(digests)), np.bool_)
        """For each tier and place, whether the block is not to be looked for there again."""

    async def run(self) -> int:
        op = self._op
        with self._lease:
            try:
                await io_ops.follow_streams(op)
                await self._restore()
            except DeadlineError:
                if op.is_stalled:
                    raise
        op.restored = self._counted(self._is_done)
        hits = np.bincount(self._found_in[op.restored], minlength=len(self._tiers)).tolist()
        count, left = sum(hits), len(self._digests)
        for tier, found in zip(self._tiers, hits, strict=True):
            left -= found
            tier.counts["hits"] += found
            tier.counts["misses"] += left
        if any(hits[1:]):
            self._promote_later(hits)
        names = [name for name in map(str, range(op.layer_count)) if name not in op.parts.results]
        op.parts.set_results(names, [count] * len(names))
        return count

    async def _restore(self) -> None:
        while True:
            batches = self._cut(await self._locate(), self._blocks_per_batch)
            await self._read_batches(batches)
            # Two processes would deadlock if each one's get waited for a put, and each put waited
            # for the other's get.
            self._lease.end_reading()
            if are_all(self._is_done) or not await self._wait_for_more(for_all=False):
                return

    def _counted(self, flags: Flags) -> Flags:
        return flags if self._skips_misses or are_all(flags) else np.logical_and.accumulate(flags)

    # Promoting them

    def _is_on_the_way(self, tier: Tier) -> bool:
        return bool(tier.address)

    def _on_the_way_from(self, tier_number: int) -> list[Tier]:
        return list(filter(self._is_on_the_way, reversed(self._tiers[:tier_number])))

    def _promote_later(self, hits: list[int]) -> None:
        for number, tier in enumerate(self._tiers):
            if any(hits[number + 1 :]) and not self._is_on_the_way(tier):
                digests = self._digests[self._op.restored & (self._found_in > number)]
                tier.start_in_background("promote", functools.partial(self._promote, tier, digests))

    async def _promote(self, tier: Tier, digests: Digests, op: Operation) -> None:
        with self._contents.lease(self._digests) as lease:
            lease.pin(tier, self._digests)  # The blocks must not evict their own prefix.
            for source in self._tiers:
                if source is not tier:
                    await copy_blocks(op, lease, source, tier, digests)

    # Finding the blocks

    async def _locate(self) -> list[BlockBatch]:
        """Pin the blocks that are still needed, and return a batch for each tier that has any."""
        is_found, batches = self._is_done.copy(), []
        for number, tier in enumerate(self._tiers):
            if are_all(skipped := is_found | self._has_failed[number]):
                continue
            try:
                places, blocks = await self._lease.pin_to_read(
                    self._op, tier, skipped.tobytes(), self._sizes
                )
            except TIER_ERRORS as error:
                tier.note_error(self._op, error)
                self._has_failed[number] = True
                continue
            if places.size:
                is_found[places], self._found_in[places] = True, number
                batches.append(BlockBatch(number, places, blocks))

        if not are_all(is_found):
            is_found = self._counted(is_found)
            batches = [
                BlockBatch(number, places[is_used], blocks[is_used])
                for number, places, blocks in batches
                if (is_used := is_found[places]).any()
            ]
        # This comes before any promotion, so a block must be hit in a tier to be protected there.
        hit = self._digests[is_found & ~self._is_done].tobytes()
        for tier in self._tiers:
            tier.touch(hit, is_hit=True)
        return batches

    async def _wait_for_more(self, for_all: bool) -> bool:
        """Wait for puts until more blocks, or all, can be read. Return whether any can."""
        contents, packed = self._contents, self._digests.tobytes()
        while True:
            is_there = self._is_done.copy()
            for tier, has_failed in zip(self._tiers, self._has_failed, strict=True):
                places, _ = tier.index.find_wanted(packed, has_failed.tobytes(), self._sizes)
                is_there[np.frombuffer(places, np.int64)] = True
            has_more = bool((self._counted(is_there) & ~self._is_done).any())
            absent = self._digests[~is_there][: None if self._skips_misses else 1]
            awaited = next(filter(contents.pending.__contains__, absent.tolist()), None)
            if awaited is None or (has_more and not for_all):
                return has_more
            await contents.wait_for_put(self._op, awaited)

    def _blocks_per_batch(self, tier_number: int) -> int:
        most = self._tiers[tier_number].blocks_per_read(
            self._format.slot_bytes, self._format.layer_count
        )
        if self._op.deadline < math.inf:
            most = min(most, -(-len(self._digests) // DEADLINE_BATCHES))
        return min(
            [most, *(faster.blocks_per_write() for faster in self._on_the_way_from(tier_number))]
        )

    @staticmethod
    def _cut(found: list[BlockBatch], size_for: Callable[[int], int]) -> list[BlockBatch]:
        """Cut each tier's blocks into batches, and put those in the order of the keys."""
        batches = [
            BlockBatch(number, places[start : start + size], blocks[start : start + size])
            for number, places, blocks in found
            for size in [size_for(number)]
            for start in range(0, len(places), size)
        ]
        return sorted(batches, key=lambda batch: batch.places.item(0)) if found[1:] else batches

    def _shorten_last(self, batches: list[BlockBatch]) -> None:
        """Halve the last batch until it is short, since the bus is idle during its checksum."""
        most = max(LAST_BATCH_BYTES // self._format.slot_bytes, 1)
        while (count := len(batches[-1].places)) > most:
            number, places, blocks = batches.pop()
            for half in slice(count // 2), slice(count // 2, None):
                batches.append(BlockBatch(number, places[half], blocks[half]))

    # Reading them

    async def _read_batches(self, batches: list[BlockBatch]) -> None:
        if len(batches) == 1:  # Most gets are this short, and need no child for their batch.
            await self._read_whole(batches[0], self._op)
            return
        if batches and not self._memory.is_on_host():
            self._shorten_last(batches)
        slot_bytes = self._format.slot_bytes
        await self._run_jobs(
            (len(each.blocks) * slot_bytes, functools.partial(self._read_whole, each))
            for each in batches
        )

    async def _run_jobs(self, jobs: Iterable[Job]) -> None:
        op = self._op
        async with OperationGroup(op, op.inflight) as group:
            for number, (nbytes, function) in enumerate(jobs):
                await group.wait(leave=min(max(WINDOW_BYTES // nbytes, 2), MAX_BATCHES) - 1)
                if number and not number % BATCHES_PER_TURN:
                    await op.next_turn()
                group.start("get", (), function)  # type: ignore[arg-type]

    async def _read_whole(self, batch: BlockBatch, op: Operation) -> None:
        memory = self._memory.select(batch.places)
        tier, blocks = self._tiers[batch.tier_number], batch.blocks
        async with Draft(op, self._lease) as draft:
            # The slow tier is read only once, since the rows are filled from the promoted copy.
            for faster in self._on_the_way_from(batch.tier_number):
                try:
                    copies = await draft.copy(tier, blocks, faster)
                except TIER_ERRORS as error:
                    faster.note_error(op, error)
                    continue
                if len(copies) == len(blocks):
                    tier, blocks = faster, copies
            if not (read := await self._try_read(op, batch, tier, blocks, memory)):
                return
            crcs = await memory.crcs(op, read.transfers)
            is_good = read.is_read & (checksums_of(blocks["digest"], crcs) == blocks["checksum"])
            self._is_done[batch.places[is_good]] = True
            self._drop(batch, ~is_good)
            try:
                await draft.commit(is_good)
            except TIER_ERRORS as error:
                tier.note_error(op, error)

    async def _try_read(
        self,
        op: Operation,
        batch: BlockBatch,
        tier: Tier,
        blocks: Records,
        memory: BlockMemory,
        start: int = 0,
    ) -> BatchRead | None:
        """Return None if the tier fails for another cause than damage."""
        try:
            return await _read_around_damage(op, tier, blocks, memory, start)
        except TIER_ERRORS as error:
            tier.note_error(op, error)
            self._has_failed[batch.tier_number, batch.places] = True
            return None

    def _drop(self, batch: BlockBatch, is_bad: Flags) -> None:
        if is_any(is_bad):
            tier = self._tiers[batch.tier_number]
            self._has_failed[batch.tier_number, batch.places[is_bad]] = True
            tier.counts["dropped"] += int(is_bad.sum())
            tier.forget(batch.blocks[is_bad])


class GetByLayer(Get):
    """Reads the first layers of all blocks before the next ones, in a single round.

    It verifies each layer against the blocks' trailers, and promotes in the background afterwards.
    """

    def _is_on_the_way(self, tier: Tier) -> bool:
        return False

    async def _restore(self) -> None:
        op, format_ = self._op, self._format
        await self._contents.refresh(op)
        await self._wait_for_more(for_all=True)
        if not (found := await self._locate()):
            return
        count = len(self._digests)
        self._crcs = np.zeros((count, format_.layer_count), np.uint32)
        self._is_sound = np.zeros(count, np.bool_)
        """Whether nothing has been found wrong with the block so far."""
        self._layers_read = np.zeros(count, np.int64)
        trailer_bytes = self._crcs[0].nbytes
        batches = self._cut(found, lambda n: self._tiers[n].blocks_per_read(trailer_bytes, 1))
        await self._run_jobs((1, functools.partial(self._read_trailers, each)) for each in batches)

        tiers = [self._tiers[each.tier_number] for each in found]
        row_bytes = -(-format_.block_bytes // format_.layer_count)
        at_once = min(sum(len(each.places) for each in found), *(each.max_blocks for each in tiers))
        width = min(max(MIN_GROUP_BYTES // (at_once * row_bytes), 1), format_.layer_count)
        batches = self._cut(
            found, lambda n: self._tiers[n].blocks_per_read(width * row_bytes, width)
        )
        groups = [slice(first, first + width) for first in range(0, format_.layer_count, width)]
        self._unfinished = {layers.start: len(batches) for layers in groups}
        """By its first layer, how many batches each group that is not yet reported lacks."""
        await self._run_jobs(
            (
                len(batch.places) * width * row_bytes,
                functools.partial(self._read_layers, batch, layers),
            )
            for layers in groups
            for batch in batches
        )

    async def _read_trailers(self, batch: BlockBatch, op: Operation) -> None:
        number, places, blocks = batch
        crcs = self._crcs[places]
        memory, start = BlockMemory.of_rows(crcs), self._format.block_bytes
        if read := await self._try_read(op, batch, self._tiers[number], blocks, memory, start):
            is_good = read.is_read & (checksums_of(blocks["digest"], crcs) == blocks["checksum"])
            self._crcs[places], self._is_sound[places] = crcs, is_good
            self._drop(batch, ~is_good)

    async def _read_layers(self, batch: BlockBatch, layers: slice, op: Operation) -> None:
        is_needed = self._counted(self._is_sound)[batch.places]
        number, places, blocks = batch.tier_number, batch.places[is_needed], batch.blocks[is_needed]
        if places.size:
            batch, memory = BlockBatch(number, places, blocks), self._memory.select(places, layers)
            if not (read := await self._try_read(op, batch, self._tiers[number], blocks, memory)):
                self._is_sound[places] = False
            else:
                crcs = await memory.crcs(op, read.transfers)
                is_good = read.is_read & (crcs == self._crcs[places, layers]).all(axis=1)
                self._drop(batch, ~is_good & self._is_sound[places])
                self._is_sound[places] &= is_good
                self._layers_read[places] += len(memory.starts)
                is_whole = self._layers_read[places] == self._format.layer_count
                self._is_done[places] = is_whole & self._is_sound[places]
        self._unfinished[layers.start] -= 1
        self._report(layers.stop - layers.start)

    def _report(self, width: int) -> None:
        """Tell the application of each group that has arrived, if all before it have too."""
        while self._unfinished and not self._unfinished[first := next(iter(self._unfinished))]:
            del self._unfinished[first]
            names = list(map(str, range(first, min(first + width, self._format.layer_count))))
            count = int(self._counted(self._is_sound).sum())
            self._op.parts.set_results(names, [count] * len(names))


async def _read_around_damage(
    op: Operation, tier: Tier, blocks: Records, memory: BlockMemory, start: int
) -> BatchRead:
    """Read blocks from their byte `start` on, and narrow any damage down to single blocks."""
    transfers = memory.transfers(False, tier.offsets_of(blocks) + start, with_crcs=True)
    try:
        await tier.read(op, blocks, transfers)
        return BatchRead(np.ones(len(blocks), np.bool_), transfers)
    except (OSError, ShortReadError) as error:
        if isinstance(error, OSError) and error.errno not in DAMAGE_ERRNOS:
            raise
    if len(blocks) == 1:
        return BatchRead(np.zeros(1, np.bool_), [])
    await op.next_turn()
    halves = slice(len(blocks) // 2), slice(len(blocks) // 2, None)
    reads = [
        await _read_around_damage(op, tier, blocks[h], memory.select(h), start) for h in halves
    ]
    return BatchRead(np.concatenate([each.is_read for each in reads]), [])
