"""An array's life: its requests, threads, streams and processes."""

import asyncio
import functools
import gc
import io
import json
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuio
from gpuio.arrays import _cache, _convert
from gpuio.testing import BufferInUseError, FakeGpuBuffer
from tests import gpu
from tests.support import (
    blank,
    run_python,
    same,
    set_stall_timeout,
    threads_and_descriptors,
    wait_until,
)


async def test_indexing_on_the_loop_is_refused_and_works_from_a_thread(table):
    async with gpuio.Context(device="cpu") as ctx, ctx.array(table[1], mode="r+") as data:
        for blocks in (lambda: data[0], lambda: data.__setitem__(0, 1), lambda: np.asarray(data)):
            with pytest.raises(RuntimeError, match=r"fetch\(key\).*store\(key, value\)"):
                blocks()
        await asyncio.to_thread(data.__setitem__, 0, 5)
        assert (await asyncio.to_thread(data.__getitem__, 0) == 5).all()
        with pytest.raises(TypeError, match="aclose"):
            data.close()


async def test_an_array_that_was_not_awaited_says_so(disk):
    async with gpuio.Context(device="cpu") as ctx:
        disk.sim.delay(disk.path, 1, on="open")
        with pytest.raises(ValueError, match="await it"):
            disk.open(ctx).fetch(0)


def test_threads_index_one_array_at_once(side, table):
    def work(seed):
        for ids in np.random.default_rng(seed).integers(0, 900, (25, 40)):
            assert_array_equal(side.get(data[side.put(ids)]), table[0][ids])

    with side.context(cache_bytes="512KiB") as ctx, ThreadPoolExecutor(4) as threads:
        data = ctx.array(table[1])
        list(threads.map(work, range(4)))


def test_numpy_takes_it_whole_and_python_row_by_row(table):
    with gpuio.open(table[1], framework="numpy") as data:
        assert_array_equal(np.asarray(data), table[0], strict=True)
        assert repr(data) == f"<gpuio.Array '{table[1]}' (4096, 128) float32>"
    with gpuio.open(table[1], 3, offset=1, framework="numpy") as data:
        assert bytes(list(data)) == b"NUM"


def test_a_closed_array_refuses_everything_but_close(table):
    with gpuio.Context(device="cpu") as ctx:
        data, left_open = ctx.array(table[1], mode="r+"), ctx.array(table[1])
        data.close()
        data.close()
        for call in (data.sync, lambda: data[0], lambda: data.prefetch(0, 1), data.invalidate):
            with pytest.raises(ValueError, match="closed"):
                call()
    with pytest.raises(ValueError, match="closed"):
        left_open[0]
    assert data.closed and left_open.closed and data.shape == (4096, 128)
    left_open.close()


def test_a_context_gives_back_its_threads_files_and_cache(on_gpu, cuda, table):
    def use():
        with on_gpu.context(cache_bytes="1MiB") as ctx:
            ctx.array(table[1])[:100]
        assert ctx.stats()["memory"]["cache_bytes"] == 0

    use()
    gc.collect()
    before = threads_and_descriptors()
    use()
    gc.collect()
    wait_until(lambda: all(np.less_equal(threads_and_descriptors(), before)))


def test_a_dropped_array_closes_its_file(table):
    with gpuio.Context(device="cpu") as ctx:
        ctx.array(table[1]).close()
        before = threads_and_descriptors()[1]
        for _ in range(20):
            ctx.array(table[1])[0]
        wait_until(lambda: threads_and_descriptors()[1] <= before)
        assert not ctx._dispatcher.resources


async def test_the_context_forgets_an_array_that_was_closed_while_it_opened(table):
    async with gpuio.Context(device="cpu") as ctx:
        await ctx.array(table[1]).aclose()
        assert not ctx._dispatcher.resources


