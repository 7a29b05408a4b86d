"""Counts the process's GPUs, and finds the one that a name such as "cuda:1" stands for."""

from gpuio._base.errors import UnavailableError
from gpuio.device import _gpu, _vendors
from gpuio.device._frameworks import built_for, imported_for
from gpuio.device._vendors import AMD, NVIDIA

HIP_REQUIREMENTS = "it needs an AMD GPU, the amdgpu driver, and access to /dev/kfd"


def count_gpus(vendor: int = NVIDIA) -> int:
    """Return how many GPUs a vendor has, or raise an UnavailableError that says why it has none.

    This initialises the driver, but creates no context.
    """
    if vendor == AMD:
        return _count_amd_gpus()
    try:
        if count := _gpu.device_count(NVIDIA):
            return count
        why = "the NVIDIA driver finds none"
    except ImportError as error:
        why = str(error) if _gpu.lost_to_fork() else "there is no NVIDIA driver (libcuda.so.1)"
    except _gpu.DriverError as error:
        why = f"the NVIDIA driver reports {_gpu.error_name(-error.args[0])}"
    raise UnavailableError(f"no GPU can be used: {why}")


def default_vendor(framework: str | None = None) -> int:
    """Return the vendor that "cuda" stands for: that of `framework`, or of the imported ones.

    It is never AMD unless the process has loaded HIP. gpuio must not load HIP first, because a
    framework may still bring its own copy.
    """
    if not _vendors.hip_is_loaded():
        return NVIDIA
    frameworks = [framework] if framework in ("cupy", "torch") else ["cupy", "torch"]
    builds = {vendor for vendor in map(built_for, frameworks) if vendor is not None}
    if len(builds) == 1:
        return builds.pop()
    try:
        count_gpus(NVIDIA)
    except UnavailableError:
        return AMD
    return NVIDIA


def resolve_gpu(device: str | None, framework: str | None = None) -> int:
    """Return the GPU that "cuda:N" or "rocm:N" names. Without N, return the current GPU."""
    if device == "cpu":
        raise UnavailableError('no GPU can be used: the context\'s device is "cpu"')
    kind, _, number = (device or "").partition(":")
    vendor = AMD if kind == "rocm" else default_vendor(framework)
    count = count_gpus(vendor)
    if not number:
        torch = imported_for("torch", vendor)
        if hasattr(torch, "cuda") and torch.cuda.is_initialized():
            return vendor + int(torch.cuda.current_device())
        return _gpu.current_device(vendor)
    if int(number) >= count:
        raise ValueError(f"there is no device {device}: this process has {count} GPU(s)")
    return vendor + int(number)


def _count_amd_gpus() -> int:
    try:
        if count := _gpu.device_count(AMD):
            _vendors.expect_amd()
            return count
        why = f"HIP finds none: {HIP_REQUIREMENTS}"
    except ImportError as error:
        why = str(error)
    except _gpu.DriverError as error:
        why = f"HIP reports {_gpu.error_name(-error.args[0])}: {HIP_REQUIREMENTS}"
    raise UnavailableError(f"no AMD GPU can be used: {why}")
