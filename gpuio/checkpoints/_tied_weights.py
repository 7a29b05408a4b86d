"""Names of `into` may share their memory, as tied weights do. That memory is filled only once.

- The file may lack a name whose memory lies within a tensor that is loaded.
- If the file has both names, their values must be equal where they overlap, after any cast. They
  are read and compared first, and a difference is a `ValueError`. So `google/flan-t5-small`, whose
  head differs from its embedding, needs a model that does not tie the two.
"""

import bisect
import collections
import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuio._runtime.gil import paced
from gpuio.checkpoints._overlaps import DestinationSpan, overlapping_pairs
from gpuio.checkpoints._strides import StridedLayout
from gpuio.checkpoints._tensor_ref_table import TensorRefTable
from gpuio.formats import Column, column_of

UNFILLED = -1


class Ties(NamedTuple):
    """How the rows of a load share their destinations."""

    filled_by: Column
    """For each row, the row whose read fills it, or `UNFILLED`. Mostly that is the row itself."""
    others_of: dict[int, list[int]]
    """For a row that fills others besides itself, those others."""
    to_compare: list[tuple[int, int]]
    """Rows whose destinations share memory, and which must be equal there."""

    @classmethod
    def none(cls, is_in_file: NDArray[np.bool_]) -> "Ties":
        return cls(np.where(is_in_file, np.arange(is_in_file.size), UNFILLED), {}, [])


def find_ties(table: TensorRefTable, table_rows: Column, is_in_file: NDArray[np.bool_]) -> Ties:
    """Keep one read for each memory. Row `i` of the load goes to `table_rows[i]` of the table.

    The load may have further rows, which share nothing.
    """
    ties = Ties.none(is_in_file)
    for spans in _intersecting_spans(table, table_rows):
        present = [span for span in paced(spans) if is_in_file[span.row]]
        absent = [span for span in paced(spans) if not is_in_file[span.row]]
        for row, filling in _fillers(present, absent, ties.to_compare):
            ties.filled_by[row] = filling
            ties.others_of.setdefault(filling, []).append(row)
    return ties


def _intersecting_spans(
    table: TensorRefTable, table_rows: Column
) -> Iterator[list[DestinationSpan]]:
    """Yield each run of two or more destinations whose ranges of addresses reach into one another.

    Most destinations are in none, and so Python never looks at them.
    """
    layouts = [kind.layout for kind in table.kinds]
    bounds = (layout.bounds() if layout.nbytes else (0, 0) for layout in paced(layouts))
    by_kind = column_of(itertools.chain.from_iterable(bounds)).reshape(-1, 2)
    kinds, addresses = table.kind_numbers[table_rows], table.addresses[table_rows]
    lows, highs = addresses + by_kind[kinds, 0], addresses + by_kind[kinds, 1]

    rows = np.flatnonzero(lows < highs)
    rows = rows[lows[rows].argsort()]
    is_apart = lows[rows[1:]] >= np.maximum.accumulate(highs[rows[:-1]])
    edges = np.concatenate(([0], np.flatnonzero(is_apart) + 1, [rows.size]))
    for run in np.flatnonzero(np.diff(edges) > 1):
        yield [
            DestinationSpan(
                lows.item(row),
                highs.item(row),
                layouts[kinds.item(row)]._replace(start=addresses.item(row)),
                row,
            )
            for row in paced(np.sort(rows[edges[run] : edges[run + 1]]).tolist())
        ]


def _fillers(
    present: list[DestinationSpan], absent: list[DestinationSpan], to_compare: list[tuple[int, int]]
) -> Iterator[tuple[int, int]]:
    """Yield each row that another's read fills, and that other. Add the pairs that must agree."""
    sharing: dict[StridedLayout, list[DestinationSpan]] = collections.defaultdict(list)
    for span in paced(present):
        sharing[span.layout].append(span)
    # Only the last is read into the memory, once the others have been found to equal it.
    kept = [group[-1] for group in paced(sharing.values())]
    to_compare += overlapping_pairs(kept)
    for *others, last in paced(sharing.values()):
        for other in others:
            to_compare.append((other.row, last.row))
            yield other.row, last.row
    if not absent:
        return

    # A name that the file lacks is also filled if it lies within a tensor that has no gaps.
    gapless = [span for span in paced(kept) if span.high - span.low == span.layout.nbytes]
    gapless.sort(key=operator.attrgetter("low"))
    lows = [span.low for span in gapless]
    # Of the spans up to each index, this is the one that reaches highest.
    highest = list(itertools.accumulate(paced(gapless), _higher))
    for span in paced(absent):
        below = bisect.bisect_right(lows, span.low)
        if span.layout in sharing:
            yield span.row, sharing[span.layout][-1].row
        elif below and highest[below - 1].high >= span.high:
            yield span.row, highest[below - 1].row


def _higher(first: DestinationSpan, second: DestinationSpan) -> DestinationSpan:
    return first if first.high >= second.high else second
