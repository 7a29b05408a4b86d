"""Plans a load from its arguments and its catalog.

A wrong name, shape or dtype is raised here, before any tensor has been changed. Only a mistake that
an object's own `load_state_dict` has to find, or one in a sparse tensor, is raised at the end.
"""

import functools
import itertools
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from gpuio._base.errors import FormatError
from gpuio._runtime.gil import paced, paced_slices
from gpuio.checkpoints._allocator import needs_finish
from gpuio.checkpoints._batches import TensorBatch, in_batches, read_order
from gpuio.checkpoints._catalog import Catalog
from gpuio.checkpoints._destinations import Destinations
from gpuio.checkpoints._errors import mismatch
from gpuio.checkpoints._load_args import LoadArgs
from gpuio.checkpoints._read_kinds import kind_for, new_kind
from gpuio.checkpoints._read_table import ABSENT, ReadKind, ReadTable
from gpuio.checkpoints._requests import LoadOp
from gpuio.checkpoints._reservations import Reservations
from gpuio.checkpoints._saved_state import SavedState
from gpuio.checkpoints._slab_plan import plan_slabs
from gpuio.checkpoints._slot_plan import SlotPlan
from gpuio.checkpoints._storage_views import StorageViews
from gpuio.checkpoints._tied_weights import UNFILLED, Ties, find_ties
from gpuio.device import Placement
from gpuio.formats import (
    ONLY_ARRAY,
    Column,
    TensorLayout,
    column_of,
    distinct_rows,
    items_at,
    naming,
    quoted,
    rows_by_name,
    state,
)
from gpuio.formats.trees import Tree

_WHOLE = -1
"""The key number of a tensor that has no slice."""


