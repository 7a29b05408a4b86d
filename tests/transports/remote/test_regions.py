"""Regions of another process, on the host and on a GPU."""

import asyncio
import errno

import numpy as np
import pytest

import gpuio
from gpuio.transports.remote import ucx
from tests import gpu
from tests.remote import ServerProcess
from tests.support import KiB, MiB, blank, noise, same, until

SIZE = 40 * MiB

PROGRAM = """
    import sys, gpuio
    from tests.support import noise
    array = noise(40 << 20)
    if sys.argv[1] == "gpu":
        from tests.gpu import GpuArray
        array = GpuArray(array)
    with gpuio.Context() as ctx:
        ctx.expose("mem://localhost/kv", array)
        with gpuio.serve(ctx, regions=["kv"], writable=True) as server:
            print(server.url, flush=True)
            sys.stdin.read()
"""


@pytest.fixture
async def regions(shm):
    """Give the start of the regions' URIs, and the server's context."""
    names = ["kv", "a b&c", "fixed", "later"]
    async with gpuio.Context() as ctx, gpuio.serve(ctx, regions=names, writable=True) as server:
        yield f"{server.url}/?region=", ctx


@pytest.mark.parametrize("there", ["host", "gpu"])
@pytest.mark.parametrize("here", ["host", "gpu"])
async def test_another_process_s_array_is_read_and_written(ctx, via, here, there):
    if "ucx" in via and "gpu" in (here, there) and not gpu.IS_REAL:
        pytest.skip("UCX cannot use the stand-in driver")
    put, model = gpu.GpuArray if here == "gpu" else np.array, noise(SIZE).reshape(-1, 128 * KiB)
    with ServerProcess(there, program=PROGRAM) as server:
        source, out = f"{server.url}/?region=kv&{via}", put(blank(*model.shape))
        await (request := ctx.read(source, out))
        assert same(gpu.fetch(out), model)
        assert (request.route.path == "cuda_ipc") == ("ucx" in via and here == there == "gpu")

        rows = np.random.default_rng(0).permutation(len(model))[:50]
        await ctx.write_many(source, out, rows * model.shape[1])
        await ctx.write(source, put(blank(7)))
        model[rows], model[0, :7] = model[:50].copy(), 0xEE
        await ctx.read_many(source, out, np.arange(len(model)) * model.shape[1])
        assert same(gpu.fetch(out), model)


@pytest.mark.parametrize(
    ("query", "settings", "is_asked_for"),
    [
        ("", {}, False),
        ("&use_gdr=false", {}, False),
        ("&trusted=false", {"trusted_network": True}, False),
        ("&via=ucx", {}, True),
        ("&use_gdr=true", {}, True),
        ("&trusted=true", {}, True),
        ("", {"trusted_network": True}, True),
    ],
)
async def test_ucx_is_opened_between_gpu_arrays_only_if_it_is_asked_for(
    shm, monkeypatch, query, settings, is_asked_for
):
    opened = []

    async def refuse(address):
        opened.append(address)
        raise gpuio.UnavailableError("UCX cannot start")

    monkeypatch.setattr(ucx, "why_missing", lambda: None)
    monkeypatch.setattr(ucx.UcxEndpoint, "open", refuse)
    async with gpuio.Context(**settings) as ctx, gpuio.serve(ctx, regions=["kv"]) as server:
        ctx.expose("mem://localhost/kv", gpu.GpuArray(content := noise(MiB)))
        source, out = f"{server.url}/?region=kv{query}", gpu.GpuArray(blank(MiB))
        await (request := ctx.read(source, out))
    assert same(out.get(), content) and request.route.engine == "tcp"
    assert bool(opened) == is_asked_for
    assert ("cannot start" if is_asked_for else "add ?via=ucx") in request.route.reason


