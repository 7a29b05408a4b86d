"""Slices on a session's lanes. The native engine's workers ask for them, chunk by chunk."""

import copy
import errno

from gpuio.transports import Host, Slice, Source
from gpuio.transports.engine import Report, WorkerPool, WorkerPools, _engine
from gpuio.transports.remote import wire
from gpuio.transports.remote._rpc import LONGEST_S
from gpuio.transports.remote._session import Session

MAX_BULK_LANES = 12
BYTES_PER_LANE = 1 << 20


class TcpEngine(WorkerPools):
    """Each server has workers of its own, and a lane for each worker that there is work for."""

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._threads = min(host.options.threads, MAX_BULK_LANES)
        self._by_target: dict[str, WorkerPool] = {}
        self._in_flight: dict[Slice, tuple[Session, int, Report]] = {}
        self._demand: dict[Session, int] = {}

    def start(
        self,
        target: str,
        session: Session,
        raw: _engine.File,
        source: Source,
        piece: Slice,
        report: Report,
    ) -> None:
        if target not in self._by_target:
            self._by_target[target] = self.new_pool(self._threads)
        pool, caller, transfer = self._by_target[target], self._host.caller, piece.transfer
        deadline_s = caller.deadline if caller.deadline - caller.submitted_at < LONGEST_S else 0
        deadline_ns = int(deadline_s * 1e9)
        self.submit(
            pool,
            raw,
            source,
            piece,
            transfer.device,
            priority=caller.priority,
            deadline_ns=deadline_ns,
        )
        by_size = (piece.end - piece.start - 1) // BYTES_PER_LANE
        lanes = 1 + max(by_size, (transfer.count - 1) // wire.MAX_PIECES)
        self._in_flight[piece] = session, lanes, report
        self._want(session, lanes)

    def _reporter(self) -> Report:
        return self._finished

    def _finished(self, piece: Slice, moved: int, at_end: bool, error: Exception | None) -> None:
        session, lanes, report = self._in_flight.pop(piece)
        self._want(session, -lanes)
        if isinstance(error, OSError):
            if session.failure and error.errno in (errno.ECONNRESET, session.failure.errno):
                error = copy.copy(session.failure)
            elif session.lane_refusal and error.errno == errno.ECONNREFUSED:
                error = copy.copy(session.lane_refusal)
            elif error.errno == wire.EXPIRED:
                error = wire.decode_error(wire.EXPIRED)
        report(piece, moved, at_end, error)

    def _want(self, session: Session, more: int) -> None:
        if demand := self._demand.pop(session, 0) + more:
            self._demand[session] = demand
        spare = demand > 1  # so that an urgent request need not dial
        session.lanes_wanted = min(demand + spare, self._threads + 1)
        if session.lanes.count() < session.lanes_wanted:
            session.thread.call(session.add_lanes)
