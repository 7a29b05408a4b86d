"""Small reads of cached bytes, by the hundred, and what may befall them."""

import asyncio
import contextlib
import errno
import functools
import random
import sys
import weakref

import pytest

import gpuio
from gpuio._core import open_limit
from gpuio.device import DeviceResources
from gpuio.transports.engine._pools import PACED_REPORTS, WorkerPools
from gpuio.transports.local._file import LocalFile
from tests.gpu import GpuArray, Stream, fetch, pinned
from tests.support import (
    LONG_S,
    KiB,
    blank,
    evict,
    is_open,
    pass_deadlines,
    run_python,
    same,
    set_stall_timeout,
    threads_and_descriptors,
    until,
    wait_until,
)


@pytest.fixture
async def ctx(path):
    """A context that already knows the file's disk, and the route to the GPU."""
    async with gpuio.Context() as context:
        await context.read(path, GpuArray(blank(KiB)))
        yield context


def hits(ctx):
    return ctx.stats()["cache"]["hits"]


def work_on_the_gpu(cuda):
    return cuda.copies + cuda.launches


def in_flight(ctx):
    return sum(len(op.scheduled.slices) for op in ctx._dispatcher.live if op.scheduled)


@pytest.mark.parametrize("put", [GpuArray, bytearray])
async def test_each_gets_the_file_that_has_the_name_and_leaves_it_closed(ctx, path, content, put):
    outs = [put(blank(KiB)) for _ in range(300)]
    await asyncio.gather(*(ctx.read(path, out, at) for at, out in enumerate(outs)))
    assert all(same(fetch(out), content[at:][:KiB]) for at, out in enumerate(outs))
    assert hits(ctx) == (300 if put is bytearray else 0) and not is_open(path)

    await ctx.write(path, content[5000:][: 2 * KiB])
    await ctx.read(path, outs[0], KiB)
    assert same(fetch(outs[0]), content[5000 + KiB :][:KiB])
    with pytest.raises(gpuio.ShortReadError):
        await ctx.read(path, outs[0], KiB + 1)
    assert await ctx.read(path, outs[0], KiB + 1, partial=True) == KiB - 1
    evict(path)
    await ctx.read(path, outs[0])
    assert same(fetch(outs[0]), content[5000:][:KiB]) and not is_open(path)
    path.unlink()
    with pytest.raises(FileNotFoundError):
        await ctx.read(path, outs[0])


async def test_one_follows_its_stream(ctx, path, content):
    out, earlier = GpuArray(blank(KiB)), pinned(blank(KiB))
    with Stream() as stream:
        stream.hold()
        stream.upload(out, earlier)
        request = ctx.read(path, out, 7, after=stream)
        await ctx.stat(path)
    await request
    assert same(out.get(), content[7:][:KiB]) and not is_open(path)


@pytest.mark.parametrize("how", ["cancel", "deadline", "delete"])
async def test_one_in_flight_ends_as_any_request_does(ctx, path, content, cuda, how):
    out, cuda.lag_us, cuda.paused = GpuArray(blank(KiB)), 200_000, 1
    request = ctx.read(path, out, 9, timeout=LONG_S if how == "deadline" else None)
    assert in_flight(ctx) == 1 and not request.done()
    if how == "delete":
        path.unlink()
    elif how == "cancel":
        request.cancel()
    else:
        await asyncio.sleep(0.05)
        pass_deadlines(ctx)
    cuda.paused = 0
    await asyncio.gather(request, return_exceptions=True)
    cuda.lag_us = 0
    assert request.state == {"cancel": "cancelled", "deadline": "failed", "delete": "done"}[how]
    assert how != "deadline" or isinstance(request.exception(), gpuio.DeadlineError)
    at_the_end = out.get()
    assert same(at_the_end, content[9:][:KiB]) or (how != "delete" and same(at_the_end, blank(KiB)))
    await asyncio.sleep(0.25)
    assert same(out.get(), at_the_end)
    await until(lambda: not is_open(path))


