"""The types of results in a blocking context."""

from typing import Any, assert_type

import numpy as np

import gpuio


def transfers(ctx: gpuio.BlockingContext, wait: bool = True) -> None:
    buffer = np.zeros((2, 4), np.uint8)
    assert_type(ctx.write("x", buffer, durable=True, priority="urgent"), int)
    assert_type(ctx.read("x", buffer, partial=True, timeout=60), int)
    assert_type(ctx.read_many("x", buffer, [0, 4], rows=[1, 0]), int)
    assert_type(ctx.write_many("x", buffer, [0, 4], wait=True), int)
    request = assert_type(ctx.read("x", buffer, wait=False), gpuio.Request[int])
    assert_type(request.result(timeout=60), int)
    assert_type(ctx.read("x", buffer, wait=wait), int | gpuio.Request[int])

    untyped: Any = "x"  # An argument of unknown type, as argparse gives, must not hide the result.
    assert_type(ctx.read(untyped, buffer), int)


def names(ctx: gpuio.BlockingContext) -> None:
    ctx.write("a", b"a")
    assert_type(ctx.stat("a"), gpuio.Stat)
    assert_type(ctx.list("."), list[str])
    assert_type(ctx.scandir("."), list[gpuio.DirEntry])
    assert_type(ctx.mkdir("folder", parents=True, wait=False), gpuio.Request[None]).result()
    assert_type(ctx.rmdir("folder", wait=False), gpuio.Request[None]).result()
    assert_type(ctx.rename("a", "b"), None)
    assert_type(ctx.remove("b", wait=False), gpuio.Request[None]).result()


def handles(ctx: gpuio.BlockingContext) -> None:
    with ctx.open("x", "w") as handle:
        assert_type(handle, gpuio.BlockingHandle)
        assert_type(handle.write(b"abcd"), int)
        assert_type(handle.write_many([b"e"], [4], wait=False), gpuio.Request[int])
    handle = ctx.open("x")
    assert_type(handle.read(bytearray(2)), int)
    assert_type(handle.read_many([bytearray(2)], [0]), int)
    assert_type(handle.stat(), gpuio.Stat)
    handle.close()


def arrays(ctx: gpuio.BlockingContext) -> None:
    with ctx.array("x.npy", (8, 2), np.float32, mode="w+") as array:
        assert_type(array, gpuio.BlockingArray)
        assert_type(array.store(0, 1), None)
        assert_type(array.fetch(0, wait=False), gpuio.Request[Any])
        assert_type(array.prefetch(0, 4), gpuio.Request[None])
        assert_type(array.sync(), None)
        for batch in assert_type(gpuio.batches(array, 4), gpuio.Batches):
            assert_type(batch, Any)
    for chunk in assert_type(ctx.stream("x.npy"), gpuio.Stream):
        assert_type(chunk, gpuio.Chunk)
    with gpuio.open("x.npy", device="cpu") as array:
        assert_type(array, gpuio.BlockingArray)
        assert_type(array.shape, tuple[int, ...])
        assert_type(array[0], Any)


def checkpoints(ctx: gpuio.BlockingContext) -> None:
    state = {"w": np.ones(3)}
    assert_type(ctx.save("x.safetensors", state), int)
    saving = assert_type(ctx.save("x.safetensors", state, wait=False), gpuio.Saving)
    assert_type(saving.captured.result(), None)
    assert_type(saving.result(), int)
    assert_type(ctx.load("x.safetensors"), Any)
    loading = assert_type(ctx.load("x.safetensors", wait=False), gpuio.Loading)
    assert_type(loading.ready("w").result(timeout=60), Any)
    assert_type(ctx.inspect("x.safetensors"), gpuio.Contents)
    run = assert_type(ctx.checkpoints("run", keep=1), gpuio.BlockingCheckpoints)
    assert_type(run.save(np.int64(1), state), int)
    assert_type(run.save(2, state, wait=False), gpuio.Saving).result()
    assert_type(run.latest(), int | None)
    assert_type(run.steps(), list[int])
    assert_type(run.load(wait=False), gpuio.Loading).result()
    assert_type(run.remove(2), None)


def statistics(ctx: gpuio.Context | gpuio.BlockingContext) -> None:
    stats = assert_type(ctx.stats(), gpuio.ContextStats)
    assert_type(stats["memory"]["staging_bytes"], int)
    for classes in stats["targets"].values():
        assert_type(classes["urgent"]["latency_s"]["p99"], float | None)
    assert_type(ctx.time(), float)


def of_either_kind(blocking: bool) -> None:
    assert_type(gpuio.Context(blocking=blocking), gpuio.Context | gpuio.BlockingContext)


with gpuio.Context(device="cpu") as ctx:
    assert_type(ctx, gpuio.BlockingContext)
    for job in (transfers, names, handles, arrays, checkpoints, statistics):
        job(ctx)
    with gpuio.serve(ctx, ".", ucx=False, libfabric=False) as server:
        assert_type(server.url, str)

unentered = assert_type(gpuio.Context(blocking=True, threads=2), gpuio.BlockingContext)
assert_type(unentered.read("x", bytearray(1)), int)
unentered.close()
