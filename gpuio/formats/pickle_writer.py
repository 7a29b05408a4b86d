"""Writes the pickle of a state as `torch.save` would, in the protocol 2. It needs no PyTorch.

The pickle uses only what `torch.load` accepts with `weights_only=True`. `PickleDraft` takes the
state apart within the application's call, and leaves a hole for each tensor. Those are filled
later, once it is known which tensors share a storage.
"""

import collections
import functools
import math
import struct
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpuio._runtime.gil import clear_paced, paced, share_gil
from gpuio.formats import _torch_tensors as dense
from gpuio.formats import torch_values
from gpuio.formats._collisions import CollisionBudget
from gpuio.formats._errors import quoted
from gpuio.formats._format import ONLY_ARRAY
from gpuio.formats._pickle import MAX_INSTRUCTIONS
from gpuio.formats._torch_objects import is_torch_tensor
from gpuio.formats.state import COLLIDING_KEYS, MAX_STATE_DEPTH, is_module_metadata, is_tensor

# The instructions have the names that Python's module `pickletools` documents.
_START, _STOP = b"\x80\x02", b"."
_MARK, _TUPLE, _REDUCE, _BUILD, _BINPERSID = b"(", b"t", b"R", b"b", b"Q"
_EMPTY_TUPLE, _EMPTY_LIST, _EMPTY_DICT, _APPENDS, _SETITEMS = b")", b"]", b"}", b"e", b"u"
_BINPUT, _LONG_BINPUT, _BINGET, _LONG_BINGET = b"q", b"r", b"h", b"j"
_CONSTANTS = {None: b"N", True: b"\x88", False: b"\x89"}

_MAX_INTEGER_BYTES = 255
"""`torch.load` reads no longer one with `weights_only=True`."""
_INSTRUCTIONS_PER_CONTAINER, _INSTRUCTIONS_PER_OBJECT = 6, 32
"""These bound the instructions of a value that is no number or text. An axis adds two."""
_ORDERED_DICT = "collections.OrderedDict"
_MAPPING_CLASSES = {
    collections.OrderedDict: _ORDERED_DICT,
    collections.Counter: "collections.Counter",
}


class TensorHole(NamedTuple):
    """The place of a dense tensor in a pickle."""

    row: int
    """Its index in `PickleDraft.tensors`."""
    requires_grad: bool = False
    is_parameter: bool = False
    torch_dtype: str | None = None
    """The dtype to store, if the row holds only its bits."""
    shape: tuple[int, ...] | None = None
    """For a quantized tensor, its own shape. The hole is then only the start of its arguments."""


