"""The folders and names of the simulated machines.

As on a real disk, a name belongs to its folder: syncing a file does not save its name, and syncing
a folder saves every name in it, whatever has become of those files' bytes.
"""

import collections
import errno
import os
from collections.abc import Callable

from gpuio.testing._sim_path import SimPath
from gpuio.testing._sparse_file import SparseFile


def os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class Folder:
    size = 0

    def __init__(self, mtime_ns: int) -> None:
        self.mtime_ns = mtime_ns
        self.entries: dict[str, SparseFile | Folder] = {}
        self.tied: list[Folder] = []
        """The folders that a rename has linked it to since its last sync. They sync together."""
        self._undo: dict[str, SparseFile | Folder | None] = {}

    def set(self, name: str, node: "SparseFile | Folder | None", mtime_ns: int) -> None:
        self._undo.setdefault(name, self.entries.get(name))
        self._assign(name, node)
        self.mtime_ns = mtime_ns

    def set_durably(self, name: str, node: SparseFile) -> None:
        self._undo.pop(name, None)
        self.entries[name] = node

    def make_folder(self, name: str, mtime_ns: int) -> None:
        """Make a folder that is durable at once, unless its name's removal is not durable yet."""
        folder = Folder(mtime_ns)
        if name in self._undo:
            folder.tied.append(self)
        self.entries[name] = folder

    def sync(self) -> None:
        folders = [self]
        while folders:
            folder = folders.pop()
            folders += folder.tied
            folder._undo, folder.tied = {}, []

    def roll_back(self) -> None:
        folders = [self]  # Folders may be nested too deeply for recursion.
        while folders:
            folder = folders.pop()
            for name, node in folder._undo.items():
                folder._assign(name, node)
            folder._undo, folder.tied = {}, []
            for node in folder.entries.values():
                if isinstance(node, Folder):
                    folders.append(node)
                else:
                    node.roll_back()

    def _assign(self, name: str, node: "SparseFile | Folder | None") -> None:
        if node is None:
            self.entries.pop(name, None)
        else:
            self.entries[name] = node


class FileSystem:
    def __init__(
        self, timestamp: Callable[[], int], on_freed: Callable[[SimPath, int], None]
    ) -> None:
        self.timestamp = timestamp
        self.roots: dict[str, Folder] = {}
        self._on_freed = on_freed

    def find(self, path: SimPath) -> SparseFile | Folder:
        node: SparseFile | Folder = self._root(path.machine)
        for name in path.parts:
            if isinstance(node, SparseFile):
                raise os_error(errno.ENOTDIR)
            if name not in node.entries:
                raise os_error(errno.ENOENT)
            node = node.entries[name]
        return node

    def exists(self, path: SimPath) -> bool:
        try:
            self.find(path)
        except OSError:
            return False
        return True

    def content(self, path: SimPath) -> SparseFile:
        if isinstance(node := self.find(path), Folder):
            raise os_error(errno.EISDIR)
        return node

    def folder(self, path: SimPath, sync: bool = False) -> Folder:
        """Return a folder, and make it if need be, since `os.makedirs` does not reach us.

        With `sync`, each new folder changes and syncs its parent, as a real `Context.mkdir` does.
        """
        folder = self._root(path.machine)
        for name in path.parts:
            if name not in folder.entries and sync:
                folder.set(name, Folder(self.timestamp()), self.timestamp())
                folder.sync()
            elif name not in folder.entries:
                folder.make_folder(name, self.timestamp())
            if isinstance(node := folder.entries[name], SparseFile):
                raise os_error(errno.ENOTDIR)
            folder = node
        return folder

    def parent_for(self, path: SimPath) -> Folder:
        """Return the folder in which a file can be given this name."""
        folder = self.folder(path.parent)
        if not path.parts or isinstance(folder.entries.get(path.parts[-1]), Folder):
            raise os_error(errno.EISDIR)
        return folder

    def link(self, path: SimPath, content: SparseFile) -> None:
        self._set(self.parent_for(path), path, content)

    def remove(self, path: SimPath) -> None:
        self.content(path)
        self._set(self.parent_for(path), path, None)

    def remove_folder(self, path: SimPath) -> None:
        """Remove a folder that exists, and that is no machine's root."""
        if self.folder(path).entries:
            raise os_error(errno.ENOTEMPTY)
        self._set(self.folder(path.parent), path, None)

    def rename(self, old: SimPath, new: SimPath) -> None:
        node = self.find(old)
        if old == new:
            return
        if isinstance(node, SparseFile):
            into = self.parent_for(new)
            if new.parts[-1] in into.entries:  # The local transport syncs in this case too.
                node.sync()
        elif old.contains(new) or not new.parts:
            raise os_error(errno.EINVAL)
        else:
            into = self.folder(new.parent)
            existing = into.entries.get(new.parts[-1])
            if isinstance(existing, SparseFile) or (existing and existing.entries):
                raise os_error(
                    errno.ENOTDIR if isinstance(existing, SparseFile) else errno.ENOTEMPTY
                )
        out_of = self.folder(old.parent)
        out_of.set(old.parts[-1], None, self.timestamp())
        self._set(into, new, node)
        if into is not out_of:
            into.tied.append(out_of)
            out_of.tied.append(into)

    def roll_back(self, machine: str) -> None:
        lost = collections.Counter(self.sizes())
        self.roots[machine].roll_back()
        lost.subtract(self.sizes())
        for path, nbytes in lost.items():
            self._on_freed(path, nbytes)

    def sizes(self) -> dict[SimPath, int]:
        """Return the size of every file."""
        sizes = {}
        folders = [(SimPath(machine, ()), root) for machine, root in self.roots.items()]
        for (machine, parts), folder in folders:
            for name, node in folder.entries.items():
                if isinstance(node, Folder):
                    folders.append((SimPath(machine, (*parts, name)), node))
                else:
                    sizes[SimPath(machine, (*parts, name))] = node.size
        return sizes

    def _root(self, machine: str) -> Folder:
        if machine not in self.roots:
            self.roots[machine] = Folder(self.timestamp())
        return self.roots[machine]

    def _set(self, folder: Folder, path: SimPath, node: SparseFile | Folder | None) -> None:
        if existing := folder.entries.get(path.parts[-1]):
            self._on_freed(path, existing.size)
        folder.set(path.parts[-1], node, self.timestamp())
