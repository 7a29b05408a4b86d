"""A load's arguments, checked as far as that is possible before any header is read."""

import dataclasses
from collections.abc import Container, Iterable, Mapping
from typing import Any

from gpuio.checkpoints._destinations import Destinations
from gpuio.checkpoints._strides import checked_key
from gpuio.checkpoints._tensor_read import ResultAllocator
from gpuio.device import Placement
from gpuio.formats import ONLY_ARRAY


@dataclasses.dataclass
class LoadArgs:
    """The arguments of `Context.load`. With `into` it has `destinations`, else an `allocator`."""

    names: dict[str, None] | None
    slices: dict[str, tuple[Any, ...]]
    into: Any
    destinations: Destinations | None
    strict: bool
    cast: bool
    allocator: ResultAllocator | None
    may_stay_on_host: bool
    """Whether tensors that were saved from the host, beside others on a GPU, come back there."""

    @classmethod
    def of(
        cls,
        *,
        names: Iterable[str] | None,
        slices: Any,
        into: Any,
        strict: bool,
        cast: bool,
        placement: Placement | None,
        may_stay_on_host: bool,
    ) -> "LoadArgs":
        """Check the arguments, on the caller's thread. `placement` is None if `into` is given."""
        if isinstance(names, str):
            names = [names]
        wanted = None if names is None else dict.fromkeys(names)
        if wanted and not all(isinstance(name, str) for name in wanted):
            raise TypeError("names must be text")
        if not isinstance(slices, Mapping):
            slices = {} if slices is None else {ONLY_ARRAY: slices}
        keys = {name: checked_key(key) for name, key in slices.items()}
        if placement and cast:
            raise ValueError("cast=True converts to the dtypes of into=: give that")

        destinations = None if placement else Destinations(into, wanted, strict)
        allocator = ResultAllocator.for_caller(placement) if placement else None
        return cls(wanted, keys, into, destinations, strict, cast, allocator, may_stay_on_host)

    @property
    def wanted(self) -> Container[str] | None:
        """The names of the tensors that may be needed, or None for all."""
        return self.destinations.wanted if self.destinations else self.names
