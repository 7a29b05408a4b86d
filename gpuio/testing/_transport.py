"""The simulator as one context sees it: a transport for every scheme."""

import builtins
import errno
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from gpuio.testing._device import LARGE, METADATA, SMALL, Command, SimDevice
from gpuio.testing._file_system import Folder, os_error
from gpuio.testing._observer import SimulatedObserver
from gpuio.testing._sim_io import SimIO
from gpuio.testing._sim_path import LOCAL_SCHEMES, SimPath, path_of
from gpuio.testing._sim_state import SimState
from gpuio.testing._sparse_file import SparseFile
from gpuio.testing._time import Timeline
from gpuio.transports import (
    Capability,
    DirEntry,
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

WINDOW_BYTES = 1 << 50  # Only the queue depth limits what is in flight.


class SimulatedTransport(Transport):
    capabilities = frozenset(Capability) - {Capability.MAP}

    def __init__(self, host: Host, sim: SimState, timeline: Callable[[], Timeline]) -> None:
        super().__init__(host)
        self.sim = sim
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
        return SimulatedObserver(self.sim, path_of(source), file._content)

    def locate(self, source: Source) -> str:
        with self.sim.lock:
            return self.sim.model_of(path_of(source)).name

    def open(self, target: str, source: Source, mode: Mode, size: int) -> Soon[File]:
        path = path_of(source)
        return self.metadata_call(path, "open", lambda: self._open(source, path, mode, size))

    def stat(self, target: str, source: Source) -> Soon[Stat]:
        path = path_of(source)
        return self.metadata_call(path, "stat", lambda: _stat(self.sim.find(path)))

    def list(self, target: str, source: Source) -> Soon[list[str]]:
        path = path_of(source)
        return self.metadata_call(path, "list", lambda: sorted(self._folder_at(path).entries))

    def scandir(self, target: str, source: Source) -> Soon[builtins.list[DirEntry]]:
        path = path_of(source)

        def scan() -> builtins.list[DirEntry]:
            nodes = self._folder_at(path).entries
            return [DirEntry(name, *_stat(nodes[name])) for name in sorted(nodes)]

        return self.metadata_call(path, "list", scan)

    def mkdir(self, target: str, source: Source, parents: bool, exist_ok: bool) -> Soon[None]:
        path, sim = _folder_path(source), self.sim

        def make() -> None:
            if sim.files.exists(path) or path in sim.models:
                if not (exist_ok and isinstance(sim.find(path), Folder)):
                    raise os_error(errno.EEXIST)
                return
            if not parents:
                self._folder_at(path.parent)  # This raises if the parent is no folder.
            sim.files.folder(path, sync=True)

        return self.metadata_call(path, "mkdir", make)

    def rmdir(self, target: str, source: Source) -> Soon[None]:
        path = _folder_path(source)

        def remove() -> None:
            self._folder_at(path)  # This raises if it is no folder.
            if not path.parts or path in self.sim.models:  # A target stands for a mount.
                raise os_error(errno.EBUSY)
            self.sim.files.remove_folder(path)

        return self.metadata_call(path, "rmdir", remove)

    def rename(self, target: str, source: Source, new: Source) -> Soon[None]:
        path, new_path = path_of(source), path_of(new)

        def rename() -> None:
            if self.sim.model_of(path) is not self.sim.model_of(new_path):
                raise os_error(errno.EXDEV)
            self.sim.files.rename(path, new_path)

        return self.metadata_call(path, "rename", rename)

    def remove(self, target: str, source: Source) -> Soon[None]:
        path = path_of(source)
        return self.metadata_call(path, "remove", lambda: self.sim.files.remove(path))

    def _folder_at(self, path: SimPath) -> Folder:
        if isinstance(folder := self.sim.find(path), SparseFile):
            raise os_error(errno.ENOTDIR)
        return folder

    def _open(self, source: Source, path: SimPath, mode: Mode, size: int) -> File:
        return SimulatedFile(self, source, path, mode)

    def metadata_call(self, path: SimPath, call: str, act: Callable[[], T]) -> Soon[T]:
        """Call `act` once the latency and any faults have passed. An open has no latency."""
        with self.sim.lock:
            self.sim.check_open()
            io = SimIO(self.sim, self.timeline(), path, call)
            if call == "open" and io.is_clear():
                return act()
            return _after(io, self.sim.device(io), act)


def _folder_path(source: Source) -> SimPath:
    """Return the path of a folder to make or remove. A server's region can be no folder."""
    if source.scheme == "rdma" and "region" in source.options:
        raise Capability.FOLDERS.refusal()
    return path_of(source)


def _after(io: SimIO, device: SimDevice, act: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def claim() -> bool:
        """Mark the call as running, so that it cannot be cancelled. Return False if it was."""
        return future.running() or (not future.done() and future.set_running_or_notify_cancel())

    def on_done(_: Command, error: OSError | None) -> None:
        if claim():
            try:
                if error:
                    raise error
                future.set_result(act())
            except OSError as raised:
                future.set_exception(raised)

    device.submit(Command(io, METADATA, 0, 0, on_done, on_stuck=claim))
    return future


class SimulatedFile(File):
    def __init__(
        self, transport: SimulatedTransport, source: Source, path: SimPath, mode: Mode
    ) -> None:
        self._transport = transport
        self._sim = sim = transport.sim
        self._route = Route(source.scheme, "simulator", "simulated")
        self._path = path
        self._mode = mode
        self._power_cuts = sim.power_cuts[path.machine]
        self._named = mode is not Mode.REPLACE
        self._update_target()

        files = sim.files
        self._had_old_file = files.exists(path)
        if mode in (Mode.PATCH, Mode.REPLACE):
            self._folder = files.parent_for(path)
            if mode is Mode.PATCH and path.parts[-1] not in self._folder.entries:
                files.link(path, SparseFile(files.timestamp()))
        self._content = files.content(path) if self._named else SparseFile(files.timestamp())

    def prepare(self, transfer: Transfer) -> Route:
        if transfer.write:
            self._content.check_write(transfer.end_offset())
        self._update_target()
        call, timeline = "write" if transfer.write else "read", self._transport.timeline()
        transfer.state = SimIO(self._sim, timeline, self._path, call, transfer, self._content)
        return self._route

    def start(self, slice_: Slice) -> None:
        host, io = self._transport.host, slice_.transfer.state
        assert isinstance(io, SimIO)

        def on_done(command: Command, error: OSError | None) -> None:
            at_end = not error and command.copied < slice_.end and io.is_at_end(command.copied)
            host.post(lambda: host.finished(slice_, command.copied - slice_.start, at_end, error))

        with self._sim.lock:
            self._check_alive()
            lane = SMALL if slice_.urgent else LARGE
            device = self._sim.device(io)
            command = Command(io, lane, slice_.start, slice_.end, on_done)
            slice_.state = device, command
            device.submit(command)

    def stop(self, slice_: Slice) -> None:
        device, command = self._state_of(slice_)
        with self._sim.lock:
            device.stop(command)

    def moved(self, slice_: Slice) -> int:
        device, command = self._state_of(slice_)
        with self._sim.lock:
            return device.position(command) - slice_.start

    def identity(self) -> int:
        return id(self._content)

    def name_identity(self) -> bytes:
        return name_identity_of(str(self._path))

    def stat(self) -> Stat:
        with self._sim.lock:
            self._check_alive()
            return _stat(self._content)

    def sync(self) -> Soon[None]:
        def sync() -> None:
            self._check_alive()
            self._content.sync()
            if self._mode is Mode.PATCH:
                self._folder.sync()

        return self._transport.metadata_call(self._path, "sync", sync)

    def commit(self, durable: bool) -> Soon[None]:
        return self._commit(durable, must_be_new=False)

    def commit_new(self, durable: bool) -> Soon[None]:
        return self._commit(durable, must_be_new=True)

    def _commit(self, durable: bool, must_be_new: bool) -> Soon[None]:
        def commit() -> None:
            self._check_alive()
            if must_be_new and self._sim.files.exists(self._path):
                raise OSError(errno.EEXIST, "File exists")
            replaces = self._had_old_file or self._sim.files.exists(self._path)
            self._sim.files.link(self._path, self._content)
            self._named = True
            if durable or replaces:
                self._content.sync()
            if durable:
                self._sim.files.parent_for(self._path).sync()

        return self._transport.metadata_call(self._path, "commit", commit)

    def close(self) -> None:
        if not self._named:
            with self._sim.lock:
                self._sim.free(self._path, self._content.size)

    def _update_target(self) -> None:
        with self._sim.lock:
            model = self._sim.model_of(self._path)
        self.target = Target(model.name, WINDOW_BYTES, WINDOW_BYTES, model.queue_depth)

    def _check_alive(self) -> None:
        self._sim.check_open()
        if self._power_cuts != self._sim.power_cuts[self._path.machine]:
            raise OSError(errno.EIO, "The power was cut after it was opened")

    @staticmethod
    def _state_of(slice_: Slice) -> tuple[SimDevice, Command]:
        return slice_.state  # type: ignore[return-value]


def _stat(node: SparseFile | Folder) -> Stat:
    return Stat(node.size, node.mtime_ns, isinstance(node, Folder))
