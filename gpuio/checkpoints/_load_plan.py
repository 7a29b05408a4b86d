"""Plans a load from its arguments and its catalog.

Every wrong name, shape or dtype is raised here, before any tensor has been changed.
"""

import collections
import contextlib
import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpuio._base.errors import FormatError
from gpuio._runtime import lazy_import
from gpuio._runtime.gil import paced, paced_slices
from gpuio.checkpoints._allocator import needs_finish
from gpuio.checkpoints._batches import TensorBatch, in_batches, read_order
from gpuio.checkpoints._catalog import Catalog
from gpuio.checkpoints._destinations import Destinations
from gpuio.checkpoints._errors import MissingTensorError
from gpuio.checkpoints._load_args import LoadArgs
from gpuio.checkpoints._read_table import ABSENT, ReadKind, ReadTable, is_one_piece
from gpuio.checkpoints._requests import LoadOp
from gpuio.checkpoints._shard import Shard
from gpuio.checkpoints._slab_plan import plan_slabs
from gpuio.checkpoints._strides import StridedLayout
from gpuio.checkpoints._tensor_ref import TensorRef, native_order
from gpuio.checkpoints._tied_weights import UNFILLED, Ties, find_ties
from gpuio.device import HOST, Placement, parse_spec
from gpuio.formats import (
    ONLY_ARRAY,
    Column,
    TensorLayout,
    column_of,
    distinct_rows,
    items_at,
    naming,
    quoted,
    state,
)

MAX_NAMES_COMPARED = 2000
"""An error about a missing name suggests the nearest among so many of the file's names."""
_MAX_NAMES_QUOTED = 100
"""So many are more than `quoted` shows, and so it says that there are more."""
_WHOLE = -1
"""The key number of a tensor that has no slice."""


class LoadPlan:
    """What a load reads, and what it needs to build its result. It contains the names it fills."""

    tree: state.StateTree | None = None
    """The nested state to put the tensors in, if the result is not flat."""
    module_metadata: dict[str, Any] | None = None
    """The `_metadata` for a result that is a flat dict."""
    ref_rows: Column
    """With `into`, the row in `Destinations.table` of each row's array."""
    devices: Column
    """With `into`, the device of each row's array."""

    def __init__(self, table: ReadTable, ties: Ties) -> None:
        self.table, self.ties = table, ties
        order = read_order(table, ties.filled_by)
        self.batches: list[TensorBatch] = in_batches(table, order)
        self.slabs = plan_slabs(table, order)
        self.needs_finish = table.by_kind(map(needs_finish, paced(table.kinds))) != 0
        self._batch_numbers = np.empty_like(table.sizes)
        counts = column_of(batch.rows.size for batch in self.batches)
        self._batch_numbers[order] = np.arange(counts.size).repeat(counts)

    def __contains__(self, name: object) -> bool:
        row = self.table.row_of.get(name)  # type: ignore[call-overload]
        return row is not None and self.ties.filled_by.item(row) != UNFILLED

    def batch_number_of(self, name: str) -> int:
        return self._batch_numbers.item(self.ties.filled_by.item(self.table.row_of[name]))

    def rows_tied_to(self, rows: Column) -> list[int]:
        """Return the other rows that the reading of these fills."""
        others_of = self.ties.others_of
        fillers = filter(others_of.__contains__, rows.tolist()) if others_of else ()
        return [other for row in fillers for other in others_of[row]]


