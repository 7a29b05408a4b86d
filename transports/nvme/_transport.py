"""A transport of whole drives, which are neither made, resized, renamed nor removed."""

import abc
import contextlib
import errno
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from gpuio.transports import (
    Capability,
    Errands,
    File,
    Host,
    Mode,
    Route,
    Slice,
    Soon,
    Source,
    Stat,
    Transfer,
    Transport,
)
from gpuio.transports.engine import Report, WorkerPools, _engine, with_reason
from gpuio.transports.posix.targets import disk_target

T = TypeVar("T")

ERRAND_THREADS = 4
SECTOR_SIZES = (512, 1024, 2048, 4096)


class Drive(NamedTuple):
    """An open namespace. csrc/drive.h of the native engine says more."""

    nbytes: int
    sector_bytes: int
    command_bytes: int
    identity: int
    route: Route
    flush: Callable[[], None]
    fd: int = -1
    nsid: int = 0
    driver: object = None
    """Its capsule; or None for the kernel's, which is passthrough if there is an `nsid`."""
    is_local: bool = True
    why_staged: str | None = None
    """A reason for the routes of GPU buffers."""


class DriveTransport(Transport):
    capabilities = frozenset({Capability.GPU, Capability.PATCH, Capability.DURABLE})
    fixed_size = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._pools = _Pools(host)
        self._workers: dict[str, _Workers] = {}

    @abc.abstractmethod
    def attach(self, source: Source, write: bool, undo: contextlib.ExitStack) -> Drive:
        """It may block. What it takes is given back by `undo`."""

    def check(self, source: Source) -> None:
        source.flag("write", False)

    def open(self, target: str, source: Source, mode: Mode, size: int) -> Soon[File]:
        write, workers = mode is not Mode.READ, self._workers_of(target)
        if write and not source.flag("write", False):
            raise OSError(errno.EPERM, "A raw device is written only with write=true in its URI")
        return workers.run(self._open, workers, source, write, size)

    def stat(self, target: str, source: Source) -> Soon[Stat]:
        return self._workers_of(target).run(self._stat, source)

    def close(self) -> None:
        for workers in self._workers.values():
            workers.close()
        self._pools.close()

    def _workers_of(self, target: str) -> "_Workers":
        if target not in self._workers:
            self._workers[target] = _Workers(target, self.host, self._pools)
        return self._workers[target]

    def _open(self, workers: "_Workers", source: Source, write: bool, reach: int) -> File:
        with contextlib.ExitStack() as undo:
            drive = self.attach(source, write, undo)
            if drive.sector_bytes not in SECTOR_SIZES:
                why = f"Its sectors have {drive.sector_bytes} bytes, and gpuio takes 512 to 4096"
                raise OSError(errno.ENOTSUP, why)
            _check_fit(drive, reach)
            return _DriveFile(workers, source, drive, undo)

    def _stat(self, source: Source) -> Stat:
        with contextlib.ExitStack() as undo:
            return Stat(self.attach(source, False, undo).nbytes, 0, False)


class _Pools(WorkerPools):
    def _reporter(self) -> Report:
        def report(piece: Slice, moved: int, at_end: bool, error: Exception | None) -> None:
            if isinstance(error, OSError) and error.errno == errno.ENODATA:
                error = OSError(errno.ENODATA, "The drive reports a medium error")
            self._host.finished(piece, moved, at_end, error)

        return report


class _Workers:
    """A drive's own, so that when it hangs no other is held up."""

    def __init__(self, name: str, host: Host, pools: WorkerPools) -> None:
        self.target = disk_target(name, host)
        self._host = host
        self._errands = Errands(ERRAND_THREADS)
        self._flushes = Errands(ERRAND_THREADS)
        self.pools = pools
        self.pool = pools.new_pool()
        self.fault_pool = pools.new_pool()

    def run(self, function: Callable[..., T], *args: object) -> Future[T]:
        """Make a blocking call for the current request, by its class and deadline."""
        return self._errands.run_for(self._host.caller, function, *args)

    def run_flush(self, flush: Callable[[], None]) -> Future[None]:
        """Flushes are slow, and have their own threads so that no open queues behind them."""
        return self._flushes.run_for(self._host.caller, flush)

    def close(self) -> None:
        self._errands.close()
        self._flushes.close()


class _DriveFile(File):
    def __init__(self, workers: _Workers, source: Source, drive: Drive, undo: contextlib.ExitStack):
        self.target = workers.target
        self._workers = workers
        self._source = source
        self._drive = drive
        self._raw = _engine.open_drive(
            drive.driver,
            drive.fd,
            drive.nsid,
            drive.nbytes,
            drive.sector_bytes,
            drive.command_bytes,
            drive.identity,
            drive.is_local,
        )
        undo.callback(self._raw.close)
        self._undo = undo.pop_all()

    def prepare(self, transfer: Transfer) -> Route:
        drive = self._drive
        if transfer.write:
            _check_fit(drive, transfer.reach())
        return with_reason(drive.route, drive.why_staged) if transfer.device >= 0 else drive.route

    def start(self, piece: Slice) -> None:
        workers = self._workers
        workers.pools.submit(workers.pool, self._raw, self._source, piece, piece.transfer.device)

    def stop(self, piece: Slice) -> None:
        if isinstance(piece.state, _engine.Job):
            piece.state.stop()

    def moved(self, piece: Slice) -> int:
        return piece.state.moved() if isinstance(piece.state, _engine.Job) else 0

    def fault_server(self) -> Callable[[_engine.Desk], None]:
        return lambda desk: desk.serve(self._workers.fault_pool, self._raw)

    def identity(self) -> int:
        return self._drive.identity

    def stat(self) -> Stat:
        return Stat(self._drive.nbytes, 0, False)

    def sync(self) -> Soon[None]:
        return self._workers.run_flush(self._drive.flush)

    def close(self) -> Soon[None]:
        return self._workers.run(self._undo.close)


def _check_fit(drive: Drive, reach: int) -> None:
    if reach > drive.nbytes:
        why = f"The device is {drive.nbytes} bytes long, but the write goes on to byte {reach}"
        raise OSError(errno.EFBIG, why)
