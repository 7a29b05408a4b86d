"""Rows whose axes are permuted in memory, and in C order in the file."""

import asyncio
import errno
import itertools
import types
import weakref

import numpy as np
import pytest

import gpuio
from gpuio._core import open_limit, permuted_rows
from gpuio.device import flush_reclaimer, load_permute_kernel
from gpuio.testing import FakeGpuBuffer
from gpuio.transports.local._transport import LocalTransport
from tests import gpu, manual
from tests.device.rocm.amd import AmdArray
from tests.support import (
    LONG_S,
    MiB,
    blank,
    noise,
    pass_deadlines,
    run_python,
    same,
    threads_and_descriptors,
    until,
)


class Cache:
    """Rows of one shape, whose axes lie in memory in this order. `put` gives them a device."""

    def __init__(self, put, length, shape, order, dtype=np.uint8, seed=0):
        stored = (length, *(shape[axis] for axis in order))
        content = noise(int(np.prod(stored)) * np.dtype(dtype).itemsize, seed)
        self._axes = (0, *(1 + np.argsort(order)))
        self._held = put(content := content.view(dtype).reshape(stored))
        self.first = content.transpose(self._axes).copy()
        self.row_bytes = self.first[0].nbytes
        if isinstance(self._held, np.ndarray):
            self.buffer = self._held.transpose(self._axes)
        else:
            view = content.transpose(self._axes)
            changes = {"shape": view.shape, "strides": view.strides}
            interface = self._held.__cuda_array_interface__ | changes
            self.buffer = types.SimpleNamespace(__cuda_array_interface__=interface, held=self._held)

    def now(self):
        return gpu.fetch(self._held).transpose(self._axes)


@pytest.fixture(params=["host", "gpu", "amd"])
def put(request):
    if request.param == "amd":
        if gpu.IS_REAL:
            pytest.skip("needs the stand-in drivers")
        request.getfixturevalue("hip")
    return {"host": np.array, "gpu": gpu.GpuArray, "amd": AmdArray}[request.param]


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(permuted_rows, "BATCH_BYTES", 1400)
    monkeypatch.setattr(permuted_rows, "BATCH_PIECES", 5)


def head_first(length=4, put=np.array, **how):
    return Cache(put, length, (16, 4, 32), (1, 0, 2), **how)


async def check_round_trip(ctx, source, writers, readers, rng):
    """Write some rows of each writer, check the file, and read it into other rows."""
    count, sizes = len(writers[0].first) - 1, [cache.row_bytes for cache in writers]
    offsets = np.cumsum([0, *sizes[:-1]])[:, None] + rng.permutation(count) * sum(sizes)
    written, read = (rng.permutation(count + 1)[:count] for _ in range(2))
    buffers = [cache.buffer for cache in writers]
    assert await ctx.write_many(source, buffers, offsets, rows=written) == count * sum(sizes)

    await ctx.read(source, stored := blank(count * sum(sizes)))
    for cache, its_offsets in zip(writers, offsets, strict=True):
        for row, offset in zip(written, its_offsets, strict=True):
            assert bytes(stored[offset:][: cache.row_bytes]) == cache.first[row].tobytes()

    buffers = [cache.buffer for cache in readers]
    assert await ctx.read_many(source, buffers, offsets, rows=read) == stored.size
    for writer, reader in zip(writers, readers, strict=True):
        expected = reader.first.copy()
        expected[read] = writer.first[written]
        assert reader.now().tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "S3", "S16"])
@pytest.mark.parametrize("shape", [(3, 37, 8), (16, 2, 48)])
async def test_every_order_of_three_axes(ctx, tmp_path, put, dtype, shape):
    orders, rng = list(itertools.permutations(range(3))), np.random.default_rng(0)
    writers = [Cache(put, 4, shape, order, dtype, seed) for seed, order in enumerate(orders)]
    readers = [Cache(put, 4, shape, order, dtype, 9) for order in orders[::-1]]
    await check_round_trip(ctx, tmp_path / "x", writers, readers, rng)


