"""Transfers while the application captures a graph, and driver errors that do not mean "done".

These run on the stand-ins of both vendors. test_frameworks.py has those for a real GPU.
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
from gpuio.device import RelaxedCapture, _capture, _gpu, _reclaimer, synchronize
from gpuio.device._release import behind_all_streams, behind_current_streams
from gpuio.device._vendors import AMD, NVIDIA
from tests import gpu
from tests.device.rocm import amd
from tests.support import KiB, MiB, blank, same, until

GLOBAL_MODE, RELAXED_MODE = 0, 2


@pytest.fixture(params=["cuda", "hip"])
def vendor(request, cuda, no_collector):
    dials = request.getfixturevalue(request.param)
    if request.param == "hip":
        return types.SimpleNamespace(
            gpu=AMD,
            name="rocm:0",
            dials=dials,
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
        dials=dials,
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
    """Ending the capture fails if a call has invalidated it."""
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
    def look():
        with RelaxedCapture(vendor.gpu):
            within = mode_of_this_thread(vendor)
        return within, mode_of_this_thread(vendor), gpu.current_device()

    with capturing(vendor), ThreadPoolExecutor(1) as other:
        assert other.submit(look).result() == (RELAXED_MODE, GLOBAL_MODE, None)


@pytest.mark.parametrize("nbytes", [KiB, 5 * MiB])
@pytest.mark.parametrize("thread", ["capturing", "other"])
def test_a_whole_context_s_life_leaves_a_capture_valid(vendor, shm, path, content, nbytes, thread):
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
        _reclaimer.catch_up()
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
async def test_gds_gives_way_while_a_blocking_stream_is_captured(vendor, gds, ctx, path, content):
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
    def markers(*_):
        return [(vendor.gpu, stream.handle.value, False)]

    monkeypatch.setattr("gpuio.device._release.current_sync_points", markers)
    monkeypatch.setattr(_capture, "current_markers", markers)


@pytest.mark.parametrize(
    "behind", [lambda gpu: behind_current_streams(gpu, None), behind_all_streams]
)
async def test_memory_that_dies_during_a_capture_is_held_until_its_work_is_done(
    vendor, monkeypatch, behind
):
    released = threading.Event()
    with vendor.Stream() as stream:
        make_current(monkeypatch, vendor, stream)
        stream.hold()
        with capturing(vendor, stream):
            behind(vendor.gpu)(released.set)
            _reclaimer.catch_up()
            assert not released.is_set()
        assert not released.wait(2 * _reclaimer.RETRY_S)
        stream.release()
        await until(released.is_set)


def test_waiting_for_the_whole_gpu_gives_way_to_a_capture(vendor, monkeypatch):
    monkeypatch.setattr(_capture, "PATIENCE_S", 0)
    with capturing(vendor) as stream:
        make_current(monkeypatch, vendor, stream)
        with pytest.raises(OSError, match="graph is being captured"):
            synchronize(vendor.gpu)


@pytest.mark.parametrize("nbytes", [KiB, MiB])
async def test_a_refused_query_does_not_end_a_copy(vendor, ctx, path, content, nbytes):
    out = vendor.Array(blank(nbytes))
    vendor.dials.lag_us, vendor.dials.refused_queries, vendor.dials.refused_waits = 20_000, 1000, 3
    assert await ctx.read(path, out, after="idle") == nbytes
    vendor.dials.lag_us = 0
    assert same(out.get(), content[:nbytes])


def test_an_event_whose_query_is_refused_has_not_passed(vendor):
    with vendor.Stream() as stream:
        stream.hold()
        event = _gpu.mark(vendor.gpu, stream.handle.value)
        vendor.dials.refused_queries = 1
        assert not _gpu.has_passed(vendor.gpu, event)
    assert _gpu.has_passed(vendor.gpu, event)


async def test_memory_is_held_when_the_wait_for_the_gpu_is_refused(vendor):
    released = threading.Event()
    with vendor.Stream() as stream:
        stream.hold()
        vendor.dials.refused_waits = 1
        behind_all_streams(vendor.gpu)(released.set)
        await until(lambda: not vendor.dials.refused_waits)
        assert not released.wait(2 * _reclaimer.RETRY_S)
    await until(released.is_set)
