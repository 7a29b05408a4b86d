"""What every driver of raw drives must do. A subclass defines the fixtures `disks` and `folder`."""

import asyncio
import dataclasses
import errno
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuio
from tests import gpu, kernels
from tests.arrays.kernels.conftest import SOURCE, Kernels
from tests.support import KiB, MiB, blank, evict, noise, same, threads_and_descriptors, until
from tests.testing.test_conformance import Conformance

DISK_BYTES = 40 * MiB


@dataclasses.dataclass
class Disk:
    """A drive that the test has made."""

    uri: str
    backing_path: os.PathLike
    """A file or a device by which the test reaches the same bytes without gpuio."""
    sector_bytes: int
    path: str
    """The `path` that its routes should have."""

    @property
    def writable(self):
        return self.uri + ("&" if "?" in self.uri else "?") + "write=true"

    def peek(self, nbytes, offset=0):
        """Read from the drive without gpuio."""
        evict(self.backing_path)
        with open(self.backing_path, "rb") as file:
            return os.pread(file.fileno(), nbytes, offset)

    def poke(self, data):
        """Write to the start of the drive without gpuio, and return a copy of the bytes."""
        with open(self.backing_path, "r+b") as file:
            file.write(data)
        evict(self.backing_path)
        return bytearray(data)


async def raised_by(request):
    """Await a request that must fail with an OSError, and return the error."""
    with pytest.raises(OSError) as caught:
        await request
    return caught.value


class DriveConformance(Conformance):
    @pytest.fixture
    def devices(self, disks):
        return [disk.writable for disk in disks]


class DriveBehaviour:
    @pytest.fixture
    def disk(self, disks):
        return disks[0]

    @pytest.mark.parametrize("put", [np.array, gpu.GpuArray], ids=["host", "gpu"])
    async def test_a_write_changes_just_its_own_bytes(self, ctx, disk, put):
        model, rng, sector = disk.poke(noise(3 * MiB)), random.Random(0), disk.sector_bytes
        edges = [0, 1, sector - 1, sector, sector + 1, 3 * sector, 2 * MiB + 7]
        async with ctx.open(disk.writable, "r+") as handle:
            for nbytes in edges[1:]:
                for offset in (8 * KiB * rng.randrange(99) + edge for edge in edges[:4]):
                    data = noise(nbytes, seed=offset)
                    await (request := handle.write(put(data), offset, durable=nbytes == 1))
                    model[offset : offset + nbytes] = bytes(data)
        assert request.route[:3] == ("nvme", "spdk" if "spdk" in disk.uri else "native", disk.path)
        assert same(disk.peek(len(model)), model)
        await (request := ctx.read(disk.uri, out := blank(len(model) - 3), 3))
        assert same(out, model[3:]) and request.route.reason is None

    def test_contexts_that_write_to_one_sector_at_once_lose_nothing(self, disk):
        data = noise(8 * 60 * 7).reshape(60, 8, 7)
        disk.poke(bytes(data.size))

        def write(column):
            with gpuio.Context() as ctx, ctx.open(disk.writable, "r+") as handle:
                for row in range(60):
                    handle.write(data[row, column], (row * 8 + column) * 7, wait=False)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(write, range(8)))
        assert same(disk.peek(data.size), data)

    async def test_a_patch_undoes_no_whole_sector_that_is_written_meanwhile(self, ctx, disk):
        async with ctx.open(disk.writable, "r+") as handle:
            for seed in range(60):
                whole = noise(disk.sector_bytes, seed=seed)
                await asyncio.gather(handle.write(b"!", 0), handle.write(whole, 0))
                assert same(disk.peek(whole.size)[1:], whole[1:])

    async def test_the_pieces_of_one_write_may_share_sectors(self, ctx, disk):
        model = np.frombuffer(disk.poke(noise(30_000)), np.uint8)
        offsets, rows = (
            np.random.default_rng(0).permutation(3000) * 10,
            noise(9000, 1).reshape(-1, 3),
        )
        await ctx.write_many(disk.writable, rows, offsets)
        model[offsets[:, None] + np.arange(3)] = rows
        assert same(disk.peek(model.size), model)

    async def test_its_size_is_known_and_its_last_byte_can_be_written(self, ctx, disk):
        assert await ctx.stat(disk.uri) == (DISK_BYTES, 0, False)
        await ctx.write(disk.writable, b"end", DISK_BYTES - 3)
        error = await raised_by(ctx.write(disk.writable, b"over", DISK_BYTES - 3))
        assert error.errno == errno.EFBIG and disk.peek(3, DISK_BYTES - 3) == b"end"

    async def test_nothing_is_written_without_the_option(self, ctx, disk):
        before = disk.poke(b"precious")
        for uri in (disk.uri, disk.writable.replace("write=true", "write=false")):
            for call in (
                lambda uri: ctx.write(uri, b"x"),
                lambda uri: ctx.write(uri, b"x", 0),
                lambda uri: ctx.open(uri, "r+"),
                lambda uri: ctx.array(uri, 8, "u1", mode="r+", device="cpu"),
            ):
                with pytest.raises(PermissionError, match="write=true"):
                    await call(uri)
        assert disk.peek(8) == before

    async def test_an_array_sees_the_context_s_writes(self, ctx, disk):
        disk.poke(bytes(MiB))
        async with await ctx.array(disk.uri, 1000, "u1", 100, device="cpu") as array:
            assert not (await array.fetch(slice(0, 3))).any()
            await ctx.write(disk.writable, b"new", 100)
            assert bytes(await array.fetch(slice(0, 3))) == b"new"

    async def test_nothing_is_left_open(self, disk):
        async def use():
            async with gpuio.Context() as ctx:
                await ctx.write(disk.writable, b"x", 1, durable=True)
                await raised_by(ctx.write(disk.writable, b"x", DISK_BYTES))
                await ctx.stat(disk.uri)

        await use()
        before = threads_and_descriptors()
        await use()
        await until(lambda: all(map(int.__le__, threads_and_descriptors(), before)))


class KernelsOnADrive:
    def test_a_kernel_reads_and_stores(self, disks):
        disk, run = disks[0], Kernels(kernels.compiled(SOURCE))
        words = np.frombuffer(disk.poke(noise(MiB + 3)), np.uint32, offset=3)
        ids = np.arange(0, words.size, 997)
        with gpuio.Context(cache_bytes="8MiB", device="cuda") as ctx:
            array = ctx.array(disk.writable, words.size, "u4", 3, mode="r+")
            with array.kernel_view() as view:
                run("increment", view, ids, ids.size, 4)
        words[ids] += 4
        assert same(disk.peek(MiB, 3), words)
