"""The one adapter from the application's arrays to addresses."""

import contextlib
import math
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuio._base.errors import UnavailableError
from gpuio.device import _dlpack, _extents, _gpu, _torch, _vendors
from gpuio.device._arrays import numpy_dtype
from gpuio.device._copies import copy_out
from gpuio.device._vendors import AMD

HOST = -1
"""The device of memory that no GPU owns."""

Memory = tuple[int, int, int, int, int | None, object]
"""Where an array's bytes are. It is a plain tuple because every request makes one:

address, nbytes
device  the GPU that owns them, or HOST
user    the GPU whose streams may be using them, or HOST; pinned memory has only this
stream  a stream on which the array says that it has work pending
keep    while this is referenced, the bytes stay where they are
"""


class BufferRows(NamedTuple):
    """An array as the rows along its first axis, each of them contiguous."""

    first: Memory
    length: int
    stride: int


class _BufferLayout(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    itemsize: int
    readonly: bool
    on_gpu: bool
    stream: int | None
    keep: object
    gpu_index: int | None = None
    """Of the GPU that its framework has it on."""

    @property
    def extent(self) -> _extents.Extent:
        return _extents.extent_of(self.address, self.shape, self.strides, self.itemsize)


def whole(array: Any, writable: bool) -> Memory:
    """A contiguous array's memory."""
    # The frameworks' own classes skip the general way, which costs as much as a cached read.
    kind = type(array)
    if kind is np.ndarray:
        address, nbytes, contiguous, readonly, user, is_in_bounds = _gpu.inspect(array)
        if contiguous and not (readonly and writable) and not array.dtype.hasobject:
            if not is_in_bounds and nbytes:
                _extents.check_host_array(array, (address, address + nbytes))
            return address, nbytes, HOST, user, None, array
    elif (adapter := _ADAPTERS.get(kind)) is _from_cupy and array.flags.c_contiguous:
        data, nbytes = array.data, array.nbytes
        address, memory = data.ptr, data.mem
        device, user = _gpu.locate(address)
        if 0 <= user < AMD and 0 <= address - memory.ptr <= memory.size - nbytes:
            return address, nbytes, device, user, None, array
    elif adapter is _from_torch and (found := _torch.contiguous_bytes(array)):
        address, nbytes, storage = found
        device, user = _gpu.locate(address)
        if user >= 0 or array.is_cpu:
            return address, nbytes, device, user, None, storage

    layout = _layout(array, writable)
    if not _is_contiguous(layout.shape, layout.strides, layout.itemsize):
        raise ValueError("the buffer is strided: it must be C-contiguous")
    return _memory(layout, math.prod(layout.shape) * layout.itemsize)


def rows(array: Any, writable: bool) -> BufferRows:
    layout = _layout(array, writable)
    shape, strides = layout.shape, layout.strides
    if not shape:
        raise ValueError("the buffer is a scalar, and has no rows")
    if not _is_contiguous(shape[1:], strides and strides[1:], layout.itemsize):
        raise ValueError("the buffer's rows are strided: each must be C-contiguous")
    row_bytes = math.prod(shape[1:]) * layout.itemsize
    first = _memory(layout, row_bytes if shape[0] else 0)
    return BufferRows(first, shape[0], strides[0] if strides else row_bytes)


def strided(array: Any, writable: bool) -> tuple[Memory, tuple[int, ...], tuple[int, ...] | None]:
    """Any array: its first element's memory, with the size of them all; its shape and strides."""
    # As in `whole`, a contiguous array of a framework's own class skips the general way.
    kind = type(array)
    if kind is np.ndarray and array.size and array.flags.c_contiguous:
        return whole(array, writable), array.shape, None
    if _ADAPTERS.get(kind) is _from_torch and (found := _torch.contiguous_bytes(array)):
        address, nbytes, storage = found
        device, user = _gpu.locate(address)
        if user >= 0 or array.is_cpu:
            return (address, nbytes, device, user, None, storage), tuple(array.shape), None

    layout = _layout(array, writable)
    is_contiguous = _is_contiguous(layout.shape, layout.strides, layout.itemsize)
    memory = _memory(layout, math.prod(layout.shape) * layout.itemsize)
    return memory, layout.shape, None if is_contiguous else layout.strides


def indices(key: Any) -> tuple[Memory, tuple[int, ...], int] | None:
    """The memory, shape and item size of a contiguous int32 or int64 array on a GPU."""
    is_cupys = _ADAPTERS.get(type(key)) is _from_cupy
    dtype = key.dtype if is_cupys else dtype_of(key) if is_on_a_gpu(key) else None
    if dtype is None or dtype.str not in ("<i8", "<i4"):
        return None
    if is_cupys:
        return (whole(key, False), key.shape, dtype.itemsize) if key.flags.c_contiguous else None
    _, shape, strides, itemsize, *_ = layout = _layout(key, False)
    if not _is_contiguous(shape, strides, itemsize):
        return None
    return _memory(layout, math.prod(shape) * itemsize), shape, itemsize


def exposed(array: Any) -> Memory:
    """As `whole`, for an array that later requests may write to.

    Of a tensor it keeps an alias, which shares both the storage and autograd's version.
    """
    memory = whole(array, False)
    return (*memory[:-1], array.detach()) if type(array) in TENSOR_CLASSES else memory


def check(array: Any) -> None:
    """Raise ValueError if an array's memory is not all there. Call it before a framework reads one.

    What is no array of a known framework, such as a list or a number, passes.
    """
    adapter = _ADAPTERS.get(type(array)) or _adapter_for(type(array))
    if adapter is _from_numpy:
        if array.size:
            _extents.check_host_array(array, _gpu.extent(array))
    elif adapter is _from_cupy:
        adapter(array)
    elif type(array) in TENSOR_CLASSES:
        # The bytes of a lazy view lie where those of the plain one do.
        plain = array.conj() if array.is_conj() else array
        _from_torch_subclass(plain._neg_view() if plain.is_neg() else plain)


def mark_modified(array: Any) -> None:
    """Tell autograd that a tensor is written in place, so that it refuses a stale gradient.

    Any other array, and any other object, is left alone.
    """
    if (_ADAPTERS.get(type(array)) or _adapter_for(type(array))) in _TORCH_ADAPTERS:
        _torch.increment_version(array)


def is_writable(array: Any) -> bool:
    try:
        _layout(array, True)
    except ValueError:
        return False
    return True


def dtype_of(array: Any) -> np.dtype[Any] | None:
    """As NumPy has it. None for an object that is no array, or is one of plain bytes."""
    dtype = getattr(array, "dtype", None)
    if dtype is None and (interface := getattr(array, "__cuda_array_interface__", None)):
        dtype = interface["typestr"]
    return None if dtype is None else numpy_dtype(dtype)


def shape_of(array: Any) -> tuple[int, ...]:
    return _layout(array, False).shape


def is_contiguous(array: Any) -> bool:
    _, shape, strides, itemsize, *_ = _layout(array, False)
    return _is_contiguous(shape, strides, itemsize)


def has_adapter(array: Any) -> bool:
    """Whether it is of a framework that gpuio knows."""
    return (_ADAPTERS.get(type(array)) or _adapter_for(type(array))) is not _from_protocols


def is_on_a_gpu(array: Any) -> bool:
    return bool(getattr(array, "is_cuda", False)) or hasattr(array, "__cuda_array_interface__")


def download(array: Any, wait: Callable[[Memory], None]) -> np.ndarray[Any, Any]:
    """A copy on the host of an array with a dtype, of any strides, once `wait` has returned."""
    layout, dtype = _layout(array, False), dtype_of(array)
    if 0 in layout.shape:
        return np.empty(layout.shape, dtype)
    before, nbytes = 0, math.prod(layout.shape) * layout.itemsize
    if layout.strides:
        reaches = [(n - 1) * step for n, step in zip(layout.shape, layout.strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        nbytes = sum(map(abs, reaches)) + layout.itemsize
    memory = _memory(layout, nbytes)
    wait(memory)
    data = copy_out(memory[2], layout.address - before, nbytes)
    return np.ndarray(layout.shape, dtype, data, before, layout.strides)


def span(
    address: int,
    shape: tuple[int, ...],
    on_gpu: bool,
    typestr: str = "|u1",
    keep: object = None,
    stream: int | None = None,
) -> Any:
    """Bare memory as an array that needs no framework, and that refers to `keep`."""
    interface = {"data": (address, False), "shape": shape, "typestr": typestr, "version": 3}
    if on_gpu:
        return types.SimpleNamespace(
            __cuda_array_interface__={**interface, "stream": stream}, keep=keep
        )
    if 0 in shape:
        return np.empty(shape, typestr)
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, keep=keep))


def register_adapter(
    kind: type, unwrap: Callable[[Any], tuple[np.ndarray[Any, Any], object]]
) -> None:
    """Accept a class that wraps a NumPy array. `unwrap` gives that, and what to keep."""

    def adapter(wrapper: Any) -> _BufferLayout:
        array, keep = unwrap(wrapper)
        return _from_numpy(array)._replace(keep=keep)

    _ADAPTERS[kind] = adapter


def _is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...] | None, step: int) -> bool:
    if not strides or 0 in shape:
        return True
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length > 1 and stride != step:
            return False
        step *= length
    return True


