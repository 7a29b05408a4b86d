"""`gpuio.open_file`, which gives a source to libraries that take a Python file object."""

import contextlib
import errno
import io
import operator
import os
from typing import TYPE_CHECKING, Any, cast

from gpuio._api.context import Context
from gpuio._api.context_ref import default_reference
from gpuio._api.file_blocks import MIN_BUFFER_BYTES, FileBlocks
from gpuio._api.handle import open_file_of
from gpuio._base.errors import ClosedError
from gpuio._base.options import parse_size
from gpuio._base.priority import Priority
from gpuio._base.source import SourceLike, parse
from gpuio._runtime import collection_guard

if TYPE_CHECKING:
    from gpuio._api.blocking import BlockingContext, BlockingHandle
else:
    BlockingContext = Context  # The two differ only for a type checker.

SMALL_READ_BYTES = 32 << 10
"""`io.BufferedReader` takes this much at a time, and serves smaller reads from it in C."""


def open_file(
    source: SourceLike,
    *,
    context: BlockingContext | None = None,
    buffer_bytes: int | str = "64MiB",
    priority: Priority | str = Priority.NORMAL,
    timeout: float | None = None,
) -> io.BufferedReader:
    """Open a source as a seekable, read-only binary file, for h5py, PyArrow, tarfile and the like.

    The file's calls block. A random read fetches whole blocks of 256 KiB. While reads follow one
    another, the file reads ahead, by up to half of `buffer_bytes`. If that fails, the error is
    raised only by a read that needs those bytes. For a local file that is in the page cache,
    Python's own `open` is quicker.

    The file stays on the version of the source that it opened. A local file that is replaced stays
    readable. If an object is replaced, or a file's size or time of change shows a write in place,
    then a read that needs new bytes raises `OSError` with `ESTALE`. A region of memory has no
    versions, so the file cannot notice a write to one.

    The file cannot be pickled, or used after a fork, so open it in each worker. Close it after the
    library that reads it.

    h5py holds a lock while it reads, and a thread that frees one of h5py's objects needs that lock.
    So while such a file is in use and h5py is imported, two entries in `gc.callbacks` make gpuio's
    threads leave all garbage to yours. If other threads of yours make requests too, give the file
    a `context` of its own.

    Args:
        source: The path or URI to read.
        context: A blocking context. The default is that of `gpuio.open`, which takes its options
            from the variables `GPUIO_<NAME>`.
        buffer_bytes: The most host memory that the file holds, from 2 MiB up. It reads about half
            of that ahead.
        priority: The class of its requests, as for [`ctx.read`][gpuio.Context.read].
        timeout: After how many seconds each of its requests is stopped.

    Returns:
        A file like that of `open(path, "rb")`, but with no descriptor. Close it, or use `with`.

    Raises:
        TypeError: The context is async.
        OSError: The source cannot be opened.
        ValueError: `buffer_bytes` is too small.

    Example:
        ```python
        import tarfile

        with tarfile.open("all.tar", "w") as tar:
            tar.add("data.bin")

        with gpuio.open_file("all.tar") as file, tarfile.open(fileobj=file) as tar:
            assert tar.getnames() == ["data.bin"]
        ```
    """
    name = parse(source).text
    if (capacity := parse_size(buffer_bytes)) < MIN_BUFFER_BYTES:
        raise ValueError(f"{name}: buffer_bytes must be at least 2 MiB, not {buffer_bytes!r}")
    if context is None:
        context = cast("BlockingContext", default_reference(Context).context)
    elif not context.blocking:
        raise TypeError("context= takes a blocking context: gpuio.Context(blocking=True)")
    with contextlib.ExitStack() as on_failure:
        handle = on_failure.enter_context(context.open(source, priority=priority, timeout=timeout))
        blocks = FileBlocks(handle, name, capacity, priority, timeout)
        raw = RawFileObject(handle, name, blocks)
        on_failure.pop_all()
    return io.BufferedReader(raw, SMALL_READ_BYTES)


class RawFileObject(io.RawIOBase):
    """The position in a handle's file. The lock of its `io.BufferedReader` protects it."""

    mode = "rb"

    def __init__(self, handle: "BlockingHandle", name: str, blocks: FileBlocks) -> None:
        self.name = name
        self._handle, self._blocks, self._position = handle, blocks, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._check_open()
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._blocks.size}
        if whence not in origins:
            raise ValueError(f"{self.name}: whence must be 0, 1 or 2, not {whence!r}")
        if (position := origins[whence] + operator.index(offset)) < 0:
            # zipfile relies on getting an OSError here, as it does from a real file.
            raise OSError(errno.EINVAL, "A position cannot be negative", self.name)
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        self._check_open()
        collection_guard.protect(self)
        count = self._blocks.copy_to(memoryview(buffer).cast("B"), self._position)
        self._position += count
        return count

    def readall(self) -> bytes:
        # A BufferedReader fills a new `bytes` in place, so there is no long copy under the GIL.
        reader = io.BufferedReader(self, 1)
        try:
            return reader.read(max(self._blocks.size - self._position, 0))
        finally:
            reader.detach()

    def close(self) -> None:
        """Have the context's thread stop the read-ahead and close the handle.

        This does not wait, because a finalizer may call it on any thread, even under our locks.
        """
        if self.closed:
            return
        super().close()
        collection_guard.release(self)
        file = open_file_of(self._handle)
        core = file.core

        def close_handle() -> None:
            if not core.is_closing:
                file.close(abandon=True, wait=False)

        self._blocks.clear()
        if core.loop and not core.is_inherited:
            with contextlib.suppress(RuntimeError):  # The context has closed, with its handles.
                core.loop.call_soon_threadsafe(close_handle)

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedError(f"{self.name}: the file is closed")
