"""What an array does when another process or context changes its file."""

import asyncio
import errno
import itertools
import os
import pickle
import shutil
import threading
import time

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import gpuio
from gpuio._core import Operation
from gpuio.arrays import _consistency, _monitor
from gpuio.arrays._file_snapshot import FileSnapshot
from gpuio.transports.local import _observer
from tests.support import run_python, same, wait_until


def in_place(path, rows):
    np.save(path, rows)


def by_a_rename(path, rows):
    np.save(path.with_name("new.npy"), rows)
    path.with_name("new.npy").replace(path)


def by_a_new_file(path, rows):
    path.unlink()
    np.save(path, rows)


def keeping_its_time(path, rows):
    np.save(new := path.with_name("new.npy"), rows)
    shutil.copystat(path, new)
    shutil.copy2(new, path)


CHANGES = [in_place, by_a_rename, by_a_new_file, keeping_its_time]


def overwrite(path, rows):
    """Unlike `np.save`, this never leaves the file shorter."""
    with path.open("r+b") as file:
        file.seek(-rows.nbytes, os.SEEK_END)
        file.write(rows.tobytes())


@pytest.fixture
def after_each_read(monkeypatch):
    """Install a function that is called whenever a read of an array's values has ended."""
    transfer = FileSnapshot.transfer

    def install(action):
        async def transfer_and_act(snapshot, op):
            await transfer(snapshot, op)
            action()

        monkeypatch.setattr(FileSnapshot, "transfer", transfer_and_act)

    return install


@pytest.fixture
def whole_seconds(monkeypatch):
    """Give every file the same timestamp, in whole seconds, for the whole test."""
    revision, second = _observer._revision, (time.time_ns() // 10**9 + 1) * 10**9
    monkeypatch.setattr(
        _observer, "_revision", lambda x: revision(x)._replace(mtime_ns=second, ctime_ns=second)
    )


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("key", [[5], [5, 900]], ids=["cached", "half cached"])
def test_a_fetch_sees_a_change_that_had_ended(side, table, change, key):
    rows, path = table
    with side.context(cache_bytes="1MiB") as ctx, ctx.array(path) as data:
        for number in range(1, 4):
            data[5]
            change(path, rows + number)
            assert_array_equal(side.get(data[side.put(np.array(key))]), rows[key] + number)


def test_a_link_that_is_pointed_elsewhere_is_followed(table, tmp_path):
    for name, sign in (("first", 1), ("second", -1)):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "x.npy", sign * table[0])
    (latest := tmp_path / "latest").symlink_to("first")
    with gpuio.open(latest / "x.npy", device="cpu") as data:
        data[5]
        latest.unlink()
        latest.symlink_to("second")
        assert_array_equal(data[5], -table[0][5])


@pytest.mark.parametrize("change", CHANGES)
def test_what_was_prefetched_is_not_given_after_a_change(table, change):
    rows, path = table
    with gpuio.Context(device="cpu") as ctx, ctx.array(path) as data:
        data.prefetch(0, 100).result()
        change(path, -rows)
        data.prefetch(100, 100).result()
        assert_array_equal(data[:200], -rows[:200])
        assert ctx.stats()["cache"]["hit_bytes"] >= rows[100:190].nbytes


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("change", [overwrite, *CHANGES])
def test_a_change_during_a_fetch_gives_one_version(side, table, after_each_read, change, cache):
    rows, path = table
    key, reads = np.arange(0, 4096, 9), itertools.count()
    with side.context(cache_bytes="64KiB") as ctx, ctx.array(path) as data:
        data[0]
        after_each_read(lambda: next(reads) or change(path, -rows))
        result = side.get(data.fetch(key, cache=cache))
        assert same(result, -rows[key]) or (change in CHANGES[1:3] and same(result, rows[key]))
        assert_array_equal(side.get(data[key]), -rows[key])


def test_a_fetch_outlasts_a_writer_that_has_emptied_the_file(table, monkeypatch):
    rows, path = table
    sleep_until = Operation.sleep_until
    monkeypatch.setattr(_observer.LocalObserver, "tick_s", 60)
    monkeypatch.setattr(
        Operation, "sleep_until", lambda *given: np.save(path, -rows) or sleep_until(*given)
    )
    with gpuio.open(path, device="cpu") as data:
        os.truncate(path, 0)
        assert_array_equal(data[[5, 900]], -rows[[5, 900]])


