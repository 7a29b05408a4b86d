"""Entering and leaving a context of either kind."""

import asyncio
import concurrent.futures
import contextlib
import gc
import threading
import weakref

import numpy as np
import pytest

import gpuio
from tests.gpu import GpuArray
from tests.support import MiB, blank, run_python, same, threads_and_descriptors, until

X = "manual://a/x"


async def test_leaving_waits_for_requests_that_nobody_awaited(tmp_path, content):
    async with gpuio.Context() as ctx:
        ctx.write(tmp_path / "x", content)
    assert same((tmp_path / "x").read_bytes(), content)


@pytest.mark.parametrize("kept", [True, False])
async def test_leaving_raises_the_first_unretrieved_failure(tmp_path, kept):
    ctx = gpuio.Context()
    with pytest.raises(FileNotFoundError):
        await ctx.read(tmp_path / "awaited", blank(1))
    request = ctx.read(tmp_path / "unretrieved", blank(1))
    if not kept:
        del request
    with pytest.raises(FileNotFoundError, match="unretrieved"):
        await ctx.aclose()
    await ctx.aclose()


async def test_leaving_on_an_exception_cancels_and_still_waits(device):
    async def fail():
        async with gpuio.Context() as ctx:
            requests.extend(ctx.read(X, blank(1)) for _ in range(2))
            raise KeyError

    requests = []
    task = asyncio.create_task(fail())
    await until(lambda: device.stopped)
    assert not task.done()
    device.finish()
    with pytest.raises(KeyError):
        await task
    assert [request.state for request in requests] == ["cancelled", "cancelled"]


async def test_cancelling_the_close_cancels_the_requests(device):
    device.stops_at_once = True
    ctx = gpuio.Context()
    request = ctx.read(X, blank(1))
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):
            await ctx.aclose()
    assert request.cancelled()


@pytest.mark.parametrize("answers", [True, False])
async def test_leaving_gives_up_on_what_makes_no_progress(device, answers):
    device.stops_at_once = answers
    ctx = gpuio.Context(stall_timeout=0.05)
    ctx.write(X, blank(1), 0)
    with pytest.raises(gpuio.StalledError, match=X):
        await ctx.aclose()


async def test_leaving_waits_for_a_slow_target_that_moves(device):
    ctx = gpuio.Context(stall_timeout=0.5)
    requests = [ctx.read(X, blank(1)) for _ in range(12)]
    closing = asyncio.create_task(ctx.aclose())
    for _ in requests:
        await asyncio.sleep(0.07)
        await until(lambda: device.in_flight)
        device.finish()
    await closing
    assert {request.state for request in requests} == {"done"}


async def test_a_closed_context_says_so_and_names_the_source(path):
    async with gpuio.Context() as ctx:
        await ctx.stat(path)
    for call in (lambda: ctx.read(path, blank(1)), lambda: ctx.stat(path), lambda: ctx.open(path)):
        with pytest.raises(RuntimeError, match=r"data\.bin: the context is closed"):
            call()


def test_an_async_call_with_no_loop_names_the_blocking_option(path):
    with pytest.raises(RuntimeError, match="blocking=True"):
        gpuio.Context().read(path, blank(1))


async def test_an_async_context_refuses_other_threads_and_the_wrong_with(ctx, path):
    await ctx.stat(path)
    for call in (lambda: ctx.stat(path), lambda: asyncio.run(stat_through(ctx, path))):
        with pytest.raises(RuntimeError, match="blocking=True"):
            await asyncio.to_thread(call)
    with pytest.raises(TypeError, match="aclose"):
        ctx.close()
    with gpuio.Context() as blocking, pytest.raises(TypeError, match="blocking"):
        await blocking.aclose()


async def stat_through(ctx, path):
    return await ctx.stat(path)


def test_a_context_outlives_one_loop_and_goes_on_in_the_next(path, content, run):
    async def read():
        await ctx.read(path, out := blank(MiB), timeout=60)
        return out

    ctx = gpuio.Context()
    assert same(run(read()), content[:MiB])
    assert same(run(read()), content[:MiB])
    run(ctx.aclose())


async def test_a_blocking_context_works_where_a_loop_is_running(path, content):
    with gpuio.Context() as ctx:
        assert ctx.read(path, out := blank(content.size)) == content.size
    assert same(out, content)


def test_a_blocking_context_serves_many_threads_at_once(path, content):
    def check(seed):
        for offset, size in np.random.default_rng(seed).integers(1, [8 * MiB, 200_000], (60, 2)):
            ctx.read(path, out := blank(size), offset, timeout=60)
            assert same(out, content[offset : offset + size])

    with gpuio.Context() as ctx, concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(8)))
        assert ctx.stats()["requests"] == 480


def test_a_background_request_can_be_waited_for_and_cancelled_from_any_thread(device):
    with gpuio.Context() as ctx:
        first, second = (ctx.read(X, blank(5), wait=False) for _ in range(2))
        assert isinstance(first, gpuio.Request)
        with pytest.raises(TimeoutError):
            first.result(timeout=0.001)
        called = threading.Event()
        first.add_done_callback(lambda _: called.set())
        assert first.cancel() and not first.done()
        device.finish()
        for error in (concurrent.futures.CancelledError, asyncio.CancelledError):
            with pytest.raises(error):
                first.result()
        assert called.wait(10)
        assert device.arrived.acquire(timeout=10) and device.arrived.acquire(timeout=10)
        threading.Thread(target=device.finish).start()
        assert (second.result(), second.state, second.cancel()) == (5, "done", False)