@pytest.mark.parametrize("how", ["priority", "deadline", "promote"])
@pytest.mark.parametrize("count", [100, 200])
async def test_a_flood_is_stopped_for_one_that_outranks_it(
    ctx, path, content, cuda, monkeypatch, how, count
):
    """Reads that a worker has taken go on, so the order of their ends would show nothing."""
    outs, stopped, stop = [GpuArray(blank(KiB)) for _ in range(count + 1)], set(), LocalFile.stop

    def note(file, slice_):
        stopped.add(slice_.transfer.offset)
        stop(file, slice_)

    monkeypatch.setattr(LocalFile, "stop", note)
    async with ctx.open(path) as handle:
        await handle.read(outs[0])
        cuda.lag_us = 100_000
        flood = [handle.read(outs[at], at, priority="background") for at in range(count)]
        started = {at for at, request in enumerate(flood) if request.state == "running"}
        assert started and not stopped
        priority = "urgent" if how == "priority" else "background"
        last = handle.read(
            outs[count], count, priority=priority, timeout=100 if how == "deadline" else None
        )
        if how == "promote":
            last.promote("urgent")
        assert max(started) in stopped
        cuda.lag_us = 0
    assert all(same(out.get(), content[at:][:KiB]) for at, out in enumerate(outs))


async def test_those_that_are_cancelled_before_their_turn_are_never_read(path, cuda):
    outs = [GpuArray(blank(KiB)) for _ in range(30)]
    async with gpuio.Context(threads=2) as ctx, ctx.open(path) as handle:
        await handle.read(GpuArray(blank(KiB)))
        started, cuda.paused, requests = work_on_the_gpu(cuda), 1, []
        for out in outs:  # They go one by one, until every worker is busy.
            requests.append(handle.read(out))
            await until(lambda: work_on_the_gpu(cuda) > started)
            await asyncio.sleep(0.01)
        assert in_flight(ctx) == len(outs)
        requests[-1].cancel()
        cuda.paused = 0
        await asyncio.gather(*requests, return_exceptions=True)
    assert same(outs[-1].get(), blank(KiB))


@pytest.mark.parametrize("change", ["delete", "replace"])
@pytest.mark.parametrize("why", ["outranked", "promoted"])
async def test_one_that_is_stopped_stays_on_its_file(path, content, cuda, why, change):
    outs, new = [GpuArray(blank(KiB)) for _ in range(31)], path.with_name("new")
    new.write_bytes(bytes(KiB))
    async with gpuio.Context(threads=2) as ctx, ctx.open(path) as handle:
        await ctx.read(path, outs[0], 1)
        cuda.lag_us, requests = 1_000_000, []
        for out in outs[1:]:  # They go one by one, until every worker is busy.
            requests.append(ctx.read(path, out, priority="background"))
            await asyncio.sleep(0.005)
        path.unlink() if change == "delete" else new.replace(path)
        if why == "promoted":
            requests[-1].promote("urgent")
        else:
            requests.append(handle.read(outs[0], priority="urgent"))
        cuda.lag_us = 0
        await asyncio.gather(*requests)
    assert all(same(out.get(), content[:KiB]) for out in outs[1:])
    await until(lambda: not is_open(path))


@pytest.mark.parametrize("by_name", [True, False])
async def test_one_follows_the_work_on_its_region(ctx, shm, content, by_name):
    """Its buffer declares another stream, so that alone would not make it wait."""
    region, out, name = GpuArray(blank(KiB)), GpuArray(blank(KiB)), "mem://localhost/region"
    new = pinned(content[:KiB])
    ctx.expose(name, region)
    async with ctx.open(name) as handle:
        read = functools.partial(ctx.read, name) if by_name else handle.read
        await read(out)
        with Stream() as own, Stream(default=True) as default:
            out.stream = own.handle.value
            default.hold()
            default.upload(region, new)
            request = read(out)
            assert request.state == "queued" and not in_flight(ctx)
    assert await request and same(out.get(), content[:KiB])


