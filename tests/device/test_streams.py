"""A transfer follows the GPU work that came before it, and holds up nothing else meanwhile."""

import asyncio
import sys
import types

import pytest

import gpuio
from gpuio.transports.local import LocalTransport
from tests.gpu import Event, GpuArray, Stream, pinned
from tests.support import KiB, blank, noise, same

SIZE = 64 * KiB


@pytest.fixture
async def ctx(ctx, path):
    """A context whose staging is set up, since that would wait for a held stream on a real GPU."""
    await ctx.read(path, GpuArray(blank(SIZE)))
    return ctx


def make_current(monkeypatch, framework, stream):
    handle = stream.handle.value
    space = types.SimpleNamespace
    modules = {
        "cupy": space(cuda=space(get_current_stream=lambda device: space(ptr=handle))),
        "torch": space(
            _C=None,
            cuda=space(
                is_initialized=lambda: True, current_stream=lambda _: space(cuda_stream=handle)
            ),
        ),
    }
    monkeypatch.setitem(sys.modules, framework, modules[framework])


@pytest.mark.parametrize("how", ["stream", "event", "declared", "cupy", "torch"])
async def test_a_read_follows_earlier_work(ctx, path, content, monkeypatch, how):
    out, other, earlier = GpuArray(blank(SIZE)), GpuArray(blank(SIZE)), pinned(noise(SIZE, 1))
    with Stream() as stream:
        stream.hold()
        stream.upload(out, earlier)
        after = {"stream": stream, "event": Event()}.get(how)
        if how == "event":
            after.record(stream)
        elif how == "declared":
            out.stream = stream.handle.value
        elif not after:
            make_current(monkeypatch, how, stream)

        request = ctx.read(path, out, after=after)
        await ctx.read(path, other, after="idle")
        assert request.state == "queued"
        stream.release()
        await request
    assert same(out.get(), content[:SIZE])


async def test_every_engine_follows_the_default_stream(way, path, content):
    out, earlier = GpuArray(blank(SIZE)), pinned(noise(SIZE, 1))
    async with way.context() as ctx:
        await ctx.read(way.uri(path), out)
        with Stream(default=True) as stream:
            stream.hold()
            stream.upload(out, earlier)
            request = ctx.read(way.uri(path), out)
            await asyncio.wait([asyncio.create_task(request)], timeout=0.05)
            assert not request.done()
    assert same(out.get(), content[:SIZE])


async def test_kvikio_keeps_a_deadline_behind_a_busy_default_stream(kvikio, path):
    out = GpuArray(blank(SIZE))
    async with gpuio.Context(engine="kvikio", stall_timeout=5) as ctx:
        await ctx.read(path, out)
        with Stream(default=True) as stream:
            stream.hold()
            with pytest.raises(gpuio.DeadlineError):
                await ctx.read(path, out, timeout=0.05)


@pytest.mark.parametrize("refuses", [False, True])
async def test_a_busy_kvikio_follows_the_default_stream_even_when_it_falls_back(
    gds, path, content, monkeypatch, refuses
):
    out, earlier = GpuArray(blank(SIZE)), pinned(noise(SIZE, 1))
    gds.refuse_registration = refuses
    monkeypatch.setattr(LocalTransport, "follows_default_stream", lambda _: True)
    async with gpuio.Context(engine="kvikio") as ctx:
        with Stream(default=True) as stream:
            stream.hold()
            stream.upload(out, earlier)
            request = ctx.read(path, out)
            await asyncio.wait([asyncio.create_task(request)], timeout=0.05)
    assert request.route.engine == ("native" if refuses else "kvikio")
    assert same(out.get(), content[:SIZE])


async def test_a_write_from_pinned_memory_waits_for_the_copy_that_fills_it(ctx, path, monkeypatch):
    data = noise(SIZE, 2)
    source, staged = GpuArray(data), pinned(blank(SIZE))
    with Stream() as stream:
        make_current(monkeypatch, "cupy", stream)
        stream.hold()
        stream.download(staged, source)
        request = ctx.write(path, staged)
        await ctx.stat(path)
        stream.release()
        await request
    assert same(path.read_bytes(), data)


async def test_work_that_is_queued_after_the_call_is_not_waited_for(ctx, path, content):
    out = GpuArray(blank(SIZE))
    with Stream() as stream:
        stream.hold()
        event = Event()
        event.record(stream)
        requests = [ctx.read(path, out[:9], after=stream), ctx.read(path, out[9:], 9, after=event)]
        with Stream() as later:
            later.hold()
            event.record(later)
            stream.release()
            await asyncio.gather(*requests)
    assert same(out.get(), content[:SIZE])


async def test_a_request_that_waits_for_a_stream_can_expire_or_be_cancelled(ctx, path):
    out = GpuArray(blank(SIZE))
    with Stream() as stream:
        stream.hold()
        with pytest.raises(gpuio.DeadlineError):
            await ctx.read(path, out, after=stream, timeout=0.01)
        request = ctx.read(path, out, after=stream)
        assert request.cancel()
        assert request.state == "cancelled"
    assert same(out.get(), blank(SIZE))


@pytest.mark.parametrize(("after", "error"), [("soon", ValueError), (object(), TypeError)])
async def test_after_takes_only_a_stream_an_event_or_idle(ctx, path, after, error):
    with pytest.raises(error, match="after must be"):
        ctx.read(path, blank(1), after=after)
