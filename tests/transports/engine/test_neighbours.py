"""Pieces that are neighbours in a file, which the engine moves with one system call."""

import pathlib

import numpy as np
import pytest

import gpuio
from gpuio.device import aligned_empty

PIECES, PIECE_BYTES = 256, 1000
OFFSETS = np.arange(PIECES) * PIECE_BYTES
DATA = np.random.default_rng(0).integers(0, 256, (PIECES, PIECE_BYTES), np.uint8)
ORDERS = {"in order": np.arange(PIECES), "scattered": np.random.default_rng(1).permutation(PIECES)}


def reads_and_writes():
    counts = dict(
        line.split(": ") for line in pathlib.Path("/proc/self/io").read_text().splitlines()
    )
    return int(counts["syscr"]) + int(counts["syscw"])


@pytest.mark.skipif(not pathlib.Path("/proc/self/io").exists(), reason="no accounting of IO")
@pytest.mark.parametrize("rows", ORDERS.values(), ids=ORDERS)
async def test_neighbours_share_system_calls(tmp_path, rows):
    path, got = tmp_path / "file", np.zeros_like(DATA)
    async with gpuio.Context(engine="native") as ctx, ctx.open(path, "w") as handle:
        before = reads_and_writes()
        await handle.write_many(DATA, OFFSETS, rows=rows)
        await handle.read_many(got, OFFSETS, rows=rows)
        assert reads_and_writes() - before < PIECES // 4
    assert path.read_bytes() == DATA[rows].tobytes()
    assert (got == DATA).all()


@pytest.mark.parametrize("rows", ORDERS.values(), ids=ORDERS)
async def test_a_file_that_ends_among_neighbours_is_a_short_read(tmp_path, rows):
    path, size = tmp_path / "file", 100 * PIECE_BYTES + 7
    path.write_bytes(DATA.tobytes()[:size])
    got = np.zeros_like(DATA)
    async with gpuio.Context(engine="native") as ctx:
        with pytest.raises(gpuio.ShortReadError):
            await ctx.read_many(path, got, OFFSETS, rows=rows)
    assert got[rows].tobytes() == path.read_bytes().ljust(DATA.nbytes, b"\0")


async def test_direct_neighbours_are_read_up_to_the_end_of_the_file(ctx, tmp_path):
    content = np.random.default_rng(0).integers(0, 256, 10 * 4096 + 100, np.uint8)
    content.tofile(path := tmp_path / "rows")
    rows = aligned_empty(12 * 4096).reshape(12, 4096)
    order = [3, 4, 5, 0, 1, 9, 6, 7, 8, 2]
    await ctx.read_many(f"nvme://{path}", rows[:10], np.array(order) * 4096)
    assert (rows[:10] == content[:-100].reshape(10, -1)[order]).all()
    with pytest.raises(gpuio.ShortReadError):
        await ctx.read_many(f"nvme://{path}", rows, np.arange(12) * 4096)


async def test_direct_neighbours_may_be_scattered_in_aligned_memory(ctx, tmp_path):
    given, got = (aligned_empty(PIECES * 4096).reshape(PIECES, 4096) for _ in range(2))
    given[:] = np.random.default_rng(0).integers(0, 256, given.shape, np.uint8)
    path, offsets, rows = tmp_path / "rows", np.arange(PIECES) * 4096, ORDERS["scattered"]
    async with ctx.open(f"nvme://{path}", "w") as handle:
        await handle.write_many(given, offsets, rows=rows)
        await handle.read_many(got, offsets, rows=rows)
    assert path.read_bytes() == given[rows].tobytes()
    assert (got == given).all()
