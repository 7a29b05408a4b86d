"""Regions and the pool, on AMD's GPUs and on both vendors' at once."""

import asyncio
import gc
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import gpuio
from gpuio.device import AMD, _gpu
from tests.device.rocm import amd
from tests.device.rocm.amd import AmdArray, Stream, fetch
from tests.gpu import GpuArray
from tests.support import KiB, MiB, blank, noise, same, until

pytestmark = pytest.mark.usefixtures("hip", "shm")

KV = "mem://localhost/kv"
PINNED, MANAGED = f"{KV}?pin=true", f"{KV}?managed=true"


async def test_a_region_is_pinned_once_for_each_vendor_that_uses_it(ctx, content, hip):
    before = hip.registrations
    await ctx.write(PINNED, GpuArray(content))
    await (request := ctx.read(KV, out := AmdArray(blank(content.size))))
    assert request.route[2:] == ("staged", "the region is not pinned: add ?pin=true")
    for buffer in (out, AmdArray(blank(content.size), 1), GpuArray(blank(content.size))):
        await (request := ctx.read(PINNED, buffer))
        assert request.route[2:] == ("dma", None) and same(buffer.get(), content)
    await ctx.aclose()
    del request
    gc.collect()
    await until(lambda: hip.registrations == before)


async def test_one_vendor_s_refusal_to_pin_is_not_the_other_s(ctx, content, hip):
    hip.refuse_pinning = 1
    await (request := ctx.write(PINNED, AmdArray(content)))
    assert request.route.path == "staged" and "region cannot be pinned" in request.route.reason
    await (request := ctx.read(PINNED, out := GpuArray(blank(content.size))))
    assert request.route.path == "dma" and same(out.get(), content)


@pytest.mark.parametrize("one_address", [False, True])
async def test_a_view_on_the_gpu_is_the_region_and_a_buffer_too(
    ctx, path, content, hip, cupy, one_address
):
    hip.one_address = one_address
    on_gpu = await ctx.map(PINNED, MiB, create=True)
    on_host = await ctx.map(PINNED, framework="numpy")
    assert (on_gpu.base == on_host.ctypes.data) == one_address
    await ctx.read(path, on_gpu)
    assert same(on_host, content[:MiB]) and same(on_gpu.get(), on_host)
    for view in (on_gpu, on_host):
        with pytest.raises(ValueError, match="overlaps"):
            await ctx.read(KV, view[1:])


async def test_a_view_follows_its_own_gpu_though_another_gpu_pinned_it(ctx, path, content, cupy):
    await ctx.write(PINNED, AmdArray(blank(KiB), 0))
    with Stream(1) as stream:
        view = await ctx.map(PINNED)
        kind = type("ndarray", (SimpleNamespace,), {"__module__": "cupy"})
        like = {name: getattr(view.model, name) for name in ("shape", "strides", "itemsize")}
        data = SimpleNamespace(ptr=view.base, mem=SimpleNamespace(ptr=view.base, size=KiB))
        out = kind(data=data, device=SimpleNamespace(id=view.device), nbytes=KiB, **like)
        out.flags = view.model.flags
        cupy.streams[1] = stream.handle.value
        stream.hold()
        stream.upload(view, amd.pinned(noise(KiB, 1)))
        requests = [ctx.read(path, out) for _ in range(2)]  # The second finds the adapter cached.
        await ctx.read(path, AmdArray(blank(KiB)))
        assert [request.state for request in requests] == ["queued"] * 2
        cupy.streams[1] = 0
    await asyncio.gather(*requests)
    assert same(view.get(), content[:KiB])


async def test_an_exposed_pinned_array_needs_no_staging(ctx, content):
    ctx.expose(KV, array := amd.pinned(blank(MiB)))
    await (request := ctx.write(KV, AmdArray(content[:MiB])))
    assert request.route.path == "dma" and same(array, content[:MiB])


async def test_a_read_of_an_exposed_array_follows_the_work_on_it(ctx):
    ctx.expose(KV, array := AmdArray(blank(KiB)))
    with Stream(default=True) as stream:
        stream.hold()
        stream.upload(array, amd.pinned(content := noise(KiB)))
        request = ctx.read(KV, out := GpuArray(blank(KiB)))
        await ctx.read(KV, blank(KiB), after="idle")
        assert not request.done()
    await request
    assert same(out.get(), content)


