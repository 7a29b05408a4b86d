"""Several open files as one, which many workers can write at once."""

import contextlib
import os
from collections.abc import Sequence

from gpuio.transports import File, Route, Slice, Soon, Source, Stat, Transfer, identity_of
from gpuio.transports.engine import _engine, with_reason
from gpuio.transports.local._file_set import known_route
from gpuio.transports.local._mount_state import MountState

NOT_FOR_STRIPES = "no GPUDirect Storage: a striped file goes through staging memory"


class StripedFile(File):
    """What `Transport.open_striped` returns. The native engine moves all of its bytes."""

    def __init__(
        self,
        mount: MountState,
        source: Source,
        files: Sequence[_engine.NativeFile],
        stripe_bytes: int,
    ) -> None:
        """`source` is that of the first file. This takes over the files, unless it raises."""
        self.target = mount.target
        self._mount, self._source, self._files = mount, source, tuple(files)
        self._native = _engine.open_striped(self._files, stripe_bytes)
        self._route = mount.engine.route(source, files[0])

    def prepare(self, transfer: Transfer) -> Route:
        known = known_route(self._mount, transfer)
        return with_reason(self._route, known.reason if known else NOT_FOR_STRIPES)

    def start(self, slice_: Slice) -> None:
        mount, gpu = self._mount, slice_.transfer.device
        pool, priority = mount.transfer_pool, mount.host.caller.priority
        mount.engine.submit(pool, self._native, self._source, slice_, gpu, False, priority)

    def stop(self, slice_: Slice) -> None:
        if isinstance(slice_.state, _engine.Job):
            slice_.state.stop()

    def moved(self, slice_: Slice) -> int:
        return slice_.state.moved() if isinstance(slice_.state, _engine.Job) else 0

    def identity(self) -> int:
        return identity_of(self._files[0].device, self._files[0].inode)

    def stat(self) -> Soon[Stat]:
        return self._mount.run(self._stat)

    def close(self) -> Soon[None]:
        return self._mount.run(self._close)

    def _stat(self) -> Stat:
        found = [os.fstat(file.fd) for file in self._files]
        size = sum(each.st_size for each in found)
        return Stat(size, max(each.st_mtime_ns for each in found), False)

    def _close(self) -> None:
        with contextlib.ExitStack() as closing:  # Each closes even if another fails.
            for file in self._files:
                closing.callback(file.close)
