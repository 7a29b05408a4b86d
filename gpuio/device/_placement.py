"""The device and the framework of the arrays that on-demand arrays, loads and pipelines give."""

import math
import re
import sys
from typing import Any, NamedTuple

import numpy as np

from gpuio._base.errors import UnavailableError
from gpuio._base.options import GPU_NAME
from gpuio._runtime.signals import DeferSignals
from gpuio.device import _vendors
from gpuio.device._arrays import ArraySpec, cupy_on, load, spec_of
from gpuio.device._buffers import HOST
from gpuio.device._driver import gpu_named
from gpuio.device._framework_vendor import framework_for, has_cupy, index_in
from gpuio.device._gpu import RelaxedCapture
from gpuio.device._pool import MemoryPool

FRAMEWORKS = ("cupy", "numpy", "torch", "jax")
POOLED_BYTES = 1 << 20
"""A result on the host that is this large comes from the pool, whose pages are faulted in."""


class Placement(NamedTuple):
    """Where results are, and of what kind."""

    framework: str
    device: int

    @classmethod
    def choose(cls, framework: str | None, device: object, default: str | None) -> "Placement":
        if framework not in (None, *FRAMEWORKS):
            raise ValueError(f"unknown framework {framework!r}: use one of {', '.join(FRAMEWORKS)}")
        if framework:
            load(framework)
        name = str(device) if device is not None else "cpu" if framework == "numpy" else default
        if name is not None and not re.fullmatch(f"cpu|{GPU_NAME}", name):
            raise ValueError(f'unknown device {device!r}: use "cpu", "cuda:N" or "rocm:N"')
        if framework == ("cupy" if name == "cpu" else "numpy"):
            raise ValueError(f"a {framework} array cannot be on the device {name}")

        on_gpu = framework or ("torch" if "torch" in sys.modules and not has_cupy() else "cupy")
        can_be = load("torch").cuda.is_available() if on_gpu == "torch" else has_cupy()
        if on_gpu == "jax" and name and name != "cpu":
            load("cupy")  # a JAX array cannot be filled, so it is made of one of those
        if name != "cpu" and (name or can_be):
            try:
                gpu = gpu_named(name, framework)
                return cls(framework or framework_for(gpu), gpu)
            except UnavailableError:
                if name or framework == "cupy":
                    raise
        return cls(framework or "numpy", HOST)

    @property
    def device_name(self) -> str:
        return _vendors.name_of(self.device)

    def fillable(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """CuPy has no fp8, and cannot pass bfloat16 on to JAX. Those are held as their bits."""
        is_cupys = self.device != HOST and self.framework != "torch"
        if (
            is_cupys
            and dtype.type.__module__ == "ml_dtypes"
            and (self.framework == "jax" or dtype.itemsize == 1)
        ):
            return np.dtype(f"u{dtype.itemsize}")
        return dtype

    def empty(self, pool: MemoryPool, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """One that can be filled, and that `finish` takes."""
        index = self.device
        if _vendors.amd_is_expected and index != HOST:
            index = index_in("torch" if self.framework == "torch" else "cupy", index)
        if self.framework == "torch":
            kind, where = spec_of((), dtype, "torch").dtype, f"cuda:{index}"
            with RelaxedCapture(self.device):
                return load("torch").empty(
                    shape, dtype=kind, device="cpu" if index == HOST else where
                )
        if index != HOST:
            dtype = self.fillable(dtype)
            if (cupy := load("cupy")).cuda.runtime.getDevice() == index:
                with RelaxedCapture(self.device):  # sparing a switch, which costs as much again
                    return cupy.empty(shape, dtype)
            with cupy_on(self.device):
                return cupy.empty(shape, dtype)
        if math.prod(shape) * dtype.itemsize >= POOLED_BYTES:
            with (
                DeferSignals()
            ):  # A signal's handler that calls gpuio must not find the pool locked.
                return pool.on_host(ArraySpec(shape, dtype, "numpy"))
        return np.empty(shape, dtype)

    def finish(self, result: Any, dtype: np.dtype[Any], is_scalar: bool = False) -> Any:
        if self.framework != "jax":
            return result[()] if is_scalar and self.framework == "numpy" else result
        jax = load("jax")
        with RelaxedCapture(self.device):
            if dtype.kind in "iu" and result.size:
                _check_range(result, jax.dtypes.canonicalize_dtype(dtype))
            elif dtype.kind in "fc" and (narrowed := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
                _check_no_overflow(result, narrowed)
            if self.device == HOST:
                return jax.device_put(result, jax.devices("cpu")[0])
            bits = jax.numpy.from_dlpack(result)
            return bits if result.dtype == dtype else jax.lax.bitcast_convert_type(bits, dtype)


def _check_range(integers: Any, narrowed: np.dtype[Any]) -> None:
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
