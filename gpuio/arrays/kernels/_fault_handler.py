"""The thread that serves a view's faults. Its inner loop is a `FaultServer`.

The thread serves them in the first of these ways that applies:

- The file's transport reads and writes the pages itself, and runs no Python.
- Each batch of faults becomes an urgent operation of the view's context, if that is blocking.
- Each batch becomes an urgent operation of a new blocking context, which opens the file again. An
  async context cannot do that work, because its loop may be the thread that waits for the kernel.
"""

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
from gpuio.arrays.kernels._frames import FaultQueue
from gpuio.device import HOST, status_error
from gpuio.transports import FaultServer, Transfer
from gpuio.transports.registry import new_fault_server

Reopen = Callable[[FileSnapshot], AbstractContextManager[ArrayFile]]
"""Opens a snapshot's bytes on a blocking context of their own."""


class FaultHandler:
    """Serves the faults of one view. The constructor starts its thread."""

    def __init__(
        self, core: Core, snapshot: FileSnapshot, writable: bool, queue: FaultQueue, reopen: Reopen
    ) -> None:
        layout = snapshot.layout
        self.queue = queue
        self.server = new_fault_server(queue.pages.address, layout.offset, layout.nbytes, writable)
        self.started: Future[Any] = Future()
        """It is done once faults are being served, or has the reason why they cannot be."""
        self._core, self._snapshot = core, snapshot
        # This is the core that runs the batches. It stays None if the transport serves them.
        self._serving_core: Core | None = None
        self._inflight: set[Operation] = set()
        self._error: BaseException | None = None
        self._counted = (0, 0, 0, 0)
        self.ended: Future[Any] = run_in_thread(self._work, snapshot.file.fault_server(), reopen)
        """It is done once the thread, and all its reads and writes, have ended."""

    @property
    def has_written(self) -> bool:
        *_, writes, _ = self.server.report()
        return writes > 0

    def refusal_error(self) -> BaseException:
        """Return the error for which a fault was refused."""
        status = self.server.report()[0]
        if status == errno.ERANGE:
            return ShortReadError(f"{self._snapshot.source.text} ends before its array does")
        return self._error or status_error(status)

    def stop(self) -> None:
        """Ask the thread to end. Call this once no kernel is waiting for a page."""
        self.server.close()
        if core := self._serving_core:
            core.post(self._cancel_batches)

    def update_stats(self) -> None:
        """Add to the context's `stats` what has been served since the last call."""
        stats, counts = self._core.stats, self.server.report()[1:]
        reads, read_bytes, writes, written_bytes = map(operator.sub, counts, self._counted)
        self._counted = counts
        stats.faults += reads
        stats.fault_bytes += read_bytes
        stats.written_back_bytes += written_bytes
        # The context's own operations have been counted for their target already.
        if self._serving_core is not self._core and (reads or writes or written_bytes):
            target = self._snapshot.file.target.name
            stats.record_unscheduled(target, reads + writes, read_bytes + written_bytes)

    def _work(self, serve: Callable[[FaultServer], None] | None, reopen: Reopen) -> None:
        try:
            if serve:
                self.started.set_result(None)
                serve(self.server)
            elif self._core.is_blocking:
                self._serve_by_operations(self._core, self._snapshot)
            else:
                with reopen(self._snapshot) as file:
                    self._serve_by_operations(file.core, file.snapshot)
        except Exception as error:
            with contextlib.suppress(InvalidStateError):
                self.started.set_exception(error)

    def _serve_by_operations(self, core: Core, snapshot: FileSnapshot) -> None:
        self._serving_core = core
        self.started.set_result(None)
        while batch := self.server.next_batch():
            number, write, rows = batch
            table = np.stack([np.frombuffer(row, np.int64) for row in rows])
            transfer = Transfer(write, HOST, self.queue, int(table[2, -1]), table=table)
            core.call(functools.partial(self._start_batch, core, snapshot, number, transfer))

    def _start_batch(
        self, core: Core, snapshot: FileSnapshot, number: int, transfer: Transfer
    ) -> None:
        verb = "write" if transfer.write else "read"
        op = Operation(core, verb, snapshot.source.text, Priority.URGENT)
        op.transfers, op.nbytes, op.inflight = [transfer], transfer.nbytes, snapshot.operations
        core.start(op, self._serve_batch(op, snapshot, number))

    async def _serve_batch(self, op: Operation, snapshot: FileSnapshot, number: int) -> None:
        self._inflight.add(op)
        try:
            # As the program exits, the handler's own context may be closed before the view's.
            if snapshot.is_closed and op.core.is_closing:
                raise ClosedError(f"{op.source}: the context is closed")
            await snapshot.transfer(op)
        except Exception as error:
            self._error = self._error or error
            self.server.complete(number, False)
            raise
        else:
            self.server.complete(number, True)
        finally:
            self._inflight.discard(op)

    def _cancel_batches(self) -> None:
        for op in list(self._inflight):
            op.core.cancel(op)
