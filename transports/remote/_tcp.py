"""Moves slices on a session's data connections.

The native engine's workers send the READ and WRITE frames themselves, one chunk at a time.
"""

import copy
import errno

from gpuio.transports import Host, Slice, Source
from gpuio.transports.engine import FinishedCallback, WorkerPool, WorkerPools, _engine
from gpuio.transports.remote import tls, wire
from gpuio.transports.remote._rpc import NO_DEADLINE_S
from gpuio.transports.remote._session import RemoteSession

MAX_BULK_CONNECTIONS = 12
BYTES_PER_CONNECTION = 1 << 20


class TcpEngine(WorkerPools):
    """Gives each server its own workers, and a data connection for each worker that has work."""

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._threads = min(host.options.threads, MAX_BULK_CONNECTIONS)
        self._by_target: dict[str, WorkerPool] = {}
        self._in_flight: dict[Slice, tuple[RemoteSession, int, FinishedCallback]] = {}
        self._demand: dict[RemoteSession, int] = {}
        """How many connections each session's slices in flight could use."""

    def start(
        self,
        target: str,
        session: RemoteSession,
        file: _engine.NativeFile,
        source: Source,
        slice_: Slice,
        report: FinishedCallback,
    ) -> None:
        if target not in self._by_target:
            self._by_target[target] = self.new_pool(self._threads)
        pool, caller, transfer = self._by_target[target], self._host.caller, slice_.transfer
        deadline_s = caller.deadline if caller.deadline - caller.submitted_at < NO_DEADLINE_S else 0
        deadline_ns = int(deadline_s * 1e9)
        self.submit(
            pool, file, source, slice_, transfer.device, False, caller.priority, deadline_ns
        )
        by_size = (slice_.end - slice_.start - 1) // BYTES_PER_CONNECTION
        connections = 1 + max(by_size, (transfer.count - 1) // wire.MAX_FRAME_PIECES)
        self._in_flight[slice_] = session, connections, report
        self._change_demand(session, connections)

    def _reporter(self) -> FinishedCallback:
        return self._finished

    def _finished(self, slice_: Slice, moved: int, at_end: bool, error: Exception | None) -> None:
        session, connections, report = self._in_flight.pop(slice_)
        self._change_demand(session, -connections)
        if isinstance(error, OSError):  # The engine gives only an errno, so find the full error.
            if session.failure and error.errno in (errno.ECONNRESET, session.failure.errno):
                error = copy.copy(session.failure)
            elif session.connect_error and error.errno == errno.ECONNREFUSED:
                error = copy.copy(session.connect_error)
            elif error.errno == wire.DEADLINE_PASSED:
                error = wire.decode_error(wire.DEADLINE_PASSED)
            else:
                error = tls.explain(error)
        report(slice_, moved, at_end, error)

    def _change_demand(self, session: RemoteSession, change: int) -> None:
        if demand := self._demand.pop(session, 0) + change:
            self._demand[session] = demand
        spare = demand > 1  # With a spare connection, a small read need not wait for a handshake.
        session.connections_wanted = min(demand + spare, self._threads + 1)
        if session.data_connections.count() < session.connections_wanted:
            session.thread.call(session.add_connections)
