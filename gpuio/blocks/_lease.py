"""What one put or get holds of a store until it ends."""

from collections.abc import Callable, Container
from typing import Self

import numpy as np

from gpuio._core import Operation
from gpuio.blocks._format import Digests, Flags, Integers, Records, as_records
from gpuio.blocks._tier import Tier


class Everything:
    """Stands for the digests that `clear` removes."""

    def __contains__(self, digest: object) -> bool:
        return True


class Lease:
    """A context manager that keeps blocks from eviction, and learns what is removed meanwhile.

    At its end it makes the call's blocks the newest in every tier, with the first one newest of
    all. That is why a prefix's tail is evicted before its head.
    """

    def __init__(self, tiers: list[Tier], active: set["Lease"], digests: Digests) -> None:
        self.removals: list[Container[bytes]] = []
        """The digests of each removal since the lease began."""
        self._tiers, self._active, self._digests = tiers, active, digests
        self._pins: list[tuple[Tier, bytes]] = []
        self._reading: dict[Tier, Callable[[], None] | None] = {}

    def __enter__(self) -> Self:
        self._active.add(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is GeneratorExit:  # The context was dropped, and nothing will be stepped again.
            return
        self._active.discard(self)
        for tier, slots in reversed(self._pins):
            tier.index.unpin(slots)
        self.end_reading()
        for tier in self._tiers:
            tier.touch(self._digests.tobytes())

    def adopt_pins(self, tier: Tier, slots: bytes) -> None:
        self._pins.append((tier, slots))

    def pin(self, tier: Tier, digests: Digests) -> tuple[Integers, Records]:
        """Pin those of the blocks that the tier has. Return their places, and their records."""
        found = tier.find(digests.tobytes())
        slots = found[places := np.flatnonzero(found >= 0)].tobytes()
        tier.index.pin(slots)
        self.adopt_pins(tier, slots)
        return places, as_records(tier.index.records(slots))

    async def pin_to_read(
        self, op: Operation, tier: Tier, digests: Digests
    ) -> tuple[Integers, Records]:
        """Do as `pin` does. Other processes do not overwrite the blocks until `end_reading`."""
        await tier.refresh(op)
        if tier not in self._reading and (tier.find(digests.tobytes()) >= 0).any():
            self._reading[tier] = await tier.begin_reading(op)
        return self.pin(tier, digests)

    def end_reading(self) -> None:
        while self._reading:
            if end := self._reading.popitem()[1]:
                end()

    def were_removed(self, digests: Digests) -> Flags:
        if not self.removals:
            return np.zeros(len(digests), np.bool_)
        found = (any(each in removal for removal in self.removals) for each in digests.tolist())
        return np.fromiter(found, np.bool_, len(digests))
