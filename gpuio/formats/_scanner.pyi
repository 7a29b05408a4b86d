"""The C extension that goes through the bytes of a header. It releases the GIL for a long one."""

from typing import Any

def join(first: Any, second: Any, /) -> bytes:
    """Return the bytes of two contiguous buffers, one after the other."""

def depth(text: memoryview, /) -> int:
    """Return how deep the brackets of JSON nest. The text need not be valid."""

def split_object(text: bytes, start: int, end: int, range_key: bytes, /) -> tuple[bytes, bytes]:
    """Split the JSON object in `text[start:end]`, as csrc/json_split.h explains.

    Return the table of its members, and the text of their keys. Raise ValueError if the text does
    not have the outline of one object.
    """

def skip_strings(data: bytes, start: int, count: int, is_big_endian: bool, /) -> tuple[int, int]:
    """Skip up to `count` strings of a GGUF header, as far as they lie wholly within the data.

    Return the offset after the last of those, and how many strings remain.
    """
