"""No kernel waits for ever, and no view outlives what it needs."""

import asyncio
import ctypes
import errno
import gc
import os
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuio
from gpuio.arrays.kernels._frames import FAULT_SLOTS
from gpuio.transports.local import _native
from tests import gpu
from tests.arrays.kernels.conftest import PAGE, SMALL, faults_of, some
from tests.support import KiB, MiB, run_python, threads_and_descriptors, wait_until


@pytest.mark.parametrize("bad", [262_169, -1, 2**62, -(2**63)])
def test_an_index_out_of_range_gives_zero_and_is_raised(blocking, run, words, bad):
    with blocking.array(words[1]) as data:
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds for size 262169"):
            with data.kernel_view() as view:
                out = run.gather(view, [bad])
        assert out.get() == 0
        with data.kernel_view() as view:
            out = run.gather(view, [262_168])
        assert out.get() == words[0][-1]


@pytest.mark.parametrize(("first", "count"), [(MiB, 101), (-1, 5), (5, -1), (2**63 - 1, 2)])
def test_a_range_out_of_bounds_copies_nothing_and_is_raised(blocking, run, words, first, count):
    with pytest.raises(IndexError, match=f"{count} elements from {first} are out of bounds"):
        with blocking.array(words[1]).kernel_view() as view:
            out = run("read_ranges", view, np.array([first, count, 0]), 1, np.ones(200, np.uint8))
    assert out.get().all()


