"""The server's hook: what it needs of a context beyond the public API.

Its calls never block. Each gives a request, also in a blocking context.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, Unpack

from gpuio import _steps
from gpuio._handle import Handle
from gpuio._operation import Operation, RequestOptions
from gpuio._priority import Priority
from gpuio._request import Request
from gpuio._rewriting import Rewriting
from gpuio._source import Source
from gpuio.device import _buffers
from gpuio.transports import SOCKET, Mapping, Mode, Soon, Stat, Transfer

if TYPE_CHECKING:
    from gpuio._context import Context


class ServedHandle(Handle):
    _waits = False

    @classmethod
    def begin(
        cls, ctx: "Context", source: Source, mode: Mode, options: RequestOptions, size: int = 0
    ) -> tuple[Self, Request[None]]:
        """A handle in any mode, and its opening. The source may be confined to a root.

        The replacement of a region changes only its first `size` bytes.
        """
        source, transport = ctx._registry.resolve(source)
        if mode is Mode.REPLACE and transport.builds_beside:
            transport = Rewriting(transport, size)
        self = cls(ctx._dispatcher, ctx._closer.handles, ctx, transport, source, mode, False)
        self._open(options)
        return self, self._opening

    def identity(self) -> int:
        return self._open_file().identity()

    def name_identity(self) -> bytes:
        return self._open_file().name_identity()

    def stat_now(self) -> Stat | None:
        """Of a file that can send, which can tell without blocking."""
        file = self._open_file()
        stat = file.stat() if file.can_send() else None
        return stat if isinstance(stat, Stat) else None

    def send(
        self, socket: int, offset: int, nbytes: int, **options: Unpack[RequestOptions]
    ) -> Request[int]:
        """A read whose buffer is a non-blocking socket. It ends short if that keeps it waiting."""
        op = Operation(self._dispatcher, "read", self._source.text, options)
        op.transfers, op.nbytes = (Transfer(False, SOCKET, None, nbytes, offset, socket),), nbytes
        request: Request[int] = self._transfer(op, True, False)
        return request

    def memory(self) -> Mapping | None:
        return self._open_file().memory()

    def lend(
        self, write: bool, nbytes: int, use: Callable[[], Soon[None]], **options: Any
    ) -> Request[None]:
        """A read or write that `use` does on `memory`, once the GPU's work on that has passed."""
        file = self._open_file()
        op = Operation(self._dispatcher, "write" if write else "read", self._source.text, options)
        op.nbytes = nbytes
        for gpu in file.gpus_behind():
            op.follow(gpu)
        op.route = memory.route if (memory := file.memory()) else None
        if write and memory:  # the region of an exposed tensor holds that tensor
            _buffers.mark_modified(getattr(memory.keep, "tensor", None))
        request: Request[None] = self._launch(op, _steps.lend, self._transport, file, use)
        return request

    def finish(
        self, abandon: bool, durable: bool = False, priority: Priority = Priority.NORMAL
    ) -> Request[None] | None:
        """Leave the handle. None if it has been left."""
        self._durable, self._priority = durable, priority
        request: Request[None] | None = self._leave(abandon)
        return request