class StoredView(NamedTuple):
    """Where a tensor is in a storage. The offset, the length and the strides count elements."""

    torch_dtype: str
    key: int
    location: str
    """The storage's device, such as "cpu" or "cuda:0"."""
    length: int
    """The storage's length."""
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class PickleDraft:
    """A state's tensors, and the instructions for all else. It raises TypeError or ValueError."""

    def __init__(self, state: object) -> None:
        self.names: list[str] = []
        self.tensors: list[Any] = []
        """Each tensor once, by row. Its name is for errors."""
        self.rows_of_bits: list[int] = []
        """The rows that hold only the bits of a tensor of another dtype, such as qint8."""
        self.nbytes = 0
        """About how many bytes the pickle has, without the tensors."""
        self._parts: list[bytearray | int | TensorHole] = []
        """Finished instructions, and the holes between them. A plain tensor's is just its row."""
        self._data = bytearray(_START)
        self._row_of: dict[int, int] = {}
        self._tensor_types: set[type] = set()
        self._path: list[object] = []
        self._instructions = 0
        self._collisions = CollisionBudget()
        self._write(state)
        self._data += _STOP
        self._end_part()
        self._row_of = {}

    def finish(self, view_of: Callable[[int], StoredView]) -> bytes:
        """Return the pickle, given a function that says where each row is stored. Call it once."""
        data, writer = bytearray(), _TensorWriter()
        for part in paced(self._parts):
            if not isinstance(part, bytearray):
                hole = TensorHole(part) if isinstance(part, int) else part
                data += writer.tensor(hole, view_of(hole.row))
            else:
                data += part
        clear_paced(self._parts)
        writer.free()
        return bytes(data)

    def _end_part(self) -> None:
        self._parts.append(self._data)
        self.nbytes += len(self._data)
        self._data = bytearray()

    def _count(self, instructions: int) -> None:
        self._instructions += instructions
        if self._instructions > MAX_INSTRUCTIONS:
            raise ValueError("the state has too many values for a pickle: keep them as tensors")

    def _write(self, value: Any) -> None:
        if (kind := type(value)) is str or kind is int or kind is float or value is None:
            self._data += _scalar(value)
        elif kind in self._tensor_types or (kind is not dict and is_tensor(value)):
            self._write_tensor(value)
        elif isinstance(value, Mapping):
            self._write_mapping(value)
        elif isinstance(value, list):
            self._write_items(_EMPTY_LIST + _MARK, enumerate(value), len(value), _APPENDS)
        elif isinstance(value, np.bool_ | np.number) and value.dtype.kind != "m":
            self._write_other(value.item())
        else:
            self._write_other(value)

    def _write_items(
        self, opening: bytes, items: Iterable[tuple[Any, Any]], count: int, closing: bytes
    ) -> None:
        """Write the items of a container, each of which comes with its key or its index."""
        if len(self._path) == MAX_STATE_DEPTH and count:
            raise ValueError(
                f"the state holds itself, or is more than {MAX_STATE_DEPTH} levels deep"
            )
        has_keys = closing == _SETITEMS
        self._count(_INSTRUCTIONS_PER_CONTAINER + count * (1 + has_keys))
        self._data += opening
        self._path.append(None)
        for self._path[-1], item in items:
            if has_keys:
                self._write(self._path[-1])
            self._write(item)
        self._path.pop()
        self._data += closing
        share_gil()

    def _write_mapping(self, mapping: Mapping[Any, Any]) -> None:
        self._check_keys(mapping)
        # Other libraries' mappings have a `_metadata` too, but not one of this form.
        metadata = getattr(mapping, "__dict__", {}).get("_metadata")
        has_metadata = is_module_metadata(metadata)
        name = _ORDERED_DICT if has_metadata else _MAPPING_CLASSES.get(type(mapping))
        opening = _global(name) + _EMPTY_TUPLE + _REDUCE if name else _EMPTY_DICT
        self._write_items(opening + _MARK, mapping.items(), len(mapping), _SETITEMS)
        if has_metadata:
            self._write_mapping({"_metadata": metadata})
            self._data += _BUILD

    def _check_keys(self, keys: Any) -> None:
        if not self._collisions.admits(list(keys)):
            raise ValueError(f"{self._where()} has {COLLIDING_KEYS}: use text for its keys")

    def _write_other(self, value: Any) -> None:
        if parts := torch_values.take_apart(value):
            self._write_torch_value(value, parts.kind)
        elif isinstance(value, tuple) and not hasattr(value, "_fields"):
            self._write_items(_MARK, enumerate(value), len(value), _TUPLE)
        elif isinstance(value, str | int | float):
            self._data += _scalar(value)
        elif isinstance(value, set):
            self._check_keys(value)
            self._data += _global("builtins.set") + _MARK
            self._write(list(value))
            self._data += _TUPLE + _REDUCE
        elif isinstance(value, bytes | bytearray):
            encoded = _call("_codecs.encode", _scalar(value.decode("latin1")), _scalar("latin1"))
            self._add(encoded if isinstance(value, bytes) else _call("builtins.bytearray", encoded))
        elif isinstance(value, complex):
            self._add(_call("builtins.complex", _scalar(value.real), _scalar(value.imag)))
        else:
            raise self._refusal(f"is of the type {type(value).__name__}")

    def _write_torch_value(self, value: Any, kind: str) -> None:
        name = str(value).removeprefix("torch.")
        if kind == "torch_size":
            self._count(len(value))
            self._add(_size(value))
        elif kind == "torch_device":
            self._add(_call("torch.device", _scalar(name)))
        elif type(value).__name__ == "layout":
            self._add(_layout(name))
        elif name in dense.DTYPES or type(value).__name__ == "qscheme":
            self._add(_global(f"torch.{name}"))
        else:
            raise self._refusal(f"is {value}")

    def _add(self, instructions: bytes) -> None:
        self._count(_INSTRUCTIONS_PER_OBJECT)
        self._data += instructions

    def _write_tensor(self, tensor: Any) -> None:
        if not is_torch_tensor(tensor):
            self._add_hole(tensor)
            return
        self._tensor_types.add(type(tensor))
        is_parameter = isinstance(tensor, sys.modules["torch"].nn.Parameter)
        requires_grad = tensor.requires_grad
        parts = torch_values.take_tensor_apart(tensor)
        if parts and parts.kind == "torch_bits":
            dtype, bits = parts.parts.values()
            self._add_hole(bits, requires_grad, is_parameter, dtype)
        elif not (parts or tensor.is_meta or tensor.is_nested):
            self._add_hole(tensor, requires_grad, is_parameter)
        elif is_parameter:
            self._add(_global("torch._utils._rebuild_parameter") + _MARK)
            self._write_tensor(tensor.data)
            self._add(_scalar(requires_grad) + _NO_HOOKS + _TUPLE + _REDUCE)
        elif parts and parts.kind == "sparse":
            self._write_sparse(requires_grad, **parts.parts)
        elif parts:
            self._write_quantized(str(tensor.qscheme()), **parts.parts)
        elif tensor.is_meta:
            self._count(2 * tensor.dim())
            arguments = _global(str(tensor.dtype)), _ints(tensor.shape), _ints(tensor.stride())
            function = "torch._utils._rebuild_meta_tensor_no_storage"
            self._add(_call(function, *arguments, _scalar(requires_grad)))
        else:
            self._write_nested(tensor.detach())

    def _write_sparse(
        self,
        requires_grad: bool,
        layout: str,
        shape: list[int],
        is_coalesced: bool,
        values: Any,
        **indices: Any,
    ) -> None:
        if requires_grad and layout != "sparse_coo":  # PyTorch keeps it only for these.
            values = values.detach().requires_grad_()
        self._add(_global("torch._utils._rebuild_sparse_tensor") + _MARK + _layout(layout) + _MARK)
        for part in (*indices.values(), values):
            self._write_tensor(part)
        flag = _scalar(is_coalesced) if layout == "sparse_coo" else b""
        self._add(_size(shape) + flag + _TUPLE + _TUPLE + _REDUCE)

    def _write_quantized(
        self, scheme: str, dtype: str, shape: list[int], integers: Any, axis: int | None, **by: Any
    ) -> None:
        """`by` has the scale and the zero point, or with an axis, a tensor of each."""
        self._add(_global("torch._utils._rebuild_qtensor") + _MARK)
        self._add_hole(integers, torch_dtype=dtype, shape=tuple(shape))
        # PyTorch too writes this scheme for zero points that are floats.
        self._add(_MARK + _global(scheme.removesuffix("_float_qparams")))
        for each in (*by.values(), *(() if axis is None else (axis,))):
            self._write(each)
        self._add(_TUPLE + _scalar(False) + _NO_HOOKS + _TUPLE + _REDUCE)

    def _write_nested(self, tensor: Any) -> None:
        if str(tensor.layout) != "torch.strided":
            raise self._refusal("is a jagged nested tensor")
        self._add(_global("torch._utils._rebuild_nested_tensor") + _MARK)
        tables = ("_nested_tensor_size", "_nested_tensor_strides", "_nested_tensor_storage_offsets")
        for method in ("values", *tables):
            self._write_tensor(getattr(tensor, method)())
        self._add(_TUPLE + _REDUCE)

    def _add_hole(self, tensor: Any, *flags: Any, **fields: Any) -> None:
        """The arguments after the tensor are those of `TensorHole`."""
        self._count(_INSTRUCTIONS_PER_OBJECT + 2 * len(getattr(tensor, "shape", ())))
        if (row := self._row_of.setdefault(id(tensor), len(self.tensors))) == len(self.tensors):
            self.names.append(".".join(map(str, self._path)) if self._path else ONLY_ARRAY)
            self.tensors.append(tensor)
        self._end_part()
        hole = TensorHole(row, *flags, **fields)
        if hole.torch_dtype:
            self.rows_of_bits.append(row)
        self._parts.append(hole if any(hole[1:]) else row)

    def _refusal(self, what: str) -> TypeError:
        return TypeError(
            f"{self._where()} {what}, which torch.load(weights_only=True) would not read: "
            "convert it to plain values, or save as .safetensors"
        )

    def _where(self) -> str:
        return "state" + "".join(f"[{quoted(key)}]" for key in self._path)


