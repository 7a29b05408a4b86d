"""Regions and GPUs: pinning, unified memory, exposed arrays, peers, and their streams."""

import asyncio
import gc
from concurrent import futures

import numpy as np
import pytest

import gpuio
from gpuio._core import open_limit
from gpuio.transports.memory._region_table import regions
from gpuio.transports.memory._transport import MemoryTransport
from tests import gpu
from tests.gpu import GpuArray, fetch
from tests.support import KiB, MiB, blank, noise, run_python, same, until

pytestmark = pytest.mark.usefixtures("shm")

KV = "mem://localhost/kv"
PINNED, MANAGED = f"{KV}?pin=true", f"{KV}?managed=true"


async def test_a_pinned_region_needs_no_staging_and_another_says_so(ctx, content):
    out = GpuArray(blank(content.size))
    await ctx.write(PINNED, GpuArray(content))
    await (request := ctx.read(KV, out))
    assert request.route == ("mem", "native", "dma", None) and same(out.get(), content)
    assert ctx.stats()["memory"]["staging_bytes"] == 0

    await (request := ctx.write(f"{KV}2", out))
    assert request.route[2:] == ("staged", "the region is not pinned: add ?pin=true")
    await (request := ctx.read(f"{KV}2?pin=true", out))
    assert request.route.path == "dma"


async def test_it_is_registered_once_for_all_and_until_the_last_view_goes(cuda):
    out = GpuArray(blank(20, MiB))
    before = cuda.registrations
    async with gpuio.Context() as one, gpuio.Context() as two:
        view = await one.map(PINNED, MiB, create=True, framework="numpy")
        assert cuda.registrations == before + 1
        await asyncio.gather(*(each.read(PINNED, out[i]) for i, each in enumerate((one, two) * 10)))
        assert cuda.registrations == before + 3  # Each context pins its copy kernel's tables.
    view[:] = 1
    assert cuda.registrations == before + 1
    del view
    await until(lambda: cuda.registrations == before)


async def test_scattered_blocks_take_one_launch_and_a_whole_region_one_copy(ctx, cuda):
    await ctx.write(PINNED, out := GpuArray(noise(6 * MiB).reshape(-1, 32 * KiB)))
    launches, copies = cuda.launches, cuda.copies
    await ctx.read_many(PINNED, out, np.arange(192)[::-1] * 32 * KiB)
    await ctx.write(PINNED, out)
    assert (cuda.launches - launches, cuda.copies - copies) == (1, 1)
    assert same(out.get(), noise(6 * MiB).reshape(192, -1)[::-1])


async def test_blocks_far_apart_in_a_region_of_over_4_gib_are_exact(ctx):
    content, offsets = noise(3 * 4096).reshape(3, -1), [(4 << 30) + 8192, 16, (2 << 30) + 1]
    if gpu.IS_REAL:
        await ctx.map(PINNED, (4 << 30) + MiB, create=True, framework="numpy")
    else:  # The stand-in driver pins pages that have never been touched.
        ctx.expose(KV, gpu.pinned_untouched((4 << 30) + MiB))
    await ctx.write_many(KV, GpuArray(content), offsets)
    await (request := ctx.read_many(KV, out := GpuArray(blank(3, 4096)), offsets))
    await ctx.read(KV, on_host := blank(4096), offsets[0])
    assert same(out.get(), content) and same(on_host, content[0]) and request.route.path == "dma"


@pytest.mark.parametrize("write", [False, True])
async def test_an_urgent_request_does_not_wait_for_a_gpu_that_is_full(ctx, cuda, write):
    content = noise(4 * KiB)
    view = await ctx.map(PINNED, content.size, create=True, framework="numpy")
    buffer = GpuArray(content if write else blank(content.size))
    view[:] = 0 if write else content
    cuda.gpu_is_full = 1
    await (ctx.write if write else ctx.read)(PINNED, buffer, priority="urgent")
    assert same(view, content) and same(buffer.get(), content)
    view[:] = 9  # The kernel must neither copy nor overwrite this when it finally runs.
    cuda.gpu_is_full = 0
    await ctx.aclose()
    assert (view == 9).all() and same(buffer.get(), content)


