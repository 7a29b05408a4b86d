"""A load's arguments, and the plan that is made from them once the headers are read."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuio._base.errors import FormatError
from gpuio._runtime import lazy_import
from gpuio.checkpoints._catalog import Catalog
from gpuio.checkpoints._destinations import Destinations, NamedDestinations
from gpuio.checkpoints._errors import MissingTensorError
from gpuio.checkpoints._requests import LoadOp
from gpuio.checkpoints._shard import Shard
from gpuio.checkpoints._strides import StridedLayout, checked_key
from gpuio.checkpoints._tensor_read import ResultAllocator, TensorRead
from gpuio.checkpoints._tensor_ref import TensorRef, native_order
from gpuio.checkpoints._tied_weights import Tied, pairs_to_compare, tie
from gpuio.device import HOST
from gpuio.device._arrays import spec_of
from gpuio.device._placement import Placement
from gpuio.formats import ONLY_ARRAY, TensorLayout, naming, quoted, state

MAX_NAMES_COMPARED = 2000
"""An error about a missing name suggests the nearest among so many of the file's names."""


class LoadPlan(NamedTuple):
    """What a load reads, and what it needs to build its result."""

    reads: list[TensorRead]
    tied: Tied
    to_compare: list[tuple[TensorRead, TensorRead]]
    """Tensors whose destinations share memory, and which must be equal there."""
    tree: state.StateTree | None
    """The nested state to put the tensors in, if the result is not flat."""
    module_metadata: dict[str, Any] | None
    """The `_metadata` for a result that is a flat dict."""


