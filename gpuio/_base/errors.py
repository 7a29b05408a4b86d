"""The errors that gpuio adds to OSError's family."""


class Error(Exception):
    """The base of gpuio's own errors. What the operating system reports is a plain OSError."""


class DeadlineError(Error, TimeoutError):
    """The request's deadline passed. It has stopped, and its buffer may be used again."""


class ShortReadError(Error, EOFError):
    """The object ends before the buffer is full."""


class StalledError(Error):
    """The target does not answer, and may yet touch the buffer: do not use that again.

    This is no OSError, so that a retry loop does not catch it.
    """


class UnavailableError(Error):
    """A package, driver or device is missing."""


class FormatError(Error, ValueError):
    """A file is not what it should be."""


class ClosedError(RuntimeError, ValueError):
    """Use of a closed context or handle: a RuntimeError as in asyncio, a ValueError as in io."""


ARGUMENT_ERRORS = ValueError, BufferError, TypeError


def with_source_name(source: str, error: Exception) -> Exception:
    """A complaint about an argument, which says what source it was given with."""
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"{source}: {error}")
