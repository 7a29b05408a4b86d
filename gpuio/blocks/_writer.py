"""Writes new blocks to a tier, from the application's memory or from another tier."""

import contextlib
import functools
from collections.abc import Awaitable, Callable
from typing import Self

import numpy as np

from gpuio._core import Operation, OperationGroup, WaitingFor
from gpuio.blocks._block_memory import BlockMemory
from gpuio.blocks._format import DIGEST, FREE, PROBATION, Digests, Flags, Records, slots_of
from gpuio.blocks._lease import Lease
from gpuio.blocks._requests import PutOp
from gpuio.blocks._tier import FULL_ERRNOS, TIER_ERRORS, Tier
from gpuio.device import Pages

BATCHES_PER_TURN = 2

Write = Callable[[Records], Awaitable[None]]
"""Writes the first blocks of a batch to the slots that these records name."""


class Draft:
    """One batch of blocks that are written to tiers, and cannot be found until `commit`.

    It is an async context manager, whose end frees the slots that were not committed.
    """

    def __init__(self, op: Operation, lease: Lease) -> None:
        self._op, self._lease = op, lease
        self._written: list[tuple[Tier, Records]] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        while self._written and kind is not GeneratorExit:
            await self._abandon(*self._written.pop())

    async def write(self, tier: Tier, blocks: Records, write: Write) -> Records:
        """Write as many of the leading blocks as there is room for. Return their new records."""
        while True:
            limit = tier.index.limit
            if not (old := await tier.claim(self._op, len(blocks))).size:
                return blocks[:0]
            new = blocks[: len(old)].copy()
            new["slot"] = old["slot"]
            if await self._try_to_write(tier, new, write):
                return new
            if tier.index.limit >= limit:  # Even slots that had space before get none now.
                return blocks[:0]

    async def copy(self, source: Tier, blocks: Records, tier: Tier) -> Records:
        """Do as `write` does, with blocks that are pinned in another tier."""
        return await self.write(tier, blocks, functools.partial(self._copy, source, blocks, tier))

    async def commit(self, is_good: Flags | None = None) -> None:
        """Let the blocks be found, unless they are bad, were removed, or are there already."""
        lease = self._lease
        while self._written:
            tier, records = self._written.pop()
            digests, removal_count = records["digest"], len(lease.removals)
            is_kept = ~lease.were_removed(digests) & (tier.find(digests.tobytes()) < 0)
            if is_good is not None:
                is_kept &= is_good[: len(records)]
            records["state"] = np.where(is_kept, PROBATION, FREE)
            records["stamp"] = tier.index.clock + np.arange(len(records), 0, -1)
            await tier.settle(self._op, records)
            if len(lease.removals) > removal_count:
                late = digests[lease.were_removed(digests)].tobytes()
                await tier.remove(self._op, late, tier.forget_digests(late))

    async def _try_to_write(self, tier: Tier, new: Records, write: Write) -> bool:
        """Return False if the disk is full. The tier then uses fewer slots, and so evicts."""
        try:
            await write(new)
        except Exception as error:
            try:
                if not (isinstance(error, OSError) and error.errno in FULL_ERRNOS):
                    raise
                await tier.shrink(self._op, new)
                return False
            finally:
                await self._abandon(tier, new)
                tier.index.unpin(slots_of(new))
        self._lease.adopt_pins(tier, slots_of(new))
        self._written.append((tier, new))
        return True

    async def _abandon(self, tier: Tier, records: Records) -> None:
        records["state"], records["stamp"] = FREE, 1
        with contextlib.suppress(*TIER_ERRORS):  # The claims then last until the store closes.
            await tier.settle(self._op, records)

    async def _copy(self, source: Tier, blocks: Records, tier: Tier, new: Records) -> None:
        """Copy the stored bytes as they are. A get verifies them where they end."""
        op, old = self._op, blocks[: len(new)]
        # The size comes from a file that others may write, and must not lead past the slot.
        sizes = np.clip(new["nbytes"].astype(np.int64), 1, slot_bytes := tier.format.slot_bytes)
        if source.address:
            memory = BlockMemory.of_runs(
                source.address + source.offsets_of(old), sizes, source.keep
            )
        elif tier.address:
            memory = BlockMemory.of_runs(tier.address + tier.offsets_of(new), sizes, tier.keep)
        else:
            pages = Pages(len(new) * slot_bytes)
            addresses = pages.address + np.arange(len(new)) * slot_bytes
            memory = BlockMemory.of_runs(addresses, sizes, pages)
        if not source.address:
            try:
                await source.read(op, old, memory.transfers(False, source.offsets_of(old)))
            except TIER_ERRORS as error:
                source.note_error(op, error)
                raise
        if source.address or not tier.address:
            await tier.write(op, new, memory.transfers(True, tier.offsets_of(new)))
        else:
            tier.counts["written_bytes"] += int(sizes.sum())


async def fill(
    op: Operation,
    tier: Tier,
    count: int,
    step: int,
    write_batch: Callable[[Operation, slice], Awaitable[int]],
) -> None:
    """Write `count` blocks in batches of `step`, in order, until the tier has no more room.

    Each batch has a child, in which `write_batch` returns how many blocks it has written.
    """
    is_full = False

    async def run(child: Operation, batch: slice, release: Callable[[], None]) -> None:
        nonlocal is_full
        try:
            if await write_batch(child, batch) < batch.stop - batch.start:
                is_full = True
        finally:
            release()

    async with OperationGroup(op, tier.operations) as group:
        promote_children = functools.partial(group.promote, group.children)
        for number, start in enumerate(range(0, count, step), 1):
            while group.children and group.children[0].is_complete:
                await group.wait_for_oldest()
            if isinstance(op, PutOp):
                op.reset_priority()
            batch = slice(start, min(start + step, count))
            nbytes = (batch.stop - start) * tier.format.slot_bytes
            release = await tier.budget.acquire(op, nbytes, promote_children)
            if is_full:
                release()
                break
            group.start(op.verb, (), run, batch, release, source=tier.name)
            if not number % BATCHES_PER_TURN:
                await op.next_turn()


async def copy_blocks(
    op: Operation, lease: Lease, source: Tier, tier: Tier, digests: Digests
) -> None:
    """Copy to a tier those of the blocks that it lacks, and that `source` has.

    A block that another operation is copying there is waited for, and not copied twice.
    """

    async def copy_batch(blocks: Records, child: Operation, batch: slice) -> int:
        async with Draft(child, lease) as draft:
            copies = await draft.copy(source, blocks[batch], tier)
            await draft.commit()
        return len(copies)

    while digests.size:
        blocks = lease.pin(source, digests)[1]
        await tier.refresh(op)
        blocks = np.delete(blocks, lease.pin(tier, blocks["digest"])[0])
        own: dict[bytes, int] = {}
        others: dict[bytes, Operation] = {}
        for place, digest in enumerate(blocks["digest"].tolist()):
            if (copier := tier.incoming.setdefault(digest, op)) is op:
                own.setdefault(digest, place)
            else:
                others[digest] = copier
        try:
            step = min(tier.blocks_per_write(), source.max_blocks)
            write_batch = functools.partial(copy_batch, blocks[list(own.values())])
            await fill(op, tier, len(own), step, write_batch)
        finally:
            for digest in own:
                del tier.incoming[digest]
            op.wake_watchers()
        with op.waiting(WaitingFor.OPERATIONS):
            for digest, copier in others.items():
                while tier.incoming.get(digest) is copier:
                    op.raise_if_stopped()
                    await op.watch(copier)
        digests = np.frombuffer(b"".join(others), DIGEST)
