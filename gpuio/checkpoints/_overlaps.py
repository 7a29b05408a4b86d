"""Finds the tensors of a load whose destinations share bytes. It reads no memory and no file."""

import itertools
import math
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuio.checkpoints._strides import Grid
from gpuio.checkpoints._tensor_read import Item

MAX_OVERLAP_WORK = 10_000
"""NumPy's exact test can take exponential time. Beyond this, two views are assumed to overlap."""


class _Span(NamedTuple):
    """The range that holds an item's destination, in addresses or in offsets within a row."""

    low: int
    high: int
    grid: Grid
    item: Item


def overlapping_pairs(items: list[Item]) -> Iterator[tuple[Item, Item]]:
    """Yield the pairs of items whose destinations may have a byte in common."""
    for cluster in _clusters([_span_of(item) for item in items if 0 not in item.source.shape]):
        for spans in _clusters(_within_a_row(cluster)):
            for index, first in enumerate(spans):
                for second in itertools.islice(spans, index + 1, None):
                    if second.low >= first.high:
                        break
                    if _share_bytes(first.grid, second.grid):
                        yield first.item, second.item


def _span_of(item: Item) -> _Span:
    assert item.out
    grid = item.out.grid
    low, high = (grid.start, grid.start + grid.nbytes) if item.out.is_contiguous else grid.bounds()
    return _Span(low, high, grid, item)


def _clusters(spans: list[_Span]) -> Iterator[list[_Span]]:
    """Yield each run of two or more spans that reach into one another, in ascending order."""
    cluster: list[_Span] = []
    end = 0
    for span in sorted(spans, key=lambda span: span.low):
        if span.low >= end:
            if len(cluster) > 1:
                yield cluster
            cluster = []
        cluster.append(span)
        end = max(end, span.high)
    if len(cluster) > 1:
        yield cluster


def _within_a_row(spans: list[_Span]) -> list[_Span]:
    """If the spans are blocks of columns of one matrix, return the part of a row that each has.

    The address ranges of all such blocks intersect, so without this every pair would be tested.
    """
    row_bytes = math.gcd(*(_longest_stride(span.grid) for span in spans))
    if not row_bytes:
        return spans
    columns = []
    for span in spans:
        grid = span.grid
        strides = tuple(stride if stride % row_bytes else 0 for stride in grid.strides)
        low, high = grid._replace(strides=strides).bounds()
        offset = (low - spans[0].low) % row_bytes
        if offset + high - low > row_bytes:
            return spans
        columns.append(span._replace(low=offset, high=offset + high - low))
    return columns


def _longest_stride(grid: Grid) -> int:
    axes = zip(grid.shape, grid.strides, strict=True)
    return max((abs(stride) for length, stride in axes if length > 1), default=0)


def _share_bytes(first: Grid, second: Grid) -> bool:
    try:
        return np.shares_memory(_describe(first), _describe(second), MAX_OVERLAP_WORK)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def _describe(grid: Grid) -> NDArray[Any]:
    """Return an array with the grid's addresses. They may be a GPU's, so it must not be read."""
    interface = {
        "data": (grid.start, True),
        "shape": grid.shape,
        "strides": grid.strides,
        "typestr": f"|V{grid.itemsize}",
        "version": 3,
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
