"""One region, and the access path to it from each device."""

import errno
import os
import threading
import time
from typing import Any, NamedTuple

import numpy as np

from gpuio.device import (
    AMD,
    HOST,
    NVIDIA,
    Pages,
    PinnedPages,
    _gpu,
    driver_errors,
    format_device,
    mark_modified,
    vendor_index,
    vendor_of,
)
from gpuio.transports import Route, Stat, Transfer
from gpuio.transports.engine import _engine, memlock_hint, with_reason
from gpuio.transports.memory import _mapped_files

NOT_PINNED = "the region is not pinned: add ?pin=true"
MAX_PREFETCHED_PIECES = 64  # For more pieces than this, page faults are cheaper than prefetches.

# A vendor is the number of its first GPU, so AMD is also how many numbers each vendor has.
GPUS_BY_VENDOR = {vendor: frozenset(range(vendor, vendor + AMD)) for vendor in (NVIDIA, AMD)}
ALL_GPUS = GPUS_BY_VENDOR[NVIDIA] | GPUS_BY_VENDOR[AMD]

all_backing_gpus: set[int] = set()
"""The `backing_gpus` of every region that this process has had."""


class AccessPath(NamedTuple):
    """How bytes move between a region and the buffers on one device."""

    route: Route
    native: _engine.NativeFile | None
    """The region as the native engine sees it, or None if it takes a `CrossVendorCopy`."""
    gpu: int
    """The GPU whose streams and staging the engine uses, or HOST."""


