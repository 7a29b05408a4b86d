"""Transfers on a real GPU during `torch.cuda.graph`, in its default global mode.

Each workload is a function that prepares its data. It returns the steps to run during the capture,
and a check to run after it. The steps make no CUDA call themselves, so only gpuio could break it.
"""

import asyncio
import contextlib
import errno
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuio
from gpuio.device import flush_reclaimer
from tests import gpu
from tests.support import KiB, MiB, run_python, same, until

GPU = "cuda:0"


@pytest.fixture
def torch(no_collector):
    """The collector is off, since it could free another test's GPU memory during the capture."""
    return gpu.framework_on_a_real_gpu("torch")


@contextlib.contextmanager
def capturing(torch, **options):
    """Capture a kernel before the block and one after it, and then check two replays."""
    counter, graph = torch.zeros(1, device=GPU).add_(1), torch.cuda.CUDAGraph()
    # A capture that fails would otherwise leave its stream current for the tests that follow.
    with torch.cuda.stream(torch.cuda.default_stream()), torch.cuda.graph(graph, **options):
        counter.add_(1)
        yield
        counter.add_(10)
    graph.replay()
    graph.replay()
    assert counter.item() == 23


def is_blocking(ctx):
    return bool(ctx._dispatcher.is_blocking)


async def done(ctx, outcome):
    """Return the result of a call, in either kind of context."""
    return outcome if is_blocking(ctx) else await outcome


def holds(tensor, expected):
    return same(tensor.cpu().contiguous().numpy(), np.ascontiguousarray(expected))


def reads_and_writes(torch, path, content):
    small, large = (torch.zeros(n, dtype=torch.uint8, device=GPU) for n in (4 * KiB, 8 * MiB))
    rows = torch.zeros(64, KiB, dtype=torch.uint8, device=GPU)

    async def steps(ctx):
        await done(ctx, ctx.read(path, large))
        for offset in range(8):
            await done(ctx, ctx.read(path, small, offset))
        await done(ctx, ctx.read_many(path, rows, np.arange(64)[::-1] * KiB))
        await done(ctx, ctx.write(path.with_name("copy"), large))

    def check():
        assert holds(large, content[: 8 * MiB]) and holds(small, content[7:][: 4 * KiB])
        assert holds(rows, content[: 64 * KiB].reshape(64, KiB)[::-1])
        assert same(path.with_name("copy").read_bytes(), content[: 8 * MiB])

    return steps, check


def saves_and_loads(torch, path, content):
    values, file = content[:MiB].reshape(KiB, KiB), path.with_name("x.safetensors")
    origin, loaded = torch.tensor(values, device=GPU), {}
    into = {"plain": torch.zeros_like(origin), "strided": torch.zeros_like(origin).T}

    async def steps(ctx):
        await done(ctx, ctx.save(file, {"plain": origin, "strided": origin.T}))
        await done(ctx, ctx.load(file, into=into))
        loaded.update(await done(ctx, ctx.load(file, framework="torch", device=GPU)))

    def check():
        for tensors in (into, loaded):
            assert holds(tensors["plain"], values) and holds(tensors["strided"], values.T)

    return steps, check


def pooled_arrays(torch, path, content):
    kept = []

    async def steps(ctx):
        for device in (GPU, "pinned", GPU, "pinned"):
            kept.append(ctx.empty(4 * MiB, device=device, framework="torch"))
            await done(ctx, ctx.read(path, kept[-1]))
        del kept[:2]
        flush_reclaimer()

    def check():
        assert [holds(array, content[: 4 * MiB]) for array in kept] == [True, True]

    return steps, check


def arrays(torch, path, content):
    table, file = content[: 4 * MiB].reshape(-1, 512), path.with_name("table.npy")
    np.save(file, table)
    ids, fetched = torch.tensor([5, 900, 7000], device=GPU), []

    async def steps(ctx):
        data = await done(ctx, ctx.array(file, mode="r+", framework="torch", device=GPU))
        for key in ([5, 900, 7000], ids, ids):
            fetched.append(await done(ctx, data.fetch(key)))
        await done(ctx, data.store(slice(3), fetched[0]))

    def check():
        assert [holds(rows, table[[5, 900, 7000]]) for rows in fetched] == [True] * 3
        assert same(np.load(file)[:3], table[[5, 900, 7000]])

    return steps, check


