"""The application's tensors, and the copies to and from them that change the layout or the dtype.

Those copies block, and go by way of the host. On a GPU they use a stream of their own. A cast is
left to the tensor's own framework, since frameworks differ for values that are out of range.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuio.checkpoints._strides import Grid, Key, Pairing
from gpuio.device import HOST, RelaxedCapture, _buffers, _gpu, copy_in, copy_out, side_stream
from gpuio.device._arrays import cupy_on
from gpuio.device._vendors import index_of

TORCH_FP4 = "float4_e2m1fn_x2"
_TORCH_MODULES = ("torch", "torch.nn.parameter")
_CUPY_TYPE_CODES = "?bhilqBHILQefdFD"


class Placed(NamedTuple):
    """A tensor, and where its elements are."""

    grid: Grid
    dtype: np.dtype[Any]
    packed: str | None
    is_contiguous: bool
    device: int
    user: int
    stream: int | None
    array: Any
    keep: object
    packed_shape: tuple[int, ...] | None = None
    """As in `Tensor`."""

    @property
    def is_torch(self) -> bool:
        return _is_of("torch", self.array)

    @classmethod
    def of(cls, array: Any, writable: bool) -> "Placed":
        packed = None
        if _is_of("torch", array):
            is_lazy, is_fp4 = (
                array.is_conj() or array.is_neg(),
                str(array.dtype).endswith(TORCH_FP4),
            )
            if is_lazy or is_fp4 or type(array).__module__ not in _TORCH_MODULES:
                _buffers.check(array)  # before PyTorch or a subclass does anything with its memory
            array = array.detach()  # which also stays on these bytes if the parameter is rebound
            if is_lazy and not writable:
                with RelaxedCapture(_gpu.locate(array.data_ptr())[0]):
                    array = array.resolve_conj().resolve_neg()
            if is_fp4:
                array, packed = array.view(sys.modules["torch"].uint8), "F4"
        elif isinstance(array, np.ndarray) and hasattr(array, "mask"):
            raise ValueError("it is masked: its bytes are not its values")
        elif not writable and not getattr(array, "is_fully_addressable", True):
            raise ValueError("it is spread over several processes: gather it first")
        elif not writable and len(getattr(array, "addressable_shards", ())) > 1:
            array = np.asarray(array)  # JAX's, on several devices
        (address, _, device, user, stream, keep), shape, strides = _buffers.strided(array, writable)
        dtype = _buffers.dtype_of(array)
        assert dtype is not None
        grid = (
            Grid(address, shape, strides, dtype.itemsize)
            if strides
            else Grid.packed(address, shape, dtype.itemsize)
        )
        if writable and strides and _overlaps_itself(grid):
            raise ValueError(
                "it is broadcast or overlaps itself, so its elements share their memory"
            )
        return cls(grid, dtype, packed, not strides, device, user, stream, array, keep)

    def assign(self, key: Key, values: NDArray[Any]) -> None:
        part = self.grid.at(key)
        is_cast = native(values.dtype) != native(self.dtype)
        if self.is_torch and (is_cast or self.device != HOST):
            self._assign_by_torch(key, values)
        elif self.device == HOST:
            with np.errstate(all="ignore"):
                np.copyto(_on_host(part, self.dtype), values, casting="unsafe")
        elif is_cast and _is_of("cupy", self.array) and _cupy_casts(values.dtype, self.dtype):
            with _cupy_aside(self.device) as cupy:
                uploaded = cupy.asarray(np.require(values, native(values.dtype), ["C", "ALIGNED"]))
                cupy.copyto(self.array[(*key, ...)], uploaded.astype(self.dtype))
        else:
            with np.errstate(all="ignore"):
                values = values.astype(self.dtype, order="C", copy=False)
            self._upload(key, part, values)

    def converted(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return the values in this tensor's dtype, on the host."""
        if self.is_torch and native(values.dtype) != self.dtype:
            torch = sys.modules["torch"]
            cast = _to_torch(values, self.dtype, "cpu").to(self.array.dtype)
            return np.ndarray(values.shape, self.dtype, cast.view(-1).view(torch.uint8).numpy())
        with np.errstate(all="ignore"):
            return values.astype(self.dtype, copy=False)

    def gather(self, key: Key) -> NDArray[Any]:
        """On the host, with any strides."""
        part = self.grid.at(key)
        if self.device == HOST:
            return _on_host(part, self.dtype)
        if self.is_torch:
            with _torch_aside(self.device) as torch:
                data = _as_bytes(self.array[key], torch).cpu().numpy()
        elif _is_of("cupy", self.array):
            with _cupy_aside(self.device) as cupy:
                data = cupy.ascontiguousarray(_as_bits(self.array)[key]).get()
        else:
            low, high = part.bounds()
            return part.view(copy_out(self.device, low, high - low), self.dtype, low)
        return np.ndarray(part.shape, self.dtype, data)

    def _assign_by_torch(self, key: Key, values: NDArray[Any]) -> None:
        torch = sys.modules["torch"]
        with torch.inference_mode() if self.device == HOST else _torch_aside(self.device):
            self.array[key].copy_(_to_torch(values, self.dtype, self.array.device))

    def _upload(self, key: Key, part: Grid, values: NDArray[Any]) -> None:
        pairing = Pairing.of(Grid.packed(0, part.shape, part.itemsize), part)
        if pairing.axes and _is_of("cupy", self.array) and part.itemsize in (1, 2, 4, 8, 16):
            with _cupy_aside(self.device) as cupy:
                _as_bits(self.array)[key] = cupy.asarray(_as_bits(values))
            return
        data = values.reshape(-1).view(np.uint8)
        for table in pairing.tables():
            for at, address, nbytes in table.T.tolist():
                copy_in(self.device, address, data[at : at + nbytes])


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """In the host's byte order."""
    # `isnative` overlooks the fields of a record that are arrays.
    return dtype if dtype.isnative and not dtype.names else dtype.newbyteorder("=")