@pytest.mark.parametrize("seed", range(12))
async def test_random_layouts_in_batches_that_cut_rows(ctx, tmp_path, put, small_batches, seed):
    rng, writers, readers = np.random.default_rng(seed), [], []
    length = rng.integers(2, 9)
    for layer in range(rng.integers(1, 4)):
        shape, dtype = rng.integers(1, 7, rng.integers(2, 6)), rng.choice(["u1", "u2", "S3", "u8"])
        for caches in (writers, readers):
            order = rng.permutation(len(shape))
            caches.append(Cache(put, length, shape, order, dtype, layer + 9 * len(readers)))
    await check_round_trip(ctx, tmp_path / "x", writers, readers, rng)


async def test_every_engine_moves_them(way, tmp_path, small_batches):
    async with way.context() as ctx:
        caches = [head_first(put=way.put, seed=1)], [Cache(way.put, 4, (16, 4, 32), (2, 1, 0))]
        await check_round_trip(ctx, way.uri(tmp_path / "x"), *caches, np.random.default_rng(0))


@pytest.mark.parametrize("scheme", ["mem", "pinned", "rdma"])
@pytest.mark.parametrize("put", ["host", "gpu"], indirect=True)
async def test_regions_and_servers_move_them(ctx, shm, remote, put, small_batches, scheme):
    sources = {"mem": "mem://localhost/x", "pinned": "mem://localhost/x?pin=true"}
    source = sources.get(scheme, f"{remote}/x?via=tcp")
    caches = [head_first(put=put, seed=1)], [Cache(put, 4, (16, 4, 32), (2, 0, 1))]
    await check_round_trip(ctx, source, *caches, np.random.default_rng(0))


async def test_one_request_may_mix_devices_and_layouts(ctx, tmp_path):
    def layers(seed):
        plain = Cache(gpu.GpuArray, 4, (5, 7), (0, 1), seed=seed)
        return [head_first(seed=seed), head_first(put=gpu.GpuArray, seed=seed + 1), plain]

    await check_round_trip(ctx, tmp_path / "x", layers(1), layers(5), np.random.default_rng(0))


@pytest.mark.parametrize("kind", ["paths", "uris", "repeated"])
async def test_a_list_of_sources_moves_them(ctx, tmp_path, put, small_batches, kind):
    def layers(*orders):
        return [Cache(put, 6, (6, 4, 32), order, seed=sum(order[:2])) for order in orders]

    writers, readers = layers((1, 0, 2), (0, 1, 2)), layers((2, 1, 0), (2, 0, 1))
    size, rows = writers[0].row_bytes, [4, 0, 5, 2]
    paths = [tmp_path / name for name in ("abca" if kind == "repeated" else "abcd")]
    sources = [f"nvme://{path}" for path in paths] if kind == "uris" else paths
    offsets = np.array([[0, 0, 0, 2], [1, 1, 1, 3]]) * size
    for _ in ("create", "patch"):
        await ctx.write_many(sources, [cache.buffer for cache in writers], offsets, rows=rows)
        assert paths[1].read_bytes() == b"".join(cache.first[0].tobytes() for cache in writers)

    buffers = [cache.buffer for cache in readers]
    assert await ctx.read_many(sources, buffers, offsets) == 8 * size
    for writer, reader in zip(writers, readers, strict=True):
        assert same(reader.now(), np.concatenate([writer.first[rows], reader.first[4:]]))

    paths[2].write_bytes(bytes(size + 5))
    with pytest.raises(gpuio.ShortReadError, match="/c"):
        await ctx.read_many(sources, buffers, offsets)
    paths[2].unlink()
    with pytest.raises(FileNotFoundError, match="/c"):
        await ctx.read_many(sources, buffers, offsets)


