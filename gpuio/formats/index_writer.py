"""A sharded save writes safetensors files, and the `model.safetensors.index.json` of transformers.

A shard has a name such as `model-save-3fa81c07d2e9-00001-of-00004.safetensors`. Its twelve
hexadecimal digits are a *tag*, which is random and belongs to one save. So no save changes a file
that an earlier index names, and the index alone decides which save a reader gets. The index has
`weight_map`, and in `metadata` the `total_size` and any nested state.
"""

import re
from collections.abc import Iterable, Mapping
from json.encoder import encode_basestring

from gpuio._runtime.gil import paced
from gpuio.formats.safetensors_writer import add_metadata
from gpuio.formats.sharded import MAX_INDEX_BYTES

TAG_BYTES = 6
_NUMBERS = r"-\d{5,}-of-\d{5,}\.safetensors"
WRITING_SUFFIX, PUBLISHING_SUFFIX = MARKER_SUFFIXES = ".writing", ".publishing"
"""While a save runs, it has files of its own name and these suffixes beside its shards."""
_OF_A_SAVE = re.compile(
    rf"((.+)-save-[0-9a-f]{{{2 * TAG_BYTES}}})"
    rf"(?:{_NUMBERS}|{'|'.join(map(re.escape, MARKER_SUFFIXES))})",
    re.DOTALL,
)


def save_name(stem: str, tag: bytes) -> str:
    """Return what the names of a new save's files start with, given `TAG_BYTES` random bytes."""
    return f"{stem}-save-{tag.hex()}"


def shard_names(save: str, count: int) -> list[str]:
    return [f"{save}-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def save_of(stem: str, name: str) -> str | None:
    """Return the name of the save with this stem that a shard or a marker belongs to, if any."""
    found = _OF_A_SAVE.fullmatch(name)
    return found[1] if found and found[2] == stem else None


def is_tagged(name: str) -> bool:
    """Return whether the name is that of a save's shard or marker, with any stem."""
    return bool(_OF_A_SAVE.fullmatch(name))


def is_untagged_shard(stem: str, name: str) -> bool:
    """Return whether Hugging Face's libraries would give a shard this name."""
    return bool(re.fullmatch(re.escape(stem) + _NUMBERS, name))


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
