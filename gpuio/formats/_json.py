"""Parses JSON from a file, which may be long or hostile, with the standard library's parser.

That parser holds the GIL for the whole of its text, so a long object is split into its members
first. It also recurses in C until Python's recursion limit. In a program that has raised the limit,
a megabyte of opening brackets overflows the stack, which kills the process. So the depth is bounded
first.
"""

import json
import re
from typing import Any

import numpy as np

from gpuio._runtime.gil import paced, paced_slices, share_gil, untracked
from gpuio.formats import _scanner

MAX_JSON_DEPTH = 500
KEYS_PER_PARSE = 512
STRING_BYTES_PER_PARSE = 32 << 10

_MEMBER = np.dtype(
    [
        (column, np.int64)
        for column in ("key_end", "start", "end", "first_alike", "range_start", "range_end")
    ]
)
"""This is `JsonMember` in csrc/json_split.h."""
_PLAIN_RUN = re.compile(rb"[^\\\x80-\xff]{6}")
"""A string can be cut after this, which cannot end within an escape or a character."""
_PLAIN_DECODER = json.JSONDecoder()


def check_depth(text: bytes, start: int = 0) -> None:
    """Raise ValueError if the JSON from `start` on is nested more than `MAX_JSON_DEPTH` deep."""
    if _scanner.depth(memoryview(text)[start:]) > MAX_JSON_DEPTH:
        raise ValueError(f"it is nested more than {MAX_JSON_DEPTH} levels deep")


class JsonObject:
    """A JSON object as a table, with a row for each member. Every method may raise ValueError.

    The constructor checks only the object's outline. The text is valid if `keys` succeeds too, and
    so does `value` for each row that `first_alike` names. csrc/json_split.h explains that column,
    and ranges.
    """

    def __init__(
        self,
        text: bytes,
        start: int = 0,
        end: int | None = None,
        *,
        range_key: str = "",
        decoder: json.JSONDecoder = _PLAIN_DECODER,
        errors: str = "strict",
    ) -> None:
        """`text` is UTF-8. `errors` is as for `bytes.decode`."""
        self._text, self._decoder, self._errors = text, decoder, errors
        quoted_key = f'"{range_key}"'.encode() if range_key else b""
        end = len(text) if end is None else end
        table, self._keys = _scanner.split_object(text, start, end, quoted_key)
        self._members = members = np.frombuffer(table, _MEMBER)
        self.first_alike = members["first_alike"]
        self.range_starts, self.range_ends = members["range_start"], members["range_end"]

    def keys(self) -> list[str]:
        """Return the key of each row. A key may come more than once."""
        keys: list[str] = untracked([])
        start = 0
        for rows in paced_slices(len(self._members), KEYS_PER_PARSE):
            end = int(self._members["key_end"][rows.stop - 1])
            listed = b"[%b]" % self._keys[start : end - 1]
            keys += self._parse(listed, f"a name after the first {rows.start}")
            start = end
        return keys

    def value(self, row: int) -> Any:
        start, end = self._span(row)
        if end - start > STRING_BYTES_PER_PARSE and self._text[start] == ord('"'):
            return self._long_string(start, end)
        text = self._text[start:end]
        if len(text) > MAX_JSON_DEPTH:
            check_depth(text)
        return self._parse(text, f"the value at byte {start}")

    def values(self) -> list[Any]:
        """Return the value of each row, where none has a range. Equal ones may be one object."""
        values: list[Any] = []
        for rows in paced_slices(len(self._members)):
            for row, first in paced(enumerate(self.first_alike[rows].tolist(), rows.start)):
                values.append(values[first] if first < row else self.value(row))
        return values

    def object_at(self, row: int) -> "JsonObject | None":
        """Split a row's value in turn, or return None if that is no object."""
        start, end = self._span(row)
        if self._text[start] != ord("{"):
            return None
        return JsonObject(self._text, start, end, decoder=self._decoder, errors=self._errors)

    def _span(self, row: int) -> tuple[int, int]:
        _, start, end, *_ = self._members.item(row)
        return start, end

    def _long_string(self, start: int, end: int) -> str:
        parts, at, where = [], start + 1, f"the value at byte {start}"
        while run := _PLAIN_RUN.search(self._text, at + STRING_BYTES_PER_PARSE, end - 1):
            parts.append(self._parse(b'"%b"' % self._text[at : run.end()], where))
            at = run.end()
            share_gil()
        parts.append(self._parse(b'"%b' % self._text[at:end], where))
        return "".join(parts)

    def _parse(self, part: bytes, where: str) -> Any:
        try:
            return self._decoder.decode(part.decode("utf-8", self._errors))
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise ValueError(f"in {where}: {error}") from None
