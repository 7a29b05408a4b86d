"""Chooses the device and framework of the results of fetches, loads and pipelines."""

import functools
import math
import re
import sys
from typing import Any, NamedTuple

import numpy as np

from gpuio._base.errors import UnavailableError
from gpuio._base.options import GPU_NAME, device_text
from gpuio._runtime.gil import ITEMS_PER_SLICE, paced, paced_slices
from gpuio._runtime.signals import DeferSignals
from gpuio.device import _vendors
from gpuio.device._array_spec import ArraySpec, parse_spec
from gpuio.device._buffers import memory_of
from gpuio.device._frameworks import (
    built_for,
    cupy_on,
    framework_for,
    framework_index,
    has_cupy,
    import_framework,
)
from gpuio.device._gpu import RelaxedCapture, locate
from gpuio.device._gpu_lookup import resolve_gpu
from gpuio.device._pool import MemoryPool
from gpuio.device._vendors import HOST

RESULT_FRAMEWORKS = ("cupy", "numpy", "torch", "jax")
META = "meta"
MIN_POOLED_BYTES = 1 << 20
"""A host result of at least this size comes from the pool, whose pages are already faulted in."""


class Placement(NamedTuple):
    """The framework and device of results. `empty` starts a result, and `finish` ends it."""

    framework: str
    device: int

    @classmethod
    def choose(cls, framework: str | None, device: object, default: str | None) -> "Placement":
        """Resolve the application's `framework` and `device`. `default` is the context's device.

        If nothing names a device, results go to a GPU if one can be used, and otherwise to the
        host.
        """
        if framework not in (None, *RESULT_FRAMEWORKS):
            known = ", ".join(RESULT_FRAMEWORKS)
            raise ValueError(f"unknown framework {framework!r}: use one of {known}")
        if framework:
            import_framework(framework)
        name = "cpu" if framework == "numpy" else default
        if device is not None and (name := cls.name_of(device)) == META:
            raise ValueError('only a load can make new tensors on the device "meta"')
        if framework == ("cupy" if name == "cpu" else "numpy"):
            raise ValueError(f"a {framework} array cannot be on the device {name}")

        if framework == "torch" or (not framework and "torch" in sys.modules and not has_cupy()):
            gpu_is_usable = import_framework("torch").cuda.is_available()
        else:
            gpu_is_usable = has_cupy()
        if framework == "jax" and name and name != "cpu":
            import_framework("cupy")  # A JAX result is converted from a CuPy array.
        if name != "cpu" and (name or gpu_is_usable):
            try:
                gpu = resolve_gpu(name, framework)
                return cls(framework or framework_for(gpu), gpu)
            except UnavailableError:
                if name or framework == "cupy":
                    raise
        return cls(framework or "numpy", HOST)

    @staticmethod
    def name_of(device: object) -> str:
        """Return gpuio's name for a device, which may be given in any way that PyTorch takes."""
        if not re.fullmatch(f"cpu|{META}|{GPU_NAME}", name := device_text(device)):
            raise ValueError(f'unknown device {device!r}: use "cpu", "cuda:N" or "rocm:N"')
        return name

    @staticmethod
    def on_meta(framework: str | None) -> "Placement":
        """Return the placement of PyTorch tensors that have no memory."""
        if framework not in (None, "torch"):
            raise ValueError(f"a {framework} array cannot be on the device {META}")
        import_framework("torch")
        return _MetaPlacement("torch", HOST)

    @staticmethod
    def torch_gpus() -> list[int]:
        """Return PyTorch's GPUs, this thread's current one first, or none if it has not started."""
        vendor = built_for("torch")
        if vendor is None or not (cuda := sys.modules["torch"].cuda).is_initialized():
            return []
        indices = dict.fromkeys([cuda.current_device(), *range(cuda.device_count())])
        return [vendor + index for index in indices]

    @property
    def is_meta(self) -> bool:
        return False

    @property
    def device_name(self) -> str:
        return _vendors.format_device(self.device)

    @property
    def torch_device(self) -> str:
        """PyTorch's name for the device."""
        return "cpu" if self.device == HOST else f"cuda:{framework_index('torch', self.device)}"

    def storage_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """Return the dtype of the array that `empty` makes for elements of `dtype`.

        CuPy has no fp8, and cannot pass bfloat16 on to JAX. It holds those as unsigned integers.
        """
        uses_cupy = self.device != HOST and self.framework != "torch"
        if (
            uses_cupy
            and dtype.type.__module__ == "ml_dtypes"
            and (self.framework == "jax" or dtype.itemsize == 1)
        ):
            return np.dtype(f"u{dtype.itemsize}")
        return dtype

    def empty(self, pool: MemoryPool, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """Return an array to read into. JAX's are immutable, so for JAX it is CuPy's or NumPy's."""
        if self.framework == "torch":
            torch_dtype, device = parse_spec((), dtype, "torch").dtype, self.torch_device
            with RelaxedCapture(self.device):
                return import_framework("torch").empty(shape, dtype=torch_dtype, device=device)
        if (index := self.device) != HOST:
            if _vendors.amd_is_expected:
                index = framework_index("cupy", index)
            dtype = self.storage_dtype(dtype)
            if (cupy := import_framework("cupy")).cuda.runtime.getDevice() == index:
                # This avoids `cupy_on`, whose switch of device costs as much as the allocation.
                with RelaxedCapture(self.device):
                    return cupy.empty(shape, dtype)
            with cupy_on(self.device):
                return cupy.empty(shape, dtype)
        if math.prod(shape) * dtype.itemsize >= MIN_POOLED_BYTES:
            # A signal handler that calls gpuio must not find the pool locked.
            with DeferSignals():
                return pool.on_host(ArraySpec(shape, dtype, "numpy"))
        return np.empty(shape, dtype)

    def empty_many(
        self, pool: MemoryPool, shape: tuple[int, ...], dtype: np.dtype[Any], count: int
    ) -> tuple[list[Any], list[int], int]:
        """Do what `empty` does, at least once. Return the arrays, their addresses and device."""
        arrays = [self.empty(pool, shape, dtype)]
        first = arrays[0]
        if self.framework == "torch":
            with RelaxedCapture(self.device):
                arrays += (first.new_empty(shape) for _ in paced(range(count - 1)))
            # `memory_of` would make an object for each one's storage.
            return arrays, [each.data_ptr() for each in paced(arrays)], locate(first.data_ptr())[0]
        is_numpys_own = type(first) is np.ndarray and first.flags.owndata
        make: Any = np.empty if is_numpys_own else functools.partial(self.empty, pool)
        addresses = [(memory := memory_of(first, True))[0]]
        for part in paced_slices(count - 1, ITEMS_PER_SLICE if is_numpys_own else 1):
            made = [make(shape, dtype) for _ in range(part.start, part.stop)]
            arrays += made
            addresses += [memory_of(each, True)[0] for each in made]
        return arrays, addresses, memory[2]

    def finish(self, result: Any, dtype: np.dtype[Any], is_scalar: bool = False) -> Any:
        """Convert an array from `empty`, now filled, to what the application receives."""
        if self.framework != "jax":
            return result[()] if is_scalar and self.framework == "numpy" else result
        jax = import_framework("jax")
        with RelaxedCapture(self.device):
            if dtype.kind in "iu" and result.size:
                _check_range(result, jax.dtypes.canonicalize_dtype(dtype))
            elif dtype.kind in "fc" and (narrowed := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
                _check_no_overflow(result, narrowed)
            if self.device == HOST:
                return jax.device_put(result, jax.devices("cpu")[0])
            bits = jax.numpy.from_dlpack(result)
            return bits if result.dtype == dtype else jax.lax.bitcast_convert_type(bits, dtype)


class _MetaPlacement(Placement):
    __slots__ = ()

    @property
    def is_meta(self) -> bool:
        return True

    @property
    def torch_device(self) -> str:
        return META


def _check_range(integers: Any, narrowed: np.dtype[Any]) -> None:
    """Raise OverflowError if an integer would not fit in JAX's narrower dtype."""
    limits = np.iinfo(narrowed)
    if (
        narrowed != integers.dtype
        and not limits.min <= int(integers.min()) <= int(integers.max()) <= limits.max
    ):
        raise OverflowError(f"JAX would cut its integers down to {narrowed}: set jax_enable_x64")


def _check_no_overflow(numbers: Any, narrowed: np.dtype[Any]) -> None:
    """Raise if a finite number would become infinite. NumPy's functions take CuPy's arrays too."""
    with np.errstate(over="ignore"):
        rounded = numbers.astype(narrowed)
    for part in ("real", "imag") if narrowed.kind == "c" else ("real",):
        overflows = np.isinf(getattr(rounded, part))
        if overflows.any() and (overflows & np.isfinite(getattr(numbers, part))).any():
            raise OverflowError(
                f"JAX would turn numbers that are too large for {narrowed} into infinity: "
                "set jax_enable_x64"
            )