def test_rows_can_be_fetched_while_another_process_keeps_writing_others(
    side, table, after_each_read
):
    rows, path = table
    with side.context(cache_bytes="1MiB") as ctx, ctx.array(path) as data:
        after_each_read(lambda: overwrite(path, -rows[-1]))
        for row in range(5):
            assert_array_equal(side.get(data[[row, 900]]), rows[[row, 900]])


def test_rows_that_never_stop_changing_are_estale(table, after_each_read, monkeypatch):
    rows, path = table
    monkeypatch.setattr(_consistency, "FIRST_BACKOFF_S", 0)
    numbers = itertools.count(1)
    with gpuio.open(path, device="cpu") as data:
        after_each_read(lambda: overwrite(path, rows[-1] + next(numbers)))
        with pytest.raises(OSError, match="kept changing") as caught:
            data.fetch(-1)  # Indexing might read the warm file without calling the hook.
    assert caught.value.errno == errno.ESTALE


def test_changes_within_one_tick_of_the_clock_are_seen(side, table, whole_seconds):
    rows, path = table
    with side.context(cache_bytes="1MiB") as ctx, ctx.array(path, mode="r+") as data:
        for number in range(1, 4):
            data[5]
            data[6] = 0
            overwrite(path, rows + number)
            assert_array_equal(side.get(data[[5, 900]]), rows[[5, 900]] + number)
        np.save(path, rows.view(np.int32))
        with pytest.raises(gpuio.FormatError, match="now holds"):
            data[5]


def test_a_change_within_one_tick_and_during_a_fetch_gives_one_version(
    table, whole_seconds, after_each_read
):
    rows, path = table
    reads = itertools.count()
    with gpuio.open(path, device="cpu") as data:
        after_each_read(lambda: next(reads) or overwrite(path, -rows))
        assert_array_equal(data[[5, 900]], -rows[[5, 900]])


def test_the_cache_is_used_again_once_the_tick_has_passed(table):
    rows, path = table
    with gpuio.Context(device="cpu") as ctx, ctx.array(path) as data:
        np.save(path, -rows)
        wait_until(lambda: same(data[5], -rows[5]) and ctx.stats()["cache"]["hits"])


def test_a_cached_fetch_makes_one_stat_call(side, table, monkeypatch):
    calls, stat = [], os.stat
    with side.context(cache_bytes="1MiB") as ctx, ctx.array(table[1]) as data:
        data.fetch(key := side.put(np.array([5, 900])))
        requests = ctx.stats()["requests"]
        monkeypatch.setattr(os, "stat", lambda path: calls.append(path) or stat(path))
        data.fetch(key)
        monkeypatch.setattr(os, "stat", stat)
        assert (len(calls), ctx.stats()["requests"]) == (1, requests)


def test_a_file_system_that_may_hang_is_checked_at_each_fetch_too(table, monkeypatch):
    rows, path = table
    monkeypatch.setattr("gpuio.transports.posix._mounts.MountTable.is_local", lambda *_: False)
    with gpuio.Context(device="cpu") as ctx, ctx.array(path, mode="r+") as data:
        for number, change in enumerate(CHANGES):
            data[5]
            data[6] = 0
            change(path, rows + number)
            assert_array_equal(data[[5, 900]], rows[[5, 900]] + number)


async def by_a_store(ctx, data, path):
    await data.store(900, 7)


async def by_a_patch(ctx, data, path):
    await ctx.write(path, np.full(128, 7, "f4"), 128 + 900 * 512)


@pytest.mark.parametrize("write", [by_a_store, by_a_patch])
async def test_the_context_s_own_write_leaves_other_rows_cached(ctx, table, write, monkeypatch):
    monkeypatch.setattr(_monitor, "OWN_WRITES_S", 60)
    async with ctx.array(table[1], mode="r+", device="cpu") as data:
        await data.fetch(5)
        await asyncio.gather(*(write(ctx, data, table[1]) for _ in range(8)), data.fetch(5))
        await data.fetch(5)
        assert ctx.stats()["cache"]["misses"] == 1


