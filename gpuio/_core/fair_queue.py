"""Decides which transfer goes next on one target. It does no IO, and has no clock of its own.

The dispatcher tells a queue of arrivals, of finished slices and of the time. The queue hands out
slices of its transfers. This file makes the choices, and `csrc/queue.c` keeps the accounts.

Cost        A transfer costs its bytes, plus a fixed amount for itself and for each further piece.
            So many tiny reads count for the work that they really are.
Lanes       A transport has two FIFO lanes. Small transfers take one, whole, so they never wait for
            large ones. Large transfers take the other, in slices. Each lane is filled up to its
            *window*, which is deep, so that it keeps moving while the application holds the GIL.
Shares      In each lane, each priority class is a *flow*, and the flows are served by weighted fair
            queueing. A slice's *tag* is its flow's last tag, plus its cost times the flow's
            *stride* (1, 8 or 64). The slice with the least tag goes first.
Credit      A transport serves the small lane first, which could starve the large one. So small
            transfers spend credit, which large ones earn for them in the ratio of their strides.
            The urgent class needs none on a target that `isolates_urgent`.
Order       Within a flow, the earliest deadline goes first: see `EdfQueue`.
Preemption  A deep FIFO would undo all this for a transfer that arrives late. So an arrival preempts
            the slices that it should have gone before. The transport stops them at their next
            chunk, and what is left of them is queued again. Their flow waits for that, briefly.
"""

import math
from heapq import heappop, heappush

from gpuio._base.edf_queue import EdfQueue
from gpuio._base.priority import Priority
from gpuio._core._records import (
    CREDIT,
    MAX_SLICE_COST,
    SHARE,
    FlowAccount,
    LaneAccount,
    QueueAccounts,
    QueueEntry,
    ScheduledSlice,
)
from gpuio.transports import Target

BLOCK_BYTES = 4096
"""If a transfer's pieces differ in size, a slice's length is a multiple of this, for direct IO.
If they all have one size, a slice ends where a piece does."""
PREEMPTION_WAIT_S = 0.1
"""A preempted slice that takes longer than this to be reported is stuck, or on a slow target."""


