"""Nothing touches a buffer after its request, however that ended."""

import asyncio

import numpy as np
import pytest

import gpuio
from gpuio.server import _buffers
from gpuio.transports.remote.libfabric import _endpoint
from tests import fabric, gpu
from tests.remote import ServerProcess
from tests.support import MiB, blank, noise, same, until

pytestmark = fabric.NEEDED

SIZE = 48 * MiB


@pytest.fixture(params=[np.array, gpu.GpuArray], ids=["host", "gpu"])
def put(request):
    return request.param


@pytest.fixture
def big(tmp_path):
    (content := noise(SIZE)).tofile(tmp_path / "x")
    return content


@pytest.fixture
def process(tmp_path):
    with ServerProcess(tmp_path, "--writable") as server:
        yield server


def wipe(buffer):
    """Zero a buffer from its end, where late bytes would arrive."""
    if isinstance(buffer, np.ndarray):
        buffer[::-1] = 0
    else:
        with gpu.Stream() as stream:
            stream.upload(buffer, np.zeros(len(buffer), np.uint8))


@pytest.mark.parametrize("how", ["cancel", "timeout"])
async def test_a_read_that_is_stopped_at_any_moment(ctx, remote, big, put, how):
    out, other = put(blank(SIZE)), blank(5 * MiB)
    async with ctx.open(f"{remote}/x?{fabric.ONLY}") as handle:
        await handle.read(other)
        for delay_s in np.linspace(0.001, 0.03, 12):
            request = handle.read(out, timeout=delay_s if how == "timeout" else None)
            if how == "cancel":
                await asyncio.sleep(delay_s)
                request.cancel()
            (end,) = await asyncio.gather(request, return_exceptions=True)
            wipe(out)
            assert isinstance(end, int | asyncio.CancelledError | gpuio.DeadlineError)
            # This read queues behind any bytes that were still to come.
            await handle.read(other, 7)
            assert same(other, big[7:][: other.size]) and not gpu.fetch(out).any()


@pytest.mark.parametrize("how", ["kill", "freeze"])
async def test_a_server_that_is_lost_in_mid_message(ctx, process, big, impatient, put, how):
    source, out = f"{process.url}/x?{fabric.ONLY}", put(blank(SIZE))
    requests = [ctx.read(source, out) for _ in range(100)]
    await requests[0]
    getattr(process, how)()
    ends = await asyncio.gather(*requests, return_exceptions=True)
    wipe(out)
    assert isinstance(ends[-1], ConnectionError)
    if how == "freeze":
        process.thaw()
        await ctx.read(source, blank(SIZE))
    assert not gpu.fetch(out).any()


async def test_a_server_that_wakes_gets_nothing_more_of_a_patch(
    ctx, process, tmp_path, impatient, put
):
    source, data = f"{process.url}/x?{fabric.ONLY}", put(blank(SIZE))
    await ctx.write(source, data)
    requests = [ctx.write(source, data, 0) for _ in range(100)]
    await requests[0]
    process.freeze()
    ends = await asyncio.gather(*requests, return_exceptions=True)
    wipe(data)
    process.thaw()
    await until(lambda: not any(str(tmp_path) in each for each in process.descriptors()))
    assert isinstance(ends[-1], ConnectionAbortedError)
    assert same((tmp_path / "x").read_bytes(), blank(SIZE))


@pytest.mark.parametrize("how", ["kill", "freeze"])
async def test_a_server_gets_its_array_back_from_a_client_that_is_lost(ctx, shm, monkeypatch, how):
    program = """
        import contextlib, sys, gpuio
        with gpuio.Context() as ctx, contextlib.suppress(ConnectionError):
            with ctx.open(sys.argv[1], "r+") as handle:
                handle.write(data := b"1" * (48 << 20))
                print(sys.argv[1], flush=True)
                while True:
                    handle.write(data)
    """
    monkeypatch.setattr(_endpoint, "PEER_TIMEOUT_S", 1.0)
    ctx.expose("mem://localhost/kv", array := blank(SIZE))
    async with gpuio.serve(ctx, regions=["kv"], writable=True) as server:
        source = f"{server.url}/?region=kv&{fabric.ONLY}"
        with await asyncio.to_thread(ServerProcess, source, program=program) as client:
            await until(lambda: server._acceptor.state.activity.count > 1)
            getattr(client, how)()
            await until(lambda: not ctx._dispatcher.resources)
            wipe(array)
            client.thaw()
            await asyncio.to_thread(client.wait)
    assert not array.any()


async def test_long_and_short_requests_share_the_server_s_last_buffers(
    ctx, server, big, monkeypatch
):
    monkeypatch.setattr(_buffers, "SHARED_SLOTS", 1)
    source, outs = f"{server.url}/x?{fabric.ONLY}", [blank(n * MiB) for n in (48, 1, 17, 3, 5) * 2]
    await asyncio.gather(*(ctx.read(source, out) for out in outs))
    assert all(same(out, big[: out.size]) for out in outs)
    assert not any(server._acceptor.state.buffers._taken)
