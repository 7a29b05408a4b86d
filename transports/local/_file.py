"""An open file."""

import os
import stat
from collections.abc import Callable

from gpuio.transports import (
    INLINE_BYTES,
    SOCKET,
    File,
    Mode,
    Route,
    Slice,
    Soon,
    Source,
    Stat,
    Transfer,
    identity_of,
    name_identity_of,
)
from gpuio.transports.engine import _engine
from gpuio.transports.local._atomic_file import Replacement, sync_folder_of
from gpuio.transports.local._kvikio_pool import Task
from gpuio.transports.local._mount_state import MountState
from gpuio.transports.local._native import PAGE_CACHE
from gpuio.transports.local._observer import LocalObserver
from gpuio.transports.local._router import Router

SENDFILE = Route("file", "native", "sendfile")


def as_stat(found: os.stat_result) -> Stat:
    return Stat(found.st_size, found.st_mtime_ns, stat.S_ISDIR(found.st_mode))


class LocalFile(File):
    def __init__(
        self,
        disk: MountState,
        source: Source,
        mode: Mode,
        raw: _engine.File,
        replacement: Replacement | None = None,
    ) -> None:
        self.target = disk.target
        self._disk = disk
        self._source = source
        self._mode = mode
        self._raw = raw
        self._replacement = replacement
        if mode is Mode.READ:
            disk.mappings.lend(raw)
        self._router = Router(disk, source, raw, mode is not Mode.READ)
        self._uses_page_cache = source.scheme == "file" and disk.host.options.engine != "kvikio"

    def prepare(self, transfer: Transfer) -> Soon[Route]:
        if transfer.device == SOCKET:
            return SENDFILE
        return self._router.known(transfer) or self._disk.run(self._router.examine, transfer)

    def try_transfer(self, transfer: Transfer) -> Route | None:
        done = (
            transfer.nbytes <= INLINE_BYTES
            and self._uses_page_cache
            and not transfer.write
            and transfer.table is None
            and self._raw.read_cached(transfer.address, transfer.nbytes, transfer.offset)
        )
        return PAGE_CACHE if done else None

    def try_start(self, piece: Slice) -> bool:
        transfer, disk, raw = piece.transfer, self._disk, self._raw
        if (
            not self._uses_page_cache
            or not (route := self._router.known(transfer))
            or not raw.has_cached(transfer.offset, transfer.nbytes)
        ):
            return False
        transfer.route = route
        disk.native.submit(disk.native_pool, raw, self._source, piece, transfer.device)
        return True

    def start(self, piece: Slice) -> None:
        disk, kvikio = self._disk, self._router.kvikio
        if kvikio and piece.transfer.route.engine == "kvikio":
            piece.state = disk.kvikio_pool.submit(piece, kvikio, self._report)
        else:
            disk.native.start(disk.native_pool, self._raw, self._source, piece)

    def stop(self, piece: Slice) -> None:
        if isinstance(piece.state, Task | _engine.Job):
            piece.state.stop()

    def moved(self, piece: Slice) -> int:
        state = piece.state
        return state.moved() if isinstance(state, Task | _engine.Job) else 0

    def can_send(self) -> bool:
        return self._uses_page_cache and self._raw.local

    def fault_server(self) -> Callable[[_engine.Desk], None]:
        return lambda desk: desk.serve(self._disk.fault_pool, self._raw)

    def identity(self) -> int:
        return identity_of(self._raw.device, self._raw.inode)

    def observer(self, path: str, starts_locally: bool) -> LocalObserver:
        """A path that starts on a network file system may still lead to a local file."""
        is_local = starts_locally and self._raw.local
        return LocalObserver(path, self._raw.fd, self._disk, is_local)

    def name_identity(self) -> bytes:
        return name_identity_of(*self._replacement.name_parts) if self._replacement else b""

    def stat(self) -> Soon[Stat]:
        if self._raw.local:
            size, seconds, nanoseconds = self._raw.stat()
            return Stat(size, seconds * 10**9 + nanoseconds, False)
        return self._disk.run(lambda: as_stat(os.fstat(self._raw.fd)))

    def sync(self) -> Soon[None]:
        return self._disk.run_sync(self._sync)

    def commit(self, durable: bool) -> Soon[None]:
        assert self._replacement
        return self._disk.run_sync(self._replacement.commit, durable)

    def close(self) -> Soon[None]:
        raw, kvikio = self._raw, self._router.kvikio
        quick = self._mode is Mode.READ and raw.local and not self._router.uses_cufile
        if quick and kvikio:
            kvikio.close()
        if not (quick and raw.close_if_quick()):
            return self._disk.run(self._close)
        if raw.mapped_bytes:
            self._disk.mappings.keep(raw)
        return None

    def _report(self, task: Task) -> None:
        piece = task.piece
        piece.state = None
        moved, at_end, failure = task.outcome()
        error = self._router.fall_back(piece.transfer, failure) if failure else None
        self._disk.host.finished(piece, moved, at_end, error)

    def _sync(self) -> None:
        os.fsync(self._raw.fd)
        if self._mode is Mode.PATCH:  # which may have created the file
            sync_folder_of(os.readlink(f"/proc/self/fd/{self._raw.fd}"))

    def _close(self) -> None:
        try:
            if self._router.kvikio:
                self._router.kvikio.close()
            self._raw.close()
        finally:
            if self._replacement:
                self._replacement.close()