def test_an_empty_array_has_a_view_with_no_element(blocking, run, tmp_path):
    with pytest.raises(IndexError, match="for size 0"):
        with blocking.array(tmp_path / "empty", 0, mode="w+").kernel_view() as view:
            run.gather(view, [0])


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_file_that_is_cut_short_ends_every_wait(blocking, run, words, remote, is_remote):
    words, path = words
    ids = some(1000, words.size)
    with blocking.array(f"{remote}/{path.name}" if is_remote else path) as data:
        os.truncate(path, MiB // 2)
        with pytest.raises(gpuio.ShortReadError, match=path.name):
            with data.kernel_view(cache_bytes=SMALL) as view:
                out = run.gather(view, ids)
    assert ((out.get() == words[ids]) | (out.get() == 0)).all()


def test_nothing_that_was_computed_from_a_failed_read_is_written(blocking, run, words):
    words, path = words
    ids = np.array([*some(500, words.size), -1, *some(500, words.size, seed=1)])
    ids = ids[np.sort(np.unique(ids, return_index=True)[1])]
    with pytest.raises(IndexError), blocking.array(path, mode="r+") as data:
        with data.kernel_view(cache_bytes=48 * KiB) as view:
            run("increment", view, ids, ids.size, 1, grid=(3, 32))
    assert set(np.load(path) - words) == {0, 1}


@pytest.fixture
def stall_s():
    return 30


@pytest.fixture
def simulated_ctx(sim, on_gpu, stall_s):
    """The simulator runs in real time, because this context is blocking."""
    # A later collection could free GPU memory on the loop's thread, and so wait for a kernel.
    gc.collect()
    sim.put("/data/words", np.arange(MiB // 4, dtype=np.uint32))
    with gpuio.Context(blocking=True, cache_bytes="8MiB", stall_timeout=stall_s) as ctx:
        yield ctx


@pytest.fixture
def simulated(simulated_ctx):
    return simulated_ctx.array("/data/words", dtype=np.uint32, mode="r+")


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_kernel_that_scribbles_in_a_slot_writes_only_as_the_mode_allows(blocking, shm, mode):
    region = blocking.map("mem://localhost/kv", PAGE, create=True, framework="numpy")
    region[:], write = 7, 1 << 23
    with blocking.array("mem://localhost/kv", mode=mode).kernel_view() as view:
        address = view._lifetime._handler.queue.pages.address
        queue = (ctypes.c_int64 * (2 * FAULT_SLOTS + 1)).from_address(address)
        queue[2 * FAULT_SLOTS], queue[0] = 1, write  # This stores a 0 to the array's first byte.
        wait_until(lambda: queue[FAULT_SLOTS])
        assert queue[FAULT_SLOTS] == (~write if mode == "r" else write)
    assert region[:2].tolist() == [7 if mode == "r" else 0, 7]


def test_a_failed_read_is_raised_as_itself_and_a_loop_can_tell(sim, simulated, run):
    sim.fail("/data/words", code=errno.ENXIO, at=5 * PAGE)
    with pytest.raises(OSError) as caught, simulated.kernel_view() as view:
        count = run("read_until_failure", view, 10**6, np.zeros(1, np.int64), grid=(1, 1))
    assert (caught.value.errno, caught.value.filename) == (errno.ENXIO, "/data/words")
    assert count.get() == 6


@pytest.mark.parametrize("pages", [1, 100])
def test_a_failed_write_back_is_raised(sim, simulated, run, pages):
    with sim.fail("/data/words", code=errno.ENOSPC, on="write"):
        with pytest.raises(OSError, match="No space"):
            with simulated.kernel_view(cache_bytes=SMALL) as view:
                run.scatter(view, np.arange(pages) * 1024, np.ones(pages, np.uint32))


def test_a_read_that_hangs_times_out_and_harms_no_later_view(sim, simulated, run):
    ids = np.arange(100) * 1024
    with sim.stall("/data/words", at=50 * PAGE, count=1):
        with pytest.raises(gpuio.DeadlineError, match=r"waited 0\.2 s for a page"):
            with simulated.kernel_view(cache_bytes="5MiB", timeout=0.2) as view:
                run.gather(view, ids)
        with simulated.kernel_view(cache_bytes="5MiB") as view:
            out = run.gather(view, ids[::-1])
    assert_array_equal(out.get(), ids[::-1])


@pytest.mark.parametrize(("closed", "stall_s"), [("array", 30), ("context", 1)])
def test_a_close_raises_for_a_view_whose_read_still_hangs(
    sim, simulated_ctx, simulated, run, closed
):
    with sim.stall("/data/words"):
        run.gather(simulated.kernel_view(timeout=0.2).__enter__(), [0])
        with pytest.raises(gpuio.DeadlineError, match="for a page"):
            (simulated if closed == "array" else simulated_ctx).close()
    wait_until(lambda: not simulated_ctx._dispatcher.stuck)
    simulated_ctx.close()  # The failure is raised only once.


def test_a_long_queue_for_frames_is_no_timeout(sim, simulated, run):
    sim.target("/data/words", latency=0.05)
    with simulated.kernel_view(cache_bytes=52 * KiB, timeout=0.5) as view:
        out = run.gather(view, ids := np.repeat(np.arange(128) * 1024, 32), grid=(4, 1024))
    assert_array_equal(out.get(), ids)


@pytest.fixture
def frees_wait(request):
    """Make the stand-in driver's frees wait for running kernels, as a real driver's do."""
    if not gpu.IS_REAL:
        request.getfixturevalue("cuda").frees_wait = 1


def test_local_faults_need_neither_the_gil_nor_the_driver(blocking, run, words, frees_wait):
    """The GIL is held, as some libraries do, through a free that waits for the kernel."""
    words, path = words
    holding = ctypes.PyDLL("libcuda.so.1")
    with blocking.array(path).kernel_view(cache_bytes=SMALL, timeout=20) as view, gpu.on_device(0):
        out = run.gather(view, ids := some(2000, words.size))
        address = ctypes.c_void_p()
        assert holding.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(MiB)) == 0
        assert holding.cuMemFree_v2(address) == 0
        assert_array_equal(out.get(), words[ids])


def test_local_faults_do_not_need_the_workers_of_other_reads(run, words, frees_wait, monkeypatch):
    """Such a worker unpins the page cache after a read, and that waits for the kernel."""
    monkeypatch.setattr(_native, "IN_PLACE_MAX_CORES", 1 << 20)
    words, path = words
    path.with_name("large").write_bytes(bytes(128 * MiB))
    large = gpu.GpuArray(np.ones(128 * MiB, np.uint8))
    with gpuio.Context(blocking=True, cache_bytes="8MiB", threads=1, engine="native") as ctx:
        with (
            ctx.array(path).kernel_view(cache_bytes=SMALL, timeout=5) as view,
            gpu.Stream() as ours,
        ):
            run.gather(view, [0], stream=ours)  # This loads the kernel.
            ours.hold()
            out = run.gather(view, ids := some(500, words.size), stream=ours)
            ctx.read(path.with_name("large"), large, after="idle")
            time.sleep(0.1)
    assert_array_equal(out.get(), words[ids])


async def test_a_cancel_ends_a_long_kernel_and_is_not_replaced(run, words):
    async def use():
        async with data.kernel_view(cache_bytes=SMALL) as view:
            counts.append(
                run("read_until_failure", view, 10**7, np.zeros(1, np.int64), grid=(1, 1))
            )
            await asyncio.sleep(pause_s)

    async with gpuio.Context(cache_bytes="8MiB") as ctx, ctx.array(words[1]) as data:
        for pause_s in (0, 100):  # noqa: B007 (It is cancelled as it leaves, then in its body.)
            counts, before = [], faults_of(ctx)
            task = asyncio.create_task(use())
            while faults_of(ctx) < before + 10:
                await asyncio.sleep(0.01)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert 10 <= counts[0].get() < 10**7


@pytest.mark.parametrize("turns", [0, 1, 3, 10, 30])
async def test_a_view_that_is_cancelled_as_it_opens_holds_nothing(on_gpu, words, turns):
    async def use():
        async with data.kernel_view(cache_bytes="5MiB"):
            await asyncio.sleep(100)

    async with gpuio.Context(cache_bytes="8MiB") as ctx:
        data = await ctx.array(words[1].with_name("big"), 64 * MiB, mode="w+")
        for _ in range(5):
            task = asyncio.create_task(use())
            for _ in range(turns):
                await asyncio.sleep(0.0002)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        async with data.kernel_view(cache_bytes="5MiB") as view:
            assert view.size == 1


@pytest.mark.parametrize("error", [KeyError, SystemExit, GeneratorExit])
def test_an_exception_in_the_body_lets_the_kernel_finish(blocking, run, words, error):
    ids = some(200, words[0].size)
    with pytest.raises(error), blocking.array(words[1], mode="r+") as data:
        with data.kernel_view() as view:
            run.scatter(view, ids, np.full(200, 7, np.uint32))
            raise error
    assert (np.load(words[1])[ids] == 7).all()


def test_frames_stay_a_kernel_s_if_the_gpu_cannot_be_waited_for(blocking, words, cuda):
    with blocking.array(words[1].with_name("big"), 64 * MiB, mode="w+") as big:
        with pytest.raises(OSError, match="The GPU reported"):
            with big.kernel_view(cache_bytes="5MiB"):
                cuda.fail_copies = 1
        cuda.fail_copies = 0
        with pytest.raises(OSError, match="to lend"), big.kernel_view(cache_bytes="5MiB"):
            pass


@pytest.mark.parametrize("closed", ["array", "context"])
@pytest.mark.parametrize("index", [3, -1])
def test_a_close_ends_the_view_and_raises_its_failure(run, words, closed, index):
    ctx = gpuio.Context(blocking=True, cache_bytes="8MiB")
    view = (data := ctx.array(words[1], mode="r+")).kernel_view().__enter__()
    run.scatter(view, [index], np.array([7], np.uint32))
    close = data.close if closed == "array" else ctx.close
    if index < 0:
        with pytest.raises(IndexError):
            close()
    else:
        close()
        view.__exit__(None, None, None)
        assert np.load(words[1])[3] == 7
    with pytest.raises(RuntimeError, match="not open"):
        run.gather(view, [0])
    ctx.close()


def test_a_view_stays_on_its_file_when_that_is_replaced(blocking, run, words):
    words, path = words
    with blocking.array(path) as data, data.kernel_view() as view:
        np.save(path.with_name("new.npy"), ~words)
        blocking.rename(path.with_name("new.npy"), path)
        assert data[9].get() == ~words[9]
        out = run.gather(view, [9, 90_000])
    assert_array_equal(out.get(), words[[9, 90_000]])


def test_a_view_is_an_argument_only_while_it_is_entered(blocking, run, words):
    view = blocking.array(words[1]).kernel_view()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="launch inside its `with`"):
            run.gather(view, [0])
        with view:
            with pytest.raises(RuntimeError, match="open already"):
                view.__enter__()
            out = run.gather(view, [5])
        assert out.get() == words[0][5] and "words.npy" in repr(view)


def test_a_kernel_of_another_version_is_refused(blocking, run, words):
    with pytest.raises(gpuio.UnavailableError, match="Compile it again"):
        with blocking.array(words[1]).kernel_view() as view:
            np.asarray(view)["version"] += 1
            run.gather(view, [5])


@pytest.mark.parametrize(
    ("array", "options", "error", "why"),
    [
        (np.zeros((3, 4), order="F"), {}, ValueError, "Fortran order.*offset=128"),
        (np.zeros(3, ">f4"), {}, ValueError, "big-endian"),
        (np.zeros(3), {"timeout": float("inf")}, ValueError, "at most a day"),
        (np.zeros(3), {"timeout": 0}, ValueError, "above 0"),
        (np.zeros(3), {"cache_bytes": "much"}, ValueError, "not a size"),
    ],
)
def test_what_cannot_be_viewed_is_named(blocking, tmp_path, array, options, error, why):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(error, match=why):
        blocking.array(tmp_path / "a.npy").kernel_view(**options)
    with pytest.raises(gpuio.UnavailableError, match="whose device is a GPU"):
        blocking.array(tmp_path / "a.npy", device="cpu").kernel_view()


async def test_a_view_takes_the_with_of_its_context(blocking, words):
    async with gpuio.Context(cache_bytes="1MiB") as ctx, ctx.array(words[1]) as data:
        with pytest.raises(TypeError, match="takes `async with`"), data.kernel_view():
            pass
    with pytest.raises(TypeError, match="takes `with`"):
        async with blocking.array(words[1]).kernel_view():
            pass


def test_refused_pinning_fails_the_entry_and_not_the_array(blocking, words, cuda):
    with blocking.array(words[1]) as data:
        cuda.refuse_pinning = 1
        with pytest.raises(OSError, match="pin"), data.kernel_view():
            pass
        cuda.refuse_pinning = 0
        with data.kernel_view() as view:
            assert view.size == 1


@pytest.mark.parametrize("is_remote", [False, True])
def test_views_give_back_their_threads_descriptors_and_pinned_memory(
    run, words, remote, cuda, is_remote
):
    async def use():
        source = f"{remote}/words.npy" if is_remote else words[1]
        async with gpuio.Context(cache_bytes="8MiB") as ctx, ctx.array(source) as data:
            for _ in range(3):
                async with data.kernel_view(cache_bytes=SMALL) as view:
                    run.gather(view, some(100, words[0].size))

    def held():
        gc.collect()
        return *threads_and_descriptors(), cuda.registrations

    asyncio.run(use())
    time.sleep(0.3)
    before = held()
    asyncio.run(use())
    wait_until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))


