import asyncio
import hashlib
import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import gpuio
from gpuio.pipelines._permutation import Permutation
from tests.support import KiB, MiB


def test_arrays_are_shuffled_alike_and_batches_are_safe_to_keep(side, tmp_path):
    images = np.arange(1000 * 6, dtype=">f4").reshape(1000, 2, 3)
    np.save(tmp_path / "images.npy", images)
    np.save(tmp_path / "labels.npy", np.arange(1000))
    with side.context() as ctx:
        arrays = (
            ctx.array(tmp_path / "images.npy"),
            ctx.array(tmp_path / "labels.npy"),
            -np.arange(1000),
        )
        kept = list(gpuio.batches(arrays, 16, shuffle=True, epoch=0))
        plain = [side.get(batch) for batch in gpuio.batches(arrays[1], 300)]
    assert [batch.tolist() for batch in plain] == [
        list(range(1000)[at:][:300]) for at in range(0, 1000, 300)
    ]
    order = np.concatenate([side.get(y) for _, y, _ in kept])
    assert_array_equal(np.concatenate([side.get(x) for x, _, _ in kept]), images[order])
    assert_array_equal(np.concatenate([z for *_, z in kept]), -order)
    assert sorted(order) == list(range(1000)) != order.tolist()


def test_ranks_get_as_many_batches_and_every_row_comes_once(tmp_path):
    np.arange(200).tofile(path := tmp_path / "ids")

    @settings(max_examples=60)
    @given(st.integers(0, 200), st.integers(1, 9), st.integers(1, 5), st.booleans(), st.booleans())
    def check(rows, size, world_size, shuffle, drop_last):
        options = {"shuffle": shuffle, "epoch": 3, "world_size": world_size, "drop_last": drop_last}
        count = (math.floor if drop_last else math.ceil)(rows / (size * world_size))
        tail, seen = rows % (size * world_size), []
        with ctx.array(path, rows, np.int64) as data:
            for rank in range(world_size):
                epoch = gpuio.batches(data, size, rank=rank, **options)
                batches = [batch.tolist() for batch in epoch]
                sizes = [size] * count
                if tail and not drop_last:
                    sizes[-1] = max(len(range(rank, tail, world_size)), 1)
                assert len(epoch) == count and list(map(len, batches)) == sizes
                resumed = gpuio.batches(data, size, rank=rank, start=count // 2, **options)
                assert [batch.tolist() for batch in resumed] == batches[count // 2 :]
                seen += [row for batch in batches for row in batch]
        repeats = max(world_size - tail, 0) if tail and not drop_last else 0
        assert len(set(seen)) == len(seen) - repeats == rows - tail * drop_last

    with gpuio.Context(device="cpu") as ctx:
        check()


def documented_row(position, length, seed, epoch):
    width = math.isqrt(length - 1) + 1
    sides = -(-length // width), width
    digest = hashlib.blake2b(f"{seed} {epoch} {length}".encode()).digest()
    while True:
        halves = list(divmod(position, width))
        for turn in range(8):
            key = int.from_bytes(digest[8 * turn :][:8], "little")
            x = (halves[1 - turn % 2] + key) * 0xBF58476D1CE4E5B9 % 2**64
            x = (x ^ x >> 32) * 0x94D049BB133111EB % 2**64
            halves[turn % 2] = (halves[turn % 2] + ((x >> 32) * sides[turn % 2] >> 32)) % sides[
                turn % 2
            ]
        if (position := halves[0] * width + halves[1]) < length:
            return position


@pytest.mark.parametrize("length", [1, 2, 10, 1001, 10**9, 2**63 - 1])
def test_the_order_is_the_documented_one(length):
    positions = [*range(min(length, 20)), length - 1]
    expected = [documented_row(position, length, -5, 2) for position in positions]
    assert Permutation(length, -5, 2)(np.array(positions)).tolist() == expected
    assert Permutation(10, 0, 0)(np.arange(10)).tolist() == [2, 7, 0, 5, 4, 9, 3, 8, 1, 6]


def test_the_order_is_well_mixed():
    orders = np.array([Permutation(7, 0, epoch)(np.arange(7)) for epoch in range(1400)])
    counts = np.array([np.bincount(column, minlength=7) for column in orders.T])
    assert counts.min() > 140 and counts.max() < 260
    rows = Permutation(10**5, 1, 0)(positions := np.arange(10**5))
    assert abs(np.corrcoef(rows, positions)[0, 1]) < 0.02
    assert abs(np.corrcoef(rows[1:], rows[:-1])[0, 1]) < 0.02


def test_a_billion_rows_take_no_memory(tmp_path):
    with open(path := tmp_path / "sparse", "wb") as file:
        file.truncate(16 * 10**9)
    with gpuio.Context(device="cpu") as ctx:
        tracemalloc.start()
        epoch = gpuio.batches(
            ctx.array(path, (10**9, 16)),
            32,
            shuffle=True,
            epoch=1,
            rank=3,
            world_size=8,
            start=3_906_247,
        )
        shapes = [batch.shape for batch in epoch]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert shapes == [(32, 16)] * 3 and peak < MiB


async def test_io_reads_a_bounded_way_ahead_and_stops_with_the_loop(sim):
    sim.put("/data/x", size=64 * MiB)

    def batches_read():
        return sum(r.transferred for r in sim.requests if r.verb == "read") / (32 * KiB)

    async with gpuio.Context(device="cpu") as ctx:
        data, taken = await ctx.array("/data/x", (16 * KiB, 4 * KiB)), 0
        async for _ in gpuio.batches(data, 8, shuffle=True, epoch=0, depth=3):
            await asyncio.sleep(1)
            taken += 1
            assert batches_read() == taken + 3
            if taken == 50:
                break
        await asyncio.sleep(1)
        assert batches_read() == 53


async def test_a_consumer_that_is_kept_waiting_gets_longer_reads(sim):
    sim.put("/data/x", size=8 * MiB)
    async with gpuio.Context(device="cpu") as ctx:
        data = await ctx.array("/data/x", (16 * KiB, 512))
        found = [batch async for batch in gpuio.batches(data, 8)]
        assert ctx.stats()["requests"] < len(found) / 10
    assert np.concatenate(found).tobytes() == sim.get("/data/x")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shuffle": True}, "needs epoch"),
        ({"size": 0}, "size must be at least 1"),
        ({"size": 2.5}, "size must be an integer"),
        ({"rank": 2, "world_size": 2}, "no rank 2"),
        ({"start": 6}, "has 5 batches"),
        ({"arrays": np.ones(3)}, "gpuio.open"),
    ],
)
def test_mistakes_raise_from_the_call(path, options, words):
    with gpuio.open(path, 10) as data:
        with pytest.raises((TypeError, ValueError), match=words):
            gpuio.batches(**{"arrays": data, "size": 2, **options})
        with pytest.raises(ValueError, match=r"differ.*\[10, 3\]"):
            gpuio.batches((data, np.ones(3)), 2)


@pytest.mark.parametrize("by_a_rename", [False, True])
def test_batches_that_were_read_ahead_are_read_again_after_a_change(tmp_path, by_a_rename):
    path, rows = tmp_path / "x.npy", np.arange(1, 4001)
    np.save(path, rows)
    with gpuio.open(path, device="cpu") as data:
        taken = []
        for batch in gpuio.batches(data, 10):
            taken.append(batch)
            if len(taken) == 203:  # By now, many batches are read as one.
                np.save(tmp_path / "new.npy" if by_a_rename else path, -rows)
                if by_a_rename:
                    (tmp_path / "new.npy").replace(path)
    assert_array_equal(np.concatenate(taken), np.concatenate((rows[:2030], -rows[2030:])))


@pytest.mark.parametrize("check_changes", [True, False])
def test_batches_that_were_read_ahead_see_the_array_s_own_stores(tmp_path, check_changes):
    np.save(path := tmp_path / "x.npy", rows := np.arange(1, 4001))
    with gpuio.open(path, mode="r+", device="cpu", check_changes=check_changes) as data:
        taken = []
        for batch in gpuio.batches(data, 10):
            taken.append(batch)
            if len(taken) == 203:
                data[:] = -rows
    assert_array_equal(np.concatenate(taken), np.concatenate((rows[:2030], -rows[2030:])))


def test_a_loop_that_stores_at_every_step_sees_each_store_and_reads_little_in_vain(tmp_path):
    np.save(path := tmp_path / "x.npy", np.zeros((100, 128), np.int64))
    with gpuio.Context(device="cpu") as ctx:
        data = ctx.array(path, mode="r+", check_changes=False)
        for step, batch in enumerate(gpuio.batches(data, 1)):
            assert (batch == step).all()
            data[step + 1 : step + 2] = batch + 1
        assert data.nbytes <= ctx.stats()["cache"]["miss_bytes"] < 1.1 * data.nbytes


@pytest.mark.parametrize("shards", [False, True])
def test_batches_that_were_read_ahead_are_read_again_after_invalidate(tmp_path, shards):
    mapped = np.lib.format.open_memmap(path := tmp_path / "x.npy", "w+", np.int64, (400,))
    mapped[:] = 1
    with gpuio.open([path] if shards else path, device="cpu") as data:
        taken = []
        for batch in gpuio.batches(data, 10):
            taken += batch.tolist()
            if len(taken) == 200:
                mapped[:] = 2  # The page is dirty already, so this sets no timestamp.
                data.invalidate()
    assert taken == [1] * 200 + [2] * 200


@pytest.mark.frameworks
def test_labels_in_pandas_are_taken_by_position_and_not_by_their_index(tmp_path):
    pandas = pytest.importorskip("pandas")
    np.save(tmp_path / "x.npy", rows := np.arange(20))
    labels = pandas.Series(rows, index=rows[::-1])
    with gpuio.open(tmp_path / "x.npy", device="cpu") as data:
        for x, y, z in gpuio.batches((data, labels, labels.to_frame()), 8, shuffle=True, epoch=0):
            assert x.tolist() == y.tolist() == z[:, 0].tolist()
