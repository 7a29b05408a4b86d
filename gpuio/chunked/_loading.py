"""The chunked arrays of a source, as if they lay decoded in one plain file.

A load plans its reads for that file as it does for any other, so all its keywords work.
"""

import bisect
import functools
from collections.abc import Collection, Iterator

import numpy as np

from gpuio._base.errors import FormatError
from gpuio._core import Operation
from gpuio._runtime.gil import paced
from gpuio.chunked._opening import find_arrays, with_version
from gpuio.chunked._reader import ChunkedReader
from gpuio.chunked._resources import ChunkResources
from gpuio.chunked._runs import Integers, RunGrid
from gpuio.formats import TensorLayout
from gpuio.formats.chunk_layout import MAX_ARRAY_BYTES
from gpuio.transports import Source, Transfer, Transport

GAP_BYTES = 1 << 20
"""The arrays lie at least this far apart, so that no read covers parts of two."""


class ChunkedArrays:
    """The arrays of one source, for one load. It is used under the context's lock."""

    def __init__(self, op: Operation) -> None:
        self.tensors: dict[str, TensorLayout] = {}
        self.skipped: list[str] = []
        """The names of the arrays that were not wanted."""
        self.is_single_array = False
        self._resources = ChunkResources.acquire(op.core)
        self._readers: list[ChunkedReader] = []
        self._offsets: list[int] = []

    async def find(
        self, op: Operation, transport: Transport, source: Source, wanted: Collection[str] | None
    ) -> bool:
        """Read the wanted arrays' metadata. Return False if the source is neither zarr nor HDF5."""
        resources = self._resources
        files = resources.files_of(op, transport, False, lambda: 0)
        source = await with_version(op, transport, source)
        if not (found := await find_arrays(op, files, source, wanted, search=True)):
            return False
        self.is_single_array, offset = found.is_single_array, 0
        self.skipped = [name for name in found.names or () if name not in found.stores]
        for number, (name, store) in enumerate(found.stores.items(), 1):
            if number % 64 == 0:
                await op.next_turn()
            layout = TensorLayout(store.layout.shape, store.layout.result_dtype, offset)
            self.tensors[name] = layout
            # All the arrays of a load must come from one version of an HDF5 file.
            reader = ChunkedReader(resources, files, source, name, store, follows_changes=False)
            self._readers.append(reader)
            self._offsets.append(offset)
            offset += (layout.nbytes // GAP_BYTES + 2) * GAP_BYTES
        if offset > MAX_ARRAY_BYTES:
            raise FormatError(f"{source.text}: its arrays are too large to load")
        return True

    async def read(self, op: Operation, transfer: Transfer) -> None:
        """Carry out a read of the imagined file, by children of `op`."""
        by_array = await op.run_in_thread(
            functools.partial(self._selections, transfer), self._resources.threads
        )
        for number, wanted in by_array.items():
            # A load that converts an array reads it in parts, which may share a chunk.
            reader = self._readers[number]
            is_whole = wanted[0][0].nbytes == reader.nbytes
            await reader.read(op, wanted, transfer.device, transfer.keep, not is_whole)

    def close(self) -> None:
        self._resources.release()

    def _selections(self, transfer: Transfer) -> dict[int, list[tuple[RunGrid, int]]]:
        by_array: dict[int, list[tuple[RunGrid, int]]] = {}
        for offsets, address, nbytes in paced(self._blocks(transfer)):
            number = bisect.bisect_right(self._offsets, offsets.item(0)) - 1
            wanted = RunGrid.at(offsets - self._offsets[number], nbytes)
            by_array.setdefault(number, []).append((wanted, address))
        return by_array

    def _blocks(self, transfer: Transfer) -> Iterator[tuple[Integers, int, int]]:
        """Yield the offsets, address and size of equal pieces of an array that adjoin in memory."""
        if transfer.table is None:
            yield np.array([transfer.offset]), transfer.address, transfer.nbytes
            return
        order = transfer.table[1].argsort()
        offsets, addresses = transfer.table[:2, order]
        sizes = np.diff(transfer.table[2], prepend=0)[order]
        numbers = np.searchsorted(self._offsets, offsets, "right")
        is_apart = (np.diff(addresses) != sizes[:-1]) | (np.diff(sizes) != 0)
        starts = [0, *(np.flatnonzero(is_apart | (np.diff(numbers) != 0)) + 1).tolist()]
        for start, stop in zip(starts, [*starts[1:], order.size], strict=True):
            yield offsets[start:stop], addresses.item(start), sizes.item(start)
