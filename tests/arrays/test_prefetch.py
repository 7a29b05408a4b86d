"""Read-ahead and `prefetch`, in virtual time."""

import asyncio
import io

import numpy as np
import pytest

import gpuio
from gpuio import Priority
from tests.support import MiB, same


@pytest.fixture
async def ctx(disk):
    disk.sim.target(disk.path, latency=0.01, bandwidth="100MB")
    async with gpuio.Context(device="cpu", cache_bytes="8MiB") as context:
        yield context


@pytest.fixture
async def data(ctx, disk):
    async with disk.open(ctx) as array:
        yield array


def windows(starts, length=16):
    return [slice(start, start + length) for start in starts]


def interleaved(*patterns):
    return [key for keys in zip(*patterns, strict=True) for key in keys]


PATTERNS = {
    "forward": windows(range(0, 1600, 16)),
    "backward": windows(range(1600, 0, -16)),
    "row by row": list(range(100)),
    "overlapping": windows(range(0, 400, 4)),
    "overlapping backward": windows(range(400, 0, -4)),
    "strided": windows(range(0, 30_000, 300)),
    "strided backward": windows(range(30_000, 0, -300)),
    "tiles": [(rows, slice(64, 128)) for rows in windows(range(0, 1600, 16))],
    "stepped slices": [slice(start, start + 160, 10) for start in range(0, 16_000, 160)],
    "uneven": [slice(n * n, (n + 1) ** 2) for n in range(100)],
    "interleaved": interleaved(
        windows(range(0, 1600, 16)),
        windows(range(9600, 8000, -16)),
        windows(range(12_000, 32_000, 200), 8),
    ),
}