class LoadPlan:
    """What a load reads, and what it needs to build its result. It contains the names it fills."""

    tree: Tree | None = None
    """The nested state to put the tensors in, if the result is not flat."""
    module_metadata: dict[str, Any] | None = None
    """The `_metadata` for a result that is a flat dict."""
    views: StorageViews | None = None
    """The new results that are views of a storage, if any are."""
    ref_rows: Column
    """With `into`, the row in `Destinations.table` of each row's array.

    Any further rows of the load are the tensors of slots."""
    devices: Column
    """With `into`, the device of each of those arrays."""
    slots: SlotPlan | None = None
    """What is replaced in `into` at the end, if anything is."""
    in_place: tuple[list[str], Column]
    """With `slots`, the names of the leaves that are filled, and their `ref_rows`."""

    def __init__(self, table: ReadTable, ties: Ties) -> None:
        self.table, self.ties = table, ties
        order = read_order(table, ties.filled_by)
        self.slabs = plan_slabs(table, order)
        self.batches: list[TensorBatch] = in_batches(table, order, bool(self.slabs.sizes))
        self.reservations = Reservations(table, self.slabs, self.batches)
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
        self._saved = SavedState(catalog, skips_damage=args.names is not None)
        self._placements: dict[tuple[Placement, bool], int] = {}
        """The number of each placement of new results, and whether it is a meta one."""

    def plan(self) -> LoadPlan:
        """Plan the reads, and set the operation's `missing` and `unexpected`."""
        args, destinations = self._args, self._args.destinations
        has_one_array = destinations and destinations.is_one_array
        is_for_one_array = ONLY_ARRAY in args.key_number_of or has_one_array
        if is_for_one_array and ONLY_ARRAY not in self._catalog.tensors:
            raise TypeError(f"{self._source} has tensors by name, so into= and slices= take dicts")
        return self._plan_in_place(destinations) if destinations else self._plan_new_results()

    def result(self, plan: LoadPlan, arrays: Mapping[str, Any]) -> Any:
        """Return what the application gets, given the array of every name that has been read."""
        if destinations := self._args.destinations:
            if plan.slots:
                with self._args.allocator.on_callers_streams():
                    plan.slots.fill(arrays, plan.in_place, self._add_mismatches)
            return destinations.result
        head = self._catalog.head
        if head and head.format.is_single_array and self._args.names is None:
            return arrays[ONLY_ARRAY]
        if plan.tree:
            with self._args.allocator.on_callers_streams(), naming(self._source):
                return plan.tree.rebuild(arrays)
        metadata = plan.module_metadata
        result = {} if metadata is None else state.with_module_metadata({}, metadata)
        for rows in paced_slices(len(plan.table.names)):
            names = plan.table.names[rows]
            if self._op.missing:
                names = list(filter(arrays.__contains__, names))
            result.update(zip(names, map(arrays.__getitem__, names), strict=True))
        return result

    def _add_mismatches(self, missing: list[str], unexpected: list[str]) -> None:
        op = self._op
        op.missing, op.unexpected = [*op.missing, *missing], [*op.unexpected, *unexpected]
        if self._args.strict and (missing or unexpected):
            raise mismatch(self._source, op.missing, op.unexpected, self._catalog.tensors)

    def _plan_new_results(self) -> LoadPlan:
        op, args, tensors, head = self._op, self._args, self._catalog.tensors, self._catalog.head
        tree = self._saved.tree_of(head) if head and args.names is None else None
        if args.names is None:
            names, row_of, in_catalog = tensors.names, tensors.row_of, np.arange(len(tensors))
        else:
            in_catalog, row_of = tensors.rows_of(names := list(args.names)), args.names
        bound_for = np.full(len(names), self._bound_for(args.places.usual))
        if tree and tree.origins:
            of_origin = functools.cache(lambda each: self._bound_for(args.places.of(each)))
            bound_for = column_of(map(of_origin, map(tree.origins.get, names)))
        table = self._table(names, row_of, in_catalog, bound_for)
        op.missing = items_at(names, np.flatnonzero(in_catalog < 0)) + self._unknown_slices(row_of)
        if op.missing and args.strict:
            raise mismatch(self._source, op.missing, (), tensors)
        ties = Ties.none(in_catalog >= 0)
        views = StorageViews.plan(table, ties, args.key_number_of, is_whole=args.names is None)
        plan = LoadPlan(views.table, views.ties) if views else LoadPlan(table, ties)
        plan.views = views
        plan.tree, plan.module_metadata = tree, None if tree else self._saved.top_module_metadata
        return plan

    def _plan_in_place(self, destinations: Destinations) -> LoadPlan:
        op, args, tensors, refs = self._op, self._args, self._catalog.tensors, destinations.table
        trees = self._saved.nested_trees
        names, row_of, ref_rows = destinations.match(self._source, tensors, trees)
        bound_for = ref_kinds = refs.kind_numbers[ref_rows]
        slots = SlotPlan(self._source, destinations, self._saved, args.places)
        if slots.facing_tensors and args.strict:
            raise TypeError(
                f"{self._source}: into holds {quoted(slots.facing_tensors[0])}, which is no "
                "tensor, where the file has one: put a tensor there, or skip it with strict=False"
            )
        if for_slots := {n: each for n, each in paced(slots.tensors.items()) if n not in row_of}:
            names = [*names, *for_slots]
            bound_for = np.append(bound_for, column_of(map(self._bound_for, for_slots.values())))
            op.free_later(names, row_of := rows_by_name(names))
        in_catalog = tensors.rows_of(names)
        table, is_in_file = self._table(names, row_of, in_catalog, bound_for), in_catalog >= 0
        ties = find_ties(refs, ref_rows, is_in_file)
        unfilled = items_at(names, rows := np.flatnonzero(ties.filled_by == UNFILLED))
        if slots.has_work and rows.size and rows[-1] < ref_rows.size:
            unfilled = slots.put_off(
                dict(paced(zip(unfilled, ref_rows[rows].tolist(), strict=True)))
            )
        op.missing = unfilled + slots.missing + self._unknown_slices(row_of)
        if args.names is None:
            is_unread = np.ones(len(tensors), np.bool_)
            is_unread[in_catalog[is_in_file]] = False
            skipped = [name for name in paced(self._catalog.skipped) if name not in row_of]
            unread = items_at(tensors.names, np.flatnonzero(is_unread))
            op.unexpected = unread + skipped + slots.unexpected()
        fills_nothing = not is_in_file.any() and not slots.fills_any
        if (op.missing or op.unexpected) and (args.strict or fills_nothing):
            raise mismatch(self._source, op.missing, op.unexpected, tensors, fills_nothing)
        plan = LoadPlan(table, ties)
        plan.ref_rows = ref_rows
        plan.devices = column_of(kind.device for kind in refs.kinds)[ref_kinds]
        if slots.has_work:
            is_filled = ties.filled_by[: ref_rows.size] != UNFILLED
            names_filled = items_at(names, np.flatnonzero(is_filled))
            plan.slots, plan.in_place = slots, (names_filled, ref_rows[is_filled])
        else:
            op.free_later(*(each for tree in self._saved.trees for each in tree.containers))
        return plan

    def _bound_for(self, placement: Placement) -> int:
        """Return what stands for a new result in the column `bound_for` of `_table`."""
        return ~self._placements.setdefault((placement, placement.is_meta), len(self._placements))

    def _table(
        self, names: list[str], row_of: dict[str, int], in_catalog: Column, bound_for: Column
    ) -> ReadTable:
        """Check the first tensor of each kind, and return the table of all.

        `in_catalog` has each name's row in the catalog, or -1. `bound_for` has the kind of its
        array in `into`, or else the negative number that `_bound_for` gives.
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

    def _plan_kind(
        self, name: str, stored: TensorLayout, key_number: int, bound_for: int
    ) -> ReadKind:
        """Plan the kind whose first tensor has this name. The arguments are as in `_table`."""
        args = self._args
        if stored.unknown_dtype:
            raise FormatError(
                f"{self._source}: {quoted(name)} has the dtype {quoted(stored.unknown_dtype)}, "
                "which gpuio does not know. With names=, the other tensors still load"
            )
        key = None if key_number == _WHOLE else args.keys[key_number]
        try:
            if bound_for < 0:
                return new_kind(stored, key, list(self._placements)[~bound_for][0])
            assert args.destinations
            refs = args.destinations.table
            placement = args.places.for_meta_tensors if bound_for in refs.meta_kinds else None
            return kind_for(stored, key, refs.kinds[bound_for], args.cast, placement)
        except (IndexError, TypeError, ValueError) as error:
            raise type(error)(f"{self._source}: {quoted(name)}: {error}") from None
