"""The process's regions. However many contexts and views use one, it is mapped and pinned once."""

import contextlib
import errno
import os
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

from gpuio._errors import UnavailableError
from gpuio.device import Managed, Pages
from gpuio.device._vendors import name_of
from gpuio.transports import Stat
from gpuio.transports.memory import _dax, _shared
from gpuio.transports.memory._region import ManagedRegion, Region
from gpuio.transports.native import _engine

DAX_PREFIX = "dev/"


class Recipe(NamedTuple):
    """For a region that may have to be made."""

    nbytes: int
    node: int | None
    managed_on: int | UnavailableError | None
    """For unified memory: a GPU, or why there is none."""
    vet: Callable[[Region], object]
    """Raises if the new region will not do, which then never gets its name."""


class _Turn:
    def __init__(self) -> None:
        self.lock = threading.Lock()


class Regions:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # never held while blocking
        self._private: dict[str, Region] = {}
        self._mapped = weakref.WeakValueDictionary[str, Region]()
        self._turns = weakref.WeakValueDictionary[str, _Turn]()

    def at_hand(self, name: str) -> Region | None:
        """The region that has the name now, if that can be told without blocking."""
        if region := self._private.get(name):
            return region
        region = self._mapped.get(name)
        return region if region and region.inode == _engine.inode_of(_path_of(name)) else None

    def find(self, name: str, recipe: Recipe | None, on_made: Callable[[Region], None]) -> Region:
        with self._lock:
            turn = self._turns.setdefault(name, _Turn())
        with turn.lock:
            while not (region := self.at_hand(name)):
                try:
                    self._mapped[name] = region = self._attach(name)
                    return region
                except FileNotFoundError:
                    if not recipe or name.startswith(DAX_PREFIX):
                        raise
                with contextlib.suppress(FileExistsError):  # another process was quicker
                    on_made(region := self._make(name, recipe))
                    return region
            return region

    def add_private(self, name: str, region: Region) -> None:
        if _engine.inode_of(_path_of(name)) or self._private.setdefault(name, region) is not region:
            raise OSError(errno.EEXIST, "A region has that name")

    def stat(self, name: str) -> Stat:
        if region := self._private.get(name):
            return region.stat()
        return _dax.stat_of(f"/{name}") if name.startswith(DAX_PREFIX) else _shared.stat_of(name)

    def names(self) -> list[str]:
        return sorted({*self._private.copy(), *_shared.names()})

    def remove(self, name: str) -> None:
        if name.startswith(DAX_PREFIX):
            raise OSError(errno.EPERM, "A DAX device cannot be removed")
        if not self._private.pop(name, None):
            _shared.remove(name)

    def disown(self, name: str, region: "weakref.ref[Region]", inode: int) -> None:
        """Take the name from a region, if it still has it."""
        if inode:
            with contextlib.suppress(OSError):
                _shared.remove(name, inode)
            return
        with self._lock:
            if (holder := self._private.get(name)) and holder is region():
                del self._private[name]

    def _attach(self, name: str) -> Region:
        return _dax.attach(f"/{name}") if name.startswith(DAX_PREFIX) else _shared.attach(name)

    def _make(self, name: str, recipe: Recipe) -> Region:
        if recipe.managed_on is None:
            region = _shared.create(name, recipe.nbytes, recipe.node, recipe.vet)
            self._mapped[name] = region
            return region
        region = _managed(recipe.nbytes, recipe.managed_on)
        recipe.vet(region)
        self.add_private(name, region)
        return region


def _managed(nbytes: int, gpu: int | UnavailableError) -> Region:
    _shared.check_memory(nbytes, None)
    if isinstance(gpu, int) and (managed := Managed(nbytes, gpu)).address:
        return ManagedRegion(managed.address, nbytes, managed, gpu)
    why = f"the host cannot use it beside {name_of(gpu)}" if isinstance(gpu, int) else str(gpu)
    region = Region.of(Pages(nbytes))
    region.reason = f"it is not unified memory, as {why}"
    return region


def _path_of(name: str) -> bytes:
    return os.fsencode(f"/{name}") if name.startswith(DAX_PREFIX) else _shared.path_of(name)


regions = Regions()
os.register_at_fork(after_in_child=regions.__init__)  # type: ignore[misc]
