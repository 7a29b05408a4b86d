"""Staging slots, and the copies between them and a GPU."""

import asyncio
import ctypes
import errno

import numpy as np
import pytest

import gpuio
from tests import gpu
from tests.gpu import GpuArray
from tests.support import KiB, MiB, blank, evict, noise, run_python, same, until


@pytest.mark.parametrize("budget", [256 * KiB, 5 * MiB])
async def test_staging_keeps_to_its_budget(path, content, budget):
    outs = [GpuArray(blank(content.size)) for _ in range(3)]
    async with gpuio.Context(staging_bytes=budget, threads=8) as ctx:
        assert ctx.stats()["memory"]["staging_bytes"] == 0
        await asyncio.gather(*(ctx.read(path, out) for out in outs))
        assert 0 < ctx.stats()["memory"]["staging_bytes"] <= budget
    assert all(same(out.get(), content) for out in outs)


@pytest.mark.parametrize(("cores", "cached"), [(2, True), (2, False), (16, True)])
async def test_with_few_cores_cached_pages_are_pinned_in_place(
    tmp_path, monkeypatch, cores, cached
):
    monkeypatch.setattr(gpuio._base.options, "usable_cores", lambda: cores)
    data, path = noise(66 * MiB), tmp_path / "x"
    data.tofile(path)
    if not cached:
        evict(path)
    out = GpuArray(blank(67 * MiB))
    async with gpuio.Context(engine="native") as ctx:
        request = ctx.read(path, out[: 64 * MiB + 1], 77)
        await request
        assert await ctx.read(path, out, 77, partial=True) == data.size - 77
        await until(lambda: not ctx.stats()["memory"]["pinned_page_cache_bytes"])
    if cached:
        assert request.route.path == ("page-cache-in-place" if cores == 2 else "page-cache")
    assert same(out.get(), np.concatenate([data[77:], blank(MiB + 77)]))


async def test_scattered_pieces_take_few_launches_and_no_copies(ctx, path, cuda):
    out = GpuArray(blank(2000, 64))
    launches, copies = cuda.launches, cuda.copies
    await ctx.read_many(path, out, np.arange(2000) * 999, rows=np.arange(2000)[::-1])
    assert (cuda.launches - launches, cuda.copies - copies) == (4, 0)


async def test_an_urgent_read_does_not_wait_for_a_gpu_that_is_full(ctx, path, content, cuda):
    out = GpuArray(blank(4 * KiB))
    cuda.gpu_is_full = 1
    await ctx.read(path, out)
    assert same(out.get(), content[: 4 * KiB])

    # The kernel that was revoked runs at last, and must copy nothing.
    with gpu.Stream() as stream:
        stream.upload(out, blank(4 * KiB))
    cuda.gpu_is_full = 0
    await ctx.aclose()
    assert same(out.get(), blank(4 * KiB))


async def test_refused_pinning_is_slower_and_says_so(path, content, cuda):
    out = GpuArray(blank(content.size))
    cuda.refuse_pinning = 1
    async with gpuio.Context(engine="native") as ctx:
        request = ctx.read(path, out)
        await request
        with pytest.raises(gpuio.UnavailableError, match="pin"):
            await ctx.read(f"file://{path}?fallback=false", out)
    assert "refuses to pin" in request.route.reason
    assert same(out.get(), content)


async def test_a_fault_on_the_gpu_is_an_error_that_names_it(ctx, path, content, cuda):
    out = GpuArray(blank(content.size))
    cuda.fail_copies = 1
    for request in (ctx.read(path, out), ctx.write(path, out)):
        with pytest.raises(OSError, match="CUDA_ERROR_ILLEGAL_ADDRESS") as caught:
            await request
        assert (caught.value.errno, caught.value.filename) == (errno.EIO, str(path))
    assert same(path.read_bytes(), content)


