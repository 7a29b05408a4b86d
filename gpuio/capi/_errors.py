"""Turns an exception into the negative errno and the message that C gets."""

import concurrent.futures
import errno
import io
import os
import sys
from collections.abc import Callable
from typing import Any

import gpuio
from gpuio._base.errors import ClosedError

CResult = tuple[int, bytes]
"""A count and no message, or a negative errno and its message."""

# The first type that matches applies, so each subclass comes before its base.
_ERRNO_BY_TYPE: dict[type[BaseException], int] = {
    gpuio.StalledError: errno.ENOTRECOVERABLE,
    gpuio.ShortReadError: errno.ENODATA,
    gpuio.UnavailableError: errno.ENOTSUP,
    gpuio.FormatError: errno.EBADMSG,
    concurrent.futures.CancelledError: errno.ECANCELED,
    ClosedError: errno.EBADF,
    io.UnsupportedOperation: errno.EPERM,
    IndexError: errno.ERANGE,
    ValueError: errno.EINVAL,
    TypeError: errno.EINVAL,
    OverflowError: errno.EINVAL,
    MemoryError: errno.ENOMEM,
}
# These errnos tell C that its buffer is still in use. If a file system gives one, C gets EIO.
_RESERVED_ERRNOS = (errno.ENOTRECOVERABLE, errno.EINPROGRESS)


class ErrnoError(Exception):
    """`ErrnoError(errno, message)` reaches C as it is, even if the errno is reserved."""


def call_for_c(function: Callable[..., int | None], *arguments: Any) -> CResult:
    """Call a function, and return its result or its exception in the form that C takes."""
    try:
        return function(*arguments) or 0, b""
    except BaseException as error:
        code, text = errno_and_message(error)
    text = text.replace("\0", r"\0") or os.strerror(code)
    try:
        # With this encoding, a path in the message has the bytes that C gave.
        return -code, os.fsencode(text)
    except UnicodeError:
        return -code, text.encode(sys.getfilesystemencoding(), "backslashreplace")


def errno_and_message(error: BaseException) -> tuple[int, str]:
    if isinstance(error, ErrnoError):
        return error.args[0], error.args[1]
    if isinstance(error, OSError) and error.errno:
        text = f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror)
        return errno.EIO if error.errno in _RESERVED_ERRNOS else error.errno, text
    for kind, code in _ERRNO_BY_TYPE.items():
        if isinstance(error, kind):
            return code, str(error)
    return errno.EIO, repr(error)
