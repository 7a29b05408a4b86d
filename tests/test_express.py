"""Small cached reads by name, which skip the steps and the queue."""

import asyncio
import os

import pytest

import gpuio
from tests.gpu import GpuArray, Stream, fetch, pinned
from tests.support import KiB, blank, evict, run_python, same, until


@pytest.fixture
async def ctx(path):
    """It knows the file's disk, and the route to the GPU."""
    async with gpuio.Context() as context:
        await context.read(path, GpuArray(blank(KiB)))
        yield context


def hits(ctx):
    return ctx.stats()["cache"]["hits"]


def is_open(path):
    with os.scandir("/proc/self/fd") as descriptors:
        return any(os.path.realpath(each).startswith(str(path)) for each in descriptors)


@pytest.mark.parametrize("put", [GpuArray, bytearray])
async def test_each_gets_the_file_that_has_the_name_and_leaves_it_closed(ctx, path, content, put):
    outs = [put(blank(KiB)) for _ in range(300)]
    await asyncio.gather(*(ctx.read(path, out, at) for at, out in enumerate(outs)))
    assert all(same(fetch(out), content[at:][:KiB]) for at, out in enumerate(outs))
    assert hits(ctx) >= 1 and not is_open(path)

    await ctx.write(path, content[5000:][: 2 * KiB])
    await ctx.read(path, outs[0], KiB)
    assert same(fetch(outs[0]), content[5000 + KiB :][:KiB])
    with pytest.raises(gpuio.ShortReadError):
        await ctx.read(path, outs[0], KiB + 1)
    assert await ctx.read(path, outs[0], KiB + 1, partial=True) == KiB - 1
    evict(path)
    await ctx.read(path, outs[0])
    assert same(fetch(outs[0]), content[5000:][:KiB]) and not is_open(path)
    path.unlink()
    with pytest.raises(FileNotFoundError):
        await ctx.read(path, outs[0])


async def test_one_follows_its_stream(ctx, path, content):
    out, earlier = GpuArray(blank(KiB)), pinned(blank(KiB))
    with Stream() as stream:
        stream.hold()
        stream.upload(out, earlier)
        request = ctx.read(path, out, 7, after=stream)
        await ctx.stat(path)
    await request
    assert same(out.get(), content[7:][:KiB]) and not is_open(path)


@pytest.mark.parametrize("how", ["cancel", "deadline", "delete"])
async def test_one_in_flight_ends_as_any_request_does(ctx, path, content, cuda, how):
    out, cuda.lag_us = GpuArray(blank(KiB)), 200_000
    request = ctx.read(path, out, 9, timeout=0.05 if how == "deadline" else None)
    assert hits(ctx) == 1 and not request.done()
    if how == "delete":
        path.unlink()
    elif how == "cancel":
        request.cancel()
    await asyncio.gather(request, return_exceptions=True)
    cuda.lag_us = 0
    assert request.state == {"cancel": "cancelled", "deadline": "failed", "delete": "done"}[how]
    assert how != "deadline" or isinstance(request.exception(), gpuio.DeadlineError)
    assert same(out.get(), content[9:][:KiB])
    await until(lambda: not is_open(path))


async def test_a_fallback_is_still_refused(ctx, path, cuda):
    with pytest.raises(gpuio.UnavailableError, match="GPUDirect"):
        await ctx.read(f"file://{path}?fallback=false", GpuArray(blank(KiB)))


def test_thousands_in_flight_fit_a_low_descriptor_limit(path):
    program = """
        import asyncio, os, resource, sys, numpy as np, gpuio
        from tests.gpu import GpuArray

        async def main(path):
            rows, room = GpuArray(np.zeros((2000, 64), np.uint8)), len(os.listdir("/proc/self/fd"))
            resource.setrlimit(resource.RLIMIT_NOFILE, (room + 64, room + 64))
            async with gpuio.Context() as ctx:
                await ctx.read(path, rows[0])
                await asyncio.gather(*[ctx.read(path, rows[i], 64 * i) for i in range(2000)])
                assert ctx.stats()["cache"]["hits"]
            print(rows.get().tobytes() == open(path, "rb").read(2000 * 64))

        gpuio.run(main(sys.argv[1]))
    """
    assert run_python(program, path) == "True"
