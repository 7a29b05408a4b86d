"""Turns pieces into what is read or written for them.

*Runs* are a table as a `Transfer` has it: offsets, addresses, and ends when laid end to end.
"""

from collections.abc import Iterator

import numpy as np

from gpuio.arrays._indexing import Axis, Integers, Pieces, Selection
from gpuio.device import _gpu
from gpuio.device._gpu import LINE_BYTES, PIECE_BYTES
from gpuio.formats import TensorLayout

Runs = Integers

GAP_LINES = 4
"""Reading this many that nobody wants is cheaper than another read."""
LINE_BITS = LINE_BYTES.bit_length() - 1
_SPAN_BITS = (PIECE_BYTES // LINE_BYTES + 1).bit_length()


def joined(pieces: Pieces) -> Runs:
    """Just their bytes, in their places. Those that follow each other at both ends are one."""
    if pieces.shape[1] == 1:
        return pieces.copy()
    begins = np.ones(pieces.shape[1], np.bool_)
    begins[1:] = (pieces[:2, 1:] != pieces[:2, :-1] + pieces[2, :-1]).any(axis=0)
    runs = pieces.compress(begins, axis=1)
    runs[2] = pieces[2].cumsum()[np.roll(begins, -1)]
    return runs


def lines_around(pieces: Pieces) -> Runs:
    """The lines that hold them, in order, for a place at address 0. Near pieces share a run."""
    if pieces.shape[1] == 1:  # as for a fetch of one row, where NumPy's calls would be most of it
        offset, _, size = pieces[:, 0].tolist()
        start = offset // LINE_BYTES * LINE_BYTES
        end = -(-(offset + size) // LINE_BYTES) * LINE_BYTES
        return np.array([[start], [0], [end - start]], np.int64)
    # A piece's first line and count of lines make one number, since a plain sort is quickest.
    firsts = pieces[0] >> LINE_BITS
    spans = ((pieces[0] + pieces[2] - 1) >> LINE_BITS) - firsts + 1
    spans |= firsts << _SPAN_BITS
    spans.sort()
    firsts = spans >> _SPAN_BITS
    ends = np.maximum.accumulate(firsts + (spans & ((1 << _SPAN_BITS) - 1)))

    begins = np.ones(firsts.size, np.bool_)
    begins[1:] = firsts[1:] - ends[:-1] > GAP_LINES
    firsts = firsts[begins]
    lengths = ends[np.roll(begins, -1)] - firsts
    runs = np.empty((3, firsts.size), np.int64)
    runs[0], runs[2] = firsts, lengths.cumsum()
    np.subtract(runs[2], lengths, out=runs[1])
    runs <<= LINE_BITS
    return runs


def set_apart(pieces: Pieces) -> tuple[Pieces, Pieces]:
    """Most of those that would be a run of whole lines to themselves; and the others."""
    if np.bitwise_or.reduce(pieces[0::2], axis=None) % LINE_BYTES:
        return pieces[:, :0], pieces
    both = np.empty_like(pieces)
    count = _gpu.set_apart(pieces, GAP_LINES * LINE_BYTES, both)
    alone, rest = np.split(both.reshape(-1), [3 * count])
    return alone.reshape(3, -1), rest.reshape(3, -1)


def in_loads(pieces: Pieces, most_bytes: int) -> Iterator[tuple[Pieces, Runs]]:
    """The pieces in groups, each with lines of at most so many bytes."""
    runs = lines_around(pieces)
    if runs[2, -1] <= most_bytes:
        yield pieces, runs
        return
    groups = min(int(runs[2, -1]) // most_bytes + 1, pieces.shape[1])
    for group in np.array_split(pieces[0].argsort(), groups):
        yield from in_loads(pieces.take(group, axis=1), most_bytes)


def pieces_in_steps(pieces: Pieces, nbytes: int, step_bytes: int) -> list[Pieces]:
    """The pieces, which have `nbytes` in all, in order and in groups of about `step_bytes`."""
    if nbytes <= step_bytes:
        return [pieces]
    count = min(-(-nbytes // step_bytes), pieces.shape[1])
    return [group.copy() for group in np.array_split(pieces, count, axis=1)]


def runs_in_steps(runs: Runs, step_bytes: int) -> list[Runs]:
    """The runs, cut into tables of `step_bytes`."""
    ends, parts = runs[2], []
    if ends[-1] <= step_bytes:
        return [runs]
    for start in range(0, int(ends[-1]), step_bytes):
        end = min(start + step_bytes, int(ends[-1]))
        first, last = ends.searchsorted(start, "right"), ends.searchsorted(end)
        part = runs[:, first : last + 1].copy()
        part[:2, 0] += start - (ends[first - 1] if first else 0)
        part[2, -1] = end
        part[2] -= start
        parts.append(part)
    return parts


def first_rows(tensor: TensorLayout, rows: range, most_bytes: int) -> Selection:
    """As many of these as fit with the lines around them, or else the start of the first."""
    if not rows or not tensor.nbytes:
        return Selection.of(0, [], 0)
    height, step = tensor.shape[0], tensor.strides[0]
    columns = tensor.nbytes // (height * step)  # in C's order, one
    if columns == 1:
        return Selection.of(rows.start * step, [], min(len(rows) * step, most_bytes))
    run_bytes = min(max((most_bytes // columns - LINE_BYTES) // step, 1), len(rows)) * step
    cost = run_bytes + LINE_BYTES
    if height * step - cost <= GAP_LINES * LINE_BYTES:  # what lies between is read too
        cost = height * step
    axis = Axis(min(columns, most_bytes // cost), height * step)
    return Selection.of(rows.start * step, [axis], run_bytes)


def bytes_in(pieces: Pieces) -> int:
    return int(pieces.item(2) if pieces.shape[1] == 1 else pieces[2].sum())


def sizes_of(runs: Runs) -> Integers:
    sizes: Integers = runs[2].copy()
    sizes[1:] -= runs[2, :-1]
    return sizes
