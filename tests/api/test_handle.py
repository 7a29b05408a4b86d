"""`Handle`: its requests, and how it is closed."""

import asyncio
import concurrent.futures
import errno
import io
import os

import numpy as np
import pytest

import gpuio
from gpuio._core import OpenFile
from gpuio.transports.local import LocalTransport
from tests.gpu import GpuArray, Stream, fetch, pinned
from tests.support import LONG_S, KiB, MiB, blank, evict, same, set_stall_timeout, until


async def test_a_handle_stays_on_its_version_and_a_name_does_not(ctx, path, content):
    async with ctx.open(path) as handle:
        await ctx.write(path, b"new")
        await handle.read(old := blank(MiB), 5)
        await ctx.read(path, new := bytearray(3))
        assert (await handle.stat()).size == content.size
    assert same(old, content[5:][:MiB]) and new == b"new"


async def test_a_replacement_can_be_read_before_it_has_its_name(way, path, content):
    out = way.put(blank(5000))
    async with way.context() as ctx, ctx.open(way.uri(path), "w") as handle:
        await handle.write(way.put(content[7:5007]))
        await handle.read(out)
        assert path.stat().st_size == content.size
    assert same(fetch(out), content[7:5007])


@pytest.mark.parametrize("cached", [True, False])
async def test_many_tasks_read_small_blocks_on_one_handle(way, path, content, cached):
    offsets = np.random.default_rng(0).integers(0, content.size - 4 * KiB, 600)
    out = way.put(blank(600, 4 * KiB))
    if not cached:
        evict(path)

    async def task(first):
        for row in range(first, 600, 30):
            assert await handle.read(out[row], offsets[row], timeout=60) == 4 * KiB

    async with way.context() as ctx, ctx.open(way.uri(path)) as handle:
        await asyncio.gather(*map(task, range(30)))
        with pytest.raises(gpuio.ShortReadError):
            await handle.read(way.put(blank(10)), content.size - 5)
        with pytest.raises(gpuio.DeadlineError):
            await handle.read(out[0], timeout=0)
        assert ctx.stats()["bytes"] == 600 * 4 * KiB + 5
    assert same(fetch(out), content[offsets[:, None] + np.arange(4 * KiB)])


async def test_a_small_cached_read_on_a_handle_keeps_every_guarantee(ctx, path, content, cuda):
    out, earlier = GpuArray(blank(KiB)), pinned(blank(KiB))
    async with ctx.open(path) as handle:
        await handle.read(out)
        with Stream() as stream:
            stream.hold()
            stream.upload(out, earlier)
            request = handle.read(out, 7, after=stream)
            await ctx.stat(path)
        await request
        assert same(out.get(), content[7:][:KiB])

        cuda.lag_us = 30_000
        request = handle.read(out, 9)
        assert request.cancel() and not request.done()
        with pytest.raises(asyncio.CancelledError):
            await request
        cuda.lag_us, at_the_end = 0, out.get()
        assert any(same(at_the_end, content[at:][:KiB]) for at in (7, 9))
        await asyncio.sleep(0.05)
        assert same(out.get(), at_the_end)


async def test_an_update_reads_and_patches_but_creates_nothing(ctx, path, content):
    async with ctx.open(path, "r+", durable=True) as handle:
        await handle.write(b"ab", 1)
        await handle.write_many([b"c", b"d"], [4, 3], durable=True)
        await handle.read_many([head := bytearray(5)], [0])
    assert head == bytes(content[:1]) + b"abdc"
    assert path.stat().st_size == content.size
    with pytest.raises(FileNotFoundError):
        await ctx.open(path.with_name("missing"), "r+")


async def test_a_replacement_takes_the_name_only_on_a_clean_exit(ctx, path, content):
    with pytest.raises(KeyError):
        async with ctx.open(path, "w") as handle:
            await handle.write(b"lost")
            raise KeyError
    async with ctx.open(path, "w", durable=True) as handle:
        await handle.write(b"tail", 6)
        handle.write(b"head")
        assert same(path.read_bytes(), content)
    assert path.read_bytes() == b"head\0\0tail"
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("mode", ["w", "r+"])
@pytest.mark.parametrize("failed_already", [True, False])
async def test_a_write_that_failed_unretrieved_is_raised_by_the_exit_and_keeps_the_old_file(
    ctx, path, content, limit_file_size, failed_already, mode
):
    limit_file_size(MiB)
    with pytest.raises(OSError) as caught:
        async with ctx.open(path, mode) as handle:
            request = handle.write(content)
            await until(lambda: request.done() or not failed_already)
    assert caught.value.errno == errno.EFBIG
    assert same(path.read_bytes(), content)