def test_a_blocking_call_keeps_its_deadline(device):
    device.stops_at_once = True
    with gpuio.Context() as ctx, pytest.raises(gpuio.DeadlineError):
        ctx.read(X, blank(5), timeout=0.01)


@pytest.mark.usefixtures("no_collector")
def test_a_failed_blocking_call_lets_go_of_its_buffer_without_the_collector(tmp_path):
    buffer = blank(1)
    alive = weakref.ref(buffer)
    with gpuio.Context() as ctx:
        with contextlib.suppress(FileNotFoundError):
            ctx.read(tmp_path / "missing", buffer)
        del buffer
    assert alive() is None


def test_closing_a_blocking_context_raises_an_unretrieved_failure(tmp_path):
    ctx = gpuio.Context(blocking=True)
    ctx.write(tmp_path / "missing/x", b"x", wait=False)
    with pytest.raises(FileNotFoundError):
        ctx.close()
    ctx.close()


def test_a_callback_may_make_requests_but_not_wait_for_them(device, path):
    outcome = concurrent.futures.Future()

    def callback(_):
        with pytest.raises(RuntimeError, match="wait=False"):
            ctx.stat(path)
        outcome.set_result(ctx.stat(path, wait=False))

    with gpuio.Context() as ctx:
        ctx.read(X, blank(5), wait=False).add_done_callback(callback)
        device.finish()
        assert outcome.result(10).result(10).size == path.stat().st_size


@pytest.mark.parametrize("method", ["result", "exception"])
@pytest.mark.parametrize("on_the_context_s_thread", [True, False])
def test_a_callback_cannot_wait_for_a_part_of_a_save(device, method, on_the_context_s_thread):
    def callback(_):
        try:
            outcome.set_result(getattr(captured, method)(5))
        except Exception as error:
            outcome.set_exception(error)

    outcome = concurrent.futures.Future()
    with gpuio.Context(capture_bytes=0) as ctx:
        running, queued = (ctx.read("manual://b/x", blank(1), wait=False) for _ in range(2))
        saving = ctx.save("manual://a/x.npy", np.ones(3), wait=False)
        captured, device.stops_at_once = saving.captured, True
        first = running if on_the_context_s_thread else queued
        first.add_done_callback(callback)
        first.cancel()
        error = outcome.exception(20)
        for request in (saving, queued, running):
            request.cancel()
    assert isinstance(error, RuntimeError) and "a callback cannot wait" in str(error)


def test_waits_that_time_out_leave_nothing_behind(device):
    with gpuio.Context() as ctx:
        request = ctx.read("manual://a/x", blank(1), wait=False)
        for timeout in (-1, 0, 0.001):
            with pytest.raises(TimeoutError):
                request.result(timeout)
        assert request._done_callbacks == []
        device.finish()


@pytest.mark.parametrize("closed", [True, False])
async def test_a_context_leaves_no_thread_or_descriptor_behind(path, closed):
    out = GpuArray(blank(5 * MiB))
    # The loop and the driver keep some threads and descriptors for good, so they start first.
    with gpuio.Context() as ctx:
        ctx.read(path, out)
    gc.collect()
    threads, descriptors = threads_and_descriptors()
    ctx = gpuio.Context(blocking=True)
    ctx.read(f"nvme://{path}", out)
    ctx.write(path, out)
    if closed:
        ctx.open(path)
        ctx.close()
    del ctx
    await until(lambda: np.all(np.less_equal(threads_and_descriptors(), (threads, descriptors))))


def test_an_idle_context_is_never_woken(path):
    program = """
        import asyncio, glob, re, sys, time, gpuio

        def wakeups():
            texts = [open(file).read() for file in glob.glob("/proc/self/task/*/status")]
            return sum(int(n) for text in texts for n in re.findall(r"switches:\\s+(\\d+)", text))

        with gpuio.Context() as ctx:
            ctx.read(sys.argv[1], bytearray(5 << 20), timeout=100)
            time.sleep(0.3)
            before, cpu = wakeups(), time.process_time()
            time.sleep(0.5)
            print(time.process_time() - cpu < 0.02, wakeups() - before < 10)
    """
    assert run_python(program, path, OPENBLAS_NUM_THREADS="1") == "True True"


async def test_an_unknown_keyword_is_named_with_the_method(ctx, path):
    async with ctx.open(path) as handle:
        for name, call, *arguments in (
            ("Context.read", ctx.read, path, blank(1)),
            ("Handle.read", handle.read, blank(1)),
            ("Context.load", ctx.load, path),
        ):
            with pytest.raises(TypeError, match=rf"{name}\(\) got an unexpected keyword .* 'size'"):
                call(*arguments, size=1)


async def test_an_async_context_that_is_dropped_finishes_its_requests_and_closes(path, shm, device):
    ctx = gpuio.Context()
    await ctx.write("mem://localhost/region", b"1")
    await ctx.open("manual://disk/forgotten")
    request, dispatcher = ctx.read("manual://disk/x", blank(10)), ctx._dispatcher
    del ctx
    await until(lambda: dispatcher.is_closing)
    device.finish()
    assert await request == 10
    await until(lambda: not dispatcher.live)
    assert device.open_files == 0 and not (shm / "region").exists()


async def test_a_closed_context_is_freed_though_its_dispatcher_refers_to_it(path):
    async with gpuio.Context() as ctx:
        await ctx.read(path, blank(10))
        ctx._dispatcher.caller = ctx  # An error's traceback can do this.
    reference = weakref.ref(ctx)
    del ctx
    await asyncio.sleep(0)
    gc.collect()
    assert reference() is None
