"""Turns a client's frame into a request of the server's context, and a failure into an errno."""

import asyncio
import concurrent.futures
import errno
from collections.abc import Awaitable
from typing import Any, TypeVar

from gpuio._base.errors import ClosedError
from gpuio._core import Core, Request
from gpuio.device import status_error
from gpuio.transports.remote.loops import wrap_future
from gpuio.transports.remote.wire import Frame

T = TypeVar("T")
FrameOptions = dict[str, Any]
"""The keywords of the requests that the server makes for one frame."""


def options_of(core: Core, frame: Frame) -> FrameOptions:
    """Return the keywords for a frame's request. With these, not even a blocking context blocks."""
    deadline = core.clock() + frame.timeout_us / 1e6 if frame.timeout_us else None
    return {"priority": frame.priority, "deadline": deadline, "wait": False}


def awaitable_of(request: Request[T]) -> Awaitable[T]:
    """Make either kind of context's request awaitable. A cancel is passed on, and waited for."""
    if isinstance(request, concurrent.futures.Future):
        return wrap_future(request, request.cancel)
    return request


def as_os_error(error: BaseException) -> OSError:
    """Return the error to send. Other errors' messages are dropped, since they hold our paths."""
    if isinstance(error, OSError):
        return error
    if isinstance(error, asyncio.CancelledError):
        return OSError(errno.ECANCELED, "The request was cancelled")
    if isinstance(error, ValueError):
        return status_error(errno.ESHUTDOWN if isinstance(error, ClosedError) else errno.EINVAL)
    return OSError(errno.EIO, f"The server met a {type(error).__name__}")
