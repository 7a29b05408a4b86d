"""A file that the server has open for a client.

Its calls never block. Each returns a request, also in a blocking context.
"""

from collections.abc import Callable
from typing import Any, Self

from gpuio._base.priority import Priority
from gpuio._base.source import Source
from gpuio._core import Core, OpenFile, Operation, Request, RequestOptions, io_ops
from gpuio.device import _buffers
from gpuio.server._rewriting import Rewriting
from gpuio.transports import SOCKET, MappedRegion, Mode, Soon, Stat, Transfer


class ServerHandle:
    def __init__(self, file: OpenFile) -> None:
        self._file = file

    @classmethod
    def begin(
        cls, core: Core, source: Source, mode: Mode, options: RequestOptions, size: int = 0
    ) -> tuple[Self, Request[None]]:
        """Return a handle in any mode, and its opening. The source may be confined to a root.

        The replacement of a region changes only its first `size` bytes.
        """
        source, transport = core.resolve(source)
        if mode is Mode.REPLACE and transport.builds_beside:
            transport = Rewriting(transport, size)
        file = OpenFile(core, transport, source, mode)
        op = file.new_operation("open", **options)
        op.blocks_caller = False
        return cls(file), file.open(op)

    @property
    def closed(self) -> bool:
        return self._file.closed

    def read(self, buffer: Any, offset: int = 0, partial: bool = False, **options: Any) -> Any:
        return self._file.read(self._file.new_operation("read", **options), buffer, offset, partial)

    def read_many(self, buffers: Any, offsets: Any, **options: Any) -> Any:
        return self._file.read_many(buffers, offsets, None, **options)

    def write(self, buffer: Any, offset: int = 0, **options: Any) -> Any:
        return self._file.write(buffer, offset, **options)

    def write_many(self, buffers: Any, offsets: Any, **options: Any) -> Any:
        return self._file.write_many(buffers, offsets, None, **options)

    def stat(self, **options: Any) -> Any:
        return self._file.stat(**options)

    def identity(self) -> int:
        return self._file.file.identity()

    def name_identity(self) -> bytes:
        return self._file.file.name_identity()

    def stat_now(self) -> Stat | None:
        """Return the status of a file that can send, which can tell it without blocking."""
        file = self._file.file
        stat = file.stat() if file.can_send() else None
        return stat if isinstance(stat, Stat) else None

    def send(self, socket: int, offset: int, nbytes: int, **options: Any) -> Request[int]:
        """Read into a non-blocking socket. The read ends short if the socket keeps it waiting."""
        op = self._file.new_operation("read", **options)
        op.transfers, op.nbytes = (Transfer(False, SOCKET, None, nbytes, offset, socket),), nbytes
        request: Request[int] = self._file.transfer(op, partial=True)
        return request

    def memory(self) -> MappedRegion | None:
        return self._file.file.memory()

    def lend(
        self, write: bool, nbytes: int, use: Callable[[], Soon[None]], **options: Any
    ) -> Request[None]:
        """A read or write that `use` does on `memory`, once the GPU's work on that has passed."""
        file = self._file.file
        op: Operation = self._file.new_operation("write" if write else "read", **options)
        op.nbytes = nbytes
        for gpu in file.backing_gpus():
            op.follow_gpu(gpu)
        op.route = memory.route if (memory := file.memory()) else None
        if write and memory:  # The region of an exposed tensor holds that tensor.
            _buffers.mark_modified(getattr(memory.keep, "tensor", None))
        request: Request[None] = op.core.launch(
            op, io_ops.external_transfer, self._file.transport, file, use
        )
        return request

    def finish(
        self, abandon: bool, durable: bool = False, priority: Priority = Priority.NORMAL
    ) -> Request[None] | None:
        """Close the file. Return None if it is closed already."""
        self._file.durable = durable
        request: Request[None] | None = self._file.close(abandon, priority=priority, wait=False)
        return request
