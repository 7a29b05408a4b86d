"""Cancels, deadlines, completions, closes and truncations, in seeded orders."""

import asyncio
import contextlib
import os
import random
import threading

import numpy as np
import pytest

import gpuio
from tests.gpu import GpuArray, fetch
from tests.support import KiB, MiB, blank, same, threads_and_descriptors, until

RACES = 100_000
AT_ONCE = 500


async def race(ctx, path, content, dice, out):
    """One read and its misfortune. Gives what the buffer held when the await ended."""
    offset = dice.randrange(content.size - out.size)
    timeout = dice.choice([None, None, 0, 1e-4, 2e-3])
    priority = dice.choice(list(gpuio.Priority))
    request = ctx.read_many(path, [out], [offset], timeout=timeout, priority=priority)
    task, cancelled = asyncio.current_task(), []
    misfortune = dice.choice([request.cancel, task.cancel, lambda: request.promote("urgent"), bool])
    timer = asyncio.get_running_loop().call_later(
        dice.uniform(0, 0.004), lambda: cancelled.append(misfortune())
    )
    try:
        await request
    except asyncio.CancelledError:
        assert any(cancelled)
    except gpuio.DeadlineError:
        assert timeout is not None and not any(cancelled)
    else:
        assert not any(cancelled) and same(out, content[offset:][: out.size])
    timer.cancel()
    assert request.done()
    return bytes(out)


@pytest.mark.timeout(300)
def test_no_race_writes_late_swallows_a_cancel_or_leaks(path, content):
    async def batch(dice):
        outs = blank(AT_ONCE, 256)
        with contextlib.suppress(KeyError, gpuio.DeadlineError):
            async with gpuio.Context(threads=2) as ctx:
                tasks = [asyncio.create_task(race(ctx, path, content, dice, out)) for out in outs]
                await asyncio.sleep(dice.choice([0, 0.002, 0.02]))
                if dice.random() < 0.5:
                    await asyncio.wait(tasks)
        assert b"".join(await asyncio.gather(*tasks)) == outs.tobytes()

    async def main():
        dice = random.Random(0)
        await batch(dice)
        before = threads_and_descriptors()
        for _ in range(RACES // AT_ONCE):
            await batch(dice)
        await until(lambda: np.all(np.less_equal(threads_and_descriptors(), before)))

    gpuio.run(main())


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
