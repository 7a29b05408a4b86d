"""A checkpoint's bytes, as they lie in its header and in the application's tensors."""

import bisect
import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio.checkpoints import _packed, _strides
from gpuio.checkpoints._arrays import Placed, native
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._files import transfer_of
from gpuio.device import HOST, copy_in, copy_out
from gpuio.formats import TensorLayout, npy, quoted, safetensors, state
from gpuio.transports import Source, Transfer

SEAL_BYTES = 8


class CheckpointLayout:
    def __init__(self, header: bytes, tensors: list[Placed], keeps_byte_order: bool) -> None:
        """The tensors follow the header with no gaps."""
        self._header = np.frombuffer(header, np.uint8).copy()
        self._parts = [Placed.of(self._header, False)]
        self._parts += (tensor for tensor in tensors if tensor.grid.nbytes)
        self._starts = [0]
        for part in self._parts:
            self._starts.append(self._starts[-1] + part.grid.nbytes)
        self.nbytes = self._starts[-1]
        self._keeps_byte_order = keeps_byte_order

    @classmethod
    def of(
        cls, job: CompositeOp, target: Source, given: Any, metadata: Mapping[str, str] | None
    ) -> "CheckpointLayout":
        path, is_one = target.path.lower(), state.is_tensor(given)
        if path.endswith((".npz", ".json")):
            raise ValueError("gpuio saves one array as .npy, and several as .safetensors")
        if path.endswith(".safetensors" if is_one else ".npy") or not (
            is_one or isinstance(given, Mapping | list | tuple)
        ):
            raise ValueError(
                "a .npy file takes one array, and a .safetensors file a dict or a list, "
                f"not {type(given).__name__}"
            )
        if not is_one:
            header, tensors = _as_safetensors(given, metadata or {})
        elif metadata:
            raise ValueError("a .npy file has no metadata")
        else:
            tensors = [_as_stored(given)]
            if packed := tensors[0].packed:
                raise ValueError(
                    f"a .npy file cannot hold packed {packed} elements: "
                    "save the tensor in a dict, as .safetensors"
                )
            header = npy.header_for(tensors[0].grid.shape, tensors[0].dtype)
        job.follow_all(tensors)
        return cls(header, tensors, keeps_byte_order=is_one)

    def take_seal(self) -> NDArray[np.uint8]:
        """Its first bytes, which become zeros. No reader accepts it without them."""
        seal, self._header[:SEAL_BYTES] = self._header[:SEAL_BYTES].copy(), 0
        return seal

    def close(self) -> None:
        """Let go of the tensors."""
        self._parts = []

    def is_plain(self, start: int, end: int) -> bool:
        """Whether a range lies in memory as it will in the file."""
        return all(self._is_plain(part) for part, *_ in self._between(start, end))

    def transfers(self, start: int, end: int, offset: int) -> list[Transfer]:
        """That write a range to an offset. Unless it is plain, this blocks, and copies the rest."""
        pieces: dict[int, list[tuple[int, int, int]]] = collections.defaultdict(list)
        kept = []
        for part, first, last in self._between(start, end):
            device, address, keep = part.device, part.grid.start + first, part.keep
            if not self._is_plain(part):
                keep = copy = self._copy(part, first, last)
                device, address = HOST, copy.ctypes.data
            pieces[device].append((offset, address, last - first))
            kept.append(keep)
            offset += last - first
        return [
            transfer_of(True, on, np.array(its, np.int64).T, kept) for on, its in pieces.items()
        ]

    def copy_to(self, start: int, end: int, to: int) -> None:
        """A range to an address on the host, by this thread alone."""
        for transfer in self.transfers(start, end, 0):
            for offset, address, nbytes in transfer.pieces(0, transfer.nbytes):
                copy_in(HOST, to + offset, copy_out(transfer.device, address, nbytes))

    def _between(self, start: int, end: int) -> list[tuple[Placed, int, int]]:
        """Each part that a range touches, and from which of its bytes to which."""
        starts = self._starts
        first, last = bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, end)
        return [
            (self._parts[i], max(start - starts[i], 0), min(end, starts[i + 1]) - starts[i])
            for i in range(first, last)
        ]

    def _is_plain(self, part: Placed) -> bool:
        return part.is_contiguous and (self._keeps_byte_order or part.dtype.isnative)

    def _copy(self, part: Placed, first: int, last: int) -> NDArray[np.uint8]:
        size = part.dtype.itemsize
        dtype = part.dtype if self._keeps_byte_order else native(part.dtype)
        elements, at = np.empty(-(-last // size) - first // size, dtype), 0
        for key in _strides.boxes(part.grid.shape, first // size, -(-last // size)):
            values = part.gather(key)
            elements[at : at + values.size].reshape(values.shape)[...] = values
            at += values.size
        return elements.view(np.uint8)[first % size :]


def _as_stored(array: Any) -> Placed:
    """A result that was loaded as its bytes gets back the dtype and shape that its file had."""
    placed = Placed.of(array, False)
    if not (stored := _packed.stored_as(array)):
        return placed
    packed_shape = stored.packed_shape if placed.grid.shape == stored.shape else None
    return placed._replace(dtype=stored.dtype, packed=stored.packed, packed_shape=packed_shape)


def _as_safetensors(given: Any, metadata: Mapping[str, str]) -> tuple[bytes, list[Placed]]:
    if not isinstance(metadata, Mapping) or not all(
        isinstance(text, str) for pair in metadata.items() for text in pair
    ):
        raise TypeError("metadata maps text to text")
    for key in state.RESERVED_KEYS:
        if key in metadata:
            raise ValueError(f"gpuio keeps the metadata {key} for itself")

    flattening, placed = state.FlatState(given), {}
    for name, array in flattening.tensors.items():
        try:
            placed[name] = _as_stored(array)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{quoted(name)}: {error}") from None
    if modules := flattening.modules_text():
        # Hugging Face's libraries accept a file with no metadata, but not one with no "format".
        metadata = {**(metadata or {"format": "pt"}), state.MODULES_KEY: modules}
    if not flattening.is_flat:
        filled = {name: each.device for name, each in placed.items() if each.grid.nbytes}
        on_host = [name for name, device in filled.items() if device == HOST]
        metadata = {
            **metadata,
            state.KEY: flattening.tree_text(on_host if len(on_host) < len(filled) else []),
        }

    # The format allows no gaps, so the widest go first, and every tensor is aligned.
    in_order = sorted(placed, key=lambda name: -placed[name].dtype.itemsize)
    offsets, end = {}, 0
    for name in in_order:
        offsets[name], end = end, end + placed[name].grid.nbytes
    entries = {
        name: TensorLayout(
            each.grid.shape, each.dtype, offsets[name], False, each.packed, each.packed_shape
        )
        for name, each in placed.items()
    }
    return safetensors.header_for(entries, dict(metadata)), [placed[name] for name in in_order]
