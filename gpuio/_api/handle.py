"""An open file: requests on it skip the lookup, and stay on that version of the file."""

from typing import Any, Unpack

from gpuio._core import Closable, OpenFile, Operation, Outcome, RequestOptions, TransferOptions
from gpuio.transports import Mode

MODES = {"r": Mode.READ, "r+": Mode.UPDATE, "w": Mode.REPLACE}


class Handle(Closable):
    """What `Context.open` gives. Enter it with `async with` or `with`, as its context was.

    Leaving it waits for its requests. A replacement then takes its name, unless the block raised
    or one of its writes failed.
    """

    def __init__(self, context: object, file: OpenFile, options: RequestOptions) -> None:
        self._context = context  # A context that is dropped closes itself.
        self._file, self._core = file, file.core
        file.operations.needs_every_write = file.mode is Mode.REPLACE
        op = file.new_operation("open", **options)
        op.blocks_caller = True
        self._priority = op.priority  # The final sync and commit have the opening's priority.
        self._opening = file.open(op)

    @property
    def closed(self) -> bool:
        return self._file.closed

    def read(
        self,
        buffer: Any,
        offset: int = 0,
        *,
        partial: bool = False,
        **options: Unpack[TransferOptions],
    ) -> Outcome:
        """As `Context.read`."""
        op = Operation(self._core, "read", self._file.source.text, **options)
        return self._file.read(op, buffer, offset, partial)

    def write(
        self,
        buffer: Any,
        offset: int = 0,
        *,
        durable: bool = False,
        **options: Unpack[TransferOptions],
    ) -> Outcome:
        """Write the buffer at an offset."""
        return self._file.write(buffer, offset, durable, **options)

    def read_many(
        self, buffers: Any, offsets: Any, *, rows: Any = None, **options: Unpack[TransferOptions]
    ) -> Outcome:
        """As `Context.read_many`."""
        return self._file.read_many(buffers, offsets, rows, **options)

    def write_many(
        self,
        buffers: Any,
        offsets: Any,
        *,
        rows: Any = None,
        durable: bool = False,
        **options: Unpack[TransferOptions],
    ) -> Outcome:
        """As `Context.write_many`."""
        return self._file.write_many(buffers, offsets, rows, durable, **options)

    def stat(self, **options: Unpack[RequestOptions]) -> Outcome:
        """The `Stat` of the version of the file that is open."""
        return self._file.stat(**options)

    def __repr__(self) -> str:
        return f"<gpuio.Handle {self._file.source.text!r}{' closed' * self.closed}>"

    def _check_kind(self, blocking: bool) -> None:
        if blocking != self._core.is_blocking:
            how = "`async with` or `aclose`" if blocking else "`with` or `close`"
            raise TypeError(f"{self._file.source.text}: a handle of this context takes {how}")

    def _close(self, abandon: bool) -> Outcome:
        return self._file.close(abandon, priority=self._priority)


def open_file_of(handle: Any) -> OpenFile:
    """Return the core's side of a handle, for the tools."""
    file: OpenFile = handle._file
    return file
