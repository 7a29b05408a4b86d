"""The names of local files. Any lookup may hang, so it runs on its mount's errand threads."""

import array
import contextlib
import errno
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from gpuio.transports import Capability, File, Host, Mode, Soon, Source, Stat, Transport
from gpuio.transports.engine import _engine
from gpuio.transports.local import _gds, _resolve_beneath
from gpuio.transports.local._atomic_file import Replacement, rename
from gpuio.transports.local._file import LocalFile, as_stat
from gpuio.transports.local._mount_lookup import mount_behind
from gpuio.transports.local._mount_state import MountState
from gpuio.transports.local._native import NativeEngine
from gpuio.transports.local._observer import LocalObserver
from gpuio.transports.local._temporaries import Temporaries
from gpuio.transports.posix.mounts import FRESH_S, Mounts

T = TypeVar("T")

_FLAGS = {Mode.READ: os.O_RDONLY, Mode.UPDATE: os.O_RDWR, Mode.PATCH: os.O_WRONLY | os.O_CREAT}


class LocalTransport(Transport):
    capabilities = frozenset(Capability) - {Capability.MAP}

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._mounts = Mounts()
        self._temporaries = Temporaries(self._mounts)
        self._native = NativeEngine(host)
        self._system = _gds.GdsSupport()
        self._lock = threading.Lock()
        self._disks: dict[str, MountState] = {}
        # Devices that have been seen to answer without a daemon or a server. A name that the
        # kernel has cached on one of them can be opened on the spot.
        self._quick: dict[int, tuple[MountState, int]] = {}  # with its files' `cache_kind`
        self._quick_arguments = b"", b""  # their numbers and kinds, which must change together
        self._quick_version = 0
        self._located: dict[str, str] = {}
        self._located_at = 0.0
        self._seen: set[int] = set()

    def uncached(self, source: Source) -> Source:
        if source.scheme != "file" or source.options or source.path.startswith("/dev/"):
            return source
        return source._replace(scheme="nvme")

    @staticmethod
    def check(source: Source) -> None:
        if source.host not in ("", "localhost") or (not source.path and source.text):
            raise ValueError(
                f"{source.text}: a {source.scheme}:// URI takes an absolute path and no host, "
                f"as in {source.scheme}:///data/x"
            )

    def follows_default_stream(self) -> bool:
        # KvikIO copies on streams that the default one synchronises with. While it does, a fence
        # there is needless, and is a barrier across them all that halves their rate.
        return self.host.options.engine == "kvikio" and any(
            disk.kvikio_pool.is_busy() for disk in list(self._disks.values())
        )

    def try_open(self, source: Source) -> File | None:
        if source.scheme != "file" or source.options or self.host.options.engine == "kvikio":
            return None
        self._mounts.refresh(FRESH_S)
        return self._open_cached(source, source.path)

    def observe(self, source: Source, file: File) -> LocalObserver:
        assert isinstance(file, LocalFile)
        path = self._path(source)
        return file.observer(path, self._mounts.is_local(self._mounts.point_of(path)))

    def locate(self, source: Source) -> Soon[str]:
        path, mounts = self._path(source), self._mounts
        if (now := time.monotonic()) - self._located_at > FRESH_S:
            self._located, self._located_at = {}, now
        if point := self._located.get(path):
            return point
        point = mounts.point_of(path)
        if mounts.is_local(point) and not _engine.is_plain(os.fsencode(path)):
            return self._disk(point).run(self._follow, path)
        self._located[path] = point
        return point

    def open(self, target: str, source: Source, mode: Mode, size: int) -> Soon[File]:
        path = self._path(source)
        if mode is Mode.READ and (file := self._open_cached(source, path)):
            return file
        return self._disk(target).run(self._open, source, path, mode, size)

    def stat(self, target: str, source: Source) -> Soon[Stat]:
        path = self._path(source)
        return self._disk(target).run(_reach, source, path, lambda x: as_stat(os.stat(x)))

    def list(self, target: str, source: Source) -> Soon[list[str]]:
        path = self._path(source)
        return self._disk(target).run(_reach, source, path, lambda x: sorted(os.listdir(x)))

    def rename(self, target: str, source: Source, new: Source) -> Soon[None]:
        disk = self._disk(target)
        if source.root:
            return disk.run_sync(_resolve_beneath.on_names, rename, source, new)
        return disk.run_sync(rename, self._path(source), self._path(new))

    def remove(self, target: str, source: Source) -> Soon[None]:
        disk = self._disk(target)
        if source.root:
            return disk.run(_resolve_beneath.on_names, os.unlink, source)
        return disk.run(os.unlink, self._path(source))

    def close(self) -> None:
        for disk in list(self._disks.values()):
            disk.close()
        self._native.close()
        self._temporaries.close()

    def _path(self, source: Source) -> str:
        return self._mounts.through_device(source.path) if source.scheme == "nvme" else source.path

    def _follow(self, path: str) -> str:
        point = self._located[path] = mount_behind(path, self._mounts)
        return point

    def _disk(self, point: str) -> MountState:
        with self._lock:
            if point not in self._disks:
                self._disks[point] = MountState(point, self.host, self._native, self._system)
            return self._disks[point]

    def _open_cached(self, source: Source, path: str) -> File | None:
        if self._quick_version != self._mounts.version:
            return None
        quick, direct, plain = self._quick, source.scheme == "nvme", source.root is not None
        raw = _engine.open_cached(os.fsencode(path), direct, plain, *self._quick_arguments)
        if raw and raw.device in quick:
            return LocalFile(quick[raw.device][0], source, Mode.READ, raw)
        return None

    def _open(self, source: Source, path: str, mode: Mode, size: int) -> File:
        direct, replacement = source.scheme == "nvme", None
        try:
            if mode is Mode.REPLACE:
                replacement = _replace(source, path, direct, self._temporaries)
                raw = replacement.raw
            elif source.root:
                raw = _resolve_beneath.open_file(source, _FLAGS[mode], direct)
            else:
                raw = _engine.open(os.fsencode(path), _FLAGS[mode], 0o666, direct)
        except OSError as error:
            if error.errno in (errno.ESPIPE, errno.ENXIO):
                raise OSError(errno.ESPIPE, "Not a regular file") from None
            raise
        try:
            # Direct writes that extend a file take turns, and those within it run side by side.
            if replacement and direct and size:
                raw.reserve(size)
            return LocalFile(self._real_disk(raw, path), source, mode, raw, replacement)
        except BaseException:
            raw.close()
            if replacement:
                replacement.close()
            raise

    def _real_disk(self, raw: _engine.File, path: str) -> MountState:
        """Where the file is, now that the kernel has followed the symlinks."""
        if raw.device not in self._seen:
            self._seen.add(raw.device)
            self._mounts.refresh(0)
        with contextlib.suppress(OSError):
            path = os.readlink(f"/proc/self/fd/{raw.fd}")
        disk = self._disk(self._mounts.point_of(path))
        if raw.local:
            with self._lock:
                # The number of a device that was unmounted may be given to another.
                kept = self._quick if self._quick_version == self._mounts.version else {}
                self._quick = {**kept, raw.device: (disk, raw.cache_kind)}
                kinds = bytes(kind for _, kind in self._quick.values())
                self._quick_arguments = array.array("Q", self._quick).tobytes(), kinds
                self._quick_version = self._mounts.version
        return disk


def _reach(source: Source, path: str, ask: Callable[[str], T]) -> T:
    if not source.root:
        return ask(path)
    with _resolve_beneath.Way(source) as way:
        return ask(way.target())


def _replace(source: Source, path: str, direct: bool, temporaries: Temporaries) -> Replacement:
    with contextlib.ExitStack() as on_failure:
        way = on_failure.enter_context(_resolve_beneath.Way(source)) if source.root else None
        replacement = Replacement(path, direct, temporaries, way)
        on_failure.pop_all()
    return replacement
