"""GGUF, the format of llama.cpp, has typed metadata, a list of tensors, and then their bytes.

gpuio reads versions 2 and 3, in either byte order and with any `general.alignment`. It does not
write GGUF. Shapes have the outermost axis first, as in NumPy, which is the reverse of the file's.

- `Context.inspect` gives the metadata, with numbers, text and lists. Bytes that are not UTF-8 are
  kept as `surrogateescape` does. A load skips the metadata.
- A quantized tensor comes as its bytes, with a row of blocks along the last axis. In its
  `TensorInfo`, `packed` is the type, such as "Q4_K", and `packed_shape` counts its elements.
- A type that gpuio does not know is a `FormatError`, only if that tensor is asked for.
- Any of `x-00001-of-00003.gguf` and its siblings, or their folder, stands for the whole model. To
  read just one, pass it in a list. `Context.array` opens any tensor of one file.
"""

import re
from collections.abc import Container

from gpuio._base.errors import FormatError
from gpuio._runtime import lazy_import
from gpuio.formats._format import FileFormat, Header, Scan

MAGIC = b"GGUF"
_SPLIT_NAME = r"(?is)(.*-)(\d{5})(-of-)(\d{5})(\.gguf)"


def matches(prefix: bytes) -> bool:
    return prefix.startswith(MAGIC)


def scan(prefix: bytes, size: int, wanted: Container[str] | None) -> Scan[Header]:
    """The parser is imported only for the first such file."""
    header: Header = yield from lazy_import.module("gpuio.formats._gguf_header").scan(prefix, size)
    return header


FORMAT = FileFormat("GGUF", ".gguf", matches, scan, suffix_decides=False)


def split_names(name: str, split: tuple[int, int]) -> list[str]:
    """Return the names of all the files of a split model, given the name and the split of one."""
    number, count = split
    match = re.fullmatch(_SPLIT_NAME, name)
    if not match or (int(match[2]), int(match[4])) != (number + 1, count):
        raise FormatError(
            f"it is file {number + 1} of a model of {count}, but its name does not end with "
            f"-{number + 1:05}-of-{count:05}.gguf, so the others cannot be found: "
            "pass them all as a list"
        )
    stem, _, *rest = match.groups()
    return [f"{stem}{each:05}{''.join(rest)}" for each in range(1, count + 1)]
