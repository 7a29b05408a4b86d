"""Takes the order of an epoch from the application's own sampler."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

ENDLESS_AFTER = 1 << 25
"""An iterable that gives more than this, and more than its length, is taken to be endless."""
INDICES_PER_STEP = 1 << 14


def checked_indices(indices: Any, length: int) -> NDArray[np.int64]:
    """Return a copy of some row numbers, none of them negative, or raise an error that says why."""
    if hasattr(indices, "shape"):
        if hasattr(indices, "cpu"):
            indices = indices.cpu()
        elif hasattr(indices, "__cuda_array_interface__") and hasattr(indices, "get"):
            indices = indices.get()
        return _checked_part(np.asarray(indices), length)
    if not isinstance(indices, Iterable):
        raise TypeError(f"indices must be an iterable of rows, not {type(indices).__name__}")
    parts, items = [np.empty(0, np.int64)], iter(indices)
    count, limit = 0, max(operator.length_hint(indices), ENDLESS_AFTER)
    while part := list(itertools.islice(items, INDICES_PER_STEP)):
        if isinstance(part[0], list | tuple):
            raise TypeError("indices must give row numbers, not batches of them: pass the sampler")
        parts.append(_checked_part(np.asarray(part), length))
        if (count := count + len(part)) > limit:
            raise ValueError(
                f"indices gave over {limit} rows, and seems to be endless: "
                "give the rows of one epoch, as an array"
            )
    return np.concatenate(parts)


def _checked_part(rows: NDArray[Any], length: int) -> NDArray[np.int64]:
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise TypeError(
            f"indices must be integers on one axis, not the shape {rows.shape} of {rows.dtype}"
        )
    if not rows.size:
        return np.empty(0, np.int64)
    least = int(rows.min())
    for row in (least, int(rows.max())):
        if not -length <= row < length:
            raise IndexError(f"indices has the row {row}, but the arrays have {length} rows")
    copy = rows.astype(np.int64)
    return copy % length if least < 0 else copy
