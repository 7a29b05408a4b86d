"""One region, and the way to it from each device."""

import errno
import threading
import time
from typing import Any, NamedTuple

import numpy as np

from gpuio.device import HOST, Pages, Pinned, _buffers, _gpu, driver_errors
from gpuio.device._vendors import AMD, NVIDIA, index_of, name_of, vendor_of
from gpuio.transports import Route, Stat, Transfer
from gpuio.transports.engine import _engine, memlock_hint, with_reason

NOT_PINNED = "the region is not pinned: add ?pin=true"
MAX_PREFETCHES = 64
GPUS_OF = {vendor: frozenset(range(vendor, vendor + AMD)) for vendor in (NVIDIA, AMD)}
ALL_GPUS = GPUS_OF[NVIDIA] | GPUS_OF[AMD]


class Way(NamedTuple):
    route: Route
    file: _engine.File | None
    """None where the engine cannot move the bytes, and a `Relay` must."""
    gpu: int
    """Whose streams and staging it uses, or HOST."""


class Region:
    """Host memory. It stays valid while this is referenced."""

    def __init__(self, address: int, nbytes: int, keep: object, writable: bool = True) -> None:
        self.address = address
        """On the host, or 0 if the host cannot touch it."""
        self.on_gpus: dict[int, int] = {}
        """Its address for each vendor whose GPUs can reach it. For AMD's it is not the host's."""
        self.nbytes = nbytes
        self.writable = writable
        self.home = HOST
        """The GPU that it was allocated on."""
        self.users: tuple[int, ...] = ()
        """The GPUs whose streams the application may have at work on it."""
        self.inode = 0
        """Of the file that gives it its name, if one does."""
        self.file_device = 0
        """The `st_dev` of that file."""
        self.reason: str | None = None
        """Why it is not the memory that was asked for."""
        self.why_not_pinned = dict.fromkeys(GPUS_OF, NOT_PINNED)
        """By vendor."""
        self.pinnable = ALL_GPUS if isinstance(keep, Pages) else frozenset()
        """The GPUs that it has been neither pinned nor refused for."""
        self.ways: dict[int, Way] = {}
        self._keep = keep
        self._pins: list[Pinned] = []
        self._base = address
        self.tensor: Any = keep if hasattr(keep, "untyped_storage") else None
        """The PyTorch tensor that was exposed, if one was."""
        self._storage: Any = None if self.tensor is None else self.tensor.untyped_storage()
        self._storage_was = None if self._storage is None else self._storage_now()
        self._made_ns = time.time_ns()
        self._lock = threading.Lock()

    @classmethod
    def of(cls, pages: Pages) -> "Region":
        return cls(pages.address, pages.nbytes, pages)

    def address_on(self, gpu: int) -> int:
        """Or 0 if it is out of that GPU's reach."""
        return self.on_gpus.get(vendor_of(gpu), 0)

    def stat(self) -> Stat:
        return Stat(self.nbytes, self._made_ns, False)

    def add_user(self, gpu: int) -> None:
        with self._lock:
            self.users = tuple({*self.users, gpu})

    def is_in_place(self) -> bool:
        """Holding a tensor's storage does not keep PyTorch from moving its bytes."""
        return self._storage is None or self._storage_now() == self._storage_was

    def _storage_now(self) -> tuple[int, int]:
        """The size counts too, since a smaller storage may be given the same address."""
        return self._storage.data_ptr(), self._storage.nbytes()

    def mark_modified(self) -> None:
        if self.tensor is not None:
            _buffers.mark_modified(self.tensor)

    def check_in_place(self) -> None:
        if not self.is_in_place():
            raise OSError(errno.ESTALE, "The exposed tensor was resized: expose it again")

    def overlaps(self, transfer: Transfer) -> bool:
        """Whether the transfer would change bytes that it has yet to copy."""
        base, table = self._base, transfer.table
        if transfer.device >= AMD:
            base = self.on_gpus.get(AMD, base)
        if table is None:
            there = min(transfer.nbytes, self.nbytes - transfer.offset)
            return 0 < abs(base + transfer.offset - transfer.address) < there
        if transfer.device not in (HOST, self.home) and base == self._base:
            return False
        nearest = base - transfer.nbytes  # a piece that starts before this cannot reach the region
        if not ((table[1] - nearest).view(np.uint64) < transfer.nbytes + self.nbytes).any():
            return False
        sizes, ours, theirs = np.diff(table[2], prepend=0), table[0] + base, table[1]
        to, origin = (ours, theirs) if transfer.write else (theirs, ours)
        starts, ends = np.sort(to), np.sort(to + sizes)  # which lie apart
        met = np.searchsorted(starts, origin + sizes) > np.searchsorted(ends, origin, "right")
        return bool(met.any())

    def pin(self, gpu: int, again: bool = False) -> None:
        """Blocks. Without `again`, a refusal is final, so that transfers do not keep asking."""
        with self._lock:
            is_wanted = gpu in self.pinnable or (again and not self.address_on(gpu))
            if is_wanted and isinstance(self._keep, Pages):
                vendor = vendor_of(gpu)
                try:
                    self._pins.append(Pinned(self._keep, gpu))
                except OSError as error:
                    why = f"the region cannot be pinned ({error.strerror}{memlock_hint()})"
                    self.why_not_pinned[vendor] = why
                else:
                    self.on_gpus[vendor] = self._pins[-1].address
                self.ways, self.pinnable = {}, self.pinnable - GPUS_OF[vendor]

    def known_way(self, transfer: Transfer) -> Way | None:
        """If it can be told, and taken, without blocking."""
        return self.ways.get(transfer.device)

    def arrange(self, transfer: Transfer) -> Way:
        """Blocks."""
        with self._lock:
            if transfer.device not in self.ways:
                way = self._find_way(transfer.device)
                self.ways[transfer.device] = way._replace(route=with_reason(way.route, self.reason))
            return self.ways[transfer.device]

    def _find_way(self, device: int) -> Way:
        if device == HOST:
            return self._way("copy", _engine.BY_CPU, HOST)
        if self.address_on(device):
            return self._way("dma", _engine.BY_GPU, device)
        return self._way("staged", _engine.BY_CPU, device, self.why_not_pinned[vendor_of(device)])

    def _way(self, path: str, reach: int, gpu: int, reason: str | None = None) -> Way:
        address = self.address if reach == _engine.BY_CPU else self.address_on(gpu)
        file = _engine.open_memory(address, self.nbytes, reach)
        return Way(Route("mem", "native", path, reason), file, gpu)


