"""Cancels, deadlines, completions, closes and truncations, in seeded orders."""

import asyncio
import contextlib
import functools
import os
import random
import threading

import numpy as np
import pytest

import gpuio
from gpuio.testing import FakeGpuBuffer, Simulator
from gpuio.transports import copy_out
from tests.gpu import GpuArray, fetch
from tests.support import KiB, MiB, blank, same, threads_and_descriptors, until

AT_ONCE = 500
ROW_BYTES = 256


def snapshot(out):
    if isinstance(out, GpuArray):
        return copy_out(0, out.__cuda_array_interface__["data"][0], ROW_BYTES)
    return bytes(out)


async def race(read_many, content, dice, out, abandoned):
    """Make one read, and disturb it. Return what the buffer held when the await ended."""
    offset = dice.randrange(content.size - ROW_BYTES)
    timeout = dice.choice([None, None, 0, 1e-4, 2e-3])
    priority = dice.choice(list(gpuio.Priority))
    request = read_many([out], [offset], timeout=timeout, priority=priority)
    task, cancelled = asyncio.current_task(), []
    misfortune = dice.choice([request.cancel, task.cancel, lambda: request.promote("urgent"), bool])
    timer = asyncio.get_running_loop().call_later(
        dice.uniform(0, 0.004), lambda: cancelled.append(misfortune())
    )
    try:
        await request
    except asyncio.CancelledError:
        assert any(cancelled) or abandoned
    except gpuio.DeadlineError:
        assert timeout is not None and not any(cancelled)
    else:
        assert not any(cancelled) and same(snapshot(out), content[offset:][:ROW_BYTES])
    timer.cancel()
    assert request.done()
    return snapshot(out)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("races", [10_000, pytest.param(100_000, marks=pytest.mark.scale)])
