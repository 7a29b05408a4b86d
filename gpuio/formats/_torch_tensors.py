"""The storages and the dense tensors in a pickle of `torch.save`.

A *storage* is a run of bytes that lies outside the pickle, and is known by a key. A tensor is a
view of one: it has an offset into it, a shape and strides, all counted in elements.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from gpuio._base.errors import FormatError
from gpuio.formats._errors import quoted
from gpuio.formats._pickle import DICT, MAX_ARGUMENTS, PERSISTENT_ID, Call, Global
from gpuio.formats._tensor_layout import MAX_LENGTH, TensorLayout, checked_shape, dtype_named

STORAGE_KINDS = {
    "float64": "Double",
    "float32": "Float",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "int64": "Long",
    "int32": "Int",
    "int16": "Short",
    "int8": "Char",
    "uint8": "Byte",
    "bool": "Bool",
    "complex128": "ComplexDouble",
    "complex64": "ComplexFloat",
    "qint8": "QInt8",
    "qint32": "QInt32",
    "quint8": "QUInt8",
    "quint4x2": "QUInt4x2",
    "quint2x4": "QUInt2x4",
}
"""The dtypes that have a class of storage, such as `torch.FloatStorage`. Others use bytes."""
MAX_KEY_LENGTH = 255
"""A key is compared at each use. PyTorch's are numbers, of at most 20 digits."""
UNTYPED_STORAGE = "torch.storage.UntypedStorage"
INTEGERS_OF_QUANTIZED = {
    "qint8": "int8",
    "qint32": "int32",
    **dict.fromkeys(("quint8", "quint4x2", "quint2x4"), "uint8"),
}
PACKED_DTYPES = {
    "float4_e2m1fn_x2": ("uint8", "F4"),
    "complex32": ("uint32", "complex32"),
    "bits16": ("uint16", "bits16"),
    **{name: ("uint8", name) for name in ("bits8", "bits1x8", "bits2x4", "bits4x2")},
    **{f"{u}int{bits}": ("uint8", f"{u}int{bits}") for u in ("", "u") for bits in range(1, 8)},
}
"""For each dtype that NumPy lacks, the one that holds its bits, and its `TensorLayout.packed`."""
DTYPES = frozenset(
    (
        *STORAGE_KINDS,
        *PACKED_DTYPES,
        *(f"uint{bits}" for bits in (16, 32, 64)),
        *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
    )
)
DTYPE_OF_STORAGE_CLASS = {
    UNTYPED_STORAGE: "uint8",
    **{
        f"{module}.{kind}Storage": dtype
        for module in ("torch", "torch.cuda")
        for dtype, kind in STORAGE_KINDS.items()
    },
}

REBUILD_V2, REBUILD_V3 = "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"
REBUILDERS = ("torch._utils._rebuild_tensor", REBUILD_V2, REBUILD_V3)
"""Each takes a storage, an offset, a shape and strides. The second adds `requires_grad`, hooks and
perhaps lazy bits. The third has a dtype after the hooks."""


class PickledStorage(NamedTuple):
    key: str
    length: int
    """It counts elements."""
    nbytes: int
    is_on_host: bool
    """Whether it was there when it was saved."""


class PickledTensor(NamedTuple):
    storage: PickledStorage
    layout: TensorLayout
    """Its offset counts from the start of the storage, and it is little-endian."""
    torch_dtype: str
    requires_grad: bool = False
    is_parameter: bool = False


def dtype_name(value: Any) -> str:
    """Return the name of the dtype that a value of a pickle is. Raise ValueError if it is none."""
    name = value.name.removeprefix("torch.") if type(value) is Global else None
    if name not in DTYPES:
        raise ValueError
    return str(name)


class PickledStorages:
    """Makes tensors from the calls of one pickle. It raises ValueError for a call that is wrong."""

    def __init__(self) -> None:
        self.by_key: dict[str, PickledStorage] = {}

    def whole(self, reference: Any) -> PickledTensor:
        """Return the flat tensor of all that a reference to a storage covers."""
        storage, dtype, first, count = self._resolve(reference)
        return _view(storage, dtype, first, (count,), (1,))

    def rebuilt(self, call: Call) -> PickledTensor:
        """Return the tensor of a call of one of `REBUILDERS`."""
        reference, offset, shape, strides, *rest = call.arguments[:MAX_ARGUMENTS]
        dtype = dtype_name(rest.pop(2)) if call.function == REBUILD_V3 else None
        tensor = self.view(reference, offset, shape, strides, dtype)
        if rest and rest[0] is True:
            tensor = checked_for_autograd(tensor._replace(requires_grad=True))
        if len(rest) > 2 and rest[2] is not None:
            tensor = tensor._replace(layout=_with_lazy_bits(tensor.layout, rest[2]))
        return tensor

    def view(
        self, reference: Any, offset: Any, shape: Any, strides: Any, dtype: str | None = None
    ) -> PickledTensor:
        """Return a view of a storage. Without a dtype, it has the storage's."""
        storage, stored_dtype, first, _ = self._resolve(reference)
        if type(offset) is not int or offset < 0:
            raise ValueError
        return _view(storage, dtype or stored_dtype, first + offset, shape, strides)

    def _resolve(self, reference: Any) -> tuple[PickledStorage, str, int, int]:
        """Return a reference's storage and dtype, and its first element and count of elements."""
        if type(reference) is not Call or reference.function != PERSISTENT_ID:
            raise ValueError
        match reference.arguments:
            case "storage", Global(kind), str(key), str(location), int(count), *rest if (
                count >= 0 and len(key) <= MAX_KEY_LENGTH
            ):
                dtype = DTYPE_OF_STORAGE_CLASS[kind]
            case _:
                raise ValueError
        nbytes = count * _stored_as(dtype)[0].itemsize
        storage = PickledStorage(key, count, nbytes, location == "cpu")
        if self.by_key.setdefault(key, storage).nbytes != storage.nbytes:
            raise FormatError(f"its pickle gives the storage {quoted(key)} two sizes")
        match rest:
            case [] | [None]:
                return self.by_key[key], dtype, 0, count
            # Before PyTorch 1.0, a storage could be a part of another.
            case [(_, int(first), int(length))] if first >= 0:
                return self.by_key[key], dtype, first, length
        raise ValueError


