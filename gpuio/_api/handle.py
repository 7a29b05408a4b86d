"""`Handle`: the public face of the core's `OpenFile`.

The results are annotated for an async context. `blocking` has the types for a blocking one.
"""

# `OpenFile` returns a request or a result, as the context's kind decides, so its type is Any.
# mypy: warn-return-any=False

from typing import TYPE_CHECKING, Any, cast

from gpuio._base.priority import Priority
from gpuio._core import Closable, OpenFile, Operation, Outcome, Request
from gpuio.transports import Mode, Stat, iovec

if TYPE_CHECKING:
    from gpuio._api.blocking import BlockingHandle

MODES = {"r": Mode.READ, "r+": Mode.UPDATE, "w": Mode.REPLACE}


class Handle(Closable):
    """An open file, from `Context.open`. It stays on the version of the file that it opened.

    Enter it as its context was entered, with `async with` or with `with`. Or await it, and end it
    with `aclose`. Its calls return a `Request` or block, as its context's do. To annotate a
    blocking one, use `BlockingHandle`.

    Leaving it waits for its requests, and raises the first failure that nobody has retrieved.

    In mode "w" it builds a replacement, which it can read back, and which takes the name on a clean
    exit only. If any write failed, was refused or was stopped, the old file stays and the exit
    raises, even if you have retrieved that failure. If a replacement was written and never closed,
    leaving the context discards it and raises.

    Once a sync has failed, every later sync, commit and close of the handle fails too, because the
    system may have dropped the bytes. Open the file again, and repeat the writes.
    """

    def __init__(self, context: object, file: OpenFile, opening: Operation) -> None:
        self._context = context  # This keeps the context alive, since a dropped one closes itself.
        self._file, self._core, self._source = file, file.core, file.source.text
        file.operations.needs_every_write = file.mode is Mode.REPLACE
        self._opening = file.open(opening)

    @property
    def closed(self) -> bool:
        """Whether its close has begun, so that it takes no more requests."""
        return self._file.closed

    def read(
        self,
        buffer: Any,
        offset: int = 0,
        *,
        partial: bool = False,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        after: object = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[int]:
        """Fill a buffer with the file's bytes, from an offset on.

        A cancel, a deadline or Ctrl-C only asks the read to stop. A read that is stopped ends once
        nothing touches the buffer, whose content is then unspecified.

        Args:
            buffer: A writable, C-contiguous array on a GPU or the host. Its size is how much is
                read.
            offset: Where in the file to begin, in bytes. A handle has no position of its own.
            partial: Whether the read may stop at the end of the file, with a shorter count.
            priority, timeout, deadline, after, user_data, wait: As for `Context.read`.

        Returns:
            A request for the number of bytes that were read.

        Raises:
            ValueError: An argument is bad, or the handle is not open.
            ShortReadError: The file ends before the buffer is full, and `partial` is false. For
                the other errors, see `Context.read`.

        Example:
            ```python
            row = np.empty(16, np.uint8)
            async with ctx.open("data.bin") as handle:
                await handle.read(row, offset=7 * row.nbytes)
            assert row[0] == 112
            ```
        """
        op = Operation(
            self._core, "read", self._source, priority, timeout, deadline, user_data, wait, after
        )
        op.plan(iovec.plan_contiguous, False, buffer, offset)
        return self._file.transfer(op, partial)

    def write(
        self,
        buffer: Any,
        offset: int = 0,
        *,
        durable: bool = False,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        after: object = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[int]:
        """Write a buffer's bytes at an offset. This never truncates the file.

        After a failure or a cancel, some of the bytes may have been written. In mode "w", the old
        file then stays, and leaving the handle raises.

        Args:
            buffer: A C-contiguous array on a GPU or the host. Do not change it until this is done.
            offset: Where in the file to begin, in bytes. A handle has no position of its own.
            durable: Whether to end only once the bytes would survive a power cut.
            priority, timeout, deadline, after, user_data, wait: As for `Context.read`.

        Returns:
            A request for the number of bytes that were written.

        Raises:
            io.UnsupportedOperation: The handle has mode "r".
            OSError: The file cannot be written. For the other errors, see `Context.read`.
        """
        return self._file.write(
            buffer,
            offset,
            durable,
            priority=priority,
            timeout=timeout,
            deadline=deadline,
            after=after,
            user_data=user_data,
            wait=wait,
        )

    def read_many(
        self,
        buffers: Any,
        offsets: Any,
        *,
        rows: Any = None,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        after: object = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[int]:
        """Read many pieces of the file in one request.

        After a failure or a cancel, the content of every piece is unspecified.

        Args:
            buffers, offsets, rows: The pieces, given as for `Context.read_many`.
            priority, timeout, deadline, after, user_data, wait: As for `Context.read`.

        Returns:
            A request for the number of bytes that were read in all.

        Raises:
            ValueError: The shapes do not agree, or two pieces have the same destination.
            ShortReadError: A piece reaches past the end of the file. For the other errors, see
                `Context.read`.
        """
        return self._file.read_many(
            buffers,
            offsets,
            rows,
            priority=priority,
            timeout=timeout,
            deadline=deadline,
            after=after,
            user_data=user_data,
            wait=wait,
        )

    def write_many(
        self,
        buffers: Any,
        offsets: Any,
        *,
        rows: Any = None,
        durable: bool = False,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        after: object = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[int]:
        """Write many pieces of the file in one request.

        After a failure or a cancel, any part of the pieces may have been written. In mode "w", the
        old file then stays, and leaving the handle raises.

        Args:
            buffers, offsets, rows: The pieces, given as for `Context.read_many`.
            durable: Whether to end only once the bytes would survive a power cut.
            priority, timeout, deadline, after, user_data, wait: As for `Context.read`.

        Returns:
            A request for the number of bytes that were written in all.

        Raises:
            io.UnsupportedOperation: The handle has mode "r".
            ValueError: The shapes do not agree, or two pieces overlap in the file.
            OSError: The file cannot be written. For the other errors, see `Context.read`.
        """
        return self._file.write_many(
            buffers,
            offsets,
            rows,
            durable,
            priority=priority,
            timeout=timeout,
            deadline=deadline,
            after=after,
            user_data=user_data,
            wait=wait,
        )

    def stat(
        self,
        *,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[Stat]:
        """Look up the version of the file that is open. A cancel only drops the answer.

        Args:
            priority, timeout, deadline, user_data, wait: As for `Context.read`.

        Returns:
            A request for a `Stat`, which has `size`, `mtime_ns` and `is_dir`.

        Raises:
            ValueError: The handle is not open. For the other errors, see `Context.read`.
        """
        return self._file.stat(
            priority=priority, timeout=timeout, deadline=deadline, user_data=user_data, wait=wait
        )

    def __repr__(self) -> str:
        return f"<gpuio.Handle {self._source!r}{' closed' * self.closed}>"

    def _check_kind(self, blocking: bool) -> None:
        if blocking != self._core.is_blocking:
            how = "`async with` or `aclose`" if blocking else "`with` or `close`"
            raise TypeError(f"{self._source}: a handle of this context takes {how}")

    def _close(self, abandon: bool) -> Outcome:
        return self._file.close(abandon)


def open_file_of(handle: "Handle | BlockingHandle") -> OpenFile:
    """Return the core's side of a handle, for the tools."""
    return cast(Handle, handle)._file
