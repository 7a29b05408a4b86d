"""A failed sync sticks to the open file, on every transport."""

import asyncio
import errno
import os
import threading
import types

import numpy as np
import pytest

import gpuio
from tests.support import LONG_S, pass_deadlines, until


@pytest.fixture(params=["local", "remote", "simulated"])
def failing_once(request, server, tmp_path, monkeypatch):
    """A file of eight bytes. As in Linux, only the first sync reports that the disk is full."""
    if request.param == "simulated":
        sim = request.getfixturevalue("sim")
        sim.put("/data/x", bytes(8))
        sim.fail(code=errno.ENOSPC, on="sync", count=1)
        return "/data/x"
    errors = [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))]

    def fsync(_):
        if errors:
            raise errors.pop()

    (tmp_path / "x").write_bytes(bytes(8))
    monkeypatch.setattr(os, "fsync", fsync)
    return f"{server.url}/x" if request.param == "remote" else tmp_path / "x"


async def errno_of(request):
    with pytest.raises(OSError) as caught:
        await request
    return caught.value.errno


async def test_after_a_failed_sync_an_array_s_sync_and_close_fail_too(ctx, failing_once):
    data = await ctx.array(failing_once, 8, np.uint8, mode="r+")
    await data.store(0, 1)
    for call in (data.sync, data.sync, data.aclose):
        assert await errno_of(call()) == errno.ENOSPC


@pytest.mark.parametrize("mode", ["r+", "w"])
async def test_after_a_failed_sync_a_handle_s_durable_writes_and_close_fail_too(
    ctx, failing_once, mode
):
    handle = await ctx.open(failing_once, mode)
    assert await errno_of(handle.write(b"1", durable=True)) == errno.ENOSPC
    with pytest.raises(OSError, match="An earlier sync failed"):
        await handle.write(b"2", 1, durable=True)
    assert await errno_of(handle.aclose()) == errno.ENOSPC
    assert (await ctx.stat(failing_once)).size == 8
    assert await ctx.write(failing_once, b"12", 0, durable=True) == 2


@pytest.fixture
def held(monkeypatch):
    """The first fsync hangs until `release`, and then raises `error`, if there is one."""
    go_on = threading.Event()
    state = types.SimpleNamespace(calls=0, error=None, release=go_on.set)

    def fsync(_):
        state.calls += 1
        if state.calls == 1 and go_on.wait(20) and state.error:
            raise state.error

    monkeypatch.setattr(os, "fsync", fsync)
    yield state
    go_on.set()


async def behind_a_held_sync(handle, held, count):
    """A durable write whose sync hangs, and so many more whose bytes have been written since."""
    first = handle.write(b"1", durable=True)
    await until(lambda: held.calls)
    others = [handle.write(b"2", at, durable=True) for at in range(count)]
    await until(lambda: all(request.transferred for request in others))
    await handle.write(b"3")
    return first, others


@pytest.mark.parametrize("remotely", [False, True])
async def test_a_sync_that_overlaps_a_failing_one_fails_too(ctx, server, path, held, remotely):
    handle = await ctx.open(f"{server.url}/{path.name}" if remotely else path, "r+")
    first, others = await behind_a_held_sync(handle, held, 3)
    held.error = OSError(errno.EIO, os.strerror(errno.EIO))
    held.release()
    for request in (first, *others, handle.aclose()):
        assert await errno_of(request) == errno.EIO


async def test_the_writes_that_end_during_a_sync_share_the_next_one(ctx, path, held):
    async with ctx.open(path, "r+") as handle:
        first, others = await behind_a_held_sync(handle, held, 20)
        held.release()
        await asyncio.gather(first, *others)
    assert held.calls == 2


async def test_a_request_that_waits_for_another_s_sync_can_be_cancelled(ctx, path, held):
    async with ctx.open(path, "r+") as handle:
        first, (cancelled, other) = await behind_a_held_sync(handle, held, 2)
        cancelled.cancel()
        await until(cancelled.cancelled)
        held.release()
        assert await asyncio.gather(first, other) == [1, 1]


@pytest.mark.parametrize("fails", [False, True])
async def test_a_remote_sync_that_missed_its_deadline_counts_only_if_it_failed(
    ctx, server, path, held, fails
):
    handle = await ctx.open(f"{server.url}/{path.name}", "r+")
    late = handle.write(b"", durable=True, timeout=LONG_S)
    await until(lambda: held.calls)
    pass_deadlines(ctx, server.ctx)
    with pytest.raises(gpuio.DeadlineError):
        await late
    held.error = OSError(errno.EIO, os.strerror(errno.EIO)) if fails else None
    held.release()
    ends = [*await asyncio.gather(handle.write(b"1", durable=True), return_exceptions=True)]
    ends += await asyncio.gather(handle.aclose(), return_exceptions=True)
    assert [isinstance(end, OSError) for end in ends] == [fails, fails]
