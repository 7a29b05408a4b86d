"""Nested state is stored as flat tensors, and a tree in the metadata of a safetensors file.

The tree is JSON under the key `gpuio.state`, which for shards is in the index. A plain state is
written in version 1, as `{"version": 1, "tree": node, "host": []}`. Any other is written in version
2. There `"host"` names the tensors that were on the host, `"framework"` is that of most tensors,
and `"others"` maps the remaining names to theirs. A later version is refused, though `names` still
loads its tensors.

| Node | Stands for |
|---|---|
| A JSON scalar | Itself |
| A JSON array | A list of nodes |
| `{"tensor": name}` | That tensor |
| `{"dict": [[key, value], ...]}` | A dict in that order. `"ordered_dict"`, `"counter"` are alike |
| `{"tuple": [nodes]}` | A tuple. From version 2, `"set"` and `"frozenset"` are alike |
| `{"float": "inf"}` | That, `"-inf"` or `"nan"` |
| `{"numpy": [dtype, hex]}` | A NumPy scalar and its bytes |
| `{"named_tuple": ["module name field ...", nodes...]}` | From version 2, a named tuple |
| `{kind: [parts]}` | From version 2, another value and its parts |

The kinds are the `MAKERS` of `gpuio/formats/python_values.py` and `torch_values.py`. Those tables
are fixed, so a load calls nothing that a file chooses. A named tuple's class is looked up only
among the modules that are imported already, and a state's classes may have about 10,000 fields in
all. A sparse or quantized tensor `w` is stored as dense ones, such as `w.values` and `w.indices`,
which a load checks against each other. Bytes are in base64, or in a tensor above 64 KiB.

PyTorch's `state_dict()` has an attribute `_metadata`, which tells each module what version of it
wrote the checkpoint. This *module metadata* has a key of its own, `gpuio.modules`, so that a plain
state dict needs no tree. Its value is `{"version": 1, "dicts": [[number, node], ...]}`, in version
2 if it has nodes of that. The number counts the state's dicts, lists and tuples (other than keys)
depth first, from 0. If the save is given no `metadata`, the file also gets `"format": "pt"`, which
Hugging Face's loaders require of a file that has any.
"""

import collections
import contextlib
import functools
import json
import re
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy as np

from gpuio._base.errors import FormatError
from gpuio._runtime.gil import ITEMS_PER_SLICE, paced, share_gil
from gpuio.formats import checksums, python_values, torch_values
from gpuio.formats._collisions import CollisionBudget, are_all_text
from gpuio.formats._errors import quoted
from gpuio.formats._json import check_depth
from gpuio.formats.complex128 import DTYPES_KEY
from gpuio.formats.trees import Composed, Origin, Path, Tree, name_in, placeholder

TREE_KEY = "gpuio.state"
MODULES_KEY = "gpuio.modules"
RESERVED_KEYS = (TREE_KEY, MODULES_KEY, DTYPES_KEY, checksums.KEY)
NEWEST_VERSION = 2
"""Version 2 has more kinds of nodes, and each tensor's framework."""
MAX_STATE_DEPTH = 100
FRAMEWORKS = ("cupy", "jax", "numpy", "torch")

ModuleMetadata = dict[int, dict[str, Any]]
"""The `_metadata` of each dict that has one, by that dict's number.

Dicts, lists and tuples (other than keys) are numbered together in depth-first order, from 0."""
TOP = 0
"""The number of the outermost dict, list or tuple."""

COLLIDING_KEYS = "so many keys whose hashes collide that it would take very long to load"
MANY_NAMED_TUPLES = (
    "named tuples whose classes have more than about "
    f"{python_values.MAX_NAMED_TUPLE_FIELDS} fields in all"
)
_MAKERS = python_values.MAKERS | torch_values.MAKERS
_DAMAGE = (ValueError, TypeError, KeyError, OverflowError, RecursionError, SyntaxError)
_NEEDS_NUMPY = Origin("numpy", on_host=True, is_required=True)
_NUMPY_SCALAR = re.compile(r"[<>|][biufc]\d+")
MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
    "counter": collections.Counter,
}


def is_tensor(value: object) -> bool:
    # The class is asked first, because the shape of a nested tensor raises RuntimeError.
    if hasattr(value, "dtype") and (hasattr(type(value), "shape") or hasattr(value, "shape")):
        return not only_looks_like_tensor(type(value))
    return hasattr(value, "__cuda_array_interface__")


