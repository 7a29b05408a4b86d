"""What each call of a block store does, on every kind of tier."""

import asyncio
import itertools
import json
import os
import threading

import numpy as np
import pytest

import gpuio
from gpuio.blocks import _tables
from gpuio.blocks._contents import StoreContents
from tests import gpu
from tests.blocks.cache import Cache, content_of, counters
from tests.support import LONG_S, KiB, pass_deadlines, run_python, threads_and_descriptors, until


@pytest.mark.parametrize("on_gpu", [False, True])
async def test_blocks_come_back_to_other_rows(ctx, source, on_gpu):
    cache = Cache(12, (24 * KiB, 8 * KiB + 5, 3), on_gpu)
    async with cache.open(ctx, {source: 20}) as store:
        assert store.block_bytes == 32 * KiB + 8
        assert await cache.put(store, range(10)) == 10
        assert await store.match([0, 1, 2, 77, 4]) == 3
        assert await cache.get(store, range(10)) == 10
        assert await cache.get(store, [0, 1, 77, 3], by_layer=True) == 2
        await store.remove([4, 77])
        assert await store.contains([3, 4, 5]) == [True, False, True]
        assert await cache.get(store, range(10)) == 4
        assert await cache.get(store, range(10), skip_misses=True) == 9
        await store.clear()
        assert (await store.match([0]), counters(store, "blocks")) == (0, [0])
        assert [await store.put([], []), await store.get([], []), await store.match([])] == [0] * 3


@pytest.mark.parametrize("scheme", ["nvme", "region on a server"])
async def test_direct_io_and_a_server_s_region_are_tiers_too(ctx, tmp_path, shm, scheme):
    cache = Cache(8, (32 * KiB, 100))
    async with gpuio.serve(ctx, tmp_path, writable=True, regions=["kv"]) as server:
        await ctx.map("mem://localhost/kv", 1 << 20, create=True)
        source = f"nvme://{tmp_path}" if scheme == "nvme" else f"{server.url}/?region=kv"
        async with cache.open(ctx, {source: 8}) as store:
            await cache.put(store, range(8))
            assert await cache.get(store, range(8)) == 8


async def test_a_pinned_region_is_reached_by_dma(ctx, region):
    cache = Cache(4, (32 * KiB, 32 * KiB), on_gpu=True)
    async with cache.open(ctx, {f"{region}&fallback=false": 4}) as store:
        with ctx.trace() as trace:
            assert await cache.put(store, range(4)) == await cache.get(store, range(4)) == 4
    assert [each.route.path for each in trace.requests if each.verb == "read"] == ["dma"]


def test_a_forked_child_cannot_use_its_parent_s_store(tmp_path):
    program = """
    import os, sys, gpuio
    with gpuio.Context() as ctx, ctx.block_store({sys.argv[1]: "1MiB"}, 4, namespace="") as store:
        store.put([1], [b"data"])
        if not os.fork():
            try:
                store.match([1])
            except ValueError as error:
                with ctx.block_store({sys.argv[1]: "1MiB"}, 4, namespace="") as own:
                    print("before the fork" in str(error), own.put([1, 2], [b"a", b"b"]))
            sys.stdout.flush()
            os._exit(0)
        os.wait()
        print(store.match([1, 2]))
    """
    assert run_python(program, tmp_path, PYTHONWARNINGS="ignore").split() == ["True", "1", "2"]


async def test_keys_of_different_kinds_differ(ctx, cache, region):
    keys = [7, "7", b"7", -7, 2**64 + 7, -(2**64) - 7, hex(2**64 + 7), "", b"", "\ud800", "../\0"]
    keys += [bytes(100_000), bytes(100_001), (7).to_bytes(8, "little")]
    async with cache.open(ctx, {region: 20}) as store:
        assert await cache.put(store, keys) == len(keys)
        assert await cache.get(store, keys) == len(keys)
        assert await store.match([np.int8(7), np.str_("7"), bytearray(b"7"), memoryview(b"7")]) == 4
        assert await store.match(np.array([7, -7, 8])) == 2


def test_digests_are_siphash_2_4():
    """These are two vectors of the reference. A key of bytes flips the seed's bit 0."""
    seed = 0x0706050403020100 ^ 1, 0x0F0E0D0C0B0A0908
    digests = _tables.digests_of(seed, (b"", bytes(range(15))))
    assert digests.hex() == "a3817f04ba25a8e66df67214c75502935493e99933b0a8117e08ec0f97cfc3d9"


async def test_a_put_of_a_present_key_moves_nothing(ctx, cache, source):
    async with cache.open(ctx, {source: 20}) as store:
        assert await cache.put(store, [1, 2, 1]) == 2
        moved = ctx.stats()["bytes"]
        cache.fill(["other", "bytes"])
        assert await store.put([1, 2], [0, 1]) == 0
        assert ctx.stats()["bytes"] == moved
        puts = [store.put(*cache.fill([3, 4], rows)) for rows in ([0, 1], [2, 3])]
        assert await asyncio.gather(*puts) == [2, 0]
        assert await cache.get(store, [1, 2, 3, 4]) == 4


