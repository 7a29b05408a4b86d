"""An open region."""

from gpuio.device import AMD
from gpuio.transports import (
    INLINE_BYTES,
    File,
    MappedRegion,
    Route,
    Slice,
    Soon,
    Source,
    Stat,
    Transfer,
    check_fit,
    identity_of,
)
from gpuio.transports.engine import _engine
from gpuio.transports.memory._cross_vendor_copy import CrossVendorCopy
from gpuio.transports.memory._region import AccessPath, Region
from gpuio.transports.memory._workers import MEMORY_TARGET, MemoryWorkers

DMA_SLICE_BYTES = 256 << 20  # DMA is so fast that slices of the usual size would slow it.

_JOB_TYPES = _engine.Job | CrossVendorCopy


class RegionFile(File):
    """An open region. It keeps the region's memory alive, even if the name is removed."""

    def __init__(self, workers: MemoryWorkers, source: Source, region: Region) -> None:
        self.target = MEMORY_TARGET
        self._workers = workers
        self._source = source
        self._region: Region | None = region

    @property
    def region(self) -> Region:
        assert self._region
        return self._region

    def backing_gpus(self) -> tuple[int, ...]:
        region = self._region  # It is read only once, since another thread may be closing the file.
        return region.backing_gpus if region else ()

    def prepare(self, transfer: Transfer) -> Soon[Route]:
        region = self.region
        region.check_not_resized()
        if region.overlaps(transfer):
            raise ValueError(
                f"{self._source.text}: the buffer overlaps its own place in the region"
            )
        if transfer.write:
            check_fit(region.nbytes, transfer.end_offset(), region.writable)
            region.mark_modified()
        if not self._must_pin(region, transfer) and (path := region.ready_path(transfer)):
            return self._use_path(transfer, path)
        return self._workers.run(self._set_up_path, transfer)

    def try_transfer(self, transfer: Transfer) -> Route | None:
        region = self.region
        is_plain_memory = not region.backing_gpus and not region.maps_a_file
        is_eligible = is_plain_memory and self._is_small_and_valid(transfer)
        path = is_eligible and region.ready_path(transfer)
        # A route with a reason is a fallback. Only a queued request enforces `fallback=false`.
        if not path or path.route.reason:
            return None
        if transfer.write:
            region.mark_modified()
        sides = region.address + transfer.offset, transfer.address
        _engine.memmove(*(sides if transfer.write else sides[::-1]), transfer.nbytes)
        return path.route

    def start(self, slice_: Slice) -> None:
        path = slice_.transfer.state
        assert isinstance(path, AccessPath)
        if path.native:
            self._workers.start(slice_, self._source, path)
        else:
            self._workers.start_cross_vendor(slice_, self.region)

    def stop(self, slice_: Slice) -> None:
        if isinstance(slice_.state, _JOB_TYPES):
            slice_.state.stop()

    def moved(self, slice_: Slice) -> int:
        return slice_.state.moved() if isinstance(slice_.state, _JOB_TYPES) else 0

    def memory(self) -> MappedRegion | None:
        region = self.region
        region.check_not_resized()
        # A server treats two kinds of region as it does a file. UCXX cannot reach an AMD GPU's
        # memory. And a link's library would die of SIGBUS on a mapped file that has been truncated.
        if region.maps_a_file or (not region.address and region.device >= AMD):
            return None
        route = Route("mem", "native", "mapped")
        on_gpu = 0 if region.address else region.address_on(region.device)
        return MappedRegion(
            region.address, on_gpu, region.nbytes, region.device, region.writable, route, region
        )

    def mark_modified(self) -> None:
        self.region.mark_modified()

    def identity(self) -> int:
        return identity_of(self.region.file_device, self.region.inode)

    def stat(self) -> Stat:
        return self.region.stat()

    def close(self) -> None:
        self._region = None  # A closed handle must not keep a removed region's memory alive.

    def _is_small_and_valid(self, transfer: Transfer) -> bool:
        """Return whether a transfer is one small piece that would pass every check of `prepare`."""
        region = self.region
        return (
            transfer.nbytes <= INLINE_BYTES
            and transfer.table is None
            and transfer.offset + transfer.nbytes <= region.nbytes
            and (region.writable or not transfer.write)
            and not region.was_resized()
            and not region.overlaps(transfer)
        )

    def _must_pin(self, region: Region, transfer: Transfer) -> bool:
        return transfer.device in region.pinnable_gpus and self._source.flag("pin", False)

    def _set_up_path(self, transfer: Transfer) -> Route:
        if self._must_pin(self.region, transfer):
            self.region.pin(transfer.device)
        return self._use_path(transfer, self.region.set_up_path(transfer))

    def _use_path(self, transfer: Transfer, path: AccessPath) -> Route:
        transfer.state = path
        if path.route.path == "dma":
            transfer.slice_bytes = DMA_SLICE_BYTES
        return path.route