class LoadPlanner:
    def __init__(self, op: LoadOp, args: LoadArgs, catalog: Catalog) -> None:
        self._op, self._args, self._catalog = op, args, catalog
        self._source = op.source

    def plan(self) -> LoadPlan:
        """Plan the reads, and set the operation's `missing` and `unexpected`."""
        args = self._args
        is_for_one_array = ONLY_ARRAY in args.key_number_of or state.is_tensor(args.into)
        if is_for_one_array and ONLY_ARRAY not in self._catalog.tensors:
            raise TypeError(f"{self._source} has tensors by name, so into= and slices= take dicts")
        if args.destinations:
            return self._plan_in_place(args.destinations)
        return self._plan_new_results()

    def result(self, plan: LoadPlan, arrays: Mapping[str, Any]) -> Any:
        """Return what the application gets, given the array of every name that has been read."""
        if self._args.destinations:
            return self._args.into
        head = self._catalog.head
        if head and head.format.is_single_array and self._args.names is None:
            return arrays[ONLY_ARRAY]
        if plan.tree:
            return plan.tree.rebuild(arrays)
        metadata = plan.module_metadata
        result = {} if metadata is None else state.with_module_metadata({}, metadata)
        for rows in paced_slices(len(plan.table.names)):
            names = list(filter(arrays.__contains__, plan.table.names[rows]))
            result.update(zip(names, map(arrays.__getitem__, names), strict=True))
        return result

    def _plan_new_results(self) -> LoadPlan:
        op, args, tensors = self._op, self._args, self._catalog.tensors
        tree = self._tree_of_result()
        if args.names is None:
            names, row_of, in_catalog = tensors.names, tensors.row_of, np.arange(len(tensors))
        else:
            names, row_of, in_catalog = list(args.names), args.names, tensors.rows_of(args.names)
        was_on_host = np.zeros(len(names), np.int64)
        if tree and tree.on_host:
            was_on_host = column_of(map(tree.on_host.__contains__, names))
        table = self._table(names, row_of, in_catalog, was_on_host)
        op.missing = items_at(names, np.flatnonzero(in_catalog < 0)) + self._unknown_slices(row_of)
        if op.missing and args.strict:
            raise MissingTensorError(_describe_mismatch(self._source, op, tensors))
        plan = LoadPlan(table, Ties.none(in_catalog >= 0))
        plan.tree, plan.module_metadata = tree, None if tree else self._module_metadata()
        return plan

    def _plan_in_place(self, destinations: Destinations) -> LoadPlan:
        op, args, tensors, refs = self._op, self._args, self._catalog.tensors, destinations.table
        names, row_of, ref_rows = destinations.match(self._source, tensors, self._trees())
        in_catalog, ref_kinds = tensors.rows_of(names), refs.kind_numbers[ref_rows]
        table, is_in_file = self._table(names, row_of, in_catalog, ref_kinds), in_catalog >= 0
        ties = find_ties(refs, ref_rows, is_in_file)
        unfilled = items_at(names, np.flatnonzero(ties.filled_by == UNFILLED))
        op.missing = unfilled + self._unknown_slices(row_of)
        if args.names is None:
            is_unread = np.ones(len(tensors), np.bool_)
            is_unread[in_catalog[is_in_file]] = False
            skipped = [name for name in paced(self._catalog.skipped) if name not in row_of]
            op.unexpected = items_at(tensors.names, np.flatnonzero(is_unread)) + skipped
        fills_nothing = not is_in_file.any()
        if (op.missing or op.unexpected) and (args.strict or fills_nothing):
            raise MissingTensorError(_describe_mismatch(self._source, op, tensors, fills_nothing))
        plan = LoadPlan(table, ties)
        plan.ref_rows = ref_rows
        plan.devices = column_of(kind.device for kind in refs.kinds)[ref_kinds]
        return plan

    def _table(
        self, names: list[str], row_of: dict[str, int], in_catalog: Column, bound_for: Column
    ) -> ReadTable:
        """Check the first tensor of each kind, and return the table of all.

        `in_catalog` has each name's row in the catalog, or -1. `bound_for` has the kind of its
        array in `into`, or without that, whether it was saved from the host.
        """
        catalog, tensors = self._catalog, self._catalog.tensors
        keys = np.full(len(names), _WHOLE)
        if key_number_of := self._args.key_number_of:
            keys = column_of(map(key_number_of.get, names, itertools.repeat(_WHOLE)))
        rows = np.flatnonzero(in_catalog >= 0)
        found = in_catalog[rows]
        stored = tensors.kind_numbers[found]
        firsts, numbers = distinct_rows(stored, keys[rows], bound_for[rows])
        kinds = [
            self._plan_kind(names[row], tensors.kinds[kind], keys.item(row), bound_for.item(row))
            for row, kind in paced(zip(rows[firsts], stored[firsts], strict=True))
        ]
        shard_numbers, offsets, kind_numbers = np.full((3, len(names)), ABSENT)
        shard_numbers[rows], offsets[rows] = catalog.shard_numbers[found], tensors.offsets[found]
        kind_numbers[rows] = numbers
        return ReadTable(names, row_of, catalog.shards, shard_numbers, offsets, kinds, kind_numbers)

    def _unknown_slices(self, names: Container[str]) -> list[str]:
        """Return the names in `slices` that neither the file nor `names` has."""
        tensors, skipped = self._catalog.tensors, self._catalog.skipped
        others = (name for name in paced(self._args.key_number_of) if name not in names)
        return [name for name in others if name not in tensors and name not in skipped]

    def _tree_of_result(self) -> state.StateTree | None:
        """Return the nested state of a model that is one file, and is loaded whole."""
        catalog, text = self._catalog, self._catalog.metadata.get(state.TREE_KEY)
        if text is None or not catalog.head or self._args.names is not None:
            return None
        with naming(self._source):
            modules_text = catalog.metadata.get(state.MODULES_KEY)
            modules = state.module_metadata(modules_text) if modules_text else None
            return state.StateTree(text, catalog.tensors.row_of, modules)

    def _trees(self) -> list[state.StateTree]:
        """Return the tree of each file that holds nested state."""
        trees = []
        for shard in self._catalog.shards:
            if (text := shard.header.metadata.get(state.TREE_KEY)) is not None:
                with self._parsing_metadata(shard):
                    trees.append(state.StateTree(text, shard.tensors.row_of))
        self._op.free_later(*(each for tree in trees for each in tree.containers))
        return trees

    def _module_metadata(self) -> dict[str, Any] | None:
        """Join the module metadata of the state dicts that the files hold at their top."""
        joined = None
        for shard in self._catalog.shards:
            if text := shard.header.metadata.get(state.MODULES_KEY):
                with self._parsing_metadata(shard):
                    if (top := state.module_metadata(text).get(state.TOP)) is not None:
                        joined = joined or collections.OrderedDict[str, Any]()
                        joined.update(paced(top.items()))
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

    def _plan_kind(
        self, name: str, stored: TensorLayout, key_number: int, bound_for: int
    ) -> ReadKind:
        """Plan the kind whose first tensor has this name. The arguments are as in `_table`."""
        in_file = whole = StridedLayout.contiguous(0, stored.shape, stored.dtype.itemsize)
        if stored.fortran_order:
            in_file = whole = whole._replace(strides=stored.strides)
        try:
            if key_number != _WHOLE:
                in_file = whole.select(key := self._args.keys[key_number])
                if stored.packed:
                    _check_packed_slice(whole, key)
            if self._args.destinations:
                destination = self._args.destinations.table.kinds[bound_for]
                self._check_fit(stored, in_file.shape, key_number != _WHOLE, destination)
                placement, layout, dtype = None, destination.layout, destination.dtype
            else:
                placement = self._placement_for(stored, bool(bound_for))
                dtype = native_order(stored.dtype)
                layout = StridedLayout.contiguous(0, in_file.shape, dtype.itemsize)
        except (IndexError, TypeError, ValueError) as error:
            raise type(error)(f"{self._source}: {quoted(name)}: {error}") from None
        is_direct = is_one_piece(in_file, stored.dtype, layout, dtype)
        return ReadKind(stored, in_file, placement, is_direct)

    def _placement_for(self, stored: TensorLayout, was_on_host: bool) -> Placement:
        assert self._args.allocator
        placement = self._args.allocator.placement
        framework = placement.framework
        if framework == "torch":
            parse_spec((), native_order(stored.dtype), "torch")  # This refuses an unknown dtype.
        if was_on_host and self._args.may_stay_on_host:
            return Placement("numpy" if framework == "cupy" else framework, HOST)
        return placement

    def _check_fit(
        self, stored: TensorLayout, shape: tuple[int, ...], is_sliced: bool, destination: TensorRef
    ) -> None:
        """Raise ValueError unless the destination has the right shape and an allowed dtype."""
        dtype, packed = native_order(stored.dtype), stored.packed
        if shape != destination.layout.shape:
            whose = "its slice" if is_sliced else "the file"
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
        text += f", nor {len(missing) - 1} more: {quoted(missing[1:_MAX_NAMES_QUOTED])}"
    # The comparison takes quadratic time, so long names are left out.
    candidates = [name for name in itertools.islice(present, MAX_NAMES_COMPARED) if len(name) < 200]
    if close := difflib.get_close_matches(str(missing[0])[:200], paced(candidates), 1):
        text += f". The nearest is {quoted(close[0])}"
    return text
