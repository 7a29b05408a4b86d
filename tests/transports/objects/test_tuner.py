"""The tuner, on simulated links."""

import random
import statistics

import pytest

from gpuio.transports.objects._tuner import MIN_CONNECTIONS, LaneTotals, LinkTuner
from tests.support import KiB, MiB

TICK_S, STEPS_PER_TICK = 0.005, 2


class Link:
    """A lane with endless work. The connections that are receiving share the link equally."""

    def __init__(self, latency_s, connection_rate, link_rate, range_bytes=None, noise=0.0):
        self.latency_s, self.connection_rate, self.link_rate = latency_s, connection_rate, link_rate
        self.range_bytes, self.noise, self.random = range_bytes, noise, random.Random(0)
        self.totals = dict.fromkeys(LaneTotals._fields, 0.0) | {"least_latency_s": latency_s}
        self.tuner = LinkTuner(256, LaneTotals(**self.totals))
        self.tuner.resume(LaneTotals(**self.totals))
        self.waiting, self.receiving = [], []

    def run(self, seconds):
        """Return the throughput, and the median number of connections."""
        before, counts = self.totals["nbytes"], []
        for _ in range(round(seconds / TICK_S)):
            for _ in range(STEPS_PER_TICK):
                self._step(TICK_S / STEPS_PER_TICK)
            self.tuner.observe(LaneTotals(**self.totals))
            counts.append(self.tuner.connections)
        return (self.totals["nbytes"] - before) / seconds, statistics.median(counts)

    def _step(self, step_s):
        totals, size = self.totals, self.range_bytes or self.tuner.range_bytes
        while len(self.waiting) + len(self.receiving) < self.tuner.connections:
            wait_s = self.latency_s * (1 + self.noise * self.random.expovariate(1))
            self.waiting.append((totals["time_s"] + wait_s, wait_s))
        for due, wait_s in self.waiting:
            if due <= totals["time_s"] + step_s / 2:
                self.receiving.append(size)
                totals["responses"] += 1
                totals["response_bytes"] += size
                totals["latency_s"] += wait_s
        self.waiting = [each for each in self.waiting if each[0] > totals["time_s"] + step_s / 2]

        rate = min(self.connection_rate, self.link_rate / max(len(self.receiving), 1))
        rate *= 1 + self.random.uniform(-self.noise, self.noise)
        moved = sum(min(left, rate * step_s) for left in self.receiving)
        totals["nbytes"] += moved
        totals["receiving_s"] += moved / rate
        totals["busy_s"] += (len(self.waiting) + len(self.receiving)) * step_s
        totals["backlog_s"] += step_s
        totals["time_s"] += step_s
        self.receiving = [left - rate * step_s for left in self.receiving if left > rate * step_s]


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("link_rate", [3e9, 12.5e9, 25e9])
def test_a_fast_link_to_a_store_is_soon_filled(link_rate, noise):
    link = Link(0.03, 90e6, link_rate, noise=noise)
    link.run(0.4)
    assert link.run(4)[0] > 0.85 * min(link_rate, 16e9)


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("link_rate", [12e6, 120e6])
def test_a_slow_link_is_filled_by_few_connections(link_rate, noise):
    link = Link(0.03, 90e6, link_rate, noise=noise)
    link.run(20)
    throughput, connections = link.run(20)
    assert throughput > 0.9 * link_rate and connections <= 20


def test_a_nearby_server_keeps_the_first_connections():
    assert Link(0.0002, 2e9, 15e9, noise=0.3).run(5)[1] == 32


@pytest.mark.parametrize("seconds", [0.1, 0.15, 0.2])
def test_reads_that_end_during_a_trial_add_no_connections(seconds):
    link = Link(0.0002, 2e9, 10e9, noise=0.3)
    for _ in range(30):
        link.run(seconds)
        link.tuner.resume(LaneTotals(**link.totals))
    assert link.tuner.connections == 32


def test_a_nearby_server_that_limits_each_connection_gets_more():
    link = Link(0.0002, 50e6, 5e9)
    link.run(2)
    assert link.run(1)[0] > 4.5e9


def test_small_ranges_get_every_connection():
    link = Link(0.03, 90e6, 1e9, range_bytes=16 * KiB)
    link.run(0.5)
    assert link.run(1)[1] == 256


def test_it_follows_a_link_that_changes():
    link = Link(0.03, 90e6, 12e9)
    link.run(2)
    link.link_rate = 200e6
    link.run(30)
    assert link.run(5)[1] <= 24
    link.link_rate = 12e9
    link.run(6)
    assert link.run(2)[0] > 10e9


def test_ranges_and_gaps_suit_the_link():
    fast, slow = Link(0.03, 90e6, 50e9), Link(0.03, 90e6, 5e6)
    fast.run(1)
    slow.run(3)
    assert (fast.tuner.range_bytes, fast.tuner.gap_bytes) == (8 * MiB, MiB)
    assert (slow.tuner.range_bytes, slow.tuner.gap_bytes) == (MiB, 32 * KiB)


def test_the_last_ranges_are_short_only_where_a_request_costs_little():
    near, far = Link(0.0002, 2e9, 25e9), Link(0.03, 90e6, 50e9)
    near.run(0.2)
    far.run(1)
    assert (near.tuner.range_bytes, near.tuner.last_range_bytes) == (4 * MiB, MiB)
    assert far.tuner.last_range_bytes == far.tuner.range_bytes


def test_a_burst_of_refusals_halves_the_connections_once():
    link = Link(0.03, 90e6, 50e9)
    link.run(1)
    for _ in range(50):
        link.tuner.throttle(LaneTotals(**link.totals))
    assert link.run(0.5)[1] == 128
    for later in range(1, 20):
        link.tuner.throttle(LaneTotals(**link.totals)._replace(time_s=2.0 * later + 2))
    assert link.tuner.connections == MIN_CONNECTIONS
