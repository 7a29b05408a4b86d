"""Opens, examines, lists, renames and removes files.

Any lookup may hang, so it runs on a thread or a worker of its mount. The one exception is a file
whose name the kernel has cached on a local disk, which is opened for reading at once.
"""

import array
import builtins
import contextlib
import errno
import os
import threading
import time
from collections.abc import Callable, Sequence

from gpuio.transports import (
    CachedFile,
    Capability,
    DirEntry,
    File,
    FileSet,
    Host,
    Mode,
    PathList,
    Revision,
    Soon,
    Source,
    Stat,
    Transfer,
    Transport,
    identity_of,
)
from gpuio.transports.engine import _engine
from gpuio.transports.local import _resolve_beneath
from gpuio.transports.local._atomic_file import AtomicFile, rename
from gpuio.transports.local._composite_file import known_route
from gpuio.transports.local._file import LocalFile, as_stat
from gpuio.transports.local._file_set import ENGINE_MODES, LocalFileSet
from gpuio.transports.local._folders import list_folder, make_folder, scan_folder
from gpuio.transports.local._gds import GdsSupport
from gpuio.transports.local._known_files import LocalKnownFiles
from gpuio.transports.local._mount_lookup import resolve_mount_point
from gpuio.transports.local._mount_state import MountState
from gpuio.transports.local._native import PAGE_CACHE_ROUTE, NativeEngine
from gpuio.transports.local._observer import LocalObserver
from gpuio.transports.local._resolve_beneath import ResolvedPath, call_on_object
from gpuio.transports.local._striped_file import StripedFile
from gpuio.transports.local._temporaries import Temporaries, is_time_to_check
from gpuio.transports.posix import MOUNT_TABLE_TTL_S, MountTable

_OPEN_FLAGS = {Mode.READ: os.O_RDONLY, Mode.UPDATE: os.O_RDWR, Mode.PATCH: os.O_WRONLY | os.O_CREAT}


