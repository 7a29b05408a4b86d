"""Turns the statuses of gpuio's C code, and the driver's errors, into OSError."""

import errno
import os

from gpuio.device import _gpu

CAPTURE_MESSAGE = (
    "A CUDA graph is being captured, so the work that this must follow cannot be waited for. "
    "IO cannot be part of a graph: do it outside the capture, or name another stream with after="
)


def status_error(status: int) -> OSError:
    """Return the error for a status, which is an errno or a driver's result negated."""
    if status > 0:
        return OSError(status, os.strerror(status))
    if _gpu.is_due_to_capture(status):
        return OSError(errno.EBUSY, CAPTURE_MESSAGE)
    return OSError(errno.EIO, f"The GPU reported {_gpu.error_name(-status)}")


class driver_errors:
    """A context manager that turns a DriverError into an OSError.

    It is a class because that is cheaper than `contextlib.contextmanager`.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, _gpu.DriverError):
            raise status_error(*error.args) from None