def test_no_race_writes_late_swallows_a_cancel_or_leaks(path, content, races):
    async def batch(dice, put):
        outs, abandoned = put(blank(AT_ONCE, ROW_BYTES)), []
        ctx = gpuio.Context(threads=2, engine="native")
        with contextlib.suppress(KeyError, gpuio.DeadlineError):
            async with ctx, ctx.open(path) as handle:
                ways = [functools.partial(ctx.read_many, path), handle.read_many]
                tasks = [
                    asyncio.create_task(race(ways[row % 2], content, dice, outs[row], abandoned))
                    for row in range(AT_ONCE)
                ]
                await asyncio.sleep(dice.choice([0, 0, 0.002, 0.02]))
                ending = dice.choice(["wait", "leave", "raise"])
                if ending == "wait":
                    await asyncio.wait(tasks)
                if ending == "raise":
                    abandoned.append(True)
                    raise KeyError
        assert b"".join(await asyncio.gather(*tasks)) == fetch(outs).tobytes()
        assert ctx.stats()["memory"]["staging_bytes"] == 0  # A slot in use would keep it.

    async def main():
        dice = random.Random(0)
        await batch(dice, GpuArray)
        before = threads_and_descriptors()
        for number in range(races // AT_ONCE):
            await batch(dice, np.array if number % 10 else GpuArray)
        await until(lambda: np.all(np.less_equal(threads_and_descriptors(), before)))

    gpuio.run(main())


@pytest.mark.parametrize("seed", range(30))
def test_nor_does_a_race_among_faults_whose_seed_replays(seed):
    """In the simulator, with requests of many slices, which stall, fail and preempt each other."""
    dice, ends = random.Random(seed), {}

    async def client(read, out):
        await asyncio.sleep(dice.uniform(0, 0.5))
        offset, priority = dice.randrange(MiB), dice.choice(list(gpuio.Priority))
        try:
            request = read(out, offset, priority=priority, timeout=dice.choice([None, 0.05, 0.5]))
        except RuntimeError:  # The context is closed.
            return
        task, cancelled = asyncio.current_task(), []
        fate = dice.choice([request.cancel, task.cancel, lambda: request.promote("urgent"), bool])
        loop.call_later(dice.expovariate(3), lambda: cancelled.append(fate()))
        try:
            await request
        except gpuio.StalledError:
            return
        except (OSError, asyncio.CancelledError) as error:
            assert not any(cancelled) or isinstance(error, asyncio.CancelledError)
        else:
            assert not any(cancelled) and same(out.get(), sim.get("/x", offset, out.size))
        ends[out] = out.get()

    async def main():
        ctx = gpuio.Context(stall_timeout=1)
        with contextlib.suppress(KeyError, OSError, gpuio.StalledError):
            async with ctx, ctx.open("/x") as handle:
                for number in range(40):
                    read = dice.choice([functools.partial(ctx.read, "/x"), handle.read])
                    out = FakeGpuBuffer(dice.choice([1, 64 * KiB, 5 * MiB]) if number else 33 * MiB)
                    tasks.append(asyncio.create_task(client(read, out)))
                await asyncio.sleep(dice.uniform(0.3, 2))
                if seed % 2:
                    raise KeyError
        for end in await asyncio.gather(*tasks, return_exceptions=True):
            assert not isinstance(end, Exception), end
        await asyncio.sleep(100)
        assert all(np.array_equal(out.get(), then) for out, then in ends.items())
        assert (ctx.stats()["queue_depth"], ctx.stats()["stalled"]) == (0, [])

    with Simulator(seed=seed) as sim, asyncio.Runner() as runner:
        sim.target("/", bandwidth="100MB", jitter=0.02, queue_depth=dice.choice([1, 4, 32]))
        sim.put("/x", size="1GB")
        sim.fail(at=2 * MiB, probability=0.1)
        sim.delay(None, 0.3, probability=0.1)
        sim.stall(None, dice.choice([0.2, 3]), probability=0.05)
        sim.disconnect(None, 0.1, at=3 * MiB, probability=0.05)
        loop, tasks = runner.get_loop(), []
        runner.run(main())


async def test_every_reference_may_be_dropped_in_flight(way, path, content):
    async with way.context() as ctx:
        for _ in range(20):
            ctx.read(way.uri(path), way.put(blank(content.size)))
        await ctx.read(way.uri(path), out := way.put(blank(KiB)))
    assert same(fetch(out), content[:KiB])
    assert ctx.stats()["bytes"] == 20 * content.size + KiB


@pytest.mark.parametrize("fate", ["replaced", "deleted"])
async def test_a_file_that_loses_its_name_during_a_read_gives_its_old_bytes(way, tmp_path, fate):
    path, out = tmp_path / "x", way.put(blank(64 * MiB))
    path.write_bytes(b"\1" * 64 * MiB)
    async with way.context(threads=1) as ctx:
        request = ctx.read(way.uri(path), out)
        while request.state == "queued":
            await asyncio.sleep(0)
        await (ctx.write(path, b"new") if fate == "replaced" else ctx.remove(path))
    assert np.all(fetch(out) == 1)


async def test_a_file_that_is_truncated_again_and_again_never_crashes_a_read(tmp_path):
    path, size, stop = tmp_path / "x", 64 * MiB, threading.Event()
    path.touch()

    def resize():
        while not stop.wait(0.002):
            os.truncate(path, 0)
            os.truncate(path, size)

    whole, rows = GpuArray(blank(size)), blank(4096, 512)
    resizing = asyncio.create_task(asyncio.to_thread(resize))
    ends = []
    async with gpuio.Context() as ctx:
        for _ in range(30):
            ends += await asyncio.gather(
                ctx.read(path, whole),
                ctx.read_many(path, rows, np.arange(4096) * 16 * KiB),
                return_exceptions=True,
            )
    stop.set()
    await resizing
    assert {type(end) for end in ends} <= {int, gpuio.ShortReadError}
