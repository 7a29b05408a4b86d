"""What a save needs from a file format: the file's tensors, and the bytes around them."""

from collections.abc import Callable
from typing import NamedTuple

from gpuio.checkpoints._save_table import SaveTable
from gpuio.formats import Column

NOT_WRITTEN = -1


class Framing(NamedTuple):
    """All the bytes of a file that are not a tensor's, and where the tensors go between those."""

    data: bytearray
    """The bytes in the file's order. They fill whatever the tensors leave, such as a header."""
    offsets: Column
    """For each row of the table, its offset in the file, or `NOT_WRITTEN`. No two overlap."""
    crc_positions: Column | None = None
    """If the format has checksums, this has two columns. For each row of the table that is written,
    they are the positions in `data` that get its CRC-32, as 4 bytes in little-endian order."""


class FileDraft(NamedTuple):
    """A file as the application's call has noted it. Its framing may be made later, on a thread."""

    table: SaveTable
    make_framing: Callable[[Column], Framing]
    """This is given the size of each row. It raises ValueError if the file would pass a limit."""
    text_length: int = 0
    """About how much text the framing has besides the tensors' entries."""
