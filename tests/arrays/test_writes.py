"""Stores, their durability, and what an array sees of other writes."""

import asyncio
import errno
import gc
import io
import os
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import gpuio
from gpuio.arrays import _convert, _store
from gpuio.testing import Simulator
from tests.support import MiB, noise, same

NEW = np.full((64, 512), 7, np.uint8)


async def by_a_patch(ctx, path):
    await ctx.write(path, NEW, 0)


async def by_pieces(ctx, path):
    await ctx.write_many(path, NEW, np.arange(64) * 512)


async def by_a_handle(ctx, path):
    async with ctx.open(path, "r+") as file:
        await file.write(NEW, 0)


async def by_another_array(ctx, path):
    async with ctx.array(path, (32, 1024), mode="r+") as other:
        await other.store(..., 7)


async def by_a_symlink(ctx, path):
    os.symlink(path, f"{path}-link")
    await ctx.write(f"{path}-link", NEW, 0)


async def by_another_scheme(ctx, path):
    await ctx.write(f"nvme://{path}", NEW, 0)


async def by_a_replacement(ctx, path):
    await ctx.write(path, NEW)


async def by_a_rename(ctx, path):
    await ctx.write(f"{path}-new", NEW)
    await ctx.rename(f"{path}-new", path)


async def by_a_new_file(ctx, path):
    await ctx.remove(path)
    await ctx.write(path, NEW, 0)


ON_ANY_TRANSPORT = [by_a_patch, by_pieces, by_a_handle, by_another_array]
OF_THE_NAME = [by_a_replacement, by_a_rename, by_a_new_file]


async def check_that_it_is_seen(side, source, write):
    async with side.context(cache_bytes="1MiB") as ctx:
        old = noise(NEW.nbytes).reshape(NEW.shape)
        await ctx.write(source, old, 0)
        async with ctx.array(source, NEW.shape) as data:
            assert same(side.get(await data.fetch(...)), old)
            await write(ctx, source)
            assert same(side.get(await data.fetch(side.put(np.arange(64)))), NEW)


@pytest.mark.parametrize(
    "write", [*ON_ANY_TRANSPORT, *OF_THE_NAME, by_a_symlink, by_another_scheme]
)
async def test_a_write_through_the_context_is_seen(side, tmp_path, write):
    await check_that_it_is_seen(side, tmp_path / "rows", write)


@pytest.mark.parametrize("write", [*ON_ANY_TRANSPORT, *OF_THE_NAME])
async def test_a_remote_write_through_the_context_is_seen(side, remote, write):
    await check_that_it_is_seen(side, f"{remote}/rows", write)


@pytest.mark.parametrize("write", [*ON_ANY_TRANSPORT, by_a_new_file])
async def test_a_write_of_a_region_through_the_context_is_seen(side, shm, write):
    await check_that_it_is_seen(side, "mem://localhost/rows", write)


def test_another_writer_is_seen_after_invalidate(side, table):
    rows, path = table
    with side.context(cache_bytes="1MiB") as ctx, ctx.array(path, check_changes=False) as data:
        data[5]
        np.load(path, "r+")[5] = 1
        data.invalidate()
        assert (side.get(data[5]) == 1).all()
        np.save(path.with_name("new.npy"), -rows)
        path.with_name("new.npy").replace(path)
        assert_array_equal(side.get(data[900]), rows[900])  # It still reads the replaced file.
        data.invalidate()
        assert_array_equal(side.get(data[[5, 900]]), -rows[[5, 900]])


@pytest.mark.parametrize("change", [np.asfortranarray, lambda rows: rows.view(np.int32)])
@pytest.mark.parametrize("by", ["another", "the context"])
def test_a_header_that_is_rewritten_in_place_is_read_again(table, change, by):
    rows, path = table
    np.save(saved := io.BytesIO(), change(rows))
    with gpuio.Context(blocking=True, device="cpu") as ctx, ctx.array(path) as data:
        assert_array_equal(data[5], rows[5])
        if by == "another":
            path.write_bytes(saved.getvalue())
            data.invalidate()
        else:
            ctx.write(path, saved.getvalue(), 0)
        with pytest.raises(gpuio.FormatError, match="has been replaced"):
            data[5]


