"""One transfer or metadata call on a simulated target: its bytes, and the faults that it meets."""

import errno
import math
from collections.abc import Callable
from typing import Protocol

from gpuio.device import HOST
from gpuio.testing._faults import Delay, Errno, Fault, FullDisk, ShortRead, Stall
from gpuio.testing._file_system import os_error
from gpuio.testing._sim_path import SimPath
from gpuio.testing._sparse_file import SparseFile
from gpuio.testing._time import Timeline
from gpuio.transports import Transfer, copy_in, copy_out


class SimEnv(Protocol):
    """The part of `SimState` that an IO uses."""

    def pick(self, io: "SimIO") -> list[tuple[int, Fault]]:
        """Return the new faults that pick this IO, each with the position at which it acts."""

    def refusal(self, path: SimPath, timeline: Timeline) -> OSError | None: ...
    def begin_outage(self, fault: Fault, origin: SimPath) -> None: ...
    def timestamp(self) -> int: ...


class SimIO:
    def __init__(
        self,
        sim: SimEnv,
        timeline: Timeline,
        path: SimPath,
        call: str,
        transfer: Transfer | None = None,
        content: SparseFile | None = None,
    ) -> None:
        self.timeline = timeline
        self.path = path
        self.call = call
        self.transfer = transfer
        self.ready_at = math.nan
        """When its bytes may move. It is NaN until the target admits it."""
        self.reached = 0
        """The furthest position that it has moved to."""
        self.faults_seen = 0
        self.error: OSError | None = None
        self.ends_at = math.inf
        """The position at which the file ends, or seems to."""
        self._sim = sim
        self._content = content
        self._pending_faults: list[tuple[int, Fault]] = []
        self._limits: list[tuple[Fault, FullDisk]] = []
        self._stall: tuple[Fault, float] | None = None
        """The fault that stalls it, and what `ready_at` becomes if that is cleared."""

    def admit(self, now: float, latency: Callable[[], float]) -> None:
        if math.isnan(self.ready_at):
            self.ready_at = now + latency()
        self.error = self.error or self._sim.refusal(self.path, self.timeline)
        self.check_faults()

    def check_faults(self) -> None:
        if self._stall and self._stall[0].cleared:
            self.ready_at, self._stall = self._stall[1], None
        for position, fault in self._sim.pick(self) if not self.error else ():
            if isinstance(fault._effect, ShortRead):
                self.ends_at = min(self.ends_at, position)
            else:
                self._pending_faults.append((position, fault))

    def is_clear(self) -> bool:
        """Whether a call that moves no bytes will meet no fault."""
        self.check_faults()
        return not self._pending_faults and not self._sim.refusal(self.path, self.timeline)

    def extent(self) -> int:
        """Return how many bytes would move if there were no fault."""
        transfer, content = self.transfer, self._content
        if not transfer or not content:
            return 0
        if transfer.write or transfer.table is not None:
            return transfer.nbytes
        return max(min(transfer.nbytes, content.size - transfer.offset), 0)

    def is_stalled(self, now: float) -> bool:
        return self._stall is not None and now < self.ready_at

    def next_stop(self, start: int, end: int) -> int:
        """Return how far bytes can move from `start` before a fault or the end."""
        if self.error:
            return start
        if self._pending_faults:
            end = min(
                [end, *(position for position, _ in self._pending_faults if position >= start)]
            )
        return max(start, int(min(end, self.ends_at, self.extent())))

    def apply_fault(self, position: int, end: int, now: float) -> bool:
        """Let a fault at this position act. Return whether there was one."""
        here = [each for each in self._pending_faults if each[0] == position]
        # A fault at the end of a slice acts at the start of the next.
        if not here or (self.transfer and position == end):
            return False
        self._pending_faults.remove(here[0])
        fault = here[0][1]
        match None if fault.cleared else fault._effect:
            case None:
                pass
            case Errno(code):
                self.error = os_error(code)
            case FullDisk() as limit:
                self._limits.append((fault, limit))
            case Delay(seconds):
                self.ready_at, self._stall = now + seconds, None
            case Stall(seconds):
                self.ready_at, self._stall = now + seconds, (fault, now)
            case _:
                self._sim.begin_outage(fault, self.path)
        return True

    def copy(self, start: int, end: int) -> int:
        """Copy the bytes between two positions. Return the position that was reached."""
        transfer, content = self.transfer, self._content
        if not transfer or not content:
            return end
        copy = self._write if transfer.write else self._read
        try:
            for offset, address, nbytes in transfer.pieces(start, end) if start < end else ():
                count = copy(content, transfer.device, offset, address, nbytes)
                start += count
                if count < nbytes:
                    break
        except OSError as error:  # A real GPU has failed.
            self.error = error
        return start if start == end or self.error else self._end_here(start)

    def is_at_end(self, position: int) -> bool:
        transfer, content = self.transfer, self._content
        if not transfer or not content or transfer.write:
            return False
        offset, *_ = next(transfer.pieces(position, transfer.nbytes))
        return position >= self.ends_at or offset >= content.size

    def _end_here(self, position: int) -> int:
        self.ends_at = min(self.ends_at, position)
        return position

    def _read(
        self, content: SparseFile, device: int, offset: int, address: int, nbytes: int
    ) -> int:
        count, parts = 0, content.read(offset, nbytes)
        for part in parts if device == HOST else [b"".join(parts)]:
            copy_in(device, address + count, part)
            count += len(part)
        return count

    def _write(
        self, content: SparseFile, device: int, offset: int, address: int, nbytes: int
    ) -> int:
        limits = [limit for fault, limit in self._limits if not fault.cleared]
        before = content.size
        count = min([nbytes, *(max(before + limit.room - offset, 0) for limit in limits)])
        content.write(offset, copy_out(device, address, count))
        content.mtime_ns = self._sim.timestamp()
        for limit in limits:
            limit.room -= content.size - before
        if count < nbytes:
            self.error = os_error(errno.ENOSPC)
        return count
