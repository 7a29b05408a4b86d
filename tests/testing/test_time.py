"""Virtual time, the model of a target, and replay."""

import asyncio
import cProfile
import math
import os
import pstats
import random
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuio
from gpuio.testing import Simulator
from tests import gpu
from tests.support import KiB, MiB, blank, run_python, same


async def test_an_hour_of_io_waits_for_nothing_real(sim, ctx, monkeypatch):
    waits, selector = [], asyncio.get_running_loop()._selector._selector
    select = selector.select
    monkeypatch.setattr(selector, "select", lambda wait: waits.append(wait) or select(wait))
    sim.target("/data", bandwidth="100kB/s", latency=1)
    sim.put("/data/x", size="1TB")
    out = blank(900_000)
    for number in range(360):
        await ctx.read("/data/x", out, number * 10**9)
    assert ctx.time() == sim.time() == asyncio.get_running_loop().time() == pytest.approx(3600)
    assert same(out, sim.get("/data/x", 359 * 10**9, out.size))
    assert set(waits) == {0} and len(waits) < 360 * 20


async def test_sleeps_timeouts_and_deadlines_are_exact(sim, ctx):
    await asyncio.sleep(86_400 * 365 * 10)
    sim.target("/", bandwidth=1000, latency=0)
    sim.put("/x", size=10_000)
    began = ctx.time()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(2):
            await ctx.read("/x", blank(10_000))
    with pytest.raises(gpuio.DeadlineError):
        await (late := ctx.read("/x", blank(10_000), timeout=0.0625))
    assert (ctx.time() - began, late.transferred) == (2.0625, 62)
    assert ctx.stats()["missed_deadlines"] == 1


@given(
    sizes=st.lists(st.sampled_from([1, 4096, MiB, 5 * MiB, 40 * MiB]), min_size=1, max_size=4),
    bandwidth=st.sampled_from([1e3, 1e6, 1e9, math.inf]),
    latency=st.sampled_from([0, 1e-4, 3.0]),
    depth=st.sampled_from([1, 2, 32]),
)
def test_a_request_alone_takes_its_latency_and_its_bytes(sizes, bandwidth, latency, depth):
    out = blank(max(sizes))

    async def main():
        async with gpuio.Context() as ctx:
            for size in sizes:
                await ctx.read("/x", out[:size])

    with Simulator() as sim:
        sim.target("/", bandwidth=bandwidth, latency=latency, queue_depth=depth)
        sim.put("/x", size=out.size)
        asyncio.run(main())
    assert sim.time() == pytest.approx(sum(latency + size / bandwidth for size in sizes))


@pytest.mark.parametrize(("depth", "seconds"), [(1, 12), (4, 3), (12, 1), (64, 1)])
async def test_latencies_overlap_up_to_the_queue_depth(sim, ctx, depth, seconds):
    sim.target("/", bandwidth=math.inf, latency=1, queue_depth=depth)
    sim.put("/x", b"1")
    await asyncio.gather(*(ctx.read("/x", blank(1)) for _ in range(12)))
    assert ctx.time() == seconds


async def test_contexts_share_a_target_and_targets_share_nothing(sim, ctx):
    for folder in ("/a", "/b"):
        sim.target(folder, bandwidth=1000, latency=0)
        sim.put(f"{folder}/x", size=1000)
    async with gpuio.Context() as other:
        await asyncio.gather(ctx.read("/a/x", blank(1000)), other.read("/b/x", blank(1000)))
        assert ctx.time() == 1
        await asyncio.gather(ctx.read("/a/x", blank(1000)), other.read("/a/x", blank(1000)))
        assert ctx.time() == 3


async def test_a_target_can_slow_down_in_the_midst_of_a_request(sim, ctx):
    sim.target("/", bandwidth=1000, latency=0)
    sim.put("/x", size=2000)
    request = ctx.read("/x", blank(2000))
    await asyncio.sleep(1)
    assert request.transferred == 1000
    sim.target("/", bandwidth=100)
    await request
    assert ctx.time() == 11