@pytest.mark.parametrize("write", [by_a_store, by_a_patch])
async def test_the_context_s_own_write_does_not_hide_an_earlier_change(ctx, table, write):
    rows, path = table
    async with ctx.array(path, mode="r+", device="cpu") as data:
        await data.fetch(5)
        np.save(path, -rows)
        await write(ctx, data, path)
        assert_array_equal(await data.fetch([5, 900]), [-rows[5], np.full(128, 7)])


async def test_a_change_during_the_context_s_own_write_is_seen_within_a_second(disk):
    disk.sim.target(disk.path, latency=0.1)
    async with gpuio.Context(device="cpu") as ctx, disk.open(ctx, mode="r+") as data:
        await data.fetch(5)
        async with gpuio.Context(device="cpu") as other:
            writing = other.write(disk.path, bytes(512), 5 * 512)
            await asyncio.sleep(0.05)
            await asyncio.gather(writing, data.store(900, 7))
        await asyncio.sleep(0.9)
        assert not (await data.fetch(5)).any()


@pytest.mark.parametrize("change", [in_place, by_a_rename, by_a_new_file])
def test_a_remote_file_is_checked_at_an_interval(remote, table, change, monkeypatch):
    rows, path = table
    monkeypatch.setattr(_monitor, "CHECK_INTERVAL_S", 0)
    with gpuio.open(f"{remote}/{path.name}", device="cpu") as data:
        data[5]
        change(path, -rows)
        assert_array_equal(data[5], -rows[5])


def test_a_remote_fetch_never_mixes_versions_even_within_the_interval(remote, table, monkeypatch):
    rows, path = table
    monkeypatch.setattr(_monitor, "CHECK_INTERVAL_S", 60)
    with gpuio.Context(device="cpu") as ctx, ctx.array(f"{remote}/{path.name}") as data:
        data[5]
        requests = ctx.stats()["requests"]
        data[5]
        assert ctx.stats()["requests"] == requests
        np.save(path, -rows)
        assert_array_equal(data[[5, 900]], -rows[[5, 900]])


def test_a_region_that_another_writes_or_makes_anew_is_seen(side, shm):
    name = "mem://localhost/rows"
    with side.context(cache_bytes="1MiB") as ctx, gpuio.Context(device="cpu") as other:
        view = other.map(name, 1024, create=True)
        with ctx.array(name, (2, 512)) as data:
            data[0]
            view[:] = 1
            assert (side.get(data[...]) == 1).all()
            other.remove(name)
            other.write(name, np.full(1024, 2, np.uint8))
            assert (side.get(data[...]) == 2).all()


def test_raw_bytes_keep_their_shape_when_the_file_grows(tmp_path):
    (path := tmp_path / "log").write_bytes(b"abc")
    with gpuio.open(path, device="cpu") as data:
        path.write_bytes(b"defg")
        assert data[...].tobytes() == b"def"


def test_without_checks_an_array_keeps_its_version_until_invalidate(table):
    rows, path = table
    with gpuio.open(path, device="cpu", check_changes=False) as data:
        with pickle.loads(pickle.dumps(data)) as copy:
            by_a_rename(path, -rows)
            assert same(data[900], rows[900]) and same(copy[900], rows[900])
        data.invalidate()
        assert_array_equal(data[900], -rows[900])
    with pytest.raises(TypeError, match="check_changes must be True or False"):
        gpuio.open(path, check_changes="no")


@pytest.mark.parametrize("change", [in_place, by_a_rename])
@pytest.mark.parametrize("other", [np.asfortranarray, lambda rows: rows.view(np.int32)])
def test_another_kind_of_array_is_neither_read_nor_written(table, change, other):
    rows, path = table
    with gpuio.open(path, mode="r+", device="cpu") as data:
        data[5]
        pickled = pickle.dumps(data)
        change(path, other(rows))
        with pytest.raises(OSError, match="has been replaced") as caught:
            data[5] = 1
        assert caught.value.errno == errno.ESTALE
        with pytest.raises(gpuio.FormatError, match="has been replaced"):
            pickle.loads(pickled)
    assert_array_equal(np.load(path), other(rows))