async def test_a_buffer_decides_its_device_and_the_caller_keeps_its_own(ctx, path, content, cuda):
    first, second = GpuArray(blank(100), device=0), GpuArray(blank(5 * MiB), device=1)
    current = ctypes.c_int()
    with gpu.on_device(0):
        await ctx.read_many(path, [first, second], [1, 2])
        gpu.call("cuCtxGetDevice", ctypes.byref(current))
    assert current.value == 0
    assert same(first.get(), content[1:101])
    assert same(second.get(), content[2:][: 5 * MiB])


async def test_closing_gives_everything_back_to_the_driver(path, content, cuda):
    out = GpuArray(blank(content.size))
    before = (cuda.registrations, cuda.streams, cuda.events, cuda.allocations)
    async with gpuio.Context() as ctx:
        await ctx.read(path, out)
        await ctx.write(path, out[:100])
    assert (cuda.registrations, cuda.streams, cuda.events, cuda.allocations) == before


def test_host_io_neither_loads_nor_initialises_cuda(path):
    program = """
        import sys, gpuio
        with gpuio.Context() as ctx:
            ctx.read(sys.argv[1], bytearray(100))
        print("libcuda" in open("/proc/self/maps").read(), "cupy" in sys.modules)

        from tests import fakes
        cuda, _ = fakes.load()
        with gpuio.Context() as ctx:
            ctx.read(sys.argv[1], bytearray(100))
        print(cuda.initialised)
    """
    assert run_python(program, path).split() == ["False", "False", "0"]


def test_a_gpu_that_is_not_used_gets_no_context_and_cupy_is_not_needed(path):
    program = """
        import sys, gpuio, numpy
        from tests import gpu
        with gpuio.Context() as ctx:
            ctx.read(sys.argv[1], gpu.GpuArray(numpy.zeros(100), device=1))
        print(bin(gpu.cuda_controls.contexts), "cupy" in sys.modules)
    """
    assert run_python(program, path, GPUIO_TEST_STANDIN="1") == "0b10 False"


@pytest.mark.parametrize("lag_us", [0, 100, 3000])
@pytest.mark.parametrize("kind", ["file", "region"])
async def test_a_lone_small_read_that_the_caller_launches_keeps_every_guarantee(
    ctx, cuda, shm, path, content, kind, lag_us
):
    """With each lag, the copy ends within the call, or a worker finishes or revokes it."""
    source = path if kind == "file" else "mem://localhost/x?pin=true"
    await ctx.write(source, content)
    outs, seen = GpuArray(blank(40, 4 * KiB)), []
    async with ctx.open(source) as handle:
        await handle.read(outs[0])
        cuda.lag_us = lag_us
        for row in range(40):
            await asyncio.sleep(0.001)
            request = handle.read(outs[row], row) if row % 2 else ctx.read(source, outs[row], row)
            if row % 3:
                assert await request == request.transferred == 4 * KiB
            else:
                request.cancel()
                await asyncio.gather(request, return_exceptions=True)
            seen.append(outs[row].get())
            assert not row % 3 or same(seen[-1], content[row:][: 4 * KiB])
        await asyncio.sleep(0.001)
        with pytest.raises(gpuio.ShortReadError):
            await ctx.read(source, outs[0], content.size - 1)
    await ctx.aclose()
    assert same(outs[1:].get(), np.array(seen[1:])) and not ctx.stats()["memory"]["staging_bytes"]


@pytest.mark.parametrize("write", [False, True])
async def test_adjacent_buffers_from_separate_allocations_are_copied_correctly(
    request, tmp_path, write
):
    if not gpu.IS_REAL:  # A real driver packs blocks of this size by itself.
        request.getfixturevalue("cuda").packs = 1
    data, path = noise(4 * MiB).reshape(8, -1), tmp_path / "x"
    (blank(data.size) if write else data).tofile(path)
    buffers = [GpuArray(row if write else blank(row.size)) for row in data]
    assert data[0].size in np.diff([buffer.base for buffer in buffers])
    async with gpuio.Context(engine="native") as ctx:
        await (ctx.write_many if write else ctx.read_many)(path, buffers, np.arange(8) << 19)
    assert same(np.stack([buffer.get() for buffer in buffers]), data)
    assert path.read_bytes() == data.tobytes()