@pytest.mark.parametrize("failure", ["error", "deadline", "cancel", "argument"])
async def test_a_replacement_keeps_the_old_file_even_if_its_failed_write_was_retrieved(
    ctx, path, content, limit_file_size, failure
):
    async def second_write():
        if failure == "error":
            await handle.write(b"tail", 20 * MiB)
        elif failure == "deadline":
            await handle.write(b"tail", 4, timeout=0)
        elif failure == "argument":
            await handle.write(content[::2], 4)
        else:
            # It goes past the limit, so it cannot be complete by the time that it is cancelled.
            (request := handle.write(content, 5 * MiB)).cancel()
            await request

    limit_file_size(10 * MiB)
    expected = {"error": OSError, "deadline": gpuio.DeadlineError}.get(failure, ValueError)
    with pytest.raises(expected, match="not replaced"):
        async with ctx.open(path, "w") as handle:
            ends = await asyncio.gather(
                handle.write(b"head"), second_write(), return_exceptions=True
            )
            assert ends[0] == 4 and isinstance(ends[1], BaseException)
            await handle.write(b"more", 8)
    assert same(path.read_bytes(), content)
    assert os.listdir(path.parent) == [path.name]


async def test_a_write_that_came_before_the_open_had_ended_keeps_the_old_file(
    ctx, path, content, monkeypatch
):
    located = concurrent.futures.Future()
    monkeypatch.setattr(LocalTransport, "locate", lambda *_: located)
    handle = ctx.open(path, "w")
    with pytest.raises(ValueError, match="not open yet"):
        handle.write(b"new")
    located.set_result("disk")
    with pytest.raises(ValueError, match="not replaced"):
        async with handle:
            pass
    assert path.read_bytes() == content.tobytes()


def test_a_blocking_replacement_with_a_write_that_failed_keeps_the_old_file(path, content):
    with gpuio.Context() as ctx:
        handle = ctx.open(path, "w")
        with pytest.raises(gpuio.DeadlineError):
            handle.write(b"new", timeout=0)
        with pytest.raises(gpuio.DeadlineError, match="not replaced"):
            handle.close()
    assert same(path.read_bytes(), content)


def test_leaving_a_blocking_context_names_a_replacement_that_was_never_closed(path):
    with gpuio.Context() as ctx:
        ctx.open(path, "w")  # Nothing was written, so nothing is lost.
        ctx.open(path, "r+").write(b"kept")
    with pytest.raises(RuntimeError, match=r"data\.bin was not replaced"), gpuio.Context() as ctx:
        ctx.open(path, "w").write(b"lost")
    assert path.read_bytes()[:4] == b"kept"


async def test_a_replacement_that_was_never_left_is_discarded_and_named(path, content):
    with pytest.raises(RuntimeError, match=r"data\.bin was not replaced.*never closed"):
        async with gpuio.Context() as ctx:
            handle = await ctx.open(path, "w")
            await handle.write(b"lost")
    assert handle.closed
    with pytest.raises(RuntimeError, match="was not replaced"):
        await handle.aclose()
    assert same(path.read_bytes(), content)


async def test_an_open_that_failed_unretrieved_is_raised_by_the_context(tmp_path):
    with pytest.raises(FileNotFoundError):
        async with gpuio.Context() as ctx:
            ctx.open(tmp_path / "missing")


async def test_a_second_close_waits_for_the_first(ctx, path):
    handle = await ctx.open(path, "w", durable=True)
    await handle.write(b"new")
    first = asyncio.create_task(handle.aclose())
    await asyncio.sleep(0)
    await handle.aclose()
    assert path.read_bytes() == b"new"
    await first


def test_a_request_that_races_a_close_is_refused_or_waited_for(path, monkeypatch):
    class ClosesWhenRead:
        def __index__(self):
            handle.close()
            return 0

    with gpuio.Context() as ctx:
        handle = ctx.open(path, "w")
        # It is as if the handle's own check had passed just before the close.
        monkeypatch.setattr(type(handle._file), "file", handle._file.file)
        with pytest.raises(ValueError, match="the handle is closed"):
            handle.write(b"late", ClosesWhenRead())
    assert path.read_bytes() == b""


async def test_leaving_thousands_of_handles_does_not_scan_every_request(ctx, device, monkeypatch):
    async def use(number):
        async with ctx.open(f"manual://{number}/x", "r+") as handle:
            handle.write(b"x")

    scans = []
    set_stall_timeout(ctx, LONG_S)  # The periodic check for stalls does scan them.
    monkeypatch.setattr(ctx._dispatcher.stats, "activity", scans.append)
    uses = asyncio.gather(*map(use, range(3000)))
    await until(lambda: len(device.in_flight) == 3000)
    while device.in_flight:
        device.finish(-1)
    await uses
    assert (scans, device.open_files) == ([], 0)