@pytest.mark.parametrize("name", PATTERNS)
async def test_a_pattern_is_learnt_and_read_ahead_in_the_background(ctx, disk, data, name):
    waits = []
    for key in PATTERNS[name]:
        began = ctx.time()
        assert same(await data.fetch(key), disk.rows[key])
        waits.append(ctx.time() > began)
        await asyncio.sleep(0.05)
    assert sum(waits) <= 0.04 * len(waits)
    assert not any(waits[len(waits) // 10 :])
    ahead = [read for read in disk.reads() if read.priority is Priority.BACKGROUND]
    assert len(ahead) == len(disk.reads()) - sum(waits) <= len(waits) / 5


async def test_a_pattern_is_found_among_random_accesses(ctx, disk, data):
    random_rows = np.random.default_rng(0).integers(4000, 30_000, 100).tolist()
    for key in interleaved(PATTERNS["forward"], random_rows):
        await data.fetch(key)
        await asyncio.sleep(0.05)
    assert ctx.stats()["cache"]["miss_bytes"] <= (100 + 3 * 16) * 512


async def test_random_access_reads_nothing_ahead(ctx, data):
    random = np.random.default_rng(0)
    for start in random.integers(0, 32_000, 500).tolist():
        await data.fetch(start)
        await data.fetch(random.integers(0, 32_000, 4))
    counts = ctx.stats()["cache"]
    assert counts["prefetched_bytes"] <= counts["miss_bytes"] / 100


async def test_it_goes_quiet_when_the_pattern_ends(ctx, data):
    for key in PATTERNS["forward"]:
        await data.fetch(key)
    await data.sync()
    before = ctx.stats()["cache"]["prefetched_bytes"]
    assert 0 < before <= 1600 * 512 + MiB
    for row in np.random.default_rng(1).integers(0, 32_000, 50).tolist():
        await data.fetch(row)
    await data.sync()
    assert ctx.stats()["cache"]["prefetched_bytes"] == before


@pytest.mark.parametrize("rows", [64, 1024, 3000])
@pytest.mark.parametrize("step", [1, -1])
async def test_a_scan_hides_its_io_behind_compute_and_reads_each_byte_once(
    ctx, disk, data, rows, step
):
    disk.sim.target(disk.path, latency=1e-4)
    io_seconds = disk.rows.nbytes / 100e6
    for key in windows(range(0, len(disk.rows), rows), rows)[::step]:
        result = await data.fetch(key)
        await asyncio.sleep(result.nbytes / 100e6)
    assert ctx.time() <= 1.05 * io_seconds + 3 * rows * 512 / 100e6
    assert disk.bytes_read() == disk.rows.nbytes


async def test_sync_waits_for_a_prefetch(data):
    request = data.prefetch(100, 50)
    assert not request.done()
    await data.sync()
    assert request.done()


async def test_a_prefetch_is_background_and_saves_the_fetch_its_read(disk, data):
    await data.prefetch(100, 50)
    assert same(await data.fetch(slice(110, 120)), disk.rows[110:120])
    assert [(read.priority, read.nbytes) for read in disk.reads()] == [
        (Priority.BACKGROUND, 50 * 512)
    ]


async def test_a_prefetch_is_promoted_when_its_rows_are_demanded(ctx, disk, data):
    disk.sim.target(disk.path, queue_depth=1)
    others = [ctx.read(disk.path, bytearray(4096), 0) for _ in range(100)]
    await asyncio.sleep(0.001)
    data.prefetch(100, 50)
    await asyncio.sleep(0.001)
    assert same(await data.fetch(120, priority="urgent"), disk.rows[120])
    assert sum(other.done() for other in others) < 5
    await asyncio.gather(*others)
    (ours,) = (read for read in disk.reads() if read.nbytes != 4096)
    assert (ours.priority, ours.nbytes) == (Priority.URGENT, 50 * 512)


async def test_a_prefetch_of_more_than_fits_keeps_its_first_rows(ctx, disk, data):
    await data.prefetch(0, len(disk.rows))
    assert disk.bytes_read() <= 8 * MiB
    await data.fetch(np.arange(100))
    assert ctx.stats()["cache"]["misses"] == 0


async def test_a_prefetch_that_was_asked_for_fails_as_any_request(disk, data):
    with pytest.raises(gpuio.DeadlineError):
        await data.prefetch(0, 10, timeout=0)
    with disk.sim.fail(disk.path, on="read"):
        data.prefetch(0, 10)
        with pytest.raises(OSError, match="Input/output"):
            await data.sync()
    assert same(await data.fetch(3), disk.rows[3])


async def test_a_bad_sector_ahead_fails_no_fetch_before_it(disk, data):
    disk.sim.fail(disk.path, at=1600 * 512)
    for key in PATTERNS["forward"]:
        assert same(await data.fetch(key), disk.rows[key])


async def test_close_does_not_wait_for_a_prefetch(ctx, disk, data):
    disk.sim.delay(disk.path, 100, on="read")
    request = data.prefetch(0, 10)
    await asyncio.sleep(1)
    await data.aclose()
    assert request.cancelled() and ctx.time() < 2


@pytest.mark.parametrize(("start", "count"), [(32_769, 1), (-32_769, 1), (0, -1)])
async def test_a_prefetch_outside_the_array_is_refused(data, start, count):
    with pytest.raises(IndexError, match="has 32768 rows"):
        data.prefetch(start, count)


async def test_a_prefetch_is_cut_at_the_end(disk, data):
    await data.prefetch(-3, 100)
    await data.prefetch(len(data), 100)
    assert disk.bytes_read() == 3 * 512


@pytest.mark.parametrize("count", [8192, 8000])
async def test_in_fortran_order_too_a_prefetch_keeps_its_first_rows(ctx, disk, count):
    np.save(stored := io.BytesIO(), np.asfortranarray(rows := disk.rows.reshape(8192, -1)))
    disk.sim.put("/data/columns.npy", stored.getvalue())
    async with ctx.array("/data/columns.npy") as data:
        await data.prefetch(0, count)
        assert disk.bytes_read() <= 8 * MiB
        assert same(await data.fetch(0), rows[0])
        assert ctx.stats()["cache"]["hits"] > 0.98 * rows.shape[1]  # Some sets overflow.


@pytest.mark.parametrize(("height", "count"), [(512, 1), (512, 512), (4096, 1), (4096, 4096)])
async def test_a_prefetch_of_wide_rows_in_fortran_order_reads_no_more_than_fits(
    sim, disk, height, count
):
    np.save(stored := io.BytesIO(), np.asfortranarray(disk.rows.reshape(height, -1)))
    sim.put("/data/columns.npy", stored.getvalue())
    async with (
        gpuio.Context(device="cpu", cache_bytes="1MiB") as ctx,
        ctx.array("/data/columns.npy") as data,
    ):
        await data.prefetch(0, count)
        assert MiB // 4 < ctx.stats()["cache"]["prefetched_bytes"] <= MiB
