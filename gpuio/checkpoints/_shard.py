"""One file of a model, and the reading of its header, whatever its format."""

import dataclasses
import errno
import posixpath
from collections.abc import Collection, Container
from typing import Any, Literal

from gpuio._core import Operation
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._files import CheckpointFile, CheckpointFiles
from gpuio.formats import PREFIX_BYTES, TensorLayout, naming, npy, npz, safetensors, sharded
from gpuio.transports import Source, Stat, Transport

Kind = Literal["npy", "npz", "safetensors", "index"]

ONLY_ARRAY = "arr_0"
"""The name of a .npy file's array, as `numpy.savez` would have it."""
INLINE_BYTES = 64 << 10  # more is parsed on the job's thread
FILES_KEPT_OPEN = 32
_SUFFIXES: dict[str, Kind] = {
    ".npy": "npy",
    ".npz": "npz",
    ".safetensors": "safetensors",
    ".json": "index",
}


@dataclasses.dataclass(eq=False)
class Shard:
    """One file, as it was when its header was read."""

    source: Source
    transport: Transport
    kind: Kind
    version: tuple[int, Stat]
    opened: CheckpointFile | None
    tensors: dict[str, TensorLayout] = dataclasses.field(default_factory=dict)
    metadata: dict[str, str] = dataclasses.field(default_factory=dict)
    members: dict[str, Any] = dataclasses.field(default_factory=dict)
    index: dict[str, str] = dataclasses.field(default_factory=dict)
    unwanted: Collection[str] = ()

    async def reopen(self, op: Operation, files: CheckpointFiles) -> None:
        self.opened = await files.open(op, self.source, transport=self.transport)
        if (self.opened.file.identity(), self.opened.stat) != self.version:
            raise OSError(errno.ESTALE, "The file has changed since its header was read")


async def read_header(
    op: Operation,
    job: CompositeOp,
    files: CheckpointFiles,
    source: Source,
    wanted: Container[str] | None,
    kind: Kind | None = None,
    transport: Transport | None = None,
) -> Shard:
    opened = await files.open(op, source, transport=transport)
    (prefix,) = map(bytes, await opened.read(op, [(0, min(opened.stat.size, PREFIX_BYTES))]))
    kind = kind or _kind_of(source, prefix)
    shard = Shard(source, opened.transport, kind, (opened.file.identity(), opened.stat), opened)
    scan = _scan(shard, prefix, opened.stat.size, wanted)
    with naming(source.text):
        ranges = next(scan, None)
        while ranges:
            parts = await opened.read(op, ranges)

            def go_on(parts: list[Any] = parts) -> list[tuple[int, int]] | None:
                try:
                    return list(scan.send([part.tobytes() for part in parts]))
                except StopIteration:
                    return None

            # A few compressed bytes can hold a long header, so no part of a .npz is short.
            is_short = kind != "npz" and sum(part.size for part in parts) <= INLINE_BYTES
            ranges = go_on() if is_short else await job.offload(op, go_on)
    if kind == "index" or len(files) > FILES_KEPT_OPEN:
        shard.opened = None
        await files.close(op, opened)
    return shard


def _kind_of(source: Source, prefix: bytes) -> Kind:
    """A Hugging Face cache's blobs, and regions, have no suffix."""
    if kind := _SUFFIXES.get(posixpath.splitext(source.path)[1].lower()):
        if kind == "safetensors" and prefix.startswith(npz.MAGICS) and b"data.pkl" in prefix:
            return "npz"  # whose parser tells the user that torch.save wrote it
        return kind
    if prefix.startswith(npy.MAGIC):
        return "npy"
    # A safetensors file begins with its header's length, which can spell a zip's magic.
    if prefix.startswith(npz.MAGICS) and prefix[4:9] != b"\0\0\0\0{":
        return "npz"
    return "index" if sharded.matches(prefix) else "safetensors"


def _scan(shard: Shard, prefix: bytes, size: int, wanted: Container[str] | None) -> Any:
    module = {"npy": npy, "npz": npz, "safetensors": safetensors, "index": sharded}[shard.kind]
    header = yield from module.scan(prefix, size, wanted)
    shard.tensors, shard.metadata, shard.unwanted, shard.members, shard.index = header
