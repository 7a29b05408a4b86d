"""`Simulator`, the class by which a test sets up files, targets and faults."""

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
from gpuio.device import memory_of
from gpuio.testing import _borrow_checker, _faults
from gpuio.testing._device import TargetModel
from gpuio.testing._fake_gpu import FakeGpuBuffer
from gpuio.testing._faults import Conditions, Fault
from gpuio.testing._install import Installation
from gpuio.testing._sim_path import SimPath, path_of
from gpuio.testing._sparse_file import SparseFile
from gpuio.transports import copy_out


class Simulator:
    """While it is entered, a simulator stands in for every source of every context in the process.

    That includes the contexts that your code makes, and those that were made earlier. gpuio's real
    scheduler runs. Leaving the simulator fails the requests that are left with `EIO`.

    **Files.** Plain paths, `file://` and `nvme://` name the same files. Any other scheme is
    accepted, with any options, and each of its hosts is a machine of its own. `mem://` regions keep
    their size, can be mapped and exposed, and end with their context, as real ones do. Their views
    are on the host. There are no symlinks or permissions. Real GPU arrays work as buffers.

    Only gpuio's calls see these files. Since `os.makedirs` does not reach them, a write makes its
    folders, which a real one does not. `ctx.mkdir` without `parents` still needs the parent.

    **Time.** asyncio's loops on the thread that entered the simulator run in virtual time. That
    starts at 0 for `ctx.time()`, `loop.time()`, `asyncio.sleep` and every timeout, and it jumps
    ahead whenever the loop has nothing to do. The same program and seed then give the same run on
    any machine, and simulated time costs nothing.

    - `time.monotonic` and `time.sleep` stay real.
    - uvloop, and so `gpuio.run`, stays in real time. So do blocking contexts and other threads.
      Their requests share files and faults with those in virtual time, but not bandwidth, and their
      records have the real clock's times.
    - The clock stands still for `asyncio.to_thread`, for a blocking context's requests and for a
      real GPU's streams, for up to two real seconds each. It does not wait for other processes or
      for your own threads, so a test that talks to those needs `real_time=True`.
    - A task that polls with `sleep(0)` does not stop the clock. After 1,000 turns of the loop, each
      turn takes 20 µs.

    Args:
        seed: It decides the targets' jitter, and which requests a fault with a probability picks.
            An exception that leaves the block gets a note of it.
        real_time: Whether to leave the event loops on the real clock.

    Raises:
        RuntimeError: On entry, if another simulator is entered or a real request is under way.
        BufferInUseError: On exit, if a `FakeGpuBuffer` was used while a transfer had it.

    Example:
        ```python
        from gpuio.testing import Simulator

        async def main():
            async with gpuio.Context() as ctx:
                await ctx.write("/run/step-1", b"kept", durable=True)
                await asyncio.sleep(3600)
                await ctx.write("/run/step-2", b"lost")

        with Simulator() as sim:
            asyncio.run(main())
            sim.cut_power()
        assert sim.files() == ["/run/step-1"]
        assert round(sim.time()) == 3600
        ```
    """

    def __init__(self, *, seed: int = 0, real_time: bool = False) -> None:
        self.seed = operator.index(seed)
        """The seed that replays this run."""
        self.trace = Trace(None)
        """The trace of every context that it serves. `Trace.save` writes it for Perfetto."""
        self._installation = Installation(self.seed, real_time, self.trace)
        self._sim = self._installation.sim
        self._misuses_before = 0

    def __enter__(self) -> Self:
        self._installation.begin()
        self._misuses_before = _borrow_checker.mark()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._installation.end()
        misuses = _borrow_checker.take_misuses(self._misuses_before)
        if error:
            error.add_note(f"gpuio's simulator had the seed {self.seed}")
        elif misuses:
            raise misuses[0]

    @property
    def requests(self) -> list[Record]:
        """The requests that have ended, in that order, and then the others."""
        return self.trace.requests

    def time(self) -> float:
        """Return the seconds of virtual time that have passed."""
        return self._sim.virtual.now()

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

        Local files are one target, and so is each host, until this divides them. A target's folder
        always exists, as a mount does. A setting that is left out stays as it was.

        A request that is alone takes `latency + bytes / bandwidth`. Every other call about a name
        takes the latency, and so do a sync and the naming of a replacement. Opening takes no time.
        Nor does an array's check of its file, to which no fault applies.

        Args:
            source: The file, folder or host. It cannot be a pattern.
            bandwidth: Bytes a second, as a number or as text. It is "2GB" at first. All requests
                and contexts share it, and requests of up to 4 MiB go first.
            latency: The seconds before a request's bytes move, at first 100e-6. Requests wait it
                out side by side.
            jitter: A random share of this many seconds is added to each latency. It is 0 at first.
            queue_depth: How many small requests, and how many slices of large ones, are served at
                once. It is 32 at first. The rest wait in the scheduler, which also keeps at most
                128 requests by name of one class and size open, as on a real disk.

        Raises:
            ValueError: A setting is out of its range, or the source is a pattern.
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
        with self._at(source) as path:
            if "*" in str(path):
                raise ValueError(f"{path}: a target is one file, folder or host, and no pattern")
            vars(self._sim.models.setdefault(path, TargetModel(str(path)))).update(settings)
            self._sim.refresh()

    def put(self, source: SourceLike, data: Any = None, *, size: int | str | None = None) -> None:
        """Make a durable file. Give either `data` or `size`.

        Args:
            source: The file's name. Its folders are made too.
            data: A buffer with the file's bytes.
            size: The size of a file of pseudo-random bytes, which take no memory.
        """
        if (data is None) == (size is None):
            raise TypeError("give either data or a size")
        given = b"" if data is None else _bytes_of(data)
        with self._at(source) as path:
            # This text decides which bytes a file has, so it must stay the same in every version.
            key = zlib.crc32(f"Place(machine={path.machine!a}, parts={path.parts!a})".encode())
            content = SparseFile(self._sim.timestamp(), _size("size", size or 0), key)
            content.write(0, given)
            content.sync()
            self._sim.files.parent_for(path).set_durably(path.parts[-1], content)

    def get(self, source: SourceLike, offset: int = 0, nbytes: int | None = None) -> bytes:
        """Return what the source holds now: `nbytes` from `offset` on, or by default all of it."""
        if offset < 0 or (nbytes or 0) < 0:
            raise ValueError("the offset and the count cannot be negative")
        with self._at(source) as path:
            content = self._sim.files.content(path)
            return b"".join(content.read(offset, content.size if nbytes is None else nbytes))

    def mkdir(self, folder: SourceLike) -> None:
        """Make an empty folder. A write makes its own folders, and does not need this."""
        with self._at(folder) as path:
            self._sim.files.folder(path)

    def files(self) -> list[str]:
        """Return the name of every file, sorted."""
        with self._sim.lock:
            return sorted(map(str, self._sim.files.sizes()))

    # Faults

    def fail(
        self, source: SourceLike | None = None, code: int = errno.EIO, **when: Unpack[Conditions]
    ) -> Fault:
        """Make requests fail with an `OSError`.

        Args:
            source: A file, a folder, a host, or a pattern such as `"*.bin"`. None means everything.
            code: The errno.
            **when: Conditions that narrow which requests fail. `Fault` lists them.

        Returns:
            The fault, which lasts until it is cleared or its `with` block ends.
        """
        if code not in errno.errorcode:
            raise ValueError(f"{code!r} is no errno: use one such as errno.EIO")
        return self._add(_faults.Errno(code), source, when)

    def short_read(self, source: SourceLike | None = None, **when: Unpack[Conditions]) -> Fault:
        """Make reads find the end of the file at the byte that `at` names, or else half way.

        The source, the conditions in `when` and the result are as for `fail`.
        """
        return self._add(_faults.ShortRead(), source, when)

    def delay(self, source: SourceLike | None, seconds: float, **when: Unpack[Conditions]) -> Fault:
        """Make requests take `seconds` longer. They can be stopped meanwhile.

        The source, the conditions in `when` and the result are as for `fail`.
        """
        return self._add(_faults.Delay(_seconds("seconds", seconds)), source, when)

    def stall(
        self,
        source: SourceLike | None = None,
        seconds: float = math.inf,
        **when: Unpack[Conditions],
    ) -> Fault:
        """Make requests hang, unable to stop, for `seconds` or until the fault is cleared.

        A cancel or a deadline then leads to `StalledError`. The bytes still land when it ends.
        The source, the conditions in `when` and the result are as for `fail`.
        """
        return self._add(_faults.Stall(_seconds("seconds", seconds, math.inf)), source, when)

    def fill_disk(
        self, source: SourceLike | None = None, room: int | str = 0, **when: Unpack[Conditions]
    ) -> Fault:
        """Let files grow by `room` bytes in all, and then fail writes with `ENOSPC`.

        Holes count, and removing a file makes room.
        The source, the conditions in `when` and the result are as for `fail`.
        """
        return self._add(_faults.FullDisk(_size("room", room)), source, when)

    def disconnect(
        self, source: SourceLike | None = None, seconds: float = 0, **when: Unpack[Conditions]
    ) -> Fault:
        """Fail the target's requests with `ECONNRESET`, and for `seconds` with `ECONNREFUSED`.

        That happens now. With conditions it happens when a request meets them, by default once.
        The source, the conditions in `when` and the result are as for `fail`.
        """
        return self._outage(False, source, seconds, when)

    def cut_power(
        self, source: SourceLike | None = None, seconds: float = 0, **when: Unpack[Conditions]
    ) -> Fault:
        """Make the source's machine lose all that was not durable.

        Its requests and handles fail with `EIO`, and new ones do too for `seconds`.
        That happens now. With conditions it happens when a request meets them, by default once.
        The source, the conditions in `when` and the result are as for `fail`.

        The cut is as harsh as on a real disk. A `rename`, `remove` or `rmdir` is undone, unless a
        durable write or a `ctx.mkdir` has since synced its folder. That sync also saves the names
        of new files whose bytes were never durable, and those come back empty. A file that was
        replaced, by a write or a `rename`, comes back whole, and either old or new.
        """
        return self._outage(True, source, seconds, when)

    def _outage(
        self, power: bool, source: SourceLike | None, seconds: float, when: Conditions
    ) -> Fault:
        effect = _faults.Outage(_seconds("seconds", seconds, math.inf), power)
        if when:
            return self._add(effect, source, {"count": 1, **when})
        fault = Fault(effect, source, self._sim.clear)
        with self._sim.lock:
            self._sim.begin_outage(fault, None)
        return fault

    def _add(self, effect: _faults.Effect, source: SourceLike | None, when: Conditions) -> Fault:
        fault = Fault(effect, source, self._sim.clear, **when)
        with self._sim.lock:
            self._sim.add(fault)
        return fault

    @contextlib.contextmanager
    def _at(self, source: SourceLike) -> Iterator[SimPath]:
        path = path_of(source)
        try:
            with self._sim.lock:
                yield path
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None


def _bytes_of(data: Any) -> bytes:
    if isinstance(data, FakeGpuBuffer):
        data = data.get()
    address, nbytes, device, *_keep = memory_of(data, False)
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
