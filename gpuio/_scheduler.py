"""Who goes next on one target: a state machine with no IO and no clock of its own.

It is told of arrivals, completions and the time, and hands out *grants*: slices of jobs.

Cost.    A job costs its bytes, plus a fixed amount for itself and for each further piece, so that
         many tiny reads count for the work that they really are.
Lanes.   A transport has two FIFO lanes. Small jobs take the urgent one, whole, and so never wait
         for large ones, which take the other in slices. A lane holds up to its window, which is
         deep, so that it keeps moving while the application holds the GIL.
Shares.  In each lane, each class is a *flow*, and flows are served by weighted fair queueing: a
         grant's *tag* is its flow's last tag plus its cost times the flow's stride (1, 8 or 64),
         and the least tag goes first. Between the lanes, small jobs spend *credit* that large ones
         earn for them by the same strides; else the urgent lane could starve the other.
Order.   A flow is a `Line`: the earliest deadline first, then arrival, with aging.
Recall.  A deep FIFO would undo all this for a job that comes late. So an arrival *recalls* the
         grants that it should have gone before: the transport stops them at their next chunk, and
         what is left of them is queued again. Their flow waits for that, but not for long.
Express. A small read of cached bytes may *pass* the queue if it outranks nothing in its lane.
         It spends no credit, so only one passes at a time beside large jobs. A small job that
         outranks it has it stopped, and it then comes to the queue as any other.
"""

import math
from heapq import heappop, heappush

from gpuio._line import Line, Waiter
from gpuio._priority import Priority
from gpuio.transports import SOCKET, Slice, Target, Transfer

JOB_COST = 64 << 10
PIECE_COST = 4 << 10
SMALL_COST = (4 << 20) + JOB_COST
# Only the fastest routes have longer slices, and a window must hold several of them.
MAX_SLICE_COST = 512 << 20
SHARE = 8
CREDIT = 64 << 20
# For this long after a class was seen, lower ones may fill only an eighth of the window, so that
# its next arrival has little to recall.
RECENT_S = 1.0
# Recalling a small job costs about as much as doing it.
SMALL_RECALLS = 2
# A recalled grant that takes longer than this to come back is stuck, or on a very slow target.
RETURN_S = 0.1
MOST_PASSING = 128

Rank = tuple[Priority, float]
"""A class and a deadline. The least goes first."""


