"""The process's regions by name. However many contexts use one, it is mapped and pinned once.

A new region begins as a draft, which has all its memory and no name. Publishing gives it the name,
atomically. The context that creates a name *owns* it, and removes it when it closes. By then the
name may stand for somebody else's region, so the owner keeps a token that tells the two apart.
"""

import contextlib
import ctypes
import errno
import os
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from gpuio._base.errors import UnavailableError
from gpuio._runtime.fork import after_fork
from gpuio.device import HOST, ManagedMemory, Pages, format_device
from gpuio.transports import Stat, check_fit, copy_in, name_identity_of
from gpuio.transports.engine import _engine
from gpuio.transports.memory import _dax, _mapped_files, _shm
from gpuio.transports.memory._capacity import check_memory
from gpuio.transports.memory._region import ManagedRegion, Region, StagedRegion

DAX_PREFIX = "dev/"
"""A name that starts like this is the path of a DAX device, without its first slash."""


class RegionSpec(NamedTuple):
    """How to create a region."""

    nbytes: int
    node: int | None
    """The NUMA node to bind it to."""
    managed_on: int | UnavailableError | None
    """For unified memory, the GPU, or why there is none. None means a shared region."""
    validate: Callable[[Region], object]
    """This raises if the new region will not do. The region then never gets its name."""


class RegionDraft(NamedTuple):
    """A region that has no name yet."""

    region: Region
    file: _shm.ShmFile | None = None
    """The file of a shared region. Whoever holds the draft must close it."""
    copy_to: Region | None = None
    """An exposed array that keeps the name. Publishing copies the draft's bytes into it."""


class PrivateToken:
    """Stands for a private region, and for the regions that inherit its name."""

    def __init__(self, is_exposed: bool) -> None:
        self.is_exposed = is_exposed


OwnerToken: TypeAlias = int | PrivateToken
"""What the owner of a name gives to `remove_owned`. For a shared region it is the first inode."""

OnCreated: TypeAlias = Callable[[OwnerToken], None]
"""A callback that makes its caller the owner of a name that has just been created."""


