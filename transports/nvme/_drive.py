"""An open drive, whichever driver has opened it."""

import contextlib
import errno
from collections.abc import Callable
from typing import NamedTuple

from gpuio.transports import FaultServer, File, Route, Slice, Soon, Source, Stat, Transfer
from gpuio.transports.engine import FinishedCallback, WorkerPools, _engine, with_reason
from gpuio.transports.posix import DiskWorkers


class Drive(NamedTuple):
    """What a driver knows about a drive that it has opened. The engine's csrc/drive.h says more."""

    nbytes: int
    sector_bytes: int
    command_bytes: int
    """The most that one command may move."""
    identity: int
    """The `File.identity`. The block device and the character device of a namespace share it."""
    route: Route
    flush: Callable[[], None]
    """A blocking call that makes what was written durable."""
    fd: int = -1
    nsid: int = 0
    """The NVMe namespace ID, or 0 for a block device."""
    driver: object = None
    """SPDK's capsule. None means the kernel's driver, by passthrough if there is an `nsid`."""
    is_local: bool = True
    """This is false for a drive on a fabric, which may hang."""
    why_staged: str | None = None
    """A reason to add to the route of each GPU buffer."""

    def check_write_fits(self, end_offset: int) -> None:
        if end_offset > self.nbytes:
            raise OSError(
                errno.EFBIG,
                f"The device is {self.nbytes} bytes long, "
                f"but the write goes on to byte {end_offset}",
            )


class DrivePools(WorkerPools):
    """The engine's pools for drives. They reword ENODATA, whose usual text would mislead."""

    def _reporter(self) -> FinishedCallback:
        def report(slice_: Slice, moved: int, at_end: bool, error: Exception | None) -> None:
            if isinstance(error, OSError) and error.errno == errno.ENODATA:
                error = OSError(errno.ENODATA, "The drive reports a medium error")
            self._host.finished(slice_, moved, at_end, error)

        return report


class DriveFile(File):
    def __init__(
        self,
        workers: DiskWorkers,
        pools: DrivePools,
        source: Source,
        drive: Drive,
        cleanup: contextlib.ExitStack,
    ) -> None:
        """Unless this raises, it takes over what is on `cleanup`, and releases that in `close`."""
        self.target = workers.target
        self._workers = workers
        self._pools = pools
        self._source = source
        self._drive = drive
        self._native = _engine.open_drive(
            drive.driver,
            drive.fd,
            drive.nsid,
            drive.nbytes,
            drive.sector_bytes,
            drive.command_bytes,
            drive.identity,
            drive.is_local,
        )
        cleanup.callback(self._native.close)
        self._cleanup = cleanup.pop_all()

    def prepare(self, transfer: Transfer) -> Route:
        drive = self._drive
        if transfer.write:
            drive.check_write_fits(transfer.end_offset())
        return with_reason(drive.route, drive.why_staged) if transfer.device >= 0 else drive.route

    def start(self, slice_: Slice) -> None:
        pool = self._workers.transfer_pool
        self._pools.submit(pool, self._native, self._source, slice_, slice_.transfer.device)

    def stop(self, slice_: Slice) -> None:
        if isinstance(slice_.state, _engine.Job):
            slice_.state.stop()

    def moved(self, slice_: Slice) -> int:
        return slice_.state.moved() if isinstance(slice_.state, _engine.Job) else 0

    def fault_server(self) -> Callable[[FaultServer], None]:
        return lambda server: self._workers.fault_pool.serve_faults(server, self._native)

    def identity(self) -> int:
        return self._drive.identity

    def stat(self) -> Stat:
        return Stat(self._drive.nbytes, 0, False)

    def sync(self) -> Soon[None]:
        return self._workers.run_sync(self._drive.flush)

    def close(self) -> Soon[None]:
        return self._workers.run(self._cleanup.close)
