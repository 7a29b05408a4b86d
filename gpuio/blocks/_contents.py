"""What a store has: the blocks in its tiers, and those that puts have yet to capture."""

from collections.abc import Container

import numpy as np

from gpuio._core import Operation, WaitingFor
from gpuio.blocks._format import BlockFormat, Digests, Flags
from gpuio.blocks._lease import Lease
from gpuio.blocks._requests import PutOp
from gpuio.blocks._tier import TIER_ERRORS, Tier


class StoreContents:
    """The state that a store's operations share. It is used under the context's lock."""

    def __init__(self, format_: BlockFormat, tiers: list[Tier]) -> None:
        self.format, self.tiers = format_, tiers
        self.pending: dict[bytes, PutOp] = {}
        """By digest, the put that is about to store a block which no tier has yet."""
        self._leases: set[Lease] = set()

    def lease(self, digests: Digests) -> Lease:
        return Lease(self.tiers, self._leases, digests)

    def are_stored(self, digests: Digests) -> Flags:
        packed, found = digests.tobytes(), np.zeros(len(digests), np.bool_)
        for tier in self.tiers:
            found |= tier.find(packed) >= 0
        return found

    async def refresh(self, op: Operation) -> None:
        """Learn what other processes have changed, in the tiers that answer."""
        for tier in self.tiers:
            try:
                await tier.refresh(op)
            except TIER_ERRORS as error:
                tier.note_error(op, error)

    async def wait_for_put(self, op: Operation, digest: bytes) -> None:
        """Wait while the block is pending. Its put has this operation's class meanwhile."""
        with op.waiting(WaitingFor.OPERATIONS):
            while put := self.pending.get(digest):
                op.raise_if_stopped()
                put.lend_priority(op.priority)
                put.waiter_count += 1
                try:
                    await op.watch(put)
                finally:
                    put.waiter_count -= 1

    def note_removal(self, digests: Container[bytes], pending: list[bytes]) -> None:
        """Keep the puts and promotions in flight from storing these blocks."""
        for lease in self._leases:
            lease.removals.append(digests)
        for put in dict.fromkeys(map(self.pending.pop, pending)):
            put.wake_watchers()