def test_a_handle_of_a_blocking_context_moves_them(tmp_path, put):
    writer, reader = head_first(put=put, seed=1), Cache(put, 4, (16, 4, 32), (2, 1, 0))
    with gpuio.Context() as ctx, ctx.open(tmp_path / "x", "w") as handle:
        handle.write_many(writer.buffer, np.arange(4) * writer.row_bytes)
    with gpuio.Context() as ctx, ctx.open(tmp_path / "x") as handle:
        handle.read_many(reader.buffer, np.arange(4) * writer.row_bytes)
    assert same(reader.now(), writer.first)


def test_the_simulator_moves_them(sim, small_batches):
    writer, reader = head_first(seed=1), FakeGpuBuffer((4, 16, 4, 32))
    offsets = np.arange(4) * writer.row_bytes
    with gpuio.Context() as ctx:
        ctx.write_many("/x", writer.buffer, offsets)
        ctx.read_many("/x", reader, offsets)
        ctx.read_many("/x", (again := head_first()).buffer, offsets)
    assert same(reader.get(), writer.first) and same(again.now(), writer.first)


@pytest.mark.parametrize("framework", ["torch-cpu", "torch-cuda", "cupy"])
async def test_the_arrays_of_frameworks(ctx, tmp_path, framework):
    name, _, where = framework.partition("-")
    module = pytest.importorskip(name) if where == "cpu" else gpu.framework_on_a_real_gpu(name)
    content = noise(72 * MiB).view(np.int16).reshape(-1, 16, 8, 128)
    offsets = np.arange(len(content)) * content[0].nbytes
    content.tofile(tmp_path / "x")
    for order in ((0, 2, 1, 3), (0, 2, 3, 1)):
        stored = np.zeros_like(content.transpose(order), order="C")
        axes = np.argsort(order).tolist()
        if name == "cupy":
            cache = module.asarray(stored).transpose(axes)
        else:
            cache = module.from_numpy(stored).to(where).permute(axes)
        await ctx.read_many(tmp_path / "x", cache, offsets)
        assert np.array_equal(cache.get() if name == "cupy" else cache.cpu().numpy(), content)
        await ctx.write_many(tmp_path / f"y{order[2]}", cache, offsets)
        assert (tmp_path / f"y{order[2]}").read_bytes() == content.tobytes()


@pytest.mark.parametrize(
    "make",
    [
        lambda: blank(2, 4, 8)[:, :, ::2].transpose(0, 2, 1),
        lambda: blank(2, 4, 8)[:, :, :4].transpose(0, 2, 1),
        lambda: blank(2, 4, 8)[:, ::-1].transpose(0, 2, 1),
        lambda: np.lib.stride_tricks.as_strided(blank(64), (2, 4, 4), (16, 1, 1)),
        lambda: np.lib.stride_tricks.as_strided(blank(64), (2, 4, 4), (16, 0, 1)),
    ],
)
async def test_a_row_that_is_not_dense_is_refused(ctx, path, make):
    with pytest.raises(ValueError, match="rows are strided"):
        ctx.read_many(path, make(), [0])


async def test_a_read_past_the_end_is_short(ctx, path, content, put, small_batches):
    cache = head_first(put=put)
    with pytest.raises(gpuio.ShortReadError, match=f"{content.size} bytes long"):
        await ctx.read_many(path, cache.buffer, [0, content.size - 1500, 0])


async def test_a_write_that_does_not_fit_a_region_changes_nothing(ctx, shm, small_batches):
    region = await ctx.map("mem://localhost/x", 5000, create=True)
    with pytest.raises(OSError) as caught:
        await ctx.write_many("mem://localhost/x", head_first().buffer, [0, 4000])
    assert caught.value.errno == errno.EFBIG and not region.any()


