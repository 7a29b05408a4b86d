"""The application's side of an array: the buffers, keys and values that it gives."""

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio.arrays._store import REPEATED_PIECE_BYTES, SPREAD_BYTES, Layout
from gpuio.device import Memory, RelaxedCapture, _buffers
from gpuio.device._arrays import cupy_on
from gpuio.device._driver import usual_vendor
from gpuio.device._placement import Placement
from gpuio.device._streams import current_sync_points, named_sync_points, wait_for


def check_out(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any], home: Placement) -> None:
    """Its size is checked with its memory. A buffer of plain bytes needs no more."""
    its_dtype = _buffers.dtype_of(out)
    if its_dtype is None:
        return
    if _buffers.shape_of(out) != shape or its_dtype not in (dtype, home.fillable(dtype)):
        raise ValueError(
            f"out has the shape {_buffers.shape_of(out)} of {its_dtype}, "
            f"but the result has {shape} of {dtype}"
        )


def to_numpy(after: object, value: Any) -> NDArray[Any]:
    """Of what is on a GPU, this waits for the caller's work there."""

    def wait(memory: Memory) -> None:
        *_, user, stream, _ = memory
        markers = [] if user < 0 else current_sync_points(user, stream)
        wait_for(markers if after is None else named_sync_points(after, user))

    _buffers.check(value)
    return _buffers.download(value, wait) if _is_foreign(value) else np.asarray(value)


def copy_of(ids: Any) -> Any:
    """Of an array on a GPU, made on the current stream; or None if its framework is unknown."""
    if (cupy := sys.modules.get("cupy")) and isinstance(ids, cupy.ndarray):
        with cupy_on(_gpu_of(ids)):  # or the copy would be on the current one
            return ids.copy()
    copy = getattr(ids, "clone", None) or getattr(ids, "copy", None)
    with RelaxedCapture(usual_vendor("torch")):
        return copy and copy()


def laid_out(
    after: object, value: Any, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> tuple[Any, Layout]:
    """A buffer with the value's bytes, and how those lie."""
    _buffers.check(value)
    nbytes = math.prod(shape) * dtype.itemsize
    if _is_foreign(value) and _without_ones(_buffers.shape_of(value)) == _without_ones(shape):
        if after is None and dtype.isnative:  # a conversion runs on the current stream
            value = _converted(value, dtype)
        if _buffers.dtype_of(value) == dtype and _buffers.is_contiguous(value):
            return value, nbytes

    if isinstance(value, np.number):
        value = [value]  # so that one that does not fit is refused, and not wrapped round
    array = np.asarray(to_numpy(after, value) if _is_foreign(value) else value, dtype)
    lengths = _without_ones(array.shape)
    try:
        np.broadcast_to(array.reshape(lengths), shape)
    except ValueError:
        raise ValueError(
            f"could not broadcast input array from shape {array.shape} into shape {shape}"
        ) from None
    period = np.broadcast_to(array.reshape(lengths), shape[len(shape) - len(lengths) :])
    if 0 in period.squeeze().strides and period.nbytes > SPREAD_BYTES:
        return b"", np.broadcast_to(period, shape)
    data = np.ascontiguousarray(period).reshape(-1).view(np.uint8)
    if 0 < data.size < nbytes:
        repeats = 1 + -(-min(nbytes, REPEATED_PIECE_BYTES) // data.size)
        return np.tile(data, repeats), data.size
    return data, nbytes


def _is_foreign(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return False
    return _buffers.is_on_a_gpu(value) or _buffers.has_adapter(value)


def _gpu_of(cupy_array: Any) -> int:
    return usual_vendor("cupy") + int(cupy_array.device.id)


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    while shape[:1] == (1,):
        shape = shape[1:]
    return shape


def _converted(value: Any, dtype: np.dtype[Any]) -> Any:
    """Where it is, if its framework can."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(value, torch.Tensor) and hasattr(torch, dtype.name):
        with RelaxedCapture(usual_vendor("torch")):
            converted = value.detach().to(getattr(torch, dtype.name))
            return converted.resolve_conj().resolve_neg().contiguous()
    if cupy and isinstance(value, cupy.ndarray):
        with cupy_on(_gpu_of(value)):
            return cupy.ascontiguousarray(value, dtype)
    return value
