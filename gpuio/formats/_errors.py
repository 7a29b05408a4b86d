"""The words in which a bad file is refused, and what else it might be."""

import contextlib
from collections.abc import Iterator

from gpuio._base.errors import FormatError
from gpuio.formats._signatures import likely_format


def quoted(value: object) -> str:
    """What a file says may be long, or hold control characters."""
    try:
        text = repr(value)
    except (ValueError, RecursionError):
        return "what it holds"
    return text if len(text) <= 200 else f"{text[:200]}..."


@contextlib.contextmanager
def naming(source: str) -> Iterator[None]:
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


def mistaken(prefix: bytes, kind: str, otherwise: str) -> FormatError:
    if not prefix:
        return FormatError(f"it is empty, not {kind}: did its download fail?")
    if (likely := likely_format(prefix)) and likely.description != kind:
        return FormatError(f"it is not {kind}. It is {likely}")
    return FormatError(f"it is not {kind}: {otherwise}")
