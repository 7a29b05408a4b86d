"""The simulator as one context sees it: a transport for every scheme."""

import errno
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from gpuio.testing._device import BULK, ERRANDS, URGENT, Command, Device
from gpuio.testing._files import Folder, os_error
from gpuio.testing._observer import SimulatedObserver
from gpuio.testing._sim_path import LOCAL_SCHEMES, Place, place_of
from gpuio.testing._sim_request import Passage
from gpuio.testing._sim_state import World
from gpuio.testing._sparse_file import Blob
from gpuio.testing._time import Timeline
from gpuio.transports import (
    Capability,
    File,
    Host,
    Mode,
    Route,
    Slice,
    Soon,
    Source,
    Stat,
    Target,
    Transfer,
    Transport,
    name_identity_of,
)
from gpuio.transports.local import LocalTransport
from gpuio.transports.registry import check_options
from gpuio.transports.remote import RemoteTransport

T = TypeVar("T")

WINDOW_BYTES = 1 << 50  # the queue depth is the limit


class SimulatedTransport(Transport):
    capabilities = frozenset(Capability) - {Capability.MAP}

    def __init__(self, host: Host, world: World, timeline: Callable[[], Timeline]) -> None:
        super().__init__(host)
        self.world = world
        self.timeline = timeline

    def check(self, source: Source) -> None:
        if source.scheme in LOCAL_SCHEMES:
            check_options(source, LocalTransport.options)
            LocalTransport.check(source)
        elif source.scheme == "rdma":
            RemoteTransport.check(source)
            check_options(source, RemoteTransport.options)

    def observe(self, source: Source, file: File) -> SimulatedObserver:
        assert isinstance(file, SimulatedFile)
        return SimulatedObserver(self.world, place_of(source), file._blob)

    def locate(self, source: Source) -> str:
        with self.world.lock:
            return self.world.model_of(place_of(source)).name

    def open(self, target: str, source: Source, mode: Mode, size: int) -> Soon[File]:
        place = place_of(source)
        return self.errand(place, "open", lambda: self._open(source, place, mode, size))

    def stat(self, target: str, source: Source) -> Soon[Stat]:
        place = place_of(source)
        return self.errand(place, "stat", lambda: _stat(self.world.find(place)))

    def list(self, target: str, source: Source) -> Soon[list[str]]:
        place = place_of(source)

        def names() -> list[str]:
            if isinstance(folder := self.world.find(place), Blob):
                raise os_error(errno.ENOTDIR)
            return sorted(folder.entries)

        return self.errand(place, "list", names)

    def rename(self, target: str, source: Source, new: Source) -> Soon[None]:
        place, new_place = place_of(source), place_of(new)

        def rename() -> None:
            if self.world.model_of(place) is not self.world.model_of(new_place):
                raise os_error(errno.EXDEV)
            self.world.files.rename(place, new_place)

        return self.errand(place, "rename", rename)

    def remove(self, target: str, source: Source) -> Soon[None]:
        place = place_of(source)
        return self.errand(place, "remove", lambda: self.world.files.remove(place))

    def _open(self, source: Source, place: Place, mode: Mode, size: int) -> File:
        return SimulatedFile(self, source, place, mode)

    def errand(self, place: Place, call: str, act: Callable[[], T]) -> Soon[T]:
        """Act once the latency and any faults have passed. Opening takes no time of its own."""
        with self.world.lock:
            self.world.check_open()
            passage = Passage(self.world, self.timeline(), place, call)
            if call == "open" and passage.is_clear():
                return act()
            return _after(passage, self.world.device(passage), act)


