"""The tensors of a load, as columns.

Tensors that are read in the same way, but from other offsets and to other addresses, are of one
*kind*. A model has few kinds, so each is checked and planned only once.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from gpuio._runtime.gil import paced
from gpuio.checkpoints._shard import Shard
from gpuio.checkpoints._strides import CopyPlan, StridedLayout
from gpuio.checkpoints._tensor_ref import TensorRef, native_order
from gpuio.device import Placement
from gpuio.formats import Column, TensorLayout, column_of

ABSENT = -1
"""The kind number of a name that the file lacks."""


class ReadKind(NamedTuple):
    """How to read a tensor whose offset in its file is 0."""

    stored: TensorLayout
    """The whole tensor, as its file's header describes it."""
    in_file: StridedLayout
    """The elements to read, which are fewer if the load has a slice for the tensor."""
    placement: Placement | None
    """Where to allocate the result, unless the tensor is read into an array of `into`."""
    is_one_piece: bool
    """Whether those elements are one run of bytes, which its destination takes as they are."""
    cast_to: np.dtype[Any] | None = None
    """The dtype of a new result that replaces a meta tensor of another dtype."""

    @property
    def result_dtype(self) -> np.dtype[Any]:
        """The dtype of a new result."""
        return native_order(self.stored.dtype) if self.cast_to is None else self.cast_to

    @property
    def result_bytes(self) -> int:
        return math.prod(self.in_file.shape) * self.result_dtype.itemsize

    @property
    def bytes_to_read(self) -> int:
        return 0 if self.placement and self.placement.is_meta else self.in_file.nbytes


def is_one_piece(
    in_file: StridedLayout, stored: np.dtype[Any], in_memory: StridedLayout, wanted: np.dtype[Any]
) -> bool:
    """Return whether these elements are one run of bytes, which the memory takes as they are."""
    return stored == wanted and not CopyPlan.of(in_file, in_memory).axes


@dataclasses.dataclass(slots=True, eq=False)
class TensorRead:
    """One row of the table as an object, for a tensor that goes through the host."""

    name: str
    shard: Shard
    stored: TensorLayout
    in_file: StridedLayout
    destination: TensorRef


class ReadGroup(NamedTuple):
    """Reads of one kind, from one file."""

    starts: Column
    """The offset of each one's first element."""
    addresses: Column
    """Where each one's first element goes."""
    read_at: Callable[[int], TensorRead]

    @classmethod
    def of_one(cls, read: TensorRead) -> "ReadGroup":
        start, address = np.array([[read.in_file.start], [read.destination.layout.start]], np.int64)
        return cls(start, address, lambda _: read)


class ReadTable:
    """A row for each name that the application has asked for, in the order of its result."""

    def __init__(
        self,
        names: list[str],
        row_of: dict[str, int],
        shards: list[Shard],
        shard_numbers: Column,
        offsets: Column,
        kinds: list[ReadKind],
        kind_numbers: Column,
    ) -> None:
        self.names, self.row_of = names, row_of
        self.shards, self.shard_numbers = shards, shard_numbers
        self.kinds, self.kind_numbers = kinds, kind_numbers
        self.offsets = offsets
        self.sizes = self.by_kind(kind.bytes_to_read for kind in paced(kinds))
        """How many bytes each row has to read."""
        self.starts = offsets + self.by_kind(kind.in_file.start for kind in paced(kinds))
        """The offset of each row's first element."""
        self.is_one_piece = self.by_kind(kind.is_one_piece for kind in paced(kinds)) != 0
        self.is_new = self.by_kind(kind.placement is not None for kind in paced(kinds))
        """For each row, 1 if its array is to be allocated, and 0 if it is one of `into`."""

    def by_kind(self, values: Iterable[int]) -> Column:
        """Turn a value for each kind into a column. An absent row gets 0."""
        return np.append(column_of(values), 0)[self.kind_numbers]

    def kind_at(self, row: int) -> ReadKind:
        return self.kinds[self.kind_numbers.item(row)]

    def read(self, row: int, destination: TensorRef) -> TensorRead:
        kind, shard = self.kind_at(row), self.shards[self.shard_numbers.item(row)]
        stored = kind.stored._replace(offset=self.offsets.item(row))
        in_file = kind.in_file._replace(start=self.starts.item(row))
        return TensorRead(self.names[row], shard, stored, in_file, destination)
