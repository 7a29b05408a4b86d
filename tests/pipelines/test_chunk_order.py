"""The order in which a chunked array is shuffled."""

import numpy as np

import gpuio
from gpuio.arrays import ChunkRows
from gpuio.pipelines import _batches, _chunk_order
from gpuio.pipelines._chunk_order import ChunkOrder
from gpuio.pipelines._permutation import Permutation
from tests.chunked.writing import counting, write_zarr


def as_documented(length, chunks, seed, epoch):
    def shuffled(items, number):
        order = Permutation(len(items), seed, epoch + number * 2**64)
        return [items[place] for place in order(np.arange(len(items)))]

    starts = range(-chunks.skipped % chunks.rows, length - chunks.rows + 1, chunks.rows)
    blocks = shuffled([range(start, start + chunks.rows) for start in starts], 0)
    r, m = chunks.rows, max(2**k for k in range(29) if not k or 2**k * chunks.nbytes <= 2**28)
    windows = [range(at, at + m) for at in range(0, len(blocks) - m, m)]
    within, rotations = shuffled(range(r), 1), shuffled(range(len(blocks) * r), 2)
    parts = [
        [blocks[i][within[(turn + rotations[i]) % r]] for turn in range(r) for i in window]
        for window in windows
    ]
    rest = [row for block in blocks[len(windows) * m :] for row in block]
    rest += sorted(set(range(length)).difference(*blocks))
    parts.insert(shuffled(range(len(windows) + 1), 4)[0], shuffled(rest, 3))
    return [row for part in parts for row in part]


def test_the_order_is_the_documented_one():
    random = np.random.default_rng(0)
    for _ in range(60):
        length, rows, blocks = random.integers(1, (90, 12, 6)).tolist()
        chunks = ChunkRows(rows, 2**28 // blocks + 1, int(random.integers(rows)))
        order = ChunkOrder(length, chunks, -3, 5)(np.arange(length)).tolist()
        assert order == as_documented(length, chunks, -3, 5)
        assert sorted(order) == list(range(length))


def test_the_order_never_changes():
    order = ChunkOrder(20, ChunkRows(3, 1 << 27), 1, 2)(np.arange(20)).tolist()
    assert order == [16, 17, 4, 18, 15, 5, 19, 3, 9, 13, 11, 12, 10, 14, 7, 2, 6, 1, 8, 0]


def test_an_epoch_decodes_each_chunk_once(tmp_path, monkeypatch):
    monkeypatch.setattr(_chunk_order, "WINDOW_BYTES", 128 << 10)
    for name in ("MAX_GROUP_BYTES", "MAX_SHARDED_GROUP_BYTES"):  # They shrink with the window.
        monkeypatch.setattr(_batches, name, 8 << 10)
    values = counting(2000, 256)
    folder = write_zarr(tmp_path / "a", values, (32, 128), compress=False)
    with (
        gpuio.Context(device="cpu", cache_bytes="512KiB") as ctx,
        ctx.array(folder, check_changes=False) as data,
    ):
        pairs = list(gpuio.batches((data, np.arange(2000)), 8, shuffle=True, epoch=1))
        assert ctx.stats()["cache"]["misses"] == 63 * 2
    got, rows = map(np.concatenate, zip(*pairs, strict=True))
    assert sorted(rows) == list(range(2000)) and (got == values[rows]).all()


def test_ranks_decode_different_chunks_and_resume_with_any_world_size(tmp_path, monkeypatch):
    monkeypatch.setattr(_chunk_order, "WINDOW_BYTES", 8 * 10 * 4)
    folder = write_zarr(tmp_path / "a", counting(404) - 1, (10,), compress=False)
    with gpuio.Context(device="cpu") as ctx, ctx.array(folder, check_changes=False) as data:

        def rows_of_ranks(size, world_size, consumed=0):
            options = {"shuffle": True, "epoch": 3, "world_size": world_size, "consumed": consumed}
            epochs = (gpuio.batches(data, size, rank=n, **options) for n in range(world_size))
            return [np.concatenate(list(each)) for each in epochs]

        ranks = rows_of_ranks(5, 4)
        assert sorted(np.concatenate(ranks)) == list(range(404))
        # Each has a quarter of the 32 blocks of the windows, and the 9 chunks of the rest.
        assert all(len(set(rows // 10)) <= 32 // 4 + 9 for rows in ranks)
        resumed = [rows[:15] for rows in ranks] + rows_of_ranks(7, 3, consumed=60)
        assert set(np.concatenate(resumed)) == set(range(404))