@dataclasses.dataclass
class LoadArgs:
    """The arguments, checked. There are `destinations` if `into` was given, else an `allocator`."""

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
        keys = {name: checked_key(key) for name, key in slices.reads()}
        if placement and cast:
            raise ValueError("cast=True converts to the dtypes of into=: give that")

        destinations = None if placement else Destinations(into, wanted, strict)
        allocator = ResultAllocator.for_caller(placement) if placement else None
        return cls(wanted, keys, into, destinations, strict, cast, allocator, may_stay_on_host)

    @property
    def wanted(self) -> Container[str] | None:
        """The names of the tensors that may be needed, or None for all."""
        return self.destinations.wanted if self.destinations else self.names

    def plan(self, op: LoadOp, source: str, catalog: Catalog) -> LoadPlan:
        """Plan the reads, and set the operation's `missing` and `unexpected`.

        This raises for any wrong name, shape or dtype, before any tensor has been changed.
        """
        shard_of = catalog.shard_of
        is_for_one_array = ONLY_ARRAY in self.slices or state.is_tensor(self.into)
        if is_for_one_array and ONLY_ARRAY not in shard_of:
            raise TypeError(f"{source} has tensors by name, so into= and slices= take dicts")
        if self.destinations:
            destinations = self.destinations.match(source, shard_of, self._state_trees(catalog))
            return self._plan_in_place(op, source, catalog, destinations)

        tree = None
        if self.names is None and catalog.format and state.TREE_KEY in catalog.metadata:
            with naming(source):
                modules = catalog.metadata.get(state.MODULES_KEY)
                tree = state.StateTree(
                    catalog.metadata[state.TREE_KEY],
                    shard_of,
                    state.module_metadata(modules) if modules else None,
                )
        names = shard_of if self.names is None else self.names
        reads = [
            self._plan_read(source, name, shard_of[name], tree)
            for name in names
            if name in shard_of
        ]
        missing = [name for name in names if name not in shard_of]
        op.missing = missing + self._unknown_slices(catalog, names)
        if op.missing and self.strict:
            raise MissingTensorError(_describe_mismatch(source, op, shard_of))
        return LoadPlan(reads, {}, [], tree, None if tree else self._module_metadata(catalog))

    def result(self, catalog: Catalog, plan: LoadPlan) -> Any:
        """Return what the application gets, once every tensor has been read."""
        if self.destinations:
            return self.into
        tensors = {read.name: read.result for read in plan.reads}
        if catalog.format and catalog.format.is_single_array and self.names is None:
            return tensors[ONLY_ARRAY]
        if plan.module_metadata is not None:
            return state.with_module_metadata(tensors, plan.module_metadata)
        return plan.tree.rebuild(tensors) if plan.tree else tensors

    def _plan_in_place(
        self, op: LoadOp, source: str, catalog: Catalog, destinations: NamedDestinations
    ) -> LoadPlan:
        shard_of = catalog.shard_of
        reads = [
            self._plan_read(source, name, shard_of[name], None, destination)
            for name, destination in destinations.reads()
            if name in shard_of
        ]
        absent = [name for name in destinations if name not in shard_of]
        tied, missing = tie(reads, absent, destinations)
        op.missing = missing + self._unknown_slices(catalog, destinations)
        if self.names is None:
            in_file = itertools.chain(shard_of, catalog.skipped)
            op.unexpected = [name for name in in_file if name not in destinations]
        if op.missing or op.unexpected:
            if not reads:
                raise MissingTensorError(
                    _describe_mismatch(source, op, shard_of, fills_nothing=True)
                )
            if self.strict:
                raise MissingTensorError(_describe_mismatch(source, op, shard_of))
        kept = list(tied)
        return LoadPlan(kept, tied, pairs_to_compare(reads, kept), None, None)

    def _unknown_slices(self, catalog: Catalog, names: Container[str]) -> list[str]:
        """Return the names in `slices` that neither the file nor `names` has."""
        others = (name for name in self.slices if name not in names)
        return [
            name for name in others if name not in catalog.shard_of and name not in catalog.skipped
        ]

    def _state_trees(self, catalog: Catalog) -> list[state.StateTree]:
        """Return the tree of each file that holds nested state."""
        trees = []
        for shard in catalog.shards:
            if state.TREE_KEY in shard.header.metadata:
                with self._parsing_metadata(shard):
                    trees.append(
                        state.StateTree(shard.header.metadata[state.TREE_KEY], shard.header.tensors)
                    )
        return trees

    def _module_metadata(self, catalog: Catalog) -> dict[str, Any] | None:
        """Join the module metadata of the state dicts that the files hold at their top."""
        joined = None
        for shard in catalog.shards:
            if text := shard.header.metadata.get(state.MODULES_KEY):
                with self._parsing_metadata(shard):
                    if (top := state.module_metadata(text).get(state.TOP)) is not None:
                        joined = joined or collections.OrderedDict[str, Any]()
                        joined.update(top)
        return joined

    @contextlib.contextmanager
    def _parsing_metadata(self, shard: Shard) -> Iterator[None]:
        """Name the file in a FormatError. With `names`, ignore the error: the tensors still load."""
        try:
            with naming(shard.source.text):
                yield
        except FormatError:
            if self.names is None:
                raise

    def _plan_read(
        self,
        source: str,
        name: str,
        shard: Shard,
        tree: state.StateTree | None,
        destination: tuple[Any, TensorRef] | None = None,
    ) -> TensorRead:
        tensor = shard.header.tensors[name]
        layout = StridedLayout.contiguous(tensor.offset, tensor.shape, tensor.dtype.itemsize)
        if tensor.fortran_order:
            layout = layout._replace(strides=tensor.strides)
        try:
            in_file = layout.select(self.slices[name]) if name in self.slices else layout
            read = TensorRead(name, shard, tensor, in_file)
            if tensor.packed and name in self.slices:
                _check_packed_slice(layout, self.slices[name])
            if destination:
                read.result, read.destination = destination
                self._check_fit(read, read.destination)
            else:
                read.placement = self._placement_for(tensor, bool(tree and name in tree.on_host))
        except (IndexError, TypeError, ValueError) as error:
            raise type(error)(f"{source}: {quoted(name)}: {error}") from None
        return read

    def _placement_for(self, tensor: TensorLayout, was_on_host: bool) -> Placement:
        assert self.allocator
        placement = self.allocator.placement
        if placement.framework == "torch":
            spec_of((), native_order(tensor.dtype), "torch")  # This refuses a dtype that it lacks.
        if was_on_host and self.may_stay_on_host:
            return Placement(
                "numpy" if placement.framework == "cupy" else placement.framework, HOST
            )
        return placement

    def _check_fit(self, read: TensorRead, destination: TensorRef) -> None:
        """Raise ValueError unless the destination has the right shape and an allowed dtype."""
        stored = native_order(read.stored.dtype)
        if read.in_file.shape != destination.layout.shape:
            whose = "its slice" if read.name in self.slices else "the file"
            raise ValueError(
                f"{whose} has the shape {read.in_file.shape}, and into has {destination.layout.shape}"
            )
        if destination.packed not in (None, read.stored.packed) or (
            read.stored.packed and stored != destination.dtype
        ):
            raise ValueError("packed elements cannot be cast")
        if stored != native_order(destination.dtype):
            problem = f"the file has the dtype {stored}, and into has {destination.dtype}"
            if not self.cast:
                raise ValueError(f"{problem}: to convert it, pass cast=True")
            if not _can_cast(stored, destination):
                raise ValueError(f"{problem}, to which it cannot be cast")


