"""Where the blocks of one call are in memory, and the transfers and checksums of any of them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuio._core import Checksums, Operation, WaitingFor, terms_of
from gpuio.blocks import _tables
from gpuio.blocks._format import BlockFormat, Integers
from gpuio.device import HOST, uses_crc32_kernel
from gpuio.transports import ChecksummedTransfer, Transfer, iovec

ALL_LAYERS = slice(None)
INLINE_CRC_BYTES, INLINE_CRC_PIECES = 256 << 10, 64
"""Checksumming no more than this on the host is quicker than waking a thread."""
_SPACING_BITS = 40
"""Layers are planned at offsets this many bits apart, so that an offset tells its layer."""

_ZERO, _ONE = np.zeros(1, np.int64), np.ones(1, np.int64)
_NO_PIECES = np.zeros((3, 0), np.int64)


class BlockMemory(NamedTuple):
    """Layer `j` of block `i` is at `addresses[j] + rows[i] * strides[j]`, on `devices[j]`."""

    addresses: Integers
    strides: Integers
    devices: Integers
    starts: Integers
    """Where each layer is in a stored block."""
    rows: Integers
    sizes: Integers
    """It has a column for each layer. It has a row for each block, or one row that is for all."""
    keep: object

    @classmethod
    def of_runs(
        cls, addresses: Integers, sizes: Integers, keep: object, device: int = HOST
    ) -> "BlockMemory":
        """Describe blocks that are one run of bytes each."""
        return cls(_ZERO, _ONE, _ONE * device, _ZERO, addresses, sizes[:, None], keep)

    @classmethod
    def of_rows(cls, array: np.ndarray[Any, Any]) -> "BlockMemory":
        """Describe the rows of a contiguous array of gpuio's own."""
        count, nbytes = len(array), array[0].nbytes
        addresses = array.ctypes.data + np.arange(count) * nbytes
        return cls.of_runs(addresses, np.full(count, nbytes), array)

    def select(self, blocks: Integers | slice, layers: slice = ALL_LAYERS) -> "BlockMemory":
        return BlockMemory(
            self.addresses[layers],
            self.strides[layers],
            self.devices[layers],
            self.starts[layers],
            self.rows[blocks],
            self.sizes[blocks if len(self.sizes) > 1 else slice(None), layers],
            self.keep,
        )

    def block_bytes(self) -> Integers:
        """Return each block's size."""
        sizes: Integers = self.sizes.sum(axis=1) if len(self.starts) > 1 else self.sizes[:, 0]
        return sizes if len(sizes) == len(self.rows) else sizes.repeat(len(self.rows))

    def is_on_host(self) -> bool:
        return set(self.devices.tolist()) == {HOST}

    def transfers(self, write: bool, offsets: Integers, with_crcs: bool = False) -> list[Transfer]:
        """Return a transfer for each device, given where each block begins in the file.

        `with_crcs` asks the transport to checksum host memory as it moves it: see `crcs`.
        """
        transfers = []
        for device, layers in self._layers_by_device():
            packed, end = _tables.transfer_table(self._grid(layers), offsets.tobytes())
            table = np.frombuffer(packed, np.int64).reshape(3, -1)
            kind = ChecksummedTransfer if with_crcs and device == HOST else Transfer
            transfer = kind(write, device, self.keep, table.item(2, -1), 0, 0, table, end)
            if isinstance(transfer, ChecksummedTransfer):
                transfer.crc_terms = np.zeros((2, transfer.count), np.uint32)
            transfers.append(transfer)
        return transfers

    async def crcs(self, op: Operation, moved: Sequence[Transfer] = ()) -> Checksums:
        """Return the CRC-32 of each layer of each block, computed where its bytes are.

        `moved` may be this memory's `transfers`, once those are done. The bytes that a transport
        has checksummed on their way are then not read again.
        """
        crcs = np.empty((len(self.rows), len(self.starts)), np.uint32)
        known = {each.device: _crcs_of(each) for each in moved}
        for device, layers in self._layers_by_device():
            if (found := known.get(device)) is None:
                found = await self._compute_crcs(op, device, layers)
            crcs[:, layers] = found.reshape(len(crcs), -1)
        return crcs

    async def _compute_crcs(
        self, op: Operation, device: int, layers: Integers | slice
    ) -> Checksums:
        pool = op.core.gpus.crc32_pool
        if uses_crc32_kernel(device):  # A batch is small enough for one call.
            op.raise_if_stopped()
            with op.waiting(WaitingFor.GPU):
                # The function refers to this object, and so its thread keeps the memory alive.
                return await op.run_in_thread(
                    lambda: pool.terms(device, self._crc_pieces(layers)), pool.threads_for(device)
                )
        pieces = self._crc_pieces(layers)
        if device == HOST and _is_quick(pieces):
            return pool.terms(HOST, pieces)
        return await terms_of(op, device, pieces, self.keep)

    def _crc_pieces(self, layers: Integers | slice) -> Integers:
        return np.frombuffer(_tables.crc32_pieces(self._grid(layers)), np.int64).reshape(-1, 3)

    def _grid(self, layers: Integers | slice) -> tuple[bytes, bytes, bytes, bytes, bytes]:
        return (
            self.addresses[layers].tobytes(),
            self.strides[layers].tobytes(),
            self.starts[layers].tobytes(),
            self.sizes[:, layers].tobytes(),
            self.rows.tobytes(),
        )

    def _layers_by_device(self) -> Iterator[tuple[int, Integers | slice]]:
        devices = sorted(set(self.devices.tolist()))
        for device in devices:
            yield device, np.flatnonzero(self.devices == device) if devices[1:] else ALL_LAYERS


