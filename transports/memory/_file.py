"""An open region."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from gpuio.device._vendors import AMD
from gpuio.transports import (
    INLINE_BYTES,
    Errands,
    File,
    Host,
    MappedRegion,
    Route,
    Slice,
    Soon,
    Source,
    Stat,
    Target,
    Transfer,
    check_fit,
    identity_of,
)
from gpuio.transports.engine import WorkerPool, WorkerPools, _engine
from gpuio.transports.memory._cross_vendor_copy import Relay
from gpuio.transports.memory._region import Region, Way

DMA_SLICE_BYTES = 256 << 20
ERRAND_THREADS = 16
URGENT_WINDOW_BYTES = 64 << 20
BULK_WINDOW_BYTES = 1 << 30

T = TypeVar("T")
Moving = _engine.Job | Relay


class Workers(WorkerPools):
    """One context's, for all its regions. No thread starts until it is needed."""

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.target = Target("mem://localhost", URGENT_WINDOW_BYTES, BULK_WINDOW_BYTES)
        self.errands = Errands(ERRAND_THREADS)
        self._pool: WorkerPool | None = None
        self._relay_lanes = {urgent: Errands(1) for urgent in (True, False)}

    def run(self, function: Callable[..., T], *args: object) -> Future[T]:
        """Make a blocking call for the current request, by its class and deadline."""
        return self.errands.run_for(self._host.caller, function, *args)

    def relay(self, piece: Slice, region: Region) -> None:
        piece.state = Relay(self._host, self._relay_lanes[piece.urgent], region, piece)

    def start(self, piece: Slice, source: Source, way: Way) -> None:
        assert way.file
        self._pool = self._pool or self.new_pool()
        self.submit(self._pool, way.file, source, piece, way.gpu)

    def close(self) -> None:
        for threads in (self.errands, *self._relay_lanes.values()):
            threads.close()
        super().close()


class RegionFile(File):
    def __init__(self, workers: Workers, source: Source, region: Region) -> None:
        self.target = workers.target
        self._workers = workers
        self._source = source
        self._region: Region | None = region
        self._pin = source.flag("pin", False)

    @property
    def region(self) -> Region:
        assert self._region
        return self._region

    def backing_gpus(self) -> tuple[int, ...]:
        region = self._region  # which another thread may be closing
        return region.users if region else ()

    def prepare(self, transfer: Transfer) -> Soon[Route]:
        self.region.check_in_place()
        if self.region.overlaps(transfer):
            raise ValueError(
                f"{self._source.text}: the buffer overlaps its own place in the region"
            )
        if transfer.write:
            check_fit(self.region.nbytes, transfer.reach(), self.region.writable)
            self.region.mark_modified()
        if way := self._known_way(transfer):
            return self._take(transfer, way)
        return self._workers.run(self._arrange, transfer)

    def try_transfer(self, transfer: Transfer) -> Route | None:
        region = self.region
        way = not region.users and self._is_small(transfer) and region.known_way(transfer)
        if not way or way.route.reason:
            return None
        if transfer.write:
            region.mark_modified()
        ends = region.address + transfer.offset, transfer.address
        _engine.move(*(ends if transfer.write else ends[::-1]), transfer.nbytes)
        return way.route

    def try_start(self, piece: Slice) -> bool:
        transfer = piece.transfer
        follows = self.region.users in ((), (transfer.device,))
        way = follows and self._is_small(transfer) and self._known_way(transfer)
        if not way or way.route.reason:
            return False
        if transfer.write:
            self.region.mark_modified()
        transfer.route = self._take(transfer, way)
        self._workers.start(piece, self._source, way)
        return True

    def start(self, piece: Slice) -> None:
        way = piece.transfer.state
        assert isinstance(way, Way)
        if way.file:
            self._workers.start(piece, self._source, way)
        else:
            self._workers.relay(piece, self.region)

    def stop(self, piece: Slice) -> None:
        if isinstance(piece.state, Moving):
            piece.state.stop()

    def moved(self, piece: Slice) -> int:
        return piece.state.moved() if isinstance(piece.state, Moving) else 0

    def memory(self) -> MappedRegion | None:
        region = self.region
        region.check_in_place()
        if not region.address and region.home >= AMD:  # out of UCXX's reach, so served as a file is
            return None
        route = Route("mem", "native", "mapped")
        on_gpu = 0 if region.address else region.address_on(region.home)
        return MappedRegion(
            region.address, on_gpu, region.nbytes, region.home, region.writable, route, region
        )

    def identity(self) -> int:
        return identity_of(self.region.file_device, self.region.inode)

    def stat(self) -> Stat:
        return self.region.stat()

    def close(self) -> None:
        self._region = None  # a handle that was left must not keep a removed region's memory

    def _is_small(self, transfer: Transfer) -> bool:
        region = self.region
        return (
            transfer.nbytes <= INLINE_BYTES
            and transfer.table is None
            and transfer.offset + transfer.nbytes <= region.nbytes
            and (region.writable or not transfer.write)
            and region.is_in_place()
            and not region.overlaps(transfer)
        )

    def _known_way(self, transfer: Transfer) -> Way | None:
        return None if self._must_pin(transfer) else self.region.known_way(transfer)

    def _must_pin(self, transfer: Transfer) -> bool:
        return self._pin and transfer.device in self.region.pinnable

    def _arrange(self, transfer: Transfer) -> Route:
        if self._must_pin(transfer):
            self.region.pin(transfer.device)
        return self._take(transfer, self.region.arrange(transfer))

    def _take(self, transfer: Transfer, way: Way) -> Route:
        transfer.state = way
        if way.route.path == "dma":
            transfer.slice_bytes = DMA_SLICE_BYTES
        return way.route
