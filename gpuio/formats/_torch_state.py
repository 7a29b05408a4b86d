"""Turns the parsed pickle of a `torch.save` into a tree of nested state, and tensors by name.

`ALLOWED_GLOBALS` has all the globals that a file may use: those that `torch.load` accepts with
`weights_only=True`, and those of NumPy's numbers and arrays. None is looked up by its name. Each
stands for a method here, which checks the arguments and makes the value itself.
"""

import collections
import functools
import io
import math
from collections.abc import Callable
from typing import Any

from gpuio._base.errors import FormatError
from gpuio._runtime.gil import ITEMS_PER_SLICE, clear_paced, paced, share_gil
from gpuio.formats import _pickled_numpy, _torch_objects, torch_values
from gpuio.formats import _torch_tensors as dense
from gpuio.formats._collisions import CollisionBudget
from gpuio.formats._errors import quoted
from gpuio.formats._format import ONLY_ARRAY
from gpuio.formats._pickle import (
    DICT,
    FROZENSET,
    MAX_ARGUMENTS,
    MAX_INSTRUCTIONS,
    PERSISTENT_ID,
    SET,
    Call,
    Global,
)
from gpuio.formats._tensor_layout import checked_shape
from gpuio.formats._torch_tensors import PickledStorages, PickledTensor
from gpuio.formats.state import COLLIDING_KEYS, MAX_STATE_DEPTH
from gpuio.formats.trees import Composed, Origin, Tree, composed_bytes, placeholder

SPARE_WORK, WORK_PER_BYTE = 1_000_000, 2
"""A pickle can use one value many times. So the work of decoding it has a limit, which grows with
its size. A value takes one unit, and so do `BYTES_PER_WORK` bytes that are copied."""
BYTES_PER_WORK, WORK_PER_TENSOR = 32, 16
SPARE_PART_BYTES, PART_BYTES_PER_STORED_BYTE = 16 << 20, 64
"""A load checks or copies the parts of sparse, quantized and nested tensors. Those are views, which
can repeat a storage's bytes without end. So their total size has a limit too."""

_PLAIN_TYPES = frozenset((str, int, float, bool, type(None)))
_MAPPINGS = {
    DICT: dict,
    "collections.OrderedDict": collections.OrderedDict,
    "collections.Counter": collections.Counter,
}
_PARAMETER = "torch.nn.parameter.Parameter"
_QUANTIZATION_SCHEMES = [
    *(f"per_{unit}_{kind}" for unit in ("tensor", "channel") for kind in ("affine", "symmetric")),
    "per_channel_affine_float_qparams",
]
_CONSTANTS = frozenset(f"torch.{name}" for name in (*dense.DTYPES, *_QUANTIZATION_SCHEMES))
_OLD_TENSOR_CLASSES = [
    f"{module}.{kind}Tensor"
    for module in ("torch", "torch.cuda")
    for kind in ("", *dense.STORAGE_KINDS.values())
]
_SPARSE_INDICES = {
    "sparse_coo": ("indices",),
    **dict.fromkeys(("sparse_csr", "sparse_bsr"), ("crow_indices", "col_indices")),
    **dict.fromkeys(("sparse_csc", "sparse_bsc"), ("ccol_indices", "row_indices")),
}
_ELEMENTS_PER_BYTE = {"quint4x2": 2, "quint2x4": 4}
_ON_HOST = Origin(None, on_host=True)
_PART, _PART_ON_HOST = (Origin("torch", on_host, is_required=True) for on_host in (False, True))


