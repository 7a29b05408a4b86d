"""Batches of shards and of chunks that were read ahead see their own context's changes."""

import asyncio
import io
import shutil
import time

import numpy as np
import pytest

import gpuio
from gpuio.arrays import _multi_file, access_to
from gpuio.transports.local import LocalTransport
from tests.chunked.writing import write_zarr, zarr_files

ROWS, FILE_ROWS, STEP = np.arange(1, 401), 100, 20
"""The third file changes once the loop has taken the first twenty batches of ten."""
CHANGED = np.where((ROWS > 200) & (ROWS <= 300), -ROWS, ROWS)


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


class Shards:
    third = "2.npy"
    new_bytes = npy(CHANGED[200:300])

    @staticmethod
    def write(folder, values):
        folder.mkdir()
        for number, part in enumerate(values.reshape(-1, FILE_ROWS)):
            np.save(folder / f"{number}.npy", part)
        return sorted(folder.iterdir())


class Chunks:
    third = "2"
    new_bytes = CHANGED[200:300].tobytes()

    @staticmethod
    def write(folder, values):
        return write_zarr(folder, values, (FILE_ROWS,), compress=False)


@pytest.fixture(params=[Shards, Chunks])
def kind(request):
    return request.param


@pytest.fixture
def ctx():
    with gpuio.Context(device="cpu") as ctx:
        yield ctx


def take_all(data, change):
    """Return an epoch's rows. Make a change once the reads that are ahead have ended."""
    taken, storage = [], access_to(data).file
    for batch in gpuio.batches(data, 10, depth=40):
        taken.append(batch)
        if len(taken) == STEP:
            while storage.operations:
                time.sleep(0.001)
            change()
    return np.concatenate(taken).tolist()


@pytest.mark.parametrize("check_changes", [True, False])
@pytest.mark.parametrize("way", ["patch", "link", "list", "replace", "rename", "folder"])
def test_a_change_by_any_call_and_name_is_seen(ctx, tmp_path, kind, way, check_changes):
    source = kind.write(folder := tmp_path / "a", ROWS)
    kind.write(other := tmp_path / "b", CHANGED)
    path, new = folder / kind.third, np.frombuffer(kind.new_bytes, np.uint8)
    (tmp_path / "link").hardlink_to(path)
    change = {
        "patch": lambda: ctx.write(path, new, offset=0),
        "link": lambda: ctx.write(tmp_path / "link", new, offset=0),
        "list": lambda: ctx.write_many([path], [new], [0]),
        "replace": lambda: ctx.write(path, new),
        "rename": lambda: ctx.rename(other / kind.third, path),
        "folder": lambda: (shutil.move(folder, tmp_path / "old"), ctx.rename(other, folder)),
    }[way]
    with ctx.array(source, check_changes=check_changes) as data:
        assert take_all(data, change) == CHANGED.tolist()


def test_a_change_on_a_server_is_seen(ctx, tmp_path, remote, kind):
    source = kind.write(tmp_path / "a", ROWS)
    source = [f"{remote}/a/{each.name}" for each in source] if kind is Shards else f"{remote}/a"
    with ctx.array(source) as data:
        taken = take_all(data, lambda: ctx.write(f"{remote}/a/{kind.third}", kind.new_bytes))
    assert taken == CHANGED.tolist()


def test_a_write_that_creates_a_missing_chunk_is_seen(ctx, tmp_path):
    (Chunks.write(tmp_path / "a", ROWS) / "2").unlink()
    with ctx.array(tmp_path / "a") as data:
        taken = take_all(data, lambda: ctx.write(tmp_path / "a/2", Chunks.new_bytes, offset=0))
    assert taken == CHANGED.tolist()


@pytest.mark.parametrize("offset", [0, None])
def test_a_change_among_too_many_files_is_seen(ctx, tmp_path, monkeypatch, kind, offset):
    monkeypatch.setattr(_multi_file, "MAX_LOOKUPS", 1)
    monkeypatch.setattr(_multi_file, "MAX_NOTED_FILES", 1)
    with ctx.array(kind.write(tmp_path / "a", ROWS)) as data:
        path = tmp_path / "a" / kind.third
        taken = take_all(data, lambda: ctx.write(path, kind.new_bytes, offset=offset))
    assert taken == CHANGED.tolist()


@pytest.mark.parametrize("offset", [0, None])
async def test_a_change_during_a_slow_read_ahead_is_seen(sim, offset):
    for name, content in zarr_files(ROWS, (FILE_ROWS,), compress=False).items():
        sim.put(f"/data/a/{name}", content)
    async with gpuio.Context(device="cpu") as ctx, ctx.array("/data/a") as data:
        sim.delay("/data/a/2", 5.0, on="read", count=1)
        taken = []
        async for batch in gpuio.batches(data, 10, depth=40):
            taken += batch.tolist()
            if len(taken) == 10 * STEP:
                await ctx.write("/data/a/2", Chunks.new_bytes, offset=offset)
    assert taken == CHANGED.tolist()


async def test_a_change_after_a_prefetch_s_check_is_seen(sim, monkeypatch):
    """A slow read-ahead trusts a check that a prefetch has made since the read-ahead began."""

    async def take():
        return [row async for batch in gpuio.batches(data, 200) for row in batch.tolist()]

    monkeypatch.setattr("gpuio.chunked._reader.MAX_TILE_CHUNKS", 1)
    for name, content in zarr_files(ROWS, (FILE_ROWS,), compress=False).items():
        sim.put(f"/data/a/{name}", content)
    await asyncio.sleep(100)  # Only chunks of files that have settled are cached.
    async with gpuio.Context(device="cpu") as ctx, ctx.array("/data/a") as data:
        await asyncio.sleep(100)
        await data.fetch(0)
        sim.delay("/data/a/.zarray", 5.0, on="open", count=2)
        taking = asyncio.create_task(take())
        for _ in range(2):
            await asyncio.sleep(1)
            await data.prefetch(200, 100)
        await ctx.write("/data/a/2", Chunks.new_bytes, offset=0)
        assert await taking == CHANGED.tolist()


@pytest.mark.parametrize("offset", [0, None])
def test_a_write_elsewhere_keeps_what_was_read_ahead(ctx, tmp_path, monkeypatch, kind, offset):
    source, try_find = kind.write(tmp_path / "a", ROWS), LocalTransport.try_find
    lookups = []
    (tmp_path / "log").write_bytes(b"none")
    monkeypatch.setattr(
        LocalTransport, "try_find", lambda *args: lookups.append(try_find(*args)) or lookups[-1]
    )
    time.sleep(0.03)  # A file that is newer than this may change again without a new timestamp.
    with ctx.array(source) as data:
        data[:]
        generation, counts = access_to(data).generation, []
        lookups.clear()

        def write_elsewhere():
            counts.append(len(lookups))
            ctx.write(tmp_path / "log", b"done", offset=offset)

        assert take_all(data, write_elsewhere) == ROWS.tolist()
        if not all(lookups) or not (tmp_path / "log").stat().st_ctime_ns % 10**9:
            pytest.skip("this file system cannot show at once that a file is unchanged")
        assert access_to(data).generation == generation
        assert len(lookups) - counts[0] <= (0 if offset == 0 else 5)  # That is one for each file.
