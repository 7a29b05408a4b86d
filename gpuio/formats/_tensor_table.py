"""The tensors of a file, or of several, as columns.

A model has many tensors, of few *kinds*: a kind is all that a `TensorLayout` says but the offset.
So Python runs once for each kind, and NumPy does what has to be done for each tensor.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio._runtime.gil import paced, paced_slices
from gpuio.formats._tensor_layout import TensorLayout, dtype_key

Column = NDArray[np.int64]

_VALUES_PER_SLICE = 512


class TensorTable(Mapping[str, TensorLayout]):
    """Tensors by name, each of which is a row. Looking one up makes its `TensorLayout`."""

    def __init__(
        self,
        names: list[str],
        row_of: dict[str, int],
        offsets: Column,
        kind_numbers: Column,
        kinds: list[TensorLayout],
    ) -> None:
        """`row_of` is `rows_by_name(names)`. The offset of each of the `kinds` is 0."""
        self.names, self.row_of, self.offsets = names, row_of, offsets
        self.kind_numbers, self.kinds = kind_numbers, kinds

    @classmethod
    def of(cls, tensors: Mapping[str, TensorLayout]) -> "TensorTable":
        """Return any mapping as a table."""
        if isinstance(tensors, TensorTable):
            return tensors
        names, (kinds, numbers) = list(tensors), distinct_kinds(tensors.values())
        offsets = column_of(tensor.offset for tensor in tensors.values())
        return cls(names, rows_by_name(names), offsets, numbers, kinds)

    def __getitem__(self, name: str) -> TensorLayout:
        row = self.row_of[name]
        return self.kinds[self.kind_numbers.item(row)]._replace(offset=self.offsets.item(row))

    def __contains__(self, name: object) -> bool:
        return name in self.row_of

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def rows_of(self, names: list[str]) -> Column:
        """Return the row of each name, or -1 for one that the table lacks."""
        # A state is often loaded into one like it, and comparing is quicker than looking up.
        parts = paced_slices(len(names), _VALUES_PER_SLICE)
        if all(names[part] == self.names[part] for part in parts):
            return np.arange(len(names))
        return column_of(map(self.row_of.get, names, itertools.repeat(-1)))


def distinct_kinds(tensors: Iterable[TensorLayout]) -> tuple[list[TensorLayout], Column]:
    """Return the different kinds of these tensors, and the index among them of each tensor's."""
    kinds: list[TensorLayout] = []
    number_of: dict[tuple[Any, ...], int] = {}

    def number(tensor: TensorLayout) -> int:
        shape, dtype, _, *rest = tensor
        found = number_of.setdefault((shape, dtype_key(dtype), *rest), len(kinds))
        if found == len(kinds):
            kinds.append(tensor._replace(offset=0))
        return found

    return kinds, column_of(map(number, paced(tensors)))


def rows_by_name(names: list[str]) -> dict[str, int]:
    """Return the index of each name. For a name that comes more than once, that is its last."""
    row_of: dict[str, int] = {}
    for rows in paced_slices(len(names), _VALUES_PER_SLICE):
        row_of.update(zip(names[rows], range(rows.start, rows.stop), strict=True))
    return row_of


def first_repeat(names: list[str]) -> tuple[int, int]:
    """Return both indices of the first name that comes again. There must be such a name."""
    seen: dict[str, int] = {}
    pairs = ((seen.setdefault(name, index), index) for index, name in enumerate(paced(names)))
    return next(pair for pair in pairs if pair[0] != pair[1])


def column_of(values: Iterable[int]) -> Column:
    """Return the integers as a column, and share the GIL meanwhile."""
    rest, parts = iter(values), []
    for _ in paced(itertools.count()):
        parts.append(np.fromiter(itertools.islice(rest, _VALUES_PER_SLICE), np.int64))
        if parts[-1].size < _VALUES_PER_SLICE:
            break
    return np.concatenate(parts)


def items_at(items: Sequence[Any], indices: Column) -> list[Any]:
    """Return the item at each index, and share the GIL meanwhile."""
    found: list[Any] = []
    for part in paced_slices(indices.size, _VALUES_PER_SLICE):
        found += map(items.__getitem__, indices[part].tolist())
    return found


def distinct_rows(*columns: Column) -> tuple[Column, Column]:
    """Number the different rows of some columns, in the order in which each first appears.

    Return the first row that has each number, and the number of each row.
    """
    count = columns[0].size
    columns = tuple(each for each in columns if count and each.min() != each.max()) or columns[:1]
    if len(columns) == 1 and count and int(columns[0].max()) - int(columns[0].min()) < 4 * count:
        return _distinct_values(columns[0] - columns[0].min())
    order = np.lexsort(columns)
    is_new = np.zeros(order.size, np.bool_)
    is_new[:1] = True
    for column in columns:
        in_order = column[order]
        is_new[1:] |= in_order[1:] != in_order[:-1]
    # The sort is stable, so each run of equal rows starts with the first of them.
    first_of_run = order[is_new]
    first_rows = np.sort(first_of_run)
    numbers = np.empty(order.size, np.int64)
    numbers[order] = first_rows.searchsorted(first_of_run)[is_new.cumsum() - 1]
    return first_rows, numbers


def _distinct_values(values: Column) -> tuple[Column, Column]:
    """Do as `distinct_rows` does without sorting the rows, for small values that start at 0."""
    first_of_value = np.full(values.max() + 1, values.size)
    np.minimum.at(first_of_value, values, np.arange(values.size))
    firsts = first_of_value[values]
    is_first = firsts == np.arange(values.size)
    return np.flatnonzero(is_first), (is_first.cumsum() - 1)[firsts]


def runs_of(*columns: Column) -> Iterator[slice]:
    """Yield each run of neighbouring rows that are equal, and share the GIL meanwhile."""
    is_last = np.zeros(columns[0].size, np.bool_)
    is_last[-1:] = True
    for column in columns:
        is_last[:-1] |= column[1:] != column[:-1]
    start = 0
    for last in paced(np.flatnonzero(is_last).tolist()):
        yield slice(start, start := last + 1)
