"""Bounds the depth of JSON from a file, before the standard library parses it.

That parser recurses in C until Python's recursion limit. In a program that has raised the limit,
a megabyte of opening brackets overflows the stack, which kills the process.
"""

import numpy as np

MAX_JSON_DEPTH = 500

# A *mark* is a quote or a bracket. Each changes the depth by one step, unless it is in a string.
_OTHER_BYTES = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = bytes.maketrans(b'"[{]}', b"\x00\x01\x01\xff\xff")
"""As int8, the steps are 0 for a quote, 1 for an opening bracket and -1 for a closing one."""
_MARKS_PER_CHUNK = 1 << 16


def check_depth(text: str) -> str:
    """Return the text, or raise ValueError if it is nested more than `MAX_JSON_DEPTH` deep."""
    data = text.encode("utf-8", "surrogatepass")
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Most strings hold no bracket, and leave only a pair of quotes, which changes nothing.
    marks = data.translate(None, _OTHER_BYTES).replace(b'""', b"")
    if len(marks) <= MAX_JSON_DEPTH:
        return text
    all_steps = np.frombuffer(marks.translate(_DEPTH_STEPS), np.int8)
    quotes = depth = 0
    for start in range(0, all_steps.size, _MARKS_PER_CHUNK):
        steps = all_steps[start : start + _MARKS_PER_CHUNK]
        quote_counts = quotes + np.cumsum(steps == 0)
        depths = depth + np.cumsum(np.where(quote_counts & 1, 0, steps))
        if depths.max() > MAX_JSON_DEPTH:
            raise ValueError(f"it is nested more than {MAX_JSON_DEPTH} levels deep")
        quotes, depth = int(quote_counts[-1]), int(depths[-1])
    return text
