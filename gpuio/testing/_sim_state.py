"""All that a simulation's contexts share: files, targets, faults, time and the dice."""

import collections
import errno
import random
import threading
from collections.abc import Callable
from typing import NamedTuple

from gpuio.testing._device import Device, Model
from gpuio.testing._faults import Fault, FullDisk, Outage, Stall
from gpuio.testing._files import Files, Folder, os_error
from gpuio.testing._sim_path import Place
from gpuio.testing._sim_request import Passage
from gpuio.testing._sparse_file import Blob
from gpuio.testing._time import RealTime, Timeline, VirtualTime

EPOCH_NS = 1_700_000_000 * 10**9
"""The date, for files' times, at which virtual time begins."""


class _Downtime(NamedTuple):
    fault: Fault
    reaches: Callable[[Place], bool]
    code: int
    until_virtual: float
    until_real: float


class World:
    """Call it under `lock`, which may be taken with a context's lock held, but not the reverse."""

    def __init__(self, seed: int) -> None:
        self.files = Files(self.stamp, self.free)
        self.models: dict[Place, Model] = {}
        self.power_cuts: collections.Counter[str] = collections.Counter()
        self.closed = False
        self._dice = random.Random(seed)
        # Those in force, by the place that they name, and numbered from 1 as they came.
        self._faults: dict[Place | None, dict[Fault, int]] = {}
        self._faults_added = 0
        self._outages: list[_Downtime] = []
        self._last_stamp = EPOCH_NS
        self.start_afresh()

    def start_afresh(self) -> None:
        """With no request in flight, and no thread. A forked child begins so too."""
        self.lock = threading.RLock()
        self.virtual = VirtualTime(self.lock)
        self.real = RealTime(self.lock)
        self._devices: dict[tuple[str, Timeline], Device] = {}

    def model_of(self, place: Place) -> Model:
        for each in place.and_above():
            if model := self.models.get(each):
                return model
        root = Place(place.machine, ())
        return self.models.setdefault(root, Model(str(root)))

    def find(self, place: Place) -> Blob | Folder:
        """A target that holds no file yet is an empty folder."""
        try:
            return self.files.find(place)
        except FileNotFoundError:
            if place not in self.models:
                raise
            return Folder(EPOCH_NS)

    def device(self, passage: Passage) -> Device:
        model, timeline = self.model_of(passage.place), passage.timeline
        key = model.name, timeline
        if key not in self._devices:
            self._devices[key] = Device(model, timeline, self._dice.random)
        return self._devices[key]

    def stamp(self) -> int:
        self._last_stamp = max(self._last_stamp + 1, EPOCH_NS + round(self.virtual.now() * 1e9))
        return self._last_stamp

    def reconsider(self) -> None:
        for device in list(self._devices.values()):
            device.reconsider()

    def close(self) -> None:
        self.closed = True
        self._abort(lambda _: _ended())

    # Faults

    def add(self, fault: Fault) -> None:
        self._faults_added += 1
        self._faults.setdefault(fault._selection.place, {})[fault] = self._faults_added
        self.reconsider()

    def clear(self, fault: Fault) -> None:
        with self.lock:
            fault.cleared = True
            self._faults.get(fault._selection.place, {}).pop(fault, None)
            self.reconsider()

    def end_stalls(self) -> None:
        with self.lock:
            for fault in [fault for faults in self._faults.values() for fault in faults]:
                if isinstance(fault._effect, Stall):
                    self.clear(fault)

    def pick(self, passage: Passage) -> list[tuple[int, Fault]]:
        seen, passage.faults_seen = passage.faults_seen, self._faults_added
        if seen == self._faults_added:
            return []
        return [
            (position, fault)
            for number, fault in self._faults_near(passage.place)
            if number > seen and (position := fault._pick(passage, self._dice)) is not None
        ]

    def free(self, place: Place, nbytes: int) -> None:
        for _, fault in self._faults_near(place):
            if isinstance(fault._effect, FullDisk) and fault._selection.covers(place):
                fault._effect.room += nbytes

    def check_open(self) -> None:
        if self.closed:
            raise _ended()

    def refusal(self, place: Place, timeline: Timeline) -> OSError | None:
        """The error of a new request, during an outage."""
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
            if lasts and down.reaches(place):
                return os_error(down.code)
        return None

    def begin_outage(self, fault: Fault, origin: Place | None) -> None:
        """A power cut reaches a machine, and a lost connection a target: that of the request which
        set it off, or else those that the fault names."""
        outage, selection = fault._effect, fault._selection
        assert isinstance(outage, Outage)

        def reaches(place: Place) -> bool:
            if outage.power and origin:
                return place.machine == origin.machine
            if outage.power:
                return selection.covers_machine(place.machine)
            anchor = origin or selection.place
            is_its_target = anchor is not None and self.model_of(anchor) is self.model_of(place)
            return is_its_target or (not origin and selection.covers(place))

        code = errno.EIO if outage.power else errno.ECONNRESET
        self._abort(lambda place: os_error(code) if reaches(place) else None)
        for machine in self.files.roots if outage.power else ():
            if reaches(Place(machine, ())):
                self.files.roll_back(machine)
                self.power_cuts[machine] += 1
        if seconds := outage.seconds:
            refusal = errno.EIO if outage.power else errno.ECONNREFUSED
            untils = self.virtual.now() + seconds, self.real.now() + seconds
            self._outages.append(_Downtime(fault, reaches, refusal, *untils))

    def _faults_near(self, place: Place) -> list[tuple[int, Fault]]:
        """Those that may cover it, as they came."""
        groups = [self._faults.get(each, {}) for each in (None, *place.and_above())]
        return sorted((number, fault) for faults in groups for fault, number in faults.items())

    def _abort(self, error_at: Callable[[Place], OSError | None]) -> None:
        for device in list(self._devices.values()):
            device.abort(lambda passage: error_at(passage.place))


def _ended() -> OSError:
    return OSError(errno.EIO, "The simulation has ended")