async def test_the_real_scheduler_orders_what_waits(sim, ctx):
    sim.target("/", queue_depth=1)
    sim.put("/x", b"1")
    for name, options in {
        "background": {"priority": "background"},
        "undated": {},
        "later": {"timeout": 90},
        "sooner": {"timeout": 50},
        "urgent": {"priority": "urgent"},
    }.items():
        ctx.read("/x", blank(1), user_data=name, **options)
    await ctx.aclose()
    order = [request.user_data for request in sim.requests]
    assert order == ["urgent", "sooner", "later", "undated", "background"]


async def test_a_small_read_passes_a_large_one_which_loses_only_that_time(sim, ctx):
    sim.target("/", bandwidth=MiB, latency=0.5)
    sim.put("/x", size=100 * MiB)
    large = ctx.read("/x", out := blank(100 * MiB))
    await asyncio.sleep(10)
    await ctx.read("/x", blank(MiB))
    assert ctx.time() == 11.5
    await ctx.read("/x", blank(8 * MiB), priority="urgent")
    await large
    assert ctx.time() == pytest.approx(109.5)
    assert same(out, sim.get("/x"))


async def test_a_task_that_polls_does_not_stop_the_clock(sim, ctx):
    sim.put("/x", b"1")
    request = ctx.read("/x", blank(1))
    while not request.done():
        await asyncio.sleep(0)
    assert 0 < ctx.time() < 0.001


async def test_nor_does_one_that_retries_without_a_pause(sim, ctx):
    sim.target("/", latency=0)
    sim.put("/x", b"1")
    sim.disconnect(seconds=0.001)
    while not isinstance(
        *await asyncio.gather(ctx.read("/x", blank(1)), return_exceptions=True), int
    ):
        pass
    assert ctx.time() >= 0.001


async def test_the_clock_waits_for_work_on_a_thread(sim):
    async with asyncio.timeout(0.001):
        await asyncio.to_thread(time.sleep, 0.03)
    assert sim.time() == 0


async def test_but_not_for_ever(sim, monkeypatch):
    monkeypatch.setattr("gpuio.testing._loops.MAX_HOLD_S", 0.01)
    released = threading.Event()
    asyncio.get_running_loop().call_later(100, released.set)
    assert await asyncio.to_thread(released.wait, 60)


async def test_the_clock_waits_for_a_real_stream(sim, ctx):
    sim.put("/x", b"abc")
    out = gpu.GpuArray(blank(3))
    with gpu.Stream() as stream:
        stream.hold()
        threading.Timer(0.03, stream.release).start()
        await ctx.read("/x", out, after=stream, timeout=0.001)
    assert same(out.get(), b"abc")


async def test_a_running_loop_is_taken_over_and_given_back_with_its_timers():
    loop = asyncio.get_running_loop()
    sooner, later = loop.call_later(1000, int), loop.call_later(5000, int)
    with Simulator():
        assert sooner.when() == pytest.approx(1000, abs=1)
        await asyncio.sleep(2000)
    assert loop.time() == pytest.approx(time.monotonic(), abs=1)
    assert later.when() - loop.time() == pytest.approx(3000, abs=1)
    assert asyncio.BaseEventLoop.run_forever.__name__ == "run_forever"


@pytest.mark.parametrize("how", ["uvloop", "blocking", "real_time", "other thread"])
def test_elsewhere_time_is_real(how):
    async def main():
        async with gpuio.Context() as ctx:
            await ctx.read("/x", out)

    def blocking():
        with gpuio.Context() as ctx:
            ctx.read("/x", out)

    out, began = blank(3), time.monotonic()
    with Simulator(real_time=how == "real_time") as sim:
        sim.target("/", latency=0.02, bandwidth=100)
        sim.put("/x", b"abc")
        thread = threading.Thread(target=lambda: asyncio.run(main()))
        {
            "uvloop": lambda: gpuio.run(main()),
            "blocking": blocking,
            "real_time": lambda: asyncio.run(main()),
            "other thread": lambda: (thread.start(), thread.join()),
        }[how]()
    (request,) = sim.requests
    assert began <= request.queued_at <= request.done_at - 0.05 <= time.monotonic()
    assert (bytes(out), sim.time()) == (b"abc", 0)