async def test_where_pinning_is_refused_transfers_are_staged_and_a_map_raises(ctx, cuda, content):
    cuda.refuse_pinning = 1
    await (request := ctx.write(PINNED, GpuArray(content)))
    assert request.route.path == "staged" and "region cannot be pinned" in request.route.reason
    with pytest.raises(gpuio.UnavailableError, match="leave out"):
        await ctx.map(PINNED)
    assert same(await ctx.map(KV), content)
    with pytest.raises(gpuio.UnavailableError, match="kv2"):
        await ctx.map(f"{KV}2?pin=true", 1, create=True)
    with pytest.raises(gpuio.UnavailableError, match="made without"):
        await ctx.map(f"{MANAGED}&fallback=false")
    assert await ctx.list("mem://localhost/") == ["kv"]
    cuda.refuse_pinning = 0
    await ctx.map(PINNED, framework="numpy")
    await (request := ctx.write(PINNED, GpuArray(content)))
    assert request.route[2:] == ("dma", None)


async def test_a_managed_region_is_advised_and_prefetched_to_its_reader(ctx, cuda, shm, content):
    cuda.advised = cuda.prefetches = cuda.prefetched_bytes = 0
    before = cuda.managed
    await ctx.write(MANAGED, content)
    assert (cuda.managed - before, cuda.advised, cuda.prefetches) == (1, 0, 0)
    assert not shm.exists() or not list(shm.iterdir())

    for device, advised in ((1, 0b10), (0, 0b11), (-1, 0b11)):
        out = blank(MiB) if device < 0 else GpuArray(blank(MiB), device)
        await (request := ctx.read(KV, out, 5))
        assert same(fetch(out), content[5:][:MiB]) and request.route[2:] == ("managed", None)
        assert (cuda.prefetched_to, cuda.advised) == (device, advised)
    assert (cuda.prefetches, cuda.prefetched_bytes) == (3, 3 * MiB)
    await ctx.remove(KV)
    del request
    gc.collect()
    await until(lambda: cuda.managed == before)


async def test_where_the_host_cannot_share_managed_memory_it_is_plain(ctx, cuda):
    cuda.no_concurrent_managed = 1
    await (request := ctx.write(MANAGED, b"abc"))
    assert "not unified memory" in request.route.reason
    assert bytes(await ctx.map(KV)) == b"abc"


async def test_a_managed_array_is_a_buffer_on_every_transport(way, managed, tmp_path, content):
    data, out = gpu.ManagedArray(content), gpu.ManagedArray(blank(content.size))
    async with way.context() as ctx:
        for source in (way.uri(tmp_path / "x"), KV, f"{KV}2?pin=true", f"{KV}3?managed=true"):
            out.host[:] = 0
            await ctx.write(source, data)
            await ctx.read(source, out)
            assert same(out.host, content)


@pytest.mark.parametrize("kind", ["gpu", "pinned"])
@pytest.mark.parametrize("on_handle", [False, True])
async def test_a_read_of_an_exposed_array_follows_the_work_on_it(ctx, kind, on_handle):
    content, out = noise(KiB), blank(KiB)
    array = GpuArray(blank(KiB)) if kind == "gpu" else gpu.pinned(blank(KiB))
    ctx.expose(KV, array)
    origin = gpu.pinned(content) if kind == "gpu" else GpuArray(content)
    async with ctx.open(KV) as handle:
        await handle.read(out)
        with gpu.Stream(default=True) as stream:
            stream.hold()
            stream.upload(array, origin) if kind == "gpu" else stream.download(array, origin)
            request = handle.read(out) if on_handle else ctx.read(KV, out)
            await ctx.read(KV, blank(KiB), after="idle")
            assert not request.done()
        await request
    assert same(out, content)