@pytest.mark.parametrize(
    ("there", "here", "no_peers", "route"),
    [
        (AmdArray, lambda x: AmdArray(x, 1), 0, ("peer", None)),
        (AmdArray, lambda x: AmdArray(x, 1), 1, ("through-host", "GPU 1 has no peer access")),
        (AmdArray, GpuArray, 0, ("through-host", "cuda:0 and rocm:0 are of different vendors")),
        (GpuArray, AmdArray, 0, ("through-host", "rocm:0 and cuda:0 are of different vendors")),
    ],
)
async def test_between_gpus_the_route_names_the_path(
    ctx, content, hip, there, here, no_peers, route
):
    hip.no_peer_access = no_peers
    ctx.expose(KV, array := there(blank(content.size)))
    await (request := ctx.write(KV, here(content)))
    assert request.route.path == route[0] and (request.route.reason or "").startswith(
        route[1] or ""
    )
    assert same(array.get(), content)


@pytest.mark.usefixtures("no_collector")
async def test_a_copy_between_vendors_does_not_keep_the_exposed_array(content, hip):
    async with gpuio.Context() as ctx:
        ctx.expose(KV, array := AmdArray(blank(content.size)))
        await ctx.write(KV, GpuArray(content))
    alive = weakref.ref(array)
    del array
    await until(lambda: alive() is None)


async def test_a_managed_region_is_advised_and_prefetched_to_its_reader(content, hip):
    hip.advised, before = 0, hip.managed
    async with gpuio.Context(device="rocm") as ctx:
        await ctx.write(MANAGED, content)
        assert hip.managed == before + 1
        for out, path, prefetched_to in (
            (AmdArray(blank(MiB), 1), "managed", 1),
            (blank(MiB), "managed", -1),
            (AmdArray(blank(MiB), 0), "managed", 0),
            (GpuArray(blank(MiB)), "staged", -1),
        ):
            await (request := ctx.read(KV, out, 5))
            assert (request.route.path, hip.prefetched_to) == (path, prefetched_to)
            assert same(fetch(out), content[5:][:MiB])
    assert hip.advised == 0b11


async def test_where_the_host_cannot_share_managed_memory_it_is_plain(hip):
    hip.no_concurrent_managed = 1
    async with gpuio.Context(device="rocm") as ctx:
        await (request := ctx.write(MANAGED, b"abc"))
    assert request.route.reason.endswith("unified memory, as the host cannot use it beside rocm:0")


async def test_a_managed_array_is_a_buffer(ctx, path, content):
    data, out = amd.ManagedArray(content), amd.ManagedArray(blank(content.size))
    for source in (path, KV, f"{KV}2?pin=true"):
        out.host[:] = 0
        await ctx.write(source, data)
        await ctx.read(source, out)
        assert same(out.host, content)


async def test_a_pinned_array_is_used_again_once_its_stream_has_passed(ctx, cupy):
    array, on_gpu = ctx.empty(KiB, device="pinned"), AmdArray(blank(KiB))
    assert _gpu.locate(address := array.ctypes.data) == (-1, AMD)
    with Stream(default=True) as stream:
        stream.hold()
        stream.download(array, on_gpu)
        del array
        assert ctx.stats()["memory"]["pool_idle_bytes"] == 0
    await until(lambda: ctx.stats()["memory"]["pool_idle_bytes"])
    assert ctx.empty(KiB, device="pinned").ctypes.data == address


@pytest.mark.parametrize(("device", "index"), [(None, 0), ("cuda:1", 1), ("rocm:1", 1)])
async def test_with_a_rocm_build_cuda_stands_for_amd_s_gpus(ctx, cupy, device, index):
    array = ctx.empty(100, np.float32, device=device)
    assert array.device == index and _gpu.locate(array.base)[0] == AMD + index


@pytest.mark.parametrize(
    ("device", "error", "why"),
    [
        ("rocm:2", ValueError, "no device rocm:2"),
        ("rocm:0", gpuio.UnavailableError, "needs a ROCm build of cupy"),
    ],
)
async def test_the_error_names_a_device_that_is_unavailable(ctx, on_gpu, device, error, why):
    with pytest.raises(error, match=why):
        ctx.empty(1, device=device)


async def test_without_cupy_the_error_does_not_name_cuda_s_build_alone(ctx, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(gpuio.UnavailableError, match="ROCm build"):
        ctx.empty(1, device="rocm", framework="cupy")
