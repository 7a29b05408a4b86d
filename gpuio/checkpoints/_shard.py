"""One file of a model, and the reading of its header, whatever its format."""

import dataclasses
import errno
import functools
from collections.abc import Collection, Container
from typing import Any

from gpuio._core import Operation
from gpuio._runtime.gil import clear_paced
from gpuio.checkpoints._chunked import open_decoded
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._files import CheckpointFile, CheckpointFiles, plan_host_ranges
from gpuio.checkpoints._verification import read_verified_header
from gpuio.formats import (
    PREFIX_BYTES,
    FileFormat,
    Header,
    HeaderParser,
    TensorTable,
    checksums,
    identify,
    is_hdf5,
    naming,
)
from gpuio.formats.checksums import SectionChecksums
from gpuio.transports import Source, Stat, Transport

MAX_SHARDS_KEPT_OPEN = 32
"""Any further shard is closed after its header is read, and opened again for its tensors."""


@dataclasses.dataclass(eq=False)
class Shard:
    """One file, as it was when its header was read."""

    source: Source
    transport: Transport
    format: FileFormat
    header: Header
    tensors: TensorTable
    version: tuple[int, Stat]
    """The file's identity and its stat, by which `reopen` knows that the header still holds."""
    opened: CheckpointFile | None
    checksums: SectionChecksums | None = None
    """These are set if the file has them, and the load is to verify them."""

    async def reopen(self, op: Operation, files: CheckpointFiles) -> None:
        self.opened = await files.open(op, self.source, transport=self.transport)
        # A file of a fixed version cannot change, though it may have been cached meanwhile.
        is_same = (self.opened.file.identity(), self.opened.stat) == self.version
        if not is_same and not self.source.version:
            raise OSError(errno.ESTALE, "The file has changed since its header was read")

    async def close(self, op: Operation, files: CheckpointFiles) -> None:
        """Close the file until `reopen`."""
        opened, self.opened = self.opened, None
        assert opened
        await files.close(op, opened)


async def read_shard(
    op: Operation,
    parent: CompositeOp,
    files: CheckpointFiles,
    source: Source,
    wanted: Container[str] | None,
    file_format: FileFormat | None = None,
    transport: Transport | None = None,
) -> Shard:
    """Open a file and parse its header, as the child `op`. Tensors not `wanted` may be left out."""
    opened = await files.open(op, source, transport=transport)
    size = opened.stat.size
    (prefix,) = map(bytes, await opened.read(op, [(0, min(size, PREFIX_BYTES))]))
    if not file_format and is_hdf5(source.path, prefix):
        await files.close(op, opened)
        names = wanted if isinstance(wanted, Collection) else None
        return await read_chunked(op, files, opened.transport, source, names)
    file_format = file_format or identify(source.path, prefix)
    version = opened.file.identity(), opened.stat
    # Even a short header is parsed on the thread, because its format may need a slow import.
    with naming(source.text):
        sums = None
        if parent.verifies and checksums.are_in(prefix):
            prefix, sums = await read_verified_header(op, parent, opened, prefix)
        begin = functools.partial(HeaderParser, file_format, prefix, size, wanted)
        parser = await parent.offload(op, begin)
        while parser.ranges:
            plan = functools.partial(plan_host_ranges, parser.ranges)
            transfers, parts = await parent.compute(op, plan, len(parser.ranges))
            if transfers:
                await opened.transfer(op, transfers)
            await parent.offload(op, functools.partial(_feed, parser, parts))
    header, tensors = parser.header, parser.tensors
    shard = Shard(source, opened.transport, file_format, header, tensors, version, opened, sums)
    held = header.tensors, header.skipped, header.members, header.shard_index, header.views
    parent.free_later(tensors.row_of, tensors.names, *(d for d in held if isinstance(d, dict)))
    if shard.header.shard_index is not None or len(files) > MAX_SHARDS_KEPT_OPEN:
        await shard.close(op, files)
    return shard


async def read_chunked(
    op: Operation,
    files: CheckpointFiles,
    transport: Transport,
    source: Source,
    wanted: Collection[str] | None,
) -> Shard:
    """Read the metadata of a zarr folder or an HDF5 file."""
    opened, like, header = await open_decoded(op, files, transport, source, wanted)
    tensors = TensorTable.of(header.tensors)
    return Shard(source, transport, like, header, tensors, (0, opened.stat), opened)


def _feed(parser: HeaderParser, parts: list[Any]) -> None:
    parser.feed(parts)
    clear_paced(parts)  # Otherwise the event loop would free them.
