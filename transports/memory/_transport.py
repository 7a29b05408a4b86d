"""Opens, maps, exposes, examines, lists and removes regions, for one context."""

import builtins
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

from gpuio._base.errors import UnavailableError
from gpuio._runtime.worker_exit import at_worker_exit
from gpuio.device import (
    AMD,
    HOST,
    Pages,
    PinnedPages,
    _gpu,
    driver_errors,
    flush_reclaimer,
    numa,
    vendor_of,
)
from gpuio.transports import (
    Capability,
    DirEntry,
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
from gpuio.transports.memory import _mapped_files
from gpuio.transports.memory._file import RegionFile
from gpuio.transports.memory._region import (
    GpuRegion,
    ManagedRegion,
    Region,
    StagedRegion,
    all_backing_gpus,
)
from gpuio.transports.memory._region_table import (
    DAX_PREFIX,
    OwnerToken,
    RegionDraft,
    RegionSpec,
    regions,
)
from gpuio.transports.memory._workers import MEMORY_TARGET, MemoryWorkers
from gpuio.transports.memory._writable_file import DraftRegionFile, WritableRegionFile

MAX_REGION_NAME_BYTES = 255
REGIONS_PER_SWEEP = 16
_DRAFT_MODES = Mode.REPLACE, Mode.REWRITE


class MemoryTransport(Transport):
    """Named memory of a fixed size, by `mem://`. Each such piece of memory is a *region*.

    `read`, `write`, `read_many`, `write_many`, `open`, `stat`, `list`, `scandir`, `remove`, `save`
    and `load` work on regions, through the same scheduler as files. [`ctx.map`][gpuio.Context.map]
    gives a view of one, and [`ctx.expose`][gpuio.Context.expose] makes one of an array.

    | Source | Meaning |
    |---|---|
    | `mem://localhost/name` | A region that the user's processes share |
    | `...?pin=true` | The same, page-locked and mapped into the GPUs |
    | `...?numa=N` | A new region is made on that NUMA node, which is how CXL memory often appears |
    | `...?managed=true` | A new region is made as unified memory, private to the process |
    | `mem://localhost/dev/dax0.0` | A DAX device: CXL or persistent memory. It takes `?pin=true` |
    | `mem://localhost/` | The folder of all regions, for `list` and `scandir` |

    A name has up to 255 bytes, and no `/`. A region is pinned once for each process and vendor, by
    `map` or by the first transfer with a GPU buffer. Where there is no GPU, `pin` and `managed`
    give plain host memory, and the route of a `map` says why. With `?fallback=false`, a `map` or a
    write that cannot have the memory that it asks for raises instead, and makes no region.

    A write from a GPU buffer makes a managed region on that buffer's GPU. Any other call makes it
    on the context's `device`, or else on the current GPU. To learn which that is, even a `stat`
    with `?managed=true` starts CUDA, unless the context's `device` is `"cpu"`. Unified memory has
    run only on a stand-in driver. A managed array of your own is a valid buffer on every transport.

    # The life of a region

    - `map(..., create=True)`, a save, or a write to a new name makes a region of zeros that is just
      large enough. **Its size never changes**, so make it with `map` if several writers fill it.
    - All its pages are taken at once. If `/dev/shm` (64 MiB in a default container), the machine,
      the container or the node has too few, that fails with `ENOSPC` or `ENOMEM`, and names the
      limit. A node that does not exist is a `ValueError`.
    - Every write is in place, so views see it. One that passes the end fails with `EFBIG`, and
      changes nothing. `durable`, `rename` and the mode `"w"` fail with `ENOTSUP`.
    - A buffer may be a view of the region, but overlapping the bytes of its own transfer is a
      `ValueError`.
    - It lasts until `remove`, or until the context that made it closes, is dropped, or ends with
      its program. The regions of a killed process stay, since others may need them, and can be
      listed and removed.
    - Views and open handles stay valid after that. The memory is freed when the last of them goes,
      in every process. A context that has used a region holds it too, until it closes or next looks
      the name up.

    Shared regions are the files in `/dev/shm/gpuio-<uid>/`, which have mode 0600 and hold nothing
    but their bytes. gpuio never truncates one. If another program does, whoever then touches the
    region gets SIGBUS, as with any shared memory. `/dev/shm/gpuio-<uid>.lineage/` records each
    region's NUMA node, and which file a saved one has replaced.

    A transfer on a region that kernels can reach waits for the caller's current streams, as it does
    for its buffer, unless `after=` is given. A list of more than 64 regions waits on every GPU that
    has reached any region of the process. Nothing orders a transfer against other processes. Each
    region in a list costs the call about 10 µs, so keep many blocks in one region.

    # Saving to a region

    [`ctx.save`][gpuio.Context.save] builds the new checkpoint beside the old one, so a save that
    fails, is cancelled or is killed leaves the old one loadable. Taking new pages makes that slower
    than a `write`.

    - A shared, pinned or managed region gets a second one of its size, which then takes the name
      atomically. Views and handles keep the old bytes and their memory, so `map` it again.
    - For an exposed array, the checkpoint is built in host memory, and copied into the array in one
      step that no cancel stops. Wait for the save before you load it.
    - A DAX device is written in place. So is a server's region if the server has too little memory
      for a second copy. Writing over a checkpoint then needs `overwrite=True`.

    The region keeps its size, its NUMA node, its owner, and the bytes after the checkpoint. A
    checkpoint that does not fit fails with `EFBIG`, so if yours grow, first make a large region.

    # The routes of regions

    | Path | Region | Buffer | How the bytes move |
    |---|---|---|---|
    | `copy` | Host | Host | By the workers, or up to 64 KiB within the call |
    | `dma` | Pinned, or on the buffer's GPU | GPU | By the copy engine, or a kernel if small |
    | `staged` | Not pinned | GPU | Through pinned staging |
    | `staged` | GPU | Host | Through pinned staging |
    | `peer` | On another GPU | GPU | By peer access, which gpuio enables |
    | `through-host` | On another GPU | GPU | By the host, for want of peer access |
    | `managed` | Unified | Any | A read of up to 64 pieces first prefetches them |

    Memory from a GPU's pool or from expandable segments has only the peer access that its allocator
    grants, and GPUs of different vendors have none.
    """

    capabilities = frozenset(
        {
            Capability.GPU,
            Capability.PATCH,
            Capability.LIST,
            Capability.SCAN,
            Capability.REMOVE,
            Capability.MAP,
        }
    )
    fixed_size = True
    builds_beside = True
    options = ("pin", "managed", "numa")

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._workers = MemoryWorkers(host)
        self._lock = threading.Lock()
        self._held: OrderedDict[str, Region] = OrderedDict()
        """The shared regions that this context has used. Holding them keeps them mapped and
        pinned between requests. Those whose names were checked longest ago come first."""
        self._owned: dict[str, OwnerToken] = {}
        """The names that this context has created, and must remove in the end."""
        # `on_drop` would not do, because this must also run if the program exits without a close.
        self._remove_owned = weakref.finalize(self, _remove_owned, self._owned, os.getpid())
        self._cancel_exit_hook = at_worker_exit(self._remove_owned)

    def check(self, source: Source) -> None:
        self.check_syntax(source)
        node = source.options.get("numa")
        if node and int(node) not in (nodes := numa.nodes_with_memory()):
            known = ", ".join(map(str, nodes))
            raise ValueError(
                f"{source.text}: there is no NUMA node {node} with memory, only {known}"
            )

    @staticmethod
    def check_syntax(source: Source) -> None:
        """Make those checks of a source that do not depend on the machine."""
        name, options = _name_of(source), source.options
        is_dax = re.fullmatch(rf"{DAX_PREFIX}dax\d+\.\d+", name)
        pin, managed = source.flag("pin", False), source.flag("managed", False)
        problem = None
        if source.host not in ("", "localhost"):
            problem = "a region is on this machine, as in mem://localhost/name"
        elif not is_dax and ("/" in name or name in (".", "..")):
            problem = 'a region\'s name cannot hold "/", or be "." or ".."'
        elif len(os.fsencode(name)) > MAX_REGION_NAME_BYTES:
            problem = f"a region's name is at most {MAX_REGION_NAME_BYTES} bytes long"
        elif managed and (pin or is_dax or "numa" in options):
            problem = "unified memory moves about, so it cannot be pinned, on a node or a device"
        elif is_dax and "numa" in options:
            problem = "a DAX device is on the node that it is on"
        elif "numa" in options and not (options["numa"].isascii() and options["numa"].isdigit()):
            problem = f"numa must be a node's number, not {options['numa']!r}"
        if problem:
            raise ValueError(f"{source.text}: {problem}")

    def locate(self, source: Source) -> str:
        return MEMORY_TARGET.name

    def backing_gpus(self, source: Source) -> tuple[int, ...]:
        return regions.backing_gpus(_name_of(source))

    def all_backing_gpus(self) -> tuple[int, ...]:
        return tuple(all_backing_gpus)

    def try_open(self, source: Source) -> File | None:
        region = self._try_open_region(source)
        return RegionFile(self._workers, source, region) if region else None

    def open(self, target: str, source: Source, mode: Mode, size: int) -> Soon[File]:
        if mode in _DRAFT_MODES:
            spec = self._spec_for_write(source, size)
            return self._workers.run(self._open_draft, source, mode, spec)
        if region := self._try_open_region(source):
            return self._file_for(region, source, mode, size)
        if_missing = self._spec_for_write(source, size) if mode is Mode.PATCH else None
        return self._workers.run(self._open_file, source, mode, size, if_missing)

    def _open_file(self, source: Source, mode: Mode, size: int, spec: RegionSpec | None) -> File:
        return self._file_for(self._open_region(source, spec), source, mode, size)

    def _file_for(self, region: Region, source: Source, mode: Mode, size: int) -> File:
        if mode is Mode.READ:
            return RegionFile(self._workers, source, region)
        check_fit(region.nbytes, size, region.writable)
        return WritableRegionFile(self._workers, source, region, _name_of(source))

    def needs_current_gpu(self, source: Source, for_map: bool) -> bool:
        return source.flag("managed", False) or (for_map and source.flag("pin", False))

    def open_pages(self, source: Source, pages: Pages, pinned: PinnedPages | None) -> File:
        return RegionFile(self._workers, source, StagedRegion.from_pages(pages, pinned))

    def map(self, target: str, source: Source, size: int | None) -> Soon[MappedRegion]:
        map_region = functools.partial(_map_region, source)
        spec = None if size is None else _spec_for(source, size, map_region)
        return self._workers.run(lambda: map_region(self._open_region(source, spec)))

    def expose(self, source: Source, memory: Memory, writable: bool) -> None:
        address, nbytes, device, stream_device, _, keep = memory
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
            region.maps_a_file = None
            why = 'the array is not pinned: make it with ctx.empty(..., device="pinned")'
            region.why_not_pinned = dict.fromkeys(region.why_not_pinned, why)
            # The array counts as pinned only if its last byte is pinned too.
            if stream_device != HOST and _gpu.locate(address + nbytes - 1)[1] != HOST:
                with driver_errors():
                    is_amd = stream_device >= AMD
                    on_gpu = _gpu.pinned_at(stream_device, address) if is_amd else address
                region.gpu_addresses = {vendor_of(stream_device): on_gpu}
                region.add_backing_gpu(stream_device)
        self._own(name, regions.add_private(name, region, is_exposed=True))

    def stat(self, target: str, source: Source) -> Soon[Stat]:
        def stat() -> Stat:
            self._sweep(name := _name_of(source))
            return regions.stat(name) if name else Stat(0, 0, True)

        return self._workers.run(stat)

    def list(self, target: str, source: Source) -> Soon[list[str]]:
        return self._workers.run(self._names_in, source)

    def scandir(self, target: str, source: Source) -> Soon[builtins.list[DirEntry]]:
        def scan() -> builtins.list[DirEntry]:
            entries = []
            for name in self._names_in(source):
                with contextlib.suppress(FileNotFoundError):  # It has just been removed.
                    entries.append(DirEntry(name, *regions.stat(name)))
            return entries

        return self._workers.run(scan)

    def _names_in(self, folder: Source) -> builtins.list[str]:
        self._sweep(name := _name_of(folder))
        if name:
            regions.stat(name)  # This raises ENOENT if there is no such region.
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        return regions.names()

    def remove(self, target: str, source: Source) -> Soon[None]:
        def remove() -> None:
            name = _region_name(source)
            with self._lock:
                self._held.pop(name, None)
                self._owned.pop(name, None)
            regions.remove(name)

        return self._workers.run(remove)

    def close(self) -> None:
        self._workers.close()
        self._remove_owned()
        self._cancel_exit_hook()
        self._held.clear()

    def _try_open_region(self, source: Source) -> Region | None:
        """Return the region without blocking, if it is private or this context already holds it."""
        name = _name_of(source)
        region = regions.try_open(name)
        if not region or region.maps_a_file is None:
            return None
        return region if self._held.get(name) is region or not region.inode else None

    def _open_region(self, source: Source, spec: RegionSpec | None) -> Region:
        """Return the region, and hold it. If there is none, create it by `spec`, or raise."""
        name = _region_name(source)
        self._sweep(name)
        region = regions.open(name, spec, functools.partial(self._own, name))
        region.examine()
        if region.inode:
            with self._lock:
                self._held[name] = region
        return region

    def _open_region_if_any(self, source: Source) -> Region | None:
        with contextlib.suppress(FileNotFoundError):
            return self._open_region(source, None)
        return None

    def _spec_for_write(self, source: Source, size: int) -> RegionSpec:
        gpu = max((transfer.device for transfer in self.host.caller.transfers), default=HOST)
        return _spec_for(source, size, lambda new: _check_fallback(source, new.reason), gpu)

    def _open_draft(self, source: Source, mode: Mode, spec: RegionSpec) -> File:
        """Open a draft beside any region that has the name. Its `commit` takes the name."""
        name, is_rewrite = _region_name(source), mode is Mode.REWRITE

        def publish(draft: RegionDraft) -> None:
            if is_rewrite and not draft.copy_to and (current := self._open_region_if_any(source)):
                _copy_tail(current, draft.region, spec.nbytes)
            regions.publish(name, draft, is_rewrite, functools.partial(self._own, name))
            with self._lock:
                self._held.pop(name, None)
                if draft.file:
                    self._held[name] = draft.region

        def new_draft() -> RegionDraft:
            old = self._open_region_if_any(source) if is_rewrite else None
            return regions.draft_beside(name, old, spec) if old else regions.draft(name, spec)

        try:
            draft = new_draft()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.ENOMEM):
                raise
            # The region that the last save replaced may not have been unmapped yet.
            flush_reclaimer()
            draft = new_draft()
        return DraftRegionFile(self._workers, source, draft, name, publish)

    def _sweep(self, name: str) -> None:
        """Stop holding regions that others have removed, or their memory would never be freed.

        Each call checks this name, and a few of those that were checked longest ago.
        """
        with self._lock:
            for each in [name, *itertools.islice(self._held, REGIONS_PER_SWEEP)]:
                if (region := self._held.pop(each, None)) and regions.try_open(each) is region:
                    self._held[each] = region

    def _own(self, name: str, token: OwnerToken) -> None:
        with self._lock:
            self._owned[name] = token


