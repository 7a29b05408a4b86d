"""One device's cache: its memory, and the one thread that works on it.

`gpuio/device/csrc/lines.h` has the lines and their policy. No read goes straight into a line. It
lands in a result, or in a part of the memory that is kept for that, and is copied from there. So
only the cache's own tasks touch a line, and since one runs at a time, no line needs a lock or a
count of its users.
"""

import errno
import functools
import logging
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gpuio._core import PAUSE, Core, Operation, WaitingFor
from gpuio.arrays._indexing import Integers
from gpuio.arrays._range_allocator import Extents
from gpuio.arrays._tasks import Tasks
from gpuio.device import HOST, Pages, _gpu, copy_in, copy_out, driver_errors
from gpuio.device._allocations import OnGpu
from gpuio.device._gpu import FRAME_COST, LINE_BYTES, MAX_PIECES, SCRATCH_BYTES, WAYS, Lines

T = TypeVar("T")

MIN_BYTES, MAX_BYTES = 64 << 10, 1 << 44
MAX_LANDING_BYTES = 256 << 20
INLINE_BYTES = 256 << 10
"""Copying this much on the host is quicker than waking the thread."""
CLOSE_PATIENCE_S = 2.0
"""Not for ever: a finaliser may close the context from the cache's thread, or once that is gone."""
SWAP_BYTES = 4 << 20
HOST_STEP_BYTES, GPU_STEP_BYTES = 2 << 20, 256 << 20
"""Copying this much takes a millisecond at most, for which an urgent fetch may have to wait."""
FRAMES_PER_LOOKUP = 16  # a sweep looks at this many in the time that it takes to find one line