def _check_packed_slice(layout: StridedLayout, key: tuple[Any, ...]) -> None:
    """Refuse a slice of the last axis that seems to count elements. It would be clipped silently."""
    last = key[-1] if key and (... in key or len(key) == len(layout.shape)) else None
    if isinstance(last, slice) and max(last.start or 0, last.stop or 0) > layout.shape[-1]:
        raise IndexError(f"it is packed, so its last axis counts bytes, and has {layout.shape[-1]}")


def _can_cast(stored: np.dtype[Any], destination: TensorRef) -> bool:
    wanted = destination.dtype
    are_numbers = all(
        dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes" for dtype in (stored, wanted)
    )
    loses_imaginary_part = stored.kind == "c" and wanted.kind != "c"
    has_cast = destination.is_torch or np.can_cast(stored, wanted, "unsafe")
    return are_numbers and not loses_imaginary_part and has_cast


def _describe_mismatch(
    source: str, op: LoadOp, present: Mapping[str, object], fills_nothing: bool = False
) -> str:
    """Describe the names that a load's request reports as missing or unexpected."""
    sentences = [_describe_missing(source, op.missing, present)] if op.missing else []
    if unexpected := op.unexpected:
        whose = "the file's" if sentences else "its"
        text = f"into lacks {whose} tensor {quoted(unexpected[0])}"
        if len(unexpected) > 1:
            text += f", and {len(unexpected) - 1} more: {quoted(unexpected[1:20])}"
        sentences.append(f"Also, {text}" if sentences else f"{source}: {text}")
    if fills_nothing:
        sentences.append("The load would fill nothing")
    elif op.missing:
        sentences.append("To skip what is missing, pass strict=False")
    else:
        sentences.append("To load only a part of the file, choose it with names=")
    return ". ".join(sentences)


def _describe_missing(source: str, missing: Sequence[str], present: Mapping[str, object]) -> str:
    with lazy_import.importing("difflib"):
        import difflib

    text = f"{source} has no tensor {quoted(missing[0])}"
    if len(missing) > 1:
        text += f", nor {len(missing) - 1} more: {quoted(missing[1:])}"
    # The comparison takes quadratic time, so long names are left destination.
    candidates = [name for name in itertools.islice(present, MAX_NAMES_COMPARED) if len(name) < 200]
    if close := difflib.get_close_matches(str(missing[0])[:200], candidates, 1):
        text += f". The nearest is {quoted(close[0])}"
    return text
