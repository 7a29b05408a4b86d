"""Presents the arrays of zarr and HDF5 to a load as the tensors of one plain file."""

import types
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any

from gpuio._core import Operation
from gpuio.arrays import chunked
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._files import CheckpointFile, CheckpointFiles
from gpuio.checkpoints._shard import Shard
from gpuio.formats import Header, TensorTable, npy, safetensors
from gpuio.transports import Source, Stat, Target, Transfer, Transport


class _DecodedFile(CheckpointFile):
    """A file that does not exist. A read of it decodes chunks."""

    def __init__(
        self,
        transport: Transport,
        source: Source,
        read: Callable[[Operation, Transfer], Awaitable[None]],
    ) -> None:
        file: Any = types.SimpleNamespace(target=Target(source.text, 0, 0))
        super().__init__(transport, source, file)
        self.stat, self._read = Stat(0, 0, is_dir=False), read

    async def transfer(self, op: Operation, transfers: Sequence[Transfer]) -> None:
        for each in transfers:
            op.nbytes += each.nbytes
            await self._read(op, each)
            each.keep = None


async def chunked_shard(
    parent: CompositeOp,
    files: CheckpointFiles,
    source: Source,
    wanted: Collection[str] | None,
    error: Exception,
) -> Shard | None:
    """Return a source whose reading has failed with this error, if it is zarr or HDF5."""
    transport = files.transport
    if parent.stop_reason or not chunked.may_be_chunked(transport, error):
        return None
    if not (arrays := await chunked.find_for_load(parent, transport, source, wanted)):
        return None
    files.cleanups.callback(arrays.close)
    opened = _DecodedFile(transport, source, arrays.read)
    like = npy.FORMAT if arrays.is_single_array else safetensors.FORMAT
    header, tensors = Header(arrays.tensors, skipped=arrays.skipped), TensorTable.of(arrays.tensors)
    return Shard(source, transport, like, header, tensors, (0, opened.stat), opened)