def _crcs_of(transfer: Transfer) -> Checksums | None:
    """Return the pieces' CRC-32s, if the transport has checksummed each byte exactly once."""
    if transfer.crc_terms is None or transfer.table is None:
        return None
    is_whole = _tables.is_summed_once(transfer.table[2].tobytes(), transfer.crc_terms[1].tobytes())
    return transfer.crc_terms[0] if is_whole else None


def _is_quick(pieces: Integers) -> bool:
    return len(pieces) <= INLINE_CRC_PIECES and bool(pieces[:, 1].sum() <= INLINE_CRC_BYTES)


def plan_rows(
    op: Operation, is_put: bool, format_: BlockFormat, layers: Sequence[Any], rows: Any, count: int
) -> BlockMemory:
    """Check `count` rows of the layers, and have the operation follow the caller's GPU work."""
    rows = _checked_rows(rows, count, are_distinct=not is_put)
    # The planner checks the arrays as they are now. Their two outermost rows tell all the others.
    outermost = sorted({rows.min(), rows.max()}) if count else [0]
    numbers = np.arange(len(layers) * len(outermost)).reshape(len(layers), -1)
    transfers = _plan(op, is_put, layers, numbers << _SPACING_BITS, outermost)
    addresses, sizes, devices = _pieces_by_number(transfers, numbers.shape)
    if (sizes[:, 0] != format_.row_bytes).any():
        raise ValueError("the rows of a layer have changed their size since the store was opened")
    strides = (addresses[:, -1] - addresses[:, 0]) // max(outermost[-1] - outermost[0], 1)
    sizes, keep = format_.row_bytes[None], [each.keep for each in transfers]
    first = addresses[:, 0] - outermost[0] * strides
    return BlockMemory(first, strides, devices[:, 0], format_.row_starts, rows, sizes, keep)


def plan_buffers(
    op: Operation, is_put: bool, format_: BlockFormat, buffers: Any, count: int
) -> BlockMemory:
    """Do as `plan_rows` does, for a store whose blocks are given as one buffer each."""
    if not isinstance(buffers, list | tuple):
        raise TypeError("this store has no layers, so it takes a list with a buffer for each key")
    if len(buffers) != count:
        raise ValueError(f"there are {count} keys, but {len(buffers)} buffers")
    # The planner makes a piece of each buffer, in their order, and leaves out the empty ones.
    transfers = _plan(op, is_put, buffers, np.arange(count) << _SPACING_BITS, None)
    if len(transfers) > 1:
        raise ValueError("the buffers of one call must all be on one device")
    table, device = (transfers[0].table, transfers[0].device) if transfers else (_NO_PIECES, HOST)
    assert table is not None
    packed_sizes, most = _tables.piece_sizes(table.tobytes())
    sizes = np.frombuffer(packed_sizes, np.int64)
    if len(sizes) < count or most > format_.block_bytes:
        nbytes = 0 if len(sizes) < count else most
        raise ValueError(f"a buffer has from 1 to {format_.block_bytes} bytes, not {nbytes}")
    return BlockMemory.of_runs(table[1], sizes, [each.keep for each in transfers], device)


def _plan(
    op: Operation, is_put: bool, arrays: Sequence[Any], offsets: Integers, rows: Any
) -> Sequence[Transfer]:
    transfers, op.sync_points = iovec.plan_vectored(is_put, arrays, (offsets, rows), op.after)
    return transfers


def _pieces_by_number(transfers: Sequence[Transfer], shape: tuple[int, ...]) -> Integers:
    """Return the addresses, sizes and devices of pieces whose offsets tell their numbers."""
    found = np.zeros((3, math.prod(shape)), np.int64)
    for transfer in transfers:
        assert transfer.table is not None
        pieces = transfer.table[0] >> _SPACING_BITS
        sizes = np.frombuffer(_tables.piece_sizes(transfer.table.tobytes())[0], np.int64)
        found[0, pieces], found[1, pieces] = transfer.table[1], sizes
        found[2, pieces] = transfer.device
    return found.reshape(3, *shape)


def _checked_rows(given: Any, count: int, are_distinct: bool) -> Integers:
    try:
        rows = np.asarray(given)
    except TypeError:
        raise TypeError("rows must be integers on the host: copy them there first") from None
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise TypeError("rows must be a sequence of integers")
    if rows.size != count:
        raise ValueError(f"there are {count} keys, but {rows.size} rows")
    ordered = np.sort(rows)
    if are_distinct and (is_repeated := ordered[1:] == ordered[:-1]).any():
        raise ValueError(f"row {ordered[is_repeated.argmax()]} is named twice")
    return rows.astype(np.int64)