@pytest.mark.parametrize("has_peers", [False, True])
async def test_between_gpus_peer_access_is_used_where_there_is_any(ctx, cuda, has_peers):
    cuda.no_peer_access, cuda.peers = not has_peers, 0
    ctx.expose(KV, GpuArray(content := noise(64 * KiB).reshape(64, -1), device=0))
    out = GpuArray(blank(64, KiB), device=1)
    with gpu.on_device(0):
        await (request := ctx.read_many(KV, out, np.arange(64) * KiB))
        assert gpu.current_device() == 0
    assert same(out.get(), content) and cuda.peers == (0b10 if has_peers else 0)
    slower = ("through-host", "GPU 1 has no peer access to GPU 0")
    assert request.route[2:] == (("peer", None) if has_peers else slower)


@pytest.mark.parametrize("is_granted", [False, True])
async def test_pooled_memory_is_reached_by_kernels_only_where_that_is_granted(
    ctx, cuda, is_granted
):
    cuda.pooled, cuda.shares_pools = 1, is_granted
    ctx.expose(KV, region := GpuArray(content := noise(64 * KiB).reshape(64, -1), device=0))
    out, offsets, launches = GpuArray(blank(64, KiB), device=1), np.arange(64) * KiB, cuda.launches
    await (request := ctx.read_many(KV, out, offsets[::-1]))
    await ctx.write_many(KV, out, offsets)
    assert same(out.get(), content[::-1]) and same(region.get(), content[::-1])
    assert request.route.path == ("peer" if is_granted else "through-host")
    assert is_granted or "memory pool" in request.route.reason
    assert (cuda.launches > launches) == is_granted


def test_a_gpu_that_no_buffer_is_on_gets_no_context(shm):
    program = f"""
        import numpy, gpuio
        from gpuio.transports.memory import _shm
        from tests import gpu
        _shm.SHM_ROOT, out = {str(shm.parent)!r}, gpu.GpuArray(numpy.zeros(1 << 20), device=1)
        with gpuio.Context() as ctx:
            ctx.write("mem://localhost/a?pin=true", out)
            ctx.write("mem://localhost/b?managed=true", out)
            ctx.empty(1, device="pinned")
        print(bin(gpu.cuda_controls.contexts), gpu.current_device())
    """
    assert run_python(program, GPUIO_TEST_STANDIN="1") == "0b10 None"


async def test_a_read_follows_every_gpu_that_has_a_view(cuda):
    async with gpuio.Context(device="cuda:0") as ctx, gpuio.Context(device="cuda:1") as other:
        view = await ctx.map(PINNED, 3, create=True, framework="numpy")
        await other.map(PINNED, framework="numpy")
        for device in (0, 1):
            origin = GpuArray(np.full(3, device + 1, np.uint8), device)
            with gpu.Stream(device, default=True) as stream:
                stream.hold()
                stream.download(view, origin)
                request = ctx.read(KV, out := blank(3))
            await request
            assert (out == device + 1).all()


async def test_a_long_list_follows_its_regions_gpus_and_its_call_resolves_few(ctx, monkeypatch):
    sources, out = [f"{KV}{number}" for number in range(100)], blank(100, 3)
    for source in sources[:-1]:
        ctx.expose(source, np.zeros(3, np.uint8))
    ctx.expose(sources[-1], array := GpuArray(blank(3), device=0))
    origin, checked = gpu.pinned(np.full(3, 7, np.uint8)), []
    monkeypatch.setattr(MemoryTransport, "check", lambda _, source: checked.append(source))
    with gpu.Stream(default=True) as stream:
        stream.hold()
        stream.upload(array, origin)
        request = ctx.read_many(sources, out, [0] * 100)
        assert len(checked) <= 2
        await asyncio.sleep(0.05)
    await request
    assert (out[-1] == 7).all() and not out[:-1].any()


async def test_a_long_list_makes_unified_memory_on_the_gpu_that_was_current_at_the_call(ctx, cuda):
    sources = [f"{KV}{number}{'?managed=true' * (number % 2)}" for number in range(70)]
    with gpu.on_device(1):
        request = ctx.write_many(sources, blank(70, 8), [0] * 70)
    with gpu.on_device(0):
        await request
    assert [regions.try_open(f"kv{number}").device for number in range(70)] == [-1, 1] * 35