def _memory(layout: _BufferLayout, nbytes: int) -> Memory:
    if layout.on_gpu and _gpu.is_lost():
        raise UnavailableError(
            "a forked child cannot use GPU memory: use host buffers, or start it with spawn"
        )
    device, user = _gpu.locate(layout.address) if nbytes else (HOST, HOST)
    if nbytes and (not layout.address or (layout.on_gpu and user < 0)):
        device, user = _locate_unexpected(layout.address)
    if user >= AMD and layout.gpu_index is not None:  # HIP tells only who pinned a view
        user = AMD + layout.gpu_index
    return layout.address, nbytes, device, user, layout.stream, layout.keep


def _locate_unexpected(address: int) -> tuple[int, int]:
    """GPU memory that was not found is AMD's, or is none."""
    if address and _gpu.has_hip():
        _vendors.expect_amd()
        if (found := _gpu.locate(address))[1] != HOST:
            return found
        if why := _gpu.hip_refusal():
            raise UnavailableError(f"the buffer may be on an AMD GPU, but {why}")
    raise ValueError("the buffer has no memory that the host or a GPU's driver knows")


def _layout(array: Any, writable: bool) -> _BufferLayout:
    kind = type(array)
    adapter = _ADAPTERS.get(kind) or _adapter_for(kind)
    layout = adapter(array)
    if writable and adapter is _from_jax:
        raise ValueError("the buffer is read-only, as every JAX array is")
    if writable and layout.readonly:
        raise ValueError("the buffer is read-only")
    return layout


