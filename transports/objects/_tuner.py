"""Chooses how many connections a lane uses, and how long its ranges are. It does no IO.

A store limits the speed of each connection, so a fast link needs hundreds. A slow link needs a few,
and more would only fill its queues. So the tuner experiments. While work waits for connections, it
changes their number, lets the change take effect, and measures a *round*.

Throughput itself is too noisy to compare over a short round, since all the connections may be
waiting for their first bytes together. So a round measures the latency of a response and the rate
of a connection while it receives. From those follows the throughput that the lane would settle at.

The number doubles for as long as that pays. After that, the tuner tries more and fewer in turn,
with a rest between the tries, and goes on in a direction for as long as that pays.

A *nearby* server is one that can answer very soon. Its limit is a CPU or a disk, where connections
wait for each other in ways that this model does not see. So there a round measures the throughput.
"""

import math
from typing import NamedTuple

MIN_CONNECTIONS, FIRST_CONNECTIONS = 4, 32
MIN_RANGE_BYTES, FIRST_RANGE_BYTES, MAX_RANGE_BYTES = 1 << 20, 4 << 20, 16 << 20
MIN_GAP_BYTES, FIRST_GAP_BYTES, MAX_GAP_BYTES = 32 << 10, 256 << 10, 1 << 20
RANGE_LATENCIES, MIN_RANGE_S = 4, 0.02
"""A range takes about the longer of these. A longer one would hold up a preemption."""
MIN_ROUND_S = 0.015
LATER_ROUNDS = 5
"""Once the doubling is over, a round is this many times as long, for a better measurement."""
REST_S = 1.0
NEARBY_LATENCY_S = 0.002
"""The number never doubles for a server that can answer this soon. The first connections fill such
a link, and the first rounds would only measure how the CPUs warm up."""
MAX_NEARBY_RANGE_BYTES = 4 << 20
"""A longer range would save nothing there, and one slow connection would finish long after all."""
FAST_LINK_BYTES_PER_S = 1e9
"""On a faster link, the first connections do no harm, and fewer would leave threads idle."""


class LaneTotals(NamedTuple):
    """A lane's running totals, or the difference of two."""

    time_s: float
    busy_s: float
    """The sum of the times of all exchanges."""
    receiving_s: float
    """The part of that in which their ranges were arriving."""
    backlog_s: float
    """The time for which work has waited for a connection."""
    responses: float
    """How many ranges have begun to arrive."""
    response_bytes: float
    """The sum of their lengths."""
    latency_s: float
    """The sum of the waits for them, without the time to connect."""
    nbytes: float
    """How much has arrived."""
    least_latency_s: float
    """The shortest wait ever. This is no total, and means nothing in a difference."""

    def since(self, earlier: "LaneTotals") -> "LaneTotals":
        return LaneTotals(*(now - then for now, then in zip(self, earlier, strict=True)))


class _Trial(NamedTuple):
    """A change in the number of connections."""

    factor: float
    least_gain: float
    """It is kept if it multiplies the throughput by at least this."""


DOUBLE, MORE, FEWER = _Trial(2, 1.25), _Trial(1.5, 1.12), _Trial(0.75, 0.97)


class _Round(NamedTuple):
    connections: int
    latency_s: float
    bytes_per_s: float
    """The rate of one connection while it receives."""
    lane_bytes_per_s: float

    def throughput(self, range_bytes: float) -> float:
        return self.connections * range_bytes / (self.latency_s + range_bytes / self.bytes_per_s)


