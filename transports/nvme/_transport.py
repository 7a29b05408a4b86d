"""The base class of the transports of whole drives."""

import abc
import contextlib
import errno

from gpuio.transports import Capability, File, Host, Mode, Soon, Source, Stat, Transport
from gpuio.transports.nvme._drive import Drive, DriveFile, DrivePools
from gpuio.transports.posix import DiskWorkers

MAX_CALLS_PER_DRIVE = 4
SECTOR_SIZES = (512, 1024, 2048, 4096)


class DriveTransport(Transport):
    """Drives are never created, resized, renamed or removed. A subclass says how to open one."""

    capabilities = frozenset({Capability.GPU, Capability.PATCH, Capability.DURABLE})
    fixed_size = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._pools = DrivePools(host)
        self._workers: dict[str, DiskWorkers] = {}

    @abc.abstractmethod
    def open_drive(self, source: Source, write: bool, cleanup: contextlib.ExitStack) -> Drive:
        """Open a drive, and put on `cleanup` whatever must be released later. This may block."""

    def check(self, source: Source) -> None:
        source.flag("write", False)  # This raises unless the option is true or false.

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

    def _workers_of(self, target: str) -> DiskWorkers:
        if target not in self._workers:
            self._workers[target] = DiskWorkers(target, self.host, self._pools, MAX_CALLS_PER_DRIVE)
        return self._workers[target]

    def _open(self, workers: DiskWorkers, source: Source, write: bool, end_offset: int) -> File:
        with contextlib.ExitStack() as cleanup:
            drive = self.open_drive(source, write, cleanup)
            if drive.sector_bytes not in SECTOR_SIZES:
                why = f"Its sectors have {drive.sector_bytes} bytes, and gpuio takes 512 to 4096"
                raise OSError(errno.ENOTSUP, why)
            drive.check_write_fits(end_offset)
            return DriveFile(workers, self._pools, source, drive, cleanup)

    def _stat(self, source: Source) -> Stat:
        with contextlib.ExitStack() as cleanup:
            return Stat(self.open_drive(source, False, cleanup).nbytes, 0, False)
