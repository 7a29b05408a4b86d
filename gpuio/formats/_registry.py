"""The table of the formats that gpuio reads, and the choice of one for a file."""

from gpuio._base.errors import FormatError
from gpuio.formats import gguf, npy, npz, pytorch, safetensors, sharded
from gpuio.formats._format import FileFormat

FORMATS: list[FileFormat] = [
    npy.FORMAT,
    pytorch.FORMAT,
    npz.FORMAT,  # This matches any zip archive, so it follows PyTorch's.
    gguf.FORMAT,
    sharded.FORMAT,
    safetensors.FORMAT,
]
"""Add a new format here, before safetensors, which has no magic number and so is tried last."""


def format_by_suffix(path: str) -> FileFormat | None:
    path = path.lower()
    return next((each for each in FORMATS if path.endswith(each.suffix)), None)


def identify(path: str, prefix: bytes) -> FileFormat:
    """Return the format in which to load a file. The suffix decides, and else the first bytes.

    Regions and the blobs of a Hugging Face cache have no suffix. A file that matches nothing is
    taken for safetensors, whose parser then says what the file seems to be.
    """
    by_suffix = format_by_suffix(path)
    if by_suffix and by_suffix.suffix_decides:
        return by_suffix
    return next((f for f in FORMATS if f.matches(prefix)), by_suffix or safetensors.FORMAT)


def array_format(path: str) -> FileFormat | None:
    """Return the format that a file's suffix gives, if an on-demand array can have it."""
    found = format_by_suffix(path)
    return found if found and found.is_plain and found.suffix_decides else None


def identify_for_name(path: str, prefix: bytes) -> FileFormat:
    """Return the format in which to find an on-demand array by its name, or raise FormatError.

    As in `identify`, the suffix decides, then the first bytes, and safetensors is the last resort.
    But only a plain format of named tensors is chosen.
    """
    by_suffix = format_by_suffix(path)
    holds_named = by_suffix and by_suffix.is_plain and not by_suffix.is_single_array
    last_resort = by_suffix if by_suffix and holds_named else safetensors.FORMAT
    if last_resort is by_suffix and by_suffix.suffix_decides:
        return by_suffix
    if by_suffix and not by_suffix.is_plain and by_suffix.matches(prefix):
        raise FormatError(
            f"only load() reads the {by_suffix.name} format: an on-demand array needs a file "
            "that holds the tensor's bytes as they are, such as safetensors"
        )
    found = next((f for f in FORMATS if f.is_plain and f.matches(prefix)), last_resort)
    if found.is_single_array:
        raise FormatError(f"it is a {found.name} file, which holds one array: leave out name=")
    return found


def recognize_array(prefix: bytes) -> FileFormat | None:
    """Return the format of a file that may hold just one array, if it starts like one."""
    # `torch.save` takes one tensor too.
    candidates = (f for f in FORMATS if f is pytorch.FORMAT or (f.is_single_array and f.is_plain))
    return next((each for each in candidates if each.matches(prefix)), None)


def starts_like_tensors(prefix: bytes, size: int) -> bool:
    """Return whether a file of this size seems to hold tensors, without parsing its header."""
    # An index holds no tensors. Safetensors has no magic number, so its length must fit too.
    with_magic = (each for each in FORMATS if each not in (sharded.FORMAT, safetensors.FORMAT))
    is_safetensors = safetensors.matches(prefix) and 0 < safetensors.json_bytes(prefix) < size
    return is_safetensors or any(each.matches(prefix) for each in with_magic)
