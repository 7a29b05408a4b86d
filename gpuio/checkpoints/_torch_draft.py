"""Checks a state within the application's call, and later makes its `torch.save` archive.

Each tensor is written as a storage of its own, in the order of its memory. But a tensor that lies
within another, as a tied weight does, is written as a view of that one's storage.
"""

import sys
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from gpuio._runtime.gil import clear_paced, paced
from gpuio.checkpoints._file_draft import NOT_WRITTEN, FileDraft, Framing
from gpuio.checkpoints._save_table import SaveTable, UnsplitTensors
from gpuio.checkpoints._strides import StridedLayout
from gpuio.device import HOST, vendor_index
from gpuio.formats import Column, column_of, quoted
from gpuio.formats._torch_tensors import contiguous_steps
from gpuio.formats.pickle_writer import PickleDraft, StoredView, torch_dtype_of
from gpuio.formats.pytorch_writer import TorchArchive

_TEXT_PER_TENSOR = 1024
"""A tensor's part of the framing takes about as long to make as this much of a header."""


def torch_draft(given: Any, metadata: Mapping[str, str]) -> FileDraft:
    """Raise TypeError or ValueError if the state or the metadata cannot be saved."""
    if not isinstance(metadata, Mapping) or not all(
        isinstance(text, str) for pair in metadata.items() for text in pair
    ):
        raise TypeError("metadata maps text to text")
    state = _TorchState(given, dict(metadata))
    text_length = state.pickle.nbytes + sum(map(len, metadata.values()))
    return FileDraft(state.table, state.framing, text_length + _TEXT_PER_TENSOR * len(state.table))


class _TorchState:
    def __init__(self, given: Any, metadata: dict[str, str]) -> None:
        self.pickle = pickle = PickleDraft(given)
        self._metadata = metadata
        self._axes: dict[int, list[int]] = {}
        """For a row whose axes have been reordered, which of them each of the tensor's is."""
        torch_tensor = getattr(sys.modules.get("torch"), "Tensor", ())
        for row, tensor in enumerate(paced(pickle.tensors)):
            if isinstance(tensor, torch_tensor) and not tensor.is_contiguous():
                self._reorder(row, tensor)
        self.table = table = SaveTable(keeps_byte_order=False)
        table.add_all(UnsplitTensors(pickle.names, pickle.tensors))
        self._dtypes = []
        for row, kind in paced(zip(table.first_rows, table.kinds, strict=True)):
            if not (dtype := torch_dtype_of(kind.dtype_name, kind.packed)):
                name = kind.packed or kind.dtype_name
                raise ValueError(f"PyTorch cannot hold {quoted(pickle.names[row])}, of {name}")
            self._dtypes.append(dtype)
        self._dtype_numbers = {dtype: number for number, dtype in enumerate(set(self._dtypes))}
        is_empty = column_of(0 in kind.shape for kind in paced(table.kinds))
        empty_rows = np.flatnonzero(is_empty[np.frombuffer(table.kind_numbers, np.int64)]).tolist()
        self._empty_locations = {
            row: _location_of(pickle.tensors[row]) for row in paced(empty_rows)
        }
        """The table knows a tensor's device by its address, and an empty tensor has none."""
        clear_paced(pickle.tensors)
        clear_paced(pickle.names)

    def _reorder(self, row: int, tensor: Any) -> None:
        """Have a tensor with no gaps, such as a transposed one, written as it lies in memory."""
        order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))
        is_usual = type(tensor).__name__ in ("Tensor", "Parameter")
        if is_usual and (reordered := tensor.detach().permute(order)).is_contiguous():
            self.pickle.tensors[row] = reordered
            self._axes[row] = [order.index(axis) for axis in range(len(order))]

    def framing(self, sizes: Column) -> Framing:
        table = self.table
        owners = self._owners(sizes)
        written = np.flatnonzero(owners == np.arange(owners.size))
        keys = written.searchsorted(owners)

        def view_of(row: int) -> StoredView:
            kind, owner = table.kinds[number := table.kind_numbers[row]], owners.item(row)
            shape, strides = kind.shape, contiguous_steps(kind.shape)
            if owner != row and (found := table.indirect.get(row)):
                strides = tuple(max(stride, 0) // kind.itemsize for stride in found.layout.strides)
            if axes := self._axes.get(row):
                shape, strides = (tuple(map(each.__getitem__, axes)) for each in (shape, strides))
            device = table.devices[owner]
            location = "cpu" if device == HOST else f"cuda:{vendor_index(device)}"
            return StoredView(
                self._dtypes[number],
                keys.item(row),
                self._empty_locations.get(row, location),
                sizes.item(owner) // kind.itemsize,
                (table.addresses[row] - table.addresses[owner]) // kind.itemsize,
                shape,
                strides,
            )

        archive = TorchArchive(self.pickle.finish(view_of), sizes[written].tolist(), self._metadata)
        offsets = np.where(owners == np.arange(owners.size), archive.offsets[keys], NOT_WRITTEN)
        return Framing(archive.framing, offsets, archive.crc_positions[keys])

    def _owners(self, sizes: Column) -> Column:
        """Return for each row the one whose storage holds it. Mostly that is the row itself."""
        table, owners = self.table, np.arange(sizes.size)
        lows = np.array(table.addresses, np.int64)
        highs, is_direct, may_share = lows + sizes, np.ones(sizes.size, np.bool_), sizes > 0
        for row, tensor in paced(table.indirect.items()):
            is_direct[row] = False
            may_share[row] &= tensor.dtype.isnative and _is_torch_view(tensor.layout)
            highs[row] = tensor.layout.bounds()[1] if may_share[row] else 0
        # PyTorch gives a storage one dtype. The table does not know a quantized tensor's.
        may_share[column_of(self.pickle.rows_of_bits)] = False
        kinds = np.frombuffer(table.kind_numbers, np.int64)
        dtypes = column_of(map(self._dtype_numbers.__getitem__, self._dtypes))[kinds]
        widths = column_of(kind.itemsize for kind in table.kinds)[kinds]
        keys = lows % widths, dtypes, np.array(table.devices, np.int64)

        # In this order, a tensor comes after every one that holds it.
        order = np.lexsort((~is_direct, -highs, lows, *keys))
        order = order[may_share[order]]
        group, owner, reach = None, -1, 0
        columns = (map(column.item, order) for column in (highs, is_direct, *keys))
        for row, high, can_own, *key in paced(zip(order, *columns, strict=True)):
            if key == group and high <= reach:
                owners[row] = owner
            elif can_own:
                group, owner, reach = key, row, high
        return owners


def _location_of(tensor: Any) -> str:
    """Return the device that a tensor of PyTorch's or CuPy's says it is on, or else "cpu"."""
    if getattr(tensor, "is_cuda", False):
        return str(tensor.device)
    is_cupy_s = isinstance(tensor, getattr(sys.modules.get("cupy"), "ndarray", ()))
    return f"cuda:{cast(Any, tensor).device.id}" if is_cupy_s else "cpu"


def _is_torch_view(layout: StridedLayout) -> bool:
    """Return whether PyTorch can have these strides, which count whole elements and go forwards."""
    return all(
        length == 1 or (stride >= 0 and not stride % layout.itemsize)
        for length, stride in zip(layout.shape, layout.strides, strict=True)
    )
