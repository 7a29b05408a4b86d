"""The error for a name that a file, or a load, does not have."""

import itertools
from collections.abc import Iterable, Sequence

from gpuio._runtime import lazy_import
from gpuio._runtime.gil import paced
from gpuio.formats import quoted

MAX_NAMES_COMPARED = 2000
"""An error about a missing name suggests the nearest among so many of the file's names."""
_MAX_NAMES_QUOTED = 100
"""So many are more than `quoted` shows, and so it says that there are more."""


class MissingTensorError(KeyError, ValueError):
    __str__ = ValueError.__str__  # KeyError would put the whole message in quotes.


def mismatch(
    source: str,
    missing: Sequence[str],
    unexpected: Sequence[str],
    present: Iterable[str],
    fills_nothing: bool = False,
) -> MissingTensorError:
    """Describe the names that a load's request reports as missing or unexpected."""
    sentences = [_describe_missing(source, missing, present)] if missing else []
    if unexpected:
        whose = "the file's" if sentences else "its"
        text = f"into lacks {whose} tensor {quoted(unexpected[0])}"
        if len(unexpected) > 1:
            text += f", and {len(unexpected) - 1} more: {quoted(unexpected[1:20])}"
        sentences.append(f"Also, {text}" if sentences else f"{source}: {text}")
    if fills_nothing:
        sentences.append("The load would fill nothing")
    elif missing:
        sentences.append("To skip what is missing, pass strict=False")
    else:
        sentences.append(
            "To load only a part of the file, choose it with names= or pass strict=False"
        )
    return MissingTensorError(". ".join(sentences))


def _describe_missing(source: str, missing: Sequence[str], present: Iterable[str]) -> str:
    with lazy_import.importing("difflib"):
        import difflib

    text = f"{source} has no tensor {quoted(missing[0])}"
    if len(missing) > 1:
        text += f", nor {len(missing) - 1} more: {quoted(missing[1:_MAX_NAMES_QUOTED])}"
    # The comparison takes quadratic time, so long names are left out.
    candidates = [name for name in itertools.islice(present, MAX_NAMES_COMPARED) if len(name) < 200]
    if close := difflib.get_close_matches(str(missing[0])[:200], paced(candidates), 1):
        text += f". The nearest is {quoted(close[0])}"
    return text