async def test_a_region_has_its_size_and_keeps_it(ctx, regions, via):
    start, theirs = regions
    theirs.expose("mem://localhost/kv", array := noise(9 * MiB))
    source, before, out = f"{start}kv&{via}", array.copy(), blank(5 * MiB)
    assert (await ctx.stat(source)).size == array.size
    assert await ctx.read(source, out, 8 * MiB, partial=True) == MiB
    assert same(out[:MiB], array[-MiB:]) and (out[MiB:] == 0xEE).all()
    with pytest.raises(gpuio.ShortReadError):
        await ctx.read_many(source, blank(2, 10), [0, array.size - 9])
    async with ctx.open(source, "r+") as handle:
        for request in (ctx.write(source, blank(9 * MiB + 1)), handle.write(out, 5 * MiB)):
            with pytest.raises(OSError, match="never grows"):
                await request
    assert same(array, before)


async def test_only_the_named_regions_are_there(ctx, regions):
    start, theirs = regions
    for name in ("kv", "a%20b%26c", "secret"):
        await theirs.write(f"mem://localhost/{name}", b"123")
    assert await ctx.list(start) == ["a b&c", "kv"] and (await ctx.stat(start)).is_dir
    assert await ctx.read(f"{start}a%20b%26c", blank(3)) == 3
    for name in ("secret", "later", "../kv", "dev/dax0.0"):
        for request in (ctx.stat(start + name), ctx.write(start + name, b"1")):
            with pytest.raises(FileNotFoundError):
                await request
    with pytest.raises(FileNotFoundError, match="regions only"):
        await ctx.list(start.partition("?")[0])
    await theirs.write("mem://localhost/later", b"12")
    assert (await ctx.stat(f"{start}later")).size == 2


async def test_what_a_region_cannot_do_is_refused(ctx, regions, via):
    start, theirs = regions
    theirs.expose("mem://localhost/fixed", b"read-only")
    source = f"{start}fixed&{via}"
    for code, call in (
        (errno.EACCES, lambda: ctx.write(source, b"x")),
        (errno.ENOTSUP, lambda: ctx.remove(source)),
        (errno.ENOTSUP, lambda: ctx.map(source)),
        (errno.ENOTSUP, lambda: ctx.open(source, "w")),
        (errno.ENOTSUP, lambda: ctx.write(source, b"x", durable=True)),
    ):
        with pytest.raises(OSError) as caught:
            await call()
        assert caught.value.errno == code
    assert await ctx.read(source, out := bytearray(9)) and out == b"read-only"


async def test_a_read_follows_the_server_s_own_work_on_the_array(ctx, regions, cuda):
    start, theirs = regions
    theirs.expose("mem://localhost/kv", array := gpu.GpuArray(blank(MiB)))
    content = gpu.pinned(noise(MiB))
    with gpu.Stream(default=True) as stream:
        stream.hold()
        stream.upload(array, content)
        request = ctx.read(f"{start}kv", out := blank(MiB))
        await until(theirs._dispatcher.gpus.has_fences)
        stream.release()
        await request
    assert same(out, content)


@pytest.mark.ucx
async def test_ucx_reads_straight_from_the_region(ctx, regions):
    pytest.importorskip("libucx")
    start, theirs = regions
    theirs.expose("mem://localhost/kv", array := noise(9 * MiB))
    with theirs.trace() as trace:
        outs = blank(3, array.size)
        await asyncio.gather(*(ctx.read(f"{start}kv&via=ucx", out) for out in outs))
    reads = [record for record in trace.requests if record.verb == "read"]
    assert {record.route.path for record in reads} == {"mapped"}
    assert sum(record.transferred for record in reads) == outs.size and (outs == array).all()


async def test_a_write_raises_the_autograd_version_of_an_exposed_tensor(ctx, regions, via):
    torch = pytest.importorskip("torch")
    start, theirs = regions
    theirs.expose("mem://localhost/kv", tensor := torch.ones(64, dtype=torch.uint8))
    await ctx.read(f"{start}kv&{via}", bytearray(64))
    assert tensor._version == 0
    await ctx.write(f"{start}kv&{via}", bytes(64), 0)
    assert tensor._version > 0 and not tensor.any()
