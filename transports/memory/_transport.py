"""The names of regions."""

import contextlib
import ctypes
import errno
import functools
import itertools
import os
import re
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar

from gpuio._base.errors import UnavailableError
from gpuio._runtime.worker_exit import at_worker_exit
from gpuio.device import HOST, Pages, _gpu, _numa, _reclaimer, driver_errors
from gpuio.device._vendors import AMD, vendor_of
from gpuio.transports import (
    Capability,
    File,
    Host,
    MappedRegion,
    Memory,
    Mode,
    Route,
    Soon,
    Source,
    Stat,
    Transport,
    check_fit,
)
from gpuio.transports.memory._file import RegionFile, Workers
from gpuio.transports.memory._region import GpuRegion, ManagedRegion, Region, Scratch
from gpuio.transports.memory._region_table import DAX_PREFIX, Claim, Draft, Recipe, regions
from gpuio.transports.memory._replacement import RegionReplacement, WritableRegionFile

T = TypeVar("T")
Owned = dict[str, Claim]

MAX_NAME_BYTES = 255
SWEPT_AT_ONCE = 16


class MemoryTransport(Transport):
    capabilities = frozenset(
        {Capability.GPU, Capability.PATCH, Capability.LIST, Capability.REMOVE, Capability.MAP}
    )
    fixed_size = True
    builds_beside = True
    options = ("pin", "managed", "numa")

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._workers = Workers(host)
        self._lock = threading.Lock()
        # So that each stays mapped and pinned between requests.
        self._used: OrderedDict[str, Region] = OrderedDict()
        self._owned: Owned = {}
        self._disown = weakref.finalize(self, _disown, self._owned, os.getpid())
        self._cancel_at_end = at_worker_exit(self._disown)

    def check(self, source: Source) -> None:
        self.check_spelling(source)
        node = source.options.get("numa")
        if node and int(node) not in (nodes := _numa.nodes_with_memory()):
            known = ", ".join(map(str, nodes))
            raise ValueError(
                f"{source.text}: there is no NUMA node {node} with memory, only {known}"
            )

    @staticmethod
    def check_spelling(source: Source) -> None:
        name, given = _name_of(source), source.options
        is_dax = re.fullmatch(rf"{DAX_PREFIX}dax\d+\.\d+", name)
        pin, managed = source.flag("pin", False), source.flag("managed", False)
        problem = None
        if source.host not in ("", "localhost"):
            problem = "a region is on this machine, as in mem://localhost/name"
        elif not is_dax and ("/" in name or name in (".", "..")):
            problem = 'a region\'s name cannot hold "/", or be "." or ".."'
        elif len(os.fsencode(name)) > MAX_NAME_BYTES:
            problem = f"a region's name is at most {MAX_NAME_BYTES} bytes long"
        elif managed and (pin or is_dax or "numa" in given):
            problem = "unified memory moves about, so it cannot be pinned, on a node or a device"
        elif is_dax and "numa" in given:
            problem = "a DAX device is on the node that it is on"
        elif "numa" in given and not (given["numa"].isascii() and given["numa"].isdigit()):
            problem = f"numa must be a node's number, not {given['numa']!r}"
        if problem:
            raise ValueError(f"{source.text}: {problem}")

    def locate(self, source: Source) -> str:
        return self._workers.target.name

    def backing_gpus(self, source: Source) -> tuple[int, ...]:
        region = regions.try_open(_name_of(source))
        return region.users if region else ()

    def try_open(self, source: Source) -> File | None:
        region = self._region_at_hand(source)
        return RegionFile(self._workers, source, region) if region else None

    def open(self, target: str, source: Source, mode: Mode, size: int) -> Soon[File]:
        def opened(region: Region) -> File:
            if mode is Mode.READ:
                return RegionFile(self._workers, source, region)
            check_fit(region.nbytes, size, region.writable)
            return WritableRegionFile(self._workers, source, region, _name_of(source))

        if mode in (Mode.REPLACE, Mode.REWRITE):
            recipe = self._recipe_for_write(source, size)
            return self._run(self._open_beside, source, mode, recipe)
        if region := self._region_at_hand(source):
            return opened(region)
        if_missing = self._recipe_for_write(source, size) if mode is Mode.PATCH else None
        return self._run(lambda: opened(self._find(source, if_missing)))

    def needs_current_gpu(self, source: Source, for_map: bool) -> bool:
        return source.flag("managed", False) or (for_map and source.flag("pin", False))

    def open_pages(self, source: Source, pages: Pages) -> File:
        return RegionFile(self._workers, source, Scratch.of(pages))

    def map(self, target: str, source: Source, size: int | None) -> Soon[MappedRegion]:
        mapping_of = functools.partial(_mapping, source)
        recipe = None if size is None else _recipe(source, size, mapping_of)
        return self._run(lambda: mapping_of(self._find(source, recipe)))

    def expose(self, source: Source, memory: Memory, writable: bool) -> None:
        address, nbytes, device, user, _, keep = memory
        name = _name_of(source)
        if not name or name.startswith(DAX_PREFIX) or source.options.keys() - {"fallback"}:
            raise ValueError(
                "an array is exposed as it is, under a plain name. "
                'For pinned memory, make it with ctx.empty(..., device="pinned")'
            )
        if device != HOST:
            region: Region = GpuRegion(address, nbytes, keep, writable, device)
        else:
            region = Region(address, nbytes, keep, writable)
            why = 'the array is not pinned: make it with ctx.empty(..., device="pinned")'
            region.why_not_pinned = dict.fromkeys(region.why_not_pinned, why)
            if user != HOST and _gpu.locate(address + nbytes - 1)[1] != HOST:
                with driver_errors():
                    on_gpu = _gpu.pinned_at(user, address) if user >= AMD else address
                region.on_gpus, region.users = {vendor_of(user): on_gpu}, (user,)
        self._own(name, regions.add_private(name, region, is_exposed=True))

    def stat(self, target: str, source: Source) -> Soon[Stat]:
        def stat() -> Stat:
            self._sweep(name := _name_of(source))
            return regions.stat(name) if name else Stat(0, 0, True)

        return self._run(stat)

    def list(self, target: str, source: Source) -> Soon[list[str]]:
        def names() -> list[str]:
            self._sweep(name := _name_of(source))
            if name:
                regions.stat(name)
                raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
            return regions.names()

        return self._run(names)

    def remove(self, target: str, source: Source) -> Soon[None]:
        def remove() -> None:
            name = _region_name(source)
            with self._lock:
                self._used.pop(name, None)
                self._owned.pop(name, None)
            regions.remove(name)

        return self._run(remove)

    def close(self) -> None:
        self._workers.close()
        self._disown()
        self._cancel_at_end()
        self._used.clear()

    def _run(self, blocking: Callable[..., T], *arguments: object) -> Soon[T]:
        return self._workers.errands.run_for(self.host.caller, blocking, *arguments)

    def _region_at_hand(self, source: Source) -> Region | None:
        name = _name_of(source)
        region = regions.try_open(name)
        return region if region and (self._used.get(name) is region or not region.inode) else None

    def _find(self, source: Source, recipe: Recipe | None) -> Region:
        name = _region_name(source)
        self._sweep(name)
        region = regions.find(name, recipe, lambda made: self._own(name, made))
        if region.inode:
            with self._lock:
                self._used[name] = region
        return region

    def _find_if_any(self, source: Source) -> Region | None:
        with contextlib.suppress(FileNotFoundError):
            return self._find(source, None)
        return None

    def _recipe_for_write(self, source: Source, size: int) -> Recipe:
        gpu = max((transfer.device for transfer in self.host.caller.transfers), default=HOST)
        return _recipe(source, size, lambda new: _check_fallback(source, new.reason), gpu)

    def _open_beside(self, source: Source, mode: Mode, recipe: Recipe) -> File:
        name, is_rewrite = _region_name(source), mode is Mode.REWRITE

        def publish(draft: Draft) -> None:
            if is_rewrite and not draft.copy_to and (current := self._find_if_any(source)):
                _copy_the_rest(current, draft.region, recipe.nbytes)
            regions.publish(name, draft, is_rewrite, functools.partial(self._own, name))
            with self._lock:
                self._used.pop(name, None)
                if draft.file:
                    self._used[name] = draft.region

        def new_draft() -> Draft:
            old = self._find_if_any(source) if is_rewrite else None
            return regions.draft_beside(name, old, recipe) if old else regions.draft(name, recipe)

        try:
            draft = new_draft()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.ENOMEM):
                raise
            _reclaimer.catch_up()  # the region that the last save replaced may not be unmapped yet
            draft = new_draft()
        commit = functools.partial(self._run, publish)
        return RegionReplacement(self._workers, source, draft, name, commit)

    def _sweep(self, name: str) -> None:
        """Let go of regions that others have removed, whose memory we would else hold for ever:
        of this one, and of those that were longest ago looked at."""
        with self._lock:
            for each in [name, *itertools.islice(self._used, SWEPT_AT_ONCE)]:
                if (region := self._used.pop(each, None)) and regions.try_open(each) is region:
                    self._used[each] = region

    def _own(self, name: str, claim: Claim) -> None:
        with self._lock:
            self._owned[name] = claim