class RegionTable:
    """Any thread may use this. All but `try_open`, `name_identity` and `add_private` may block."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        """This is never held while blocking. It is reentrant because the garbage collector may drop
        a context while it is held, which calls `remove_owned`."""
        self._private: dict[str, Region] = {}
        self._private_tokens: dict[str, PrivateToken] = {}
        self._shared = weakref.WeakValueDictionary[str, Region]()
        """The shared regions that are mapped. Another process may have taken their names since."""
        self._name_locks = weakref.WeakValueDictionary[str, "threading.Lock"]()
        self._process_id = os.urandom(16)  # A pid would not do, since containers repeat them.

    def try_open(self, name: str) -> Region | None:
        """Return the region that has the name now, if that can be told without blocking."""
        if region := self._private.get(name):
            return region
        region = self._shared.get(name)
        return region if region and region.inode == _engine.inode_of(_path_of(name)) else None

    def backing_gpus(self, name: str) -> tuple[int, ...]:
        """Return the GPUs that may have work queued on the region of that name.

        The name is not checked, which spares each request a system call. If another process has
        given it to a new region, the request only follows streams that it need not have.
        """
        region = self._private.get(name) or self._shared.get(name)
        return region.backing_gpus if region else ()

    def name_identity(self, name: str, region: Region) -> bytes:
        scope = (region.file_device, _shm.folder()) if region.inode else self._process_id
        return name_identity_of(scope, name)

    def open(self, name: str, spec: RegionSpec | None, on_created: OnCreated) -> Region:
        """Return the region that has the name. If there is none, create it by `spec`, or raise."""
        with self._name_lock(name):
            while not (region := self.try_open(name)):
                try:
                    self._shared[name] = region = _attach(name)
                    return region
                except FileNotFoundError:
                    if not spec or name.startswith(DAX_PREFIX):
                        raise
                with contextlib.suppress(FileExistsError):  # Another process has just created it.
                    return self._create(name, spec, on_created)
            return region

    def add_private(self, name: str, region: Region, is_exposed: bool) -> OwnerToken:
        """Give a private region a name, which must be free."""
        is_shared = _engine.inode_of(_path_of(name))
        with self._lock:
            if is_shared or self._private.setdefault(name, region) is not region:
                raise OSError(errno.EEXIST, "A region has that name")
            token = self._private_tokens[name] = PrivateToken(is_exposed)
        return token

    def draft(self, name: str, spec: RegionSpec) -> RegionDraft:
        """Allocate a region of zeros, which is meant for this name."""
        if name.startswith(DAX_PREFIX):
            raise OSError(errno.ENOTSUP, 'A DAX device cannot be made anew: open it with "r+"')
        if spec.managed_on is not None:
            region = _allocate_managed(spec.nbytes, spec.managed_on)
            spec.validate(region)
            return RegionDraft(region)
        file = _shm.ShmFile(spec.nbytes, spec.node)
        try:
            spec.validate(file.region)
        except BaseException:
            file.close()
            raise
        return RegionDraft(file.region, file)

    def draft_beside(self, name: str, old: Region, spec: RegionSpec) -> RegionDraft:
        """Allocate a draft for a rewrite of the first `spec.nbytes` of a region.

        Once the draft is published, the name stands for a region of the old size and kind.
        """
        old.check_not_resized()
        check_fit(old.nbytes, spec.nbytes, old.writable)
        if old.inode:
            node = _shm.node_of(old)
            node = spec.node if node is None else node
            return self.draft(name, RegionSpec(old.nbytes, node, None, spec.validate))
        if (token := self._private_tokens.get(name)) and token.is_exposed:
            check_memory(spec.nbytes, None)
            return RegionDraft(StagedRegion.from_pages(Pages(spec.nbytes)), copy_to=old)
        if old.device != HOST:
            return self.draft(name, RegionSpec(old.nbytes, None, old.device, spec.validate))
        # The old region is the plain memory that `_allocate_managed` falls back to.
        check_memory(old.nbytes, None)
        region = Region.from_pages(Pages(old.nbytes))
        region.reason = old.reason
        return RegionDraft(region)

    def publish(self, name: str, draft: RegionDraft, inherits: bool, on_created: OnCreated) -> None:
        """Make the name stand for the draft's bytes. With `inherits`, the name keeps its owner."""
        with self._name_lock(name):
            if draft.copy_to:
                self._copy_to_exposed(name, draft.region, draft.copy_to)
            elif draft.file:
                if not draft.file.replace(name, inherits):
                    on_created(draft.region.inode)
                self._shared[name] = draft.region
                self._pop_private(name)
            else:
                self._publish_private(name, draft.region, inherits, on_created)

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

    def remove_owned(self, name: str, token: OwnerToken) -> None:
        """Remove a name if it still stands for the token's region, or for one that inherited it."""
        if isinstance(token, PrivateToken):
            self._pop_private(name, token)
            return
        with contextlib.suppress(OSError):
            _shm.remove(name, token)

    def _name_lock(self, name: str) -> threading.Lock:
        """Return the lock that lets one thread at a time map, create or replace this name."""
        with self._lock:
            return self._name_locks.setdefault(name, threading.Lock())

    def _create(self, name: str, spec: RegionSpec, on_created: OnCreated) -> Region:
        region, file, _ = self.draft(name, spec)
        if not file:
            on_created(self.add_private(name, region, is_exposed=False))
            return region
        with contextlib.closing(file):
            file.take_free_name(name)
        self._shared[name] = region
        on_created(region.inode)
        return region

    def _publish_private(
        self, name: str, region: Region, inherits: bool, on_created: OnCreated
    ) -> None:
        with self._lock:
            old = self._private_tokens.get(name)
            token = old if old and inherits and not old.is_exposed else PrivateToken(False)
            replaced = self._private.get(name)
            self._private[name], self._private_tokens[name] = region, token
        del replaced  # It is freed outside the lock, since an array's finalizer may do anything.
        if token is not old:
            on_created(token)
        if _engine.inode_of(_path_of(name)):
            _shm.remove(name)

    def _copy_to_exposed(self, name: str, staged: Region, array: Region) -> None:
        """Copy a draft into an exposed array.

        This is as good as atomic: no cancel stops the copy, and a crash takes the array with it.
        """
        if self._private.get(name) is not array:
            raise OSError(errno.ESTALE, "The exposed array lost its name before it was written")
        array.check_not_resized()
        array.mark_modified()
        if array.maps_a_file:
            return _mapped_files.copy(array.address, staged.address, staged.nbytes)
        data = (ctypes.c_char * staged.nbytes).from_address(staged.address)
        copy_in(array.device, array.address or array.address_on(array.device), data)

    def _pop_private(self, name: str, token: PrivateToken | None = None) -> Region | None:
        """Remove and return a private region. Given a token, do so only if it is the region's."""
        with self._lock:
            if token and self._private_tokens.get(name) is not token:
                return None
            self._private_tokens.pop(name, None)
            return self._private.pop(name, None)


def _attach(name: str) -> Region:
    return _dax.attach(f"/{name}") if name.startswith(DAX_PREFIX) else _shm.attach(name)


def _allocate_managed(nbytes: int, gpu: int | UnavailableError) -> Region:
    """Allocate unified memory, or else plain host memory whose `reason` says why."""
    check_memory(nbytes, None)
    if isinstance(gpu, int) and (managed := ManagedMemory(nbytes, gpu)).address:
        return ManagedRegion(managed.address, nbytes, managed, gpu)
    why = (
        f"the host cannot use it beside {format_device(gpu)}" if isinstance(gpu, int) else str(gpu)
    )
    region = Region.from_pages(Pages(nbytes))
    region.reason = f"it is not unified memory, as {why}"
    return region


def _path_of(name: str) -> bytes:
    return os.fsencode(f"/{name}") if name.startswith(DAX_PREFIX) else _shm.path_of(name)


regions = RegionTable()
after_fork(regions.__init__)  # type: ignore[misc]
