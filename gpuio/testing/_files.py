"""The simulated machines' names.

As on a real disk, a name belongs to its folder: syncing a file does not save its name, and syncing
a folder saves every name in it, whatever has become of those files' bytes.
"""

import collections
import errno
import os
from collections.abc import Callable

from gpuio.testing._sim_path import Place
from gpuio.testing._sparse_file import Blob


def os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class Folder:
    size = 0

    def __init__(self, mtime_ns: int) -> None:
        self.mtime_ns = mtime_ns
        self.entries: dict[str, Blob | Folder] = {}
        self.tied: list[Folder] = []
        """Those that it has swapped a name with since its last sync, and is synced with."""
        self._undo: dict[str, Blob | Folder | None] = {}

    def set(self, name: str, node: "Blob | Folder | None", mtime_ns: int) -> None:
        self._undo.setdefault(name, self.entries.get(name))
        self._assign(name, node)
        self.mtime_ns = mtime_ns

    def set_durably(self, name: str, node: Blob) -> None:
        self._undo.pop(name, None)
        self.entries[name] = node

    def make_folder(self, name: str, mtime_ns: int) -> None:
        """As if it had long been there, unless its name has only just been given up."""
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
        for name, node in self._undo.items():
            self._assign(name, node)
        self._undo, self.tied = {}, []
        for node in self.entries.values():
            node.roll_back()

    def _assign(self, name: str, node: "Blob | Folder | None") -> None:
        if node is None:
            self.entries.pop(name, None)
        else:
            self.entries[name] = node


class Files:
    def __init__(self, stamp: Callable[[], int], on_freed: Callable[[Place, int], None]) -> None:
        self.stamp = stamp
        self.roots: dict[str, Folder] = {}
        self._on_freed = on_freed

    def find(self, place: Place) -> Blob | Folder:
        node: Blob | Folder = self._root(place.machine)
        for name in place.parts:
            if isinstance(node, Blob):
                raise os_error(errno.ENOTDIR)
            if name not in node.entries:
                raise os_error(errno.ENOENT)
            node = node.entries[name]
        return node

    def exists(self, place: Place) -> bool:
        try:
            self.find(place)
        except OSError:
            return False
        return True

    def blob(self, place: Place) -> Blob:
        if isinstance(node := self.find(place), Folder):
            raise os_error(errno.EISDIR)
        return node

    def folder(self, place: Place) -> Folder:
        """Made if need be: applications make their folders by calls that we cannot see."""
        folder = self._root(place.machine)
        for name in place.parts:
            if name not in folder.entries:
                folder.make_folder(name, self.stamp())
            if isinstance(node := folder.entries[name], Blob):
                raise os_error(errno.ENOTDIR)
            folder = node
        return folder

    def home(self, place: Place) -> Folder:
        """The folder in which a file can be given this name."""
        folder = self.folder(_parent(place))
        if not place.parts or isinstance(folder.entries.get(place.parts[-1]), Folder):
            raise os_error(errno.EISDIR)
        return folder

    def link(self, place: Place, blob: Blob) -> None:
        self._set(self.home(place), place, blob)

    def remove(self, place: Place) -> None:
        self.blob(place)
        self._set(self.home(place), place, None)

    def rename(self, old: Place, new: Place) -> None:
        node = self.find(old)
        if old == new:
            return
        if isinstance(node, Blob):
            into = self.home(new)
            if new.parts[-1] in into.entries:  # as the local transport does
                node.sync()
        elif old.holds(new) or not new.parts:
            raise os_error(errno.EINVAL)
        else:
            into = self.folder(_parent(new))
            holder = into.entries.get(new.parts[-1])
            if isinstance(holder, Blob) or (holder and holder.entries):
                raise os_error(errno.ENOTDIR if isinstance(holder, Blob) else errno.ENOTEMPTY)
        out_of = self.folder(_parent(old))
        out_of.set(old.parts[-1], None, self.stamp())
        self._set(into, new, node)
        if into is not out_of:
            into.tied.append(out_of)
            out_of.tied.append(into)

    def roll_back(self, machine: str) -> None:
        lost = collections.Counter(self.sizes())
        self.roots[machine].roll_back()
        lost.subtract(self.sizes())
        for place, nbytes in lost.items():
            self._on_freed(place, nbytes)

    def sizes(self) -> dict[Place, int]:
        """Those of all files."""
        sizes = {}
        folders = [(Place(machine, ()), root) for machine, root in self.roots.items()]
        for (machine, parts), folder in folders:
            for name, node in folder.entries.items():
                if isinstance(node, Folder):
                    folders.append((Place(machine, (*parts, name)), node))
                else:
                    sizes[Place(machine, (*parts, name))] = node.size
        return sizes

    def _root(self, machine: str) -> Folder:
        if machine not in self.roots:
            self.roots[machine] = Folder(self.stamp())
        return self.roots[machine]

    def _set(self, folder: Folder, place: Place, node: Blob | Folder | None) -> None:
        if holder := folder.entries.get(place.parts[-1]):
            self._on_freed(place, holder.size)
        folder.set(place.parts[-1], node, self.stamp())


def _parent(place: Place) -> Place:
    return Place(place.machine, place.parts[:-1])
