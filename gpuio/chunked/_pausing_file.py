"""Runs a function that reads a file object, such as h5py, while a coroutine does its reads.

The function has a thread of its own, which pauses at each read of bytes that have not come yet.
h5py holds a lock of the whole process meanwhile. If the event loop's thread asked for that lock,
as it does when it frees an object of h5py's, the bytes would never come. So a pause that lasts too
long makes the function fail, which releases the lock. Once the bytes have come, it starts again,
and all that it has read before is still there.

`gpuio.open_file` cannot serve here. It blocks on a context's requests, which an async context does
not allow, and its reads would have neither the operation's deadline nor its version of the file.
"""

import collections
import contextlib
import functools
import io
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from gpuio._core import Operation
from gpuio._runtime.thread_pool import Errands, run_in_thread
from gpuio.chunked._files import StoreFile
from gpuio.formats.chunk_codecs import Bytes

T = TypeVar("T")

MIN_PATIENCE_S = 0.1
"""A pause may last this long, or as long as a new start would take to get as far."""
KEPT_BLOCKS = 8


class _NotYetRead(Exception):
    """This ends an attempt of the function."""


class PausingFile(io.RawIOBase):
    """The file object. Only the function's thread uses it, apart from the two queues."""

    def __init__(self, size: int) -> None:
        self.requests = queue.SimpleQueue[tuple[int, int] | None]()
        """Each is an offset and a size. None says that the function has ended."""
        self.replies = queue.SimpleQueue[tuple[int, Bytes] | None]()
        """Each is an offset and the bytes from there on. None says that no more will come."""
        self.last_read_at = self._position = 0
        self._size = size
        self._answers: dict[tuple[int, int], bytes] = {}
        self._blocks = collections.deque[tuple[int, Bytes]](maxlen=KEPT_BLOCKS)
        self._is_owed_a_reply = self._is_abandoned = False
        self._began_at = 0.0

    def run(self, function: Callable[["PausingFile"], T]) -> T:
        """Call the function until it has had all its bytes in time."""
        while True:
            self._began_at = time.thread_time()
            try:
                result = function(self)
                if not self._is_owed_a_reply:
                    return result
            except Exception:
                if not self._is_owed_a_reply:
                    raise
            self._take_reply(None)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        self.last_read_at = offset = self._position
        view = memoryview(buffer).cast("B")
        if (nbytes := min(len(view), self._size - offset)) <= 0:
            return 0
        while (data := self._known(offset, nbytes)) is None:
            if self._is_owed_a_reply:
                raise _NotYetRead
            self._is_owed_a_reply = True
            self.requests.put((offset, nbytes))
            with contextlib.suppress(queue.Empty):
                self._take_reply(max(MIN_PATIENCE_S, time.thread_time() - self._began_at))
        view[:nbytes] = data
        self._position += nbytes
        return nbytes

    def _known(self, offset: int, nbytes: int) -> bytes | None:
        if (offset, nbytes) not in self._answers:
            for start, block in self._blocks:
                if start <= offset and offset + nbytes <= start + block.size:
                    self._answers[offset, nbytes] = block[offset - start :][:nbytes].tobytes()
                    break
        return self._answers.get((offset, nbytes))

    def _take_reply(self, timeout_s: float | None) -> None:
        if self._is_abandoned or not (reply := self.replies.get(timeout=timeout_s)):
            self._is_abandoned = True
            raise _NotYetRead
        self._blocks.appendleft(reply)
        self._is_owed_a_reply = False


async def call_with_file(
    op: Operation, file: StoreFile, function: Callable[[PausingFile], T], block_bytes: int
) -> T:
    """Return `function(file_object)`. Each read brings at least `block_bytes`, where there are."""
    pausing, waiter = PausingFile(file.size), Errands(1)
    running: Future[T] = run_in_thread(functools.partial(pausing.run, function))
    running.add_done_callback(lambda _: pausing.requests.put(None))
    try:
        # A simulator makes this call at once, so that no virtual time passes while h5py works.
        while request := await op.run_in_thread(pausing.requests.get, waiter):
            offset, nbytes = request
            (data,) = await file.read([(offset, min(max(nbytes, block_bytes), file.size - offset))])
            pausing.replies.put((offset, data))
    finally:
        pausing.replies.put(None)
        waiter.close()
    return running.result()
