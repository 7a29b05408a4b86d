"""Where each byte of a checkpoint comes from: its framing, or one of the application's tensors.

The application's call takes the state apart and checks it. The framing and the order of the tensors
follow from what that has noted, so for a large state they are left to the save's thread.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio._base.errors import with_source_name
from gpuio._runtime.gil import paced, share_gil
from gpuio.checkpoints import _strides
from gpuio.checkpoints._file_draft import NOT_WRITTEN, FileDraft, Framing
from gpuio.checkpoints._files import make_transfer
from gpuio.checkpoints._format_choice import draft_for
from gpuio.checkpoints._save_table import SaveTable
from gpuio.checkpoints._tensor_ref import TensorRef, native_order
from gpuio.device import HOST
from gpuio.formats import Column, column_of
from gpuio.transports import Transfer

COMMIT_MARKER_BYTES = 8
MAX_SMALL_TENSORS = 512
MAX_SMALL_TEXT_LENGTH = 1 << 16
"""Within these two limits, a header takes less than a millisecond, and is made on the loop."""
MAX_CALL_TENSORS = 32
"""The header for so few is even made in the call."""
MAX_QUICK_SECTIONS = 4096
MAX_TRANSFER_PIECES = 8192
"""A transfer's table is made in one turn, and a transport looks at all of it on the event loop."""


