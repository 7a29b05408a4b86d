"""mem:// in a simulation: regions that keep their size, can be mapped, and go with their maker."""

import contextlib
import errno
from collections.abc import Callable, Iterator

import numpy as np

from gpuio._registry import check_options
from gpuio.device import HOST
from gpuio.testing._blob import Blob
from gpuio.testing._files import os_error
from gpuio.testing._place import Place, place_of
from gpuio.testing._time import Timeline
from gpuio.testing._transport import SimulatedTransport
from gpuio.testing._world import World
from gpuio.transports import (
    File,
    Host,
    Mapping,
    Memory,
    Mode,
    Route,
    Soon,
    Source,
    check_fit,
    copy_in,
    copy_out,
)
from gpuio.transports.memory import MemoryTransport


class RegionBlob(Blob):
    """Its bytes are real memory, so that a view can be too."""

    def __init__(self, mtime_ns: int, memory: Memory, writable: bool = True) -> None:
        super().__init__(mtime_ns)
        self.address, self.size, self.device, *self._keep = memory
        self.writable = writable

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

    def __init__(self, host: Host, world: World, timeline: Callable[[], Timeline]) -> None:
        super().__init__(host, world, timeline)
        self._made: dict[Place, RegionBlob] = {}

    def check(self, source: Source) -> None:
        check_options(source, MemoryTransport.options)
        MemoryTransport.check_spelling(source)

    def map(self, target: str, source: Source, size: int | None) -> Soon[Mapping]:
        place = place_of(source)

        def mapping() -> Mapping:
            blob, route = self._region(place, size), Route("mem", "simulator", "simulated")
            addresses = (blob.address, 0) if blob.device == HOST else (0, blob.address)
            return Mapping(*addresses, blob.size, blob.device, blob.writable, route, blob)

        return self.errand(place, "map", mapping)

    def expose(self, source: Source, memory: Memory, writable: bool) -> None:
        place = place_of(source)
        with self.world.lock:
            if place.parts[-1:] and place.parts[-1] in self.world.files.home(place).entries:
                raise os_error(errno.EEXIST)
            self._name(place, RegionBlob(self.world.stamp(), memory, writable))

    def close(self) -> None:
        with self.world.lock:
            while self._made:
                place, blob = self._made.popitem()
                with contextlib.suppress(OSError):
                    if self.world.files.find(place) is blob:
                        self.world.files.remove(place)

    def _open(self, source: Source, place: Place, mode: Mode, size: int) -> File:
        blob = self._region(place, size if mode is Mode.PATCH else None)
        if mode is not Mode.READ:
            blob.check_write(size)
        return super()._open(source, place, mode, size)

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
        self._made[place] = blob
        return blob


def _region_of(array: np.ndarray, mtime_ns: int) -> RegionBlob:
    return RegionBlob(mtime_ns, (array.ctypes.data, array.nbytes, HOST, HOST, None, array))