async def test_a_write_from_two_devices_that_is_too_long_changes_nothing(ctx):
    view = await ctx.map(KV, 100, create=True)
    async with ctx.open(KV, "r+") as handle:
        with pytest.raises(OSError, match="never grows"):
            await handle.write_many([blank(10), GpuArray(blank(10))], [0, 95])
    assert not view.any()


@pytest.mark.parametrize("framework", [None, "torch"])
async def test_kernels_load_from_and_store_to_a_mapped_region(ctx, framework):
    library = gpu.framework_on_a_real_gpu(framework or "cupy")
    view = await ctx.map(PINNED, (4, 1000), np.float32, create=True, framework=framework)
    assert type(view).__module__.startswith(library.__name__) and "cuda" in str(view.device).lower()
    await ctx.write(PINNED, np.arange(4000, dtype=np.float32))
    for _ in range(200):
        view += 1
    await ctx.read(KV, out := np.empty(4000, np.float32))
    assert (out == np.arange(4000) + 200).all()
    await ctx.remove(KV)
    await ctx.aclose()
    assert float((view * 2)[3, 999]) == 2 * 4199


@pytest.mark.parametrize("put", [GpuArray, np.array])
async def test_an_urgent_read_by_name_keeps_every_promise(ctx, content, put):
    await ctx.write(PINNED, GpuArray(content[:MiB]))
    out = put(blank(KiB))
    for offset in (0, 77):
        assert await ctx.read(PINNED, out, offset, priority="urgent") == KiB
        assert same(fetch(out), content[offset:][:KiB])
    with pytest.raises(gpuio.ShortReadError):
        await ctx.read(PINNED, out, MiB - 5, priority="urgent")
    assert await ctx.read(PINNED, out, MiB - 5, partial=True, priority="urgent") == 5
    with pytest.raises(gpuio.DeadlineError):
        await ctx.read(PINNED, out, priority="urgent", timeout=0)

    await ctx.remove(KV)
    with pytest.raises(FileNotFoundError):
        await ctx.read(PINNED, out, priority="urgent")
    await ctx.write(KV, GpuArray(content[MiB:]))
    await ctx.read(KV, out, priority="urgent")
    assert same(fetch(out), content[MiB:][:KiB])
    with pytest.raises(gpuio.UnavailableError, match="not pinned"):
        await ctx.read(f"{KV}?fallback=false", GpuArray(blank(KiB)), priority="urgent")


def test_requests_that_have_to_wait_keep_to_the_caller_s_gpu(cuda):
    elsewhere, origin = GpuArray(blank(1), 0), GpuArray(noise(100), 1)
    with gpuio.Context() as ctx, gpu.Stream(1, default=True) as stream:
        stream.hold()
        requests = [ctx.write(MANAGED, origin, wait=False)]
        stream.release()
        for number in range(300):
            source = f"{KV}{number}?pin=true"
            requests.append(ctx.map(source, 1, create=True, framework="numpy", wait=False))
        for request in requests:
            request.result()
        names = ctx.list("mem://localhost/")
        assert len(names) == 301 and {regions.try_open(name).backing_gpus for name in names} == {
            (1,)
        }
    del elsewhere


@pytest.mark.parametrize("maker", ["save", "array", "write"])
def test_a_managed_region_that_is_made_after_a_wait_is_on_the_caller_s_gpu(
    cuda, monkeypatch, maker
):
    monkeypatch.setattr(open_limit, "MAX_PERMITS", 1)
    elsewhere, sources = GpuArray(blank(1), 0), [f"{KV}{n}?managed=true" for n in range(20)]
    with gpuio.Context() as ctx, gpu.on_device(1):
        if maker == "array":
            for source in sources:
                ctx.array(source, 8, mode="w+", device="cpu").close()
        else:
            futures.wait([getattr(ctx, maker)(x, np.ones(3), wait=False) for x in sources])
        assert {regions.try_open(f"kv{n}").device for n in range(20)} == {1}
    del elsewhere
