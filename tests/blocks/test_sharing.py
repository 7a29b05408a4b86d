"""Restarts, crashes, and several stores on one folder. Each store has locks of its own."""

import asyncio
import os
import signal
import stat
import subprocess
import sys

import pytest

from gpuio.blocks import _folder_tier, _object_tier
from tests import gpu
from tests.blocks.cache import Cache, counters, file_of
from tests.support import ROOT, until


@pytest.fixture
def cache():
    return Cache(widths=(4096, 200))


async def test_stores_see_each_other_s_blocks_and_share_the_capacity(ctx, cache, tmp_path, caplog):
    async with cache.open(ctx, {tmp_path: 8}) as one, cache.open(ctx, {tmp_path: 99}) as other:
        await cache.put(one, range(6))
        assert (await other.match(range(9)), await cache.put(other, range(7))) == (6, 1)
        await other.remove([0])
        assert await cache.get(one, range(7), skip_misses=True) == 6
        await cache.put(other, range(10, 30))
        assert await one.contains(range(30)) == await other.contains(range(30))
        assert counters(one, "blocks") == counters(other, "capacity_blocks") == [8]
    assert "whose capacity of 8 blocks holds" in caplog.text


async def test_one_store_s_hits_protect_blocks_from_another(ctx, cache, tmp_path, monkeypatch):
    async def flushed():
        """Two flushes of one slot must not overlap, or the later one's change is dropped."""
        (tier,) = one._store._contents.tiers
        await until(lambda: not (tier._flush_timer or one._store.operations))

    monkeypatch.setattr(_folder_tier, "FLUSH_DELAY_S", 0)
    async with cache.open(ctx, {tmp_path: 8}) as one, cache.open(ctx, {tmp_path: 8}) as other:
        await cache.put(one, range(3))
        await flushed()
        await cache.get(one, range(3))
        await flushed()
        await cache.put(other, range(10, 30))
        assert await cache.get(one, range(3)) == 3


async def test_a_store_that_has_fallen_behind_reads_the_table_again(ctx, cache, tmp_path):
    async with cache.open(ctx, {tmp_path: 16}) as idle, cache.open(ctx, {tmp_path: 16}) as busy:
        await cache.put(idle, range(8))
        for first in range(100, 200, 20):
            await cache.put(busy, range(first, first + 20))
        counts = await asyncio.gather(idle.match(range(180, 200)), idle.match([0]))
        assert counts == [16, 0] and await cache.get(idle, range(180, 200)) == 16
        await busy.clear()
        for first in range(100, 200, 4):
            await cache.put(busy, range(first, first + 4))
        await cache.put(idle, [0, 1])  # It evicts in the order that the other store would.
        assert await idle.contains(range(184, 200)) == [True, True, False, False] + [True] * 12


async def test_a_put_waits_for_another_store_s_read_of_what_it_evicts(
    ctx, cache, tmp_path, monkeypatch
):
    may_read = []
    async with cache.open(ctx, {tmp_path: 2}) as reader, cache.open(ctx, {tmp_path: 2}) as writer:
        await cache.put(reader, [0, 1])
        (tier,) = reader._store._tiers

        async def read_late(op, *arguments, read=tier.read):
            may_read.append(False)
            while not may_read[-1]:
                await op.sleep_until(ctx.time() + 0.001)
            await read(op, *arguments)

        monkeypatch.setattr(tier, "read", read_late)
        monkeypatch.setattr(_folder_tier, "FLUSH_DELAY_S", 100)
        getting = reader.get([0, 1], [6, 7])
        await until(lambda: may_read)
        putting = writer.put(*cache.fill([2, 3]))
        await asyncio.sleep(0.05)
        assert not putting.done()
        may_read.append(True)
        assert (await getting, await putting) == (2, 2) and cache.has([0, 1], [6, 7])


async def test_a_get_that_hangs_delays_only_one_put(ctx, cache, tmp_path, monkeypatch):
    async with cache.open(ctx, {tmp_path: 2}) as reader, cache.open(ctx, {tmp_path: 2}) as writer:
        await cache.put(writer, [0, 1])
        reader._store._tiers[0].journal.set_reader(0, 0, True, True)
        monkeypatch.setattr(_folder_tier, "READER_TIMEOUT_S", 0.01)
        assert await cache.put(writer, [2, 3]) == 2
        monkeypatch.setattr(_folder_tier, "READER_TIMEOUT_S", 100)
        assert await cache.put(writer, [4, 5], timeout=5) == 2