class LinkTuner:
    """The settings of one lane. Call `observe` every few milliseconds while the lane has work."""

    def __init__(self, max_connections: int, totals: LaneTotals) -> None:
        self.max_connections = max_connections
        self.connections = min(FIRST_CONNECTIONS, max_connections)
        self.range_bytes, self.gap_bytes = FIRST_RANGE_BYTES, FIRST_GAP_BYTES
        self._is_nearby = False
        self._trial = DOUBLE
        self._before: _Round | None = None  # This is set during a trial.
        self._latency_s, self._response_bytes = 0.0, float(FIRST_RANGE_BYTES)
        self._rests_until = self._throttled_until = 0.0
        self._start = self._last = totals
        self._awaited_responses = 0.0
        self._is_settling = True

    @property
    def last_range_bytes(self) -> int:
        """Ranges shrink to this as the work runs out. That pays only if a request costs little."""
        return MIN_RANGE_BYTES if self._is_nearby else self.range_bytes

    def resume(self, totals: LaneTotals) -> None:
        """Begin afresh after a time without work, since the next work may be of another kind."""
        self._drop_trial(totals)
        self._await_effect(totals, 0)

    def throttle(self, totals: LaneTotals) -> None:
        """Halve the connections, because the server has asked for fewer requests."""
        if totals.time_s >= self._throttled_until:
            self._throttled_until = self._rests_until = totals.time_s + REST_S
            self._trial, self._before = MORE, None
            self._change(self.connections // 2, totals)

    def observe(self, totals: LaneTotals) -> None:
        work = totals.since(self._start)
        self._is_nearby = 0 < totals.least_latency_s < NEARBY_LATENCY_S
        if self._is_settling:
            tick, self._last = totals.since(self._last), totals
            has_shrunk = tick.busy_s <= 1.05 * self.connections * tick.time_s
            if has_shrunk and (work.responses >= self._awaited_responses or work.time_s > REST_S):
                self._note_responses(work)
                self._start, self._is_settling = totals, False
                if self._trial is DOUBLE and self._is_nearby:
                    self._trial, self._rests_until = MORE, totals.time_s + REST_S / 4
            return
        length_s = max(MIN_ROUND_S, self._latency_s / 2)
        if self._trial is not DOUBLE:
            length_s *= LATER_ROUNDS
        if work.time_s >= length_s and work.nbytes and work.receiving_s:
            self._note_responses(work)
            self._start = totals
            rates = work.nbytes / work.receiving_s, work.nbytes / work.time_s
            now = _Round(self.connections, self._latency_s, *rates)
            self._end_round(now, work.backlog_s >= work.time_s / 2, totals)

    def _note_responses(self, work: LaneTotals) -> None:
        if work.responses:
            self._latency_s = work.latency_s / work.responses
            self._response_bytes = work.response_bytes / work.responses

    def _end_round(self, now: _Round, has_backlog: bool, totals: LaneTotals) -> None:
        if self._before and not has_backlog:
            return self._drop_trial(totals)
        before, self._before = self._before, None
        if before and not self._has_paid(before, now):
            self._change(before.connections, totals)
            return self._change_direction(totals)
        self._size_ranges(now)
        if has_backlog and totals.time_s >= self._rests_until:
            is_fast = self._throughput(now) > FAST_LINK_BYTES_PER_S
            least = min(FIRST_CONNECTIONS, self.connections) if is_fast else 0
            self._change(max(math.ceil(self.connections * self._trial.factor), least), totals)
            if self.connections == now.connections:
                self._change_direction(totals)
            else:
                self._before = now

    def _drop_trial(self, totals: LaneTotals) -> None:
        """End any trial, because the work has run out before it could show anything.

        More connections stay, so that many short reads fill a link too. On a nearby server they do
        not, because the number would grow with each read, and each new one costs a handshake.
        """
        before, self._before = self._before, None
        if before and self._is_nearby:
            self._change(before.connections, totals)
            self._change_direction(totals)
        elif before:
            self._change(max(before.connections, self.connections), totals)

    def _throughput(self, round_: _Round) -> float:
        return (
            round_.lane_bytes_per_s if self._is_nearby else round_.throughput(self._response_bytes)
        )

    def _has_paid(self, before: _Round, now: _Round) -> bool:
        gain = self._throughput(now) / self._throughput(before)
        # A change that a limit has cut short needs to gain less.
        share = min((now.connections / before.connections - 1) / (self._trial.factor - 1), 1)
        return gain >= 1 + (self._trial.least_gain - 1) * share

    def _change_direction(self, totals: LaneTotals) -> None:
        # A doubling that has failed may have been too much, so half of it is tried at once.
        if self._trial is not DOUBLE:
            self._rests_until = totals.time_s + REST_S
        self._trial = FEWER if self._trial is MORE else MORE

    def _change(self, connections: int, totals: LaneTotals) -> None:
        before = self.connections
        self.connections = min(max(connections, MIN_CONNECTIONS), self.max_connections)
        self._await_effect(totals, before)

    def _await_effect(self, totals: LaneTotals, before: int) -> None:
        """Measure nothing until most new connections receive, or the surplus ones have ended."""
        self._start = self._last = totals
        self._awaited_responses = 0.75 * (self.connections - before)
        self._is_settling = True

    def _size_ranges(self, now: _Round) -> None:
        # A power of two divides a slice evenly.
        longest = now.bytes_per_s * max(RANGE_LATENCIES * now.latency_s, MIN_RANGE_S)
        most = MAX_NEARBY_RANGE_BYTES if self._is_nearby else MAX_RANGE_BYTES
        self.range_bytes = 1 << round(math.log2(_clamp(longest, MIN_RANGE_BYTES, most)))
        # It pays to receive a gap and drop it, if that is quicker than another request.
        self.gap_bytes = _clamp(now.bytes_per_s * now.latency_s, MIN_GAP_BYTES, MAX_GAP_BYTES)


def _clamp(value: float, least: int, most: int) -> int:
    return int(min(max(value, least), most))