async def test_leaving_a_handle_waits_for_a_stream_however_long_it_takes(path, cuda):
    def release():
        set_stall_timeout(ctx, 30)  # The write and the close then need threads, which may be slow.
        stream.release()

    data = GpuArray(blank(3))
    async with gpuio.Context(stall_timeout=0.05) as ctx:
        with Stream() as stream:
            stream.hold()
            async with ctx.open(path, "w") as handle:
                asyncio.get_running_loop().call_later(0.3, release)
                handle.write(data, after=stream)
    assert same(path.read_bytes(), blank(3))


async def test_misuse_of_a_handle_says_what_to_do(ctx, path):
    with pytest.raises(ValueError, match=r"use r, r\+, w"):
        ctx.open(path, "a")
    handle = ctx.open(path)
    with pytest.raises(TypeError, match="async with"), handle:
        pass
    async with handle:
        with pytest.raises(io.UnsupportedOperation, match=r'"r\+"'):
            handle.write(b"x")
    with pytest.raises(ValueError, match=r"data\.bin: the handle is closed"):
        handle.read(blank(1))


async def test_leaving_a_handle_waits_for_its_requests(ctx, device):
    handle = await ctx.open("manual://a/x")
    request = handle.read(blank(1))
    closing = asyncio.create_task(handle.aclose())
    await asyncio.sleep(0.01)
    assert device.open_files == 1
    device.finish()
    await closing
    assert (request.result(), device.open_files) == (1, 0)


async def test_a_stalled_handle_is_left_at_once_and_closed_when_it_answers(device):
    async with gpuio.Context(stall_timeout=0.02) as ctx:
        with pytest.raises(gpuio.StalledError):
            async with ctx.open("manual://a/x") as handle:
                await handle.read(blank(1), timeout=0.1)
        assert device.open_files == 1
        device.finish()
        await until(lambda: device.open_files == 0)


def test_a_handle_of_a_blocking_context_blocks(path):
    with gpuio.Context() as ctx:
        with ctx.open(path, "w") as handle:
            assert handle.write(b"abc") == 3
            handle.write(b"def", 3, wait=False)
        with ctx.open(path) as handle:
            assert handle.read(out := bytearray(9), partial=True) == 6
    assert out == b"abcdef\0\0\0"


async def test_a_handle_and_a_stream_close_their_files_in_the_class_of_the_opening(ctx, path):
    with ctx.trace() as trace:
        async with ctx.open(path, priority="urgent"):
            pass
        async for _ in ctx.stream(path, device="cpu", priority="background"):
            pass
    closes = [record.priority for record in trace.requests if record.verb == "close"]
    assert closes == [gpuio.Priority.URGENT, gpuio.Priority.BACKGROUND]


async def test_a_context_closes_many_handles_over_several_turns(tmp_path, path):
    """The last one is closed by the application meanwhile, and so keeps what it has written."""
    async with gpuio.Context() as ctx:
        handles = [await ctx.open(path) for _ in range(100)]
        last = await ctx.open(tmp_path / "new", "w")
        await last.write(b"whole")

        async def close_last():
            while not handles[0].closed:
                await asyncio.sleep(0)
            was_open = not last.closed
            await last.aclose()
            return was_open

        closing = asyncio.create_task(close_last())
    assert await closing and all(handle.closed for handle in handles)
    assert (tmp_path / "new").read_bytes() == b"whole"


@pytest.mark.parametrize("during", ["the wait for requests", "the closing of other handles"])
async def test_a_closing_context_waits_for_a_close_that_the_application_begins_meanwhile(
    tmp_path, path, monkeypatch, during
):
    sync_and_commit = OpenFile._sync_and_commit

    async def commit_slowly(self, op, file):
        if self.source.text.endswith("new"):
            await op.sleep_until(op.core.clock() + 0.2)
        await sync_and_commit(self, op, file)

    monkeypatch.setattr(OpenFile, "_sync_and_commit", commit_slowly)
    async with gpuio.Context() as ctx:
        handles = [await ctx.open(path) for _ in range(100)]
        last = await ctx.open(tmp_path / "new", "w")
        await last.write(b"whole")

        async def close_last():
            while during == "the closing of other handles" and not handles[0].closed:
                await asyncio.sleep(0)
            await last.aclose()

        ctx.read(path, blank(MiB))
        closing = asyncio.create_task(close_last())
    assert (tmp_path / "new").read_bytes() == b"whole"
    await closing
