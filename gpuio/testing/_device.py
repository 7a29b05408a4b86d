"""How long a simulated target takes.

A command waits for one of its lane's `queue_depth` slots. Then its request's latency passes, once,
and side by side with the others'. Then its bytes move at the target's bandwidth: one command at a
time, and the small lane's first. So a request that is alone takes latency + bytes / bandwidth.

A command's position is computed from the time, so an hour costs no more to simulate than a second.
"""

import dataclasses
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable
from heapq import heappop, heappush
from typing import NamedTuple

from gpuio.testing._sim_io import SimIO
from gpuio.testing._time import Timeline

METADATA, SMALL, LARGE = range(3)
CHUNK_BYTES = 64 << 10
MAX_LAG_S = 0.001


@dataclasses.dataclass
class TargetModel:
    name: str
    bandwidth: float = 2e9
    latency: float = 100e-6
    jitter: float = 0.0
    queue_depth: int = 32


class Command:
    """A slice, or a call that moves no bytes. `on_done` gets the error, if there is one."""

    def __init__(
        self,
        io: SimIO,
        lane: int,
        start: int,
        end: int,
        on_done: Callable[["Command", OSError | None], None],
        on_stuck: Callable[[], object] = lambda: None,
    ) -> None:
        self.io = io
        self.lane = lane
        self.copied = start
        """Bytes are really copied only at the end, at a fault, or when the command is stopped."""
        self.sent = float(start)
        """The position that the bandwidth has brought it to."""
        self.end = end
        self.on_done = on_done
        self.on_stuck = on_stuck
        self.stuck = False

    @property
    def goal(self) -> int:
        return self.io.next_stop(self.copied, self.end)


class _ActiveTransfer(NamedTuple):
    command: Command
    start: float
    goal: int
    begins_at: float
    ends_at: float

    def position(self, now: float) -> float:
        if now >= self.ends_at:
            return self.goal
        if now <= self.begins_at:
            return self.start
        share = (now - self.begins_at) / (self.ends_at - self.begins_at)
        return self.start + (self.goal - self.start) * share


class _SimLane:
    def __init__(self) -> None:
        self.waiting: OrderedDict[Command, None] = OrderedDict()
        self.admitted: dict[Command, int] = {}
        """The commands that have a slot, each with its number in the order of admission."""
        self.awake: OrderedDict[Command, None] = OrderedDict()
        """The admitted commands whose latency has passed. The others are on the device's heap."""


