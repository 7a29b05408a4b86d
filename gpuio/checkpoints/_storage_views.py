"""Makes new results as `torch.load` does: as views of storages, each of which is read once.

The load's table gets one more row for each such storage. That row has the name of the storage's
first view, and fills the rows of all its views. Most tensors are simply all of their own storage,
and need none of this.
"""

import collections
import sys
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpuio._runtime.gil import paced, sort_paced
from gpuio.checkpoints._allocator import finish, needs_finish
from gpuio.checkpoints._read_table import ABSENT, ReadKind, ReadTable
from gpuio.checkpoints._strides import StridedLayout
from gpuio.checkpoints._tied_weights import Ties
from gpuio.device import cupy_on
from gpuio.formats import Column, StorageView, TensorLayout, column_of, items_at

MAX_ITEMSIZE = 16
MAX_SPAN_RATIO = 2
"""A view whose gaps would make it more than so many times as long is read by itself if it can."""


class _Span(NamedTuple):
    """A range of a storage, which is read as one row, and the rows of the views that lie in it."""

    start: int
    end: int
    rows: list[int]


class StorageViews:
    """The rows of a load that are views, and the rows of their storages."""

    def __init__(self, table: ReadTable, ties: Ties, spans: list[_Span]) -> None:
        self._first_storage_row, self._spans = len(table.names), spans
        kinds, number_of = list(table.kinds), dict[ReadKind, int]()
        for kind in (storage_kinds := [_kind_of(table, span) for span in paced(spans)]):
            if number_of.setdefault(kind, len(kinds)) == len(kinds):
                kinds.append(kind)
        firsts = column_of(span.rows[0] for span in spans)
        self.table = ReadTable(
            table.names + items_at(table.names, firsts),
            table.row_of,
            table.shards,
            np.append(table.shard_numbers, table.shard_numbers[firsts]),
            np.append(table.offsets, column_of(span.start for span in spans)),
            kinds,
            np.append(table.kind_numbers, column_of(map(number_of.__getitem__, storage_kinds))),
        )
        storage_rows = self._first_storage_row + np.arange(len(spans))
        self.ties = ties._replace(filled_by=np.append(ties.filled_by, storage_rows))
        for row, span in paced(zip(storage_rows.tolist(), spans, strict=True)):
            self.ties.filled_by[span.rows] = row
            if len(span.rows) > 1:
                self.ties.others_of[row] = span.rows[1:]

    @classmethod
    def plan(
        cls, table: ReadTable, ties: Ties, sliced: Container[str], is_whole: bool
    ) -> "StorageViews | None":
        """Return None if no row is a view. Unless `is_whole`, only what the views need is read."""
        if not any(shard.header.views for shard in table.shards):
            return None
        by_storage = collections.defaultdict[object, list[int]](list)
        for row in paced(np.flatnonzero(table.kind_numbers != ABSENT).tolist()):
            if table.names[row] not in sliced and (view := _view_at(table, row)):
                shard_number, placement = (
                    table.shard_numbers.item(row),
                    table.kind_at(row).placement,
                )
                by_storage[shard_number, view.storage_number, placement].append(row)
        find = _whole_storage if is_whole else _needed_spans
        spans = [span for rows in paced(by_storage.values()) for span in find(table, rows)]
        return cls(table, ties, spans) if spans else None

    def results(self, rows: Column, arrays: list[Any]) -> list[Any]:
        """Return the results of a batch's filled arrays, and then those of the tied rows."""
        results, tied = [], list[Any]()
        for row, array in paced(zip(rows.tolist(), arrays, strict=True)):
            if row >= self._first_storage_row:
                first, *others = self._views_of(self._spans[row - self._first_storage_row], array)
                results.append(first)
                tied += others
            else:
                kind = self.table.kind_at(row)
                results.append(finish(kind, array) if needs_finish(kind) else array)
        return results + tied

    def _views_of(self, span: _Span, storage: Any) -> Iterator[Any]:
        table, made = self.table, dict[int, Any]()
        for row in paced(span.rows):
            kind, view = table.kind_at(row), _view_at(table, row)
            assert view and kind.placement
            if view.tensor_number not in made:
                make = _torch_view if kind.placement.framework == "torch" else _array_view
                offset = table.starts.item(row) - span.start
                made[view.tensor_number] = make(storage, offset, kind, view)
            yield made[view.tensor_number]