def _copy_tail(old: Region, new: Region, start: int) -> None:
    """Copy the bytes from `start` on, which a rewrite does not cover and must keep."""
    if old.address and (nbytes := min(old.nbytes, new.nbytes) - start) > 0:
        old.check_not_resized()
        copy = _mapped_files.copy if old.maps_a_file else ctypes.memmove
        copy(new.address + start, old.address + start, nbytes)


def _spec_for(
    source: Source, nbytes: int, validate: Callable[[Region], object], gpu: int = HOST
) -> RegionSpec:
    """Say how to create the source's region. Unified memory is for `gpu`, or else `source.gpu`."""
    node = int(source.options["numa"]) if "numa" in source.options else None
    wanted_gpu = source.gpu if gpu <= HOST else gpu
    return RegionSpec(nbytes, node, wanted_gpu if source.flag("managed", False) else None, validate)


def _map_region(source: Source, region: Region) -> MappedRegion:
    """Return the result of `map`. It is for a GPU if the memory is a GPU's, or with `?pin=true`."""
    region.check_not_resized()
    reason, gpu, wanted_gpu = region.reason, HOST, source.gpu
    if isinstance(region, GpuRegion):
        gpu = region.device
    elif isinstance(region, ManagedRegion):
        gpu = region.device
        if isinstance(wanted_gpu, int) and region.address_on(wanted_gpu):
            gpu = wanted_gpu
    elif source.flag("managed", False):
        reason = reason or "it is not unified memory, as it was made without ?managed=true"
    elif isinstance(wanted_gpu, UnavailableError):
        reason = f"it is not pinned, as {wanted_gpu}"
    elif wanted_gpu is not None:
        region.pin(gpu := wanted_gpu, retry=True)
        if not region.address_on(gpu):
            why = region.why_not_pinned[vendor_of(gpu)]
            raise UnavailableError(f"{source.text}: {why}: for a host array, leave out ?pin=true")
    _check_fallback(source, reason)
    if gpu != HOST:
        region.add_backing_gpu(gpu)
    route = Route("mem", "native", "mapped", reason)
    on_gpu = 0 if gpu == HOST else region.address_on(gpu)
    return MappedRegion(region.address, on_gpu, region.nbytes, gpu, region.writable, route, region)


def _check_fallback(source: Source, reason: str | None) -> None:
    if reason and not source.flag("fallback", True):
        raise UnavailableError(f"{source.text}: {reason}")


def _name_of(source: Source) -> str:
    return source.path.removeprefix("/")


def _region_name(source: Source) -> str:
    """Return the region's name, or raise if the source is the folder of all regions."""
    if name := _name_of(source):
        return name
    raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))


def _remove_owned(owned: dict[str, OwnerToken], pid: int) -> None:
    """Remove a context's names. A forked child leaves them alone, since they are its parent's."""
    while owned and os.getpid() == pid:
        regions.remove_owned(*owned.popitem())