def _next_slice(entry: QueueEntry) -> tuple[int, int, int]:
    """Return the start, the end and the cost of the slice that would be handed out next."""
    start, end = entry.todo[0]
    nbytes, count, most = entry.transfer.nbytes, entry.transfer.count, entry.transfer.slice_bytes
    if entry.cost > most:
        pieces = most * count // entry.cost
        length = pieces * (nbytes // count) if pieces else most
        if nbytes % count and length > BLOCK_BYTES:
            length -= length % BLOCK_BYTES
        end = min(end, start + length)
    return start, end, min(entry.cost * (end - start) // nbytes, MAX_SLICE_COST)


class _Flow(FlowAccount, EdfQueue[QueueEntry]):
    """One class's transfers in one lane."""

    def __init__(self, lane: "_Lane", priority: Priority) -> None:
        EdfQueue.__init__(self)
        self.lane = lane
        self.priority = priority
        self.stride: int = SHARE**priority
        self.tag = 0.0
        self.in_flight = 0
        """The cost of its slices that are in flight and not preempted."""
        self.credit = CREDIT
        self.last_seen = -math.inf
        self.preemptible: dict[ScheduledSlice, None] = {}
        """The slices that an arrival may preempt, oldest first."""


class _Lane(LaneAccount):
    def __init__(self, is_small: bool, window: int, depth: int) -> None:
        self.is_small = is_small
        self.window = window
        self.free_slots = depth
        self.in_flight = 0
        self.waiting = 0
        self.virtual_time = 0.0
        """The greatest tag of a finished slice. A flow that was idle starts from here."""
        self.flows = [_Flow(self, priority) for priority in Priority]


class FairQueue(QueueAccounts):
    """One target's transfers. After any change, the caller stops the slices that are `preempted`,
    and starts those that `take` returns."""

    def __init__(self, target: Target) -> None:
        self.preempted: list[ScheduledSlice] = []
        self._small = _Lane(True, target.urgent_window_bytes, target.depth)
        self._large = _Lane(False, target.bulk_window_bytes, target.depth)
        self._exempt = self._small.flows[Priority.URGENT] if target.isolates_urgent else None

    def add(self, entry: QueueEntry, now: float) -> None:
        """Queue a new transfer."""
        entry.todo.append((0, entry.limit))
        self._join_flow(entry, now)

    def promote(self, entry: QueueEntry, priority: Priority, now: float) -> None:
        if entry.entry:
            self._unqueue(entry)
        entry.priority = priority
        self._join_flow(entry, now)

    def truncate(self, entry: QueueEntry, position: int) -> None:
        """Hand out nothing more of a transfer beyond this position."""
        limit = entry.limit = min(entry.limit, position)
        entry.todo = sorted((start, min(end, limit)) for start, end in entry.todo if start < limit)
        self._requeue(entry)

    def stop_awaiting(self, slice_: ScheduledSlice) -> None:
        """Stop waiting for a preempted slice, so that one hung file holds up no others."""
        entry = slice_.owner
        if slice_.is_awaited and slice_ in entry.slices:
            slice_.is_awaited = False
            entry.awaited_slices -= 1
            self._requeue(entry)

    def take(self, now: float) -> ScheduledSlice | None:
        """Hand out the slice that goes next, if its lane has room."""
        small, large = self._small, self._large
        slice_ = None
        if small.waiting and small.free_slots and small.in_flight < small.window:
            slice_ = self._take_from(small, now, bool(large.in_flight or large.waiting))
        if not slice_ and large.waiting and large.free_slots and large.in_flight < large.window:
            slice_ = self._take_from(large, now, False)
        return slice_

    def _join_flow(self, entry: QueueEntry, now: float) -> None:
        lane = self._small if entry.is_small else self._large
        flow = entry.flow = lane.flows[entry.priority]
        flow.last_seen = now
        if not flow.in_flight and not flow.waiting and flow.tag < lane.virtual_time:
            flow.tag = lane.virtual_time
        if lane.in_flight:
            self._preempt_for(entry)
        self._requeue(entry)

    def _settle(self, slice_: ScheduledSlice, moved: int) -> None:
        """Refund what a reported slice has not moved and queue that again, and earn its credit."""
        entry, flow = slice_.owner, slice_.flow
        if slice_.is_preempted:
            entry.awaited_slices -= slice_.is_awaited

        # The flow pays only for the bytes that were moved.
        spent, reached = slice_.cost, slice_.start + moved
        if reached < slice_.end:
            spent = spent * moved // (slice_.end - slice_.start)
            if reached < entry.limit:
                heappush(entry.todo, (reached, min(slice_.end, entry.limit)))
        flow.tag += (spent if slice_.is_preempted else spent - slice_.cost) * flow.stride
        self._earn_credit(slice_, spent)
        if entry.todo or entry.entry:
            self._requeue(entry)

    def _take_from(self, lane: _Lane, now: float, needs_credit: bool) -> ScheduledSlice | None:
        best = None
        for flow in lane.flows:
            if (
                flow.waiting
                and (flow.credit > 0 or not needs_credit or flow is self._exempt)
                and flow.in_flight < flow.room(now)
            ):
                entry = flow.head(now)
                # A flow waits for its head's preempted slices, so that later transfers cannot pass.
                if not entry.awaited_slices:
                    start, end, cost = _next_slice(entry)
                    tag = flow.tag + cost * flow.stride
                    if best is None or tag < best[0]:
                        best = tag, entry, start, end, cost
        if best is None:
            return None

        _, entry, start, end, cost = best
        won_by_age = entry.flow.take_turn(entry)
        slice_ = self._hand_out(entry, start, end, cost, not won_by_age)
        if end < (range_end := heappop(entry.todo)[1]):
            heappush(entry.todo, (end, range_end))
        elif not entry.todo:
            self._unqueue(entry)
        return slice_

    def _preempt_for(self, entry: QueueEntry) -> None:
        """Preempt its flow's slices with later deadlines, and lower flows' with greater tags."""
        flow = entry.flow
        slices = flow.preemptible
        # Small transfers with one deadline are not worth preempting to restore their order.
        key = (entry.key[0], math.inf) if entry.is_small else entry.key
        while slices and (last := next(reversed(slices))).owner.key > key:
            self._preempt(last)
        if flow.in_flight < flow.lane.in_flight:
            tag = flow.tag + min(entry.cost, entry.transfer.slice_bytes) * flow.stride
            for lower in flow.lane.flows[entry.priority + 1 :]:
                slices = lower.preemptible
                while slices and (last := next(reversed(slices))).tag > tag:
                    self._preempt(last)

    def _preempt(self, slice_: ScheduledSlice) -> None:
        self._release(slice_)
        slice_.flow.tag -= slice_.cost * slice_.flow.stride
        slice_.is_preempted = slice_.is_awaited = True
        slice_.owner.preemptions += 1
        slice_.owner.awaited_slices += 1
        self._requeue(slice_.owner)
        self.preempted.append(slice_)

    def _requeue(self, entry: QueueEntry) -> None:
        """Keep a transfer in its flow exactly while it has, or may get back, something to do."""
        if entry.todo or (entry.awaited_slices and entry.limit):
            if not entry.entry:
                entry.flow.push(entry)
                entry.flow.lane.waiting += 1
        elif entry.entry:
            self._unqueue(entry)

    def _unqueue(self, entry: QueueEntry) -> None:
        entry.flow.remove(entry)
        entry.flow.lane.waiting -= 1