class Region:
    """A region in host memory, and the base class of the other kinds.

    Its memory stays valid for as long as this object is referenced.
    """

    def __init__(self, address: int, nbytes: int, keep: object, writable: bool = True) -> None:
        """`keep` is the object that owns the memory."""
        self.address = address
        """The address on the host, or 0 if the host cannot touch the memory."""
        self.gpu_addresses: dict[int, int] = {}
        """The address for each vendor whose GPUs can reach it. AMD's differs from the host's."""
        self.nbytes = nbytes
        self.writable = writable
        self.device = HOST
        """The GPU that the memory was allocated on, or HOST."""
        self.backing_gpus: tuple[int, ...] = ()
        """The GPUs on which the application may have queued work that touches the memory."""
        self.inode = 0
        """The inode of a shared region's file, or 0 for a private region."""
        self.file_device = 0
        """The `st_dev` of that file."""
        self.maps_a_file: bool | None = False
        """Whether only the kernel may copy it: see `_mapped_files`. This is None for an exposed
        array on the host, until `examine` has found out."""
        self.reason: str | None = None
        """Why this is not the kind of memory that the source asked for. Routes repeat it."""
        self.why_not_pinned = dict.fromkeys(GPUS_BY_VENDOR, NOT_PINNED)
        """For each vendor, the reason that the route of a staged transfer gives."""
        self.pinnable_gpus = ALL_GPUS if isinstance(keep, Pages) else frozenset()
        """The GPUs for which pinning is possible, and has not been tried yet."""
        self._paths: dict[int, AccessPath] = {}
        self._keep = keep
        self._pins: list[PinnedPages] = []
        self._base = address
        """The address that a buffer would have if it were a view of the region's first byte."""
        self._tensor: Any = keep if hasattr(keep, "untyped_storage") else None
        """The PyTorch tensor that was exposed, if one was."""
        self._storage: Any = None if self._tensor is None else self._tensor.untyped_storage()
        self._exposed_extent = None if self._storage is None else self._storage_extent()
        self._created_ns = time.time_ns()
        self._lock = threading.Lock()

    @classmethod
    def from_pages(cls, pages: Pages) -> "Region":
        return cls(pages.address, pages.nbytes, pages)

    @classmethod
    def from_file(cls, fd: int, nbytes: int) -> "Region":
        """Map a file as a shared region. The region does not keep the descriptor."""
        region, status = cls.from_pages(Pages(nbytes, fd)), os.fstat(fd)
        region.file_device, region.inode = status.st_dev, status.st_ino
        return region

    def address_on(self, gpu: int) -> int:
        """Return the address at which a GPU reaches the region, or 0 if it cannot."""
        return self.gpu_addresses.get(vendor_of(gpu), 0)

    def stat(self) -> Stat:
        return Stat(self.nbytes, self._created_ns, False)

    def examine(self) -> None:
        """Set `maps_a_file`, unless it is known. This blocks, and must precede the first open."""
        if self.maps_a_file is None:
            self.maps_a_file = _mapped_files.maps_a_file(self.address, self.nbytes)

    def add_backing_gpu(self, gpu: int) -> None:
        all_backing_gpus.add(gpu)
        with self._lock:
            self.backing_gpus = tuple({*self.backing_gpus, gpu})

    def was_resized(self) -> bool:
        """Return whether an exposed tensor's bytes have moved, which no reference can prevent."""
        return self._storage is not None and self._storage_extent() != self._exposed_extent

    def check_not_resized(self) -> None:
        if self._storage is not None and self.was_resized():
            raise OSError(errno.ESTALE, "The exposed tensor was resized: expose it again")

    def mark_modified(self) -> None:
        """Raise an exposed tensor's autograd version."""
        if self._tensor is not None:
            mark_modified(self._tensor)

    def overlaps(self, transfer: Transfer) -> bool:
        """Return whether the transfer would overwrite bytes that it has yet to copy.

        That can happen if its buffer is a view of the region.
        """
        base, table = self._base, transfer.table
        if transfer.device >= AMD:
            base = self.gpu_addresses.get(AMD, base)
        if table is None:
            in_region = min(transfer.nbytes, self.nbytes - transfer.offset)
            return 0 < abs(base + transfer.offset - transfer.address) < in_region
        if transfer.device not in (HOST, self.device) and base == self._base:
            return False
        # A piece that starts below `lowest` cannot reach the region. The unsigned comparison checks
        # both bounds at once.
        lowest = base - transfer.nbytes
        if not ((table[1] - lowest).view(np.uint64) < transfer.nbytes + self.nbytes).any():
            return False
        sizes, here, in_buffer = np.diff(table[2], prepend=0), table[0] + base, table[1]
        destination, origin = (here, in_buffer) if transfer.write else (in_buffer, here)
        # The destinations are disjoint. An origin meets one of them if more of them start before
        # its end than end by its start.
        starts, ends = np.sort(destination), np.sort(destination + sizes)
        meets = np.searchsorted(starts, origin + sizes) > np.searchsorted(ends, origin, "right")
        return bool(meets.any())

    def pin(self, gpu: int, retry: bool = False) -> None:
        """Pin the region for all GPUs of this one's vendor, or record why not. This blocks.

        Without `retry`, an earlier refusal is final, so that transfers do not keep trying.
        """
        with self._lock:
            is_wanted = gpu in self.pinnable_gpus or (retry and not self.address_on(gpu))
            if is_wanted and isinstance(self._keep, Pages):
                vendor = vendor_of(gpu)
                try:
                    self._pins.append(PinnedPages(self._keep, gpu))
                except OSError as error:
                    why = f"the region cannot be pinned ({error.strerror}{memlock_hint()})"
                    self.why_not_pinned[vendor] = why
                else:
                    self.gpu_addresses[vendor] = self._pins[-1].address
                self._paths, self.pinnable_gpus = {}, self.pinnable_gpus - GPUS_BY_VENDOR[vendor]

    def ready_path(self, transfer: Transfer) -> AccessPath | None:
        """Return the transfer's access path, or None if `set_up_path` must be called first."""
        return self._paths.get(transfer.device)

    def set_up_path(self, transfer: Transfer) -> AccessPath:
        """Return the transfer's access path, after any blocking calls that it needs."""
        device = transfer.device
        with self._lock:
            if device not in self._paths:
                path = self._choose_path(device)
                self._paths[device] = path._replace(route=with_reason(path.route, self.reason))
            return self._paths[device]

    def _choose_path(self, device: int) -> AccessPath:
        """Choose the access path for buffers on a device. Each kind of region overrides this."""
        if device == HOST:
            return self._new_path("copy", _engine.BY_CPU, HOST)
        if self.address_on(device):
            return self._new_path("dma", _engine.BY_GPU, device)
        reason = self.why_not_pinned[vendor_of(device)]
        return self._new_path("staged", _engine.BY_CPU, device, reason)

    def _new_path(self, name: str, access: int, gpu: int, reason: str | None = None) -> AccessPath:
        address = self.address if access == _engine.BY_CPU else self.address_on(gpu)
        native = _engine.open_memory(address, self.nbytes, access, bool(self.maps_a_file))
        return AccessPath(Route("mem", "native", name, reason), native, gpu)

    def _storage_extent(self) -> tuple[int, int]:
        """Return the storage's address and size. A smaller storage may get the same address."""
        return self._storage.data_ptr(), self._storage.nbytes()