@pytest.mark.parametrize("mode", ["blocking", "async"])
def test_a_program_that_ends_inside_a_view_keeps_its_stores(words, cuda, mode):
    program = """
        import asyncio, sys, numpy as np, gpuio
        from tests import kernels
        from tests.devices import _Cupy
        from tests.arrays.kernels.conftest import SOURCE, Kernels

        sys.modules["cupy"] = _Cupy()
        run = Kernels(kernels.compiled(SOURCE))

        async def enter():
            data = await gpuio.Context(device="cuda").array(sys.argv[1], mode="r+")
            return await data.kernel_view().__aenter__()

        if sys.argv[2] == "async":
            view = asyncio.run(enter())
        else:
            view = gpuio.open(sys.argv[1], mode="r+", device="cuda").kernel_view().__enter__()
        run.scatter(view, [3], np.array([7], np.uint32))
        run.wait()
    """
    run_python(program, words[1], mode)
    assert np.load(words[1])[3] == 7


def test_a_view_sees_a_change_that_had_ended_before_it_was_entered(blocking, run, words):
    words, path = words
    with blocking.array(path) as data:
        np.save(path.with_name("new.npy"), ~words)
        path.with_name("new.npy").replace(path)
        with data.kernel_view() as view:
            out = run.gather(view, [9, 90_000])
    assert_array_equal(out.get(), ~words[[9, 90_000]])


def test_a_view_whose_file_is_rewritten_in_place_is_estale(blocking, run, words):
    words, path = words
    with blocking.array(path) as data:
        with data.kernel_view() as view:
            path.chmod(0o600)  # This changes no value.
        with pytest.raises(OSError, match="two versions") as caught, data.kernel_view() as view:
            run.gather(view, [9])
            run.wait()
            np.save(path, ~words)
            run.gather(view, [90_000])
    assert caught.value.errno == errno.ESTALE


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_kernel_s_stores_to_a_file_that_is_replaced_are_estale(blocking, run, words, is_in_place):
    path, new = words[1], words[0].view(np.float32)
    with blocking.array(path, mode="r+") as data:
        with pytest.raises(OSError, match="has been replaced") as caught:
            with data.kernel_view() as view:
                run.scatter(view, [3], np.array([7], np.uint32))
                run.wait()
                if not is_in_place:
                    path.unlink()
                np.save(path, new if is_in_place else words[0])
    assert caught.value.errno == errno.ESTALE
    assert np.load(path).tobytes() == words[0].tobytes()
