"""The types of results in an async context."""

import asyncio
from typing import Any, assert_type

import numpy as np

import gpuio


async def transfers(ctx: gpuio.Context) -> None:
    buffer = np.zeros((2, 4), np.uint8)
    assert_type(await ctx.write("x", buffer, durable=True, priority="urgent"), int)
    assert_type(await ctx.read("x", buffer, timeout=60, priority=gpuio.Priority.URGENT), int)
    assert_type(await ctx.read_many("x", buffer, [0, 4], rows=[1, 0]), int)
    assert_type(await ctx.write_many("x", buffer, [0, 4]), int)
    request = assert_type(ctx.read("x", buffer), gpuio.Request[int])
    assert_type(await request, int)
    assert_type(request.result(), int)
    assert_type(request.route, gpuio.Route | None)
    assert_type(await asyncio.create_task(ctx.read("x", buffer)), int)
    assert_type(await asyncio.wait_for(ctx.read("x", buffer), 60), int)


async def names(ctx: gpuio.Context) -> None:
    await ctx.write("a", b"a")
    assert_type(await ctx.stat("a"), gpuio.Stat)
    assert_type(await ctx.list("."), list[str])
    assert_type(await ctx.scandir("."), list[gpuio.DirEntry])
    assert_type(await ctx.mkdir("folder", parents=True, exist_ok=True), None)
    assert_type(await ctx.rmdir("folder"), None)
    assert_type(await ctx.rename("a", "b"), None)
    assert_type(await ctx.remove("b"), None)


async def handles(ctx: gpuio.Context) -> None:
    async with ctx.open("x", "w") as handle:
        assert_type(handle, gpuio.Handle)
        assert_type(await handle.write(b"abcd"), int)
        assert_type(await handle.write_many([b"e"], [4]), int)
    handle = assert_type(await ctx.open("x"), gpuio.Handle)
    assert_type(await handle.read(bytearray(2)), int)
    assert_type(await handle.read_many([bytearray(2)], [0]), int)
    assert_type(await handle.stat(), gpuio.Stat)
    await handle.aclose()


async def arrays(ctx: gpuio.Context) -> None:
    async with ctx.array("x.npy", (8, 2), np.float32, mode="w+") as array:
        assert_type(array, gpuio.Array)
        assert_type(array.shape, tuple[int, ...])
        assert_type(await array.store(0, 1), None)
        assert_type(await array.fetch(0), Any)
        assert_type(await array.prefetch(0, 4), None)
        assert_type(await array.sync(), None)
        async for batch in assert_type(gpuio.batches(array, 4), gpuio.Batches):
            assert_type(batch, Any)
    async for chunk in assert_type(ctx.stream("x.npy"), gpuio.Stream):
        assert_type(chunk, gpuio.Chunk)


async def checkpoints(ctx: gpuio.Context) -> None:
    saving = assert_type(ctx.save("x.safetensors", {"w": np.ones(3)}), gpuio.Saving)
    assert_type(await saving.captured, None)
    assert_type(await saving, int)
    loading = assert_type(ctx.load("x.safetensors"), gpuio.Loading)
    assert_type(await loading.ready("w"), Any)
    assert_type(await loading, Any)
    assert_type(loading.missing, list[str])
    contents = assert_type(await ctx.inspect("x.safetensors"), gpuio.Contents)
    assert_type(contents.tensors["w"], gpuio.TensorInfo)
    run = assert_type(ctx.checkpoints("run", keep=None), gpuio.Checkpoints)
    assert_type(await assert_type(run.save(1, {"step": 1}), gpuio.Saving), int)
    assert_type(await run.latest(), int | None)
    assert_type(await run.steps(), list[int])
    await assert_type(run.load(), gpuio.Loading)


async def main() -> int:
    async with gpuio.Context(device="cpu") as ctx:
        assert_type(ctx, gpuio.Context)
        with ctx.trace() as trace:
            for job in (transfers, names, handles, arrays, checkpoints):
                await job(ctx)
        assert_type(trace.requests, list[gpuio.Record])
        async with gpuio.serve(ctx, ".", ucx=False, libfabric=False) as server:
            assert_type(server, gpuio.Server)
        assert_type(ctx.stats(), gpuio.ContextStats)

    unentered = assert_type(gpuio.Context(), gpuio.Context)
    count = assert_type(await unentered.read("x", bytearray(1)), int)
    await unentered.aclose()
    return count


assert_type(gpuio.run(main()), int)