def test_a_tensor_that_has_moved_in_its_file_is_followed(tmp_path):
    path, tensors = tmp_path / "m.safetensors", {"w": np.arange(6.0)}
    path.write_bytes(safetensors.numpy.save(tensors))
    with gpuio.open(path, name="w", mode="r+", device="cpu") as data:
        path.write_bytes(safetensors.numpy.save(tensors, {"note": "long " * 20}))
        data.invalidate()
        data[0] = 9
    assert safetensors.numpy.load_file(path)["w"].tolist() == [9, 1, 2, 3, 4, 5]


async def test_a_region_that_is_exposed_anew_is_followed(ctx, shm):
    ctx.expose(name := "mem://localhost/x", np.zeros(8, np.uint8))
    async with ctx.array(name, mode="r+", device="cpu") as data:
        await ctx.remove(name)
        assert not (await data.fetch(...)).any()
        ctx.expose(name, new := np.ones(8, np.uint8))
        await data.store(0, 9)
        assert (await data.fetch(...)).tolist() == new.tolist() == [9, *[1] * 7]


async def test_sync_covers_a_file_that_has_since_been_renamed(sim):
    sim.put("/data/a", bytes(8))
    async with gpuio.Context(device="cpu") as ctx, ctx.array("/data/a", mode="r+") as data:
        await data.store(0, 7)
        await ctx.rename("/data/a", "/data/old")
        await ctx.write("/data/a", bytes(8))
        assert await data.fetch(0) == 0
        await data.sync()
        assert [record.verb for record in sim.requests if record.target].count("sync") == 1


@pytest.mark.parametrize("value", [np.int64(300), np.float32("inf"), np.float64("nan"), 300])
def test_a_number_that_does_not_fit_is_refused(tmp_path, value):
    with gpuio.open(tmp_path / "x", 4, np.int8, mode="w+", device="cpu") as data:
        with pytest.raises((OverflowError, ValueError)):
            data[0] = value
        assert not data[:].any()


def test_a_comparison_is_not_taken_for_a_mask(table):
    with gpuio.open(table[1], mode="r+", device="cpu") as data:
        for compare in (lambda: data != 0, lambda: data == 0, lambda: 0 in data):
            with pytest.raises(TypeError, match="index it first"):
                data[compare()] = 1


def test_a_removed_file_can_still_be_read(table):
    with gpuio.Context(device="cpu") as ctx, ctx.array(table[1]) as data:
        ctx.remove(table[1])
        assert_array_equal(data[9], table[0][9])


def test_a_replacement_of_another_shape_is_an_error(table):
    with gpuio.Context(device="cpu") as ctx, ctx.array(table[1]) as data:
        np.save(saved := io.BytesIO(), np.zeros(3))
        ctx.write(table[1], saved.getvalue())
        with pytest.raises(gpuio.FormatError, match=r"replaced, and now holds the shape \(3,\)"):
            data[0]


def test_a_file_that_is_cut_short_fails_the_rows_that_are_gone(side, table):
    with side.context(cache_bytes="1MiB") as ctx, ctx.array(table[1]) as data:
        os.truncate(table[1], 100_000)
        for _ in range(2):
            with pytest.raises(gpuio.ShortReadError):
                data[[3, 4000]]
        assert_array_equal(side.get(data[3]), table[0][3])


STEPS = st.tuples(
    st.sampled_from(["fetch", "fetch", "store", "patch", "prefetch", "cancelled"]),
    st.integers(0, 11),
    st.integers(1, 4),
    st.sampled_from([0, 0, 1e-3, 5e-3]),
)


