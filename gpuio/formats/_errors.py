"""The messages with which a bad file is refused. Each calls the file "it": see `naming`."""

import contextlib
from collections.abc import Iterator

from gpuio._base.errors import FormatError
from gpuio.formats._signatures import likely_format

MAX_QUOTED_LENGTH = 200


def quoted(value: object) -> str:
    """Return a short, printable form of a value from a file, for a message."""
    text = ""
    try:
        for part in _repr_in_parts(value):
            if len(text := text + part) > MAX_QUOTED_LENGTH:
                return f"{text[:MAX_QUOTED_LENGTH]}..."
    except (ValueError, RecursionError):
        return "what it holds"
    return text


def _repr_in_parts(value: object) -> Iterator[str]:
    """A pickle's lists and tuples can share their items, so that a whole `repr` would never end."""
    if not (type(value) is list or type(value) is tuple) or not value:
        yield repr(value)
        return
    for index, item in enumerate(value):
        yield ", " if index else "[" if type(value) is list else "("
        yield from _repr_in_parts(item)
    yield "]" if type(value) is list else ",)" if len(value) == 1 else ")"


@contextlib.contextmanager
def naming(source: str) -> Iterator[None]:
    """Put the source's name in front of the message of a FormatError that the block raises."""
    try:
        yield
    except FormatError as error:
        raise FormatError(f"{source}: {error}") from None


def damaged(how: str) -> FormatError:
    return FormatError(f"its header is damaged: {how}")


def truncated(needed: int, size: int) -> FormatError:
    return FormatError(
        f"it is {size} bytes long, but its header speaks of {needed}: was its download cut short?"
    )


def wrong_format(prefix: bytes, expected: str, reason: str) -> FormatError:
    """Say that a file is not in the expected format, and what it seems to be, or else `reason`."""
    if not prefix:
        return FormatError(f"it is empty, not {expected}: did its download fail?")
    if (likely := likely_format(prefix)) and likely.description != expected:
        return FormatError(f"it is not {expected}. It is {likely}")
    return FormatError(f"it is not {expected}: {reason}")