async def test_a_write_follows_the_default_stream(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalTransport, "follows_default_stream", lambda _: True)
    cache, later = head_first(1, gpu.GpuArray), gpu.pinned(np.full(2048, 7, np.uint8))
    async with gpuio.Context(engine="native") as ctx:
        await ctx.write_many(tmp_path / "x", cache.buffer, [0])
        with gpu.Stream(default=True) as stream:
            stream.hold()
            stream.upload(cache.buffer.held, later)
            request = ctx.write_many(tmp_path / "x", cache.buffer, [0])
            await asyncio.sleep(0.05)
        await request
    assert (tmp_path / "x").read_bytes() == bytes(later)


async def test_a_driver_that_refuses_to_pin_still_permutes(ctx, path, content, cuda):
    cuda.refuse_pinning = 1
    await ctx.read_many(path, (cache := head_first(1, gpu.GpuArray)).buffer, [0])
    assert cache.now().tobytes() == bytes(content[: cache.row_bytes])


async def test_it_counts_as_one_request(ctx, path, small_batches):
    cache = head_first()
    request = ctx.read_many(path, cache.buffer, [0, 1, 2, 3])
    assert await request == request.transferred == 4 * cache.row_bytes and request.route
    assert (ctx.stats()["requests"], ctx.stats()["bytes"]) == (1, 4 * cache.row_bytes)


@pytest.fixture
def wide(device):
    device.window_bytes = 1 << 30


@pytest.mark.parametrize("how", ["cancel", "deadline", "failure"])
async def test_a_stop_waits_for_every_batch(ctx, device, wide, small_batches, how):
    cache, timeout = head_first(), LONG_S if how == "deadline" else None
    request = ctx.read_many("manual://a/x", cache.buffer, [0] * 4, timeout=timeout)
    await until(lambda: len(device.in_flight) == 2 * permuted_rows.MAX_BATCHES)
    if how == "cancel":
        request.cancel()
    elif how == "failure":
        device.finish(2, OSError(errno.EIO, "broken"), moved=0)
    else:
        pass_deadlines(ctx)
    await until(lambda: len(device.stopped) >= len(device.in_flight))
    while device.in_flight:
        assert not request.done()
        device.finish()
        await asyncio.sleep(0.002)
    await until(request.done)
    kind = gpuio.DeadlineError if how == "deadline" else OSError
    assert request.cancelled() if how == "cancel" else isinstance(request.exception(), kind)
    assert len(device.started) == 2 * permuted_rows.MAX_BATCHES and not device.open_files
    assert same(cache.now(), cache.first)
    del request
    flush_reclaimer()
    assert ctx.stats()["memory"]["scratch_bytes"] == len(device.started) << 16  # It is kept.


async def test_a_failure_to_cut_a_batch_waits_for_the_others(
    ctx, device, wide, small_batches, monkeypatch
):
    cuts, real = itertools.count(), permuted_rows.PermutedMove._cut_batch

    def cut_batch(move):
        if next(cuts) == 2 * permuted_rows.MAX_BATCHES:
            raise MemoryError
        return real(move)

    monkeypatch.setattr(permuted_rows.PermutedMove, "_cut_batch", cut_batch)
    request = ctx.read_many("manual://a/x", head_first().buffer, [0] * 4)
    await until(lambda: len(device.in_flight) == 2 * permuted_rows.MAX_BATCHES)
    while device.in_flight:
        assert not request.done()
        device.finish()
        await asyncio.sleep(0.002)
    with pytest.raises(MemoryError):
        await request


async def test_a_stalled_request_keeps_its_scratch_memory_and_its_file(device, wide):
    async with gpuio.Context(stall_timeout=0.05) as ctx:
        request = ctx.read_many("manual://a/x", head_first().buffer, [0], timeout=LONG_S)
        await until(lambda: device.in_flight)
        pass_deadlines(ctx)
        with pytest.raises(gpuio.StalledError):
            await request
        flush_reclaimer()
        assert device.open_files == 1 and ctx.stats()["memory"]["scratch_bytes"]
        device.finish()
        await until(lambda: not device.open_files)


