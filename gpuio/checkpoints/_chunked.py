"""Presents the arrays of zarr and HDF5 to a load as the tensors of one plain file."""

from collections.abc import Awaitable, Callable, Collection, Sequence

from gpuio import chunked
from gpuio._base.errors import FormatError
from gpuio._core import Operation
from gpuio.checkpoints._files import CheckpointFile, CheckpointFiles
from gpuio.formats import FileFormat, Header, npy, safetensors
from gpuio.transports import Source, Stat, Target, Transfer, Transport


class DecodedFile(CheckpointFile):
    """That plain file, which does not exist, and so has no `file`. A read of it decodes chunks."""

    def __init__(
        self,
        transport: Transport,
        source: Source,
        read: Callable[[Operation, Transfer], Awaitable[None]],
    ) -> None:
        self.transport, self.source, self._read = transport, source, read
        self.stat, self.users = Stat(0, 0, is_dir=False), {}

    @property
    def target(self) -> Target:
        return Target(self.source.text, 0, 0)

    async def transfer(self, op: Operation, transfers: Sequence[Transfer]) -> None:
        for each in transfers:
            op.nbytes += each.nbytes
            await self._read(op, each)
            each.keep = None


async def open_decoded(
    op: Operation,
    files: CheckpointFiles,
    transport: Transport,
    source: Source,
    wanted: Collection[str] | None,
) -> tuple[DecodedFile, FileFormat, Header]:
    """Return the file for a zarr or HDF5 source, the plain format that it is like, and a header."""
    if not (arrays := await chunked.find_for_load(op, transport, source, wanted)):
        raise FormatError(f"{source.text}: it is named like zarr or HDF5, but is neither")
    files.on_close(arrays.close)
    like = npy.FORMAT if arrays.is_single_array else safetensors.FORMAT
    header = Header(arrays.tensors, skipped=arrays.skipped)
    return DecodedFile(transport, source, arrays.read), like, header