async def test_a_get_is_served_by_a_put_that_has_not_captured(ctx, source, monkeypatch):
    cache, waits, wait = Cache(8, on_gpu=True), [], StoreContents.wait_for_put
    monkeypatch.setattr(StoreContents, "wait_for_put", lambda *a: waits.append(1) or wait(*a))
    async with cache.open(ctx, {source: 8}) as store:
        await cache.put(store, [0])
        with gpu.Stream() as stream:
            keys, rows = cache.fill([1, 2], [1, 2])
            stream.hold()
            putting = store.put(keys, rows, after=stream)
            assert await store.match([0, 1, 2, 3]) == 3
            expiring = store.get([0, 1], [4, 5], after="idle", timeout=LONG_S)
            await until(lambda: waits)  # It has restored the first block by then.
            pass_deadlines(ctx)
            assert await expiring == 1
            getting = store.get([0, 1, 2, 3], [4, 5, 6, 7], after="idle")
            assert not putting.captured.done()
            stream.release()
            assert (await getting, await putting) == (3, 2)
        assert cache.has([0, 1, 2], [4, 5, 6])


async def test_a_slow_tier_s_hit_is_promoted(ctx, cache, region, tmp_path, remote):
    slowest, folder = f"{remote}/served", tmp_path / "local"
    async with cache.open(ctx, {slowest: 20}) as store:
        await cache.put(store, range(12))
    async with cache.open(ctx, {region: 20, folder: 20, slowest: 20}) as store:
        assert await cache.get(store, range(6)) == 6
        assert counters(store, "blocks")[0] == 6
        await until(lambda: counters(store, "blocks") == [6, 6, 12])
        assert counters(store, "read_bytes")[2] == 6 * cache.slot_bytes
        assert await cache.get(store, range(13), by_layer=True) == 12
        await until(lambda: counters(store, "blocks") == [12, 12, 12])
        assert await cache.get(store, range(12)) == 12
        assert (counters(store, "hits"), counters(store, "misses")) == ([18, 0, 12], [13, 13, 1])
    stats = json.loads(json.dumps(ctx.stats()))["blocks"]
    assert (stats[slowest]["hits"], stats[slowest]["blocks"]) == (12, 0)


async def test_buffers_of_any_length_stand_in_for_layers(ctx, source, region):
    sizes = [1, 40 * KiB, 777]
    async with ctx.block_store({source: "1MiB"}, "40KiB", namespace="") as store:
        assert await store.put(sizes, [content_of(n, n) for n in sizes]) == 3
        buffers = [bytearray(n) for n in (1, 40 * KiB - 1, 777)]
        getting = store.get(sizes, buffers, skip_misses=True, by_layer=True)
        assert (await getting, getting.restored) == (2, [True, False, True])
        assert buffers[2] == bytes(content_of(777, 777))
        assert await store.get([40 * KiB], [gpu.GpuArray(np.zeros(40 * KiB, np.uint8))]) == 1
        for bad in (b"", bytes(40 * KiB + 1)):
            with pytest.raises(ValueError, match="from 1 to 40960 bytes"):
                store.put([5], [bad])


async def test_layers_may_be_strided_permuted_and_on_several_devices(ctx, tmp_path):
    whole = np.random.default_rng(0).random((6, 2, 3, 5), np.float32)
    on_gpu = gpu.GpuArray(np.arange(24).reshape(6, 4))
    layers, before = [whole[:, 0].swapaxes(1, 2), on_gpu, whole[::-1, 1]], whole.copy()
    async with ctx.block_store({tmp_path: "1MiB"}, layers, namespace="m") as store:
        await store.put(["a", "b"], [4, 1])
        assert await store.get(["a", "b"], [0, 3]) == 2
    before[[0, 3], 0], before[[5, 2], 1] = before[[4, 1], 0], before[[1, 4], 1]
    assert (whole == before).all() and on_gpu.get()[:, 0].tolist() == [16, 4, 8, 4, 16, 20]


async def test_another_model_gets_no_hit(ctx, tmp_path, remote):
    layer = np.zeros((4, 6, 6), np.float16)
    others = [
        ("other", [layer]),
        ("m", [layer.view(np.int16)]),
        ("m", [layer.reshape(4, 4, 9)]),
        ("m", [layer.swapaxes(1, 2)]),
        ("m", [layer[:, :3], layer[:, 3:]]),
        ("m", 72),
    ]
    tiers = {tmp_path / "local": "1MiB", f"{remote}/served": "1MiB"}
    async with ctx.block_store(tiers, [layer], namespace="m") as store:
        await store.put([1], [0])
    for namespace, layers in others:
        async with ctx.block_store(tiers, layers, namespace=namespace) as store:
            assert await store.match([1]) == 0
    async with ctx.block_store(tiers, [np.zeros((9, 6, 6), np.float16)], namespace="m") as store:
        assert await store.get([1], [8]) == 1