class SimDevice:
    """One target, on one timeline. Call it under the simulator's lock."""

    def __init__(self, model: TargetModel, timeline: Timeline, rng: Callable[[], float]) -> None:
        self._model = model
        self._timeline = timeline
        self._random = rng
        self._lanes = [_SimLane() for _ in (METADATA, SMALL, LARGE)]
        self._asleep: list[tuple[float, int, Command]] = []
        self._turns = itertools.count()
        self._active: _ActiveTransfer | None = None
        self._now = -math.inf
        self._due = math.inf
        self._timer = 0
        self._stepping = False

    def submit(self, command: Command) -> None:
        self._catch_up()
        self._lanes[command.lane].waiting[command] = None
        self._step()

    def stop(self, command: Command) -> None:
        self._catch_up()
        lane = self._lanes[command.lane]
        if command.stuck and command.io.is_stalled(self._now):
            # As on a real device, the chunk that hangs is still copied when the stall ends.
            command.end = min(command.end, command.copied + CHUNK_BYTES)
        elif command in lane.waiting or command in lane.admitted:
            self._finish(command, self._copy(command, min(int(command.sent), command.goal)))
            self._step()

    def position(self, command: Command) -> int:
        if self._active and self._active.command is command:
            return int(self._active.position(self._timeline.now()))
        return int(command.sent)

    def abort(self, error_for: Callable[[SimIO], OSError | None]) -> None:
        """End the commands that are given an error, stuck or not."""
        self._catch_up()
        for command in [c for lane in self._lanes for c in (*lane.admitted, *lane.waiting)]:
            if error := error_for(command.io):
                command.io.error = error
                self._finish(command, error)
        self._step()

    def refresh(self) -> None:
        """Plan anew, after a change to the model or the faults."""
        self._catch_up()
        self._active, self._asleep = None, []
        for lane in self._lanes:
            for command in lane.admitted:
                command.io.check_faults()
                if command not in lane.awake:
                    self._put_to_sleep(command)
        self._step()

    def _catch_up(self) -> None:
        """Take each step as of the time when it was due, since in real time we are woken late."""
        if self._stepping:
            return
        now = self._timeline.now()
        while self._due <= now:
            self._move_to(max(self._due, now - MAX_LAG_S))
            self._step()
        self._move_to(now)

    def _move_to(self, now: float) -> None:
        self._now = now
        if self._active:
            command = self._active.command
            command.sent = self._active.position(now)
            command.io.reached = max(command.io.reached, int(command.sent))

    def _step(self) -> None:
        if self._stepping:  # A fault has called back into this device. The outer step goes on.
            return
        self._stepping = True
        try:
            while (first := self._first()) and first.sent >= first.goal:
                self._arrive(first)
        finally:
            self._stepping = False
        self._activate(first)

        due = self._asleep[0][0] if self._asleep else math.inf
        due = min(due, self._active.ends_at) if self._active else due
        if due != self._due:
            self._timeline.timers.cancel(self._timer)
            self._due = due
            if due < math.inf:
                self._timer = self._timeline.call_at(due, self._catch_up)

    def _first(self) -> Command | None:
        """Admit and wake the commands that can be, and return the one whose turn it is."""
        for number, lane in enumerate(self._lanes):
            depth = math.inf if number == METADATA else self._model.queue_depth
            while lane.waiting and len(lane.admitted) < depth:
                command, _ = lane.waiting.popitem(last=False)
                lane.admitted[command] = next(self._turns)
                command.io.admit(self._now, self._latency)
                self._put_to_sleep(command)

        while self._asleep:
            when, _, command = self._asleep[0]
            lane = self._lanes[command.lane]
            if command in lane.admitted:
                if when > self._now:
                    break
                lane.awake[command] = None
            heappop(self._asleep)

        for lane in self._lanes:
            while lane.awake:
                command = next(iter(lane.awake))
                if command.io.ready_at <= self._now:
                    return command
                del lane.awake[command]  # A fault has delayed it.
                self._put_to_sleep(command)
        return None

    def _put_to_sleep(self, command: Command) -> None:
        turn = self._lanes[command.lane].admitted[command]
        heappush(self._asleep, (command.io.ready_at, turn, command))

    def _arrive(self, command: Command) -> None:
        io = command.io
        error = self._copy(command, command.goal)
        if error or not io.apply_fault(command.copied, command.end, self._now):
            self._finish(command, error)
        elif io.is_stalled(self._now):
            command.stuck = True
            command.on_stuck()

    def _copy(self, command: Command, position: int) -> OSError | None:
        if self._active and self._active.command is command:
            self._active = None
        command.sent = command.copied = command.io.copy(command.copied, position)
        return command.io.error

    def _finish(self, command: Command, error: OSError | None) -> None:
        lane = self._lanes[command.lane]
        for commands in (lane.waiting, lane.admitted, lane.awake):
            commands.pop(command, None)
        command.on_done(command, error)

    def _activate(self, command: Command | None) -> None:
        active = self._active
        if not command:
            self._active = None
        elif not active or active.command is not command or active.goal != command.goal:
            seconds, begins_at = (command.goal - command.sent) / self._model.bandwidth, self._now
            # If real copies cannot keep up, the target slows down, so that others get the lock.
            if (now := self._timeline.now()) - begins_at > max(seconds / 2, MAX_LAG_S):
                begins_at = now
            self._active = _ActiveTransfer(
                command, command.sent, command.goal, begins_at, begins_at + seconds
            )

    def _latency(self) -> float:
        model = self._model
        return model.latency + (model.jitter * self._random() if model.jitter else 0)
