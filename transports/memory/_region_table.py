"""The process's regions. However many contexts and views use one, it is mapped and pinned once."""

import contextlib
import ctypes
import errno
import os
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

from gpuio._base.errors import UnavailableError
from gpuio._runtime.fork import after_fork
from gpuio.device import HOST, Managed, Pages
from gpuio.device._vendors import name_of
from gpuio.transports import Stat, check_fit, copy_in, name_identity_of
from gpuio.transports.engine import _engine
from gpuio.transports.memory import _dax, _shm
from gpuio.transports.memory._region import ManagedRegion, Region, Scratch

DAX_PREFIX = "dev/"


class Recipe(NamedTuple):
    """For a region that may have to be made."""

    nbytes: int
    node: int | None
    managed_on: int | UnavailableError | None
    """For unified memory: a GPU, or why there is none."""
    vet: Callable[[Region], object]
    """Raises if the new region will not do, which then never gets its name."""


class Draft(NamedTuple):
    """A region that has no name yet."""

    region: Region
    file: _shm.NewFile | None = None
    """If it is to be shared. It must be closed."""
    copy_to: Region | None = None
    """An exposed array, which keeps its name and gets these bytes."""


class PrivateClaim:
    """Stands for a private region and for those that inherit its name."""

    def __init__(self, is_exposed: bool) -> None:
        self.is_exposed = is_exposed


Claim = int | PrivateClaim
"""What the maker of a region keeps, to remove it in the end. For a shared one it is an inode."""


class _Turn:
    def __init__(self) -> None:
        self.lock = threading.Lock()