def _after(passage: Passage, device: Device, act: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def claim() -> bool:
        """From here on it cannot be cancelled."""
        return future.running() or (not future.done() and future.set_running_or_notify_cancel())

    def on_done(_: Command, error: OSError | None) -> None:
        if claim():
            try:
                if error:
                    raise error
                future.set_result(act())
            except OSError as raised:
                future.set_exception(raised)

    device.submit(Command(passage, ERRANDS, 0, 0, on_done, on_stuck=claim))
    return future


class SimulatedFile(File):
    def __init__(
        self, transport: SimulatedTransport, source: Source, place: Place, mode: Mode
    ) -> None:
        self._transport = transport
        self._world = world = transport.world
        self._route = Route(source.scheme, "simulator", "simulated")
        self._place = place
        self._mode = mode
        self._power_cuts = world.power_cuts[place.machine]
        self._named = mode is not Mode.REPLACE
        self._update_target()

        files = world.files
        self._had_old_file = files.exists(place)
        if mode in (Mode.PATCH, Mode.REPLACE):
            self._home = files.home(place)
            if mode is Mode.PATCH and place.parts[-1] not in self._home.entries:
                files.link(place, Blob(files.stamp()))
        self._blob = files.blob(place) if self._named else Blob(files.stamp())

    def prepare(self, transfer: Transfer) -> Route:
        if transfer.write:
            self._blob.check_write(transfer.reach())
        self._update_target()
        call, timeline = "write" if transfer.write else "read", self._transport.timeline()
        transfer.state = Passage(self._world, timeline, self._place, call, transfer, self._blob)
        return self._route

    def start(self, piece: Slice) -> None:
        host, passage = self._transport.host, piece.transfer.state
        assert isinstance(passage, Passage)

        def on_done(command: Command, error: OSError | None) -> None:
            at_end = not error and command.landed < piece.end and passage.is_at_end(command.landed)
            host.post(lambda: host.finished(piece, command.landed - piece.start, at_end, error))

        with self._world.lock:
            self._check_alive()
            lane = URGENT if piece.urgent else BULK
            device = self._world.device(passage)
            command = Command(passage, lane, piece.start, piece.end, on_done)
            piece.state = device, command
            device.submit(command)

    def stop(self, piece: Slice) -> None:
        device, command = self._state_of(piece)
        with self._world.lock:
            device.stop(command)

    def moved(self, piece: Slice) -> int:
        device, command = self._state_of(piece)
        with self._world.lock:
            return device.position(command) - piece.start

    def identity(self) -> int:
        return id(self._blob)

    def name_identity(self) -> bytes:
        return name_identity_of(str(self._place))

    def stat(self) -> Stat:
        with self._world.lock:
            self._check_alive()
            return _stat(self._blob)

    def sync(self) -> Soon[None]:
        def sync() -> None:
            self._check_alive()
            self._blob.sync()
            if self._mode is Mode.PATCH:
                self._home.sync()

        return self._transport.errand(self._place, "sync", sync)

    def commit(self, durable: bool) -> Soon[None]:
        def commit() -> None:
            self._check_alive()
            replaces = self._had_old_file or self._world.files.exists(self._place)
            self._world.files.link(self._place, self._blob)
            self._named = True
            if durable or replaces:
                self._blob.sync()
            if durable:
                self._world.files.home(self._place).sync()

        return self._transport.errand(self._place, "commit", commit)

    def close(self) -> None:
        if not self._named:
            with self._world.lock:
                self._world.free(self._place, self._blob.size)

    def _update_target(self) -> None:
        with self._world.lock:
            model = self._world.model_of(self._place)
        self.target = Target(model.name, WINDOW_BYTES, WINDOW_BYTES, model.queue_depth)

    def _check_alive(self) -> None:
        self._world.check_open()
        if self._power_cuts != self._world.power_cuts[self._place.machine]:
            raise OSError(errno.EIO, "The power was cut after it was opened")

    @staticmethod
    def _state_of(piece: Slice) -> tuple[Device, Command]:
        return piece.state  # type: ignore[return-value]


def _stat(node: Blob | Folder) -> Stat:
    return Stat(node.size, node.mtime_ns, isinstance(node, Folder))