@pytest.mark.parametrize("write", [False, True])
async def test_a_cancel_waits_for_a_kernel_that_is_held_up(ctx, path, cuda, write):
    cache = head_first(put=gpu.GpuArray)
    move = ctx.write_many if write else ctx.read_many
    await move(path, cache.buffer, [0])
    held = gpu.Stream()
    held.handle.value = load_permute_kernel(0)[1]
    with gpu.on_device(0):
        held.hold()
    try:
        request = move(path, cache.buffer, [0])
        await until(ctx._dispatcher.gpus.has_fences)
        request.cancel()
        await ctx.read(path, blank(MiB))
        assert not request.done()
    finally:
        held.release()
    await until(request.done)
    assert request.cancelled()


async def test_a_full_gpu_fails_only_that_request(ctx, path, cuda):
    cache = head_first(put=gpu.GpuArray)
    cuda.most_allocated = 1
    with pytest.raises(OSError, match="The GPU reported"):
        await ctx.read_many(path, cache.buffer, [0])
    cuda.most_allocated = 0
    assert await ctx.read_many(path, cache.buffer, [0]) == cache.row_bytes


async def test_scratch_memory_is_bounded_however_many_requests_wait(ctx, device, wide):
    cache, permits = head_first(100), open_limit.SCRATCH_PERMITS["small scratch"]
    async with ctx.open("manual://a/x") as handle:
        requests = [handle.read_many(cache.buffer, [0], rows=[row]) for row in range(100)]
        urgent = handle.read_many(head_first().buffer, [0], priority="urgent")
        await until(lambda: ctx.stats()["memory"]["scratch_bytes"] == (permits + 1) << 16)
        while not all(request.done() for request in (*requests, urgent)):
            assert ctx.stats()["memory"]["scratch_bytes"] <= (permits + 1) << 16
            while device.in_flight:
                device.finish()
            await asyncio.sleep(0.001)
    assert (cache.now() == manual.FILL).all()


async def test_a_huge_row_needs_no_more_scratch_memory_than_small_ones(ctx, path, small_batches):
    cache = Cache(np.array, 1, (300, 300), (1, 0))
    await ctx.read_many(path, cache.buffer, [5])
    assert cache.now().tobytes() == path.read_bytes()[5:][: cache.row_bytes]
    assert ctx.stats()["memory"]["scratch_bytes"] <= 2 * permuted_rows.MAX_BATCHES << 16


def test_a_forked_child_permutes_with_threads_of_its_own(path):
    program = """
        import os, sys, numpy as np, gpuio

        def reads_right():
            cache = np.zeros((1, 512, 256), np.uint8).transpose(0, 2, 1)
            ctx.read_many(sys.argv[1], cache, [0])
            return cache.tobytes() == open(sys.argv[1], "rb").read(cache.size)

        with gpuio.Context() as ctx:
            assert reads_right()
            if not (child := os.fork()):
                os._exit(not reads_right())
            assert os.waitpid(child, 0)[1] == 0 and reads_right()
    """
    run_python(program, path, PYTHONWARNINGS="ignore::DeprecationWarning")


async def test_nothing_is_left_behind(path, no_collector):
    async def use_a_context():
        caches = head_first(100), head_first(100, gpu.GpuArray)
        async with gpuio.Context() as ctx:
            for cache in caches:
                await ctx.read_many(path, cache.buffer, np.arange(100))
            scratch = list(map(weakref.ref, ctx._dispatcher.gpus.scratch_pool._all))
            buffer = weakref.ref(caches[0].buffer)
            del caches, cache
            await until(lambda: buffer() is None)
        await until(lambda: scratch and not any(each() for each in scratch))

    await use_a_context()
    before = threads_and_descriptors()
    await use_a_context()
    await until(lambda: threads_and_descriptors() <= before)
