"""Many files of one mount, which the native engine's workers open and close as they go."""

import errno
from collections.abc import Container

import numpy as np

from gpuio._base.source import parse
from gpuio.device import status_error
from gpuio.transports import FileSet, Mode, Route, Soon, Stat, Transfer, identity_of
from gpuio.transports.engine import _engine, with_reason
from gpuio.transports.local._composite_file import CompositeFile, known_route
from gpuio.transports.local._mount_state import MountState
from gpuio.transports.local._native import PAGE_CACHE_ROUTE

NOT_FOR_LISTS = "no GPUDirect Storage: a list of plain paths goes through the page cache"

ENGINE_MODES = {
    Mode.READ: _engine.SET_READ,
    Mode.PATCH: _engine.SET_PATCH,
    Mode.REPLACE: _engine.SET_CREATE,
}
_NO_OPTIONS = parse("/")
"""A job's source serves only to say whether a fallback is allowed."""


class LocalFileSet(CompositeFile, FileSet):
    def __init__(self, mount: MountState, native: _engine.NativeFile) -> None:
        super().__init__(mount, _NO_OPTIONS, native)

    def prepare(self, transfer: Transfer) -> Route:
        return known_route(self._mount, transfer) or with_reason(PAGE_CACHE_ROUTE, NOT_FOR_LISTS)

    def finished(self) -> bytes:
        return self._native.finished_members()

    def identities(self) -> Container[int]:
        return _Identities(self._native.member_inodes())

    def stat(self) -> Stat:
        raise status_error(errno.EISDIR)

    def close(self) -> Soon[None]:
        return None if self._native.close_if_quick() else self._mount.run(self._native.close)


class _Identities(Container[int]):
    """Few identities are looked up, so an array is quicker than making a set of them all."""

    def __init__(self, packed_inodes: bytes) -> None:
        devices, inodes = np.frombuffer(packed_inodes, np.uint64).reshape(-1, 2).T
        self._identities = identity_of(devices, inodes)  # type: ignore[arg-type]

    def __contains__(self, key: object) -> bool:
        return isinstance(key, int) and bool(np.any(self._identities == np.uint64(key)))