def checked_for_autograd(tensor: PickledTensor) -> PickledTensor:
    """Return the tensor, or raise ValueError if it needs a gradient but its dtype has none."""
    if tensor.requires_grad and not tensor.torch_dtype.startswith(("float", "bfloat", "complex")):
        raise ValueError
    return tensor


def packed_view(
    offset: Any, shape: tuple[int, ...], strides: Any, per_byte: int
) -> tuple[tuple[int], tuple[int]]:
    """Return the shape and strides of the bytes of a quantized tensor with several in each."""
    if offset != 0 or strides != contiguous_steps(shape):
        raise ValueError
    return (-(-math.prod(shape) // per_byte),), (1,)


def _view(
    storage: PickledStorage, dtype: str, first: int, lengths: Any, steps: Any
) -> PickledTensor:
    shape, strides = checked_shape(items_of(lengths)), items_of(steps)
    if len(strides) != len(shape) or not {int}.issuperset(map(type, strides)):
        raise ValueError
    layout, span_bytes = _layout_of(dtype, shape, tuple(strides))
    if offset := first * layout.dtype.itemsize:
        layout = layout._replace(offset=offset if span_bytes else min(offset, storage.nbytes))
    if layout.offset + span_bytes > storage.nbytes:
        raise FormatError(
            f"a tensor of the shape {shape} reaches beyond the {storage.nbytes} bytes of its "
            f"storage {quoted(storage.key)}"
        )
    return PickledTensor(storage, layout, dtype)


def items_of(value: Any) -> Any:
    """Return the items of a `torch.Size`, or any other value as it is."""
    is_size = type(value) is Call and value.function == "torch.Size"
    return value.arguments[0] if is_size else value


@functools.lru_cache(256)  # A model has many tensors, of few shapes.
def _layout_of(
    dtype: str, shape: tuple[int, ...], steps: tuple[int, ...]
) -> tuple[TensorLayout, int]:
    """Return a view's layout at the offset 0, and how far its elements reach."""
    stored, packed = _stored_as(dtype)
    if not all(0 <= step <= MAX_LENGTH // 32 for step in steps):
        raise ValueError
    layout = TensorLayout(shape, stored, 0, packed=packed)
    if steps != contiguous_steps(shape):
        layout = layout._replace(view_strides=tuple(step * stored.itemsize for step in steps))
    return layout, layout.span_bytes


def contiguous_steps(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides in elements that PyTorch gives a new tensor."""
    return tuple(math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))


def itemsize_of(dtype: str) -> int:
    # Looking up a dtype of 8 bits would take a slow import.
    return 1 if dtype.startswith("float8") else _stored_as(dtype)[0].itemsize


@functools.cache
def _stored_as(dtype: str) -> tuple[np.dtype[Any], str | None]:
    name, packed = PACKED_DTYPES.get(dtype) or (INTEGERS_OF_QUANTIZED.get(dtype, dtype), None)
    return dtype_named(name), packed


def _with_lazy_bits(layout: TensorLayout, bits: Any) -> TensorLayout:
    """Apply the dict in which PyTorch notes that it has put off a conjugation or a negation."""
    if type(bits) is not Call or bits.function != DICT or len(items := bits.items or []) > 4:
        raise ValueError
    names = [name for name, is_set in zip(items[::2], items[1::2], strict=True) if is_set is True]
    if any(type(name) is not str or name not in ("conj", "neg") for name in names):
        raise ValueError
    if names and (layout.packed or layout.dtype.kind not in ("c" if "conj" in names else "cfV")):
        raise FormatError(
            f"a tensor of {layout.packed or layout.dtype} is a lazy {names[0]}() view"
        )
    return layout._replace(is_conjugated="conj" in names, is_negated="neg" in names)
