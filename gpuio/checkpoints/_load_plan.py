"""Plans a load from its arguments and its catalog.

Every wrong name, shape or dtype is raised here, before any tensor has been changed.
"""

import collections
import contextlib
import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuio._base.errors import FormatError
from gpuio._runtime import lazy_import
from gpuio.checkpoints._catalog import Catalog
from gpuio.checkpoints._destinations import NamedDestinations
from gpuio.checkpoints._errors import MissingTensorError
from gpuio.checkpoints._load_args import LoadArgs
from gpuio.checkpoints._requests import LoadOp
from gpuio.checkpoints._shard import Shard
from gpuio.checkpoints._strides import StridedLayout
from gpuio.checkpoints._tensor_read import TensorRead
from gpuio.checkpoints._tensor_ref import TensorRef, native_order
from gpuio.checkpoints._tied_weights import Tied, pairs_to_compare, tie
from gpuio.device import HOST, Placement, parse_spec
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


class LoadPlanner:
    def __init__(self, op: LoadOp, args: LoadArgs, catalog: Catalog) -> None:
        self._op, self._args, self._catalog = op, args, catalog
        self._source = op.source

    def plan(self) -> LoadPlan:
        """Plan the reads, and set the operation's `missing` and `unexpected`."""
        args, shard_of = self._args, self._catalog.shard_of
        is_for_one_array = ONLY_ARRAY in args.slices or state.is_tensor(args.into)
        if is_for_one_array and ONLY_ARRAY not in shard_of:
            raise TypeError(f"{self._source} has tensors by name, so into= and slices= take dicts")
        if not args.destinations:
            return self._plan_new_results()
        return self._plan_in_place(args.destinations.match(self._source, shard_of, self._trees()))

    def result(self, plan: LoadPlan) -> Any:
        """Return what the application gets, once every tensor has been read."""
        if self._args.destinations:
            return self._args.into
        tensors, file_format = {read.name: read.result for read in plan.reads}, self._catalog.format
        if file_format and file_format.is_single_array and self._args.names is None:
            return tensors[ONLY_ARRAY]
        if plan.module_metadata is not None:
            return state.with_module_metadata(tensors, plan.module_metadata)
        return plan.tree.rebuild(tensors) if plan.tree else tensors

    def _plan_new_results(self) -> LoadPlan:
        op, args, shard_of = self._op, self._args, self._catalog.shard_of
        tree = self._tree_of_result()
        names = shard_of if args.names is None else args.names
        reads = [self._plan_read(name, tree, None) for name in names if name in shard_of]
        op.missing = [name for name in names if name not in shard_of] + self._unknown_slices(names)
        if op.missing and args.strict:
            raise MissingTensorError(_describe_mismatch(self._source, op, shard_of))
        return LoadPlan(reads, {}, [], tree, None if tree else self._module_metadata())

    def _plan_in_place(self, destinations: NamedDestinations) -> LoadPlan:
        op, args, shard_of = self._op, self._args, self._catalog.shard_of
        reads = [
            self._plan_read(name, None, destination)
            for name, destination in destinations.items()
            if name in shard_of
        ]
        absent = [name for name in destinations if name not in shard_of]
        tied, missing = tie(reads, absent, destinations)
        op.missing = missing + self._unknown_slices(destinations)
        if args.names is None:
            in_file = itertools.chain(shard_of, self._catalog.skipped)
            op.unexpected = [name for name in in_file if name not in destinations]
        if (op.missing or op.unexpected) and (args.strict or not reads):
            message = _describe_mismatch(self._source, op, shard_of, fills_nothing=not reads)
            raise MissingTensorError(message)
        kept = list(tied)
        return LoadPlan(kept, tied, pairs_to_compare(reads, kept), None, None)

    def _unknown_slices(self, names: Container[str]) -> list[str]:
        """Return the names in `slices` that neither the file nor `names` has."""
        shard_of, skipped = self._catalog.shard_of, self._catalog.skipped
        others = (name for name in self._args.slices if name not in names)
        return [name for name in others if name not in shard_of and name not in skipped]

    def _tree_of_result(self) -> state.StateTree | None:
        """Return the nested state of a model that is one file, and is loaded whole."""
        catalog, text = self._catalog, self._catalog.metadata.get(state.TREE_KEY)
        if text is None or not catalog.format or self._args.names is not None:
            return None
        with naming(self._source):
            modules_text = catalog.metadata.get(state.MODULES_KEY)
            modules = state.module_metadata(modules_text) if modules_text else None
            return state.StateTree(text, catalog.shard_of, modules)

    def _trees(self) -> list[state.StateTree]:
        """Return the tree of each file that holds nested state."""
        trees = []
        for shard in self._catalog.shards:
            if (text := shard.header.metadata.get(state.TREE_KEY)) is not None:
                with self._parsing_metadata(shard):
                    trees.append(state.StateTree(text, shard.header.tensors))
        return trees

    def _module_metadata(self) -> dict[str, Any] | None:
        """Join the module metadata of the state dicts that the files hold at their top."""
        joined = None
        for shard in self._catalog.shards:
            if text := shard.header.metadata.get(state.MODULES_KEY):
                with self._parsing_metadata(shard):
                    if (top := state.module_metadata(text).get(state.TOP)) is not None:
                        joined = joined or collections.OrderedDict[str, Any]()
                        joined.update(top)
        return joined

    @contextlib.contextmanager
    def _parsing_metadata(self, shard: Shard) -> Iterator[None]:
        """Name the file in a FormatError. With `names`, ignore the error, so that tensors load."""
        try:
            with naming(shard.source.text):
                yield
        except FormatError:
            if self._args.names is None:
                raise

    def _plan_read(
        self, name: str, tree: state.StateTree | None, destination: tuple[Any, TensorRef] | None
    ) -> TensorRead:
        shard, slices = self._catalog.shard_of[name], self._args.slices
        stored = shard.header.tensors[name]
        whole = StridedLayout.contiguous(stored.offset, stored.shape, stored.dtype.itemsize)
        if stored.fortran_order:
            whole = whole._replace(strides=stored.strides)
        try:
            in_file = whole.select(slices[name]) if name in slices else whole
            read = TensorRead(name, shard, stored, in_file)
            if stored.packed and name in slices:
                _check_packed_slice(whole, slices[name])
            if destination:
                read.result, read.destination = destination
                self._check_fit(read, read.destination)
            else:
                read.placement = self._placement_for(stored, bool(tree and name in tree.on_host))
        except (IndexError, TypeError, ValueError) as error:
            raise type(error)(f"{self._source}: {quoted(name)}: {error}") from None
        return read

    def _placement_for(self, stored: TensorLayout, was_on_host: bool) -> Placement:
        assert self._args.allocator
        placement = self._args.allocator.placement
        framework = placement.framework
        if framework == "torch":
            parse_spec((), native_order(stored.dtype), "torch")  # This refuses an unknown dtype.
        if was_on_host and self._args.may_stay_on_host:
            return Placement("numpy" if framework == "cupy" else framework, HOST)
        return placement

    def _check_fit(self, read: TensorRead, destination: TensorRef) -> None:
        """Raise ValueError unless the destination has the right shape and an allowed dtype."""
        shape, dtype = read.in_file.shape, native_order(read.stored.dtype)
        packed = read.stored.packed
        if shape != destination.layout.shape:
            whose = "its slice" if read.name in self._args.slices else "the file"
            raise ValueError(
                f"{whose} has the shape {shape}, and into has {destination.layout.shape}"
            )
        if destination.packed not in (None, packed) or (packed and dtype != destination.dtype):
            raise ValueError("packed elements cannot be cast")
        if dtype != native_order(destination.dtype):
            problem = f"the file has the dtype {dtype}, and into has {destination.dtype}"
            if not self._args.cast:
                raise ValueError(f"{problem}: to convert it, pass cast=True")
            if not _can_cast(dtype, destination):
                raise ValueError(f"{problem}, to which it cannot be cast")


def _check_packed_slice(layout: StridedLayout, key: tuple[Any, ...]) -> None:
    """Refuse a slice that seems to count packed elements, which would be clipped silently."""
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
    # The comparison takes quadratic time, so long names are left out.
    candidates = [name for name in itertools.islice(present, MAX_NAMES_COMPARED) if len(name) < 200]
    if close := difflib.get_close_matches(str(missing[0])[:200], candidates, 1):
        text += f". The nearest is {quoted(close[0])}"
    return text
