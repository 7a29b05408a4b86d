"""Writes the index of a model that has several files, and names those shards. `sharded` reads it.

The name of each shard has a *tag*, which is random and belongs to one save. So no save changes a
file that an earlier index names, and the index alone decides which save a reader gets.
"""

import re
from collections.abc import Iterable, Mapping
from json.encoder import encode_basestring

from gpuio._runtime.gil import paced
from gpuio.formats.safetensors_writer import add_metadata
from gpuio.formats.sharded import MAX_INDEX_BYTES

TAG_BYTES = 6
_NUMBERS = r"-\d{5,}-of-\d{5,}\.safetensors"
_TAGGED = re.compile(rf"(.+)-save-[0-9a-f]{{{2 * TAG_BYTES}}}{_NUMBERS}", re.DOTALL)


def shard_names(stem: str, tag: bytes, count: int) -> list[str]:
    """Return the names for a new save's shards, given `TAG_BYTES` random bytes."""
    start = f"{stem}-save-{tag.hex()}"
    return [f"{start}-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def stem_of_tagged(name: str) -> str | None:
    """Return the stem, if `shard_names` may have given this name."""
    return found[1] if (found := _TAGGED.fullmatch(name)) else None


def is_shard_of(stem: str, name: str) -> bool:
    """Return whether this library or Hugging Face's would give a shard this name."""
    return stem_of_tagged(name) == stem or bool(re.fullmatch(re.escape(stem) + _NUMBERS, name))


def index_for(
    weight_map: Iterable[tuple[str, str]], total_size: int, metadata: Mapping[str, Iterable[str]]
) -> bytearray:
    """Return a whole index, given each tensor's name and file. `metadata` is as for a header."""
    index = bytearray(b'{\n  "metadata": {')
    add_metadata(index, metadata)
    index += f'"total_size":{total_size}}},\n  "weight_map": {{'.encode()
    for name, file in paced(weight_map):
        index += f"\n    {encode_basestring(name)}: {encode_basestring(file)},".encode()
    if index.endswith(b","):
        index.pop()
    index += b"\n  }\n}\n"
    if len(index) > MAX_INDEX_BYTES:
        raise ValueError(f"its index would have {len(index)} bytes: the limit is {MAX_INDEX_BYTES}")
    return index