def only_looks_like_tensor(cls: type) -> bool:
    """Return whether a class is known to be no tensor, even if it has a dtype and a shape."""
    return issubclass(cls, np.generic | np.dtype | tuple | Mapping) or "Namespace" in cls.__name__


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def tree_of(metadata: Mapping[str, str], names: Container[str]) -> Tree | None:
    """Return the nested state in a file's metadata. It may refer only to tensors among `names`."""
    if (text := metadata.get(TREE_KEY)) is None:
        return None
    modules = module_metadata(metadata[MODULES_KEY]) if metadata.get(MODULES_KEY) else {}
    with _parsing(TREE_KEY, text) as stored:
        decoder = _TreeDecoder(stored["version"], names, modules, _origin_finder(stored))
        top = decoder.value(stored["tree"], 0)
    return Tree(top, decoder.origins, [*decoder.long_containers, decoder.origins])


def _origin_finder(stored: dict[str, Any]) -> "_OriginFinder":
    if not are_all_text(stored["host"]):
        raise TypeError
    on_host = frozenset(paced(stored["host"]))
    if stored["version"] == 1:
        origin = Origin(None, on_host=True)
        return lambda name: origin if name in on_host else None
    usual, others = stored["framework"], dict.copy(stored["others"])
    origins = {
        (framework, is_on_host): Origin(framework, is_on_host)
        for framework in (*FRAMEWORKS, None)
        for is_on_host in (False, True)
    }
    return lambda name: origins[others.get(name, usual), name in on_host]


def module_metadata(text: str) -> ModuleMetadata:
    """Parse what `EncodedState.modules_text` wrote."""
    with _parsing(MODULES_KEY, text) as stored:
        decoder = _TreeDecoder(stored["version"], (), {}, lambda _: None)
        modules: ModuleMetadata = decoder.value({"dict": stored["dicts"]}, -1)
        if decoder.has_composed:
            modules = Tree(modules).rebuild({})
        if not all(map(is_module_metadata, modules.values())):
            raise TypeError
        return modules


def with_module_metadata(items: Mapping[Any, Any], metadata: Mapping[str, Any]) -> Any:
    """Return an OrderedDict, as `state_dict()` does, since a plain dict takes no attribute."""
    result: Any = collections.OrderedDict(paced(items.items()))
    result._metadata = metadata
    return result


@contextlib.contextmanager
def _parsing(key: str, text: str) -> Iterator[dict[str, Any]]:
    """Yield the JSON object under a key of the metadata, and turn failures into FormatError."""
    with _reporting_damage(key):
        check_depth(text.encode("utf-8", "surrogatepass"))
        stored = json.loads(text, object_hook=_sharing_gil)
        if (version := stored["version"]) not in range(1, NEWEST_VERSION + 1):
            raise FormatError(
                f"its metadata {key} has the version {quoted(version)}, and this gpuio knows "
                f"up to {NEWEST_VERSION}: upgrade it"
            )
        yield stored


@contextlib.contextmanager
def _reporting_damage(key: str) -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except _DAMAGE:
        raise FormatError(
            f"its metadata {key} is damaged. With names=, its tensors still load"
        ) from None


def _make(kind: str, *parts: Any) -> Any:
    with _reporting_damage(TREE_KEY):
        return _MAKERS[kind](*parts)


_MAKER_OF = {kind: functools.partial(_make, kind) for kind in _MAKERS}


def _sharing_gil(node: dict[str, Any]) -> dict[str, Any]:
    """`json` calls this for each object that it has parsed, and otherwise never lets the GIL go."""
    share_gil()
    return node


_OriginFinder = Callable[[str], Origin | None]