class Cache:
    def __init__(self, device: int, nbytes: int, core: Core) -> None:
        self.device = device
        self.loads: dict[Operation, None] = {}
        """Those that have a part of `landing`."""
        self.step_bytes = HOST_STEP_BYTES if device == HOST else GPU_STEP_BYTES
        self.spare_mail: list[Any] = []
        """Pinned memory that kernel views have done with."""
        self._loans: dict[int, int] = {}
        self._lines: Lines | None = None
        self._core = core
        self._tasks = Tasks(core)
        self._turn = threading.Lock()
        self._waiting = 0  # operations whose task is queued, or whose outcome they have not seen
        self._last_posted: Future[Any] | None = None
        self._budget_bytes = nbytes
        self._divide(nbytes)

    @property
    def capacity(self) -> int:
        """The bytes of the lines that it can hold now."""
        if not self._loans:
            return self._lines_bytes
        return self._lines_bytes // WAYS * (WAYS - self._lent_ways().bit_count())

    @property
    def is_open(self) -> bool:
        return self._lines is not None

    @property
    def is_idle(self) -> bool:
        return not self._waiting and (not self._last_posted or self._last_posted.done())

    async def open(self, op: Operation) -> None:
        if not self.is_open:
            await self._await(op, [self._allocate], 0)

    async def do(self, op: Operation, task: Callable[[Lines], T], nbytes: int) -> T:
        """Run a task that copies about so many bytes. Nothing interrupts it."""
        return (await self.do_in_steps(op, [task], nbytes))[0]

    async def do_in_steps(
        self, op: Operation, steps: Sequence[Callable[[Lines], T]], nbytes: int
    ) -> list[T]:
        """As `do`, but other tasks may run between the steps."""
        if self._is_quick(nbytes):
            return list(map(self.do_now, steps))
        return await self._await(op, [functools.partial(self.do_now, s) for s in steps], nbytes)

    async def swap(self, op: Operation, address: int, nbytes: int, width: int) -> None:
        """Change the byte order of the numbers in some memory of its device."""

        def swap(start: int, lines: Lines) -> None:
            lines.swap(address + start, min(self.step_bytes, nbytes - start) // width, width)

        steps = [functools.partial(swap, start) for start in range(0, nbytes, self.step_bytes)]
        await self.do_in_steps(op, steps, nbytes)

    def post(self, task: Callable[[Lines], object], nbytes: int) -> None:
        """Have a task run before any later one, whatever its class."""
        if self._is_quick(nbytes):
            self.do_now(task)
        else:
            self._last_posted = self._tasks.run_first(functools.partial(self.do_now, task))

    def forget(self, base: int, firsts: Integers, counts: Integers) -> None:
        """Just these ranges of an array's lines, before any later task."""
        sweep_lines = self._sets * WAYS // FRAMES_PER_LOOKUP
        is_long = counts > sweep_lines

        def forget(lines: Lines) -> None:
            for first, count in zip(firsts[is_long], counts[is_long], strict=True):
                lines.sweep(base + first, count)
            short = np.stack((firsts, firsts, counts)).compress(~is_long, axis=1) * LINE_BYTES
            for at in range(0, short.shape[1], MAX_PIECES):
                runs = short[:, at : at + MAX_PIECES].copy()
                runs[2] = runs[2].cumsum()
                lines.forget(base, runs)

        self.post(forget, int(np.minimum(counts, sweep_lines).sum()) * LINE_BYTES)

    def borrow(self, nbytes: int) -> int | None:
        """The address of a part of the lines' memory, which is free of them after `vacate`."""
        address = self.lendable.take(nbytes)
        if address is not None:
            self._loans[address] = nbytes
        return address

    def give_back(self, address: int) -> None:
        self.lendable.give(address, self._loans.pop(address))
        self.vacate()

    def vacate(self) -> None:
        """Keep lines out of just the ways that loans touch, before any later task."""
        ways = self._lent_ways()
        self.post(lambda lines: lines.lend(ways), 0)

    def do_now(self, task: Callable[[Lines], T]) -> T:
        assert self._lines
        with self._turn:
            if self.device == HOST:
                return task(self._lines)
            with driver_errors():
                return task(self._lines)

    def close(self) -> None:
        """Blocks until its tasks end. The memory is freed once nothing stuck refers to this."""
        self._tasks.thread.close()
        if not self._waiting:  # by now, an operation that still waits has been given up
            self._tasks.thread.join(CLOSE_PATIENCE_S)

    def _lent_ways(self) -> int:
        ways, way_bytes = 0, self._sets * LINE_BYTES
        for address, nbytes in self._loans.items():
            start = address - self._lines_address
            ways |= (2 << (start + nbytes - 1) // way_bytes) - (1 << start // way_bytes)
        return ways

    def _is_quick(self, nbytes: int) -> bool:
        is_small = self.device == HOST and nbytes <= INLINE_BYTES
        return is_small and self.is_idle

    async def _await(self, op: Operation, steps: Sequence[Callable[[], T]], nbytes: int) -> list[T]:
        if self._is_quick(nbytes):
            return [step() for step in steps]
        self._waiting += 1
        try:
            task = self._tasks.run_for(op, steps)
            if not task.done():
                task.add_done_callback(lambda _: op.core.post(op.wake))
            # If this takes long, it is the GPU's doing and not the target's.
            with op.waiting(WaitingFor.GPU):
                while not task.done():
                    await PAUSE
                    self._tasks.promote(task, op.priority)
            return task.result()
        finally:
            self._waiting -= 1

    def _divide(self, nbytes: int) -> None:
        nbytes = min(nbytes, MAX_BYTES) if nbytes >= MIN_BYTES else 0
        self.landing_bytes = min(nbytes // 4, MAX_LANDING_BYTES) // 4096 * 4096
        # A prime, so that no stride keeps to a few of them.
        self._sets = prime_up_to((nbytes - self.landing_bytes) // (WAYS * FRAME_COST))
        self._lines_bytes = self._sets * WAYS * LINE_BYTES if nbytes else 0
        self.nbytes = self.landing_bytes + self._sets * WAYS * FRAME_COST

    def _allocate(self) -> None:
        if self._lines:
            return
        on_gpu = self.device != HOST
        scratch_bytes = SCRATCH_BYTES if on_gpu else 0
        while True:
            try:
                total = scratch_bytes + self.nbytes
                self._memory = OnGpu(total, self.device) if on_gpu else Pages(total)
                break
            except OSError as error:
                if not self.capacity:
                    self._divide(self._budget_bytes)  # for the next try
                    raise OSError(errno.ENOMEM, f"No cache can be made: {error.strerror}") from None
                self._core.log.add(
                    logging.WARNING, "No memory for a cache of %d bytes: trying half", self.nbytes
                )
                self._divide(self.nbytes // 2)
        landing = self._memory.address
        scratch = landing + self.landing_bytes
        self.landing = Extents(landing, self.landing_bytes)
        self._lines_address = scratch + scratch_bytes
        self.lendable = Extents(self._lines_address, self._lines_bytes)
        ptx = Path(_gpu.__file__).with_name("cache_kernel.ptx").read_bytes() if on_gpu else b""
        with driver_errors():
            self._lines = Lines(self.device, self._lines_address, self._sets, scratch, ptx)


class NoCache(Cache):
    """For a GPU that gpuio has no kernels for. With no room, it has every fetch read directly."""

    def __init__(self, device: int, core: Core) -> None:
        super().__init__(device, 0, core)

    async def open(self, op: Operation) -> None:
        """It stays shut, having no memory."""

    async def swap(self, op: Operation, address: int, nbytes: int, width: int) -> None:
        def by_way_of_the_host() -> None:
            for at in range(address, address + nbytes, SWAP_BYTES):
                data = copy_out(self.device, at, min(SWAP_BYTES, address + nbytes - at))
                numbers = np.frombuffer(data, np.uint8).reshape(-1, width)
                copy_in(self.device, at, numbers[:, ::-1].tobytes())

        await self._await(op, [by_way_of_the_host], nbytes)


def prime_up_to(number: int) -> int:
    while any(number % factor == 0 for factor in range(2, math.isqrt(number) + 1)):
        number -= 1
    return max(number, 1)
