"""All that a simulation's contexts share: files, targets, faults, time and the dice."""

import collections
import errno
import random
import threading
from collections.abc import Callable
from typing import NamedTuple

from gpuio.testing._device import Device, Model
from gpuio.testing._faults import Fault, FullDisk, Outage
from gpuio.testing._files import Files, os_error
from gpuio.testing._passage import Passage
from gpuio.testing._place import Place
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
        self._faults: dict[Fault, int] = {}  # those in force, numbered from 1 as they came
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
        for length in range(len(place.parts), 0, -1):
            if model := self.models.get(Place(place.machine, place.parts[:length])):
                return model
        root = Place(place.machine, ())
        return self.models.get(root) or self.models.setdefault(root, Model(str(root)))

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
        self._faults[fault] = self._faults_added = self._faults_added + 1
        self.reconsider()

    def clear(self, fault: Fault) -> None:
        with self.lock:
            fault.cleared = True
            self._faults.pop(fault, None)
            self.reconsider()

    def pick(self, passage: Passage) -> list[tuple[int, Fault]]:
        seen, passage.faults_seen = passage.faults_seen, self._faults_added
        request = passage.place, passage.call, passage.transfer, passage.reached, self._dice
        return [
            (position, fault)
            for fault, number in self._faults.items()
            if number > seen and (position := fault._pick(*request)) is not None
        ]

    def free(self, place: Place, nbytes: int) -> None:
        for fault in self._faults:
            if isinstance(fault._effect, FullDisk) and fault._covers(place):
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
        """A power cut reaches a machine, and a lost connection a target; with no origin, all."""
        outage = fault._effect
        assert isinstance(outage, Outage)

        def reaches(place: Place) -> bool:
            if origin is None or outage.power:
                return origin is None or origin.machine == place.machine
            return origin.holds(place) or self.model_of(origin) is self.model_of(place)

        code = errno.EIO if outage.power else errno.ECONNRESET
        self._abort(lambda place: os_error(code) if reaches(place) else None)
        for machine, root in self.files.roots.items() if outage.power else ():
            if reaches(Place(machine, ())):
                root.roll_back()
                self.power_cuts[machine] += 1
        if seconds := outage.seconds:
            refusal = errno.EIO if outage.power else errno.ECONNREFUSED
            untils = self.virtual.now() + seconds, self.real.now() + seconds
            self._outages.append(_Downtime(fault, reaches, refusal, *untils))

    def _abort(self, error_at: Callable[[Place], OSError | None]) -> None:
        for device in list(self._devices.values()):
            device.abort(lambda passage: error_at(passage.place))


def _ended() -> OSError:
    return OSError(errno.EIO, "The simulation has ended")
