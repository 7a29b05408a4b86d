"""The values of Python and NumPy that JSON lacks: their parts, and their making from those.

A file never names what to call. It names a kind, and each kind has one function here.
"""

import base64
import collections
import io
import pathlib
import re
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpuio._runtime import lazy_import
from gpuio.formats import _scanner

MAX_INLINE_BYTES = 64 << 10
"""Longer bytes are stored as a tensor, since a header's size is limited."""
MAX_NAMED_TUPLE_FIELDS = 10_000
"""This limits the fields of all the classes of one state, since each class is slow to make."""
_FIELDS_PER_CLASS = 10
"""Making a class takes as long as so many fields."""

_PLAIN_DTYPE = re.compile(r"[<>|][biufcSUMm]\d+(\[\w+\])?")
_PATHS = (pathlib.PosixPath, pathlib.PureWindowsPath, pathlib.PurePosixPath)
_PATH_CLASSES = {cls.__name__: cls for cls in _PATHS}


class Parts(NamedTuple):
    """A value that has been taken apart."""

    kind: str
    parts: Mapping[Any, Any]
    """The arguments of the kind's function. A tensor among them has its key in its name."""


def take_apart(value: Any) -> Parts | None:
    """Return a value's parts, or None if it is of no kind that this module knows."""
    match value:
        case bytes():
            return Parts("bytes", {"bytes": _stored(value)})
        case bytearray():
            return Parts("bytearray", {"bytes": _stored(bytes(value))})
        case io.BytesIO() if not value.closed:
            return Parts("bytes_io", {"bytes": _stored(value.getvalue()), "at": value.tell()})
        case complex():
            return Parts("complex", {"real": value.real, "imag": value.imag})
        case range() | slice():
            bounds = {"start": value.start, "stop": value.stop, "step": value.step}
            return Parts(type(value).__name__, bounds)
        case collections.deque():
            return Parts("deque", {"items": list(value), "maxlen": value.maxlen})
        case pathlib.PurePath():
            name = next((cls.__name__ for cls in _PATHS if isinstance(value, cls)), None)
            return Parts("path", {"class": name, "text": str(value)}) if name else None
        case types.SimpleNamespace():
            return Parts("simple_namespace", {"vars": vars(value)})
        case np.dtype() if _PLAIN_DTYPE.fullmatch(value.str) and np.dtype(value.str) == value:
            return Parts("numpy_dtype", {"code": value.str})
        case tuple() if (fields := _fields_of(value)) is not None:
            cls = type(value)
            class_text = " ".join((cls.__module__, cls.__qualname__, *fields))
            return Parts("named_tuple", {"class": class_text, **dict(enumerate(value))})
    if isinstance(value, getattr(sys.modules.get("argparse"), "Namespace", ())):
        return Parts("namespace", {"vars": vars(value)})
    return None


def _stored(data: bytes) -> Any:
    if len(data) > MAX_INLINE_BYTES:
        return np.frombuffer(data, np.uint8)
    return base64.b64encode(data).decode()


def _fields_of(value: tuple[Any, ...]) -> tuple[str, ...] | None:
    """Return the fields of a named tuple, or of a class like that, as `torch.max` returns."""
    cls = type(value)
    fields = getattr(cls, "_fields", getattr(cls, "__match_args__", None))
    if not isinstance(fields, tuple) or len(fields) != len(value):
        return None
    return fields if all(type(name) is str and name.isidentifier() for name in fields) else None


def _bytes(stored: Any) -> bytes:
    if isinstance(stored, str):
        return base64.b64decode(stored, validate=True)
    if not isinstance(stored, np.ndarray):
        raise TypeError("its bytes are neither text nor a tensor")
    return _scanner.join(stored, b"")


def _bytes_io(stored: Any, position: int) -> io.BytesIO:
    made = io.BytesIO(_bytes(stored))
    made.seek(position)
    return made


def _numpy_dtype(code: str) -> np.dtype[Any]:
    if not _PLAIN_DTYPE.fullmatch(code):
        raise ValueError("it is no plain dtype")
    return np.dtype(code)


def _namespace(cls: type, attributes: dict[str, Any]) -> Any:
    made = cls()
    vars(made).update(dict.items(attributes))  # This calls no descriptor, as `setattr` would.
    return made


MAKERS: dict[str, Callable[..., Any]] = {
    "bytes": _bytes,
    "bytearray": lambda stored: bytearray(_bytes(stored)),
    "bytes_io": _bytes_io,
    "complex": complex,
    "range": range,
    "slice": slice,
    "deque": lambda items, maxlen: collections.deque(list.copy(items), maxlen),
    "path": lambda name, text: _PATH_CLASSES[name](text),
    "simple_namespace": lambda attributes: _namespace(types.SimpleNamespace, attributes),
    "namespace": lambda names: _namespace(lazy_import.module("argparse").Namespace, names),
    "numpy_dtype": _numpy_dtype,
}
"""The function of each kind but "named_tuple", whose classes come from `NamedTupleClasses`."""
BYTES_KINDS = ("bytes", "bytearray", "bytes_io")
"""The first part of these may be a tensor, which has to be loaded as a NumPy array."""


class NamedTupleClasses:
    """The classes of one state's named tuples. A class's *text* is its module, name and fields."""

    def __init__(self) -> None:
        self._classes: dict[str, Any] = {}
        self._fields = 0

    def admits(self, text: str) -> bool:
        """Count a class, and return whether the state is still within its limit."""
        if text not in self._classes:
            self._classes[text] = None
            self._fields += _FIELDS_PER_CLASS + text.count(" ") - 1
        return self._fields <= MAX_NAMED_TUPLE_FIELDS

    def class_of(self, text: str) -> Any:
        """Return the program's own class if it has been imported, or else one that is like it."""
        if not (found := self._classes[text]):
            module, name, *fields = text.split(" ")
            found = _imported_class(module, name, fields) or _similar_class(module, name, fields)
            self._classes[text] = found
        return found


def _imported_class(module: str, name: str, fields: list[str]) -> Any:
    """Look in dicts alone, because getting an attribute of a module may import another."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        if not issubclass(type(found), types.ModuleType | type):
            return None
        owner = types.ModuleType if issubclass(type(found), types.ModuleType) else type
        found = owner.__getattribute__(found, "__dict__").get(part)
    if not issubclass(type(found), type) or not issubclass(found, tuple):
        return None
    # A load makes, hashes, compares, iterates and frees tuples, and must run none of their code.
    inherited = {name: each for base in found.__mro__[::-1] for name, each in vars(base).items()}
    is_passive = "__del__" not in inherited and all(
        inherited[method] is vars(tuple)[method]
        for method in ("__hash__", "__eq__", "__iter__", "__len__", "__getitem__")
    )
    return found if is_passive and inherited.get("_fields") == tuple(fields) else None


def _similar_class(module: str, name: str, fields: list[str]) -> Any:
    """`namedtuple` takes nothing but identifiers, and renames any other field."""
    last = name.rpartition(".")[2]
    made = collections.namedtuple("Tuple", fields, rename=True, module=module)  # type: ignore[misc]
    made.__name__, made.__qualname__ = last, name
    return made
