"""mem:// in a simulation: regions that keep their size, can be mapped, and go with their maker."""

import contextlib
import errno
from collections.abc import Callable, Iterator

import numpy as np

from gpuio.device import HOST, Pages
from gpuio.testing._files import os_error
from gpuio.testing._sim_path import Place, place_of
from gpuio.testing._sim_state import World
from gpuio.testing._sparse_file import Blob
from gpuio.testing._time import Timeline
from gpuio.testing._transport import WINDOW_BYTES, SimulatedFile, SimulatedTransport
from gpuio.transports import (
    File,
    Host,
    MappedRegion,
    Memory,
    Mode,
    Route,
    Slice,
    Soon,
    Source,
    Stat,
    Target,
    Transfer,
    check_fit,
    copy_in,
    copy_out,
)
from gpuio.transports.memory import MemoryTransport
from gpuio.transports.memory._region_table import DAX_PREFIX
from gpuio.transports.registry import check_options


class RegionBlob(Blob):
    """Its bytes are real memory, so that a view can be too."""

    def __init__(self, mtime_ns: int, memory: Memory, writable: bool = True) -> None:
        super().__init__(mtime_ns)
        self.address, self.size, self.device, *self._keep = memory
        self.writable = writable
        self.is_exposed = False
        self.claim = object()
        """Its maker's right to remove it. A region that a save puts in its place inherits this."""

    def read(self, offset: int, nbytes: int) -> Iterator[memoryview]:
        if (count := min(nbytes, self.size - offset)) > 0:
            yield memoryview(copy_out(self.device, self.address + offset, count))

    def write(self, offset: int, data: bytes) -> None:
        copy_in(self.device, self.address + offset, data)

    def check_write(self, reach: int) -> None:
        check_fit(self.size, reach, self.writable)

    def roll_back(self) -> None:
        """Its name goes; and a view keeps the bytes."""


class SimulatedMemory(SimulatedTransport):
    capabilities = MemoryTransport.capabilities
    fixed_size = True
    builds_beside = True

    def __init__(self, host: Host, world: World, timeline: Callable[[], Timeline]) -> None:
        super().__init__(host, world, timeline)
        self._made: dict[Place, object] = {}

    def check(self, source: Source) -> None:
        check_options(source, MemoryTransport.options)
        MemoryTransport.check_spelling(source)

    def map(self, target: str, source: Source, size: int | None) -> Soon[MappedRegion]:
        place = place_of(source)

        def mapping() -> MappedRegion:
            blob, route = self._region(place, size), Route("mem", "simulator", "simulated")
            addresses = (blob.address, 0) if blob.device == HOST else (0, blob.address)
            return MappedRegion(*addresses, blob.size, blob.device, blob.writable, route, blob)

        return self.errand(place, "map", mapping)

    def open_pages(self, source: Source, pages: Pages) -> File:
        return _PagesFile(self.host, pages)

    def expose(self, source: Source, memory: Memory, writable: bool) -> None:
        place = place_of(source)
        with self.world.lock:
            if place.parts[-1:] and place.parts[-1] in self.world.files.home(place).entries:
                raise os_error(errno.EEXIST)
            self._name(place, RegionBlob(self.world.stamp(), memory, writable)).is_exposed = True

    def close(self) -> None:
        with self.world.lock:
            while self._made:
                place, claim = self._made.popitem()
                with contextlib.suppress(OSError):
                    blob = self.world.files.find(place)
                    if isinstance(blob, RegionBlob) and blob.claim is claim:
                        self.world.files.remove(place)

    def _open(self, source: Source, place: Place, mode: Mode, size: int) -> File:
        if mode in (Mode.REPLACE, Mode.REWRITE):
            return self._open_beside(source, place, mode, size)
        blob = self._region(place, size if mode is Mode.PATCH else None)
        if mode is not Mode.READ:
            blob.check_write(size)
        return super()._open(source, place, mode, size)

    def _open_beside(self, source: Source, place: Place, mode: Mode, size: int) -> File:
        if source.path.startswith(f"/{DAX_PREFIX}"):
            raise os_error(errno.ENOTSUP)
        old = self._region_if_any(place) if mode is Mode.REWRITE else None
        if old:
            old.check_write(size)
        new = _region_of(np.zeros(old.size if old else size, np.uint8), self.world.stamp())

        def publish() -> None:
            current = self._region_if_any(place) if mode is Mode.REWRITE else None
            if old and old.is_exposed:
                if current is not old:
                    raise os_error(errno.ESTALE)
                old.write(0, copy_out(HOST, new.address, size))
            elif current:
                new.write(size, b"".join(current.read(size, new.size - size)))
                new.claim = current.claim
                self.world.files.link(place, new)
            else:
                self._name(place, new)

        return _RegionReplacement(self, source, place, new, publish)

    def _region_if_any(self, place: Place) -> RegionBlob | None:
        with contextlib.suppress(FileNotFoundError):
            return self._region(place, None)
        return None

    def _region(self, place: Place, size: int | None) -> RegionBlob:
        files = self.world.files
        try:
            blob = files.blob(place)
        except FileNotFoundError:
            if size is None:
                raise
            return self._name(place, _region_of(np.zeros(size, np.uint8), files.stamp()))
        if not isinstance(blob, RegionBlob):  # `put` made it
            content = np.frombuffer(bytearray().join(blob.read(0, blob.size)), np.uint8)
            blob = _region_of(content, blob.mtime_ns)
            files.home(place).set_durably(place.parts[-1], blob)
        return blob

    def _name(self, place: Place, blob: RegionBlob) -> RegionBlob:
        self.world.files.link(place, blob)
        self._made[place] = blob.claim
        return blob


class _PagesFile(File):
    """The host memory that a save captures its tensors in. Writing to it takes no time."""

    target = Target("mem", WINDOW_BYTES, WINDOW_BYTES)

    def __init__(self, host: Host, pages: Pages) -> None:
        self._host, self._pages = host, pages

    def prepare(self, transfer: Transfer) -> Route:
        return Route("mem", "simulator", "simulated")

    def start(self, piece: Slice) -> None:
        for offset, address, nbytes in piece.transfer.pieces(piece.start, piece.end):
            data = copy_out(piece.transfer.device, address, nbytes)
            copy_in(HOST, self._pages.address + offset, data)
        self._host.finished(piece, piece.end - piece.start, False, None)

    def stop(self, piece: Slice) -> None:
        """Every slice has ended within `start`."""

    def stat(self) -> Stat:
        return Stat(self._pages.nbytes, 0, False)

    def close(self) -> None:
        """The pages are the save's."""


class _RegionReplacement(SimulatedFile):
    def __init__(
        self,
        transport: SimulatedMemory,
        source: Source,
        place: Place,
        blob: RegionBlob,
        publish: Callable[[], None],
    ) -> None:
        super().__init__(transport, source, place, Mode.REPLACE)
        self._blob, self._publish = blob, publish

    def commit(self, durable: bool) -> Soon[None]:
        def commit() -> None:
            self._check_alive()
            self._publish()
            self._named = True

        return self._transport.errand(self._place, "commit", commit)


def _region_of(array: np.ndarray, mtime_ns: int) -> RegionBlob:
    return RegionBlob(mtime_ns, (array.ctypes.data, array.nbytes, HOST, HOST, None, array))