def _is_of(framework: str, array: object) -> bool:
    module = sys.modules.get(framework)
    kind = getattr(module, "Tensor" if framework == "torch" else "ndarray", ())
    return isinstance(array, kind)


def _overlaps_itself(grid: Grid) -> bool:
    if any(n > 1 and not step for n, step in zip(grid.shape, grid.strides, strict=True)):
        return True
    low, high = grid.bounds()
    return grid.nbytes > high - low


def _cupy_casts(stored: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    return all(
        dtype.char in _CUPY_TYPE_CODES and dtype.type.__module__ == "numpy"
        for dtype in (stored, wanted)
    )


def _to_torch(values: NDArray[Any], otherwise: np.dtype[Any], device: Any) -> Any:
    """Return the values as a tensor of their own dtype, or of `otherwise` if PyTorch lacks that."""
    torch = sys.modules["torch"]
    dtype = native(values.dtype) if hasattr(torch, values.dtype.name) else otherwise
    with np.errstate(all="ignore"):
        plain = np.require(values, dtype, ["C", "ALIGNED", "WRITEABLE"])
    data = torch.from_numpy(plain.reshape(-1).view(np.uint8)).to(device)
    return data.view(getattr(torch, dtype.name)).view(values.shape)


def _on_host(grid: Grid, dtype: np.dtype[Any]) -> NDArray[Any]:
    low, high = grid.bounds()
    return grid.view((ctypes.c_char * (high - low)).from_address(low), dtype, low)


def _as_bits(array: Any) -> Any:
    """In a dtype that CuPy has kernels for."""
    size = array.dtype.itemsize
    return array.view({1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}.get(size, array.dtype))


def _as_bytes(tensor: Any, torch: Any) -> Any:
    """`contiguous` would keep the odd stride of an axis of one element."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    return copy.view(-1).view(torch.uint8)


@contextlib.contextmanager
def _torch_aside(gpu: int) -> Iterator[Any]:
    torch, index = sys.modules["torch"], index_of(gpu)
    stream = _stream_of("torch", gpu)
    with (
        RelaxedCapture(gpu),
        torch.inference_mode(),
        torch.cuda.device(index),
        torch.cuda.stream(stream),
    ):
        try:
            yield torch
        finally:
            stream.synchronize()


@contextlib.contextmanager
def _cupy_aside(gpu: int) -> Iterator[Any]:
    with cupy_on(gpu) as cupy, _stream_of("cupy", gpu) as stream:
        try:
            yield cupy
        finally:
            stream.synchronize()


@functools.cache
def _stream_of(framework: str, gpu: int) -> Any:
    """Only one, since allocators cache memory for each stream apart."""
    cuda = sys.modules[framework].cuda
    if framework == "torch":
        return cuda.ExternalStream(side_stream(gpu), index_of(gpu))
    return cuda.Stream(non_blocking=True)
