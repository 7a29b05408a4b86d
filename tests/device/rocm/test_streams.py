"""A transfer follows the work on an AMD GPU, and no driver is given the other's stream."""

import asyncio
import sys
from types import SimpleNamespace

import pytest

import gpuio
from gpuio.transports.local import LocalTransport
from tests import gpu
from tests.device.rocm.amd import AmdArray, Event, OnlyDLPack, Stream, pinned
from tests.support import KiB, MiB, blank, noise, same

pytestmark = pytest.mark.usefixtures("hip")

SIZE = 64 * KiB


@pytest.mark.parametrize("how", ["stream", "event", "declared", "cupy", "torch", "torch's stream"])
@pytest.mark.parametrize("index", [0, 1])
async def test_a_read_follows_earlier_work(request, ctx, path, content, how, index):
    out, other = AmdArray(blank(SIZE), index), AmdArray(blank(SIZE), index)
    with Stream(index) as stream:
        stream.hold()
        stream.upload(out, pinned(noise(SIZE, 1)))
        after = {"stream": stream, "event": Event()}.get(how)
        if how == "event":
            after.record(stream)
        elif how == "declared":
            out.stream = stream.handle.value
        elif how == "torch's stream":
            after = request.getfixturevalue("torch").stream_like(stream)
        elif not after:
            request.getfixturevalue(how).streams[index] = stream.handle.value

        read = ctx.read(path, out, after=after)
        await ctx.read(path, other, after="idle")
        assert read.state == "queued"
        stream.release()
        await read
    assert same(out.get(), content[:SIZE])


@pytest.mark.parametrize("wrap", [lambda array: array, OnlyDLPack])
@pytest.mark.parametrize("engine", ["native", "kvikio"])
async def test_the_default_stream_is_followed_though_kvikio_is_busy(
    path, content, monkeypatch, wrap, engine
):
    monkeypatch.setattr(LocalTransport, "follows_default_stream", lambda _: engine == "kvikio")
    out = AmdArray(blank(SIZE))
    async with gpuio.Context(engine=engine) as ctx:
        with Stream(default=True) as stream:
            stream.hold()
            stream.upload(out, pinned(noise(SIZE, 1)))
            request = ctx.read(path, wrap(out))
            await ctx.read(path, AmdArray(blank(SIZE)), after="idle")
            assert request.state == "queued"
    assert same(out.get(), content[:SIZE])


@pytest.mark.parametrize("wrap", [lambda array: array, OnlyDLPack])
async def test_a_write_from_pinned_memory_waits_for_the_copy_that_fills_it(ctx, path, torch, wrap):
    source, staged = AmdArray(data := noise(SIZE, 2)), pinned(blank(SIZE))
    with Stream() as stream:
        torch.streams[0] = stream.handle.value
        stream.hold()
        stream.download(staged, source)
        request = ctx.write(path, wrap(staged))
        await ctx.stat(path)
        assert request.state == "queued"
        stream.release()
        await request
    assert same(path.read_bytes(), data)


async def test_work_that_is_queued_after_the_call_is_not_waited_for(ctx, path, content):
    out = AmdArray(blank(SIZE))
    with Stream() as stream, Stream() as later:
        stream.hold()
        later.hold()
        (event := Event()).record(stream)
        requests = [ctx.read(path, out[:9], after=stream), ctx.read(path, out[9:], 9, after=event)]
        event.record(later)
        stream.release()
        await asyncio.gather(*requests)
    assert same(out.get(), content[:SIZE])


async def test_an_event_that_has_not_passed_holds_up_no_other(ctx, path):
    out = AmdArray(blank(2, SIZE))
    with Stream() as slow, Stream() as quick:
        requests = []
        for row, stream in enumerate((slow, quick)):
            stream.hold()
            (event := Event()).record(stream)
            requests.append(ctx.read(path, out[row], after=event))
        quick.release()
        await requests[1]
        assert requests[0].state == "queued"
    await requests[0]


async def test_a_request_that_waits_for_a_stream_can_expire_or_be_cancelled(ctx, path):
    out = AmdArray(blank(SIZE))
    with Stream() as stream:
        stream.hold()
        with pytest.raises(gpuio.DeadlineError):
            await ctx.read(path, out, after=stream, timeout=0.01)
        request = ctx.read(path, out, after=stream)
        assert request.cancel() and request.state == "cancelled"
    assert same(out.get(), blank(SIZE))


async def test_a_cancelled_read_ends_only_when_its_copies_have(ctx, path, hip):
    out = AmdArray(blank(9 * MiB))
    hip.lag_us, copies = 50_000, hip.copies
    request = ctx.read(path, out)
    while hip.copies == copies:
        await asyncio.sleep(0.001)
    hip.lag_us = 0
    request.cancel()
    await asyncio.gather(request, return_exceptions=True)
    seen = out.get()
    await ctx.aclose()
    assert same(out.get(), seen)


async def test_each_vendor_s_buffer_follows_its_own_framework(
    ctx, path, content, torch, monkeypatch
):
    outs = AmdArray(blank(SIZE)), gpu.GpuArray(blank(SIZE))
    with Stream() as amd_stream, gpu.Stream() as nvidia_stream:
        current = SimpleNamespace(ptr=nvidia_stream.handle.value)
        cuda = SimpleNamespace(
            runtime=SimpleNamespace(is_hip=False), get_current_stream=lambda _: current
        )
        monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
        torch.streams[0] = amd_stream.handle.value
        for held, waiting, free in ((amd_stream, *outs), (nvidia_stream, *outs[::-1])):
            held.hold()
            request = ctx.read(path, waiting)
            await ctx.read(path, free)
            assert request.state == "queued"
            held.release()
            await request
    assert all(same(out.get(), content[:SIZE]) for out in outs)


async def test_a_buffer_can_follow_a_stream_of_the_other_vendor(ctx, path, torch):
    with Stream(1) as stream:
        stream.hold()
        request = ctx.read(path, gpu.GpuArray(blank(SIZE)), after=torch.stream_like(stream))
        await ctx.read(path, gpu.GpuArray(blank(SIZE)))
        assert request.state == "queued"
    await request
