"""Where the checksums are computed, and what is stored of them."""

import zlib

import numpy as np
import pytest

import gpuio
from gpuio.blocks import _get, _tier
from gpuio.blocks._block_memory import BlockMemory
from gpuio.device._crc32 import Crc32Pool
from tests import gpu
from tests.blocks.cache import Cache, flip_stored, stored_bytes
from tests.support import KiB, MiB


def assert_trailers_are_crcs_and_zeros(folder, cache):
    ends = np.cumsum(cache.widths)
    for slot in np.frombuffer(stored_bytes(folder), np.uint8).reshape(-1, cache.slot_bytes):
        *rows, trailer = np.split(slot, ends)
        crcs = np.array(list(map(zlib.crc32, rows)), np.uint32).tobytes()
        assert trailer.tobytes() == crcs.ljust(len(trailer), b"\0")


@pytest.mark.parametrize("prefix", ["", "nvme://"])
async def test_host_rows_are_checksummed_by_the_workers_that_move_them(
    ctx, tmp_path, monkeypatch, prefix
):
    """The first layer's rows are longer than a chunk, so that workers share them."""
    monkeypatch.delattr(Crc32Pool, "terms")
    cache = Cache(3, (2 * MiB + 77, 5, 4 * KiB))
    async with cache.open(ctx, {f"{prefix}{tmp_path}" if prefix else tmp_path: 3}) as store:
        assert await cache.put(store, range(3)) == await cache.get(store, range(3)) == 3
        assert_trailers_are_crcs_and_zeros(tmp_path, cache)
        flip_stored(tmp_path, 2 * cache.slot_bytes + MiB + 5)
        assert await cache.get(store, range(3), by_layer=True) == 2


@pytest.mark.parametrize("share", [0, 0.5, 2])
async def test_bytes_that_were_not_summed_exactly_once_are_checksummed_again(
    ctx, cache, tmp_path, monkeypatch, share
):
    crcs = BlockMemory.crcs

    def miscount(memory, op, moved=()):
        terms = moved[0].crc_terms
        terms[:, -1] = 0, terms[1, -1] * share
        return crcs(memory, op, moved)

    monkeypatch.setattr(BlockMemory, "crcs", miscount)
    async with cache.open(ctx, {tmp_path: 4}) as store:
        assert await cache.put(store, range(4)) == await cache.get(store, range(4)) == 4
    assert_trailers_are_crcs_and_zeros(tmp_path, cache)


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("on_gpu", [False, True])
async def test_a_region_s_earlier_bytes_do_not_reach_the_tier_below(
    ctx, shm, tmp_path, exists, on_gpu
):
    cache, region = Cache(4, (32 * KiB, 100), on_gpu), "mem://localhost/kv"
    if exists:
        await ctx.write(region, np.full(MiB, 255, np.uint8))
    async with cache.open(ctx, {region: 4, tmp_path: 4}) as store:
        assert await cache.put(store, range(4)) == 4
    assert_trailers_are_crcs_and_zeros(tmp_path, cache)


async def test_a_long_get_into_a_gpu_ends_with_a_short_batch(ctx, region, monkeypatch):
    cache = Cache(16, on_gpu=True)
    monkeypatch.setattr(_tier, "BATCH_BYTES", 8 * cache.slot_bytes)
    monkeypatch.setattr(_get, "LAST_BATCH_BYTES", 2 * cache.slot_bytes)
    async with cache.open(ctx, {region: 16}) as store:
        await cache.put(store, range(16))
        with ctx.trace() as trace:
            assert await cache.get(store, range(16)) == 16
    reads = sorted((each.id, each.nbytes) for each in trace.requests if each.verb == "read")
    assert [nbytes // store.block_bytes for _, nbytes in reads] == [8, 4, 2, 2]


async def test_host_rows_reach_a_region_on_a_gpu_through_small_staging(shm):
    """A chunk must fit a staging slot, which is smaller here than a checksummed chunk."""
    cache, region = Cache(4, (MiB, 100)), "mem://localhost/kv"
    async with gpuio.Context(staging_bytes=256 * KiB) as ctx:
        ctx.expose(region, gpu.GpuArray(np.zeros(4 * cache.slot_bytes, np.uint8)))
        async with cache.open(ctx, {region: 4}) as store:
            assert await cache.put(store, range(4)) == 4
            assert await cache.get(store, range(4), priority="background") == 4