class Job(Waiter):
    """A transfer in a queue. It is over when nothing is left `todo`, and it has no `grants`."""

    __slots__ = (
        "cost",
        "flow",
        "grants",
        "limit",
        "priority",
        "recalls",
        "returning",
        "small",
        "todo",
        "transfer",
    )

    flow: "_Flow"

    def __init__(
        self, transfer: Transfer, priority: Priority, deadline: float, number: int, arrived: float
    ) -> None:
        self.transfer = transfer
        self.priority = priority
        self.key = (deadline, number)
        self.arrived = arrived
        self.cost = cost_of(transfer)
        self.small = self.cost <= SMALL_COST and transfer.device != SOCKET  # part of a large one
        self.limit = transfer.nbytes
        self.todo = [(0, transfer.nbytes)]  # a heap of ranges
        self.grants: dict[Grant, None] = {}
        self.entry = None
        self.recalls = self.returning = 0

    def next_slice(self) -> tuple[int, int, int]:
        """The start, end and cost of what would be granted next."""
        start, end = self.todo[0]
        nbytes, count, most = self.transfer.nbytes, self.transfer.count, self.transfer.slice_bytes
        if self.cost > most:
            pieces = most * count // self.cost
            end = min(end, start + (pieces * (nbytes // count) if pieces else most))
        return start, end, min(self.cost * (end - start) // nbytes, MAX_SLICE_COST)


class Grant(Slice):
    __slots__ = ("awaited", "cost", "flow", "job", "recalled", "tag")

    job: Job
    flow: "_Flow"
    cost: int
    tag: int
    recalled: bool
    awaited: bool
    """Of one that was recalled: its job keeps its place in the flow for it."""


def cost_of(transfer: Transfer) -> int:
    return transfer.nbytes + JOB_COST + PIECE_COST * (transfer.count - 1)


class _Flow(Line[Job]):
    """One class's jobs in one lane."""

    def __init__(self, lane: "_Lane", priority: Priority) -> None:
        super().__init__()
        self.lane = lane
        self.stride: int = SHARE**priority
        self.tag = 0
        self.held = 0
        self.credit = CREDIT
        self.seen = -math.inf
        self.recallable: dict[Grant, None] = {}  # oldest first


class _Lane:
    def __init__(self, urgent: bool, window: int, depth: int) -> None:
        self.urgent = urgent
        self.window = window
        self.places = depth
        self.held = 0
        self.waiting = 0
        self.clock = 0  # the greatest tag that has finished; a flow that was idle starts there
        self.flows = [_Flow(self, priority) for priority in Priority]


class Queue:
    """One target's jobs. After any change, stop what is `recalled` and start what `take` gives."""

    def __init__(self, target: Target) -> None:
        self.recalled: list[Grant] = []
        self.passing: dict[Slice, Rank] = {}
        """The express reads that are in flight, by rank, which is also their order."""
        self._last_passed: Rank = Priority.URGENT, 0
        self._small = _Lane(True, target.urgent_window_bytes, target.depth)
        self._large = _Lane(False, target.bulk_window_bytes, target.depth)

    def add(self, job: Job, now: float) -> None:
        lane = self._small if job.small else self._large
        flow = job.flow = lane.flows[job.priority]
        flow.seen = now
        if not flow.held and not flow.waiting and flow.tag < lane.clock:
            flow.tag = lane.clock
        if lane.held:
            self._make_way(job)
        self._requeue(job)

    def add_and_take(self, job: Job, now: float) -> Grant | None:
        """`add`, with a short cut: a small job that has no rival is granted at once."""
        lane = self._small
        flow = lane.flows[job.priority]
        if (
            not job.small
            or lane.waiting
            or not lane.places
            or flow.held != lane.held
            or flow.held >= lane.window // flow.stride
            or flow.credit <= 0
            or (flow.recallable and next(reversed(flow.recallable)).job.key > job.key)
        ):
            self.add(job, now)
            return None
        job.flow, job.todo, flow.seen = flow, [], now
        if not flow.held and flow.tag < lane.clock:
            flow.tag = lane.clock
        return self._grant(job, 0, job.limit, job.cost, True)

    def lets_pass(self, rank: Rank) -> bool:
        """If so, and the read is then left in flight, the caller must add it to `passing`."""
        small, large = self._small, self._large
        if small.waiting or (
            small.held and (rank[1] < math.inf or small.flows[rank[0]].held < small.held)
        ):
            return False
        if self.passing and (
            large.held
            or large.waiting
            or rank < self._last_passed
            or len(self.passing) >= MOST_PASSING
        ):
            return False
        self._last_passed = rank
        return True

    def overtaken_by(self, job: Job) -> list[Slice]:
        """The express reads to stop for a job that has come, or has been promoted."""
        rank, passing, pieces = (job.priority, job.key[0]), self.passing, []
        while job.small and passing and next(reversed(passing.values())) > rank:
            pieces.append(passing.popitem()[0])
        return pieces[::-1]

    def promote(self, job: Job, priority: Priority, now: float) -> None:
        if job.entry:
            self._unqueue(job)
        job.priority = priority
        self.add(job, now)

    def cut(self, job: Job, position: int) -> None:
        """Grant nothing more of a job beyond this position."""
        limit = job.limit = min(job.limit, position)
        job.todo = sorted((start, min(end, limit)) for start, end in job.todo if start < limit)
        self._requeue(job)

    def stop_awaiting(self, grant: Grant) -> None:
        """Call this `RETURN_S` after a recall, so that one file that hangs holds up no others."""
        job = grant.job
        if grant.awaited and grant in job.grants:
            grant.awaited = False
            job.returning -= 1
            self._requeue(job)

    def take(self, now: float) -> Grant | None:
        small, large = self._small, self._large
        grant = None
        if small.waiting and small.places and small.held < small.window:
            grant = self._take_from(small, now, bool(large.held or large.waiting))
        if not grant and large.waiting and large.places and large.held < large.window:
            grant = self._take_from(large, now, False)
        return grant

    def finish(self, grant: Grant, moved: int) -> None:
        job, flow = grant.job, grant.flow
        del job.grants[grant]
        if grant.recalled:
            job.returning -= grant.awaited
        else:
            self._release(grant)

        spent, reached = grant.cost, grant.start + moved
        if reached < grant.end:
            spent = spent * moved // (grant.end - grant.start)
            if reached < job.limit:
                heappush(job.todo, (reached, min(grant.end, job.limit)))
        elif not grant.recalled and grant.tag > flow.lane.clock:
            flow.lane.clock = grant.tag
        flow.tag += (spent if grant.recalled else spent - grant.cost) * flow.stride
        if not grant.urgent:
            for other in self._small.flows:
                earned = spent * flow.stride // other.stride
                other.credit = max(other.credit, min(other.credit + earned, max(earned, CREDIT)))
        if job.todo or job.entry:
            self._requeue(job)

    def _take_from(self, lane: _Lane, now: float, on_credit: bool) -> Grant | None:
        best = None
        room = lane.window
        for flow in lane.flows:
            if flow.waiting and flow.held < room and (flow.credit > 0 or not on_credit):
                job = flow.head(now)
                if not job.returning:  # else the flow waits, lest later jobs pass this one
                    start, end, cost = job.next_slice()
                    tag = flow.tag + cost * flow.stride
                    if best is None or tag < best[0]:
                        best = tag, job, start, end, cost
            if now - flow.seen < RECENT_S:
                room = max(room // SHARE, 1)
        if best is None:
            return None

        _, job, start, end, cost = best
        flow = job.flow
        grant = self._grant(job, start, end, cost, recallable=not flow.take_turn(job))
        if end < (whole := heappop(job.todo)[1]):
            heappush(job.todo, (end, whole))
        elif not job.todo:
            self._unqueue(job)
        return grant

    def _grant(self, job: Job, start: int, end: int, cost: int, recallable: bool) -> Grant:
        flow = job.flow
        lane = flow.lane
        flow.tag += cost * flow.stride
        flow.held += cost
        lane.held += cost
        lane.places -= 1
        if lane.urgent:
            flow.credit = flow.credit - cost if self._large.held or self._large.waiting else CREDIT

        grant = Grant()
        grant.transfer = job.transfer
        grant.start = start
        grant.end = end
        grant.urgent = lane.urgent
        grant.job = job
        grant.flow = flow
        grant.cost = cost
        grant.tag = flow.tag
        grant.recalled = False
        job.grants[grant] = None
        if recallable and (not lane.urgent or job.recalls < SMALL_RECALLS):
            flow.recallable[grant] = None
        return grant

    def _make_way(self, job: Job) -> None:
        flow = job.flow
        grants = flow.recallable
        while grants and (last := next(reversed(grants))).job.key > job.key:
            self._recall(last)
        if flow.held < flow.lane.held:
            tag = flow.tag + min(job.cost, job.transfer.slice_bytes) * flow.stride
            for lower in flow.lane.flows[job.priority + 1 :]:
                grants = lower.recallable
                while grants and (last := next(reversed(grants))).tag > tag:
                    self._recall(last)

    def _recall(self, grant: Grant) -> None:
        self._release(grant)
        grant.flow.tag -= grant.cost * grant.flow.stride
        grant.recalled = grant.awaited = True
        grant.job.recalls += 1
        grant.job.returning += 1
        self._requeue(grant.job)
        self.recalled.append(grant)

    def _release(self, grant: Grant) -> None:
        flow = grant.flow
        flow.recallable.pop(grant, None)
        flow.held -= grant.cost
        flow.lane.held -= grant.cost
        flow.lane.places += 1

    def _requeue(self, job: Job) -> None:
        """A job waits in its flow just while it has, or may get back, something to do."""
        if job.todo or (job.returning and job.limit):
            if not job.entry:
                job.flow.push(job)
                job.flow.lane.waiting += 1
        elif job.entry:
            self._unqueue(job)

    def _unqueue(self, job: Job) -> None:
        job.flow.remove(job)
        job.flow.lane.waiting -= 1
