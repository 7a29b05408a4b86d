"""A local folder's slots lie in eight files, in stripes of 1 MiB."""

import errno
import os
import random

import numpy as np
import pytest

import gpuio
from gpuio.blocks import _stripes
from gpuio.blocks._format import RECORD
from tests.blocks.cache import Cache, content_of, counters, file_of, stored_bytes
from tests.support import KiB, MiB, is_open, run_python

WIDTHS = {
    "rows that span stripes": (MiB + 77, 5, 300 * KiB),
    "rows that are gathered": (4 * KiB,) * 33,
    "slots that share sectors": (30_001,),
}


@pytest.mark.parametrize("widths", WIDTHS.values(), ids=WIDTHS)
@pytest.mark.parametrize("prefix", ["", "nvme://"])
@pytest.mark.parametrize("on_gpu", [False, True])
async def test_blocks_lie_where_the_format_says_and_come_back(
    ctx, tmp_path, widths, prefix, on_gpu
):
    count = 9 * MiB // sum(widths) + 1  # The first file gets a second stripe.
    cache = Cache(count, widths, on_gpu)
    async with cache.open(ctx, {f"{prefix}{tmp_path}" if prefix else tmp_path: count}) as store:
        assert await cache.put(store, range(count)) == count
        keys = random.Random(0).sample(range(count), count)
        assert await cache.get(store, keys) == count
        assert await cache.get(store, keys, by_layer=True) == count
        for key in keys[:8]:
            assert await cache.get(store, [key]) == 1
        digests = store._store.format.digests_of(range(count))

    slots = np.frombuffer(stored_bytes(tmp_path), np.uint8).reshape(count, -1)
    table = np.fromfile(file_of(tmp_path, "table"), RECORD)["digest"].tolist()
    for key, digest in enumerate(np.frombuffer(digests, "V16").tolist()):
        assert (slots[table.index(digest), : sum(widths)] == content_of(key, sum(widths))).all()


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 0)])
async def test_a_file_that_is_lost_takes_only_its_own_blocks(ctx, tmp_path, damage):
    cache = Cache(20, (MiB // 2,))
    async with cache.open(ctx, {tmp_path: 20}) as store:
        await cache.put(store, range(20))
    damage(file_of(tmp_path, "blocks.1"))
    async with cache.open(ctx, {tmp_path: 20}) as store:
        assert await cache.get(store, range(20), skip_misses=True) == 16
        assert counters(store, "dropped") == [4]
        assert await cache.put(store, range(20)) == 4
        assert await cache.get(store, range(20)) == 20


async def test_a_smaller_capacity_cuts_every_file(ctx, tmp_path):
    cache = Cache(30, (400 * KiB,))
    async with cache.open(ctx, {tmp_path: 30}) as store:
        await cache.put(store, range(30))
    before = stored_bytes(tmp_path)
    async with cache.open(ctx, {tmp_path: 7}) as store:
        assert await cache.get(store, range(30), skip_misses=True) == 7
    assert stored_bytes(tmp_path) == before[: 7 * cache.slot_bytes]


async def test_a_symlink_in_a_file_s_place_is_refused_and_nothing_stays_open(cache, tmp_path):
    async with gpuio.Context() as ctx:
        await (await cache.open(ctx, {tmp_path: 2})).aclose()
        (path := file_of(tmp_path, "blocks.5")).unlink()
        path.symlink_to(file_of(tmp_path, "blocks.4"))
        with pytest.raises(OSError, match="symbolic links"):
            await cache.open(ctx, {tmp_path: 2})
    assert not is_open(tmp_path)


FEW_DESCRIPTORS = """
import itertools, resource, sys, gpuio
from tests.support import is_open, open_files
with gpuio.Context(blocking=True) as ctx:
    def open_and_close():
        ctx.block_store({"nvme://" + sys.argv[1]: "1MiB"}, 4096, namespace="").close()
    open_and_close()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in itertools.count(len(open_files()) + 4):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
        try:
            open_and_close()
            break
        except OSError as error:
            print(error.errno)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert not is_open(sys.argv[1])
"""


def test_a_lack_of_descriptors_is_named_at_any_step_and_nothing_stays_open(tmp_path):
    assert set(run_python(FEW_DESCRIPTORS, tmp_path).split()) == {str(errno.EMFILE)}


def test_a_range_is_divided_among_the_files(monkeypatch):
    monkeypatch.setattr(_stripes, "STRIPE_BYTES", 3)
    for end in range(60):
        for start in range(end + 1):
            expected = {(f"blocks.{n // 3 % 8}", n // 24 * 3 + n % 3) for n in range(start, end)}
            ranges = _stripes.file_ranges(start, end)
            assert {(name, at + n) for name, at, size in ranges for n in range(size)} == expected
