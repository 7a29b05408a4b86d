"""What a shared region inherits from the one that it has replaced.

A save gives a region's name to a new file. The context that created the first file must still
remove the name when it closes, even if another process did the save, and every later file must be
on the same NUMA node. A region's file holds nothing but its bytes, so these facts are kept in a
second folder, as a symlink that is named after the file's inode. A symlink is written in one step,
and takes no page of a /dev/shm that may be full.
"""

import contextlib
import os
import re
from typing import NamedTuple

_VERSION_1 = re.compile(r"v1 origin=(\d+) node=(\d*)")


class Lineage(NamedTuple):
    origin: int
    """The inode of the region's first file, which is its owner's token."""
    node: int | None = None


def read(folder_fd: int | None, inode: int) -> Lineage:
    """Return a file's lineage. A file without a record is its own origin."""
    text = ""
    if folder_fd is not None:
        with contextlib.suppress(FileNotFoundError):
            text = os.readlink(str(inode), dir_fd=folder_fd)
    if match := _VERSION_1.fullmatch(text):
        return Lineage(int(match[1]), int(match[2]) if match[2] else None)
    return Lineage(inode)


def write(folder_fd: int, inode: int, lineage: Lineage) -> None:
    """Record a file's lineage, in place of any record that an earlier file with its inode left."""
    remove(folder_fd, inode)
    if lineage != Lineage(inode):
        text = f"v1 origin={lineage.origin} node={'' if lineage.node is None else lineage.node}"
        os.symlink(text, str(inode), dir_fd=folder_fd)


def remove(folder_fd: int | None, inode: int) -> None:
    if folder_fd is not None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(str(inode), dir_fd=folder_fd)
