"""Parses the Python literal in a .npy header.

`ast.literal_eval` builds a syntax tree first, which for a header of 1 MiB takes seconds and
hundreds of megabytes. This takes about as much memory as the value does.
"""

import re
from collections.abc import Iterator

MAX_BRACKET_DEPTH = 200
"""Python's own parser has the same limit, so NumPy reads nothing deeper."""

_ESCAPE = r"""\\[\\'"abfnrtvxuU0-3]"""
_TOKEN = re.compile(
    rf"""
    (
        [][(){{}},:]
        | [ub]?'(?:[^'\\\n]++|{_ESCAPE})*+'
        | [ub]?"(?:[^"\\\n]++|{_ESCAPE})*+"
        | [\w.+-]++
    )
    | \S.*  # Anything else gives an empty token, which stands for the rest of the text.
    """,
    re.VERBOSE | re.DOTALL,
)
_INTEGER = re.compile(r"[+-]?\d+L?")  # Python 2 wrote some with an L.
_CONSTANTS = {"True": True, "False": False, "None": None}
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


def parse(text: str) -> object:
    """Parse text, bytes, numbers, constants, tuples, lists, and dicts whose keys are text.

    Raise ValueError for anything else.
    """
    found = _TOKEN.findall(text.strip())
    if not found or not found[-1]:
        raise ValueError("the text is empty, or holds what no literal can")
    tokens = iter(found)
    try:
        value = _value(next(tokens), tokens, 0)
    except StopIteration:
        raise ValueError("the literal has no end") from None
    if next(tokens, None):
        raise ValueError("something follows the literal")
    return value


def _value(token: str, tokens: Iterator[str], depth: int) -> object:
    if not (closer := _CLOSERS.get(token)):
        return _scalar(token)
    if depth == MAX_BRACKET_DEPTH:
        raise ValueError("the literal is nested too deeply")
    items: list[object] = []
    keys: list[object] = []
    while (token := next(tokens)) != closer:
        if closer == "}":
            keys.append(key := _scalar(token))
            if not isinstance(key, str) or next(tokens) != ":":
                raise ValueError("a key is not text, or has no colon after it")
            token = next(tokens)
        items.append(_value(token, tokens, depth + 1))
        if (token := next(tokens)) == closer:
            if closer == ")" and len(items) == 1:
                return items[0]  # Without a comma, parentheses make no tuple.
            break
        if token != ",":
            raise ValueError("a comma is missing")
    if closer == "}":
        return dict(zip(keys, items, strict=True))
    return items if closer == "]" else tuple(items)


def _scalar(token: str) -> object:
    if token[-1] in "'\"":
        return _string(token)
    if token in _CONSTANTS:
        return _CONSTANTS[token]
    if _INTEGER.fullmatch(token):
        return int(token.removesuffix("L"))
    return complex(token) if token[-1] == "j" else float(token)


def _string(token: str) -> str | bytes:
    prefix, _, text = token[:-1].partition(token[-1])
    if "\\" in text:
        text = text.encode("latin1", "backslashreplace").decode("unicode_escape")
    return text.encode("latin1") if prefix == "b" else text