class Scratch(Region):
    """gpuio's own memory, which is staged by choice: pinning it would stall the application."""

    def _find_way(self, device: int) -> Way:
        return self._way("copy" if device == HOST else "staged", _engine.BY_CPU, device)


class GpuRegion(Region):
    def __init__(self, address: int, nbytes: int, keep: object, writable: bool, gpu: int) -> None:
        super().__init__(0, nbytes, keep, writable)
        self._base = address
        self.on_gpus, self.home, self.users = {vendor_of(gpu): address}, gpu, (gpu,)

    def _find_way(self, device: int) -> Way:
        if device == HOST:
            return self._way("staged", _engine.BY_STAGING, self.home)
        if device == self.home:
            return self._way("dma", _engine.BY_GPU, device)
        if not self.address_on(device):
            reason = f"{name_of(device)} and {name_of(self.home)} are of different vendors"
            return Way(Route("mem", "native", "through-host", reason), None, device)
        reason = f"GPU {index_of(device)} has no peer access to GPU {index_of(self.home)}"
        if _gpu.enable_peer(device, self.home):
            if _gpu.peer_can_access(device, self._base, self.nbytes):
                return self._way("peer", _engine.BY_GPU, device)
            reason += "'s memory pool or expandable segment, which only its allocator can grant"
        return self._way("through-host", _engine.BY_ENGINE, device, reason)


class ManagedRegion(Region):
    """Its pages move to whoever touches them, but fault by fault. So a read moves them first."""

    def __init__(self, address: int, nbytes: int, keep: object, gpu: int) -> None:
        super().__init__(address, nbytes, keep)
        self.on_gpus, self.home, self.users = {vendor_of(gpu): address}, gpu, (gpu,)

    def known_way(self, transfer: Transfer) -> Way | None:
        return super().known_way(transfer) if transfer.write else None

    def arrange(self, transfer: Transfer) -> Way:
        way = super().arrange(transfer)
        if not transfer.write and transfer.count <= MAX_PREFETCHES:  # else the faults are cheaper
            gpu, to = (way.gpu, way.gpu) if self._is_shared_with(way.gpu) else (self.home, HOST)
            for offset, _, nbytes in transfer.pieces(0, transfer.nbytes):
                if (there := min(nbytes, self.nbytes - offset)) > 0:
                    with driver_errors():
                        _gpu.prefetch(gpu, self.address + offset, there, to)
        return way

    def _find_way(self, device: int) -> Way:
        if device == HOST:
            return self._way("managed", _engine.BY_CPU, HOST)
        if not self._is_shared_with(device):
            reason = f"the region is unified with {name_of(self.home)}, which is another vendor's"
            return self._way("staged", _engine.BY_CPU, device, reason)
        with driver_errors():
            _gpu.advise_access(device, self.address, max(self.nbytes, 1))
        return self._way("managed", _engine.BY_GPU, device)

    def _is_shared_with(self, device: int) -> bool:
        return device != HOST and bool(self.address_on(device))
