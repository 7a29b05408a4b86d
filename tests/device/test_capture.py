"""Transfers while the application captures a graph, and driver errors that do not mean "done".

These run on the stand-ins of both vendors. test_graphs.py has the tests for a real GPU.
"""

import contextlib
import ctypes
import errno
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p

import pytest

import gpuio
from gpuio.device import (
    AMD,
    NVIDIA,
    RelaxedCapture,
    _capture,
    _gpu,
    _reclaimer,
    flush_reclaimer,
    release_after_all_streams,
    synchronize_gpu,
)
from gpuio.device._release import release_after_current_streams
from tests import gpu
from tests.device.rocm import amd
from tests.support import KiB, MiB, blank, same, until

GLOBAL_MODE, RELAXED_MODE = 0, 2


@pytest.fixture(params=["cuda", "hip"])
def vendor(request, cuda, no_collector):
    controls = request.getfixturevalue(request.param)
    if request.param == "hip":
        return types.SimpleNamespace(
            gpu=AMD,
            name="rocm:0",
            controls=controls,
            Array=amd.AmdArray,
            Stream=amd.Stream,
            call=amd.call,
            begin="hipStreamBeginCapture",
            end="hipStreamEndCapture",
            exchange="hipThreadExchangeStreamCaptureMode",
        )
    return types.SimpleNamespace(
        gpu=NVIDIA,
        name="cuda:0",
        controls=controls,
        Array=gpu.GpuArray,
        Stream=gpu.Stream,
        call=gpu.call,
        begin="cuStreamBeginCapture_v2",
        end="cuStreamEndCapture",
        exchange="cuThreadExchangeStreamCaptureMode",
    )


def mode_of_this_thread(vendor):
    with gpu.on_device(0):
        vendor.call(vendor.exchange, byref(mode := ctypes.c_int(RELAXED_MODE)))
        found = mode.value
        vendor.call(vendor.exchange, byref(mode))
    return found


@contextlib.contextmanager
def capturing(vendor, stream=None):
    """Capture a stream during the block. Leaving it fails if a call has broken the capture."""
    with contextlib.nullcontext(stream) if stream else vendor.Stream() as captured:
        vendor.call(vendor.begin, captured.handle, GLOBAL_MODE)
        try:
            yield captured
        finally:
            vendor.call(vendor.end, captured.handle, byref(c_void_p()))
    assert mode_of_this_thread(vendor) == GLOBAL_MODE


def test_the_stand_in_invalidates_a_capture_unless_the_thread_is_relaxed(vendor):
    with capturing(vendor), RelaxedCapture(vendor.gpu):
        kept = vendor.Array(blank(1))
    with pytest.raises(AssertionError, match="EndCapture gave 901"), capturing(vendor):
        vendor.Array(kept.model)


def test_a_thread_that_has_no_context_is_relaxed_and_is_left_with_none(vendor):
    def observe():
        with RelaxedCapture(vendor.gpu):
            within = mode_of_this_thread(vendor)
        return within, mode_of_this_thread(vendor), gpu.current_device()

    with capturing(vendor), ThreadPoolExecutor(1) as other:
        assert other.submit(observe).result() == (RELAXED_MODE, GLOBAL_MODE, None)


@pytest.mark.parametrize("nbytes", [KiB, 5 * MiB])
@pytest.mark.parametrize("thread", ["capturing", "other"])
def test_opening_using_and_closing_a_context_leaves_a_capture_valid(
    vendor, shm, path, content, nbytes, thread
):
    out, again = vendor.Array(blank(nbytes)), vendor.Array(blank(nbytes))

    def transfer():
        with gpuio.Context(device=vendor.name) as ctx:
            ctx.read(path, out)
            ctx.write(path.with_name("copy"), out)
            ctx.write("mem://localhost/kv?pin=true", out)
            ctx.read("mem://localhost/kv", again)
            ctx.save(path.with_name("x.safetensors"), {"x": again})
            ctx.load(path.with_name("x.safetensors"), into={"x": out})
            ctx.read(path, ctx.empty(nbytes, device="pinned"))
        flush_reclaimer()
        assert mode_of_this_thread(vendor) == GLOBAL_MODE

    with ThreadPoolExecutor(1) as other, capturing(vendor):
        transfer() if thread == "capturing" else other.submit(transfer).result()
    assert same(out.get(), content[:nbytes]) and same(again.get(), content[:nbytes])
    assert same(path.with_name("copy").read_bytes(), content[:nbytes])


async def test_small_reads_within_the_call_leave_a_capture_valid(vendor, ctx, path, content):
    out = vendor.Array(blank(KiB))
    await ctx.read(path, out)
    with capturing(vendor):
        for offset in range(20):
            await ctx.read(path, out, offset)
    assert same(out.get(), content[19:][:KiB])


async def test_a_request_follows_a_busy_stream_during_a_capture(vendor, ctx, path, content):
    out, other = vendor.Array(blank(KiB)), vendor.Array(blank(KiB))
    with vendor.Stream() as busy, capturing(vendor):
        busy.hold()
        out.stream = busy.handle.value
        request = ctx.read(path, out)
        await ctx.read(path, other)
        assert request.state == "queued"
        busy.release()
        await request
    assert same(out.get(), content[:KiB])


def test_an_array_s_cache_leaves_a_capture_valid(vendor, path, content):
    out = vendor.Array(blank(KiB))
    with capturing(vendor), gpuio.Context() as ctx, ctx.array(path, device="cpu") as data:
        for _ in range(2):
            data.fetch(slice(KiB), out=out)
    assert same(out.get(), content[:KiB])


