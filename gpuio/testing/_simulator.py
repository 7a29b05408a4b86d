"""The simulator's public face."""

import contextlib
import errno
import math
import numbers
import operator
import zlib
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Self, Unpack

from gpuio._base.options import parse_size
from gpuio._base.source import SourceLike
from gpuio._core.observe.trace import Trace
from gpuio._core.observe.trace_record import Record
from gpuio.device import _buffers
from gpuio.testing import _borrow_checker, _faults
from gpuio.testing._device import Model
from gpuio.testing._fake_gpu import FakeGpuBuffer
from gpuio.testing._faults import Conditions, Fault
from gpuio.testing._install import Takeover
from gpuio.testing._sim_path import Place, place_of
from gpuio.testing._sparse_file import Blob
from gpuio.transports import copy_out


class Simulator:
    """While it is entered, it stands in for every source of every context in the process.

    asyncio's loops on the thread that entered it run in virtual time, unless `real_time` is set.
    Then a run depends on nothing but the program and the seed.
    """

    def __init__(self, *, seed: int = 0, real_time: bool = False) -> None:
        self.seed = operator.index(seed)
        self.trace = Trace(None)
        """Of every context that it serves."""
        self._takeover = Takeover(self.seed, real_time, self.trace)
        self._world = self._takeover.world
        self._misuses_before = 0

    def __enter__(self) -> Self:
        self._takeover.begin()
        self._misuses_before = _borrow_checker.mark()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._takeover.end()
        misuses = _borrow_checker.take_misuses(self._misuses_before)
        if error:
            error.add_note(f"gpuio's simulator had the seed {self.seed}")
        elif misuses:
            raise misuses[0]

    @property
    def requests(self) -> list[Record]:
        """In the order that they ended, and then those that have not."""
        return self.trace.requests

    def time(self) -> float:
        """The seconds of virtual time that have passed."""
        return self._world.virtual.now()

    # Targets and files. None of this takes simulated time, or meets a fault.

    def target(
        self,
        source: SourceLike,
        *,
        bandwidth: float | str | None = None,
        latency: float | None = None,
        jitter: float | None = None,
        queue_depth: int | None = None,
    ) -> None:
        """Make a file, a folder or a host a target of its own, or change one, at any time.

        `bandwidth` is in bytes a second, as a number or as text such as "200MB". Each request takes
        `latency` seconds, and a random share of `jitter`, before its bytes flow.
        """
        settings: dict[str, float] = {}
        if bandwidth is not None:
            if isinstance(bandwidth, str):
                bandwidth = _size("bandwidth", bandwidth.removesuffix("/s"))
            settings["bandwidth"] = _above_zero("bandwidth", bandwidth)
        if latency is not None:
            settings["latency"] = _seconds("latency", latency)
        if jitter is not None:
            settings["jitter"] = _seconds("jitter", jitter)
        if queue_depth is not None:
            settings["queue_depth"] = _above_zero("queue_depth", operator.index(queue_depth))
        with self._at(source) as place:
            if "*" in str(place):
                raise ValueError(f"{place}: a target is one file, folder or host, and no pattern")
            vars(self._world.models.setdefault(place, Model(str(place)))).update(settings)
            self._world.reconsider()

    def put(self, source: SourceLike, data: Any = None, *, size: int | str | None = None) -> None:
        """Make a durable file: of a buffer's bytes, or of `size` bytes of noise, which take no
        memory."""
        if (data is None) == (size is None):
            raise TypeError("give either data or a size")
        content = b"" if data is None else _bytes_of(data)
        with self._at(source) as place:
            key = zlib.crc32(ascii(place).encode())
            blob = Blob(self._world.stamp(), _size("size", size or 0), key)
            blob.write(0, content)
            blob.sync()
            self._world.files.home(place).set_durably(place.parts[-1], blob)

    def get(self, source: SourceLike, offset: int = 0, nbytes: int | None = None) -> bytes:
        """What a file holds now."""
        if offset < 0 or (nbytes or 0) < 0:
            raise ValueError("the offset and the count cannot be negative")
        with self._at(source) as place:
            blob = self._world.files.blob(place)
            return b"".join(blob.read(offset, blob.size if nbytes is None else nbytes))

    def mkdir(self, folder: SourceLike) -> None:
        """Make an empty folder. One that a file is written to is made by itself."""
        with self._at(folder) as place:
            self._world.files.folder(place)

    def files(self) -> list[str]:
        """The name of every file, sorted."""
        with self._world.lock:
            return sorted(map(str, self._world.files.sizes()))

    # Faults. A source is a file, a folder, a host or a pattern with "*"; None is everything.

    def fail(
        self, source: SourceLike | None = None, code: int = errno.EIO, **when: Unpack[Conditions]
    ) -> Fault:
        """Requests fail with an OSError of this errno."""
        if code not in errno.errorcode:
            raise ValueError(f"{code!r} is no errno: use one such as errno.EIO")
        return self._add(_faults.Errno(code), source, when)

    def short_read(self, source: SourceLike | None = None, **when: Unpack[Conditions]) -> Fault:
        """To reads, the file seems to end: at the byte that `at` names, or else half way."""
        return self._add(_faults.ShortRead(), source, when)

    def delay(self, source: SourceLike | None, seconds: float, **when: Unpack[Conditions]) -> Fault:
        """Requests take this much longer. They can be stopped meanwhile."""
        return self._add(_faults.Delay(_seconds("seconds", seconds)), source, when)

    def stall(
        self,
        source: SourceLike | None = None,
        seconds: float = math.inf,
        **when: Unpack[Conditions],
    ) -> Fault:
        """Requests hang, and cannot be stopped, for so long or until the fault is cleared."""
        return self._add(_faults.Stall(_seconds("seconds", seconds, math.inf)), source, when)

    def fill_disk(
        self, source: SourceLike | None = None, room: int | str = 0, **when: Unpack[Conditions]
    ) -> Fault:
        """Files can grow by `room` bytes in all, and then writes fail. Removing one makes room."""
        return self._add(_faults.FullDisk(_size("room", room)), source, when)

    def disconnect(
        self, source: SourceLike | None = None, seconds: float = 0, **when: Unpack[Conditions]
    ) -> Fault:
        """The target's requests are reset, and for so long new ones are refused.

        That happens now; or, given conditions, when a request meets them, and by default once.
        """
        return self._outage(False, source, seconds, when)

    def cut_power(
        self, source: SourceLike | None = None, seconds: float = 0, **when: Unpack[Conditions]
    ) -> Fault:
        """The source's machine loses all that was not durable. Its requests and handles fail, and
        for so long new ones do too.

        That happens now; or, given conditions, when a request meets them, and by default once.
        """
        return self._outage(True, source, seconds, when)

    def _outage(
        self, power: bool, source: SourceLike | None, seconds: float, when: Conditions
    ) -> Fault:
        effect = _faults.Outage(_seconds("seconds", seconds, math.inf), power)
        if when:
            return self._add(effect, source, {"count": 1, **when})
        fault = Fault(effect, source, self._world.clear)
        with self._world.lock:
            self._world.begin_outage(fault, None)
        return fault

    def _add(self, effect: _faults.Effect, source: SourceLike | None, when: Conditions) -> Fault:
        fault = Fault(effect, source, self._world.clear, **when)
        with self._world.lock:
            self._world.add(fault)
        return fault

    @contextlib.contextmanager
    def _at(self, source: SourceLike) -> Iterator[Place]:
        place = place_of(source)
        try:
            with self._world.lock:
                yield place
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(place)) from None


def _bytes_of(data: Any) -> bytes:
    if isinstance(data, FakeGpuBuffer):
        data = data.get()
    address, nbytes, device, *_keep = _buffers.whole(data, False)
    return copy_out(device, address, nbytes) if nbytes else b""


def _size(name: str, value: int | str) -> int:
    try:
        return parse_size(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def _above_zero(name: str, value: float) -> float:
    if not value > 0:
        raise ValueError(f"{name} must be more than 0, not {value}")
    return value


def _seconds(name: str, value: float, most: float = 1e12) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not 0 <= value <= most:
        raise ValueError(f"{name} must be a time from 0 to {most:g} s, not {value!r}")
    return float(value)