class Regions:
    def __init__(self) -> None:
        # Never held while blocking. The collector may drop a context, and so disown, under it.
        self._lock = threading.RLock()
        self._private: dict[str, Region] = {}
        self._claims: dict[str, PrivateClaim] = {}
        """One for each private region."""
        self._process = os.urandom(16)  # containers on one machine may have the same pids
        self._mapped = weakref.WeakValueDictionary[str, Region]()
        self._turns = weakref.WeakValueDictionary[str, _Turn]()

    def try_open(self, name: str) -> Region | None:
        """The region that has the name now, if that can be told without blocking."""
        if region := self._private.get(name):
            return region
        region = self._mapped.get(name)
        return region if region and region.inode == _engine.inode_of(_path_of(name)) else None

    def name_identity(self, name: str, region: Region) -> bytes:
        scope = (region.file_device, _shm.folder()) if region.inode else self._process
        return name_identity_of(scope, name)

    def find(self, name: str, recipe: Recipe | None, on_made: Callable[[Claim], None]) -> Region:
        turn = self._turn_of(name)
        with turn.lock:
            while not (region := self.try_open(name)):
                try:
                    self._mapped[name] = region = self._attach(name)
                    return region
                except FileNotFoundError:
                    if not recipe or name.startswith(DAX_PREFIX):
                        raise
                with contextlib.suppress(FileExistsError):  # another process was quicker
                    return self._make(name, recipe, on_made)
            return region

    def add_private(self, name: str, region: Region, is_exposed: bool) -> Claim:
        is_shared = _engine.inode_of(_path_of(name))
        with self._lock:
            if is_shared or self._private.setdefault(name, region) is not region:
                raise OSError(errno.EEXIST, "A region has that name")
            claim = self._claims[name] = PrivateClaim(is_exposed)
        return claim

    def draft(self, name: str, recipe: Recipe) -> Draft:
        """A new region of zeros for this name."""
        if name.startswith(DAX_PREFIX):
            raise OSError(errno.ENOTSUP, 'A DAX device cannot be made anew: open it with "r+"')
        if recipe.managed_on is not None:
            region = _managed(recipe.nbytes, recipe.managed_on)
            recipe.vet(region)
            return Draft(region)
        file = _shm.NewFile(recipe.nbytes, recipe.node)
        try:
            recipe.vet(file.region)
        except BaseException:
            file.close()
            raise
        return Draft(file.region, file)

    def draft_beside(self, name: str, old: Region, recipe: Recipe) -> Draft:
        """Room for the first `recipe.nbytes` of a region, which keeps its size and its kind."""
        old.check_in_place()
        check_fit(old.nbytes, recipe.nbytes, old.writable)
        if old.inode:
            node = _shm.node_of(old)
            node = recipe.node if node is None else node
            return self.draft(name, Recipe(old.nbytes, node, None, recipe.vet))
        if (claim := self._claims.get(name)) and claim.is_exposed:
            _shm.check_memory(recipe.nbytes, None)
            return Draft(Scratch.of(Pages(recipe.nbytes)), copy_to=old)
        if old.home != HOST:
            return self.draft(name, Recipe(old.nbytes, None, old.home, recipe.vet))
        _shm.check_memory(old.nbytes, None)  # it was to be unified memory, and could not be
        region = Region.of(Pages(old.nbytes))
        region.reason = old.reason
        return Draft(region)

    def publish(
        self, name: str, draft: Draft, inherits: bool, on_made: Callable[[Claim], None]
    ) -> None:
        """Give the name the draft's bytes. If that `inherits`, the region stays its maker's."""
        turn = self._turn_of(name)
        with turn.lock:
            if draft.copy_to:
                self._copy_to_exposed(name, draft.region, draft.copy_to)
            elif draft.file:
                if not draft.file.replace(name, inherits):
                    on_made(draft.region.inode)
                self._mapped[name] = draft.region
                self._pop_private(name)
            else:
                with self._lock:
                    old = self._claims.get(name)
                    claim = old if old and inherits and not old.is_exposed else PrivateClaim(False)
                    replaced = self._private.get(name)
                    self._private[name], self._claims[name] = draft.region, claim
                del replaced  # outside the lock, since an array's finalizer may do anything
                if claim is not old:
                    on_made(claim)
                if _engine.inode_of(_path_of(name)):
                    _shm.remove(name)

    def stat(self, name: str) -> Stat:
        if region := self._private.get(name):
            return region.stat()
        return _dax.stat_of(f"/{name}") if name.startswith(DAX_PREFIX) else _shm.stat_of(name)

    def names(self) -> list[str]:
        return sorted({*self._private.copy(), *_shm.names()})

    def remove(self, name: str) -> None:
        if name.startswith(DAX_PREFIX):
            raise OSError(errno.EPERM, "A DAX device cannot be removed")
        if not self._pop_private(name):
            _shm.remove(name)

    def disown(self, name: str, claim: Claim) -> None:
        """Take the name from a region, if it or one that inherited it still has it."""
        if isinstance(claim, PrivateClaim):
            self._pop_private(name, claim)
            return
        with contextlib.suppress(OSError):
            _shm.remove(name, claim)

    def _turn_of(self, name: str) -> _Turn:
        with self._lock:
            return self._turns.setdefault(name, _Turn())

    def _pop_private(self, name: str, claim: PrivateClaim | None = None) -> Region | None:
        with self._lock:
            if claim and self._claims.get(name) is not claim:
                return None
            self._claims.pop(name, None)
            return self._private.pop(name, None)

    def _copy_to_exposed(self, name: str, staged: Region, array: Region) -> None:
        """Nothing interrupts this copy, and the array does not outlive a crash of the process."""
        if self._private.get(name) is not array:
            raise OSError(errno.ESTALE, "The exposed array lost its name before it was written")
        array.check_in_place()
        array.mark_modified()
        data = (ctypes.c_char * staged.nbytes).from_address(staged.address)
        copy_in(array.home, array.address or array.address_on(array.home), data)

    def _attach(self, name: str) -> Region:
        return _dax.attach(f"/{name}") if name.startswith(DAX_PREFIX) else _shm.attach(name)

    def _make(self, name: str, recipe: Recipe, on_made: Callable[[Claim], None]) -> Region:
        region, file, _ = self.draft(name, recipe)
        if not file:
            on_made(self.add_private(name, region, is_exposed=False))
            return region
        with contextlib.closing(file):
            file.take_free_name(name)
        self._mapped[name] = region
        on_made(region.inode)
        return region


def _managed(nbytes: int, gpu: int | UnavailableError) -> Region:
    _shm.check_memory(nbytes, None)
    if isinstance(gpu, int) and (managed := Managed(nbytes, gpu)).address:
        return ManagedRegion(managed.address, nbytes, managed, gpu)
    why = f"the host cannot use it beside {name_of(gpu)}" if isinstance(gpu, int) else str(gpu)
    region = Region.of(Pages(nbytes))
    region.reason = f"it is not unified memory, as {why}"
    return region


def _path_of(name: str) -> bytes:
    return os.fsencode(f"/{name}") if name.startswith(DAX_PREFIX) else _shm.path_of(name)


regions = Regions()
after_fork(regions.__init__)  # type: ignore[misc]
