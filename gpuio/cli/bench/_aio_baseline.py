"""The ceiling for scattered reads of a disk: Linux's native AIO, with no Python for each read."""

import ctypes
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

SYSCALLS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}
"""The numbers of io_setup, io_destroy, io_submit and io_getevents."""
IOCB = np.dtype(
    {
        "names": ["fd", "address", "nbytes", "offset"],
        "formats": ["u4", "u8", "u8", "i8"],
        "offsets": [20, 24, 32, 40],
        "itemsize": 64,
    }
)
"""The fields of `struct iocb` that a read needs. The others are zero."""
EVENT_RESULT = 2  # The index of `res` among the four words of `struct io_event`.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


class AioReader:
    """Reads with O_DIRECT from several threads, each of which keeps `depth` reads in flight."""

    def __init__(self, threads: int, depth: int) -> None:
        setup, self._destroy, self._submit, self._get_events = SYSCALLS[platform.machine()]
        self._depth, self._contexts = depth, np.zeros((threads, 1), np.int64)
        for context in self._contexts:
            _syscall(setup, depth, context.ctypes.data)

    def read(self, path: str, rows: Any, offsets: Any) -> None:
        """Fill each row from its offset in the file."""
        blocks, nbytes = np.zeros(len(rows), IOCB), rows.shape[1]
        blocks["address"] = rows.ctypes.data + np.arange(len(rows)) * nbytes
        blocks["nbytes"], blocks["offset"] = nbytes, offsets
        pointers = blocks.ctypes.data + np.arange(len(rows)) * IOCB.itemsize
        blocks["fd"] = fd = os.open(path, os.O_RDONLY | os.O_DIRECT)
        try:
            with ThreadPoolExecutor(threads := len(self._contexts)) as pool:
                shares = np.array_split(pointers, threads)
                list(pool.map(self._read_share, self._contexts[:, 0].tolist(), shares))
        finally:
            os.close(fd)

    def close(self) -> None:
        for context in self._contexts[:, 0].tolist():
            _syscall(self._destroy, context)

    def _read_share(self, context: int, pointers: Any) -> None:
        events = np.zeros((len(pointers), 4), np.int64)
        first, first_event = pointers.ctypes.data, events.ctypes.data
        sent = done = 0
        while done < len(pointers):
            if room := min(self._depth - (sent - done), len(pointers) - sent):
                sent += _syscall(self._submit, context, room, first + sent * pointers.itemsize)
            min_events, next_event = (
                max((sent - done) // 8, 1),
                first_event + done * events.strides[0],
            )
            done += _syscall(self._get_events, context, min_events, sent - done, next_event, 0)
        if (code := -int(events[:, EVENT_RESULT].min(initial=0))) > 0:
            raise OSError(code, os.strerror(code))


def _syscall(*arguments: int) -> int:
    result: int = _libc.syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
