"""The tensors of a save as a table, which is filled in within the application's call.

The call checks each tensor, and notes where its bytes are, because a parameter may be bound to
other memory as soon as the call returns. Most tensors are contiguous and of a usual class. They are
read many at a time, and get no object of their own.
"""

import array
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from gpuio._runtime.gil import clear_paced, share_gil
from gpuio.checkpoints import _packed
from gpuio.checkpoints._tensor_ref import TORCH_FP4, TensorRef, native_order
from gpuio.device import array_table
from gpuio.formats import quoted
from gpuio.formats.safetensors_writer import CODES, SavedKind

_USUAL_CLASSES = {
    ("numpy", "ndarray"),
    ("cupy", "ndarray"),
    ("torch", "Tensor"),
    ("torch.nn.parameter", "Parameter"),
}
"""The kind of each of these follows from its `dtype` and `shape`, unless `_packed` has a mark."""
_TENSORS_PER_SLICE = 1024
"""Reading so many usual tensors takes less than a millisecond."""


class TensorsToSave(Protocol):
    """A state that has been taken apart. `EncodedState` documents the members."""

    @property
    def names(self) -> Sequence[str]: ...
    @property
    def tensors(self) -> list[Any]: ...
    def split(self, index: int, /) -> Sequence[Any]: ...


class UnsplitTensors(NamedTuple):
    """Tensors that are one row each, so a sparse one is refused. The names are for errors."""

    names: Sequence[str]
    tensors: list[Any]

    def split(self, index: int) -> Sequence[Any]:
        return (self.tensors[index],)


class SaveTable:
    """A row for each tensor, in the order of the state."""

    def __init__(self, keeps_byte_order: bool) -> None:
        """Unless `keeps_byte_order`, the tensors are written in the host's byte order."""
        self.keeps_byte_order = keeps_byte_order
        self.nbytes = 0
        self.addresses, self.devices = array.array("q"), array.array("q")
        self.kind_numbers = array.array("q")
        """Each is an index into `kinds`."""
        self.kinds: list[SavedKind] = []
        self.first_rows: list[int] = []
        """For each kind, the first tensor that has it."""
        self.indirect: dict[int, TensorRef] = {}
        """By row, the tensors that do not lie in memory as they will in the file."""
        self.streams: set[tuple[int, int | None]] = set()
        """The GPUs that may be using the tensors, each with a stream that one declares, or None."""
        self.keep: list[object] = []
        """While these are referenced, the tensors' bytes stay where they are."""
        self._usual_classes: set[type] = set()
        self._number_of_kind: dict[SavedKind, int] = {}
        self._number_of_usual: dict[tuple[Any, Any], int] = {}
        """The number of the kind for each `dtype` and `shape` that a usual tensor has had."""

    def __len__(self) -> int:
        return len(self.kind_numbers)

    def add(self, tensor: Any) -> TensorRef:
        """Add any tensor. Raise TypeError or ValueError if it cannot be saved."""
        found, row = TensorRef.of(tensor, writable=False), len(self)
        if stored := _packed.stored_as(tensor):  # It gets back its file's dtype and shape.
            whole = stored.packed_shape if found.layout.shape == stored.shape else None
            found = found._replace(dtype=stored.dtype, packed=stored.packed, packed_shape=whole)
        if not found.is_contiguous or not (self.keeps_byte_order or found.dtype.isnative):
            self.indirect[row] = found
        dtype, shape = native_order(found.dtype), found.layout.shape
        name = str(dtype) if dtype.names else _name_of(dtype)  # A record may have no hash.
        kind = SavedKind(shape, name, dtype.itemsize, found.packed, found.packed_shape)
        self.kind_numbers.append(self._number_of(kind, row))
        self.nbytes += found.layout.nbytes
        self.addresses.append(found.layout.start)
        self.devices.append(found.device)
        self.keep.append(found.keep)
        if found.stream_device >= 0:
            self.streams.add((found.stream_device, found.stream))
        return found

    def add_all(self, state: TensorsToSave) -> None:
        """Add a state's rows. An error names the tensor that has caused it."""
        tensors, index = state.tensors, 0
        while index < len(tensors):
            if self._is_usual(tensors[index]) and (count := self._add_usual(tensors, index)):
                index += count
            else:
                try:
                    for tensor in state.split(index):
                        self.add(tensor)
                except (TypeError, ValueError) as error:
                    raise type(error)(f"{quoted(state.names[len(self)])}: {error}") from None
                index += 1
            share_gil()

    def free(self) -> None:
        """Let go of the tensors, a few at a time. Nothing may be using their memory."""
        clear_paced(self.keep)
        clear_paced(self.indirect)

    def _is_usual(self, tensor: Any) -> bool:
        if ((cls := type(tensor)).__module__, cls.__name__) in _USUAL_CLASSES:
            self._usual_classes.add(cls)
        return cls in self._usual_classes

    def _add_usual(self, tensors: list[Any], start: int) -> int:
        """Add a run of usual tensors that lie in memory as they will in the file.

        Return its length. This leaves it to `add` to raise any error.
        """
        stop = _packed.first_marked(tensors, start, min(start + _TENSORS_PER_SLICE, len(tensors)))
        addresses, sizes, devices, stream_devices, numbers = array_table(
            tensors, slice(start, stop), self._usual_classes, self._usual_number, self.keep
        )
        if numbers.size:
            self.nbytes += int(sizes.sum())
            self.addresses.frombytes(addresses.tobytes())
            self.devices.frombytes(devices.tobytes())
            self.kind_numbers.frombytes(numbers.tobytes())
            changes = stream_devices[1:][stream_devices[1:] != stream_devices[:-1]]
            gpus = {stream_devices.item(0), *changes.tolist()}
            self.streams.update((gpu, None) for gpu in gpus if gpu >= 0)
        return len(numbers)

    def _usual_number(self, tensor: Any, index: int) -> int:
        """Return the number of a usual tensor's kind, or -1 if in doubt. It is `index` rows on."""
        try:
            number = self._number_of_usual.get(key := (tensor.dtype, tensor.shape))
        except TypeError:  # A record's dtype may have no hash.
            return -1
        if number is None:
            kind = _usual_kind(tensor)
            number = self._number_of(kind, len(self) + index) if kind else -1
            self._number_of_usual[key] = number
        share_gil()
        return number

    def _number_of(self, kind: SavedKind, row: int) -> int:
        if (number := self._number_of_kind.setdefault(kind, len(self.kinds))) == len(self.kinds):
            self.kinds.append(kind)
            self.first_rows.append(row)
        return number


def _usual_kind(tensor: Any) -> SavedKind | None:
    """Return a usual tensor's kind, or None unless its bytes can be stored as they are.

    This needs no NumPy dtype for PyTorch's. The one for bfloat16 would take a slow import.
    """
    name, shape = _name_of(tensor.dtype), tuple(tensor.shape)
    if name == TORCH_FP4:
        return SavedKind(shape, "uint8", 1, "F4")
    is_stored = name in CODES or name == "complex128"
    return SavedKind(shape, name, tensor.dtype.itemsize) if is_stored else None


@functools.lru_cache(64)
def _name_of(dtype: Any) -> str:
    """Return the name of a dtype of NumPy's or PyTorch's. Another byte order has another name."""
    return str(dtype).removeprefix("torch.")