def _from_numpy(array: Any) -> _BufferLayout:
    if array.dtype.hasobject:
        raise ValueError("the buffer holds Python objects, not bytes")
    address, readonly = array.__array_interface__["data"]
    layout = _BufferLayout(
        address, array.shape, array.strides, array.itemsize, readonly, False, None, array
    )
    owns_its_memory = type(array) is np.ndarray and array.base is None
    if not owns_its_memory and 0 not in layout.shape:
        _extents.check_host_array(array, layout.extent)
    return layout


def _from_cupy(array: Any) -> _BufferLayout:
    address, shape, index = array.data.ptr, array.shape, array.device.id
    layout = _BufferLayout(
        address, shape, array.strides, array.itemsize, False, True, None, array, index
    )
    if 0 not in shape:
        _extents.check_cupy_array(array, layout.extent)
    return layout


def _from_torch(tensor: Any) -> _BufferLayout:
    storage = _torch.storage_of(tensor)  # the tensor itself lets go of it on `tensor.data = ...`
    size, shape = tensor.element_size(), tuple(tensor.shape)
    strides = tuple([stride * size for stride in tensor.stride()])
    layout = _BufferLayout(
        tensor.data_ptr(), shape, strides, size, False, tensor.is_cuda, None, storage
    )
    if 0 not in shape:
        _extents.check_storage(storage, layout.extent)
    return layout