class LocalTransport(Transport):
    """Regular files, by a path, `file://` or `nvme://`.

    | Source | Meaning |
    |---|---|
    | `"/data/x"`, `Path(...)` | A file, through the page cache |
    | `file:///data/x` | The same |
    | `nvme:///data/x` | The same file, past the page cache. Any offset, size and address works |
    | `nvme:///dev/nvme0n1/x` | The file `x` where that device, or its one mounted partition, is |

    A path is taken literally, and a relative one is fixed when the call is made. A FIFO, a socket
    or a device is refused with `ESPIPE`, except for [a raw drive][raw-drives]. Each mount is a
    target with its own queue and threads, so a mount that hangs holds up no other.

    A read that races a truncation never counts the zeros past the new end, because the size is
    checked again after the copy. An unaligned write on `nvme://` sends its first and last partial
    blocks through the page cache, where the kernel merges them with their neighbours. A block here
    is the larger of the page and the file system's block.

    # When GPUDirect Storage is used

    cuFile often loads on a machine where it can only copy through the host. So gpuio uses GPUDirect
    Storage (GDS) only after these checks, and the route's reason names the first that fails.

    1. nvidia-fs is loaded, or PCI P2P DMA is enabled. If not, gpuio loads neither KvikIO nor
       cuFile.
    2. Neither cuFile nor KvikIO is forced into its compatibility mode.
    3. cuFile's driver reports nvidia-fs or PCI P2P DMA.
    4. The file system is ext4, XFS, NFS over RDMA, Lustre, WekaFS, GPFS, BeeGFS, ScaTeFS, PanFS,
       virtiofs or YRCloudFile. With `CUFILE_EXPERIMENTAL_FS=1` any other passes too, except tmpfs,
       ramfs, overlayfs, squashfs, ZFS and Btrfs, whose files cuFile would copy through the host.
    5. cuFile registers this file.
    6. A read of 4 KiB into GPU memory succeeds. This is done once for each mount.

    If KvikIO fails later, the native engine finishes the request. After such a failure, or one of
    steps 4 to 6, GDS is not tried on that mount for ten seconds. An error of the disk, such as
    `ENOSPC` or `EIO`, does not count: other requests go on using GDS, and with `?fallback=false`
    the request raises that error.

    KvikIO makes every GPU transfer wait for the default stream, whatever `after=` says, and a chunk
    that waits cannot be stopped. So run long kernels on another stream. It moves host buffers on
    one pool for the whole process. A network or FUSE mount could hang that pool, so there the
    native engine takes host buffers. Where a block is over 4 KiB, KvikIO is given only the whole
    blocks of a write.

    # Small cached reads

    A read of up to 64 KiB into host memory is done within the call if its pages are cached, and
    counts in `stats()["cache"]["hits"]`. That holds on ext2, ext3, ext4, XFS, Btrfs, F2FS, tmpfs
    and overlayfs. A worker takes the read on ZFS, whose cache the kernel cannot report on, and for
    a page that is in swap. On overlayfs it also takes every read of a file that the process neither
    owns nor may write, because the kernel does not say what is cached of those.

    # Lists of files

    A `read_many` or `write_many` with a list of plain paths is quick, because the engine's workers
    open, create and close the files themselves. Its bytes go through the page cache, even where GDS
    works. A `write` of up to 4 MiB to a new name usually takes the same way. These sources are
    moved one by one instead, 16 at a time, at about the cost of a request for each:

    - Any other scheme, or a URI with options.
    - A path that is named twice, or whose last component is a symlink.
    - Every source of a request that is durable, whose buffers are on several devices, or whose
      context has `engine="kvikio"`.
    - The files of a mount that come after one that could not be opened, or was too short.
    - A file that is written on a network or FUSE mount, or created without `O_TMPFILE`.

    If two programs create one file by such a list, both patch the file that appears first. That
    takes hard links or `RENAME_NOREPLACE`. On a file system with neither, such as some FUSE mounts,
    the second may replace the first's file if both finish at the same instant.
    """

    capabilities = frozenset(Capability) - {Capability.MAP}

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.opens_sets = host.options.engine != "kvikio"
        self._mounts = MountTable()
        self._temporaries = Temporaries(self._mounts)
        self._engine = NativeEngine(host)
        self._gds_support = GdsSupport()
        self._lock = threading.Lock()
        self._mount_states: dict[str, MountState] = {}
        self._seen_devices: set[int] = set()

        self._local_devices: dict[int, tuple[MountState, int]] = {}
        """The mount and the `cache_kind` of each `st_dev` on which a local file has been opened."""
        self._packed_local_devices = b"", b""
        """The same, as `_engine.open_cached` takes it. One tuple lets both parts change at once."""
        self._local_devices_version = 0
        """The version of the mount table for which those two hold."""

        self._located: dict[str, str] = {}
        """The mount point of each recent path. It expires as often as the mount table does."""
        self._located_since = 0.0

    def uncached(self, source: Source) -> Source:
        # Under nvme://, a path in /dev or an option could mean something else.
        if source.scheme != "file" or source.options or source.path.startswith("/dev/"):
            return source
        return source._replace(scheme="nvme")

    def local_path(self, source: Source) -> str | None:
        return None if source.root else self._path_of(source)

    @staticmethod
    def check(source: Source) -> None:
        if source.host not in ("", "localhost") or (not source.path and source.text):
            raise ValueError(
                f"{source.text}: a {source.scheme}:// URI takes an absolute path and no host, "
                f"as in {source.scheme}:///data/x"
            )

    def follows_default_stream(self) -> bool:
        # KvikIO copies on streams that synchronize with the default stream. While it is copying, a
        # fence on that stream is needless, and is a barrier across them all that halves their rate.
        return self.host.options.engine == "kvikio" and any(
            mount.kvikio_pool.is_busy() for mount in list(self._mount_states.values())
        )

    def try_open(self, source: Source) -> File | None:
        return self._open_cached(source, source.path) if self._may_skip_locate(source) else None

    def try_find(self, source: Source) -> CachedFile | None:
        if source.root or not self._may_skip_locate(source):
            return None
        devices = self._local_devices
        found = _engine.find_cached(os.fsencode(source.path), *self._packed_local_devices)
        if not found or found[1] not in devices:
            return None
        reader, device, inode, size, mtime_s, mtime_ns, ctime_s, ctime_ns, links = found
        mtime_ns, ctime_ns = mtime_s * 10**9 + mtime_ns, ctime_s * 10**9 + ctime_ns
        revision = Revision((device, inode), size, mtime_ns, ctime_ns, links)
        target = devices[device][0].target.name
        return CachedFile(revision, identity_of(device, inode), target, PAGE_CACHE_ROUTE, reader)

    def observe(self, source: Source, file: File) -> LocalObserver:
        assert isinstance(file, LocalFile)
        path = self._path_of(source)
        return file.observer(path, self._mounts.is_local(self._mounts.point_of(path)))

    def known_files(self, count: int) -> LocalKnownFiles:
        mounts = self._mounts
        return LocalKnownFiles(count, lambda path: mounts.is_local(mounts.point_of(path)))

    def locate(self, source: Source) -> Soon[str]:
        path, mounts = self._path_of(source), self._mounts
        if (now := time.monotonic()) - self._located_since > MOUNT_TABLE_TTL_S:
            self._located, self._located_since = {}, now
        if point := self._located.get(path):
            return point
        point = mounts.point_of(path)
        if mounts.is_local(point) and not _engine.is_plain(os.fsencode(path)):
            return self._mount_at(point).run(self._locate_through_symlinks, path)
        self._located[path] = point
        return point

    def open(self, target: str, source: Source, mode: Mode, size: int) -> Soon[File]:
        path = self._path_of(source)
        if mode is Mode.READ and (file := self._open_cached(source, path)):
            return file
        return self._mount_at(target).run(self._open, source, path, mode, size)

    def open_set(
        self, target: str, paths: PathList, mode: Mode, transfer: Transfer
    ) -> FileSet | None:
        mount, is_local = self._mount_at(target), self._mounts.is_local(target)
        # A file that is a mount point itself is not on its folder's mount. And network file systems
        # have no O_TMPFILE, which a set needs to create a file.
        if self._mounts.has_any_point(paths.names) or not (is_local or mode is Mode.READ):
            return None
        # A replacement keeps the route that it would have by itself, and removes leftovers.
        if mode is Mode.REPLACE and (
            is_time_to_check(paths.packed.rpartition(b"/")[0]) or not known_route(mount, transfer)
        ):
            return None
        native = _engine.open_set(
            paths.packed, paths.sizes, paths.window_bits, ENGINE_MODES[mode], is_local
        )
        return LocalFileSet(mount, native)

    def open_striped(self, target: str, sources: Sequence[Source], stripe_bytes: int) -> Soon[File]:
        return self._mount_at(target).run(self._open_striped, sources, stripe_bytes)

    def stat(self, target: str, source: Source) -> Soon[Stat]:
        return self._mount_at(target).run(_stat, source, self._path_of(source))

    def list(self, target: str, source: Source) -> Soon[list[str]]:
        return self._mount_at(target).run(list_folder, source, self._path_of(source))

    def scandir(self, target: str, source: Source) -> Soon[builtins.list[DirEntry]]:
        return self._mount_at(target).run(scan_folder, source, self._path_of(source))

    def mkdir(self, target: str, source: Source, parents: bool, exist_ok: bool) -> Soon[None]:
        path, mount = self._path_of(source), self._mount_at(target)
        return mount.run_sync(make_folder, source, path, parents, exist_ok)

    def rmdir(self, target: str, source: Source) -> Soon[None]:
        return self._remove_with(os.rmdir, target, source)

    def rename(self, target: str, source: Source, new: Source) -> Soon[None]:
        mount = self._mount_at(target)
        if source.root:
            return mount.run_sync(_resolve_beneath.call_on_entries, rename, source, new)
        return mount.run_sync(rename, self._path_of(source), self._path_of(new))

    def remove(self, target: str, source: Source) -> Soon[None]:
        return self._remove_with(os.unlink, target, source)

    def close(self) -> None:
        for mount in list(self._mount_states.values()):
            mount.close()
        self._engine.close()
        self._temporaries.close()

    def _remove_with(self, call: Callable[[str], None], target: str, source: Source) -> Soon[None]:
        mount = self._mount_at(target)
        if source.root:
            return mount.run(_resolve_beneath.call_on_entries, call, source)
        return mount.run(call, self._path_of(source))

    def _path_of(self, source: Source) -> str:
        if source.scheme == "nvme":
            return self._mounts.resolve_device_path(source.path)
        return source.path

    def _locate_through_symlinks(self, path: str) -> str:
        point = self._located[path] = resolve_mount_point(path, self._mounts)
        return point

    def _mount_at(self, point: str) -> MountState:
        with self._lock:
            states = self._mount_states
            if point not in states:
                states[point] = MountState(point, self.host, self._engine, self._gds_support)
            return states[point]

    def _may_skip_locate(self, source: Source) -> bool:
        """Return whether a source is read through the page cache, and the devices are current."""
        if source.scheme != "file" or source.options or self.host.options.engine == "kvikio":
            return False
        self._mounts.refresh(MOUNT_TABLE_TTL_S)
        return self._local_devices_version == self._mounts.version

    def _open_cached(self, source: Source, path: str) -> File | None:
        """Open a file for reading if that cannot block, or else return None."""
        if self._local_devices_version != self._mounts.version:
            return None
        devices, direct = self._local_devices, source.scheme == "nvme"
        no_symlinks = source.root is not None  # A symlink could lead out of a server's root.
        native = _engine.open_cached(
            os.fsencode(path), direct, no_symlinks, *self._packed_local_devices
        )
        if native and native.device in devices:
            return LocalFile(devices[native.device][0], source, Mode.READ, native)
        return None

    def _open(self, source: Source, path: str, mode: Mode, size: int) -> File:
        direct, replacement = source.scheme == "nvme", None
        try:
            if mode is Mode.REPLACE:
                replacement = _open_replacement(source, path, direct, self._temporaries)
                native = replacement.native
            elif source.root:
                native = _resolve_beneath.open_file(source, _OPEN_FLAGS[mode], direct)
            else:
                native = _engine.open(os.fsencode(path), _OPEN_FLAGS[mode], 0o666, direct)
        except OSError as error:
            if error.errno in (errno.ESPIPE, errno.ENXIO):
                raise OSError(errno.ESPIPE, "Not a regular file") from None
            _raise_if_broken_link(error, path)
            raise
        try:
            # The kernel runs direct writes in parallel only if they do not extend the file.
            if replacement and direct and size:
                native.reserve(size)
            mount = self._mount_of_open_file(native, path)
            if native.local:
                self._add_local_device(native, mount)
            return LocalFile(mount, source, mode, native, replacement)
        except BaseException:
            native.close()
            if replacement:
                replacement.close()
            raise

    def _open_striped(self, sources: Sequence[Source], stripe_bytes: int) -> File:
        paths, direct = list(map(self._path_of, sources)), sources[0].scheme == "nvme"
        files: list[_engine.NativeFile] = []
        with contextlib.ExitStack() as on_failure:
            for path in paths:
                files.append(_engine.open(os.fsencode(path), os.O_RDWR | os.O_NOFOLLOW, 0, direct))
                on_failure.callback(files[-1].close)
            mount = self._mount_of_open_file(files[0], paths[0])
            striped = StripedFile(mount, sources[0], files, stripe_bytes)
            on_failure.pop_all()
        return striped

    def _mount_of_open_file(self, native: _engine.NativeFile, path: str) -> MountState:
        """Return the mount that a file really is on, now that the kernel has followed the path."""
        if native.device not in self._seen_devices:  # It may have been mounted just now.
            self._seen_devices.add(native.device)
            self._mounts.refresh(0)
        with contextlib.suppress(OSError):
            path = os.readlink(f"/proc/self/fd/{native.fd}")
        return self._mount_at(self._mounts.point_of(path))

    def _add_local_device(self, native: _engine.NativeFile, mount: MountState) -> None:
        """Let `_open_cached` open the files of this file's device from now on."""
        with self._lock:
            # A change of the table voids the others: an unmounted device's number may be reused.
            is_current = self._local_devices_version == self._mounts.version
            others = self._local_devices if is_current else {}
            self._local_devices = devices = {**others, native.device: (mount, native.cache_kind)}
            cache_kinds = bytes(cache_kind for _, cache_kind in devices.values())
            self._packed_local_devices = array.array("Q", devices).tobytes(), cache_kinds
            self._local_devices_version = self._mounts.version


def _stat(source: Source, path: str) -> Stat:
    try:
        return call_on_object(lambda found: as_stat(os.stat(found)), source, path)
    except OSError as error:
        _raise_if_broken_link(error, path)
        raise


def _raise_if_broken_link(error: OSError, path: str) -> None:
    """Say so if a file is missing because a symlink on its path leads nowhere.

    Readers of zarr look for these words, since they take any other missing file for a chunk that
    was never written. A server passes them on.
    """
    if error.errno != errno.ENOENT:
        return
    while not os.path.lexists(path) and path != (parent := os.path.dirname(path)):
        path = parent
    if os.path.islink(path) and not os.path.exists(path):
        raise FileNotFoundError(
            errno.ENOENT, "No such file or directory (broken symlink)"
        ) from None


def _open_replacement(
    source: Source, path: str, direct: bool, temporaries: Temporaries
) -> AtomicFile:
    with contextlib.ExitStack() as on_failure:
        resolved = on_failure.enter_context(ResolvedPath(source)) if source.root else None
        replacement = AtomicFile(path, direct, temporaries, resolved)
        on_failure.pop_all()
    return replacement
