"""A bad file is refused with a `FormatError` that names it and the likely cause.

That covers a Git LFS pointer, an HTML page, a file that is cut short, a missing shard, overlapping
tensors, and another format, such as Parquet or a plain pickle. The time and the memory that headers
take grow in proportion to the file's size, within these limits:

- A safetensors header, an index, a zip directory and a GGUF header may each have 100 MB. JSON may
  be 500 levels deep, and GGUF's arrays 16. A GGUF model may have 65,535 files.
- A tensor may have 64 axes.
- Nested state may have 100 levels, so it cannot hold itself. Keys whose hashes collide, such as
  several hundred multiples of `2**61 - 1`, are refused by a load and by a save.
- A `.npy` header may have 1 MiB, and about 75,000 fields. Fields that are nested more than four
  deep count for more.
- Of the `.npz` members that one request uses, the headers of over 10,000 bytes, which NumPy refuses
  by default, may together have 1 MiB plus a quarter of the file. Their different dtypes may have
  about 75,000 fields in all, and all their records about 300,000, or more in a larger file. At most
  4 KiB may follow the array in a compressed member.
- The pickle of a PyTorch file may have 100 MB and 32 million instructions, which is about 800,000
  tensors. A compressed one may inflate to 100 times the file's size, or to 1 MiB. An integer may
  have 1,024 bytes, or 255 in a save.
- Such a pickle may reuse a million values plus two for each of its bytes, as keys or attributes or
  in values that hold tensors. A tensor counts as 16. The indices of its sparse tensors, and the
  parts of its quantized and nested ones, may have 16 MiB plus 64 times the size of its storages.
"""

import contextlib
from collections.abc import Iterator

from gpuio._base.errors import FormatError
from gpuio.formats._signatures import likely_format

# Each message here calls the file "it", and `naming` adds the name.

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