@pytest.mark.parametrize("seed", range(2))
async def test_none_writes_late_or_leaks_whatever_befalls_it(path, content, cuda, shm, seed):
    dice, region = random.Random(seed), "mem://localhost/region"

    def start(read, at):
        priority = dice.choice(["background"] * 8 + ["normal", "urgent"])
        timeout = dice.choice([None] * 20 + [0.001, 60])
        request = read(outs[at], at, priority=priority, timeout=timeout)
        request.add_done_callback(lambda _: ends.append((at, request, outs[at].get())))
        return request

    for _ in range(6):
        outs, ends, requests = [GpuArray(blank(KiB)) for _ in range(150)], [], []
        with contextlib.suppress(KeyError, gpuio.DeadlineError):
            async with gpuio.Context(threads=2) as ctx:
                await ctx.write(region, content[: 64 * KiB])
                async with ctx.open(path) as on_disk, ctx.open(region) as in_memory:
                    reads = [functools.partial(ctx.read, name) for name in (path, region)]
                    reads += on_disk.read, in_memory.read
                    await asyncio.gather(*(read(GpuArray(blank(KiB))) for read in reads))
                    cuda.lag_us = dice.choice([0, 300, 3000])
                    for at in range(len(outs)):
                        requests.append(start(dice.choice(reads), at))
                        if (luck := dice.random()) < 0.05:
                            dice.choice(requests).cancel()
                        elif luck < 0.1:
                            dice.choice(requests).promote("urgent")
                        elif luck < 0.13:
                            await asyncio.sleep(0.002)
                    if dice.random() < 0.5:
                        raise KeyError
        cuda.lag_us = 0
        await asyncio.sleep(0.02)
        assert len(ends) == len(outs) and not in_flight(ctx) and not is_open(path)
        assert {each.free for each in ctx._dispatcher.open_limits.values()} == {
            open_limit.max_open_files(ctx._dispatcher.runtime)
        }
        for at, request, at_the_end in ends:
            assert same(outs[at].get(), at_the_end)
            assert request.cancelled() or isinstance(request.exception(), TimeoutError | None)
            assert request.state != "done" or same(at_the_end, content[at:][:KiB])


@pytest.mark.parametrize("by_name", [True, False])
async def test_one_that_stalls_keeps_its_file_until_it_answers(path, cuda, by_name):
    out, before = GpuArray(blank(KiB)), threads_and_descriptors()
    async with gpuio.Context(stall_timeout=0.02) as ctx, ctx.open(path) as handle:
        read = functools.partial(ctx.read, path) if by_name else handle.read
        await read(out)
        started, cuda.paused = work_on_the_gpu(cuda), 1
        request = read(out, timeout=LONG_S)
        await until(lambda: work_on_the_gpu(cuda) > started)
        pass_deadlines(ctx)
        with pytest.raises(gpuio.StalledError):
            await request
        set_stall_timeout(ctx, 30)
    assert is_open(path)
    cuda.paused = 0
    await until(lambda: not is_open(path) and threads_and_descriptors()[1] <= before[1])


async def test_a_failure_to_start_is_the_request_s(path, monkeypatch):
    def refuse(self, gpu):
        raise OSError(errno.ENOMEM, "No staging")

    monkeypatch.setattr(DeviceResources, "staging", refuse)
    async with gpuio.Context() as ctx:
        await ctx.read(path, blank(KiB))
        request = ctx.read(path, GpuArray(blank(KiB)))
        with pytest.raises(OSError, match="No staging"):
            await request
        assert not is_open(path)


