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

from gpuio.checkpoints._strides import Box, CopyPlan, StridedLayout
from gpuio.device import (
    HOST,
    RelaxedCapture,
    check_bounds,
    copy_in,
    copy_out,
    cupy_on,
    dtype_of,
    locate,
    side_stream,
    strided_memory_of,
    vendor_index,
)

TORCH_FP4 = "float4_e2m1fn_x2"
_TORCH_MODULES = ("torch", "torch.nn.parameter")
_CUPY_TYPE_CODES = "?bhilqBHILQefdFD"


class TensorRef(NamedTuple):
    """One of the application's tensors, and where its elements are."""

    layout: StridedLayout
    dtype: np.dtype[Any]
    packed: str | None
    """As in `TensorLayout`, the name of a dtype whose elements are less than a byte."""
    is_contiguous: bool
    device: int
    """The GPU that owns the memory, or HOST."""
    stream_device: int
    """The GPU whose streams may be using the memory, or HOST. Pinned memory has one too."""
    stream: int | None
    """A stream on which the array says that it has work pending."""
    array: Any
    keep: object
    """While this is referenced, the memory stays where it is."""
    packed_shape: tuple[int, ...] | None = None
    """This too is as in `TensorLayout`."""

    @property
    def is_torch(self) -> bool:
        return _belongs_to("torch", self.array)

    @classmethod
    def of(cls, array: Any, writable: bool) -> "TensorRef":
        """Look at an array. Raise TypeError or ValueError if it cannot be saved, or be filled."""
        packed = None
        if _belongs_to("torch", array):
            is_lazy = array.is_conj() or array.is_neg()  # Its bytes are then not its values.
            is_fp4 = str(array.dtype).endswith(TORCH_FP4)
            if is_lazy or is_fp4 or type(array).__module__ not in _TORCH_MODULES:
                # Its storage may be freed, so check before PyTorch or a subclass touches it.
                check_bounds(array)
            array = array.detach()  # This keeps these bytes even if the parameter is rebound.
            if is_lazy and not writable:
                with RelaxedCapture(locate(array.data_ptr())[0]):
                    array = array.resolve_conj().resolve_neg()
            if is_fp4:
                array, packed = array.view(sys.modules["torch"].uint8), "F4"
        elif isinstance(array, np.ndarray) and hasattr(array, "mask"):
            raise ValueError("it is masked: its bytes are not its values")
        elif not writable and not getattr(array, "is_fully_addressable", True):
            raise ValueError("it is spread over several processes: gather it first")
        elif not writable and len(getattr(array, "addressable_shards", ())) > 1:
            array = np.asarray(array)  # It is a JAX array on several devices.
        memory, shape, strides = strided_memory_of(array, writable)
        address, _, device, stream_device, stream, keep = memory
        dtype = dtype_of(array)
        assert dtype is not None
        layout = (
            StridedLayout(address, shape, strides, dtype.itemsize)
            if strides
            else StridedLayout.contiguous(address, shape, dtype.itemsize)
        )
        if writable and strides and _overlaps_itself(layout):
            raise ValueError(
                "it is broadcast or overlaps itself, so its elements share their memory"
            )
        return cls(layout, dtype, packed, not strides, device, stream_device, stream, array, keep)

    def assign(self, box: Box, values: NDArray[Any]) -> None:
        """Copy values from the host to a box of the tensor, and cast them to its dtype."""
        part = self.layout.select(box)
        is_cast = native_order(values.dtype) != native_order(self.dtype)
        if self.is_torch and (is_cast or self.device != HOST):
            self._assign_by_torch(box, values)
        elif self.device == HOST:
            with np.errstate(all="ignore"):
                np.copyto(_host_view(part, self.dtype), values, casting="unsafe")
        elif (
            is_cast and _belongs_to("cupy", self.array) and _cupy_can_cast(values.dtype, self.dtype)
        ):
            with _cupy_side_stream(self.device) as cupy:
                uploaded = cupy.asarray(
                    np.require(values, native_order(values.dtype), ["C", "ALIGNED"])
                )
                cupy.copyto(self.array[(*box, ...)], uploaded.astype(self.dtype))
        else:
            with np.errstate(all="ignore"):
                values = values.astype(self.dtype, order="C", copy=False)
            self._upload(box, part, values)

    def converted(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return the values in this tensor's dtype, on the host."""
        if self.is_torch and native_order(values.dtype) != self.dtype:
            torch = sys.modules["torch"]
            cast = _to_torch(values, self.dtype, "cpu").to(self.array.dtype)
            return np.ndarray(values.shape, self.dtype, cast.view(-1).view(torch.uint8).numpy())
        with np.errstate(all="ignore"):
            return values.astype(self.dtype, copy=False)

    def gather(self, box: Box) -> NDArray[Any]:
        """Return a box of the tensor on the host. The result may be a view, with any strides."""
        part = self.layout.select(box)
        if self.device == HOST:
            return _host_view(part, self.dtype)
        if self.is_torch:
            with _torch_side_stream(self.device) as torch:
                data = _contiguous_bytes(self.array[box], torch).cpu().numpy()
        elif _belongs_to("cupy", self.array):
            with _cupy_side_stream(self.device) as cupy:
                data = cupy.ascontiguousarray(_as_bits(self.array)[box]).get()
        else:
            low, high = part.bounds()
            return part.view(copy_out(self.device, low, high - low), self.dtype, low)
        return np.ndarray(part.shape, self.dtype, data)

    def _assign_by_torch(self, box: Box, values: NDArray[Any]) -> None:
        torch = sys.modules["torch"]
        with torch.inference_mode() if self.device == HOST else _torch_side_stream(self.device):
            self.array[box].copy_(_to_torch(values, self.dtype, self.array.device))

    def _upload(self, box: Box, part: StridedLayout, values: NDArray[Any]) -> None:
        """Copy contiguous values of the right dtype to a box on a GPU, whose layout is `part`."""
        copy = CopyPlan.of(StridedLayout.contiguous(0, part.shape, part.itemsize), part)
        if copy.axes and _belongs_to("cupy", self.array) and part.itemsize in (1, 2, 4, 8, 16):
            with _cupy_side_stream(self.device) as cupy:
                _as_bits(self.array)[box] = cupy.asarray(_as_bits(values))
            return
        data = values.reshape(-1).view(np.uint8)
        for table in copy.tables():
            for offset, address, nbytes in table.T.tolist():
                copy_in(self.device, address, data[offset : offset + nbytes])


def native_order(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in the host's byte order."""
    # `isnative` overlooks the fields of a record that are arrays.
    return dtype if dtype.isnative and not dtype.names else dtype.newbyteorder("=")


def _belongs_to(framework: str, array: object) -> bool:
    module = sys.modules.get(framework)
    kind = getattr(module, "Tensor" if framework == "torch" else "ndarray", ())
    return isinstance(array, kind)


def _overlaps_itself(layout: StridedLayout) -> bool:
    """Return True if an axis is broadcast, or the elements are more than their range can hold."""
    if any(n > 1 and not step for n, step in zip(layout.shape, layout.strides, strict=True)):
        return True
    return layout.nbytes > layout.span_bytes()


def _cupy_can_cast(stored: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    return all(
        dtype.char in _CUPY_TYPE_CODES and dtype.type.__module__ == "numpy"
        for dtype in (stored, wanted)
    )


def _to_torch(values: NDArray[Any], fallback: np.dtype[Any], device: Any) -> Any:
    """Return the values as a tensor of their own dtype, or of `fallback` if PyTorch lacks that."""
    torch = sys.modules["torch"]
    dtype = native_order(values.dtype) if hasattr(torch, values.dtype.name) else fallback
    with np.errstate(all="ignore"):
        plain = np.require(values, dtype, ["C", "ALIGNED", "WRITEABLE"])
    data = torch.from_numpy(plain.reshape(-1).view(np.uint8)).to(device)
    return data.view(getattr(torch, dtype.name)).view(values.shape)


def _host_view(layout: StridedLayout, dtype: np.dtype[Any]) -> NDArray[Any]:
    low, high = layout.bounds()
    return layout.view((ctypes.c_char * (high - low)).from_address(low), dtype, low)


def _as_bits(array: Any) -> Any:
    """Return a view in a dtype of the same size for which CuPy has kernels."""
    size = array.dtype.itemsize
    return array.view({1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}.get(size, array.dtype))


def _contiguous_bytes(tensor: Any, torch: Any) -> Any:
    # `contiguous()` would keep the odd stride of an axis of one element, which `view` refuses.
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    return copy.view(-1).view(torch.uint8)


@contextlib.contextmanager
def _torch_side_stream(gpu: int) -> Iterator[Any]:
    """Yield PyTorch, with gpuio's own stream current. Wait for that stream at the end."""
    torch, index = sys.modules["torch"], vendor_index(gpu)
    stream = _side_stream_of("torch", gpu)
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
def _cupy_side_stream(gpu: int) -> Iterator[Any]:
    """Yield CuPy, with gpuio's own stream current. Wait for that stream at the end."""
    with cupy_on(gpu) as cupy, _side_stream_of("cupy", gpu) as stream:
        try:
            yield cupy
        finally:
            stream.synchronize()


@functools.cache
def _side_stream_of(framework: str, gpu: int) -> Any:
    """Return the same stream each time, because allocators keep a cache for every stream."""
    cuda = sys.modules[framework].cuda
    if framework == "torch":
        return cuda.ExternalStream(side_stream(gpu), vendor_index(gpu))
    return cuda.Stream(non_blocking=True)