def test_a_forked_worker_does_not_reinterpret_a_file_of_another_dtype(table):
    program = """
        import multiprocessing, sys, gpuio, numpy as np
        data = gpuio.open(sys.argv[1], framework="numpy")
        data[5]
        np.save(sys.argv[1], np.ones(data.shape, np.int32))
        def fetch(row):
            try:
                return data[row, 0]
            except gpuio.FormatError as error:
                return error
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(*pool.map(fetch, [1, 2]), sep="\\n")
    """
    lines = run_python(program, table[1], PYTHONWARNINGS="ignore").splitlines()
    assert [line.count("now holds the shape (4096, 128) of int32") for line in lines] == [1, 1]


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("change", CHANGES[:3])
def test_a_store_reaches_the_file_that_has_taken_the_name(request, table, change, is_remote):
    rows, path = table
    source = f"{request.getfixturevalue('remote')}/{path.name}" if is_remote else path
    with gpuio.open(source, mode="r+", device="cpu") as data:
        data[5]
        change(path, expected := -rows)
        data[6] = expected[6] = 7
    assert_array_equal(np.load(path), expected)


def test_a_store_follows_a_tensor_that_has_moved_in_its_file(tmp_path):
    path, tensors = tmp_path / "m.safetensors", {"w": np.arange(6.0)}
    path.write_bytes(safetensors.numpy.save(tensors))
    with gpuio.open(path, name="w", mode="r+", device="cpu") as data:
        path.write_bytes(safetensors.numpy.save(tensors, {"note": "long " * 20}))
        data[0] = 9
    assert safetensors.numpy.load_file(path)["w"].tolist() == [9, 1, 2, 3, 4, 5]


async def test_a_store_whose_file_is_replaced_meanwhile_is_estale(disk):
    disk.sim.target(disk.path, latency=1)
    async with gpuio.Context(device="cpu") as ctx, disk.open(ctx, mode="r+") as data:
        storing = data.store(0, 7)
        await asyncio.sleep(0.5)
        disk.sim.put(disk.path, disk.rows)
        with pytest.raises(OSError, match="has been replaced") as caught:
            await storing
        assert (caught.value.errno, caught.value.filename) == (errno.ESTALE, disk.path)
        await data.store(0, 7)
        assert set(disk.sim.get(disk.path, 0, 512)) == {7}


def test_a_store_reaches_a_renamed_file_but_is_estale_for_a_removed_one(table):
    rows, path = table
    with gpuio.open(path, mode="r+", device="cpu") as data:
        moved = path.rename(path.with_name("moved.npy"))
        data[5] = rows[5] = 7
        assert_array_equal(np.load(moved), rows)
        moved.unlink()
        with pytest.raises(OSError, match="has been removed") as caught:
            data[6] = 7
        assert caught.value.errno == errno.ESTALE
        assert_array_equal(data[5:7], rows[5:7])


async def test_invalidate_on_another_thread_leaves_requests_to_their_loop(ctx, table):
    async with ctx.array(table[1], device="cpu") as data:
        await data.fetch(5)
        request = data.fetch(5)  # Its operation is complete, and the loop has yet to deliver it.
        thread = threading.Thread(target=data.invalidate)
        thread.start()
        thread.join()
        assert not request.done()
        assert_array_equal(await request, table[0][5])


async def test_an_observer_that_raises_does_not_stop_another_request(ctx, table, monkeypatch):
    def broken(_):
        raise KeyError("a transport's bug")

    async with ctx.array(table[1], device="cpu") as data:
        await data.fetch(5)
        monkeypatch.setattr(_observer.LocalObserver, "of_file", broken)
        assert await ctx.write(table[1], b"x", 200) == 1
        with pytest.raises(KeyError, match="bug"):
            await data.fetch(5)


@pytest.mark.parametrize("change", CHANGES)
def test_a_cached_fetch_with_its_ids_on_the_gpu_sees_a_change(on_gpu, table, change):
    rows, path = table
    ids, out = on_gpu.put(np.array([5, 900])), on_gpu.put(np.zeros((2, 128), "f4"))
    with on_gpu.context(cache_bytes="1MiB") as ctx, ctx.array(path) as data:
        for _ in range(2):
            assert_array_equal(data.fetch(ids, out).get(), rows[[5, 900]])
        assert ctx.stats()["cache"]["hits"] == 2
        change(path, -rows)
        assert_array_equal(data.fetch(ids, out).get(), -rows[[5, 900]])
