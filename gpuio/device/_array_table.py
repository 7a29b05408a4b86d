"""Reads the addresses and kinds of many arrays at once, as a save's call must."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio.device import _gpu

_FIELDS = 5


def array_table(
    arrays: list[Any],
    part: slice,
    classes: set[type],
    number_of_kind: Callable[[Any, int], int],
    keep: list[object],
) -> NDArray[np.int64]:
    """Read a part of a list, up to the first array that is not plain. This holds the GIL.

    A *plain* array is of one of `classes`, valid and C-contiguous, and declares no stream. It also
    has a kind: `number_of_kind(array, index)` is not -1. The index counts from the part's start.
    That answer must follow from the array's `dtype` and shape, and is not asked for each array.

    Return a table with a column for each array. Its rows are the `address`, `nbytes`, `device` and
    `stream_device` of `Memory`, and the kind's number. Each array's `keep` is added to that list.
    """
    table = _gpu.array_table(arrays, part.start, part.stop, classes, number_of_kind, keep)
    return np.frombuffer(table, np.int64).reshape(-1, _FIELDS).T