async def test_another_thread_may_ask_for_the_statistics_and_a_trace_meanwhile(ctx, path):
    outs, interval = (
        [put(blank(KiB)) for put in [GpuArray, bytearray] * 50],
        sys.getswitchinterval(),
    )
    sys.setswitchinterval(1e-6)
    try:
        with ctx.trace(limit=10) as trace:
            asking = asyncio.get_running_loop().run_in_executor(
                None, lambda: [(hits(ctx), len(trace.requests)) for _ in range(500)]
            )
            while not asking.done():
                await asyncio.gather(*(ctx.read(path, out) for out in outs))
    finally:
        sys.setswitchinterval(interval)
    counts, lengths = zip(*asking.result(), strict=True)
    assert list(counts) == sorted(counts) and hits(ctx) and max(lengths) <= 10 + len(outs)


async def test_a_fallback_is_still_refused(ctx, path, cuda):
    with pytest.raises(gpuio.UnavailableError, match="GPUDirect"):
        await ctx.read(f"file://{path}?fallback=false", GpuArray(blank(KiB)))


def test_thousands_in_flight_fit_a_low_descriptor_limit(path):
    program = """
        import asyncio, os, resource, sys, numpy as np, gpuio
        from tests.gpu import GpuArray

        async def main(path):
            rows, room = GpuArray(np.zeros((2000, 64), np.uint8)), len(os.listdir("/proc/self/fd"))
            resource.setrlimit(resource.RLIMIT_NOFILE, (room + 64, room + 64))
            async with gpuio.Context() as ctx:
                await ctx.read(path, rows[0])
                await asyncio.gather(*[ctx.read(path, rows[i], 64 * i) for i in range(2000)])
            print(rows.get().tobytes() == open(path, "rb").read(2000 * 64))

        gpuio.run(main(sys.argv[1]))
    """
    assert run_python(program, path) == "True"


