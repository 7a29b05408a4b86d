"""Scattered direct reads by Linux's own AIO, with no Python for each: the ceiling of a disk."""

import ctypes
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

SYSCALLS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}
"""io_setup, io_destroy, io_submit and io_getevents."""
IOCB = np.dtype(
    {
        "names": ["fd", "address", "nbytes", "offset"],
        "formats": ["u4", "u8", "u8", "i8"],
        "offsets": [20, 24, 32, 40],
        "itemsize": 64,
    }
)
"""All its other fields are zero for a read."""
RESULT = 2  # of an event's four numbers

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


class Reader:
    """Each thread keeps `depth` reads in flight."""

    def __init__(self, threads: int, depth: int) -> None:
        setup, self._destroy, self._submit, self._reap = SYSCALLS[platform.machine()]
        self._depth, self._contexts = depth, np.zeros((threads, 1), np.int64)
        for context in self._contexts:
            _call(setup, depth, context.ctypes.data)

    def read(self, path: str, rows: Any, offsets: Any) -> None:
        blocks, nbytes = np.zeros(len(rows), IOCB), rows.shape[1]
        blocks["address"] = rows.ctypes.data + np.arange(len(rows)) * nbytes
        blocks["nbytes"], blocks["offset"] = nbytes, offsets
        pointers = blocks.ctypes.data + np.arange(len(rows)) * IOCB.itemsize
        blocks["fd"] = fd = os.open(path, os.O_RDONLY | os.O_DIRECT)
        try:
            with ThreadPoolExecutor(threads := len(self._contexts)) as pool:
                shares = np.array_split(pointers, threads)
                list(pool.map(self._run, self._contexts[:, 0].tolist(), shares))
        finally:
            os.close(fd)

    def close(self) -> None:
        for context in self._contexts[:, 0].tolist():
            _call(self._destroy, context)

    def _run(self, context: int, pointers: Any) -> None:
        events = np.zeros((len(pointers), 4), np.int64)
        first, first_event = pointers.ctypes.data, events.ctypes.data
        sent = done = 0
        while done < len(pointers):
            if room := min(self._depth - (sent - done), len(pointers) - sent):
                sent += _call(self._submit, context, room, first + sent * pointers.itemsize)
            least, place = max((sent - done) // 8, 1), first_event + done * events.strides[0]
            done += _call(self._reap, context, least, sent - done, place, 0)
        if (code := -int(events[:, RESULT].min(initial=0))) > 0:
            raise OSError(code, os.strerror(code))


def _call(*arguments: int) -> int:
    result: int = _libc.syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