def streamed_chunks(torch, path, content):
    last = {}

    async def steps(ctx):
        chunks = ctx.stream(path, chunk_bytes=MiB, framework="torch", device=GPU)
        if not is_blocking(ctx):
            async for chunk in chunks:
                last["chunk"] = chunk
        else:
            for chunk in chunks:
                last["chunk"] = chunk

    def check():
        assert holds(last["chunk"].data, content[9 * MiB :])

    return steps, check


WORK = [reads_and_writes, saves_and_loads, pooled_arrays, arrays, streamed_chunks]


@pytest.mark.parametrize("thread", ["capturing", "other"])
@pytest.mark.parametrize("kind", ["async", "blocking"])
@pytest.mark.parametrize("work", WORK)
def test_a_graph_replays_after_io_during_its_capture(torch, path, content, work, kind, thread):
    steps, check = work(torch, path, content)

    async def in_a_new_context():
        with torch.cuda.stream(torch.cuda.default_stream()):
            if kind == "blocking":
                with gpuio.Context(blocking=True) as ctx:
                    await steps(ctx)
            else:
                async with gpuio.Context() as ctx:
                    await steps(ctx)

    with ThreadPoolExecutor(1) as other, capturing(torch):
        if thread == "capturing":
            asyncio.run(in_a_new_context())
        else:
            other.submit(asyncio.run, in_a_new_context()).result()
    check()


def test_a_transfer_that_began_before_a_capture_goes_on_during_it(torch, path, content):
    outs = [torch.zeros(8 * MiB, dtype=torch.uint8, device=GPU) for _ in range(16)]
    with gpuio.Context(blocking=True) as ctx:
        requests = [ctx.read(path, out, wait=False) for out in outs[:8]]
        with capturing(torch):
            requests += [ctx.read(path, out, wait=False, after="idle") for out in outs[8:]]
            assert [request.result() for request in requests] == [8 * MiB] * 16
    assert all(holds(out, content[: 8 * MiB]) for out in outs)


def test_a_request_on_the_stream_that_is_captured_is_refused(torch, path):
    out = torch.zeros(KiB, dtype=torch.uint8, device=GPU)
    with gpuio.Context(blocking=True) as ctx, capturing(torch):
        for call in (
            lambda: ctx.read(path, out),
            lambda: ctx.write(path, out),
            lambda: ctx.save(path.with_name("x.safetensors"), {"x": out}),
        ):
            with pytest.raises(OSError, match="graph is being captured") as caught:
                call()
            assert caught.value.errno == errno.EBUSY
    assert not out.any() and path.stat().st_size > MiB


async def test_arrays_dropped_on_the_captured_stream_are_freed_after_it(ctx, torch, path):
    held = [ctx.empty(MiB, device=device, framework="torch") for device in (GPU, "pinned")]
    held += [chunk async for chunk in ctx.stream(path, framework="torch", device=GPU)]
    with capturing(torch, stream=torch.cuda.Stream()):
        held.clear()
        flush_reclaimer()
        assert ctx.stats()["memory"]["pool_bytes"] >= 2 * MiB
    await until(lambda: ctx.stats()["memory"]["pool_bytes"] < MiB)


def test_gpuio_s_first_use_in_a_process_may_be_during_a_capture(torch, path):
    program = """
        import sys, numpy, torch, gpuio
        out = torch.zeros(64, 1024, dtype=torch.uint8, device="cuda")
        total, graph = out.sum(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), gpuio.Context() as ctx:
            total.copy_(out.sum())
            ctx.read_many(sys.argv[1], out, numpy.arange(64) * 2048, after="idle")
        graph.replay()
        rows = numpy.fromfile(sys.argv[1], "u1", 64 * 2048).reshape(64, 2048)
        print(total.item() == rows[:, :1024].sum())
    """
    assert run_python(program, path) == "True"
