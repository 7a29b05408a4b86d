"""The index of a model that has several files, which says which of them holds each tensor."""

import json
import os
import posixpath
from collections.abc import Container
from typing import Any

from gpuio._base.errors import FormatError
from gpuio._runtime.gil import paced
from gpuio.formats._errors import quoted, wrong_format
from gpuio.formats._format import FileFormat, Header, Scan, read_start
from gpuio.formats._json import JsonObject

MAX_INDEX_BYTES = 100_000_000
MAX_PATH_LENGTH = 4096  # This is Linux's PATH_MAX.

_NO_WEIGHT_MAP = 'it is JSON, but has no "weight_map" from tensors to files'


def matches(prefix: bytes) -> bool:
    # A safetensors file can start with a brace too, but then a zero byte is near.
    text = prefix.decode(json.detect_encoding(prefix), "replace")
    return text.lstrip().startswith("{") and "\0" not in text[:8] and prefix[4:9] != b"\0\0\0\0{"


def scan(prefix: bytes, size: int, wanted: Container[str] | None) -> Scan[Header]:
    if not matches(prefix):
        start = prefix.decode(json.detect_encoding(prefix), "replace").lstrip()[:20]
        why = f'it starts with {quoted(start)}, and a JSON object starts with "{{"'
        raise wrong_format(prefix, "an index of shards", why)
    if size > MAX_INDEX_BYTES:
        raise FormatError(f"it has {size} bytes, and the limit for an index is {MAX_INDEX_BYTES}")
    data = yield from read_start(prefix, size)
    index, metadata = parse_index(data)
    return Header({}, metadata, shard_index=index)


FORMAT = FileFormat("index", ".json", matches, scan, is_plain=False)


def parse_index(data: bytes) -> tuple[dict[str, str], dict[str, str]]:
    """Return each tensor's file, as a path below the index's folder, and the metadata's texts."""
    try:
        names, files, metadata = _members(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"it is not valid JSON ({error}): was it edited, or cut short?") from None
    if names is None:
        raise FormatError(_NO_WEIGHT_MAP)
    index = dict(paced(zip(names, files, strict=True)))  # Of two entries for a name, the last wins.
    paths: dict[str, str] = {}
    for name, file in paced(index.items()):
        if type(file) is not str:
            raise FormatError(_NO_WEIGHT_MAP)
        if file not in paths:
            if not _is_below(file):
                raise FormatError(f"it names {quoted(file)}, which is no file within its folder")
            # One shard may be spelled in many ways, such as "./a" and ".//a", but is read once.
            paths[file] = posixpath.normpath(file)
        index[name] = paths[file]
    return index, metadata


def _members(data: bytes) -> tuple[list[str] | None, list[Any], dict[str, str]]:
    """Return the keys of "weight_map", or None if there is none, their values and the metadata."""
    if (encoding := json.detect_encoding(data)) != "utf-8":
        data = data.decode(encoding, "surrogatepass").encode("utf-8", "surrogatepass")
    top, names, files = JsonObject(data, errors="surrogatepass"), None, []
    metadata: dict[str, str] = {}
    for row, key in enumerate(paced(top.keys())):
        if key == "weight_map" and (members := top.object_at(row)):
            names, files = members.keys(), members.values()
        elif key == "metadata" and (members := top.object_at(row)):
            pairs = paced(zip(members.keys(), members.values(), strict=True))
            metadata = {name: value for name, value in pairs if type(value) is str}
        else:
            top.value(row)  # It must be valid, though nothing needs it.
            names = None if key == "weight_map" else names
    return names, files, metadata


def _is_below(file: str) -> bool:
    """Return whether a relative path names a file within its folder, or a subfolder."""
    try:
        parts = os.fsencode(file).split(b"/")
    except UnicodeEncodeError:
        return False
    is_a_path = "\0" not in file and len(file) <= MAX_PATH_LENGTH
    return is_a_path and b".." not in parts and parts[0] != b"" and parts[-1] not in (b"", b".")
