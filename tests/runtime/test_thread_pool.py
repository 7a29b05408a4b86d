"""Priority in the threads that make blocking calls."""

import asyncio
import contextlib
import math
import os
import threading
import types
import weakref

import numpy as np
import pytest

from gpuio import Priority
from gpuio.transports import Errands
from gpuio.transports.local import _mount_state
from tests.support import until

PATIENCE_S = 20


def caller(priority, deadline=math.inf):
    return types.SimpleNamespace(priority=priority, deadline=deadline)


@pytest.fixture
def pool():
    pool = Errands(1)
    yield pool
    pool.close()
    pool.join(PATIENCE_S)


@contextlib.contextmanager
def busy(pool, *priorities):
    release = threading.Event()
    for priority in priorities:
        pool.run_for(caller(priority), release.wait)
    try:
        yield
    finally:
        release.set()


def test_plain_calls_run_one_at_a_time_in_order_of_arrival(pool):
    order = []
    with busy(pool, Priority.NORMAL):
        calls = [pool.run(order.append, number) for number in range(100)]
        assert order == []
    calls[-1].result(PATIENCE_S)
    assert order == list(range(100))


@pytest.mark.parametrize("priority", Priority)
def test_a_class_waits_for_no_other_class_s_calls(pool, priority):
    others = [other for other in Priority if other is not priority]
    with busy(pool, *others * 3):
        assert pool.run_for(caller(priority), int, "7").result(PATIENCE_S) == 7


def test_the_earliest_deadline_goes_first_within_a_class(pool):
    order, deadlines = [], [math.inf, 30, 10, 20]
    with busy(pool, Priority.NORMAL):
        calls = [pool.run_for(caller(Priority.NORMAL, at), order.append, at) for at in deadlines]
    for call in calls:
        call.result(PATIENCE_S)
    assert order == sorted(deadlines)


def test_a_cancelled_call_is_skipped_and_a_failure_frees_its_thread(pool):
    ran = []
    with busy(pool, Priority.NORMAL):
        assert pool.run(ran.append, "cancelled").cancel()
        failing = pool.run(int, "no number")
    pool.run(ran.append, "last").result(PATIENCE_S)
    assert ran == ["last"] and isinstance(failing.exception(), ValueError)


def test_a_future_does_not_keep_its_call_s_arguments_alive(pool):
    argument = np.ones(3)
    alive, call = weakref.ref(argument), pool.run(len, argument)
    del argument
    pool.close()
    pool.join(PATIENCE_S)
    assert (call.result(), alive()) == (3, None)


@pytest.fixture
def slow_syncs(monkeypatch):
    """Each class has two threads, and the fsync of a file of one byte hangs until `release`."""
    held, release = [], threading.Event()

    def fsync(fd):
        if os.fstat(fd).st_size == 1:
            held.append(fd)
            release.wait(PATIENCE_S)

    monkeypatch.setattr(_mount_state, "MAX_CALLS_PER_MOUNT", 2)
    monkeypatch.setattr(os, "fsync", fsync)
    yield types.SimpleNamespace(held=held, release=release.set)
    release.set()


@pytest.mark.parametrize("durable", [True, False])
@pytest.mark.parametrize("remotely", [False, True])
async def test_background_fsyncs_hold_up_no_other_class_and_no_lookup(
    ctx, server, tmp_path, slow_syncs, remotely, durable
):
    folder = server.url if remotely else tmp_path
    for number in range(8):
        (tmp_path / str(number)).touch()  # A replacement of a file is synced at its commit.
    backlog = [
        ctx.write(f"{folder}/{number}", b"1", durable=durable, priority="background")
        for number in range(8)
    ]
    await until(lambda: len(slow_syncs.held) == 2)
    async with asyncio.timeout(PATIENCE_S / 2):
        for priority in ("urgent", "normal"):
            await ctx.write(f"{folder}/x", b"quick", durable=True, priority=priority)
        for priority in Priority:
            assert (await ctx.stat(f"{folder}/x", priority=priority)).size == 5
    assert not any(request.done() for request in backlog)
    slow_syncs.release()
    await asyncio.gather(*backlog)


async def test_a_promoted_request_leaves_the_queue_for_background_threads(
    ctx, tmp_path, slow_syncs, monkeypatch
):
    background = {"durable": True, "priority": "background"}
    backlog = [ctx.write(tmp_path / str(number), b"1", **background) for number in range(2)]
    await until(lambda: len(slow_syncs.held) == 2)
    queued, run_sync = [], _mount_state.MountState.run_sync
    monkeypatch.setattr(
        _mount_state.MountState, "run_sync", lambda *call: queued.append(1) or run_sync(*call)
    )
    request = ctx.write(tmp_path / "x", b"quick", **background)
    await until(lambda: queued)
    request.promote("urgent")
    async with asyncio.timeout(PATIENCE_S / 2):
        await request
    assert not any(each.done() for each in backlog)
    slow_syncs.release()
    await asyncio.gather(*backlog)