def torch_dtype_of(dtype_name: str, packed: str | None) -> str | None:
    """Return PyTorch's name for the dtype of a tensor that is being saved, if it has one."""
    if packed:
        return next((name for name, each in dense.PACKED_DTYPES.items() if each[1] == packed), None)
    is_known = dtype_name in dense.DTYPES and dtype_name not in dense.PACKED_DTYPES
    return dtype_name if is_known else None


def pickle_of_tensor(torch_dtype: str, shape: tuple[int, ...], location: str = "cpu") -> bytes:
    """Return the pickle of one contiguous tensor, which is all of the storage "0"."""
    steps = dense.contiguous_steps(shape)
    view = StoredView(torch_dtype, 0, location, math.prod(shape), 0, shape, steps)
    return _START + _TensorWriter().tensor(TensorHole(0), view) + _STOP


class _TensorWriter:
    """Writes the tensors of one pickle. What they have in common is written once, and memoized."""

    def __init__(self) -> None:
        self._getters: dict[object, bytes] = {}
        """For each value in the memo, the instruction that gets it."""

    def tensor(self, hole: TensorHole, view: StoredView) -> bytes:
        if getter := self._getters.get(hole):  # The state has this object in several places.
            return getter
        dtype = hole.torch_dtype or view.torch_dtype
        if hole.shape is not None:
            if hole.shape != view.shape:  # Each byte holds several elements.
                view = view._replace(shape=hole.shape, strides=dense.contiguous_steps(hole.shape))
            return self._view(dtype, view)
        # The memo's indices must rise, so each part is made in the order in which it is written.
        data = self._global("torch._utils._rebuild_parameter") + _MARK if hole.is_parameter else b""
        is_typed = dtype in dense.STORAGE_KINDS
        data += self._global(dense.REBUILD_V2 if is_typed else dense.REBUILD_V3) + _MARK
        data += self._view(dtype, view) + _scalar(hole.requires_grad and not hole.is_parameter)
        data += self._global(_ORDERED_DICT) + _EMPTY_TUPLE + _REDUCE  # These are its hooks.
        data += (b"" if is_typed else self._global(f"torch.{dtype}")) + _TUPLE + _REDUCE
        if hole.is_parameter:
            data += _scalar(hole.requires_grad) + self._global(_ORDERED_DICT)
            data += _EMPTY_TUPLE + _REDUCE + _TUPLE + _REDUCE
        return data + self._put(hole)

    def free(self) -> None:
        clear_paced(self._getters)

    def _view(self, dtype: str, view: StoredView) -> bytes:
        """Return the instructions for a storage, an offset, a shape and strides."""
        if kind := dense.STORAGE_KINDS.get(dtype):
            storage_class, length = f"torch.{kind}Storage", view.length
        else:
            storage_class, length = dense.UNTYPED_STORAGE, view.length * dense.itemsize_of(dtype)
        reference = self._text("storage") + self._global(storage_class) + _scalar(str(view.key))
        reference += self._text(view.location) + _scalar(length)
        position = _scalar(view.offset) + _ints(view.shape) + _ints(view.strides)
        return _MARK + reference + _TUPLE + _BINPERSID + position

    def _global(self, name: str) -> bytes:
        return self._getters.get(name) or _global(name) + self._put(name)

    def _text(self, text: str) -> bytes:
        return self._getters.get(text) or _scalar(text) + self._put(text)

    def _put(self, key: object) -> bytes:
        """Return the instruction that puts the last value in the memo."""
        index = len(self._getters)
        put, get = (_BINPUT, _BINGET) if index < 256 else (_LONG_BINPUT, _LONG_BINGET)
        argument = index.to_bytes(1 if index < 256 else 4, "little")
        self._getters[key] = get + argument
        return put + argument


