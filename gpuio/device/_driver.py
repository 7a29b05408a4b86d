"""What the process's GPUs are, and the errors of the driver's calls."""

import errno
import os

from gpuio._base.errors import UnavailableError
from gpuio.device import _gpu, _vendors
from gpuio.device._framework_vendor import built_for, imported_for
from gpuio.device._vendors import AMD, NVIDIA

HIP_NEEDS = "it needs an AMD GPU, the amdgpu driver, and access to /dev/kfd"
IN_CAPTURE = (
    "A CUDA graph is being captured, so the work that this must follow cannot be waited for. "
    "IO cannot be part of a graph: do it outside the capture, or name another stream with after="
)


def status_error(status: int) -> OSError:
    """The error for a status from the C core: an errno, or a driver's result negated."""
    if status > 0:
        return OSError(status, os.strerror(status))
    if _gpu.is_due_to_capture(status):
        return OSError(errno.EBUSY, IN_CAPTURE)
    return OSError(errno.EIO, f"The GPU reported {_gpu.error_name(-status)}")


class driver_errors:
    """Turns a DriverError into an OSError. It is a class, which is cheaper than a generator."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, _gpu.DriverError):
            raise status_error(*error.args) from None


def count_gpus(vendor: int = NVIDIA) -> int:
    """At least 1, or UnavailableError says why not. It initialises the driver, but no context."""
    if vendor == AMD:
        return _count_amd_gpus()
    try:
        if count := _gpu.device_count(NVIDIA):
            return count
        why = "the NVIDIA driver finds none"
    except ImportError as error:
        why = str(error) if _gpu.is_lost() else "there is no NVIDIA driver (libcuda.so.1)"
    except _gpu.DriverError as error:
        why = f"the NVIDIA driver reports {_gpu.error_name(-error.args[0])}"
    raise UnavailableError(f"no GPU can be used: {why}")


def usual_vendor(framework: str | None = None) -> int:
    """Whose GPUs "cuda" stands for: those of this framework, or of all that are imported.

    AMD's only if the process has loaded HIP, since a framework may yet bring its own copy of that.
    """
    if not _vendors.hip_is_loaded():
        return NVIDIA
    asked = [framework] if framework in ("cupy", "torch") else ["cupy", "torch"]
    builds = {vendor for vendor in map(built_for, asked) if vendor is not None}
    if len(builds) == 1:
        return builds.pop()
    try:
        count_gpus(NVIDIA)
    except UnavailableError:
        return AMD
    return NVIDIA


def gpu_named(device: str | None, framework: str | None = None) -> int:
    """The GPU that "cuda:N" or "rocm:N" stands for; with no N, this thread's current one."""
    if device == "cpu":
        raise UnavailableError('no GPU can be used: the context\'s device is "cpu"')
    kind, _, number = (device or "").partition(":")
    vendor = AMD if kind == "rocm" else usual_vendor(framework)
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
        why = f"HIP finds none: {HIP_NEEDS}"
    except ImportError as error:
        why = str(error)
    except _gpu.DriverError as error:
        why = f"HIP reports {_gpu.error_name(-error.args[0])}: {HIP_NEEDS}"
    raise UnavailableError(f"no AMD GPU can be used: {why}")
