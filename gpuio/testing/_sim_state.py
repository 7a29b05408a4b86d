"""All that a simulation's contexts share: files, targets, faults, time and random numbers."""

import collections
import errno
import random
import threading
from collections.abc import Callable
from typing import NamedTuple

from gpuio.testing._device import SimDevice, TargetModel
from gpuio.testing._faults import Fault, FullDisk, Outage, Stall
from gpuio.testing._file_system import FileSystem, Folder, os_error
from gpuio.testing._sim_io import SimIO
from gpuio.testing._sim_path import SimPath
from gpuio.testing._sparse_file import SparseFile
from gpuio.testing._time import RealTime, Timeline, VirtualTime

EPOCH_NS = 1_700_000_000 * 10**9
"""The date, for files' times, at which virtual time begins."""


class _OngoingOutage(NamedTuple):
    fault: Fault
    reaches: Callable[[SimPath], bool]
    code: int
    until_virtual: float
    until_real: float


class SimState:
    """Call it under `lock`. Whoever holds that must not take a context's lock."""

    def __init__(self, seed: int) -> None:
        self.files = FileSystem(self.timestamp, self.free)
        self.models: dict[SimPath, TargetModel] = {}
        self.power_cuts: collections.Counter[str] = collections.Counter()
        self.closed = False
        self._random = random.Random(seed)
        self.names = random.Random(seed)
        """The source of random names. It needs no lock."""
        # The faults in force, by the path that they name. They are numbered from 1 as they came.
        self._faults: dict[SimPath | None, dict[Fault, int]] = {}
        self._faults_added = 0
        self._outages: list[_OngoingOutage] = []
        self._last_timestamp = EPOCH_NS
        self.reset_runtime()

    def reset_runtime(self) -> None:
        """Begin with no request in flight and no thread. A forked child calls this again."""
        self.lock = threading.RLock()
        self.virtual = VirtualTime(self.lock)
        self.real = RealTime(self.lock)
        self._devices: dict[tuple[str, Timeline], SimDevice] = {}

    def model_of(self, path: SimPath) -> TargetModel:
        for each in path.and_above():
            if model := self.models.get(each):
                return model
        root = SimPath(path.machine, ())
        return self.models.setdefault(root, TargetModel(str(root)))

    def find(self, path: SimPath) -> SparseFile | Folder:
        """Return a file or a folder. A target that holds no file yet is an empty folder."""
        try:
            return self.files.find(path)
        except FileNotFoundError:
            if path not in self.models:
                raise
            return Folder(EPOCH_NS)

    def device(self, io: SimIO) -> SimDevice:
        model, timeline = self.model_of(io.path), io.timeline
        key = model.name, timeline
        if key not in self._devices:
            self._devices[key] = SimDevice(model, timeline, self._random.random)
        return self._devices[key]

    def timestamp(self) -> int:
        self._last_timestamp = max(
            self._last_timestamp + 1, EPOCH_NS + round(self.virtual.now() * 1e9)
        )
        return self._last_timestamp

    def refresh(self) -> None:
        for device in list(self._devices.values()):
            device.refresh()

    def close(self) -> None:
        self.closed = True
        self._abort(lambda _: _ended())

    # Faults

    def add(self, fault: Fault) -> None:
        self._faults_added += 1
        self._faults.setdefault(fault._paths.path, {})[fault] = self._faults_added
        self.refresh()

    def clear(self, fault: Fault) -> None:
        with self.lock:
            fault.cleared = True
            self._faults.get(fault._paths.path, {}).pop(fault, None)
            self.refresh()

    def end_stalls(self) -> None:
        with self.lock:
            for fault in [fault for faults in self._faults.values() for fault in faults]:
                if isinstance(fault._effect, Stall):
                    self.clear(fault)

    def pick(self, io: SimIO) -> list[tuple[int, Fault]]:
        seen, io.faults_seen = io.faults_seen, self._faults_added
        if seen == self._faults_added:
            return []
        return [
            (position, fault)
            for number, fault in self._faults_near(io.path)
            if number > seen and (position := fault._pick(io, self._random)) is not None
        ]

    def free(self, path: SimPath, nbytes: int) -> None:
        for _, fault in self._faults_near(path):
            if isinstance(fault._effect, FullDisk) and fault._paths.covers(path):
                fault._effect.room += nbytes

    def check_open(self) -> None:
        if self.closed:
            raise _ended()

    def refusal(self, path: SimPath, timeline: Timeline) -> OSError | None:
        """Return the error that a new request gets during an outage, or None if there is none."""
        virtual, real = self.virtual.now(), self.real.now()
        self._outages = [
            down
            for down in self._outages
            if not down.fault.cleared and (virtual < down.until_virtual or real < down.until_real)
        ]
        for down in self._outages:
            lasts = (
                real < down.until_real if timeline is self.real else virtual < down.until_virtual
            )
            if lasts and down.reaches(path):
                return os_error(down.code)
        return None

    def begin_outage(self, fault: Fault, origin: SimPath | None) -> None:
        """Cut a machine's power, or a target's connection.

        It is the machine or the target of `origin`, the path of the request that met the fault.
        Without one, it is each that the fault names.
        """
        outage, selection = fault._effect, fault._paths
        assert isinstance(outage, Outage)

        def reaches(path: SimPath) -> bool:
            if outage.power and origin:
                return path.machine == origin.machine
            if outage.power:
                return selection.covers_machine(path.machine)
            anchor = origin or selection.path
            is_same_target = anchor is not None and self.model_of(anchor) is self.model_of(path)
            return is_same_target or (not origin and selection.covers(path))

        code = errno.EIO if outage.power else errno.ECONNRESET
        self._abort(lambda path: os_error(code) if reaches(path) else None)
        for machine in self.files.roots if outage.power else ():
            if reaches(SimPath(machine, ())):
                self.files.roll_back(machine)
                self.power_cuts[machine] += 1
        if seconds := outage.seconds:
            refusal = errno.EIO if outage.power else errno.ECONNREFUSED
            untils = self.virtual.now() + seconds, self.real.now() + seconds
            self._outages.append(_OngoingOutage(fault, reaches, refusal, *untils))

    def _faults_near(self, path: SimPath) -> list[tuple[int, Fault]]:
        """Return the faults that may cover a path, in the order in which they were added."""
        groups = [self._faults.get(each, {}) for each in (None, *path.and_above())]
        return sorted((number, fault) for faults in groups for fault, number in faults.items())

    def _abort(self, error_at: Callable[[SimPath], OSError | None]) -> None:
        for device in list(self._devices.values()):
            device.abort(lambda io: error_at(io.path))


def _ended() -> OSError:
    return OSError(errno.EIO, "The simulation has ended")
