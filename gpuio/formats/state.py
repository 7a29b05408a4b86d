"""Nested state, as flat tensors and a tree in a file's metadata. docs/models.md has the layout."""

import collections
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gpuio._errors import FormatError
from gpuio.formats._refusals import quoted

KEY = "gpuio.state"
MODULES_KEY = "gpuio.modules"
RESERVED_KEYS = (KEY, MODULES_KEY)
VERSION = 1
MAX_DEPTH = 100

_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
    "counter": collections.Counter,
}


def is_tensor(value: object) -> bool:
    if hasattr(value, "dtype") and hasattr(value, "shape") and not isinstance(value, np.generic):
        return True
    return hasattr(value, "__cuda_array_interface__")


class Flattening:
    """Names each tensor by its path, joined with dots. `skipping` allows any other leaves."""

    def __init__(self, state: object, skipping: bool = False) -> None:
        self.tensors: dict[str, Any] = {}
        self.is_flat = isinstance(state, Mapping) and all(
            isinstance(name, str) and is_tensor(value) for name, value in state.items()
        )
        self.skipped: list[tuple[object, ...]] = []
        """With `skipping`, the path of each leaf that is neither a tensor nor None."""
        self._skipping = skipping
        self._uses: collections.Counter[str] = collections.Counter()
        self._tree = self._encode(state, ())

    def text(self, on_host: list[str]) -> str:
        """`on_host` names the tensors that are to stay there, while the others are on a GPU."""
        layout = {"version": VERSION, "tree": self._tree, "host": on_host}
        return json.dumps(layout, separators=(",", ":"), allow_nan=False)

    def _encode(self, value: Any, path: tuple[object, ...]) -> Any:
        if len(path) > MAX_DEPTH:
            raise ValueError(f"the state holds itself, or is more than {MAX_DEPTH} levels deep")
        if is_tensor(value):
            return {"tensor": self._name(value, ".".join(map(str, path)))}
        if isinstance(value, Mapping):
            pairs = [[self._key(k, path), self._encode(v, (*path, k))] for k, v in value.items()]
            kinds = (kind for kind, its in _MAPPINGS.items() if type(value) is its)
            return {next(kinds, "dict"): pairs}
        if isinstance(value, list | tuple):
            items = [self._encode(item, (*path, index)) for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if self._skipping and value is not None:
            self.skipped.append(path)
        return self._scalar(value, path)

    def _key(self, key: object, path: tuple[object, ...]) -> Any:
        if isinstance(key, tuple):
            return {"tuple": [self._key(item, path) for item in key]}
        return self._scalar(key, (*path, key))

    def _scalar(self, value: Any, path: tuple[object, ...]) -> Any:
        if isinstance(value, np.number | np.bool_) and value.dtype.kind != "m":
            return {"numpy": [value.dtype.str, value.tobytes().hex()]}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, str | int | float):
            return value
        if self._skipping:
            return None
        where = "".join(f"[{quoted(key)}]" for key in path)
        raise TypeError(
            f"state{where} is of the type {type(value).__name__}, and a checkpoint holds only "
            "tensors, dicts, lists, tuples, text, numbers and None"
        )

    def _name(self, tensor: object, path: str) -> str:
        name = path
        while name in self.tensors:
            self._uses[path] += 1
            name = f"{path}~{self._uses[path]}"
        self.tensors[name] = tensor
        return name


class Layout:
    """What `Flattening.text` wrote. It is checked against the names that the file has."""

    def __init__(self, text: str, names: Iterable[str]) -> None:
        try:
            layout = json.loads(text)
            version = layout["version"]
            if version == VERSION:
                self._tree, self.on_host = layout["tree"], frozenset(layout["host"])
                self.rebuild(dict.fromkeys(names))
        except (ValueError, TypeError, KeyError, RecursionError):
            raise FormatError(
                f"its metadata {KEY} is damaged. With names=, its tensors still load"
            ) from None
        if version != VERSION:
            raise FormatError(
                f"its nested state has the version {quoted(version)}, and this gpuio knows "
                f"{VERSION}: upgrade it"
            )

    def rebuild(self, tensors: Mapping[str, Any]) -> Any:
        return _decode(self._tree, tensors)


def _decode(node: Any, tensors: Mapping[str, Any]) -> Any:
    if isinstance(node, list):
        return [_decode(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    match list(node.items()):
        case [("tensor", str(name))]:
            return tensors[name]
        case [("tuple", list(items))]:
            return tuple(_decode(items, tensors))
        case [("float", str(text))]:
            return float(text)
        case [("numpy", [str(dtype), str(digits)])] if re.fullmatch(r"[<>|][biufc]\d+", dtype):
            (scalar,) = np.frombuffer(bytes.fromhex(digits), dtype)
            return scalar
        case [(kind, list(pairs))]:
            return _MAPPINGS[kind](dict(_decode(pairs, tensors)))
    raise ValueError(node)
