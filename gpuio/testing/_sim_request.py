"""One request's way through a simulated target: its bytes, and the faults that lie along it."""

import errno
import math
from collections.abc import Callable
from typing import Protocol

from gpuio.device import HOST
from gpuio.testing._faults import Delay, Errno, Fault, FullDisk, ShortRead, Stall
from gpuio.testing._files import os_error
from gpuio.testing._sim_path import Place
from gpuio.testing._sparse_file import Blob
from gpuio.testing._time import Timeline
from gpuio.transports import Transfer, copy_in, copy_out


class Surroundings(Protocol):
    def pick(self, passage: "Passage") -> list[tuple[int, Fault]]:
        """Those of the faults that are new to it that pick it, and where."""

    def refusal(self, place: Place, timeline: Timeline) -> OSError | None: ...
    def begin_outage(self, fault: Fault, origin: Place) -> None: ...
    def stamp(self) -> int: ...


class Passage:
    def __init__(
        self,
        world: Surroundings,
        timeline: Timeline,
        place: Place,
        call: str,
        transfer: Transfer | None = None,
        blob: Blob | None = None,
    ) -> None:
        self.timeline = timeline
        self.place = place
        self.call = call
        self.transfer = transfer
        self.ready_at = math.nan  # until it is admitted
        self.reached = 0
        """The furthest position that has flowed."""
        self.faults_seen = 0
        self.error: OSError | None = None
        self.ends_at = math.inf
        """The position at which the file ends, or seems to."""
        self._world = world
        self._blob = blob
        self._strikes: list[tuple[int, Fault]] = []
        self._limits: list[tuple[Fault, FullDisk]] = []
        self._stall: tuple[Fault, float] | None = None  # with `ready_at` as it would be without

    def admit(self, now: float, latency: Callable[[], float]) -> None:
        if math.isnan(self.ready_at):
            self.ready_at = now + latency()
        self.error = self.error or self._world.refusal(self.place, self.timeline)
        self.consult()

    def consult(self) -> None:
        if self._stall and self._stall[0].cleared:
            self.ready_at, self._stall = self._stall[1], None
        for position, fault in self._world.pick(self) if not self.error else ():
            if isinstance(fault._effect, ShortRead):
                self.ends_at = min(self.ends_at, position)
            else:
                self._strikes.append((position, fault))

    def is_clear(self) -> bool:
        """Whether a call that moves no bytes will meet no fault."""
        self.consult()
        return not self._strikes and not self._world.refusal(self.place, self.timeline)

    def extent(self) -> int:
        """How many bytes would flow with no fault."""
        transfer, blob = self.transfer, self._blob
        if not transfer or not blob:
            return 0
        if transfer.write or transfer.table is not None:
            return transfer.nbytes
        return max(min(transfer.nbytes, blob.size - transfer.offset), 0)

    def is_stalled(self, now: float) -> bool:
        return self._stall is not None and now < self.ready_at

    def next_stop(self, start: int, end: int) -> int:
        """How far bytes can flow from `start`."""
        if self.error:
            return start
        if self._strikes:
            end = min([end, *(position for position, _ in self._strikes if position >= start)])
        return max(start, int(min(end, self.ends_at, self.extent())))

    def strike(self, position: int, end: int, now: float) -> bool:
        """Let a fault that lies here act, if there is one."""
        here = [strike for strike in self._strikes if strike[0] == position]
        if not here or (self.transfer and position == end):  # which is the next slice's start
            return False
        self._strikes.remove(here[0])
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
                self._world.begin_outage(fault, self.place)
        return True

    def land(self, start: int, end: int) -> int:
        """Copy the bytes between two positions. Gives the position that was reached."""
        transfer, blob = self.transfer, self._blob
        if not transfer or not blob:
            return end
        copy = self._write if transfer.write else self._read
        try:
            for offset, address, nbytes in transfer.pieces(start, end) if start < end else ():
                count = copy(blob, transfer.device, offset, address, nbytes)
                start += count
                if count < nbytes:
                    break
        except OSError as error:  # from a real GPU
            self.error = error
        return start if start == end or self.error else self._end_here(start)

    def is_at_end(self, position: int) -> bool:
        transfer, blob = self.transfer, self._blob
        if not transfer or not blob or transfer.write:
            return False
        offset, *_ = next(transfer.pieces(position, transfer.nbytes))
        return position >= self.ends_at or offset >= blob.size

    def _end_here(self, position: int) -> int:
        self.ends_at = min(self.ends_at, position)
        return position

    def _read(self, blob: Blob, device: int, offset: int, address: int, nbytes: int) -> int:
        count, parts = 0, blob.read(offset, nbytes)
        for part in parts if device == HOST else [b"".join(parts)]:
            copy_in(device, address + count, part)
            count += len(part)
        return count

    def _write(self, blob: Blob, device: int, offset: int, address: int, nbytes: int) -> int:
        limits = [limit for fault, limit in self._limits if not fault.cleared]
        before = blob.size
        count = min([nbytes, *(max(before + limit.room - offset, 0) for limit in limits)])
        blob.write(offset, copy_out(device, address, count))
        blob.mtime_ns = self._world.stamp()
        for limit in limits:
            limit.room -= blob.size - before
        if count < nbytes:
            self.error = os_error(errno.ENOSPC)
        return count