class PickledState:
    """The state in one pickle. The constructor raises FormatError if that is not understood."""

    def __init__(self, top: Any, pickle_bytes: int) -> None:
        self.tensors: dict[str, PickledTensor] = {}
        """Each tensor by its name, which is its path joined with dots. An object that the state
        has in several places has a name for each."""
        self._storages = PickledStorages()
        self.storages = self._storages.by_key
        self._origins: dict[str, Origin] = {}
        self._long_containers: list[Any] = []
        self._path: list[Any] = []
        self._depth = self._deepest = 0
        self._is_in_key = False
        """Whether the value will be hashed, which goes through its parts wherever they occur."""
        self._nodes: dict[int, tuple[Any, int, Any]] = {}
        """By its id, each value with no tensor that has been decoded: its node, how many levels
        that has, and the value itself, which keeps the id in use."""
        self._dense: dict[int, tuple[PickledTensor, Any]] = {}
        """The same for tensors."""
        self._last_suffix = collections.Counter[str]()
        self._collisions = CollisionBudget()
        self._work_left = min(SPARE_WORK + WORK_PER_BYTE * pickle_bytes, MAX_INSTRUCTIONS)
        self._part_bytes = 0
        node = self._node(top)
        stored_bytes = sum(storage.nbytes for storage in paced(self.storages.values()))
        if self._part_bytes > SPARE_PART_BYTES + PART_BYTES_PER_STORED_BYTE * stored_bytes:
            raise FormatError(
                "its sparse, quantized or nested tensors use the same bytes so often that it "
                "would take very long to load"
            )
        if not all(storage.is_on_host for storage in paced(self.storages.values())):
            for name, tensor in paced(self.tensors.items()):
                if tensor.storage.is_on_host:
                    self._origins[name] = _PART_ON_HOST if name in self._origins else _ON_HOST
        self.tree = Tree(node, self._origins, self._long_containers)

    def free(self) -> None:
        """Drop all but the tree, a few objects at a time."""
        for each in (self._dense, self._nodes, self.tensors, self.storages):
            clear_paced(each)

    def _node(self, value: Any) -> Any:
        """Return the tree's node for any value of the pickle."""
        if type(value) in _PLAIN_TYPES:
            self._charge(1 + (_work_of_key(value) if self._is_in_key else 0))
            return value
        if not self._is_in_key and (known := self._nodes.get(id(value))):
            self._charge(1)
            self._reach(self._depth + known[1])
            return known[0]
        tensor_count, deepest_before = len(self.tensors), self._deepest
        self._depth = self._deepest = self._depth + 1
        self._reach(self._depth)
        self._charge(1)
        node = self._new_node(value)
        self._depth -= 1
        if len(self.tensors) == tensor_count:
            self._nodes[id(value)] = node, self._deepest - self._depth, value
        self._deepest = max(self._deepest, deepest_before)
        share_gil()
        return node

    def _new_node(self, value: Any) -> Any:
        if type(value) is Call:
            try:
                if len(value.arguments) > MAX_ARGUMENTS:
                    raise ValueError
                if tensor := self._dense_tensor(value):
                    return self._placeholder(tensor)
                return _DECODERS[value.function](self, value)
            except FormatError:
                raise
            except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
                raise FormatError(
                    f"its pickle uses {value.function} in a way that gpuio does not understand, "
                    f"at {quoted(self._name())}"
                ) from None
        if type(value) is list:
            return self._noted([self._at(i, item) for i, item in enumerate(paced(value))])
        if type(value) is tuple:
            return tuple(self._at(i, item) for i, item in enumerate(paced(value)))
        if type(value) is not Global:
            return composed_bytes(value) if type(value) is bytes else Composed(lambda: value)
        if value.name not in _CONSTANTS:
            raise FormatError(
                f"its state holds {value.name} itself at {quoted(self._name())}, and gpuio "
                "gives no classes or functions"
            )
        return Composed(torch_values.constant, [value.name.removeprefix("torch.")])

    def _at(self, key: Any, value: Any) -> Any:
        """Return the node for a value that a container has under a key."""
        self._path.append(key)
        node = self._node(value)
        self._path.pop()
        return node

    def _key(self, value: Any) -> Any:
        was_in_key, self._is_in_key = self._is_in_key, True
        node = self._node(value)
        self._is_in_key = was_in_key
        return node

    def _noted(self, container: Any) -> Any:
        if len(container) > ITEMS_PER_SLICE:
            self._long_containers.append(container)
        return container

    def _charge(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
            raise FormatError(
                "its pickle uses the same values so often that it would take very long to load"
            )

    def _reach(self, depth: int) -> None:
        self._deepest = max(self._deepest, depth)
        if depth > MAX_STATE_DEPTH + 1:
            raise FormatError(
                f"its state holds itself, or is more than {MAX_STATE_DEPTH} levels deep"
            )

    def _name(self) -> str:
        """Return the current path, joined with dots. Its keys have been charged for as keys."""
        return ".".join(map(str, self._path)) if self._path else ONLY_ARRAY

    def _placeholder(self, tensor: PickledTensor, origin: Origin | None = None) -> bytes:
        name = joined = self._name()
        self._charge(WORK_PER_TENSOR + len(name) // BYTES_PER_WORK)
        while name in self.tensors:
            self._last_suffix[joined] += 1
            name = f"{joined}~{self._last_suffix[joined]}"
        self.tensors[name] = tensor
        if origin:
            self._origins[name] = origin
        return placeholder(name)

    def _part(
        self, key: str, value: Any, origin: Origin = _PART, is_passed_on: bool = False
    ) -> bytes:
        """Name a dense tensor that is a part of another, as the indices of a sparse one are.

        With `is_passed_on`, a load neither looks at its elements nor copies them.
        """
        tensor = value if type(value) is PickledTensor else self._dense_tensor(value)
        if not tensor:
            raise ValueError
        if not is_passed_on:  # Even a table with no columns is gone through row by row.
            lengths = (length or 1 for length in tensor.layout.shape)
            self._part_bytes += math.prod(lengths) * tensor.layout.dtype.itemsize
        self._path.append(key)
        node = self._placeholder(tensor, origin)
        self._path.pop()
        return node

    def _dense_tensor(self, value: Any) -> PickledTensor | None:
        """Return the tensor that a value is, if it is a dense one that has no attributes."""
        if known := self._dense.get(id(value)):
            return known[0]
        if type(value) is not Call or value.function not in dense.REBUILDERS:
            return None
        tensor = self._storages.rebuilt(value)
        self._dense[id(value)] = tensor, value
        return tensor

    def _mapping(self, call: Call) -> Any:
        items: list[Any] = []
        for given in call.arguments:  # A Counter gives a dict, and Python 2 a list of pairs.
            pairs = [given.items or []] if type(given) is Call else given
            for pair in paced(pairs):
                self._charge(1 + len(pair))
                items += pair
        items += call.items or ()
        keys = [self._key(key) for key in paced(items[::2])]
        has_plain_keys = all(map(_is_plain, paced(keys)))
        labels = keys if has_plain_keys else map(_label_of, items[::2], keys, range(len(keys)))
        values = [self._at(*pair) for pair in paced(zip(labels, items[1::2], strict=True))]
        make = functools.partial(_mapping_of, _MAPPINGS[call.function], self._collisions)
        attributes = None if call.state is None else self._attributes(call.state)
        if has_plain_keys and not (attributes and self._has_nodes_to_build(attributes)):
            return self._noted(make(keys, values, attributes))
        return Composed(make, [keys, values, attributes])

    def _attributes(self, value: Any) -> Any:
        """Return the node for an object's dict of attributes, which is copied for each object."""
        if value.function != DICT or value.arguments:
            raise ValueError
        self._charge(len(value.items or ()))
        return self._node(value)

    def _has_nodes_to_build(self, node: Any) -> bool:
        """Return whether a node is not yet its own value."""
        stack = [node]
        while stack:
            if type(node := stack.pop()) in (bytes, Composed):
                return True
            if isinstance(node, dict | list | tuple):
                self._charge(len(node))
                stack += node.values() if isinstance(node, dict) else node
                share_gil()
        return False

    def _set(self, call: Call) -> Composed:
        (given,) = call.arguments or ([],)
        items = [self._key(item) for item in paced([*given, *(call.items or ())])]
        kind = set if call.function == SET else frozenset
        return Composed(functools.partial(_set_of, kind, self._collisions), [items])

    def _bytes_in(self, value: Any) -> bytes:
        """Return the bytes that a value is. The protocol 2 has them as a call, with text."""
        if type(value) is Call and value.function == "_codecs.encode":
            text, encoding = value.arguments
            if encoding != "latin1":
                raise ValueError
            value = text.encode("latin1")
        elif type(value) is Call and (value.function, value.arguments) == ("builtins.bytes", ()):
            value = b""
        elif type(value) is str:  # Python 2 wrote these bytes, and they happen to be valid text.
            value = value.encode()
        elif type(value) not in (bytes, bytearray):
            raise ValueError
        self._charge(len(value) // BYTES_PER_WORK)
        return bytes(value)

    def _bytes(self, call: Call) -> Composed:
        return composed_bytes(self._bytes_in(call))

    def _bytearray(self, call: Call) -> Composed:
        (given,) = call.arguments or (b"",)
        return Composed(bytearray, [composed_bytes(self._bytes_in(given))])

    def _bytes_io(self, call: Call) -> Composed:
        content, position, _ = call.state
        file = io.BytesIO(self._bytes_in(content))
        file.seek(position)
        return Composed(lambda: file)

    def _complex(self, call: Call) -> complex:
        real, imaginary = call.arguments
        return complex(real, imaginary)

    def _numpy(self, call: Call) -> Any:
        return _pickled_numpy.value_of(call, self._bytes_in)

    def _size(self, call: Call) -> Composed:
        (lengths,) = call.arguments
        self._charge(len(lengths))
        if not all(type(n) is int and n.bit_length() < 64 for n in paced(lengths)):
            raise ValueError
        return Composed(torch_values.size, [list(lengths)])

    def _device(self, call: Call) -> Composed:
        match call.arguments:
            case (str(kind),):
                kind, _, index = kind[:100].partition(":")
                return Composed(torch_values.device, [kind, int(index) if index else None])
            case str(kind), int(index):
                return Composed(torch_values.device, [kind, index])
        raise ValueError

    def _layout(self, call: Call) -> Composed:
        return Composed(torch_values.constant, [_layout_name(call)])

    def _storage(self, call: Call) -> Composed:
        is_typed = call.arguments[1] != Global(dense.UNTYPED_STORAGE)
        whole = self._placeholder(self._storages.whole(call))
        return Composed(_torch_objects.storage_of, [whole, is_typed], wraps_tensor=True)

    def _parameter(self, call: Call) -> Any:
        """Decode `Parameter(tensor, requires_grad)`, and the functions that stand for that."""
        data, *rest = call.arguments
        requires_grad = rest[0] is True if rest else True
        if call.state is not None:  # PyTorch 0.4 has it in the state.
            requires_grad = call.state[0 if len(call.state) == 3 else 3] is True
        if not (known := self._dense.get(id(call))) and (tensor := self._dense_tensor(data)):
            tensor = tensor._replace(is_parameter=True, requires_grad=requires_grad)
            known = self._dense[id(call)] = dense.checked_for_autograd(tensor), call
        if known:
            node: Any = self._placeholder(known[0])
        else:
            node = Composed(torch_values.parameter, [self._node(data), requires_grad], True)
        return self._with_attributes(node, rest[2] if len(rest) > 2 else None)

    def _tensor_with_attributes(self, call: Call) -> Any:
        function, kind, arguments, attributes = call.arguments
        if kind != Global("torch.Tensor") or type(arguments) is not tuple:
            raise ValueError
        return self._with_attributes(self._node(Call(function.name, arguments)), attributes)

    def _with_attributes(self, node: Any, attributes: Any) -> Any:
        if attributes is None:
            return node
        parts = [node, self._attributes(attributes)]
        return Composed(_torch_objects.with_attributes, parts, wraps_tensor=True)

    def _old_tensor(self, call: Call) -> bytes:
        """Decode a tensor of PyTorch 0.1, which is made empty and then given its storage."""
        reference, offset, shape, strides = call.state
        return self._placeholder(self._storages.view(reference, offset, shape, strides))

    def _from_other_device(self, call: Call) -> Any:
        """Decode a tensor of a device such as a TPU, which was copied to the host for the save."""
        data, dtype, _, requires_grad = call.arguments
        if tensor := self._dense_tensor(data):
            if tensor.torch_dtype != dense.dtype_name(dtype):
                raise ValueError
            tensor = tensor._replace(requires_grad=requires_grad is True)
            return self._placeholder(dense.checked_for_autograd(tensor))
        parts = [self._numpy(data), dense.dtype_name(dtype), requires_grad is True]
        return Composed(_torch_objects.from_numpy, parts)

    def _sparse(self, call: Call) -> Composed:
        layout, data = call.arguments
        keys = _SPARSE_INDICES[name := _layout_name(layout)]
        values, shape, *is_coalesced = data[len(keys) : MAX_ARGUMENTS]
        lengths = list(checked_shape(dense.items_of(shape)))
        parts: list[Any] = [name, lengths, is_coalesced == [True]]
        indices = [self._part(key, each) for key, each in zip(keys, data, strict=False)]
        parts.append(self._part("values", values, is_passed_on=True))
        return Composed(torch_values.sparse, [*parts, *indices])

    def _quantized(self, call: Call) -> Composed:
        reference, offset, lengths, strides, quantizer, *_ = call.arguments
        scheme, scale, zero_point, *axis = quantizer[:MAX_ARGUMENTS]
        shape = checked_shape(dense.items_of(lengths))
        dtype = self._storages.whole(reference).torch_dtype
        if dtype not in dense.INTEGERS_OF_QUANTIZED or scheme.name not in _CONSTANTS:
            raise ValueError
        if per_byte := _ELEMENTS_PER_BYTE.get(dtype):
            lengths, strides = dense.packed_view(offset, shape, strides, per_byte)
        tensor = self._storages.view(reference, offset, lengths, strides)
        parts: list[Any] = [dtype, list(shape), self._part("integers", tensor)]
        if not axis:
            parts += *_numbers([scale, zero_point]), None
        elif type(scale) is list:  # PyTorch 1.3 wrote lists.
            self._charge(len(scale) + len(zero_point))
            columns = (_numbers(scale), "float64"), (_numbers(zero_point), "int64")
            parts += (Composed(_torch_objects.from_list, each) for each in columns)
        else:
            parts += self._part("scales", scale), self._part("zero_points", zero_point)
        return Composed(torch_values.quantized, parts + _numbers(axis[:1]))

    def _meta(self, call: Call) -> Composed:
        dtype, lengths, strides, requires_grad = call.arguments
        shapes = list(checked_shape(dense.items_of(lengths))), list(strides[:65])
        if not {int}.issuperset(map(type, shapes[1])):
            raise ValueError
        parts = [dense.dtype_name(dtype), *shapes, requires_grad is True]
        return Composed(_torch_objects.meta_tensor, parts)

    def _nested(self, call: Call) -> Composed:
        values, *tables = call.arguments
        keys = "sizes", "strides", "offsets"
        parts = [self._part("values", values)]
        parts += (self._part(*pair, _PART_ON_HOST) for pair in zip(keys, tables, strict=True))
        return Composed(_torch_objects.nested_tensor, parts)


_DECODERS: dict[str, Callable[[PickledState, Call], Any]] = {
    **dict.fromkeys(_MAPPINGS, PickledState._mapping),
    **dict.fromkeys((SET, FROZENSET), PickledState._set),
    **dict.fromkeys(("_codecs.encode", "builtins.bytes"), PickledState._bytes),
    "builtins.bytearray": PickledState._bytearray,
    "builtins.complex": PickledState._complex,
    "_io.BytesIO": PickledState._bytes_io,
    **dict.fromkeys(_pickled_numpy.GLOBALS, PickledState._numpy),
    "torch.Size": PickledState._size,
    "torch.device": PickledState._device,
    "torch.serialization._get_layout": PickledState._layout,
    PERSISTENT_ID: PickledState._storage,
    _PARAMETER: PickledState._parameter,
    "torch._utils._rebuild_parameter": PickledState._parameter,
    "torch._utils._rebuild_parameter_with_state": PickledState._parameter,
    "torch._tensor._rebuild_from_type_v2": PickledState._tensor_with_attributes,
    **dict.fromkeys(_OLD_TENSOR_CLASSES, PickledState._old_tensor),
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": PickledState._from_other_device,
    "torch._utils._rebuild_device_tensor_from_numpy": PickledState._from_other_device,
    "torch._utils._rebuild_xla_tensor": PickledState._from_other_device,
    "torch._utils._rebuild_sparse_tensor": PickledState._sparse,
    "torch._utils._rebuild_qtensor": PickledState._quantized,
    "torch._utils._rebuild_meta_tensor_no_storage": PickledState._meta,
    "torch._utils._rebuild_nested_tensor": PickledState._nested,
}
_WRAPPER = "torch._utils._rebuild_wrapper_subclass"
"""This is allowed only so that the refusal names what follows it: a subclass, such as DTensor."""
ALLOWED_GLOBALS = frozenset(
    (*_DECODERS, *dense.REBUILDERS, *dense.DTYPE_OF_STORAGE_CLASS, *_CONSTANTS, _WRAPPER)
)


def _layout_name(call: Call) -> str:
    (name,) = call.arguments
    name = name[:100].removeprefix("torch.")
    if name not in (*_SPARSE_INDICES, "strided", "jagged"):
        raise ValueError
    return str(name)


def _numbers(values: list[Any]) -> list[Any]:
    if not all(type(value) in (int, float) for value in paced(values)):
        raise ValueError
    return values


def _work_of_key(value: Any) -> int:
    """Return the work of hashing a plain value, and of writing it into the name of a tensor."""
    if type(value) is int:  # Its digits are slow to compute.
        return value.bit_length() // 32
    return len(value) // BYTES_PER_WORK if type(value) is str else 0


def _is_plain(node: Any) -> bool:
    """Return whether a key's node is the key itself."""
    if type(node) is tuple:
        return all(map(_is_plain, node))
    return type(node) not in (bytes, Composed)


def _label_of(value: Any, node: Any, index: int) -> Any:
    """Return what stands for a key in the names of tensors."""
    return node if _is_plain(node) else value.name if type(value) is Global else index


def _check_keys(keys: list[Any], collisions: CollisionBudget) -> None:
    try:
        for key in paced(keys):
            hash(key)
    except TypeError:
        raise FormatError("its pickle has a key that is mutable, such as a list") from None
    if not collisions.admits(keys):
        raise FormatError(f"its state has {COLLIDING_KEYS}")


def _mapping_of(
    kind: Any, collisions: CollisionBudget, keys: list[Any], values: list[Any], attributes: Any
) -> Any:
    _check_keys(keys, collisions)
    mapping = kind()
    for key, value in paced(zip(keys, values, strict=True)):
        mapping[key] = value
    return mapping if attributes is None else _torch_objects.with_attributes(mapping, attributes)


def _set_of(kind: Any, collisions: CollisionBudget, items: list[Any]) -> Any:
    _check_keys(items, collisions)
    return kind(paced(items))
