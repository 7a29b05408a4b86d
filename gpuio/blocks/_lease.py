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
        return self._pin_found(tier, *tier.index.find_wanted(digests.tobytes()))

    async def pin_to_read(
        self, op: Operation, tier: Tier, skipped: bytes, sizes: bytes | None
    ) -> tuple[Integers, Records]:
        """Do as `pin` does, for those of the call's blocks that `Index.find_wanted` gives.

        Other processes do not overwrite the blocks until `end_reading`.
        """
        wanted = self._digests.tobytes(), skipped, sizes
        await tier.refresh(op)
        places, slots = tier.index.find_wanted(*wanted)
        if slots and tier not in self._reading:
            self._reading[tier] = await tier.begin_reading(op)
            places, slots = tier.index.find_wanted(*wanted)
        return self._pin_found(tier, places, slots)

    def end_reading(self) -> None:
        while self._reading:
            if end := self._reading.popitem()[1]:
                end()

    def were_removed(self, digests: Digests) -> Flags:
        if not self.removals:
            return np.zeros(len(digests), np.bool_)
        found = (any(each in removal for removal in self.removals) for each in digests.tolist())
        return np.fromiter(found, np.bool_, len(digests))

    def _pin_found(self, tier: Tier, places: bytes, slots: bytes) -> tuple[Integers, Records]:
        tier.index.pin(slots)
        self.adopt_pins(tier, slots)
        return np.frombuffer(places, np.int64), as_records(tier.index.records(slots))