async def test_a_blocking_context_works_beside_a_virtual_loop(sim):
    sim.put("/x", b"abc")
    with gpuio.Context() as ctx:
        assert ctx.read("/x", blank(3)) == 3
        async with asyncio.timeout(1e-6):
            assert await asyncio.to_thread(ctx.read, "/x", blank(3)) == 3


def chaos(seed):
    """The story of a run with several targets, contexts, and kinds of fault."""

    async def client(ctx, dice):
        out = blank(6 * MiB)
        for _ in range(15):
            source, size = f"/{dice.choice('abc')}/x", dice.choice([1, 64 * KiB, 6 * MiB])
            call = dice.choice([ctx.read, ctx.read, ctx.write])
            priority, timeout = dice.choice(list(gpuio.Priority)), dice.choice([None, 0.05, 1])
            request = call(source, out[:size], 0, priority=priority, timeout=timeout)
            await asyncio.gather(request, asyncio.sleep(0.01), return_exceptions=True)

    async def main():
        async with gpuio.Context() as one, gpuio.Context() as two, asyncio.TaskGroup() as group:
            for number in range(8):
                group.create_task(client([one, two][number % 2], random.Random(number)))

    with Simulator(seed=seed) as sim:
        for folder in "abc":
            sim.target(f"/{folder}", bandwidth="200MB", jitter=0.01, queue_depth=2)
            sim.put(f"/{folder}/x", size=6 * MiB)
        sim.fail(probability=0.1)
        sim.delay("/a", 0.1, probability=0.3)
        sim.stall("/b", 0.2, probability=0.1)
        sim.disconnect("/c", 0.05, probability=0.1, count=None)
        asyncio.run(main())
    return repr([request._replace(id=0) for request in sim.requests])


def test_a_seed_replays_exactly_also_in_another_process():
    story = chaos(7)
    assert all(word in story for word in ("'done'", "DeadlineError", "ConnectionReset"))
    assert story == chaos(7) != chaos(8)
    program = "from tests.testing.test_time import chaos; print(chaos(7))"
    assert run_python(program, PYTHONHASHSEED=str(os.getpid())) == story


async def test_a_context_that_has_had_real_alarms_forgets_them(ctx, path):
    async with ctx.open(path) as handle:
        handle.read(blank(5 * MiB), timeout=1000)
    with Simulator() as sim:
        sim.stall()
        request = ctx.stat("/")
        await asyncio.gather(ctx.aclose(), request, return_exceptions=True)
    # The first check comes after 7.5 s. It takes 30 s to see no progress, and 30 more to give up.
    assert sim.time() == 67.5


async def test_a_new_queue_depth_holds_for_open_handles_too(sim, ctx):
    sim.put("/x", b"1")
    async with ctx.open("/x") as handle:
        for depth in (1, 8, 2):
            sim.target("/", latency=1, bandwidth=math.inf, queue_depth=depth)
            began = ctx.time()
            await asyncio.gather(*(handle.read(blank(1)) for _ in range(16)))
            assert ctx.time() - began == 16 / depth


def test_the_work_for_a_request_does_not_grow_with_the_depth_or_the_faults():
    def calls_for_each(count):
        async def main():
            async with gpuio.Context() as ctx:
                for handle in [await ctx.open(f"/{number}") for number in range(count)]:
                    handle.read(blank(1))

        with Simulator() as sim, cProfile.Profile() as profile:
            sim.target("/", jitter=1, queue_depth=count)
            for number in range(count):
                sim.put(f"/{number}", b"1")
                sim.delay(f"/{number}", 1)
            asyncio.run(main())
        return pstats.Stats(profile).total_calls / count

    assert calls_for_each(800) < 1.2 * calls_for_each(80)
