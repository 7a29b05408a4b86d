"""Arrays on file systems whose clock is coarse, or that hang."""

import os
import threading

import numpy as np
import pytest

import gpuio
from tests.support import MiB, same, wait_until
from tests.system.conftest import system

pytestmark = pytest.mark.system


def test_changes_within_one_second_are_seen_where_timestamps_are_whole_seconds(mount, tmp_path):
    system("truncate", "--size=16M", image := tmp_path / "image")
    system("mkfs.ext4", "-q", "-I", 128, image)  # Such inodes have no room for nanoseconds.
    np.save(path := mount("-o", "loop", image) / "x.npy", np.zeros((1000, 128), "f4"))
    assert not path.stat().st_ctime_ns % 10**9
    with gpuio.Context(device="cpu") as ctx, ctx.array(path, mode="r+") as data:
        for number in range(1, 20):
            data[5]
            data[6] = -1
            np.save(path, np.full(data.shape, number, "f4"))
            assert (data[[5, 900]] == number).all()
        wait_until(lambda: (data[5] == 19).all() and ctx.stats()["cache"]["hits"])


def test_nothing_is_cached_from_the_midst_of_one_long_write(mount):
    path = mount("-t", "tmpfs", "tmpfs") / "x"
    path.write_bytes(bytes(size := 128 * MiB))
    with gpuio.open(path, device="cpu") as data, path.open("r+b", buffering=0) as file:
        data[-1]
        writer = threading.Thread(target=os.pwrite, args=(file.fileno(), b"\1" * size, 0))
        writer.start()
        while writer.is_alive():
            first, last = data[[0, -1]]
            assert first == last
        assert data[-1] == 1


async def test_a_check_that_hangs_holds_up_only_its_own_fetch(ctx, slow, path, content):
    async with ctx.array(slow.file, dtype="u1", device="cpu") as data:
        assert same(await data.fetch(slice(100)), content[:100])
        (slow.flags / "open").touch()
        hung = data.fetch(slice(100), timeout=0.2)
        await ctx.read(path, bytearray(100))
        with pytest.raises(gpuio.DeadlineError):
            await hung
        (slow.flags / "open").unlink()
        assert same(await data.fetch(slice(100)), content[:100])
