"""Where each byte of a checkpoint comes from: its header, or one of the application's tensors."""

import bisect
import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio.checkpoints import _packed, _strides
from gpuio.checkpoints._files import make_transfer
from gpuio.checkpoints._tensor_ref import TensorRef, native_order
from gpuio.device import HOST
from gpuio.formats import TensorLayout, format_by_suffix, npy, quoted, safetensors, state
from gpuio.transports import Transfer

COMMIT_MARKER_BYTES = 8


class CheckpointLayout:
    """A file that is yet to be written. Its *sections* are the header, and then each tensor."""

    def __init__(self, header: bytes, tensors: list[TensorRef], keeps_byte_order: bool) -> None:
        """Unless `keeps_byte_order`, the tensors are written in the host's byte order."""
        self.tensors = tensors
        self._header = np.frombuffer(header, np.uint8).copy()
        self._sections = [TensorRef.of(self._header, writable=False)]
        self._sections += (tensor for tensor in tensors if tensor.layout.nbytes)
        self._starts = [0]
        """The offset of each section, and then the file's size."""
        for section in self._sections:
            self._starts.append(self._starts[-1] + section.layout.nbytes)
        self.nbytes = self._starts[-1]
        self._keeps_byte_order = keeps_byte_order

    @classmethod
    def of(cls, path: str, given: Any, metadata: Mapping[str, str] | None) -> "CheckpointLayout":
        """Lay out one array as .npy, or any other state as safetensors. A suffix must agree."""
        is_one_array, by_suffix = state.is_tensor(given), format_by_suffix(path)
        if by_suffix not in (None, npy.FORMAT, safetensors.FORMAT):
            raise ValueError("gpuio saves one array as .npy, and several as .safetensors")
        if by_suffix is (safetensors.FORMAT if is_one_array else npy.FORMAT) or not (
            is_one_array or isinstance(given, Mapping | list | tuple)
        ):
            raise ValueError(
                "a .npy file takes one array, and a .safetensors file a dict or a list, "
                f"not {type(given).__name__}"
            )
        lay_out = _as_npy if is_one_array else _as_safetensors
        return cls(*lay_out(given, metadata or {}), keeps_byte_order=is_one_array)

    def take_commit_marker(self) -> NDArray[np.uint8]:
        """Return the first bytes, without which no reader accepts the file, and zero them here."""
        marker = self._header[:COMMIT_MARKER_BYTES].copy()
        self._header[:COMMIT_MARKER_BYTES] = 0
        return marker

    def close(self) -> None:
        """Drop the references to the application's tensors."""
        self.tensors, self._sections = [], []

    def is_direct(self, start: int, end: int) -> bool:
        """Return whether a range lies in memory as it will in the file, and so needs no copy."""
        return all(self._is_direct(section) for section, *_ in self._sections_between(start, end))

    def transfers(self, start: int, end: int, offset: int) -> list[Transfer]:
        """Return the transfers that write a range to an offset, one for each device.

        Unless the range `is_direct`, this copies sections to the host, and so it blocks.
        """
        pieces_on: dict[int, list[tuple[int, int, int]]] = collections.defaultdict(list)
        kept = []
        for section, first, last in self._sections_between(start, end):
            device, address, keep = section.device, section.layout.start + first, section.keep
            if not self._is_direct(section):
                keep = copy = self._copy_to_host(section, first, last)
                device, address = HOST, copy.ctypes.data
            pieces_on[device].append((offset, address, last - first))
            kept.append(keep)
            offset += last - first
        return [
            make_transfer(True, device, np.array(pieces, np.int64).T, kept)
            for device, pieces in pieces_on.items()
        ]

    def _sections_between(self, start: int, end: int) -> list[tuple[TensorRef, int, int]]:
        """Return each section that a range touches, with the range's start and end within it."""
        starts = self._starts
        first, last = bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, end)
        return [
            (self._sections[i], max(start - starts[i], 0), min(end, starts[i + 1]) - starts[i])
            for i in range(first, last)
        ]

    def _is_direct(self, section: TensorRef) -> bool:
        return section.is_contiguous and (self._keeps_byte_order or section.dtype.isnative)

    def _copy_to_host(self, section: TensorRef, first: int, last: int) -> NDArray[np.uint8]:
        """Return a section's stored bytes, from `first` to the end of the element at `last`."""
        itemsize = section.dtype.itemsize
        first_element, end_element = first // itemsize, -(-last // itemsize)
        dtype = section.dtype if self._keeps_byte_order else native_order(section.dtype)
        elements, filled = np.empty(end_element - first_element, dtype), 0
        for box in _strides.boxes_between(section.layout.shape, first_element, end_element):
            values = section.gather(box)
            elements[filled : filled + values.size].reshape(values.shape)[...] = values
            filled += values.size
        return elements.view(np.uint8)[first % itemsize :]


def _tensor_to_store(array: Any) -> TensorRef:
    """Refer to an array. One that was loaded as bytes gets back its file's dtype and shape."""
    tensor = TensorRef.of(array, writable=False)
    if not (stored := _packed.stored_as(array)):
        return tensor
    packed_shape = stored.packed_shape if tensor.layout.shape == stored.shape else None
    return tensor._replace(dtype=stored.dtype, packed=stored.packed, packed_shape=packed_shape)


def _as_npy(array: Any, metadata: Mapping[str, str]) -> tuple[bytes, list[TensorRef]]:
    """Return the header of a .npy file, and its one tensor."""
    if metadata:
        raise ValueError("a .npy file has no metadata")
    tensor = _tensor_to_store(array)
    if tensor.packed:
        raise ValueError(
            f"a .npy file cannot hold packed {tensor.packed} elements: "
            "save the tensor in a dict, as .safetensors"
        )
    return npy.header_for(tensor.layout.shape, tensor.dtype), [tensor]


def _as_safetensors(given: Any, metadata: Mapping[str, str]) -> tuple[bytes, list[TensorRef]]:
    """Return the header of a safetensors file, and its tensors in the order of their bytes."""
    if not isinstance(metadata, Mapping) or not all(
        isinstance(text, str) for pair in metadata.items() for text in pair
    ):
        raise TypeError("metadata maps text to text")
    for key in state.RESERVED_KEYS:
        if key in metadata:
            raise ValueError(f"gpuio keeps the metadata {key} for itself")

    flat, tensors = state.FlatState(given), {}
    for name, array in flat.tensors.items():
        try:
            tensors[name] = _tensor_to_store(array)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{quoted(name)}: {error}") from None
    if modules := flat.modules_text():
        # Hugging Face's libraries accept a file with no metadata, but not one with no "format".
        metadata = {**(metadata or {"format": "pt"}), state.MODULES_KEY: modules}
    if not flat.is_flat:
        devices = {name: each.device for name, each in tensors.items() if each.layout.nbytes}
        on_host = [name for name, device in devices.items() if device == HOST]
        has_gpu_tensors = len(on_host) < len(devices)
        metadata = {**metadata, state.TREE_KEY: flat.tree_text(on_host if has_gpu_tensors else [])}

    # The format allows no gaps, so the widest dtypes go first. Then every tensor is aligned.
    in_order = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    offsets, end = {}, 0
    for name in in_order:
        offsets[name], end = end, end + tensors[name].layout.nbytes
    entries = {
        name: TensorLayout(
            each.layout.shape, each.dtype, offsets[name], False, each.packed, each.packed_shape
        )
        for name, each in tensors.items()
    }
    return safetensors.header_for(entries, dict(metadata)), [tensors[name] for name in in_order]
