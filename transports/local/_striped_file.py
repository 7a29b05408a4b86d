"""Several open files as one, which many workers can write at once."""

import contextlib
import os
from collections.abc import Sequence

from gpuio.transports import Route, Soon, Source, Stat, Transfer, identity_of
from gpuio.transports.engine import _engine, with_reason
from gpuio.transports.local._composite_file import CompositeFile, known_route
from gpuio.transports.local._mount_state import MountState

NOT_FOR_STRIPES = "no GPUDirect Storage: a striped file goes through staging memory"


class StripedFile(CompositeFile):
    """What `Transport.open_striped` returns."""

    def __init__(
        self,
        mount: MountState,
        source: Source,
        files: Sequence[_engine.NativeFile],
        stripe_bytes: int,
    ) -> None:
        """`source` is that of the first file. This takes over the files, unless it raises."""
        self._files = tuple(files)
        super().__init__(mount, source, _engine.open_striped(self._files, stripe_bytes))
        self._route = mount.engine.route(source, files[0])

    def prepare(self, transfer: Transfer) -> Route:
        known = known_route(self._mount, transfer)
        return with_reason(self._route, known.reason if known else NOT_FOR_STRIPES)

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
