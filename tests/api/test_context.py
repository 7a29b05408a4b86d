import asyncio
import concurrent.futures
import contextlib
import errno
import gc
import json
import os
import threading
import time
import weakref

import numpy as np
import pytest

import gpuio
from gpuio._base.cgroup import usable_cores
from gpuio._base.options import resolve_options
from tests.gpu import GpuArray
from tests.support import MiB, blank, run_python, same, threads_and_descriptors, until

X = "manual://a/x"


async def test_leaving_waits_for_requests_that_nobody_awaited(tmp_path, content):
    async with gpuio.Context() as ctx:
        ctx.write(tmp_path / "x", content)
    assert same((tmp_path / "x").read_bytes(), content)


@pytest.mark.parametrize("kept", [True, False])
async def test_leaving_raises_the_first_failure_that_nobody_saw(tmp_path, kept):
    ctx = gpuio.Context()
    with pytest.raises(FileNotFoundError):
        await ctx.read(tmp_path / "seen", blank(1))
    request = ctx.read(tmp_path / "unseen", blank(1))
    if not kept:
        del request
    with pytest.raises(FileNotFoundError, match="unseen"):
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


async def test_leaving_is_patient_with_a_slow_target_that_moves(device):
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


def test_run_uses_uvloop():
    async def main():
        return type(asyncio.get_running_loop()).__module__

    assert gpuio.run(main()) == "uvloop"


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


def test_closing_a_blocking_context_raises_what_nobody_saw(tmp_path):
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


def test_a_background_write_is_finished_when_the_program_ends(tmp_path):
    program = """
        import sys, gpuio
        ctx = gpuio.Context(blocking=True)
        ctx.write(sys.argv[1], bytes(50 << 20), durable=True, wait=False)
        gpuio.Context(blocking=True).write(sys.argv[2], bytes(50 << 20), wait=False)
    """
    run_python(program, tmp_path / "kept", tmp_path / "dropped")
    assert [file.stat().st_size for file in tmp_path.iterdir()] == [50 * MiB] * 2


@pytest.mark.parametrize("closed", [True, False])
async def test_a_context_leaves_no_thread_or_descriptor_behind(path, closed):
    out = GpuArray(blank(5 * MiB))
    with gpuio.Context() as ctx:  # the loop and the driver keep some for good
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


async def test_stats_count_by_target_and_class_and_convert_to_json(ctx, device):
    done = ctx.read(X, blank(7), priority="urgent")
    device.finish()
    await done
    waiting = [ctx.read(X, blank(1)) for _ in range(3)]
    waiting.pop().cancel()
    stats = json.loads(json.dumps(ctx.stats(), allow_nan=False))
    urgent, normal, _ = stats["targets"]["a"].values()
    assert (urgent["requests"], urgent["bytes"], stats["bytes"]) == (1, 7, 7)
    assert 0 < urgent["latency_s"]["p50"] == urgent["latency_s"]["p99"] < time.monotonic()
    assert (normal["queue_depth"], normal["cancelled"], normal["latency_s"]["p50"]) == (2, 1, None)
    waiting.pop().cancel()
    device.finish(error=OSError(errno.EIO, "Input/output error"))
    await asyncio.gather(*waiting, return_exceptions=True)
    assert ctx.stats()["targets"]["a"]["normal"]["failed"] == 1


async def test_stats_count_the_reads_that_the_page_cache_answered_at_once(ctx, path):
    async with ctx.open(path) as handle:
        await handle.read(blank(10))
        await handle.read(blank(MiB))
    await ctx.read(path, blank(20))
    await ctx.read(f"nvme://{path}", blank(40))
    counts = {name: count for name, count in ctx.stats()["cache"].items() if count}
    assert counts == {"hits": 2, "hit_bytes": 30}


async def test_an_unknown_keyword_is_named_with_the_method(ctx, path):
    async with ctx.open(path) as handle:
        for name, call, *arguments in (
            ("Context.read", ctx.read, path, blank(1)),
            ("Handle.read", handle.read, blank(1)),
            ("Context.load", ctx.load, path),
        ):
            with pytest.raises(TypeError, match=rf"{name}\(\) got an unexpected keyword .* 'size'"):
                call(*arguments, size=1)


def test_a_keyword_beats_the_environment_which_beats_the_default(monkeypatch):
    monkeypatch.setenv("GPUIO_STAGING_BYTES", "1.5 MiB")
    monkeypatch.setenv("GPUIO_THREADS", "3")
    monkeypatch.setenv("GPUIO_TOKEN", "secret")
    options = resolve_options(staging_bytes=None, threads=5, engine=None, token=None)
    assert (options.staging_bytes, options.threads, options.engine) == (3 << 19, 5, "auto")
    assert "secret" not in repr(options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("engine", "fast"),
        ("threads", "0"),
        ("staging_bytes", "100"),
        ("cache_bytes", "lots"),
        ("stall_timeout", "nan"),
        ("device", "tpu"),
    ],
)
def test_a_bad_option_is_named(monkeypatch, name, value):
    with pytest.raises(ValueError, match=f"^{name}: "):
        gpuio.Context(**{name: value})
    monkeypatch.setenv(f"GPUIO_{name.upper()}", value)
    with pytest.raises(ValueError, match=f"^GPUIO_{name.upper()}: "):
        gpuio.Context()


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        (
            "4:cpu,cpuacct:/gone",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_cgroup_quota_bounds_the_cores(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr("gpuio._base.cgroup.ROOT", tmp_path)
    assert usable_cores() == cores
