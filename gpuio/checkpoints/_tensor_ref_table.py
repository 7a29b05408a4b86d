"""Many of the application's tensors, as columns."""

import array
import itertools
import operator
import sys
from typing import Any

import numpy as np

from gpuio._runtime.gil import untracked
from gpuio.checkpoints._strides import StridedLayout
from gpuio.checkpoints._tensor_ref import TORCH_FP4, TensorRef
from gpuio.device import HOST, array_table, dtype_of, numpy_dtype, strided_memory_of
from gpuio.formats import Column, dtype_key

FIRST_META_ADDRESS = 1 << 60
"""No real memory is at such an address."""

_USUAL_CLASSES = ("numpy.ndarray", "cupy.ndarray", "torch.Tensor", "torch.nn.parameter.Parameter")
"""Of the arrays of these classes, only NumPy's can be read-only."""
_is_writable = operator.attrgetter("flags.writeable")


class TensorRefTable:
    """Tensors to fill, each of which is a row.

    Tensors that differ only in their addresses are of one *kind*, which is checked only once. The
    table makes no object for each tensor, since so many would set off a full garbage collection.
    """

    def __init__(self) -> None:
        self.arrays: list[Any] = untracked([])
        self.keeps: list[object] = untracked([])
        """For each row, its `TensorRef.keep`."""
        self.kinds: list[TensorRef] = []
        """The first tensor of each kind, as if its address were 0."""
        self._addresses, self._kind_numbers = array.array("Q"), array.array("q")
        self._number_of: dict[tuple[Any, ...], int] = {}
        self._torch_types: set[type] = set()
        self._usual_types: set[type] = set()
        self.meta_kinds: set[int] = set()
        """The numbers of the kinds that are PyTorch's meta tensors, which have no memory."""
        self._meta_address_of: dict[tuple[Any, ...], int] = {}
        self._next_meta_address = FIRST_META_ADDRESS

    def append(self, tensor: Any) -> int:
        """Add a tensor, and return its row. This raises as `TensorRef.of` does."""
        (address, _, device, stream_device, stream, keep), shape, strides = strided_memory_of(
            tensor, True
        )
        if (dtype := getattr(tensor, "dtype", None)) is None:
            dtype = dtype_of(tensor)
        kind = type(tensor), dtype, shape, strides, device, stream_device, stream
        try:
            number = self._number_of.get(kind)
        except TypeError:  # Calling `dtype_key` for every tensor would take longer.
            number = self._number_of.get(kind := (kind[0], dtype_key(dtype), *kind[2:]))
        if number is None:
            first = TensorRef.of(tensor, writable=True)
            number = self._number_of[kind] = len(self.kinds)
            self.kinds.append(first._replace(layout=first.layout._replace(start=0)))
            if first.is_torch:
                self._torch_types.add(type(tensor))
            if f"{type(tensor).__module__}.{type(tensor).__name__}" in _USUAL_CLASSES:
                self._usual_types.add(type(tensor))
        self.arrays.append(tensor)
        self.keeps.append(keep)
        self._addresses.append(address)
        self._kind_numbers.append(number)
        return len(self.arrays) - 1

    def append_meta(self, tensor: Any) -> int:
        """Add a meta tensor, and return its row. It gets an address, so that ties can be found."""
        dtype, shape, storage = tensor.dtype, tuple(tensor.shape), tensor.untyped_storage()
        if (number := self._number_of.get((dtype, shape))) is None:
            number = self._number_of[dtype, shape] = len(self.kinds)
            packed = "F4" if str(dtype).endswith(TORCH_FP4) else None
            in_numpy = np.dtype(np.uint8) if packed else numpy_dtype(dtype)
            layout = StridedLayout.contiguous(0, shape, in_numpy.itemsize)
            self.kinds.append(
                TensorRef(layout, in_numpy, packed, True, HOST, HOST, None, tensor, None)
            )
            self.meta_kinds.add(number)
        elements = id(storage), tensor.storage_offset(), number, *tensor.stride()
        address = self._meta_address_of.setdefault(elements, self._next_meta_address)
        if address == self._next_meta_address:
            self._next_meta_address += tensor.numel() * dtype.itemsize + 1
        self.arrays.append(tensor)
        self.keeps.append(storage)
        self._addresses.append(address)
        self._kind_numbers.append(number)
        return len(self.arrays) - 1

    def extend_known(self, tensors: list[Any]) -> bool:
        """Add arrays if all are contiguous, of known kinds, and on the device of the last one.

        Otherwise add none, and return False. This is several times quicker than `append`.
        """
        # PyTorch is slow to say that a meta tensor has no address, so it is asked once.
        is_meta = map(getattr, tensors, itertools.repeat("is_meta"), itertools.repeat(False))
        if not self._usual_types or (self.meta_kinds and any(is_meta)):
            return False
        last = self.kinds[self._kind_numbers[-1]]
        place = None, last.device, last.stream_device, None

        def number_of(tensor: Any, _: int) -> int:
            """Look up the key that `append` would make for a tensor in that place."""
            try:
                return self._number_of.get((type(tensor), tensor.dtype, tensor.shape, *place), -1)
            except TypeError:  # The dtype has no hash.
                return -1

        keeps: list[object] = []
        found = array_table(tensors, slice(0, len(tensors)), self._usual_types, number_of, keeps)
        addresses, _, devices, stream_devices, numbers = found
        is_elsewhere = (devices != last.device) | (stream_devices != last.stream_device)
        if len(keeps) < len(tensors) or is_elsewhere.any():
            return False
        in_numpy = (each for each in tensors if type(each) is np.ndarray)
        if np.ndarray in self._usual_types and not all(map(_is_writable, in_numpy)):
            return False
        self.arrays += tensors
        self.keeps += keeps
        self._addresses.frombytes(addresses.tobytes())
        self._kind_numbers.frombytes(numbers.tobytes())
        return True

    # No row may be added while one of these two columns is in use.

    @property
    def addresses(self) -> Column:
        return np.frombuffer(self._addresses, np.int64)

    @property
    def kind_numbers(self) -> Column:
        return np.frombuffer(self._kind_numbers, np.int64)

    @property
    def streams(self) -> set[tuple[int, int | None]]:
        """Each `stream_device` that is a GPU, together with the `stream` that a tensor declares."""
        return {(kind.stream_device, kind.stream) for kind in self.kinds if kind.stream_device >= 0}

    def torch_tensors_among(self, arrays: list[Any]) -> list[Any]:
        """Return those of some of the table's arrays that are PyTorch's."""
        if not self._torch_types:
            return []
        return list(
            itertools.compress(arrays, map(self._torch_types.__contains__, map(type, arrays)))
        )

    def ref(self, row: int) -> TensorRef:
        """Return a row as it was when it was added."""
        kind, tensor, keep = self.kinds[self._kind_numbers[row]], self.arrays[row], self.keeps[row]
        layout = kind.layout._replace(start=self._addresses[row])
        if kind.is_torch and layout.nbytes and self._kind_numbers[row] not in self.meta_kinds:
            # The application may have given its parameter another storage since.
            storage: Any = keep
            offset = (layout.start - storage.data_ptr()) // layout.itemsize
            strides = [stride // layout.itemsize for stride in layout.strides]
            tensor = sys.modules["torch"].empty(0, dtype=kind.array.dtype, device=storage.device)
            tensor.set_(storage, offset, layout.shape, strides)
        return kind._replace(layout=layout, array=tensor, keep=keep)
