"""A load's arguments are checked as far as that is possible before any header is read.

The call itself checks only about the first 128 items of `names`, `into` and `slices`, so that it
does not hold up the event loop. A mistake in a later item is raised by the request, still before
any tensor changes. The call copies the outermost dict or list of `into`. Leave the containers
within it, its modules, and the `data` of its parameters as they are until the request is done.

The remaining work for each tensor is done on a thread that shares the GIL. But Python's garbage
collector tracks every PyTorch tensor, so making tens of thousands can set off a full collection,
which stops all threads. So can the tree of a large nested state. Filling tensors in place makes
none. A server can shorten that pause by calling `gc.freeze()` once it has started.
"""

import itertools
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from gpuio._base.errors import ARGUMENT_ERRORS, with_source_name
from gpuio._runtime.gil import paced
from gpuio.checkpoints._allocator import ResultAllocator
from gpuio.checkpoints._destinations import Destinations
from gpuio.checkpoints._result_places import ResultPlaces
from gpuio.checkpoints._strides import checked_key
from gpuio.device import HOST, CallerStreams, Placement
from gpuio.formats import ONLY_ARRAY

MAX_ITEMS_IN_CALL = 128


class LoadArgs:
    """The arguments of `Context.load`. With `into` it has `destinations`."""

    def __init__(
        self,
        *,
        names: Iterable[str] | None,
        slices: Any,
        into: Any,
        strict: bool,
        cast: bool,
        framework: str | None,
        device: object,
        default_device: str | None,
    ) -> None:
        """This runs on the caller's thread. `default_device` is the context's."""
        self.places = ResultPlaces(framework, device, default_device)
        gpus = Placement.torch_gpus() if into is not None else [self.places.usual.device]
        self.allocator = ResultAllocator(gpu for gpu in gpus if gpu != HOST)
        if into is not None and self.places.is_meta:
            raise ValueError('device="meta" reads no tensor, and so cannot fill into=')
        if into is None and cast:
            raise ValueError("cast=True converts to the dtypes of into=: give that")
        if not isinstance(slices, Mapping):
            slices = {} if slices is None else {ONLY_ARRAY: slices}
        self.strict, self.cast = strict, cast
        self.names: dict[str, int] | None = None if names is None else {}
        """The index of each of `names`, without repeats."""
        self.keys: list[tuple[Any, ...]] = []
        """The different keys of `slices`."""
        self.key_number_of: dict[str, int] = {}
        """For each name in `slices`, the index of its key."""
        self.destinations = None if into is None else Destinations(into, self.names)

        listed = [names] if isinstance(names, str) else [] if names is None else list(names)
        checks = itertools.chain(
            _add_names(listed, {} if self.names is None else self.names),
            self.destinations.find() if self.destinations else (),
            _add_keys(list(slices), list(slices.values()), self.keys, self.key_number_of),
        )
        # Each of the checks yields how many more items it has been through.
        is_long = any(count > MAX_ITEMS_IN_CALL for count in itertools.accumulate(checks))
        self._checks = checks if is_long else None
        self.caller_streams: CallerStreams | None = None
        """These are noted only if arrays of `into` may remain to be looked at."""
        if self._checks and self.destinations:
            self.caller_streams = CallerStreams(gpu for gpu, _ in self.destinations.table.streams)

    @property
    def is_checked(self) -> bool:
        return self._checks is None

    def check_rest(self, source: str) -> None:
        """Check the items that the call has left, and raise as the call would have."""
        checks, self._checks = self._checks, None
        try:
            for _ in paced(checks or ()):
                pass
        except ARGUMENT_ERRORS as error:
            raise with_source_name(source, error) from None

    @property
    def wanted(self) -> Collection[str] | None:
        """The names of the tensors that may be needed, or None for all."""
        return self.destinations.wanted if self.destinations else self.names

    @property
    def temporaries(self) -> list[Any]:
        """The containers that grow with the number of tensors."""
        of_into = self.destinations.temporaries if self.destinations else []
        return [self.names or {}, self.key_number_of, *of_into]


def _add_names(names: list[Any], index_of: dict[str, int]) -> Iterator[int]:
    for name in names:
        if not isinstance(name, str):
            raise TypeError("names must be text")
        index_of.setdefault(name, len(index_of))
        yield 1


def _add_keys(
    names: list[str], given: list[Any], keys: list[tuple[Any, ...]], number_of: dict[str, int]
) -> Iterator[int]:
    """Check the keys of `slices`, and number the different ones."""
    seen: dict[tuple[Any, ...], int] = {}
    for name, key in zip(names, map(checked_key, given), strict=True):
        number_of[name] = seen.setdefault(tuple(map(_hashable, key)), len(seen))
        if len(seen) > len(keys):
            keys.append(key)
        yield 1


def _hashable(item: Any) -> Any:
    if not isinstance(item, slice):
        return item
    return tuple(n if n is None else operator.index(n) for n in (item.start, item.stop, item.step))