async def test_gets_that_wait_for_puts_do_not_keep_each_other_s_puts_waiting(ctx, tmp_path):
    cache = Cache(8, (4096, 200), on_gpu=True)
    async with cache.open(ctx, {tmp_path: 4}) as one, cache.open(ctx, {tmp_path: 4}) as other:
        await cache.put(one, range(4))
        cache.fill([10, 11])
        with gpu.Stream() as stream:
            stream.hold()
            puts = [one.put([10], [0], after=stream), other.put([11], [1], after=stream)]
            gets = [
                one.get([0, 10], [4, 5], after="idle", timeout=5),
                other.get([0, 11], [6, 7], after="idle", timeout=5),
            ]
            await until(lambda: all(counters(one, "read_bytes") + counters(other, "read_bytes")))
            stream.release()
            assert await asyncio.gather(*gets, *puts) == [2, 2, 1, 1]
        assert cache.has([0, 10, 0, 11], [4, 5, 6, 7])


async def test_stores_on_a_server_s_folder_find_each_other_s_blocks(sim, ctx, cache):
    tiers = {"s3://bucket/kv": 8}
    async with cache.open(ctx, tiers) as one, cache.open(ctx, tiers) as other:
        await cache.put(one, range(6))
        await cache.put(other, range(10, 16))
        await asyncio.sleep(_object_tier.MIN_LISTING_INTERVAL_S)
        await one.match([])
        await asyncio.sleep(0.1)
        assert await cache.get(one, range(10, 16)) == 6 and len(sim.files()) == 8
        await cache.put(one, [20])
        await other.clear()
        assert await cache.get(one, range(30), skip_misses=True) == 0 and sim.files() == []


@pytest.mark.parametrize(("private", "modes"), [(True, [0o700, 0o600]), (False, [0o777, 0o666])])
async def test_the_files_are_the_user_s_alone_by_default(ctx, cache, tmp_path, private, modes):
    before = os.umask(0)
    try:
        await (await cache.open(ctx, {tmp_path: 2}, private=private)).aclose()
    finally:
        os.umask(before)
    found = [{stat.S_IMODE(p.stat().st_mode) for p in tmp_path.glob(each)} for each in ("*", "*/*")]
    assert found == [{mode} for mode in modes]


async def test_the_format_is_that_of_version_1(ctx, tmp_path):
    """If this fails, stored blocks would no longer be found: raise the version."""
    async with ctx.block_store({tmp_path: "1MiB"}, 4, namespace="a/b") as store:
        await store.put([7], [b"data"])
    assert file_of(tmp_path, "blocks.0").read_bytes() == b"data"
    table = file_of(tmp_path, "table")
    assert table.parent.name == "blocks-v1-a-b-7136e9c5f60ab35d6acad1caa1a2c352"
    assert table.read_bytes() == bytes.fromhex(
        "d82b0fc2c887e7e8a4e400e748a6e59c0200000000000000"
        "00000000581b855a040000000200000012c1a693608ee9b2"
    )


WRITER = """
import os, sys, itertools, gpuio
from pathlib import Path
from tests.blocks.cache import Cache
cache, folder = Cache(widths=(4096, 200)), Path(sys.argv[1])
for name in sys.stdin:
    if pid := os.fork():
        os.waitpid(pid, 0)
        print("ended", flush=True)
        continue
    with gpuio.Context() as ctx, cache.open(ctx, {folder: 48}) as store:
        for number in itertools.count():
            keys = [f"{name.strip()} {number} {i}" for i in range(4)]
            store.put(*cache.fill(keys))
            assert cache.has(keys[: store.get(keys, range(4))])
            os.write(1, f"{os.getpid()} {number}\\n".encode())
"""


async def test_a_folder_outlasts_writers_that_are_killed(ctx, cache, tmp_path):
    def keys_of(name, number):
        return [f"{name} {number} {i}" for i in range(4)]

    command = [sys.executable, "-c", WRITER, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as forker:
        for name in range(4):
            async with cache.open(ctx, {tmp_path: 48}) as survivor:
                print(name, file=forker.stdin, flush=True)
                for _ in range(1 + 5 * name):
                    pid, number = map(int, forker.stdout.readline().split())
                await cache.put(survivor, [name])
                os.kill(pid, signal.SIGKILL)
                while (line := forker.stdout.readline()) != "ended\n":
                    number = int(line.split()[1])
                assert await cache.get(survivor, keys_of(name, number)) == 4
            async with cache.open(ctx, {tmp_path: 48}) as store:
                keys = [key for each in range(number + 2)[-16:] for key in keys_of(name, each)]
                assert await cache.get(store, keys, skip_misses=True) >= 4
                assert counters(store, "dropped") == [0]
    async with cache.open(ctx, {tmp_path: 48}) as store:  # No slot is still claimed.
        await store.clear()
        assert await cache.put(store, range(48)) == 48
