"""The file or region that `gpuio check` writes to. It is removed only if the check created it."""

import contextlib
import errno
import os
import posixpath
import secrets
from collections.abc import AsyncIterator
from typing import Any, Self

import gpuio
from gpuio._api import core_of
from gpuio._base.source import Source, uri_of
from gpuio.transports import Capability, Stat, Transport
from gpuio.transports.engine import _engine
from gpuio.transports.local import LocalTransport
from gpuio.transports.nvme import DriveTransport
from gpuio.transports.objects import ObjectTransport
from gpuio.transports.posix import MountTable


class Destination:
    def __init__(self, ctx: gpuio.Context, source: Source, transport: Transport, is_new: bool):
        self.uri = uri_of(source)
        self.has_fixed_size = transport.fixed_size
        self._ctx = ctx
        self._source = source
        self._transport = transport
        self._is_new = is_new

    @classmethod
    async def resolve(cls, ctx: gpuio.Context, given: str, overwrite: bool) -> Self:
        """Choose the destination for the user's SOURCE, or raise if it would be unsafe to write."""
        source, transport = core_of(ctx).resolve(given)
        shown = source.text
        if source.scheme == "file" and not given.lower().startswith("file://"):
            source = source._replace(scheme="nvme")  # A plain path bypasses the page cache.
        if (
            isinstance(transport, ObjectTransport)
            and Capability.REPLACE not in transport.capabilities
        ):
            raise OSError(errno.ENOTSUP, "It can only be read: try gpuio doctor on it", shown)
        found = await _stat_or_none(ctx, given)
        # A folder in a bucket comes into being with its first object.
        is_prefix = isinstance(transport, ObjectTransport) and source.path.endswith("/")
        name = f"gpuio-check-{secrets.token_hex(8)}"
        if found.is_dir if found else is_prefix:
            folder = source.path.removesuffix("/.") or "/"
            source, found = source._replace(path=posixpath.join(folder, name)), None
        elif found and not overwrite:
            raise _exists_error(
                shown, "give a folder or a new name, or --overwrite to write over it"
            )
        elif not found and await _is_listed(ctx, source):
            raise _exists_error(shown, "it is a link that leads nowhere")
        elif not found and not isinstance(transport, LocalTransport):
            # Only a local name can be claimed, so another writer might take this one meanwhile.
            source = source._replace(path=f"{source.path}.{name}")
        destination = cls(ctx, source, transport, is_new=not found)
        if not found and not destination.supports(Capability.REMOVE):
            if isinstance(transport, DriveTransport):
                raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), shown)
            raise OSError(errno.ENOTSUP, "This transport could not remove what it wrote", shown)
        return destination

    def supports(self, capability: Capability) -> bool:
        return capability in self._transport.capabilities

    @contextlib.asynccontextmanager
    async def claimed(self) -> AsyncIterator[None]:
        """Create a new local file exclusively, and afterwards remove whatever the check created."""
        path = self._local_path()
        if self._is_new and path:  # Another program may have taken the name since `resolve`.
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        try:
            yield
        finally:
            # This does not await, because a second Ctrl-C could interrupt that.
            if self._is_new and path:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
            elif self._is_new and await _stat_or_none(self._ctx, self.uri):
                await self._ctx.remove(self.uri)

    def write(self, buffer: Any) -> gpuio.Request[int]:
        replaces = self._is_new and self.supports(Capability.REPLACE)
        offset = 0 if self.supports(Capability.PATCH) and not replaces else None
        return self._ctx.write(self.uri, buffer, offset, durable=self.supports(Capability.DURABLE))

    def read(self, buffer: Any) -> gpuio.Request[int]:
        return self._ctx.read(self.uri, buffer)

    def drop_from_cache(self, nbytes: int) -> str | None:
        """Drop the file from the page cache, which even nvme:// may fall back to.

        Return the reason if the read may still come from a cache.
        """
        if self._source.scheme == "rdma":
            return "the server reads through its own page cache"
        if not (path := self._local_path()) or not os.path.isfile(path):
            return None
        with contextlib.closing(_engine.open(os.fsencode(path), os.O_RDONLY, 0, False)) as file:
            os.posix_fadvise(file.fd, 0, 0, os.POSIX_FADV_DONTNEED)
            return "this file system keeps it in memory" if file.is_cached(0, nbytes) else None

    def _local_path(self) -> str | None:
        if not isinstance(self._transport, LocalTransport):
            return None
        path = self._source.path
        return MountTable().resolve_device_path(path) if self._source.scheme == "nvme" else path


async def _stat_or_none(ctx: gpuio.Context, source: str) -> Stat | None:
    try:
        return await ctx.stat(source)
    except FileNotFoundError:
        return None


async def _is_listed(ctx: gpuio.Context, source: Source) -> bool:
    """Return whether the source's folder lists its name, as it does for a dangling link."""
    folder, name = posixpath.split(source.path)
    try:
        return name in await ctx.list(uri_of(source._replace(path=folder)))
    except (OSError, ValueError):  # If this matters, the write will fail too.
        return False


def _exists_error(source: str, advice: str) -> OSError:
    return OSError(errno.EEXIST, f"It exists: {advice}", source)
