"""What a shared region inherits from the one that it has replaced.

A save gives a region's name to a new file. The context that made the first file must still remove
the name when it closes, even if another process did the save, and every later file must be on the
same NUMA node. A region's file holds nothing but its bytes, so these facts are kept in a second
folder, as a symlink that is named after the file's inode. A symlink is written in one step, and
takes no page of a /dev/shm that may be full.
"""

import contextlib
import os
import re
from typing import NamedTuple

_VERSION_1 = re.compile(r"v1 origin=(\d+) node=(\d*)")


class Lineage(NamedTuple):
    origin: int
    """The inode of the file that the region was first made as."""
    node: int | None = None


def read(folder: int | None, inode: int) -> Lineage:
    """A file without a record is its own origin."""
    text = ""
    if folder is not None:
        with contextlib.suppress(FileNotFoundError):
            text = os.readlink(str(inode), dir_fd=folder)
    if found := _VERSION_1.fullmatch(text):
        return Lineage(int(found[1]), int(found[2]) if found[2] else None)
    return Lineage(inode)


def write(folder: int, inode: int, lineage: Lineage) -> None:
    forget(folder, inode)
    if lineage != Lineage(inode):
        text = f"v1 origin={lineage.origin} node={'' if lineage.node is None else lineage.node}"
        os.symlink(text, str(inode), dir_fd=folder)


def forget(folder: int | None, inode: int) -> None:
    if folder is not None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(str(inode), dir_fd=folder)
