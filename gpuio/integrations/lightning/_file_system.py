"""A read-only fsspec file system on gpuio.

Lightning does not ask its plugin whether a file exists, what a folder holds, or for the bytes in
`load_from_checkpoint`. It asks fsspec, which lacks some of gpuio's schemes.
"""

import datetime
import importlib.util
import io
from typing import Any, ClassVar

import fsspec

import gpuio
from gpuio.integrations._shared_context import context_or_shared

SCHEMES = ("mem", "nvme", "rdma", "s3", "gs", "az")


def register() -> None:
    """Serve each scheme for which fsspec has no package installed."""
    for scheme in SCHEMES:
        known = fsspec.registry.get(scheme) or _has_package(scheme)
        if not known:
            fsspec.register_implementation(scheme, GpuioFileSystem)


def _has_package(scheme: str) -> bool:
    entry = importlib.import_module("fsspec.registry").known_implementations.get(scheme)
    return bool(entry and importlib.util.find_spec(entry["class"].partition(".")[0]))


def read_whole(ctx: gpuio.BlockingContext, uri: str) -> io.BytesIO:
    file = io.BytesIO()
    with ctx.open(uri) as handle:
        if size := handle.stat().size:
            file.seek(size - 1)
            file.write(b"\0")
            handle.read(file.getbuffer())
    file.seek(0)
    return file


class GpuioFileSystem(fsspec.AbstractFileSystem):
    """Its paths are whole URIs."""

    protocol = SCHEMES
    context: ClassVar[gpuio.BlockingContext | None] = None
    """The context that the latest `CheckpointIO` was given."""

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return _details(path, self._ctx.stat(path))

    def exists(self, path: str, **_: Any) -> bool:
        """The base class would take any error, such as a server's silence, for a missing file."""
        return is_there(self._ctx, path)

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        found = [_details(gpuio.join(path, each.name), each) for each in self._ctx.scandir(path)]
        return found if detail else [each["name"] for each in found]

    def modified(self, path: str) -> datetime.datetime:
        return datetime.datetime.fromtimestamp(self._ctx.stat(path).mtime_ns / 1e9, datetime.UTC)

    def _open(self, path: str, mode: str = "rb", **_: Any) -> io.BytesIO:
        if mode != "rb":
            raise io.UnsupportedOperation(
                f"{gpuio.masked(path)}: gpuio gives fsspec this scheme only for reading. Keep logs "
                "in a local folder, or install fsspec's own package for the scheme"
            )
        return read_whole(self._ctx, path)

    @property
    def _ctx(self) -> gpuio.BlockingContext:
        return context_or_shared(self.context)


def is_there(ctx: gpuio.BlockingContext, uri: str) -> bool:
    try:
        ctx.stat(uri)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def _details(uri: str, stat: gpuio.Stat | gpuio.DirEntry) -> dict[str, Any]:
    return {"name": uri, "size": stat.size, "type": "directory" if stat.is_dir else "file"}