@pytest.mark.parametrize(("work_s", "fewest", "most"), [(0, 1300 // 65, 100), (0.002, 650, 2600)])
async def test_a_task_of_cached_reads_seldom_waits_but_lets_the_loop_run(
    ctx, path, monkeypatch, work_s, fewest, most
):
    """The clock moves only by the task's own work between its reads."""
    out, turns, now = blank(KiB), 0, ctx.time()
    monkeypatch.setattr(ctx._dispatcher, "clock", lambda: now)

    async def count_turns():
        nonlocal turns
        while True:
            turns += 1
            await asyncio.sleep(0)

    counting = asyncio.create_task(count_turns())
    for _ in range(1300):
        await ctx.read(path, out)
        now += work_s
    counting.cancel()
    assert fewest <= turns <= most


async def test_a_request_that_is_done_keeps_no_table_of_pieces(ctx, path):
    request = ctx.read_many(path, blank(100, KiB), range(0, 100 * KiB, KiB), rows=range(100))
    table = weakref.ref(request._operation.transfers[0].table)
    await request
    await asyncio.sleep(0)
    assert table() is None and request.nbytes == 100 * KiB


async def test_a_request_s_callbacks_run_before_the_task_that_awaits_it_later(ctx, path):
    request, called = ctx.read(path, blank(KiB)), []
    request.add_done_callback(called.append)
    await request
    assert called == [request]


@pytest.mark.parametrize("when", ["before the import", "after the import"])
def test_requests_work_with_asyncio_s_pure_python_future(path, when):
    """nest_asyncio, which many notebooks use, puts that class in the place of the one in C."""
    program = """
        import asyncio, sys
        if sys.argv[2] == "after the import":
            import gpuio
        asyncio.Future = asyncio.futures.Future = asyncio.futures._PyFuture
        asyncio.Task = asyncio.tasks.Task = asyncio.tasks._PyTask
        import gpuio

        async def main(path):
            async with gpuio.Context() as ctx:
                counts = [await ctx.read(path, bytearray(4)) for _ in range(100)]
                request = ctx.read(path, bytearray(4))
                request.cancel()
                await asyncio.sleep(0.01)
                print(sum(counts), request.cancelled())

        asyncio.run(main(sys.argv[1]))
    """
    assert run_python(program, path, when) == "400 True"


async def test_an_await_that_does_not_wait_still_delivers_in_order(ctx, path):
    late = ctx.read(path, blank(KiB), timeout=0)
    first, second = ctx.read(path, blank(KiB)), ctx.read(path, blank(KiB))
    assert not first.done() and not second.done()
    assert await second == KiB and first.result() == KiB
    assert isinstance(late.exception(), gpuio.DeadlineError)


async def test_a_cancel_before_the_await_wins_over_a_read_that_is_complete(ctx, path):
    request = ctx.read(path, blank(KiB))
    assert request._operation.is_complete and request.cancel()
    with pytest.raises(asyncio.CancelledError):
        await request


async def test_a_timeout_reaches_a_task_that_only_makes_cached_reads(ctx, path):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):
            while True:
                await ctx.read(path, blank(KiB))


async def test_beside_urgent_reads_few_other_tasks_are_woken_in_each_turn(ctx, path):
    woken = []

    async def woken_before_an_urgent_read():
        requests = [ctx.read(path, blank(KiB)) for _ in range(100)]
        requests.append(ctx.read(path, blank(KiB), priority="urgent"))
        woken.clear()
        for number, request in enumerate(requests):
            request.add_done_callback(lambda _, number=number: woken.append(number))
        await asyncio.gather(requests[-1])
        done_meanwhile = sum(request.done() for request in requests)
        await asyncio.gather(*requests)
        return done_meanwhile

    assert await woken_before_an_urgent_read() < 50
    assert woken == [100, *range(100)]


async def test_beside_urgent_reads_finished_jobs_are_reported_a_few_at_a_time(path, content):
    size = 128 * KiB  # A worker reads this, even from the page cache.
    outs = blank(41, size)
    # So many threads give the lane a window that holds all of these reads.
    async with gpuio.Context(threads=32) as ctx, ctx.open(path) as handle:
        await handle.read(blank(KiB), priority="urgent")
        requests = [handle.read(out, at) for at, out in enumerate(outs[:-1])]
        wait_until(lambda: all(request.transferred == size for request in requests))
        requests.append(handle.read(outs[-1], 40, priority="urgent"))
        wait_until(lambda: requests[-1].transferred == size)
        ctx.read(path, blank(KiB), priority="urgent")  # A slow host must still be pacing.
        ended = set()
        while len(ended) < len(requests):
            await asyncio.sleep(0)
            before, ended = ended, {r for r in requests if r._operation.is_complete}
            assert len(ended - before - {requests[-1]}) <= PACED_REPORTS
            assert not ended or requests[-1] in ended
    assert all(same(out, content[at : at + size]) for at, out in enumerate(outs))


async def test_jobs_that_wait_to_be_reported_survive_the_close_of_their_queue(path, monkeypatch):
    def closing_reporter(pools):
        def report(*outcome):
            pools.close()  # The thread that closes a context may do this during any report.
            pools._host.finished(*outcome)

        return report

    size = 128 * KiB
    async with gpuio.Context(threads=32) as ctx, ctx.open(path) as handle:
        requests = [handle.read(out) for out in blank(40, size)]
        wait_until(lambda: all(request.transferred == size for request in requests))
        with monkeypatch.context() as patch:
            patch.setattr(WorkerPools, "_reporter", closing_reporter)
            patch.setattr(type(ctx._dispatcher), "is_pacing", lambda _: True)
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            assert all(request._operation.is_complete for request in requests)
        assert await asyncio.gather(*requests) == [size] * 40


async def test_beside_urgent_reads_a_close_is_still_done_after_its_requests(ctx, path):
    await ctx.read(path, blank(KiB), priority="urgent")
    async with ctx.open(path, priority="urgent") as handle:
        requests = [handle.read(blank(KiB)) for _ in range(100)]
    assert [request.result() for request in requests] == [KiB] * 100
