"""A transport from outside gpuio: `tar:///data/shard.tar/0001.jpg` is a member of an archive.

It only reads. docs/guides/write-a-transport.md explains each part. To install and test it:

    pip install ./examples/tar_transport && pytest examples/tar_transport
"""

import errno
import functools
import os
import posixpath
import tarfile
import threading

from gpuio import FormatError
from gpuio.transports import (
    Capability,
    Errands,
    File,
    Host,
    Mode,
    Route,
    Slice,
    Soon,
    Source,
    Stat,
    Target,
    Transfer,
    Transport,
    copy_in,
)

CHUNK_BYTES = 1 << 20
"""A slice can be stopped after each chunk of this size."""
TARGET = Target("tar", urgent_window_bytes=8 << 20, bulk_window_bytes=1 << 30)
"""All archives count as one target, and so share one queue."""


class TarTransport(Transport):
    capabilities = frozenset({Capability.GPU})

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.lookups = Errands(4)
        # A pool with one thread is a FIFO lane. `Slice.urgent` chooses between the two.
        self.lanes = {urgent: Errands(1) for urgent in (True, False)}

    def check(self, source: Source) -> None:
        if source.host or ".tar/" not in source.path:
            raise ValueError(f"{source.text}: write it as tar:///data/shard.tar/member")

    def locate(self, source: Source) -> str:
        return TARGET.name

    def open(self, target: str, source: Source, mode: Mode, size: int) -> Soon[File]:
        # Opening blocks, so it runs on a thread. With no capability to write, the mode is READ.
        return self.lookups.run_for(self.host.caller, Member, self, source)

    def stat(self, target: str, source: Source) -> Soon[Stat]:
        def stat() -> Stat:
            member = Member(self, source)
            member.close()
            return member.stat()

        return self.lookups.run_for(self.host.caller, stat)

    def close(self) -> None:
        for pool in (self.lookups, *self.lanes.values()):
            pool.close()


class Member(File):
    """An open member of an archive."""

    target = TARGET

    def __init__(self, transport: TarTransport, source: Source) -> None:
        self._transport = transport
        path, _, name = source.path.partition(".tar/")
        with open(f"{path}.tar", "rb") as archive:
            found = os.fstat(archive.fileno())
            version = (found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns)
            members = index_of(archive.name, version)
            if name not in members:
                raise OSError(errno.ENOENT, "The archive has no such file")
            self._info, self._fd = members[name], os.dup(archive.fileno())

    def prepare(self, transfer: Transfer) -> Route:
        return Route("tar", "threads", "page-cache")

    def start(self, slice_: Slice) -> None:
        slice_.state = stopped = threading.Event()
        self._transport.lanes[slice_.urgent].run(self._move, slice_, stopped)

    def stop(self, slice_: Slice) -> None:
        assert isinstance(slice_.state, threading.Event)
        slice_.state.set()

    def stat(self) -> Stat:
        return Stat(self._info.size, int(self._info.mtime * 10**9), False)

    def close(self) -> None:
        os.close(self._fd)

    def _move(self, slice_: Slice, stopped: threading.Event) -> None:
        """Move a slice, on its lane's thread, and report it to the host however it ends."""
        transfer, position, at_end, error = slice_.transfer, slice_.start, False, None
        try:
            while position < slice_.end and not at_end and not stopped.is_set():
                end = min(position + CHUNK_BYTES, slice_.end)
                offset, address, nbytes = next(transfer.pieces(position, end))
                available = max(min(nbytes, self._info.size - offset), 0)
                data = os.pread(self._fd, available, self._info.offset_data + offset)
                copy_in(transfer.device, address, data)
                position, at_end = position + len(data), len(data) < nbytes
        except Exception as raised:
            error = raised
        host = self._transport.host
        # `finished` needs the context's lock, which `post` gets for it.
        host.post(lambda: host.finished(slice_, position - slice_.start, at_end, error))


@functools.lru_cache(64)
def index_of(path: str, version: object) -> dict[str, tarfile.TarInfo]:
    """Return an archive's plain files by name. `version` is only a key for the cache."""
    try:
        with tarfile.open(path, "r:") as archive:
            plain = (info for info in archive if info.isfile() and not info.issparse())
            return {posixpath.normpath(info.name): info for info in plain}
    except tarfile.TarError as error:
        raise FormatError(f"{path} is no tar archive, or a compressed one ({error})") from None
