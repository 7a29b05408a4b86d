"""How long a simulated target takes.

A command waits for one of its lane's `queue_depth` places. Then its request's latency passes, once,
and side by side with the others'. Then its bytes flow at the target's bandwidth: one command at a
time, and the urgent lane's first. So a request that is alone takes latency + bytes / bandwidth.

The flow is computed and not stepped, so an hour costs no more than a second does.
"""

import dataclasses
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable
from heapq import heappop, heappush
from typing import NamedTuple

from gpuio.testing._sim_request import Passage
from gpuio.testing._time import Timeline

ERRANDS, URGENT, BULK = range(3)
CHUNK_BYTES = 64 << 10
MAX_LAG_S = 0.001


@dataclasses.dataclass
class Model:
    name: str
    bandwidth: float = 2e9
    latency: float = 100e-6
    jitter: float = 0.0
    queue_depth: int = 32


class Command:
    """A slice, or a call that moves no bytes. `on_done` gets the error, if there is one."""

    def __init__(
        self,
        passage: Passage,
        lane: int,
        start: int,
        end: int,
        on_done: Callable[["Command", OSError | None], None],
        on_stuck: Callable[[], object] = lambda: None,
    ) -> None:
        self.passage = passage
        self.lane = lane
        self.landed = start
        self.sent = float(start)
        """Bytes land in one go: at the end, at a fault, or when the command is stopped."""
        self.end = end
        self.on_done = on_done
        self.on_stuck = on_stuck
        self.stuck = False

    @property
    def goal(self) -> int:
        return self.passage.next_stop(self.landed, self.end)


class _Flow(NamedTuple):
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


class _Lane:
    def __init__(self) -> None:
        self.waiting: OrderedDict[Command, None] = OrderedDict()
        self.admitted: dict[Command, int] = {}  # with its turn
        self.awake: OrderedDict[Command, None] = OrderedDict()  # the others are on the heap


class Device:
    """One target, on one timeline. Call it under the simulator's lock."""

    def __init__(self, model: Model, timeline: Timeline, dice: Callable[[], float]) -> None:
        self._model = model
        self._timeline = timeline
        self._dice = dice
        self._lanes = [_Lane() for _ in (ERRANDS, URGENT, BULK)]
        self._asleep: list[tuple[float, int, Command]] = []
        self._turns = itertools.count()
        self._flow: _Flow | None = None
        self._now = -math.inf
        self._due = math.inf
        self._alarm = 0
        self._stepping = False

    def submit(self, command: Command) -> None:
        self._catch_up()
        self._lanes[command.lane].waiting[command] = None
        self._step()

    def stop(self, command: Command) -> None:
        self._catch_up()
        lane = self._lanes[command.lane]
        if command.stuck and command.passage.is_stalled(self._now):
            # As on a real device, the chunk that hangs will still land when it is answered.
            command.end = min(command.end, command.landed + CHUNK_BYTES)
        elif command in lane.waiting or command in lane.admitted:
            self._finish(command, self._land(command, min(int(command.sent), command.goal)))
            self._step()

    def position(self, command: Command) -> int:
        if self._flow and self._flow.command is command:
            return int(self._flow.position(self._timeline.now()))
        return int(command.sent)

    def abort(self, error_for: Callable[[Passage], OSError | None]) -> None:
        """End the commands that are given an error, stuck or not."""
        self._catch_up()
        for command in [c for lane in self._lanes for c in (*lane.admitted, *lane.waiting)]:
            if error := error_for(command.passage):
                command.passage.error = error
                self._finish(command, error)
        self._step()

    def reconsider(self) -> None:
        """After a change to the model or the faults."""
        self._catch_up()
        self._flow, self._asleep = None, []
        for lane in self._lanes:
            for command in lane.admitted:
                command.passage.consult()
                if command not in lane.awake:
                    self._put_to_sleep(command)
        self._step()

    def _catch_up(self) -> None:
        """In real time we are woken late. Each step is still taken as of when it was due."""
        if self._stepping:
            return
        now = self._timeline.now()
        while self._due <= now:
            self._move_to(max(self._due, now - MAX_LAG_S))
            self._step()
        self._move_to(now)

    def _move_to(self, now: float) -> None:
        self._now = now
        if self._flow:
            command = self._flow.command
            command.sent = self._flow.position(now)
            command.passage.reached = max(command.passage.reached, int(command.sent))

    def _step(self) -> None:
        if self._stepping:  # a fault that struck has reached back in; the outer step goes on
            return
        self._stepping = True
        try:
            while (first := self._first()) and first.sent >= first.goal:
                self._arrive(first)
        finally:
            self._stepping = False
        self._let_flow(first)

        due = self._asleep[0][0] if self._asleep else math.inf
        due = min(due, self._flow.ends_at) if self._flow else due
        if due != self._due:
            self._timeline.alarms.cancel(self._alarm)
            self._due = due
            if due < math.inf:
                self._alarm = self._timeline.call_at(due, self._catch_up)

    def _first(self) -> Command | None:
        """Admit and wake those that can be, and give the command whose turn it is."""
        for number, lane in enumerate(self._lanes):
            depth = math.inf if number == ERRANDS else self._model.queue_depth
            while lane.waiting and len(lane.admitted) < depth:
                command, _ = lane.waiting.popitem(last=False)
                lane.admitted[command] = next(self._turns)
                command.passage.admit(self._now, self._latency)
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
                if command.passage.ready_at <= self._now:
                    return command
                del lane.awake[command]  # a fault has held its request up
                self._put_to_sleep(command)
        return None

    def _put_to_sleep(self, command: Command) -> None:
        turn = self._lanes[command.lane].admitted[command]
        heappush(self._asleep, (command.passage.ready_at, turn, command))

    def _arrive(self, command: Command) -> None:
        passage = command.passage
        error = self._land(command, command.goal)
        if error or not passage.strike(command.landed, command.end, self._now):
            self._finish(command, error)
        elif passage.is_stalled(self._now):
            command.stuck = True
            command.on_stuck()

    def _land(self, command: Command, position: int) -> OSError | None:
        if self._flow and self._flow.command is command:
            self._flow = None
        command.sent = command.landed = command.passage.land(command.landed, position)
        return command.passage.error

    def _finish(self, command: Command, error: OSError | None) -> None:
        lane = self._lanes[command.lane]
        for commands in (lane.waiting, lane.admitted, lane.awake):
            commands.pop(command, None)
        command.on_done(command, error)

    def _let_flow(self, command: Command | None) -> None:
        flow = self._flow
        if not command:
            self._flow = None
        elif not flow or flow.command is not command or flow.goal != command.goal:
            seconds, begins_at = (command.goal - command.sent) / self._model.bandwidth, self._now
            # Where real copies cannot keep up, the target is slower: it must not hog the lock.
            if (now := self._timeline.now()) - begins_at > max(seconds / 2, MAX_LAG_S):
                begins_at = now
            self._flow = _Flow(command, command.sent, command.goal, begins_at, begins_at + seconds)

    def _latency(self) -> float:
        model = self._model
        return model.latency + (model.jitter * self._dice() if model.jitter else 0)
