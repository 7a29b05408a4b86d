"""From a client's frame to a request of the server's context, and from its outcome back."""

import asyncio
import concurrent.futures
import errno
from collections.abc import Awaitable
from typing import Any, TypeVar

from gpuio._api.context import Context
from gpuio._base.errors import ClosedError
from gpuio._core import Request
from gpuio.device import status_error
from gpuio.transports.remote.loops import wrap_future
from gpuio.transports.remote.wire import Frame

T = TypeVar("T")
Options = dict[str, Any]


def options_of(ctx: Context, frame: Frame) -> Options:
    deadline = ctx.time() + frame.timeout_us / 1e6 if frame.timeout_us else None
    return {"priority": frame.priority, "deadline": deadline, "wait": False}


def outcome(request: Request[T]) -> Awaitable[T]:
    """Of either kind of context's. A cancel is passed on, and waited for."""
    if isinstance(request, concurrent.futures.Future):
        return wrap_future(request, request.cancel)
    return request


def as_os_error(error: BaseException) -> OSError:
    """What a client is told. Messages of other kinds name the server's own paths."""
    if isinstance(error, OSError):
        return error
    if isinstance(error, asyncio.CancelledError):
        return OSError(errno.ECANCELED, "The request was cancelled")
    if isinstance(error, ValueError):
        return status_error(errno.ESHUTDOWN if isinstance(error, ClosedError) else errno.EINVAL)
    return OSError(errno.EIO, f"The server met a {type(error).__name__}")
