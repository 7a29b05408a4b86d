"""The fair queue, against a simple model of a device: one server, and two FIFO lanes."""

import collections
import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuio import Priority
from gpuio._core._records import QueueEntry
from gpuio._core.fair_queue import FairQueue
from gpuio._core.timers import TimerHeap
from gpuio.transports import Target, Transfer
from tests.support import GiB, KiB, MiB

URGENT, NORMAL, BACKGROUND = Priority
CHUNK = 2 * MiB
BYTES_PER_S = 1e9


class Device:
    def __init__(self, urgent_window=16 * MiB, bulk_window=GiB):
        self.queue = FairQueue(Target("model", urgent_window, bulk_window))
        self.lanes = {True: collections.deque(), False: collections.deque()}
        self.moved = {}
        self.now = 0.0
        self.served = collections.defaultdict(list)
        self.ended_at = {}
        self.numbers = itertools.count()

    def submit(self, nbytes, priority=NORMAL, due_in=math.inf, slices=1):
        table = np.empty((3, slices), np.int64) if slices > 1 else None
        transfer = Transfer(False, -1, None, nbytes, table=table)
        entry = QueueEntry(transfer, priority, self.now + due_in, next(self.numbers), self.now)
        if slice_ := self.queue.add_and_take(entry, self.now):
            self.start(slice_)
        return entry

    def cancel(self, entry):
        self.queue.truncate(entry, 0)
        for slice_ in list(entry.slices):
            self.report(slice_)

    def step(self):
        """Serve one chunk. Return False if there is nothing to do."""
        while self.queue.preempted:
            if (slice_ := self.queue.preempted.pop()) in self.moved:
                self.report(slice_)
        while slice_ := self.queue.take(self.now):
            self.start(slice_)
        if not (lane := self.lanes[True] or self.lanes[False]):
            return False
        slice_ = lane[0]
        start = slice_.start + self.moved[slice_]
        nbytes = min(CHUNK, slice_.end - start)
        self.now += nbytes / BYTES_PER_S
        self.moved[slice_] += nbytes
        self.served[slice_.owner].append((start, start + nbytes))
        if start + nbytes == slice_.end:
            self.report(slice_)
        return True

    def run(self):
        while self.step():
            pass

    def start(self, slice_):
        assert slice_.start < slice_.end
        self.lanes[slice_.urgent].append(slice_)
        self.moved[slice_] = 0

    def report(self, slice_):
        self.lanes[slice_.urgent].remove(slice_)
        self.queue.finish(slice_, self.moved.pop(slice_))
        if not slice_.owner.todo and not slice_.owner.slices:
            self.ended_at[slice_.owner] = self.now

    def bytes_of(self, entry):
        return sum(end - start for start, end in self.served[entry])


SIZES = st.sampled_from([1, 4 * KiB, MiB, 4 * MiB, 4 * MiB + 1, 32 * MiB, 100 * MiB + 3])
PRIORITIES = st.sampled_from(Priority)
DUE = st.sampled_from([math.inf, math.inf, 0.01, 0.1, 1, 10])
EVENTS = st.one_of(
    st.tuples(st.just("submit"), SIZES, PRIORITIES, DUE, st.sampled_from([1, 1, 7, 5000])),
    st.tuples(st.just("submit"), SIZES, PRIORITIES, DUE, st.just(1)),
    st.tuples(st.just("cancel"), st.integers(0, 99)),
    st.tuples(st.just("promote"), st.integers(0, 99), PRIORITIES),
    st.tuples(st.just("serve"), st.integers(1, 40)),
)


@settings(max_examples=300)
@given(events=st.lists(EVENTS, min_size=5), window=st.sampled_from([1, 8 * MiB, GiB]))
def test_every_byte_is_served_once_and_the_device_never_idles_with_work_left(events, window):
    device, entries, cancelled = Device(window, window), [], {}
    for verb, *arguments in events:
        open_transfers = [entry for entry in entries if entry.todo or entry.slices]
        if verb == "submit":
            nbytes, priority, due_in, slices = arguments
            entries.append(device.submit(nbytes, priority, due_in, min(slices, nbytes)))
        elif verb == "serve":
            for _ in range(arguments[0]):
                assert device.step() or not any(entry.todo or entry.slices for entry in entries)
        elif open_transfers:
            entry = open_transfers[arguments[0] % len(open_transfers)]
            if verb == "cancel":
                device.cancel(entry)
                cancelled[entry] = device.bytes_of(entry)
            elif arguments[1] < entry.priority:
                device.queue.promote(entry, arguments[1], device.now)
    device.run()

    for entry in entries:
        ranges = sorted(device.served[entry])
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(ranges))
        assert device.bytes_of(entry) == cancelled.get(entry, entry.transfer.nbytes)
    for lane in (device.queue._small, device.queue._large):
        assert (lane.in_flight, lane.waiting) == (0, 0)