def _copy_the_rest(old: Region, new: Region, start: int) -> None:
    """The bytes that a rewrite does not cover stay as they are."""
    if old.address and (nbytes := min(old.nbytes, new.nbytes) - start) > 0:
        old.check_in_place()
        ctypes.memmove(new.address + start, old.address + start, nbytes)


def _recipe(
    source: Source, nbytes: int, vet: Callable[[Region], object], gpu: int = HOST
) -> Recipe:
    """A GPU that is given goes before the caller's."""
    node = int(source.options["numa"]) if "numa" in source.options else None
    wanted = source.gpu if gpu <= HOST else gpu
    return Recipe(nbytes, node, wanted if source.flag("managed", False) else None, vet)


def _mapping(source: Source, region: Region) -> MappedRegion:
    """A view is for a GPU only if it was asked to be, or its memory is a GPU's."""
    region.check_in_place()
    reason, gpu, wanted = region.reason, HOST, source.gpu
    if isinstance(region, GpuRegion):
        gpu = region.home
    elif isinstance(region, ManagedRegion):
        gpu = wanted if isinstance(wanted, int) and region.address_on(wanted) else region.home
    elif source.flag("managed", False):
        reason = reason or "it is not unified memory, as it was made without ?managed=true"
    elif isinstance(wanted, UnavailableError):
        reason = f"it is not pinned, as {wanted}"
    elif wanted is not None:
        region.pin(gpu := wanted, again=True)
        if not region.address_on(gpu):
            why = region.why_not_pinned[vendor_of(gpu)]
            raise UnavailableError(f"{source.text}: {why}: for a host array, leave out ?pin=true")
    _check_fallback(source, reason)
    if gpu != HOST:
        region.add_user(gpu)
    route = Route("mem", "native", "mapped", reason)
    on_gpu = 0 if gpu == HOST else region.address_on(gpu)
    return MappedRegion(region.address, on_gpu, region.nbytes, gpu, region.writable, route, region)


def _check_fallback(source: Source, reason: str | None) -> None:
    if reason and not source.flag("fallback", True):
        raise UnavailableError(f"{source.text}: {reason}")


def _name_of(source: Source) -> str:
    return source.path.removeprefix("/")


def _region_name(source: Source) -> str:
    if name := _name_of(source):
        return name
    raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))


def _disown(owned: Owned, pid: int) -> None:
    """Also when the program ends with the context open, but not when a forked child does."""
    while owned and os.getpid() == pid:
        regions.disown(*owned.popitem())
