"""What the process's GPUs are, and the errors of the driver's calls."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import Any

from gpuio._errors import UnavailableError
from gpuio.device import _cuda


def status_error(status: int) -> OSError:
    """The error for a status from the C core: an errno, or a CUresult negated."""
    if status > 0:
        return OSError(status, os.strerror(status))
    return OSError(errno.EIO, f"The GPU reported {_cuda.error_name(-status)}")


@contextlib.contextmanager
def driver_errors() -> Iterator[None]:
    try:
        yield
    except _cuda.DriverError as error:
        raise status_error(*error.args) from None


def count_gpus() -> int:
    """At least 1, or UnavailableError says why not. It initialises CUDA, but makes no context."""
    try:
        if count := _cuda.device_count():
            return count
        why = "the NVIDIA driver finds none"
    except ImportError as error:
        why = str(error) if _cuda.is_lost() else "there is no NVIDIA driver (libcuda.so.1)"
    except _cuda.DriverError as error:
        why = f"the NVIDIA driver reports {_cuda.error_name(-error.args[0])}"
    raise UnavailableError(f"no GPU can be used: {why}")


def gpu_named(device: str | None) -> int:
    """The GPU that "cuda:N" stands for, or with "cuda" or None, this thread's current one."""
    if device == "cpu":
        raise UnavailableError('no GPU can be used: the context\'s device is "cpu"')
    count, number = count_gpus(), (device or "").partition(":")[2]
    if not number:
        torch: Any = sys.modules.get("torch")
        if hasattr(torch, "cuda") and torch.cuda.is_initialized():
            return int(torch.cuda.current_device())
        return _cuda.current_device()
    if int(number) >= count:
        raise ValueError(f"there is no device {device}: this process has {count} GPU(s)")
    return int(number)