class StagedRegion(Region):
    """Host memory that gpuio uses for a save, and that no buffer can be a view of.

    Pinning it within the save would stall the application. So unless it is pinned already, its
    transfers are staged on purpose, and their routes give no reason.
    """

    @classmethod
    def from_pages(cls, pages: Pages, pinned: PinnedPages | None = None) -> Region:
        region = cls(pages.address, pages.nbytes, pages)
        if pinned:
            region._pins.append(pinned)
            region.gpu_addresses[vendor_of(pinned.gpu)] = pinned.address
        return region

    def overlaps(self, transfer: Transfer) -> bool:
        return False

    def ready_path(self, transfer: Transfer) -> AccessPath:
        return self.set_up_path(transfer)  # That makes no call that blocks.

    def _choose_path(self, device: int) -> AccessPath:
        if device != HOST and self.address_on(device):
            return self._new_path("dma", _engine.BY_GPU, device)
        return self._new_path("copy" if device == HOST else "staged", _engine.BY_CPU, device)


class GpuRegion(Region):
    """An exposed array in a GPU's memory."""

    def __init__(self, address: int, nbytes: int, keep: object, writable: bool, gpu: int) -> None:
        super().__init__(0, nbytes, keep, writable)
        self._base = address
        self.gpu_addresses, self.device = {vendor_of(gpu): address}, gpu
        self.add_backing_gpu(gpu)

    def _choose_path(self, device: int) -> AccessPath:
        if device == HOST:
            return self._new_path("staged", _engine.BY_STAGING, self.device)
        if device == self.device:
            return self._new_path("dma", _engine.BY_GPU, device)
        if not self.address_on(device):
            reason = (
                f"{format_device(device)} and {format_device(self.device)} are of different vendors"
            )
            return AccessPath(Route("mem", "native", "through-host", reason), None, device)
        reason = f"GPU {vendor_index(device)} has no peer access to GPU {vendor_index(self.device)}"
        if _gpu.enable_peer(device, self.device):
            if _gpu.peer_can_access(device, self._base, self.nbytes):
                return self._new_path("peer", _engine.BY_GPU, device)
            reason += "'s memory pool or expandable segment, which only its allocator can grant"
        return self._new_path("through-host", _engine.BY_COPY_ENGINE, device, reason)


class ManagedRegion(Region):
    """Unified memory, whose pages migrate to the device that touches them.

    They would do so one fault at a time, so each read first prefetches its pages.
    """

    def __init__(self, address: int, nbytes: int, keep: object, gpu: int) -> None:
        super().__init__(address, nbytes, keep)
        self.gpu_addresses, self.device = {vendor_of(gpu): address}, gpu
        self.add_backing_gpu(gpu)

    def ready_path(self, transfer: Transfer) -> AccessPath | None:
        return super().ready_path(transfer) if transfer.write else None

    def set_up_path(self, transfer: Transfer) -> AccessPath:
        path = super().set_up_path(transfer)
        if not transfer.write and transfer.count <= MAX_PREFETCHED_PIECES:
            is_for_gpu = self._is_unified_with(path.gpu)
            gpu, destination = (path.gpu, path.gpu) if is_for_gpu else (self.device, HOST)
            for offset, _, nbytes in transfer.pieces(0, transfer.nbytes):
                if (in_region := min(nbytes, self.nbytes - offset)) > 0:
                    with driver_errors():
                        _gpu.prefetch(gpu, self.address + offset, in_region, destination)
        return path

    def _choose_path(self, device: int) -> AccessPath:
        if device == HOST:
            return self._new_path("managed", _engine.BY_CPU, HOST)
        if not self._is_unified_with(device):
            its_gpu = format_device(self.device)
            reason = f"the region is unified with {its_gpu}, which is another vendor's"
            return self._new_path("staged", _engine.BY_CPU, device, reason)
        with driver_errors():
            _gpu.advise_access(device, self.address, max(self.nbytes, 1))
        return self._new_path("managed", _engine.BY_GPU, device)

    def _is_unified_with(self, device: int) -> bool:
        return device != HOST and bool(self.address_on(device))
