"""How long a simulated target takes.

A command waits for one of its lane's `queue_depth` places. Then its request's latency passes, once,
and side by side with the others'. Then its bytes flow at the target's bandwidth: one command at a
time, and the urgent lane's first. So a request that is alone takes latency + bytes / bandwidth.

The flow is computed and not stepped, so an hour costs no more than a second does.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator

from gpuio.testing._passage import Passage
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
        on_stuck: Callable[[], object] = bool,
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


class Device:
    """One target, on one timeline. Call it under the simulator's lock."""

    def __init__(self, model: Model, timeline: Timeline, dice: Callable[[], float]) -> None:
        self._model = model
        self._timeline = timeline
        self._dice = dice
        self._waiting: list[dict[Command, None]] = [{}, {}, {}]
        self._admitted: list[dict[Command, None]] = [{}, {}, {}]
        self._flowing: Command | None = None
        self._flow = (0.0, 0.0, 0.0, 0.0)  # from when and where, and to when and where
        self._now = -math.inf
        self._due = math.inf
        self._alarm = 0
        self._stepping = False

    def submit(self, command: Command) -> None:
        self.catch_up()
        self._waiting[command.lane][command] = None
        self._step()

    def stop(self, command: Command) -> None:
        self.catch_up()
        if command.stuck and command.passage.is_stalled(self._now):
            # As on a real device, the chunk that hangs will still land when it is answered.
            command.end = min(command.end, command.landed + CHUNK_BYTES)
        elif command in self._waiting[command.lane] or command in self._admitted[command.lane]:
            self._finish(command, self._land(command, min(int(command.sent), command.goal)))
            self._step()

    def abort(self, error_for: Callable[[Passage], OSError | None]) -> None:
        """End the commands that are given an error, stuck or not."""
        self.catch_up()
        for command in [*self._commands(self._admitted), *self._commands(self._waiting)]:
            if error := error_for(command.passage):
                command.passage.error = error
                self._finish(command, error)
        self._step()

    def reconsider(self) -> None:
        """After a change to the model or the faults."""
        self.catch_up()
        self._flowing = None
        for command in self._commands(self._admitted):
            command.passage.consult()
        self._step()

    def catch_up(self) -> None:
        """In real time we are woken late. Each step is still taken as of when it was due, unless
        the machine cannot copy as fast as the model says: the target is then just slower."""
        if self._stepping:
            return
        now = self._timeline.now()
        while self._due <= now:
            self._move_to(max(self._due, now - MAX_LAG_S))
            self._step()
        self._move_to(now)

    def _move_to(self, now: float) -> None:
        self._now = now
        if command := self._flowing:
            began, start, ends, end = self._flow
            share = 1 if now >= ends else (now - began) / (ends - began)
            command.sent = end if share == 1 else start + (end - start) * share
            command.passage.reached = max(command.passage.reached, int(command.sent))

    def _step(self) -> None:
        if self._stepping:  # a fault that struck has reached back in; the outer step goes on
            return
        self._stepping = True
        try:
            while command := self._next_arrival():
                self._arrive(command)
        finally:
            self._stepping = False
        self._choose_flow()

        wakes = [command.passage.ready_at for command in self._commands(self._admitted)]
        due = min((when for when in wakes if when > self._now), default=math.inf)
        due = min(due, self._flow[2]) if self._flowing else due
        if due != self._due:
            self._timeline.alarms.cancel(self._alarm)
            self._due = due
            if due < math.inf:
                self._alarm = self._timeline.call_at(due, self.catch_up)

    def _next_arrival(self) -> Command | None:
        for lane, waiting in enumerate(self._waiting):
            admitted = self._admitted[lane]
            while waiting and (lane == ERRANDS or len(admitted) < self._model.queue_depth):
                command = next(iter(waiting))
                admitted[command] = waiting.pop(command)
                command.passage.admit(self._now, self._latency)
        flowing = set()  # a request meets what lies along it in order
        for command in self._ready():
            if command.passage not in flowing and command.sent >= command.goal:
                return command
            flowing.add(command.passage)
        return None

    def _arrive(self, command: Command) -> None:
        passage = command.passage
        error = self._land(command, command.goal)
        if not error and passage.strike(command.landed, command.end, self._now):
            if passage.is_stalled(self._now):
                command.stuck = True
                command.on_stuck()
        elif command in self._admitted[command.lane]:
            self._finish(command, error)

    def _land(self, command: Command, position: int) -> OSError | None:
        if command is self._flowing:
            self._flowing = None
        command.sent = command.landed = command.passage.land(command.landed, position)
        return command.passage.error

    def _finish(self, command: Command, error: OSError | None) -> None:
        self._waiting[command.lane].pop(command, None)
        self._admitted[command.lane].pop(command, None)
        if command is self._flowing:
            self._flowing = None
        command.on_done(command, error)

    def _choose_flow(self) -> None:
        first, flowing = next(self._ready(), None), self._flowing
        if first and flowing and flowing.lane == first.lane and flowing.passage.is_ready(self._now):
            if flowing.goal == self._flow[3]:
                return
            first = flowing
        self._flowing = first
        if first:
            ends = self._now + (first.goal - first.sent) / self._model.bandwidth
            self._flow = self._now, first.sent, ends, first.goal

    def _ready(self) -> Iterator[Command]:
        now = self._now
        return (c for lane in self._admitted for c in lane if c.passage.is_ready(now))

    def _latency(self) -> float:
        model = self._model
        return model.latency + (model.jitter * self._dice() if model.jitter else 0)

    @staticmethod
    def _commands(lanes: list[dict[Command, None]]) -> list[Command]:
        return [command for lane in lanes for command in lane]