def _view_at(table: ReadTable, row: int) -> StorageView | None:
    return table.shards[table.shard_numbers.item(row)].header.views.get(table.names[row])


def _whole_storage(table: ReadTable, rows: list[int]) -> Iterator[_Span]:
    view = _view_at(table, rows[0])
    assert view
    yield _Span(view.storage_offset, view.storage_offset + view.storage_bytes, rows)


def _needed_spans(table: ReadTable, rows: list[int]) -> Iterator[_Span]:
    """Yield a span for each run of these views that reach into one another."""
    sort_paced(rows, table.starts.item)
    spans: list[_Span] = []
    for row in paced(rows):
        start = table.starts.item(row)
        end = start + table.kind_at(row).stored.span_bytes
        if spans and start < spans[-1].end:
            spans[-1] = spans[-1]._replace(end=max(end, spans[-1].end))
            spans[-1].rows.append(row)
        else:
            spans.append(_Span(start, end, [row]))
    for start, end, within in paced(spans):
        view, stored = _view_at(table, within[0]), table.kind_at(within[0]).stored
        assert view
        is_plain = len(within) == 1 and not (
            view.is_parameter or view.requires_grad or stored.packed
        )
        if is_plain and end - start > MAX_SPAN_RATIO * stored.nbytes:
            continue
        if any(table.kind_at(row).stored.dtype != stored.dtype for row in paced(within)):
            start -= (start - view.storage_offset) % MAX_ITEMSIZE  # This keeps all of them aligned.
        yield _Span(start, end, within)


def _kind_of(table: ReadTable, span: _Span) -> ReadKind:
    """Return how to read a span: as bytes, unless those of each element have to be swapped."""
    first = table.kind_at(span.rows[0])
    dtype = np.dtype(np.uint8) if first.stored.dtype.isnative else first.stored.dtype
    shape = ((span.end - span.start) // dtype.itemsize,)
    in_file = StridedLayout.contiguous(0, shape, dtype.itemsize)
    return ReadKind(TensorLayout(shape, dtype, 0), in_file, first.placement, dtype.isnative)


def _torch_view(storage: Any, offset: int, kind: ReadKind, view: StorageView) -> Any:
    """Return a tensor on the memory of `storage`, from an offset in bytes on."""
    torch, stored, itemsize = sys.modules["torch"], kind.stored, kind.stored.dtype.itemsize
    name = view.torch_dtype if stored.packed else stored.dtype.name
    # To autograd, a tensor that gets its storage by `set_` is no view of another.
    tensor = storage.new_empty(0, dtype=getattr(torch, name, torch.uint8))
    strides = [stride // itemsize for stride in stored.strides]
    tensor.set_(storage.untyped_storage(), offset // itemsize, stored.shape, strides)
    if stored.is_lazy:
        torch._C._set_conj(tensor, stored.is_conjugated)
        torch._C._set_neg(tensor, stored.is_negated)
    if view.is_parameter:
        return torch.nn.Parameter(tensor, view.requires_grad)
    return tensor.requires_grad_(view.requires_grad)


def _array_view(storage: Any, offset: int, kind: ReadKind, _: StorageView) -> Any:
    """Do as `_torch_view` does, where `storage` is NumPy's or CuPy's. JAX gets a copy."""
    assert kind.placement
    stored, dtype = kind.stored, kind.placement.storage_dtype(kind.result_dtype)
    is_copied = kind.placement.framework == "jax"
    if isinstance(storage, np.ndarray):
        data = storage.view(np.uint8)
        array = stored.values_of(np.ndarray(stored.shape, dtype, data, offset, stored.strides))
        return finish(kind, array.copy() if is_copied else array)
    with cupy_on(kind.placement.device) as cupy:
        array = cupy.ndarray(stored.shape, dtype, storage.data + offset, stored.strides)
        array = stored.values_of(array)
        return finish(kind, array.copy() if is_copied else array)
