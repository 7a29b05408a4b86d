"""Makes a framework's array of bare memory: the way back from `_buffers`."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpuio._base.errors import UnavailableError
from gpuio._runtime import lazy_import
from gpuio._runtime.finalizers import on_drop
from gpuio.device import _gpu
from gpuio.device._driver import status_error
from gpuio.device._framework_vendor import framework_for, index_in
from gpuio.device._release import WhenFree, behind_current_streams
from gpuio.device._vendors import AMD, index_of

FRAMEWORKS = ("cupy", "numpy", "torch")


class ArraySpec(NamedTuple):
    """What an array is to be like."""

    shape: tuple[int, ...] | None
    dtype: Any
    """NumPy's, or PyTorch's if that is the framework."""
    framework: str | None

    @property
    def nbytes(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape) * int(self.dtype.itemsize)

    def settled(self, device: int) -> "ArraySpec":
        """With a framework that suits the memory."""
        on_gpu = device >= 0
        if self.framework == ("numpy" if on_gpu else "cupy"):
            where = "GPU" if on_gpu else "host"
            raise ValueError(f"a {self.framework} array cannot be on the {where}")
        if self.framework or not on_gpu:
            return self._replace(framework=self.framework or "numpy")
        framework = framework_for(device)
        index_in(framework, device)  # which says what to install
        return spec_of(self.shape, self.dtype, framework)


def spec_of(shape: Any, dtype: Any, framework: str | None) -> ArraySpec:
    if framework == "jax":
        raise ValueError("JAX arrays cannot be changed, so none can be read into")
    if framework not in (None, *FRAMEWORKS):
        raise ValueError(f"unknown framework {framework!r}: use one of {', '.join(FRAMEWORKS)}")
    if type(dtype).__module__ == "torch":
        if framework not in (None, "torch"):
            raise TypeError(f"{dtype} is no dtype for {framework}")
        return ArraySpec(shape_from(shape), dtype, "torch")
    if framework == "torch":
        torch, name = load("torch"), dtype if isinstance(dtype, str) else _name_of(np.dtype(dtype))
        found = getattr(torch, name, None)
        if not isinstance(found, torch.dtype):
            raise TypeError(f"PyTorch has no dtype {name}")
        return ArraySpec(shape_from(shape), found, framework)
    if framework:
        load(framework)
    return ArraySpec(shape_from(shape), numpy_dtype(dtype), framework)


@functools.lru_cache(64)  # NumPy works it out in Python, and a load asks twice for each tensor
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name


def load(framework: str) -> Any:
    try:
        return lazy_import.module(framework)
    except ImportError as error:
        cupys = 'the extra cu12 or cu13, or a ROCm build for an AMD GPU, or ask for device="cpu"'
        how = cupys if framework == "cupy" else "it"
        raise UnavailableError(f"{framework} cannot be imported ({error}): install {how}") from None


@contextlib.contextmanager
def cupy_on(gpu: int) -> Iterator[Any]:
    """CuPy, with this as its current GPU, and free to allocate while a graph is being captured.

    A thread that has chosen none is on GPU 0 to CuPy, and going back there would make a context.
    """
    cupy, index = load("cupy"), index_in("cupy", gpu)
    with _gpu.RelaxedCapture(gpu):
        if not index or gpu >= AMD or _gpu.has_entered():
            with cupy.cuda.Device(index):
                yield cupy
            return
        if status := _gpu.enter(gpu):
            raise status_error(status)
        try:
            yield cupy
        finally:
            _gpu.leave()


def array_at(
    address: int,
    form: ArraySpec,
    on_gpu: bool,
    gpu: int,
    release: Callable[[], object],
    *,
    writable: bool = True,
    ordered_on: int | None = None,
    when_free: WhenFree | None = None,
) -> Any:
    """`release` is called, on any thread, when no array refers to the memory any more, and the
    streams of `gpu` have done what they had been given by then.

    The stream `ordered_on` is not waited for: the memory's allocator keeps to its order by itself.
    Given `when_free`, that does the waiting.
    """
    assert form.shape is not None and form.nbytes is not None
    lease = _Lease(address, form.nbytes, on_gpu, writable)
    if not when_free:
        when_free = behind_current_streams(gpu, ordered_on) if gpu >= 0 else operator.call
    on_drop(lease, functools.partial(when_free, release))
    if form.framework == "cupy":
        with cupy_on(gpu) as cupy:
            memory = cupy.cuda.UnownedMemory(address, form.nbytes, lease, index_of(gpu))
            return cupy.ndarray(form.shape, form.dtype, cupy.cuda.MemoryPointer(memory, 0))
    if form.framework == "numpy":
        return np.asarray(lease).view(form.dtype).reshape(form.shape)
    torch, device = load("torch"), f"cuda:{index_in('torch', gpu)}" if on_gpu else "cpu"
    if not form.nbytes:
        return torch.empty(form.shape, dtype=form.dtype, device=device)
    with _gpu.RelaxedCapture(gpu):
        data = torch.as_tensor(lease) if on_gpu else torch.from_numpy(np.asarray(lease))
    if data.data_ptr() != address:
        raise UnavailableError("this PyTorch copies memory that it did not allocate: upgrade it")
    return data.view(form.dtype).view(form.shape)


class _Lease:
    """What all of an array's views refer to."""

    def __init__(self, address: int, nbytes: int, on_gpu: bool, writable: bool) -> None:
        read_only = not (writable or on_gpu)
        interface = {"data": (address, read_only), "shape": (nbytes,), "typestr": "|u1"}
        name = "__cuda_array_interface__" if on_gpu else "__array_interface__"
        setattr(self, name, {**interface, "version": 3})


def shape_from(shape: Any) -> tuple[int, ...] | None:
    if shape is None:
        return None
    try:
        lengths = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise TypeError(f"a shape is an integer or a sequence of them, not {shape!r}") from None
    if min(lengths, default=0) < 0:
        raise ValueError(f"the shape {lengths} has a negative length")
    return lengths


@functools.cache
def _from_torch_dtype(dtype: Any) -> np.dtype[Any]:
    return numpy_dtype(str(dtype).removeprefix("torch."))


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    if type(dtype).__module__ == "torch":
        return _from_torch_dtype(dtype)
    if isinstance(dtype, str) and dtype.startswith(("bfloat", "float8")):
        load("ml_dtypes")  # which teaches NumPy those names
    found: np.dtype[Any] = np.dtype(dtype)
    if found.hasobject or not found.itemsize or found.subdtype:
        raise ValueError(f"the elements of the dtype {found} are not plain bytes of a fixed size")
    return found