@pytest.mark.parametrize("vendor", ["cuda"], indirect=True)
async def test_kvikio_s_threads_leave_a_capture_valid(vendor, kvikio, path, content):
    out = vendor.Array(blank(MiB))
    with capturing(vendor):
        async with gpuio.Context(engine="kvikio") as ctx:
            await ctx.read(path, out)
    assert same(out.get(), content[:MiB])


@pytest.mark.parametrize("nbytes", [KiB, MiB])
async def test_a_request_on_the_stream_that_is_captured_is_refused(vendor, ctx, path, nbytes):
    out = vendor.Array(blank(nbytes))
    with capturing(vendor) as stream:
        out.stream = stream.handle.value
        for call in (ctx.read, ctx.write):
            with pytest.raises(OSError, match="graph is being captured") as caught:
                await call(path, out)
            assert caught.value.errno == errno.EBUSY
    assert same(out.get(), blank(nbytes)) and path.stat().st_size > MiB


@contextlib.contextmanager
def capturing_a_blocking_stream(vendor):
    blocking = types.SimpleNamespace(handle=c_void_p())
    with gpu.on_device(0):
        gpu.call("cuStreamCreate", byref(blocking.handle), 0)
        with capturing(vendor, blocking):
            yield
        gpu.call("cuStreamDestroy_v2", blocking.handle)


@pytest.mark.parametrize("vendor", ["cuda"], indirect=True)
async def test_the_default_stream_is_left_alone_while_a_blocking_one_is_captured(
    vendor, ctx, path, content
):
    out = vendor.Array(blank(KiB))
    with capturing_a_blocking_stream(vendor):
        with pytest.raises(OSError, match="graph is being captured"):
            await ctx.read(path, out)
        await ctx.read(path, out, after="idle")
    assert same(out.get(), content[:KiB])


@pytest.mark.parametrize("vendor", ["cuda"], indirect=True)
async def test_gds_is_not_used_while_a_blocking_stream_is_captured(vendor, gds, ctx, path, content):
    out, source = vendor.Array(blank(MiB)), f"nvme://{path}"
    await (before := ctx.read(source, out))
    with capturing_a_blocking_stream(vendor):
        await (during := ctx.read(source, out, MiB, after="idle"))
    assert same(out.get(), content[MiB : 2 * MiB])
    await (after := ctx.read(source, out))
    assert [request.route.engine for request in (before, during, after)] == [
        "kvikio",
        "native",
        "kvikio",
    ]


@pytest.mark.parametrize("vendor", ["cuda"], indirect=True)
async def test_kvikio_waits_for_the_capture_of_a_blocking_stream(
    vendor, kvikio, monkeypatch, path, content
):
    out, is_waiting, wait = vendor.Array(blank(MiB)), threading.Event(), _gpu.await_default_stream
    monkeypatch.setattr(_gpu, "await_default_stream", lambda: is_waiting.set() or wait())
    async with gpuio.Context(engine="kvikio") as ctx:
        with capturing_a_blocking_stream(vendor):
            request = ctx.read(path, out, after="idle")
            await until(is_waiting.is_set)
            assert not request.done()
        await request
    assert same(out.get(), content[:MiB])


def make_current(monkeypatch, vendor, stream):
    def sync_points(*_):
        return [(vendor.gpu, stream.handle.value, False)]

    monkeypatch.setattr("gpuio.device._release.current_sync_points", sync_points)
    monkeypatch.setattr(_capture, "current_sync_points", sync_points)


@pytest.mark.parametrize(
    "release_after",
    [lambda gpu: release_after_current_streams(gpu, None), release_after_all_streams],
)
async def test_memory_dropped_during_a_capture_is_held_until_its_work_is_done(
    vendor, monkeypatch, release_after
):
    released = threading.Event()
    with vendor.Stream() as stream:
        make_current(monkeypatch, vendor, stream)
        stream.hold()
        with capturing(vendor, stream):
            release_after(vendor.gpu)(released.set)
            flush_reclaimer()
            assert not released.is_set()
        assert not released.wait(2 * _reclaimer.RETRY_DELAY_S)
        stream.release()
        await until(released.is_set)


def test_waiting_for_the_whole_gpu_times_out_during_a_capture(vendor, monkeypatch):
    monkeypatch.setattr(_capture, "CAPTURE_TIMEOUT_S", 0)
    with capturing(vendor) as stream:
        make_current(monkeypatch, vendor, stream)
        with pytest.raises(OSError, match="graph is being captured"):
            synchronize_gpu(vendor.gpu)


@pytest.mark.parametrize("nbytes", [KiB, MiB])
async def test_a_refused_query_does_not_end_a_copy(vendor, ctx, path, content, nbytes):
    out = vendor.Array(blank(nbytes))
    vendor.controls.lag_us, vendor.controls.refused_queries, vendor.controls.refused_waits = (
        20_000,
        1000,
        3,
    )
    assert await ctx.read(path, out, after="idle") == nbytes
    vendor.controls.lag_us = 0
    assert same(out.get(), content[:nbytes])


def test_an_event_whose_query_is_refused_has_not_passed(vendor):
    with vendor.Stream() as stream:
        stream.hold()
        event = _gpu.record_event(vendor.gpu, stream.handle.value)
        vendor.controls.refused_queries = 1
        assert not _gpu.poll_event(vendor.gpu, event)
    assert _gpu.poll_event(vendor.gpu, event)


async def test_memory_is_held_when_the_wait_for_the_gpu_is_refused(vendor):
    released = threading.Event()
    with vendor.Stream() as stream:
        stream.hold()
        vendor.controls.refused_waits = 1
        release_after_all_streams(vendor.gpu)(released.set)
        await until(lambda: not vendor.controls.refused_waits)
        assert not released.wait(2 * _reclaimer.RETRY_DELAY_S)
    await until(released.is_set)
