"""NumPy's arrays, scalars and dtypes in a pickle, which holds their bytes itself.

Checkpoints have them for a metric, or for the state of NumPy's random numbers. Only dtypes of
numbers and of text are understood, since an array of objects would hold any value at all.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuio._base.errors import FormatError
from gpuio.formats._errors import quoted
from gpuio.formats._pickle import Call
from gpuio.formats._tensor_layout import checked_shape

_FUNCTIONS = ("multiarray._reconstruct", "multiarray.scalar", "numeric._frombuffer")
GLOBALS = (
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.{name}" for core in ("core", "_core") for name in _FUNCTIONS),
)
"""NumPy 2 renamed the package "core" to "_core"."""

_PLAIN_DTYPE = re.compile(r"[biufcSU]\d{1,9}")


def value_of(call: Call, bytes_in: Callable[[Any], bytes]) -> Any:
    """Return what a call of one of `GLOBALS` makes. `bytes_in` gives the bytes that a value is.

    A call that is wrong raises what Python or NumPy raise for its arguments.
    """
    match call.function.rpartition(".")[2], call.arguments, call.state:
        case "dtype", _, _:
            return _dtype_of(call)
        case "scalar", (dtype, data), None:
            return _array_of(bytes_in(data), dtype, (), "C")[()]
        case "_reconstruct", _, (1, shape, dtype, is_fortran, data):
            _dtype_of(dtype)  # This names a dtype of objects, whose data are no bytes.
            return _array_of(bytes_in(data), dtype, shape, "F" if is_fortran is True else "C")
        case "_frombuffer", (data, dtype, shape, "C" | "F" as order), None:
            return _array_of(bytes_in(data), dtype, shape, order)
        case "_frombuffer", (data, dtype, shape, "K", tuple(axes)), None:
            return _array_of(bytes_in(data), dtype, shape, "C").transpose(axes)
    raise ValueError


def _dtype_of(call: Call) -> np.dtype[Any]:
    match call.function, call.arguments, call.state:
        case "numpy.dtype", (str(code), *_), (_, "<" | ">" | "|" | "=" as order, *_):
            if not _PLAIN_DTYPE.fullmatch(code):
                raise FormatError(
                    f"its pickle has NumPy's dtype {quoted(code)}, and gpuio understands only "
                    "those of numbers and of text"
                )
            dtype: np.dtype[Any] = np.dtype(order + code)
            return dtype
    raise ValueError


def _array_of(data: bytes, dtype: Call, shape: Any, order: Any) -> Any:
    lengths, stored = checked_shape(shape), _dtype_of(dtype)
    if stored.kind == "U" and (np.frombuffer(data, stored.str[0] + "u4") > 0x10FFFF).any():
        raise ValueError
    flat = np.frombuffer(data, stored) if stored.itemsize else np.zeros(1, stored)
    return flat.reshape(lengths, order=order).copy(order)
