"""The order in which a chunked array is shuffled."""

import numpy as np

import gpuio
from gpuio.arrays import ChunkRows
from gpuio.pipelines import _chunk_order
from gpuio.pipelines._chunk_order import ChunkOrder
from gpuio.pipelines._permutation import Permutation
from tests.chunked.writing import counting, write_zarr


def as_documented(length, chunks, seed, epoch):
    def shuffled(items, number):
        order = Permutation(len(items), seed, epoch + number * 2**64)
        return [items[place] for place in order(np.arange(len(items)))]

    starts = range(-chunks.skipped % chunks.rows, length - chunks.rows + 1, chunks.rows)
    blocks = shuffled([range(start, start + chunks.rows) for start in starts], 0)
    size = max(2**28 // chunks.nbytes, 1)
    groups = [blocks[at : at + size] for at in range(0, len(blocks), size)] or [[]]
    windows = [[row for block in group for row in block] for group in groups]
    shuffled(windows, 1)[0].extend(sorted(set(range(length)).difference(*blocks)))
    return [row for number, rows in enumerate(windows) for row in shuffled(rows, 2 + number)]


def test_the_order_is_the_documented_one():
    random = np.random.default_rng(0)
    for _ in range(60):
        length, rows, blocks = random.integers(1, (90, 12, 6)).tolist()
        chunks = ChunkRows(rows, 2**28 // blocks + 1, int(random.integers(rows)))
        order = ChunkOrder(length, chunks, -3, 5)(np.arange(length)).tolist()
        assert order == as_documented(length, chunks, -3, 5)
        assert sorted(order) == list(range(length))


def test_the_order_never_changes():
    order = ChunkOrder(14, ChunkRows(3, 1 << 27), 1, 2)(np.arange(14)).tolist()
    assert order == [3, 8, 5, 12, 6, 13, 4, 7, 10, 1, 2, 9, 11, 0]


def test_an_epoch_decodes_each_chunk_once(tmp_path, monkeypatch):
    monkeypatch.setattr(_chunk_order, "WINDOW_BYTES", 128 << 10)
    values = counting(2000, 256)
    folder = write_zarr(tmp_path / "a", values, (32, 128), compress=False)
    with (
        gpuio.Context(device="cpu", cache_bytes="512KiB") as ctx,
        ctx.array(folder, check_changes=False) as data,
    ):
        pairs = list(gpuio.batches((data, np.arange(2000)), 8, shuffle=True, epoch=1))
        assert ctx.stats()["cache"]["misses"] <= 63 * 2 * 1.1
    got, rows = map(np.concatenate, zip(*pairs, strict=True))
    assert sorted(rows) == list(range(2000)) and (got == values[rows]).all()
