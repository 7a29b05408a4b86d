"""The errors that gpuio adds to OSError's family.

A failure of IO is an `OSError` or one of its usual subclasses, and is the same on every engine. It
has an `errno`, and its `filename` is the source, with any secret masked.

- `EIO` also stands for a fault on the GPU.
- `ESPIPE` means that the source is a FIFO, a socket, or a device that is no raw drive on `nvme://`.
- `ESTALE` means that an array's file was replaced or removed under a store, or kept changing under
  a fetch. It also means that an object in a bucket changed under a request, a handle or an array.

A closed context, handle or array raises an error that is both a `RuntimeError` and a `ValueError`.
"""


class Error(Exception):
    """The base of gpuio's own errors. What the operating system reports is a plain OSError."""


class DeadlineError(Error, TimeoutError):
    """The request's deadline passed. It has stopped, and its buffer may be used again.

    It is a `TimeoutError`, whose `errno` is `ETIMEDOUT`.
    """


class ShortReadError(Error, EOFError):
    """The source ends before the buffer is full. It is an `EOFError`."""

    filename: str | None = None
    """The source as it was given, with any secret masked."""


class StalledError(Error):
    """The target does not answer, and may yet touch the buffer: do not use that again.

    A hung mount is such a target. The error is raised `stall_timeout` after a cancel or a deadline,
    and a task that had been cancelled is then cancelled again. gpuio keeps the buffer alive. The
    target's other requests fail in the same way until it answers. Leaving a context stops the
    requests of any target that has made no progress for that long, and does not wait for them.

    This is not an `OSError`, so that a retry loop does not catch it.
    """


class UnavailableError(Error):
    """A package, a driver or a device is missing.

    It is also raised for a source with `?fallback=false` that cannot take the fastest path.
    """


class FormatError(Error, ValueError):
    """A file is damaged, or is not in the format that the call needs.

    It is a `ValueError`. Transfers of raw bytes never raise it.
    """


class ClosedError(RuntimeError, ValueError):
    """A closed context, handle or array was used.

    It is a RuntimeError, as in asyncio, and a ValueError, as in io.
    """


ARGUMENT_ERRORS = ValueError, BufferError, TypeError


def with_source_name(source: str, error: Exception) -> Exception:
    """Return a copy of an error about an argument, which names the source of the call."""
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"{source}: {error}")