async def test_a_closed_array_is_freed_though_the_error_of_its_close_refers_to_it(table):
    async def use(ctx):
        array = await ctx.array(table[1])
        request = array.fetch(0, timeout=0)  # If it were dropped, its log record would stay.
        with pytest.raises(gpuio.DeadlineError):
            await array.aclose()
        assert request.done()
        return weakref.ref(array)

    async with gpuio.Context(device="cpu") as ctx:
        reference = await use(ctx)
        await asyncio.sleep(0)
        ctx._dispatcher.stalls._check()  # This forgets the operations that have ended.
        gc.collect()
        assert reference() is None


async def test_leaving_a_context_does_not_wait_for_a_cache_s_task_that_is_stuck(table, monkeypatch):
    monkeypatch.setattr(_cache, "THREAD_JOIN_TIMEOUT_S", 60)
    begun, answer, ended = threading.Event(), threading.Event(), threading.Event()

    def stuck(*_):
        begun.set()
        answer.wait(20)
        ended.set()

    async with gpuio.Context(device="cpu", stall_timeout=0.05) as ctx:
        data = await ctx.array(table[1])
        await data.fetch(slice(None))
        monkeypatch.setattr(_cache.Cache, "run_now", stuck)
        monkeypatch.setattr(_cache, "INLINE_TASK_BYTES", -1)
        fetching = data.fetch(slice(None))
        assert await asyncio.to_thread(begun.wait, 20)
        fetching.cancel()
        with pytest.raises(gpuio.StalledError):
            await fetching
        set_stall_timeout(ctx, 30)  # The array's close needs a thread, which may be slow.
    assert not ended.is_set()
    answer.set()


def test_a_finalizer_at_the_very_end_may_close_a_context_that_has_an_array(table):
    program = """
        import asyncio, os, sys, gpuio

        class Store:
            def __init__(self):
                self.loop, self.ctx = asyncio.new_event_loop(), gpuio.Context(device="cpu")

            async def read(self):
                await (await self.ctx.array(sys.argv[1])).fetch(slice(None))

            def __del__(self, write=os.write):
                self.loop.run_until_complete(self.ctx.aclose())
                write(1, b"closed")

        store = Store()
        store.loop.run_until_complete(store.read())
    """
    assert run_python(program, table[1], seconds=30) == "closed"


def test_out_is_filled_and_must_fit(side, table):
    rows = table[0]
    with side.context(cache_bytes="1MiB") as ctx, ctx.array(table[1]) as data:
        out = side.put(np.zeros((4, 128), "f4"))
        assert data.fetch([5, 2], middle := out[1:3]) is middle
        assert_array_equal(side.get(out), [rows[0] * 0, rows[5], rows[2], rows[0] * 0])
        assert data.fetch(7, bytearray(512)) == rows[7].tobytes()
        for wrong in (out, out[::2], side.put(np.zeros((2, 128), "i4")), bytearray(9), b"x" * 1024):
            with pytest.raises(ValueError):
                data.fetch([5, 2], wrong)


async def test_a_fake_gpu_buffer_is_held_until_the_fetch_is_done(disk):
    async with gpuio.Context(device="cpu") as ctx, disk.open(ctx, mode="r+") as data:
        request = data.fetch([8, 1], out := FakeGpuBuffer((2, 512)))
        with BufferInUseError.expected():
            out.get()
        assert same((await request).get(), disk.rows[[8, 1]])
        await data.store(slice(2), out)
        assert same(await data.fetch(FakeGpuBuffer.of(np.arange(2))), disk.rows[[8, 1]])


@pytest.mark.parametrize("is_cached", [False, True])
def test_ids_and_out_are_ordered_against_their_stream(on_gpu, table, is_cached):
    ids, out = gpu.GpuArray(np.zeros(2, int)), gpu.GpuArray(np.zeros((2, 128), "f4"))
    late_ids, late_out = gpu.pinned(np.array([7, 3])), gpu.pinned(np.ones((2, 128), "f4"))
    with on_gpu.context(cache_bytes="1MiB") as ctx, ctx.array(table[1]) as data:
        data[[0, 3, 7] if is_cached else [99]]
        for late, content in ((ids, late_ids), (out, late_out)):
            with gpu.Stream() as stream:
                late.stream = stream.handle.value
                stream.hold()
                stream.upload(late, content)
                request = data.fetch(ids, out, wait=False)
                with pytest.raises(TimeoutError):
                    request.result(0.05)
            request.result()
            late.stream = None
            assert_array_equal(out.get(), table[0][[7, 3]])