@given(
    arrivals=st.lists(
        st.tuples(st.integers(5, 200), DUE, st.integers(0, 12)), min_size=2, max_size=4
    ),
    window=st.sampled_from([64 * MiB, GiB]),
)
def test_large_transfers_of_a_class_are_served_as_by_preemptive_earliest_deadline_first(
    arrivals, window
):
    device, entries = Device(bulk_window=window), []

    def serve_and_check():
        left = [entry for entry in entries if device.bytes_of(entry) < entry.transfer.nbytes]
        first = min(left, key=lambda entry: entry.key, default=None)
        before = first and device.bytes_of(first)
        if device.step():
            assert device.bytes_of(first) > before
        return first

    for mebibytes, due_in, steps in arrivals:
        entries.append(device.submit(mebibytes * MiB, due_in=due_in))
        for _ in range(steps):
            serve_and_check()
    while serve_and_check():
        pass


def keep_busy(device, streams, seconds):
    """Each stream is a size, a class and a depth. Return the bytes that each was served."""
    entries = [[] for _ in streams]
    active = [[] for _ in streams]
    while device.now < seconds:
        for (nbytes, priority, depth), all_of, now_of in zip(streams, entries, active, strict=True):
            now_of[:] = [entry for entry in now_of if entry not in device.ended_at]
            while len(now_of) < depth:
                now_of.append(device.submit(nbytes, priority))
                all_of.append(now_of[-1])
        device.step()
    return [sum(map(device.bytes_of, all_of)) for all_of in entries]


@pytest.mark.parametrize("higher", [(MiB, 30), (8 * MiB, 1), (GiB, 2)], ids=str)
@pytest.mark.parametrize("lower", [(MiB, 30), (GiB, 2)], ids=str)
def test_a_class_gets_about_eight_times_the_share_of_the_next(higher, lower):
    streams = [(higher[0], NORMAL, higher[1]), (lower[0], BACKGROUND, lower[1])]
    more, less = keep_busy(Device(), streams, seconds=6)
    assert 6 < more / less < 10


def test_three_classes_share_as_64_to_8_to_1():
    urgent, normal, background = keep_busy(Device(), [(GiB, p, 2) for p in Priority], seconds=20)
    assert 7 < urgent / normal < 9
    assert 7 < normal / background < 9.5


def test_a_flood_of_small_transfers_does_not_starve_a_large_one():
    small, large = keep_busy(Device(), [(MiB, NORMAL, 50), (GiB, NORMAL, 1)], seconds=3)
    assert 0.7 < small / large < 1.4


@pytest.mark.parametrize(
    ("nbytes", "priority"), [(MiB, NORMAL), (MiB, BACKGROUND), (64 * MiB, URGENT)]
)
def test_a_small_or_urgent_transfer_does_not_wait_for_a_full_window(nbytes, priority):
    device = Device()
    device.submit(4 * GiB)
    for _ in range(20):
        device.step()
    began, entry = device.now, device.submit(nbytes, priority)
    device.run()
    assert device.ended_at[entry] - began == pytest.approx(nbytes / BYTES_PER_S)


def test_small_transfers_go_by_deadline_even_when_the_lane_already_holds_them():
    device = Device()
    entries = [device.submit(MiB, due_in=due_in) for due_in in (math.inf, 5, 4, 3, 2, 1)]
    device.run()
    assert list(device.ended_at) == entries[::-1]


@pytest.mark.parametrize("nbytes", [MiB, 40 * MiB])
def test_a_transfer_with_no_deadline_ages_past_an_endless_run_of_those_with_one(nbytes):
    device = Device()
    dated = [device.submit(nbytes, due_in=0.5) for _ in range(40)]
    entry = device.submit(nbytes)
    while entry not in device.ended_at and device.now < 5:
        device.step()
        dated = [device.submit(nbytes, due_in=0.5) if d in device.ended_at else d for d in dated]
    assert 1 < device.ended_at[entry] < 2.5


def test_promotion_moves_what_is_left_to_the_front():
    device = Device()
    others, entry = [device.submit(GiB) for _ in range(2)], device.submit(64 * MiB, BACKGROUND)
    device.step()
    device.queue.promote(entry, URGENT, device.now)
    device.run()
    assert list(device.ended_at) == [entry, *others]
    assert device.ended_at[entry] < 0.07


@given(st.lists(st.tuples(st.integers(0, 20), st.booleans()), max_size=200), st.integers(0, 20))
def test_timers_run_in_order_when_due_unless_cancelled(plans, now):
    timers, rung = TimerHeap(), []
    for index, (when, cancelled) in enumerate(plans):
        number = timers.set(when, lambda entry=(when, index): rung.append(entry))
        if cancelled:
            timers.cancel(number)
    timers.run_due(now)
    kept = sorted((when, index) for index, (when, cancelled) in enumerate(plans) if not cancelled)
    assert rung == [entry for entry in kept if entry[0] <= now]
    assert timers.due == min((when for when, _ in kept if when > now), default=math.inf)


@pytest.mark.parametrize(("piece_count", "unit"), [(7, 4096), (1001, 4096), (80_000, 1000)])
def test_slices_end_between_equal_pieces_or_else_on_a_block(piece_count, unit):
    queue, table = FairQueue(Target("disk", GiB, GiB)), np.empty((3, piece_count), np.int64)
    transfer = Transfer(True, -1, None, 80_000_000, table=table)
    assert not queue.add_and_take(QueueEntry(transfer, NORMAL, math.inf, 0, 0), 0)
    ends = [slice_.end for slice_ in iter(lambda: queue.take(0), None)]
    assert len(ends) > 2 and ends[-1] == transfer.nbytes
    assert [end % unit for end in ends[:-1]] == [0] * (len(ends) - 1)