@settings(max_examples=120)
@given(st.lists(STEPS, min_size=10, max_size=40), st.integers(0, 99), st.sampled_from([200, 1024]))
def test_a_fetch_is_never_older_than_a_write_that_had_ended(steps, seed, row_bytes):
    ended, begun, locks = np.zeros(16, int), np.zeros(16, int), [asyncio.Lock() for _ in range(16)]

    async def perform(ctx, data, verb, row, count):
        if verb == "fetch":
            least, result = ended[row:][:count].copy(), await data.fetch(slice(row, row + count))
            assert ((least <= result.T) & (begun[row:][:count] >= result.T)).all()
        elif verb == "prefetch":
            await data.prefetch(row, count)
        elif verb == "cancelled":
            request = data.fetch(slice(row, row + count))
            await asyncio.sleep(count * 1e-3)
            request.cancel()
        else:
            async with locks[row]:
                begun[row] += 1
                value = np.full(row_bytes, begun[row], np.uint8)
                if verb == "store":
                    await data.store(row, value)
                else:
                    await ctx.write("/rows", value, row * row_bytes)
                ended[row] += 1

    async def main():
        async with (
            gpuio.Context(device="cpu", cache_bytes="64KiB") as ctx,
            ctx.array("/rows", (16, row_bytes), mode="w+") as data,
        ):
            async with asyncio.TaskGroup() as tasks:
                for *step, pause in steps:
                    tasks.create_task(perform(ctx, data, *step))
                    await asyncio.sleep(pause)
            assert (ended == (await data.fetch(...)).T).all()

    with Simulator(seed=seed) as sim:
        sim.target("/rows", latency=1e-3, jitter=8e-3, bandwidth="1MB")
        asyncio.run(main())


@pytest.mark.parametrize("name", ["new.npy", "raw"])
@pytest.mark.parametrize("shape", [(), (0, 3), (1000, 3)])
def test_w_plus_makes_an_array_of_zeros_in_the_place_of_any_file(side, tmp_path, name, shape):
    (path := tmp_path / name).write_bytes(b"\1" * 100_000)
    expected = np.zeros(shape, "i2")
    with side.context(cache_bytes="1MiB") as ctx, ctx.array(path, shape, "i2", mode="w+") as data:
        assert not side.get(data[...]).any()
        data[(..., 1)[: 2 * bool(shape)]] = expected[(..., 1)[: 2 * bool(shape)]] = 9
    saved = np.load(path) if name == "new.npy" else np.fromfile(path, "i2").reshape(shape)
    assert_array_equal(saved, expected, strict=True)


def test_a_value_may_change_once_it_is_stored(side, table):
    with side.context(cache_bytes="1MiB") as ctx, ctx.array(table[1], mode="r+") as data:
        value = np.empty(128, "f4")
        for row in range(20):
            value[:] = row
            data[row] = value
        assert_array_equal(side.get(data[:20, 0]), np.arange(20))


def test_an_array_is_read_only_by_default(table):
    with pytest.raises(io.UnsupportedOperation, match=r'mode="r\+"'):
        gpuio.open(table[1], framework="numpy")[0] = 1


@pytest.mark.parametrize("ending", ["sync", "close", "exception", "context", "dropped", "none"])
async def test_what_was_stored_survives_a_power_cut_after(sim, ending):
    async with gpuio.Context(device="cpu") as ctx:
        data = await ctx.array("/new", 4, mode="w+")
        await data.store(0, 1)
        data.store(3, 9)
        if ending == "sync":
            await data.sync()
        elif ending == "close":
            await data.aclose()
        elif ending == "exception":
            with pytest.raises(KeyError):
                async with data:
                    await asyncio.sleep(1)
                    raise KeyError
        elif ending == "context":
            await ctx.aclose()
        else:
            await asyncio.sleep(1)
            data = data if ending == "none" else None
            gc.collect()
            await asyncio.sleep(1)
        sim.cut_power()
        assert list(sim.get("/new")) == ([0, 0, 0, 0] if ending == "none" else [1, 0, 0, 9])
        if ending == "none":
            with pytest.raises(OSError, match="The power was cut"):
                await data.aclose()


@pytest.mark.parametrize("step", ["write", "sync"])
@pytest.mark.parametrize("ending", ["sync", "aclose"])
async def test_an_unretrieved_failure_is_raised_by(disk, step, ending):
    async with gpuio.Context(device="cpu") as ctx:
        data = await disk.open(ctx, mode="r+")
        with disk.sim.fail(disk.path, errno.ENOSPC, on=step):
            data.store(0, 1)
            with pytest.raises(OSError, match="No space left"):
                await getattr(data, ending)()
        assert data.closed == (ending == "aclose")
        if (step, ending) == ("sync", "sync"):
            with pytest.raises(OSError, match="An earlier sync failed"):
                await data.aclose()