@pytest.mark.parametrize("dtype", [np.int64, np.uint32])
async def test_ids_on_the_gpu_may_change_once_the_call_returns(on_gpu, table, dtype):
    rows, path = table
    ids = on_gpu.put(np.array([3, 9], dtype))
    async with on_gpu.context(cache_bytes="1MiB") as ctx, ctx.array(path) as data:
        request = data.fetch(ids)
        with gpu.Stream(default=True) as stream:
            stream.upload(ids, np.array([5, 6], dtype))
        assert_array_equal(on_gpu.get(await request), rows[[3, 9]])


def test_ids_may_be_their_own_out(on_gpu, tmp_path):
    np.save(path := tmp_path / "map.npy", np.arange(4096)[::-1])
    with gpuio.Context(blocking=True, cache_bytes="1MiB") as ctx, ctx.array(path) as data:
        data[:3]
        ids = on_gpu.put(np.array([1, 2, 2000]))
        assert data.fetch(ids, out=ids).get().tolist() == [4094, 4093, 2095]


def test_a_key_waits_for_no_work_that_was_queued_after_the_call(on_gpu, table, monkeypatch):
    rows, path = table
    ids, waits, wait_for = on_gpu.put(np.array([3, 9])), [], _convert.wait_for_sync_points
    monkeypatch.setattr(
        _convert, "wait_for_sync_points", lambda points: waits.append(1) or wait_for(points)
    )
    with (
        gpuio.Context(blocking=True, cache_bytes="1MiB") as ctx,
        ctx.array(path) as data,
        gpu.Stream() as stream,
        ThreadPoolExecutor() as threads,
    ):
        ids.stream = stream.handle.value
        stream.hold()
        result = threads.submit(lambda: data[ids, :2])
        wait_until(lambda: waits)
        time.sleep(0.3)
        stream.hold()
        stream.release()
        try:
            assert_array_equal(on_gpu.get(result.result(10)), rows[[3, 9], :2])
        finally:
            stream.release()


async def test_ids_on_the_host_may_change_once_the_call_returns(disk):
    async with gpuio.Context(device="cpu") as ctx, disk.open(ctx) as data:
        request = data.fetch(ids := np.array([4, 9]))
        ids[:] = 0
        assert same(await request, disk.rows[[4, 9]])


@pytest.mark.parametrize("cache_bytes", [0, "1MiB"])
@pytest.mark.parametrize("ending", ["cancel", "deadline"])
async def test_a_fetch_that_is_stopped_never_touches_out_again(disk, cache_bytes, ending):
    async with gpuio.Context(device="cpu", cache_bytes=cache_bytes) as ctx, disk.open(ctx) as data:
        with disk.sim.delay(disk.path, 10, on="read"):
            request = data.fetch([1, 50], out := blank(2, 512), timeout=2)
            await asyncio.sleep(1)
            if ending == "cancel":
                request.cancel()
            with pytest.raises(asyncio.CancelledError if ending == "cancel" else TimeoutError):
                await request
        assert ctx.time() < 3
        await asyncio.sleep(60)
        assert (out == 0xEE).all()
        assert same(await data.fetch([1, 50]), disk.rows[[1, 50]])