def _scalar(value: str | float | None) -> bytes:
    """Return the instruction for text, a number or None. A subclass is written as its base."""
    if isinstance(value, str):
        data = str.encode(value, "utf-8", "surrogatepass")
        return struct.pack("<cI", b"X", len(data)) + data  # BINUNICODE
    if value is None or isinstance(value, bool):
        return _CONSTANTS[value]
    if isinstance(value, float):
        return struct.pack(">cd", b"G", value)  # BINFLOAT
    if 0 <= value < 256:
        return struct.pack("<cB", b"K", value)  # BININT1
    if -(2**31) <= value < 2**31:
        return struct.pack("<ci", b"J", value)  # BININT
    if (nbytes := value.bit_length() // 8 + 1) > _MAX_INTEGER_BYTES:
        raise ValueError(f"an integer has {nbytes} bytes, and the limit is {_MAX_INTEGER_BYTES}")
    return bytes([0x8A, nbytes]) + value.to_bytes(nbytes, "little", signed=True)  # LONG1


def _global(name: str) -> bytes:
    module, _, attribute = name.rpartition(".")
    return f"c{module}\n{attribute}\n".encode()


def _call(function: str, *arguments: bytes) -> bytes:
    return _global(function) + _MARK + b"".join(arguments) + _TUPLE + _REDUCE


@functools.lru_cache(256)  # A model has many tensors, of few shapes.
def _ints(values: tuple[int, ...]) -> bytes:
    return _MARK + b"".join(map(_scalar, values)) + _TUPLE


def _size(lengths: Iterable[int]) -> bytes:
    return _call("torch.Size", _ints(tuple(lengths)))


def _layout(name: str) -> bytes:
    return _call("torch.serialization._get_layout", _scalar(f"torch.{name}"))


_NO_HOOKS = _global(_ORDERED_DICT) + _EMPTY_TUPLE + _REDUCE
