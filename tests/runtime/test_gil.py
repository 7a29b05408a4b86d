"""A thread of a pool sleeps between its turns, and no other thread does."""

import itertools
import operator
import random
import time

import pytest

from gpuio._runtime import gil
from gpuio._runtime.thread_pool import run_in_thread
from tests.support import wait_until


@pytest.fixture
def pauses(monkeypatch):
    """The sleeps so far, on a clock that each look advances by an eighth of a turn."""
    ticks, slept = itertools.count(), []
    monkeypatch.setattr(gil, "TURN_S", 8)
    monkeypatch.setattr(gil, "MAX_TURN_S", 8)
    monkeypatch.setattr(gil, "MAX_S_WITHOUT_PAUSE", 800)
    monkeypatch.setattr(gil, "has_waiter", lambda: True)
    monkeypatch.setattr(gil, "perf_counter", lambda: next(ticks))
    monkeypatch.setattr(gil, "sleep", slept.append)
    return slept


def test_a_thread_of_a_pool_pauses_once_in_each_turn(pauses):
    assert run_in_thread(lambda: list(gil.paced(range(800)))).result() == list(range(800))
    assert len(pauses) == 100


def test_a_thread_that_nobody_waits_for_seldom_pauses(pauses, monkeypatch):
    monkeypatch.setattr(gil, "has_waiter", lambda: False)
    run_in_thread(lambda: list(gil.paced(range(8000)))).result()
    assert 5 < len(pauses) < 15


def test_a_waiter_is_seen_and_none_is_imagined():
    def share_of_yes(count):
        answers = []
        time.sleep(0.01)  # An earlier test's thread may need the GIL to end.
        for _ in range(count):
            until = time.perf_counter() + 0.001
            while time.perf_counter() < until:
                pass
            answers.append(gil.has_waiter())
        return sum(answers) / count

    def spin():
        while not done:
            pass

    alone, done = min(share_of_yes(20) for _ in range(3)), False
    assert alone < 1
    spinning = run_in_thread(spin)
    try:
        wait_until(lambda: share_of_yes(10) > alone)  # The thread must get a core to begin a wait.
    finally:
        done = True
        spinning.result()


def test_any_other_thread_never_pauses(pauses):
    assert list(gil.paced(range(800))) == list(range(800))
    assert list(gil.paced_slices(5, 2)) == [slice(0, 2), slice(2, 4), slice(4, 5)]
    assert not pauses


@pytest.mark.parametrize("make", [list, set, dict.fromkeys])
def test_a_container_is_emptied_in_turns(pauses, make):
    container = make(range(80 * gil.ITEMS_PER_SLICE + 1))
    run_in_thread(gil.clear_paced, container).result()
    assert not container and len(pauses) == 10


@pytest.mark.parametrize("count", [0, 1, 1023, 1024, 1025, 20_000])
def test_a_sort_in_turns_is_a_stable_sort(pauses, count):
    items = [(random.Random(at).randrange(100), at) for at in range(count)]
    key, expected = operator.itemgetter(0), sorted(items)
    run_in_thread(gil.sort_paced, items, key).result()
    assert items == expected and len(pauses) >= count // gil.ITEMS_PER_SLICE // 8
