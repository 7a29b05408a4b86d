"""Files whose revisions an array knows, and which it reads without holding them open."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, cast

from gpuio.transports import File, FileSet, KnownFiles, Revision, Soon, Source
from gpuio.transports.engine import _engine
from gpuio.transports.local._file import LocalFile
from gpuio.transports.local._file_set import LocalFileSet
from gpuio.transports.local._mount_state import MountState


class LocalKnownFiles(KnownFiles):
    def __init__(self, count: int, is_path_local: Callable[[str], bool]) -> None:
        self._is_path_local = is_path_local
        self._files: list[_engine.KnownFile | None] = [None] * count
        self._mounts: dict[int, MountState] = {}
        # These paths have no symlinks, which a set would not follow. Each ends with a null byte.
        self._real_paths: dict[int, bytes] = {}

    def add(self, index: int, source: Source, file: File, revision: Revision, offset: int) -> bool:
        self.forget(index)
        if not isinstance(file, LocalFile) or not (parts := file.parts_if_plain()):
            return False
        mount, native = parts
        try:
            real_path = os.readlink(b"/proc/self/fd/%d" % native.fd)
        except OSError:
            return False
        self._mounts[index], self._real_paths[index] = mount, real_path + b"\0"
        self._files[index] = _engine.know_file(
            os.fsencode(source.path),
            real_path,
            *cast(tuple[int, int], revision.identity),
            revision.size,
            revision.mtime_ns,
            revision.ctime_ns,
            offset,
            native.cache_kind,
            native.local and self._is_path_local(source.path),
        )
        return True

    def forget(self, index: int) -> None:
        self._files[index] = None

    def reader(self, starts: bytes) -> Callable[[int | bytes, Any], bool]:
        return functools.partial(_engine.read_known, self._files, starts)

    def open_set(
        self, indices: Sequence[int], sizes: bytes, window_bits: int
    ) -> tuple[FileSet, Callable[[], Soon[bytes]]]:
        mount, files = self._mounts[indices[0]], tuple(map(self._files.__getitem__, indices))
        paths = b"".join(map(self._real_paths.__getitem__, indices))
        is_local = self._is_path_local(mount.target.name)
        native = _engine.open_set(paths, sizes, window_bits, _engine.SET_READ, is_local)
        check = functools.partial(mount.run, _engine.are_unchanged, files)
        return LocalFileSet(mount, native), check
