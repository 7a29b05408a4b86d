"""Parses the shape, dtype and framework of an array that the application asks gpuio to make."""

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from gpuio.device._frameworks import framework_for, framework_index, import_framework

WRITABLE_FRAMEWORKS = ("cupy", "numpy", "torch")


class ArraySpec(NamedTuple):
    """The shape, dtype and framework of an array that is to be made."""

    shape: tuple[int, ...] | None
    """None means that the shape will follow from the size of the memory."""
    dtype: Any
    """This is a PyTorch dtype if that is the framework, and otherwise a NumPy dtype."""
    framework: str | None
    """None means that it has not been chosen yet."""

    @property
    def nbytes(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape) * int(self.dtype.itemsize)

    def for_device(self, device: int) -> "ArraySpec":
        """Return a copy whose framework can make arrays on `device`, or raise if none can."""
        on_gpu = device >= 0
        if self.framework == ("numpy" if on_gpu else "cupy"):
            where = "GPU" if on_gpu else "host"
            raise ValueError(f"a {self.framework} array cannot be on the {where}")
        if self.framework or not on_gpu:
            return self._replace(framework=self.framework or "numpy")
        framework = framework_for(device)
        framework_index(framework, device)  # If it cannot use this GPU, this raises.
        return parse_spec(self.shape, self.dtype, framework)


def parse_spec(shape: Any, dtype: Any, framework: str | None) -> ArraySpec:
    """Check the application's arguments, and import the framework that they name."""
    if framework == "jax":
        raise ValueError("JAX arrays cannot be changed, so none can be read into")
    if framework not in (None, *WRITABLE_FRAMEWORKS):
        known = ", ".join(WRITABLE_FRAMEWORKS)
        raise ValueError(f"unknown framework {framework!r}: use one of {known}")
    if type(dtype).__module__ == "torch":
        if framework not in (None, "torch"):
            raise TypeError(f"{dtype} is no dtype for {framework}")
        return ArraySpec(parse_shape(shape), dtype, "torch")
    if framework == "torch":
        torch, name = (
            import_framework("torch"),
            dtype if isinstance(dtype, str) else _dtype_name(np.dtype(dtype)),
        )
        found = getattr(torch, name, None)
        if not isinstance(found, torch.dtype):
            raise TypeError(f"PyTorch has no dtype {name}")
        return ArraySpec(parse_shape(shape), found, framework)
    if framework:
        import_framework(framework)
    return ArraySpec(parse_shape(shape), numpy_dtype(dtype), framework)


@functools.lru_cache(64)  # NumPy computes the name in Python, and a load asks twice per tensor.
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name


def parse_shape(shape: Any) -> tuple[int, ...] | None:
    """Return a shape as a tuple. The application may give an integer or a sequence."""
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
    """Return the NumPy dtype for a dtype of any framework, or for the name of one."""
    if type(dtype).__module__ == "torch":
        return _from_torch_dtype(dtype)
    if isinstance(dtype, str) and dtype.startswith(("bfloat", "float8")):
        import_framework("ml_dtypes")  # Importing it registers those names with NumPy.
    found: np.dtype[Any] = np.dtype(dtype)
    if found.hasobject or not found.itemsize or found.subdtype:
        raise ValueError(f"the elements of the dtype {found} are not plain bytes of a fixed size")
    return found