@pytest.mark.parametrize("is_replaced", [False, True])
async def test_a_failed_sync_fails_every_later_sync_and_the_close(disk, is_replaced):
    async with gpuio.Context(device="cpu") as ctx:
        data = await disk.open(ctx, mode="r+")
        await data.store(0, 1)
        with disk.sim.fail(disk.path, errno.ENOSPC, on="sync"), pytest.raises(OSError):
            await data.sync()
        if is_replaced:  # The array then opens its file again.
            disk.sim.put(disk.path, disk.rows)
            await data.fetch(0)
        for call in (data.sync, data.sync, data.aclose):
            with pytest.raises(OSError, match="An earlier sync failed") as caught:
                await call()
            assert caught.value.errno == errno.ENOSPC


async def test_a_new_array_that_does_not_fit_leaves_the_old_region(ctx, shm):
    await ctx.write(region := "mem://localhost/table", b"old")
    with pytest.raises(OSError, match="It needs"):
        await ctx.array(region, (1 << 50,), "u1", mode="w+")
    await ctx.read(region, found := bytearray(3))
    assert found == b"old"


async def test_a_repeated_value_is_laid_out_without_an_object_for_each_repeat(ctx, tmp_path):
    async with ctx.array(tmp_path / "x", 4 * MiB, mode="w+", device="cpu") as data:
        tracemalloc.start()
        try:
            storing = data.store(slice(None), 7)
            assert tracemalloc.get_traced_memory()[1] < 4 * MiB
        finally:
            tracemalloc.stop()
        await storing
    assert (tmp_path / "x").read_bytes() == b"\7" * 4 * MiB


@pytest.mark.parametrize("step", ["write", "sync"])
@pytest.mark.parametrize("dropped", [False, True])
async def test_the_context_raises_the_failure_of_an_array_left_open(disk, step, dropped):
    ctx = gpuio.Context(device="cpu")
    data = await disk.open(ctx, mode="r+")
    with disk.sim.fail(disk.path, errno.ENOSPC, on=step):
        data.store(0, 1)
        if dropped:
            await asyncio.sleep(1)
            del data
            gc.collect()
            await asyncio.sleep(1)
        with pytest.raises(OSError, match="No space left"):
            await ctx.aclose()
    await ctx.aclose()


async def test_a_store_that_fails_half_way_leaves_no_stale_line(disk):
    async with gpuio.Context(device="cpu") as ctx, disk.open(ctx, mode="r+") as data:
        await data.fetch(slice(0, 64))
        with disk.sim.fail(disk.path, on="write", at=40 * 512), pytest.raises(OSError):
            await data.store(slice(0, 64), 7)
        assert same(await data.fetch(slice(0, 64)), disk.sim.get(disk.path, 0, 64 * 512))


@pytest.mark.parametrize("dtype", ["u1", ">f4", "S7", "i2,f8"])
@pytest.mark.parametrize("key", [..., np.s_[::-1, 1:, ::2], [3, 0, 3]], ids=str)
async def test_a_value_that_is_broadcast_inside_is_laid_out_in_parts(
    ctx, tmp_path, monkeypatch, dtype, key
):
    monkeypatch.setattr(_convert, "BROADCAST_BATCH_BYTES", 0)
    monkeypatch.setattr(_store, "BROADCAST_BATCH_BYTES", 200)
    monkeypatch.setattr(_store, "REPEATED_PIECE_BYTES", 100)
    model = np.zeros((4, 5, 60), dtype)
    rows, _, columns = model[key].shape
    async with ctx.array(tmp_path / "x", model.shape, dtype, mode="w+") as data:
        for shape in ((rows, 1, 1), (rows, 1, columns), (model[key].shape[1], 1)):
            model[key] = value = np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)
            await data.store(key, value)
            assert (tmp_path / "x").read_bytes() == model.tobytes()


@pytest.mark.parametrize("columns", [1, 8 * MiB])
async def test_a_broadcast_store_takes_little_memory(ctx, tmp_path, columns):
    async with ctx.array(tmp_path / "x", (4, 8 * MiB), "f4", mode="w+", device="cpu") as data:
        tracemalloc.start()
        try:
            await data.store(..., np.broadcast_to(np.arange(4, dtype="f4")[:, None], (4, columns)))
            assert tracemalloc.get_traced_memory()[1] < 64 * MiB
        finally:
            tracemalloc.stop()
        assert_array_equal(await data.fetch(np.s_[:, -1]), range(4))