async def test_stores_that_are_given_one_region_s_name_keep_apart(ctx, cache, region, shm):
    async with cache.open(ctx, {region: 4}) as one, cache.open(ctx, {region: 4}) as other:
        await cache.put(one, ["a", "cd"])
        await cache.put(other, [1, 2])
        assert (await cache.get(one, ["a", "cd"]), os.listdir(shm)) == (2, [])
    await ctx.map(region, 100, create=True, framework="numpy")
    with pytest.raises(ValueError, match="exists with 100 bytes"):
        await cache.open(ctx, {region: 4})


def test_a_blocking_store_serves_many_threads_and_leaves_nothing(cache, region, tmp_path):
    def work(number):
        keys, rows = cache.fill(
            [(number * 10 + i) for i in range(4)], range(8 * number, 8 * number + 4)
        )
        store.put(keys, rows, wait=False).captured.result()
        rows = [row + 4 for row in rows]
        results.append(store.get(keys, rows) == 4 and cache.has(keys, rows))

    with gpuio.Context():  # libuv and a real driver keep the descriptors of their first use.
        gpu.pinned(np.zeros(1, np.uint8))
    results, (_, descriptors) = [], threads_and_descriptors()
    with gpuio.Context() as ctx:
        store = cache.open(ctx, {region: 6, tmp_path: 40})  # The context closes it.
        threads = [threading.Thread(target=work, args=(number,)) for number in range(6)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        with pytest.raises(TypeError, match="takes `with`"):
            asyncio.run(store.aclose())
    assert results == [True] * 6 and store.closed
    assert threads_and_descriptors()[1] <= descriptors


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda store: store.put("ab", [0, 1]), TypeError, "a list of keys"),
        (lambda store: store.match([1.5]), TypeError, "not float"),
        (lambda store: store.match(range(70_000)), ValueError, "at most 65536 keys"),
        (lambda store: store.match(range(10**15)), ValueError, "at most 65536 keys"),
        (lambda store: store.match(itertools.count()), ValueError, "at most 65536 keys"),
        (lambda store: store.put({"a", "b"}, [0, 1]), TypeError, "a set"),
        (lambda store: store.put([1, 2], [0]), ValueError, "2 keys, but 1 rows"),
        (lambda store: store.put([1], [64]), ValueError, "no row 64"),
        (lambda store: store.get([1, 2], [-1, 3]), ValueError, "no row -1"),
        (lambda store: store.get([1, 2], [3, 3]), ValueError, "row 3 is named twice"),
        (lambda store: store.get([1], [0.0]), TypeError, "integers"),
        (lambda store: store.get([], []).layer(3), IndexError, "no layer 3"),
    ],
)
async def test_a_bad_call_raises_at_once(ctx, cache, region, call, error, text):
    async with cache.open(ctx, {region: 4}) as store:
        with pytest.raises(error, match=f"localhost/kv.*{text}"):
            call(store)
    with pytest.raises(ValueError, match="is closed"):
        store.match([1])


async def test_a_bad_store_is_refused(ctx, cache, tmp_path, path):
    for tiers, layers, error, text in [
        ({}, cache.layers, ValueError, "at least one tier"),
        ([tmp_path], cache.layers, TypeError, "a dict"),
        ({tmp_path: "lots"}, cache.layers, ValueError, "bad capacity"),
        ({tmp_path: 2000}, cache.layers, ValueError, "too small"),
        ({tmp_path: "1MiB", str(tmp_path): "1MiB"}, cache.layers, ValueError, "the same source"),
        ({tmp_path: "1MiB"}, cache.layers[0], TypeError, "a list of arrays"),
        ({tmp_path: "1MiB"}, [cache.layers[0][:, ::2]], ValueError, "gaps|dense|contiguous"),
        ({tmp_path: "1MiB"}, [np.zeros((4, 0))], ValueError, "no rows with any bytes"),
        ({tmp_path: "1MiB", path: "1MiB"}, cache.layers, OSError, "data.bin"),
    ]:
        with pytest.raises(error, match=text):
            await ctx.block_store(tiers, layers, namespace="m")


@pytest.mark.frameworks
async def test_tensors_of_a_dtype_that_numpy_lacks(ctx, tmp_path):
    torch = pytest.importorskip("torch")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    kv = torch.randn(2, 8, 16, 4, 32, dtype=torch.bfloat16, device=device)
    async with ctx.block_store({tmp_path: "1MiB"}, list(kv), namespace="m") as store:
        await store.put(torch.tensor([5, 6]), torch.tensor([0, 1]))
        version = kv._version
        assert await store.get([5, 6], [7, 6]) == 2
        assert torch.equal(kv[:, [7, 6]], kv[:, :2]) and kv._version > version
    async with ctx.block_store({tmp_path: "1MiB"}, list(kv.half()), namespace="m") as store:
        assert await store.match([5]) == 0
