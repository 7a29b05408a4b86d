"""An open file."""

import os
import stat
from collections.abc import Callable

from gpuio.transports import (
    INLINE_BYTES,
    SOCKET,
    FaultServer,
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
from gpuio.transports.local._atomic_file import AtomicFile, sync_folder_of
from gpuio.transports.local._kvikio_pool import KvikioJob
from gpuio.transports.local._mount_state import MountState
from gpuio.transports.local._native import PAGE_CACHE_ROUTE
from gpuio.transports.local._observer import LocalObserver
from gpuio.transports.local._router import FileRouter

SENDFILE_ROUTE = Route("file", "native", "sendfile")


def as_stat(status: os.stat_result) -> Stat:
    return Stat(status.st_size, status.st_mtime_ns, stat.S_ISDIR(status.st_mode))


class LocalFile(File):
    """A regular file. The native engine holds its descriptors, whichever engine moves its bytes."""

    def __init__(
        self,
        mount: MountState,
        source: Source,
        mode: Mode,
        native: _engine.NativeFile,
        replacement: AtomicFile | None = None,
    ) -> None:
        self.target = mount.target
        self._mount = mount
        self._source = source
        self._mode = mode
        self._native = native
        self._replacement = replacement
        if mode is Mode.READ:
            mount.mmap_cache.restore(native)
        self._router = FileRouter(mount, source, native, mode is not Mode.READ)
        self._uses_page_cache = source.scheme == "file" and mount.host.options.engine != "kvikio"

    def prepare(self, transfer: Transfer) -> Soon[Route]:
        route = self._router.fixed_routes.get(transfer.device)
        if route and not self._router.kvikio_file:  # KvikIO's routes are checked each time.
            return route
        if transfer.device == SOCKET:
            return PAGE_CACHE_ROUTE if transfer.keep else SENDFILE_ROUTE  # TLS needs a copy.
        return self._router.try_route(transfer) or self._mount.run(self._router.route, transfer)

    def try_transfer(self, transfer: Transfer) -> Route | None:
        is_done = (
            transfer.nbytes <= INLINE_BYTES
            and self._uses_page_cache
            and not transfer.write
            and transfer.table is None
            and self._native.read_cached(transfer.address, transfer.nbytes, transfer.offset)
        )
        return PAGE_CACHE_ROUTE if is_done else None

    def start(self, slice_: Slice) -> None:
        mount, transfer, kvikio_file = self._mount, slice_.transfer, self._router.kvikio_file
        if kvikio_file and transfer.route.engine == "kvikio":
            slice_.state = mount.kvikio_pool.submit(slice_, kvikio_file, self._on_kvikio_done)
            return
        engine, native, source = mount.engine, self._native, self._source
        in_place = not slice_.urgent and engine.is_faster_in_place(native, source, transfer)
        pool, priority = mount.transfer_pool, mount.host.caller.priority
        engine.submit(pool, native, source, slice_, transfer.device, in_place, priority)

    def stop(self, slice_: Slice) -> None:
        if isinstance(slice_.state, KvikioJob | _engine.Job):
            slice_.state.stop()

    def moved(self, slice_: Slice) -> int:
        job = slice_.state
        return job.moved() if isinstance(job, KvikioJob | _engine.Job) else 0

    def can_send(self) -> bool:
        return self._uses_page_cache and self._native.local

    def fault_server(self) -> Callable[[FaultServer], None]:
        return lambda server: self._mount.fault_pool.serve_faults(server, self._native)

    def identity(self) -> int:
        return identity_of(self._native.device, self._native.inode)

    def observer(self, path: str, path_is_local: bool) -> LocalObserver:
        """Return the observer of this file, which was opened by that path.

        Both must be local for a `stat` to be sure not to hang: a path on a network file system may
        lead to a local file, by a symlink.
        """
        is_local = path_is_local and self._native.local
        return LocalObserver(path, self._native.fd, self._mount, is_local)

    def parts_if_plain(self) -> tuple[MountState, _engine.NativeFile] | None:
        """Return the mount and the engine's file, unless another way of reading was asked for."""
        is_plain = self._uses_page_cache and self._source.is_plain
        return (self._mount, self._native) if is_plain else None

    def name_identity(self) -> bytes:
        return name_identity_of(*self._replacement.name_parts) if self._replacement else b""

    def stat(self) -> Soon[Stat]:
        if self._native.local:
            size, seconds, nanoseconds = self._native.stat()
            return Stat(size, seconds * 10**9 + nanoseconds, False)
        return self._mount.run(lambda: as_stat(os.fstat(self._native.fd)))

    def sync(self) -> Soon[None]:
        return self._mount.run_sync(self._sync)

    def commit(self, durable: bool) -> Soon[None]:
        assert self._replacement
        return self._mount.run_sync(self._replacement.commit, durable)

    def commit_new(self, durable: bool) -> Soon[None]:
        assert self._replacement
        return self._mount.run_sync(self._replacement.commit_new, durable)

    def close(self) -> Soon[None]:
        native, kvikio_file = self._native, self._router.kvikio_file
        # A close may block if it flushes writes, waits for a server, or deregisters from cuFile.
        is_quick = self._mode is Mode.READ and native.local and not self._router.uses_cufile
        if is_quick and kvikio_file:
            kvikio_file.close()
        if not (is_quick and native.close_if_quick()):
            return self._mount.run(self._close)
        if native.mapped_bytes:
            self._mount.mmap_cache.keep(native)
        return None

    def _on_kvikio_done(self, job: KvikioJob) -> None:
        slice_ = job.slice_
        slice_.state = None
        moved, at_end, failure = job.outcome()
        error = self._router.fall_back(slice_.transfer, failure) if failure else None
        self._mount.host.finished(slice_, moved, at_end, error)

    def _sync(self) -> None:
        os.fsync(self._native.fd)
        if self._mode is Mode.PATCH:  # The open may have created the file, so its name is synced.
            sync_folder_of(os.readlink(f"/proc/self/fd/{self._native.fd}"))

    def _close(self) -> None:
        try:
            if self._router.kvikio_file:
                self._router.kvikio_file.close()
            self._native.close()
        finally:
            if self._replacement:
                self._replacement.close()