class _TreeDecoder:
    """Turns JSON into the nodes of a `Tree`. It reuses the JSON's lists, to save memory."""

    def __init__(
        self, version: int, names: Container[str], modules: ModuleMetadata, origin_of: _OriginFinder
    ) -> None:
        self._version, self._names = version, names
        self._modules, self._origin_of = modules, origin_of
        self._containers = 0
        self._budget = CollisionBudget()
        self._named_tuples = python_values.NamedTupleClasses()
        self.origins: dict[str, Origin] = {}
        self.long_containers: list[Any] = []
        self.has_composed = False

    def value(self, node: Any, depth: int) -> Any:
        if depth > MAX_STATE_DEPTH:
            raise ValueError
        if type(node) is list:
            self._containers += 1
            return self._noted(self._values(node, depth + 1))
        if type(node) is not dict:
            return node
        ((kind, content),) = node.items()
        if kind == "tensor" and type(content) is str and content in self._names:
            if self._version > 1 and content in self.origins:
                raise ValueError  # A small file could have it copied or checked without end.
            if origin := self._origin_of(content):
                self.origins[content] = origin
            return placeholder(content)
        if type(content) is list:
            if kind in MAPPINGS:
                return self._mapping(kind, content, depth)
            if kind == "tuple":
                items = self.value(content, depth)
                if len(items) == 5 and items[0] == "MT19937":  # NumPy's global random state.
                    self._require_numpy(items[1])
                return tuple(items)
            if kind == "named_tuple":
                return self._named_tuple(self.value(content, depth))
            if kind in _MAKERS and self._version > 1:
                # The parts of a tensor are no deeper in the state than the tensor itself.
                return self._composed(kind, self._values(content, depth))
        return self._hashable(node)

    def _values(self, nodes: list[Any], depth: int) -> list[Any]:
        for index, item in enumerate(paced(nodes)):
            if type(item) in (list, dict):
                nodes[index] = self.value(item, depth)
        return nodes

    def _mapping(self, kind: str, pairs: list[Any], depth: int) -> Any:
        metadata = self._modules.get(self._containers)
        self._containers += 1
        keys = [self._hashable(key) for key, _ in paced(pairs)]
        self._check_collisions(keys, is_set=False)
        items = MAPPINGS[kind]() if metadata is None else with_module_metadata({}, metadata)
        for index, key in enumerate(paced(keys)):
            # Each pair is freed as it is used, so that they are not all freed in one step.
            pair, pairs[index] = pairs[index], None
            items[key] = self.value(pair[1], depth + 1)
        # The state of one of NumPy's random generators has this form.
        if type(items.get("bit_generator")) is str and type(items.get("state")) is dict:
            for node in paced([*items.values(), *items["state"].values()]):
                self._require_numpy(node)
        return self._noted(items)

    def _composed(self, kind: str, parts: list[Any]) -> Composed:
        if kind in python_values.BYTES_KINDS and parts:
            self._require_numpy(parts[0])
        elif kind in torch_values.TENSOR_KINDS:
            for part in parts:
                if (name := name_in(part)) is not None:
                    on_host = self.origins[name].on_host
                    self.origins[name] = Origin("torch", on_host, is_required=True)
        elif kind in torch_values.WRAPPER_KINDS and not parts:
            raise ValueError
        self.has_composed = True
        return Composed(_MAKER_OF[kind], parts, wraps_tensor=kind in torch_values.WRAPPER_KINDS)

    def _require_numpy(self, node: Any) -> None:
        if (name := name_in(node)) is not None:
            self.origins[name] = _NEEDS_NUMPY

    def _hashable(self, node: Any) -> Any:
        """Return the value of a key, a set or a number. None of those may hold a tensor."""
        if type(node) is list:
            raise TypeError
        if type(node) is not dict:
            return node
        ((kind, content),) = node.items()
        if kind in ("float", "numpy") or type(content) is not list:
            return _decode_number(kind, content)
        items = list(map(self._hashable, paced(content)))
        if kind == "tuple":
            return tuple(items)
        if kind == "named_tuple":
            return self._named_tuple(items)
        if kind in ("set", "frozenset"):
            self._check_collisions(items, is_set=True)
            return set(paced(items)) if kind == "set" else frozenset(paced(items))
        return _MAKERS[kind](*items)

    def _named_tuple(self, parts: list[Any]) -> Any:
        text, *items = parts
        if type(text) is not str or text.count(" ") != len(items) + 1:
            raise ValueError
        if not self._named_tuples.admits(text):
            raise _past_limit(MANY_NAMED_TUPLES)
        return tuple.__new__(self._named_tuples.class_of(text), items)

    def _check_collisions(self, keys: list[Any], is_set: bool) -> None:
        if not self._budget.admits(keys, is_set):
            raise _past_limit(COLLIDING_KEYS)

    def _noted(self, container: Any) -> Any:
        if len(container) > ITEMS_PER_SLICE:
            self.long_containers.append(container)
        return container


def _past_limit(what: str) -> FormatError:
    return FormatError(f"its nested state has {what}. With names=, its tensors still load")


def _decode_number(kind: str, content: Any) -> Any:
    match kind, content:
        case "float", str(text):
            return float(text)
        case "numpy", [str(dtype), str(digits)] if _NUMPY_SCALAR.fullmatch(dtype):
            (scalar,) = np.frombuffer(bytes.fromhex(digits), dtype)
            return scalar
    raise ValueError


def is_module_metadata(value: object) -> bool:
    return isinstance(value, dict) and are_all_text(list(value))
