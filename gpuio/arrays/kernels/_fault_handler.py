"""The thread that serves a view's faults. `transports/engine/csrc/desk.h` has its inner loop."""

import contextlib
import errno
import functools
import operator
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gpuio._base.errors import ClosedError, ShortReadError
from gpuio._base.priority import Priority
from gpuio._core import Core, Operation
from gpuio._runtime.thread_pool import run_in_thread
from gpuio.arrays._array_file import ArrayFile
from gpuio.arrays._file_snapshot import FileSnapshot
from gpuio.arrays.kernels._frames import Mail
from gpuio.device import HOST, status_error
from gpuio.transports import Transfer
from gpuio.transports.engine._engine import Desk

Reopen = Callable[[FileSnapshot], AbstractContextManager[ArrayFile]]
"""Opens the same bytes on a blocking context of their own."""


class FaultHandler:
    """An async context's loop may be the very thread that waits for a kernel. So for a file that
    the native engine cannot serve by itself, such a context's porter has a scheduler of its own."""

    def __init__(
        self, core: Core, version: FileSnapshot, writable: bool, mail: Mail, reopen: Reopen
    ) -> None:
        self.desk = Desk(mail.pages.address, version.tensor.offset, version.tensor.nbytes, writable)
        self.ready: Future[Any] = Future()
        self._core, self._version, self.mail = core, version, mail
        self._scheduler: Core | None = None
        self._under_way: set[Operation] = set()
        self._error: BaseException | None = None
        self._counted = (0, 0, 0, 0)
        work = functools.partial(self._work, version.file.fault_server(), reopen)
        self.gone: Future[Any] = run_in_thread(work)

    @property
    def has_written(self) -> bool:
        *_, writes, _ = self.desk.report()
        return writes > 0

    def failure(self) -> BaseException:
        """Why an ask was refused."""
        status = self.desk.report()[0]
        if status == errno.ERANGE:
            return ShortReadError(f"{self._version.source.text} ends before its array does")
        return self._error or status_error(status)

    def dismiss(self) -> None:
        """Once no kernel is waiting. It is `gone` when its reads and writes have ended."""
        self.desk.close()
        if scheduler := self._scheduler:
            scheduler.post(self._withdraw)

    def update_stats(self) -> None:
        stats, counts = self._core.stats, self.desk.report()[1:]
        reads, read_bytes, writes, written_bytes = map(operator.sub, counts, self._counted)
        self._counted = counts
        stats.faults += reads
        stats.fault_bytes += read_bytes
        stats.written_back_bytes += written_bytes
        if self._scheduler is not self._core and (reads or writes or written_bytes):
            target = self._version.file.target.name
            stats.record_unscheduled(target, reads + writes, read_bytes + written_bytes)

    def _work(self, serve: Callable[[Desk], None] | None, reopen: Reopen) -> None:
        try:
            if serve:
                self.ready.set_result(None)
                serve(self.desk)
            elif self._core.is_blocking:
                self._relay(self._core, self._version)
            else:
                with reopen(self._version) as backing:
                    self._relay(backing.core, backing.version)
        except Exception as error:
            with contextlib.suppress(InvalidStateError):
                self.ready.set_exception(error)

    def _relay(self, scheduler: Core, version: FileSnapshot) -> None:
        self._scheduler = scheduler
        self.ready.set_result(None)
        while errand := self.desk.next():
            number, write, rows = errand
            table = np.stack([np.frombuffer(row, np.int64) for row in rows])
            transfer = Transfer(write, HOST, self.mail, int(table[2, -1]), table=table)
            scheduler.call(functools.partial(self._begin, scheduler, version, number, transfer))

    def _begin(self, scheduler: Core, version: FileSnapshot, number: int, part: Transfer) -> None:
        async def steps() -> None:
            self._under_way.add(op)
            try:
                if version.is_closed and scheduler.is_closing:  # its own, as the program exits
                    raise ClosedError(f"{op.source}: the context is closed")
                await version.move(op)
            except Exception as error:
                self._error = self._error or error
                self.desk.settle(number, False)
                raise
            else:
                self.desk.settle(number, True)
            finally:
                self._under_way.discard(op)

        verb = "write" if part.write else "read"
        op = Operation(scheduler, verb, version.source.text, Priority.URGENT)
        op.transfers, op.nbytes, op.inflight = [part], part.nbytes, version.transfers
        scheduler.start(op, steps())

    def _withdraw(self) -> None:
        for op in list(self._under_way):
            op.core.cancel(op)
