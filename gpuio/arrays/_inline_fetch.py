"""Indexing on the caller's own thread, for host results whose bytes the page cache holds.

An operation costs twenty times as much as reading a short row. So `data[key]` tries this first, and
makes an ordinary fetch, which knows every case and raises every error, if it gets None.

The storage's `read_cached` reads without waiting for the disk, and then makes a `stat` of the name.
It takes no lock, so a forked worker uses it without opening the array again. Those two system calls
are most of a short row's cost, and neither can go. A mapping would save the read, but a truncation
would then raise SIGBUS. `fstat` is cheaper than `stat`, but misses a folder that was renamed and a
symlink that was changed.
"""

import bisect
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpuio.arrays._fetch import swap_width
from gpuio.arrays._storage import Storage
from gpuio.arrays._views import View
from gpuio.device import HOST, Placement

MAX_INLINE_BYTES = 4 << 20
"""Several workers are quicker for a larger result."""
MAX_INLINE_RUNS = 256
"""Each run is a system call, so the cache is quicker for more of them."""
MAX_BATCH_BYTES = 256 << 20
"""The limit for a DataLoader's batch, which has the other cores busy with other batches."""


class InlineFetcher:
    """Fetches from one array or view. Its storage must have `read_cached`."""

    def __init__(self, view: View, convert: Callable[[Any], Any] | None) -> None:
        self._view, self._convert = view, convert
        self._length, self._row_step = view.length, view.row_step
        self._row_shape, self._dtype = view.row.shape, view.row.dtype
        self._row_bytes = view.row.nbytes
        self._first_rows: list[int] = view.first_rows.tolist()
        self._origins: list[int] = view.origins.tolist()
        self._is_dense = view.is_dense
        is_simple = len(self._origins) == 1 and self._row_bytes <= MAX_INLINE_BYTES
        self._quick_length = self._length if is_simple else 0
        """The rows below this need no search for their segment, and no other check."""

    @classmethod
    def of(cls, view: View, placement: Placement) -> "InlineFetcher | None":
        """Return a fetcher, or None if the results need more than a copy of the rows' bytes."""
        dtype = view.row.dtype
        if placement.device != HOST or swap_width(dtype) or not view.has_dense_rows:
            return None
        if placement.framework == "numpy":
            return cls(view, None)
        if placement.framework == "jax":
            return cls(view, functools.partial(placement.finish, dtype=dtype))
        torch = sys.modules["torch"]
        if not (torch_dtype := getattr(torch, dtype.name, None)):
            return None
        if dtype.type.__module__ == "numpy":
            return cls(view, torch.from_numpy)
        bits = f"u{dtype.itemsize}"
        return cls(view, lambda array: torch.from_numpy(array.view(bits)).view(torch_dtype))

    def fetch(self, storage: Storage, key: Any) -> Any:
        """Return `data[key]`, or None."""
        offsets: int | bytes
        if type(key) is int and 0 <= key < self._quick_length:
            shape, offsets = self._row_shape, self._origins[0] + key * self._row_step
        elif type(key) is int or (isinstance(key, np.integer) and key.dtype.kind in "iu"):
            row = int(key) + self._length if key < 0 else int(key)
            if not 0 <= row < self._length or self._row_bytes > MAX_INLINE_BYTES:
                return None
            origin = self._origins[bisect.bisect(self._first_rows, row) - 1]
            shape, offsets = self._row_shape, origin + row * self._row_step
        elif type(key) is slice and self._is_dense and key.step is None:
            start, stop, _ = key.indices(self._length)
            if not 0 < (stop - start) * self._row_bytes <= MAX_INLINE_BYTES:
                return None
            shape = (stop - start, *self._row_shape)
            offsets = self._origins[0] + start * self._row_bytes
        elif isinstance(key, list | tuple | slice | np.ndarray) and _is_short(key, self._length):
            wanted = self._view.select(key, np.asarray)
            if not 0 < wanted.nbytes <= MAX_INLINE_BYTES or wanted.run_count > MAX_INLINE_RUNS:
                return None
            if not wanted.shape:  # Such a key may ask for a scalar, or for an array of no axes.
                return None
            shape, offsets = wanted.shape, wanted.run_offsets().tobytes()
        else:
            return None
        result = np.empty(shape, self._dtype)
        if not (read := storage.read_cached) or not read(offsets, result):
            return None
        stats = storage.core.stats
        stats.hits += 1
        stats.hit_bytes += result.nbytes
        if self._convert:
            return self._convert(result)
        return result if shape else result[()]

    def fetch_rows(self, storage: Storage, numbers: Sequence[int]) -> Any:
        """Return `data[numbers]` for a DataLoader's batch, or None."""
        if not 0 < len(numbers) * self._row_bytes <= MAX_BATCH_BYTES:
            return None
        try:
            rows = np.asarray(numbers)
        except (TypeError, ValueError):  # A sampler may give keys of any kind.
            return None
        # As unsigned integers, negative numbers are out of bounds too.
        if rows.dtype != np.int64 or rows.ndim != 1 or rows.view(np.uint64).max() >= self._length:
            return None
        result = np.empty((len(rows), *self._row_shape), self._dtype)
        read = storage.read_cached
        if not read or not read(self._view.offsets_of(rows).tobytes(), result):
            return None
        stats = storage.core.stats
        stats.hits += len(rows)
        stats.hit_bytes += result.nbytes
        return self._convert(result) if self._convert else result


def _is_short(key: Any, length: int) -> bool:
    """Return whether a key is all on the host, and so short that it is cheap to select twice."""
    if isinstance(key, tuple):
        return all(type(item) is slice or _is_short(item, length) for item in key) and (
            not key or type(key[0]) is not slice or _is_short(key[0], length)
        )
    if type(key) is slice:
        return len(range(length)[key]) <= MAX_INLINE_RUNS
    if isinstance(key, list):
        return len(key) <= MAX_INLINE_RUNS and all(isinstance(i, int | np.integer) for i in key)
    if isinstance(key, np.ndarray):
        return key.size <= MAX_INLINE_RUNS
    return key is None or isinstance(key, int | np.integer) or key is ...
