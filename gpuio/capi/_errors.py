"""What C is told of an exception."""

import concurrent.futures
import errno
import io
import os
import sys
from collections.abc import Callable
from typing import Any

import gpuio
from gpuio._base.errors import ClosedError

Answer = tuple[int, bytes]
"""A count, or a negative errno and its message."""

_CODES: dict[type[BaseException], int] = {  # the first that fits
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
# These tell C what to do with its buffer, so no file system may give them.
_RESERVED = (errno.ENOTRECOVERABLE, errno.EINPROGRESS)


class Refusal(Exception):
    """Its arguments are an errno and a message."""


def answer_of(function: Callable[..., int | None], *arguments: Any) -> Answer:
    try:
        return function(*arguments) or 0, b""
    except BaseException as error:
        code, text = describe(error)
    text = text.replace("\0", r"\0") or os.strerror(code)
    try:
        return -code, os.fsencode(text)  # so that a path has the bytes that it was given with
    except UnicodeError:
        return -code, text.encode(sys.getfilesystemencoding(), "backslashreplace")


def describe(error: BaseException) -> tuple[int, str]:
    if isinstance(error, Refusal):
        return error.args[0], error.args[1]
    if isinstance(error, OSError) and error.errno:
        text = f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror)
        return errno.EIO if error.errno in _RESERVED else error.errno, text
    for kind, code in _CODES.items():
        if isinstance(error, kind):
            return code, str(error)
    return errno.EIO, repr(error)