def _from_torch_subclass(tensor: Any) -> _BufferLayout:
    """A subclass may give a shape that disagrees with its size, so `whole` takes no short cut."""
    return _from_torch(tensor)


def _from_dlpack(array: Any) -> _BufferLayout:
    capsule, address, shape, strides, itemsize, readonly, stream = _dlpack.export(array)
    layout = _BufferLayout(
        address, shape, strides, itemsize, readonly, bool(stream), stream, capsule
    )
    if layout.on_gpu and 0 not in shape:
        _extents.check_gpu_allocation(layout.extent)
    return layout


def _from_jax(array: Any) -> _BufferLayout:
    return _from_dlpack(array)


def _from_protocols(array: Any) -> _BufferLayout:
    with contextlib.suppress(TypeError, BufferError):
        view = memoryview(array)  # which also keeps a bytearray or an mmap from being resized
        if "O" in "".join(view.format.split(":")[::2]):  # fields' names are between colons
            raise ValueError("the buffer holds Python objects, not bytes")
        (address, nbytes, *_, is_in_bounds), shape = _gpu.inspect(view), view.shape or ()
        if nbytes and not is_in_bounds:
            _extents.check_host_array(view, _gpu.extent(view))
        return _BufferLayout(
            address, shape, view.strides, view.itemsize, view.readonly, False, None, view
        )

    if interface := getattr(array, "__cuda_array_interface__", None):
        if interface.get("mask") is not None:
            raise ValueError("the buffer is masked: its bytes are not its values")
        # Its numbers may be NumPy's.
        address, readonly = interface["data"]
        shape = tuple(map(int, interface["shape"]))
        strides = tuple(map(int, interface.get("strides") or ()))
        itemsize, stream = np.dtype(interface["typestr"]).itemsize, interface.get("stream")
        stream = None if stream is None else int(stream)
        layout = _BufferLayout(
            int(address or 0), shape, strides or None, itemsize, bool(readonly), True, stream, array
        )
        if 0 not in shape:
            _extents.check_gpu_allocation(layout.extent)
        return layout

    if hasattr(array, "__dlpack__"):
        return _from_dlpack(array)
    raise TypeError(
        f"{type(array).__name__} is not a buffer: it offers none of the buffer protocol, "
        "__cuda_array_interface__ and DLPack"
    )


_ADAPTERS: dict[type, Callable[[Any], _BufferLayout]] = {}
_TORCH_ADAPTERS = (_from_torch, _from_torch_subclass)
TENSOR_CLASSES: set[type] = set()
"""PyTorch's classes, of those that have been seen. Hot paths look here before `mark_modified`."""
_PLAIN_TENSORS = {("torch", "Tensor"), ("torch.nn.parameter", "Parameter")}
_KNOWN_CLASSES = {
    ("numpy", "ndarray"): _from_numpy,
    ("cupy", "ndarray"): _from_cupy,
    ("torch", "Tensor"): _from_torch,
    ("jax", "Array"): _from_jax,
    ("jaxlib", "ArrayImpl"): _from_jax,
}


def _adapter_for(kind: type) -> Callable[[Any], _BufferLayout]:
    """Classes are known by name, so that no framework has to be imported."""
    for base in kind.__mro__:
        if adapter := _KNOWN_CLASSES.get((base.__module__.partition(".")[0], base.__name__)):
            if adapter is _from_torch:
                TENSOR_CLASSES.add(kind)
                if (kind.__module__, kind.__name__) not in _PLAIN_TENSORS:
                    adapter = _from_torch_subclass
            _ADAPTERS[kind] = adapter
            return adapter
    return _from_protocols