class CheckpointLayout:
    """A file that is yet to be written. Its *sections* are the tensors that are not empty, and the
    runs of the framing around them. They are known once it `is_arranged`."""

    framing: NDArray[np.uint8]
    """This is `Framing.data`. Its bytes may be changed until they are captured or written."""
    offsets: Column
    """This is `Framing.offsets`."""
    crc_positions: Column | None
    """This is `Framing.crc_positions`."""
    sizes: Column
    """The size of each row of the table."""
    starts: Column
    """The offset of each section, and then the file's size."""
    _addresses: Column
    _devices: Column
    _rows: Column
    """Each section's row in the table, if it is one of the `indirect` tensors, and otherwise -1."""

    def __init__(self, draft: FileDraft) -> None:
        table, make_framing, text_length = draft
        self.streams = table.streams
        self.nbytes = table.nbytes
        """The file's size. It lacks the framing's until the layout is arranged."""
        self.is_arranged = False
        self.is_small = len(table) <= MAX_SMALL_TENSORS and text_length <= MAX_SMALL_TEXT_LENGTH
        """Whether `arrange` and `close` are quick enough for the event loop."""
        self._table: SaveTable | None = table
        self._make_framing: Callable[[Column], Framing] | None = make_framing
        if self.is_small and len(table) <= MAX_CALL_TENSORS:
            self._arrange()

    @classmethod
    def of(cls, path: str, given: Any, metadata: Mapping[str, str] | None) -> "CheckpointLayout":
        """Lay out a state in the format that suits it and its path."""
        return cls(draft_for(path, given, metadata or {}))

    def arrange(self, source: str) -> None:
        """Order the tensors, and make the framing. This blocks. `source` is only for an error."""
        try:
            self._arrange()
        except ValueError as error:
            raise with_source_name(source, error) from None

    @property
    def table(self) -> SaveTable:
        """The application's tensors, until the layout is closed."""
        assert self._table is not None
        return self._table

    def copy_of(self, row: int, first: int, nbytes: int) -> NDArray[np.uint8]:
        """Return a range of the stored bytes of one of the `indirect` tensors. This blocks."""
        table = self.table
        return _copy_to_host(table.indirect[row], first, nbytes, table.keeps_byte_order)[:nbytes]

    def take_commit_marker(self) -> NDArray[np.uint8]:
        """Return the first bytes, without which no reader accepts the file, and zero them here."""
        marker = self.framing[:COMMIT_MARKER_BYTES].copy()
        self.framing[:COMMIT_MARKER_BYTES] = 0
        return marker

    def close(self) -> None:
        """Drop the references to the application's tensors. A transfer has its own."""
        self._table = self._make_framing = None

    def free(self) -> None:
        """Close the layout a few tensors at a time. This blocks, and no transfer may be running."""
        if table := self._table:
            table.free()
        self.close()
        del self.framing, self.offsets, self.sizes, self.starts
        del self._addresses, self._devices, self._rows

    def is_quick(self, start: int, end: int) -> bool:
        """Return whether `transfers` may be called for a range on the event loop."""
        rows = self._rows[self._sections_between(start, end)]
        return rows.size <= MAX_QUICK_SECTIONS and bool(rows.max() < 0)

    def transfers(self, start: int, end: int, offset: int) -> list[Transfer]:
        """Return the transfers that write a range to an offset.

        Unless the range `is_quick`, this may copy sections to the host, and so it blocks.
        """
        sections, transfers = self._sections_between(start, end), []
        for first in paced(range(sections.start, sections.stop, MAX_TRANSFER_PIECES)):
            some = slice(first, min(first + MAX_TRANSFER_PIECES, sections.stop))
            transfers += self._transfers_of(some, start, end, offset)
        return transfers

    def direct_pieces(self, start: int, end: int) -> tuple[Column, _strides.PieceTable]:
        """Return the device and the piece of each section in a range that needs no copying."""
        sections = self._sections_between(start, end)
        starts, ends = self.starts[:-1][sections], self.starts[1:][sections]
        firsts, is_direct = np.maximum(starts, start), self._rows[sections] < 0
        addresses = self._addresses[sections] + firsts - starts
        pieces = np.array((firsts, addresses, np.minimum(ends, end) - firsts))
        return self._devices[sections][is_direct], pieces[:, is_direct]

    def _transfers_of(self, sections: slice, start: int, end: int, offset: int) -> list[Transfer]:
        """Do as `transfers` does for some of the range's sections, with one for each device."""
        table = self.table
        starts, ends = self.starts[:-1][sections], self.starts[1:][sections]
        firsts = np.maximum(starts, start)
        skipped, sizes = firsts - starts, np.minimum(ends, end) - firsts
        pieces = np.array((firsts + (offset - start), self._addresses[sections] + skipped, sizes))
        devices, rows, copies = self._devices[sections], self._rows[sections], []
        for index in paced(np.flatnonzero(rows >= 0)):
            copies.append(self.copy_of(rows.item(index), skipped.item(index), sizes.item(index)))
            pieces[1, index] = copies[-1].ctypes.data
        keep = self.framing, table.keep, copies
        return [
            make_transfer(True, device, pieces.compress(devices == device, axis=1), keep)
            for device in sorted(set(devices.tolist()))
        ]

    def _arrange(self) -> None:
        table, make_framing, self._make_framing = self._table, self._make_framing, None
        assert table is not None and make_framing
        kind_sizes = column_of(kind.itemsize * math.prod(kind.shape) for kind in paced(table.kinds))
        self.sizes = sizes = kind_sizes[np.frombuffer(table.kind_numbers, np.int64)]
        data, self.offsets, self.crc_positions = make_framing(sizes)
        self.framing = np.frombuffer(data, np.uint8)

        order = np.flatnonzero((sizes > 0) & (self.offsets != NOT_WRITTEN))
        order = order[self.offsets[order].argsort(kind="stable")]
        share_gil()
        rows, devices = np.full(sizes.size, -1), np.array(table.devices, np.int64)
        indirect = column_of(paced(table.indirect))
        rows[indirect], devices[indirect] = indirect, HOST

        # A run of the framing may come before each tensor, and after the last.
        tensor_bytes = np.concatenate(([0], sizes[order].cumsum()))
        self.nbytes = int(tensor_bytes[-1]) + self.framing.size
        starts = np.append(self.offsets[order], self.nbytes)
        framing_bytes = np.concatenate(([0], starts - tensor_bytes))
        runs = np.flatnonzero(np.diff(framing_bytes))
        share_gil()
        self.starts = np.insert(starts, runs, framing_bytes[runs] + tensor_bytes[runs])
        addresses = np.frombuffer(table.addresses, np.int64)[order]
        self._addresses = np.insert(addresses, runs, self.framing.ctypes.data + framing_bytes[runs])
        share_gil()
        self._devices = np.insert(devices[order], runs, HOST)
        self._rows = np.insert(rows[order], runs, -1)
        self.is_arranged = True

    def _sections_between(self, start: int, end: int) -> slice:
        after_first, last = self.starts.searchsorted((start + 1, end)).tolist()
        return slice(after_first - 1, last)


def _copy_to_host(
    tensor: TensorRef, first: int, nbytes: int, keeps_byte_order: bool
) -> NDArray[np.uint8]:
    """Return a range of a tensor's stored bytes, and the rest of the last element in it."""
    itemsize = tensor.dtype.itemsize
    first_element, end_element = first // itemsize, -(-(first + nbytes) // itemsize)
    dtype = tensor.dtype if keeps_byte_order else native_order(tensor.dtype)
    elements, filled = np.empty(end_element - first_element, dtype), 0
    for box in _strides.boxes_between(tensor.layout.shape, first_element, end_element):
        values = tensor.gather(box)
        elements[filled : filled + values.size].reshape(values.shape)[...] = values
        filled += values.size
    return elements.view(np.uint8)[first % itemsize :]