async def test_a_hung_read_neither_holds_up_nor_corrupts_later_fetches(disk):
    disk.sim.target("/other")
    disk.sim.put("/other/rows", rows := ~disk.rows)
    async with gpuio.Context(device="cpu", cache_bytes="64KiB") as ctx, disk.open(ctx) as data:
        other = await ctx.array("/other/rows", rows.shape)
        await data.fetch(9)
        disk.sim.stall(disk.path, 100, on="read", count=1)
        for timeout in (1, None):
            with pytest.raises(gpuio.StalledError):
                await data.fetch([1, 50], timeout=timeout)
        assert same(await data.fetch(9), disk.rows[9])
        while (began := ctx.time()) < 120:
            assert same(await other.fetch(ids := [1, int(began) + 60]), rows[ids])
            assert ctx.time() - began < 0.1
            await asyncio.sleep(1)
        assert same(await data.fetch([1, 50]), disk.rows[[1, 50]])


async def test_the_reads_of_a_fetch_have_its_class_and_are_traced(disk, tmp_path):
    async with gpuio.Context(device="cpu") as ctx, disk.open(ctx, mode="r+") as data:
        with ctx.trace() as trace:
            await data.fetch(1, priority="urgent", timeout=5)
            await data.store(1, 0)
            await data.sync()
    verbs = [record.verb for record in trace.requests]
    assert verbs == ["read", "fetch", "write", "store", "sync", "sync"]
    read, fetch, *_ = trace.requests
    assert (read.priority, read.deadline) == (gpuio.Priority.URGENT, fetch.deadline)
    trace.save(tmp_path / "trace.json")
    assert "fetch" in str(json.loads((tmp_path / "trace.json").read_text()))


def test_a_pickle_is_small_and_does_not_make_the_file_anew(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with gpuio.open("new", (1000, 100), "f4", 16, mode="w+", framework="numpy") as data:
        data[7] = 3
        assert len(pickled := pickle.dumps(data)) < 1000
    program = "import pickle, sys; d = pickle.loads(bytes.fromhex(sys.argv[1])); print(d[7].sum())"
    assert run_python(program, pickled.hex()) == "300.0"


def test_a_pickle_names_nothing_of_gpuio_but_open(table):
    names = []

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            names.append(f"{module}.{name}")
            return super().find_class(module, name)

    with gpuio.Context(device="cpu") as ctx, ctx.array(table[1]) as data:
        pickled = pickle.dumps(data)
    with Unpickler(io.BytesIO(pickled)).load() as copy:
        assert_array_equal(copy[5], table[0][5])
    assert [name for name in names if name.startswith("gpuio")] == ["gpuio.open"]


@pytest.mark.parametrize("shape", [[4, 8], [32, 1]], ids=["whole rows", "rows of half a byte"])
def test_an_array_of_packed_elements_can_be_pickled(tmp_path, shape):
    header = json.dumps({"w": {"dtype": "F4", "shape": shape, "data_offsets": [0, 16]}}).encode()
    path = tmp_path / "packed.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(range(16)))
    with gpuio.open(path, name="w", device="cpu") as data, pickle.loads(pickle.dumps(data)) as copy:
        assert copy[:].tobytes() == bytes(range(16))


def test_a_pickle_that_version_0_1_0_made_still_loads(table):
    class OldArray:
        def __reduce__(self):
            arguments = dict.fromkeys(("shape", "dtype", "offset", "name"))
            arguments.update(source=str(table[1]), mode="r", framework="numpy", device="cpu")
            return functools.partial(gpuio.open, **arguments), ()

    with pickle.loads(pickle.dumps(OldArray())) as data:
        assert_array_equal(data[5], table[0][5])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_worker_processes_index_it(table, method):
    program = """
        import multiprocessing, operator, sys, gpuio
        data = gpuio.open(sys.argv[1], framework="numpy")
        data[:9]
        def inherited(row):
            return data[row, 0]
        with multiprocessing.get_context(sys.argv[2]).Pool(2) as pool:
            assert pool.starmap(operator.getitem, [(data, (1, 0)), (data, (99, 0))]) == [128, 12672]
            assert sys.argv[2] == "spawn" or pool.map(inherited, [1, 99]) == [128, 12672]
        print(data[2, 0])
    """
    assert run_python(program, table[1], method, PYTHONWARNINGS="ignore") == "256.0"
