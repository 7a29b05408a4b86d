"""GGUF files, written from the format's description."""

import struct

CODES = {**dict(enumerate("BbHhIif?")), 10: "Q", 11: "q", 12: "d"}
UINT16, UINT32, STRING, ARRAY = 2, 4, 8, 9
F32, F16, Q8_0, Q4_K, I32 = 0, 1, 8, 12, 26


def encoded(kind, value, order="<"):
    """An array's value is the type of its items, and a list of their values."""
    if kind == STRING:
        data = value.encode("utf-8", "surrogateescape")
        return struct.pack(f"{order}Q", len(data)) + data
    if kind != ARRAY:
        return struct.pack(order + CODES[kind], value)
    start = struct.pack(f"{order}IQ", value[0], len(value[1]))
    return start + b"".join(encoded(value[0], item, order) for item in value[1])


def decoded(kind, value):
    return [decoded(value[0], item) for item in value[1]] if kind == ARRAY else value


def gguf_file(metadata, tensors, order="<", version=3):
    """`metadata` has a type and a value for each key, and `tensors` a type, a shape and bytes."""
    alignment = metadata.get("general.alignment", (UINT32, 32))[1] or 1
    header = b"GGUF" + struct.pack(f"{order}IQQ", version, len(tensors), len(metadata))
    for key, (kind, value) in metadata.items():
        header += encoded(STRING, key, order) + encoded(UINT32, kind, order)
        header += encoded(kind, value, order)
    data = b""
    for name, (kind, shape, content) in tensors.items():
        data += bytes(-len(data) % alignment)
        fields = len(shape), *shape[::-1], kind, len(data)
        header += encoded(STRING, name, order) + struct.pack(f"{order}I{len(shape)}QIQ", *fields)
        data += content
    return header + bytes(-len(header) % alignment) + data
