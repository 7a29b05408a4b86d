"""The jobs of the soak. Each checks its bytes, and may be cancelled or time out at any point."""

import asyncio
import contextlib
import itertools
import random

import numpy as np
import pytest

import gpuio
from tests import gpu
from tests.chunked.writing import write_zarr
from tests.formats import gguf_files, torch_files
from tests.remote import ServerProcess
from tests.support import KiB, MiB, blank, same

CONCURRENT_JOBS = 64
SIZES = [1, 4 * KiB, 70 * KiB, 70 * KiB, MiB, 5 * MiB]
SHARDS, SHARD_BYTES = 4, 16 * KiB
BLOCK_BYTES, BLOCK_ROWS = 8 * KiB, 256


def write_data_sets(folder, content):
    """Store the start of `content` in each format that the jobs read."""
    shards = content[: SHARDS * SHARD_BYTES].reshape(SHARDS, -1)
    for number, shard in enumerate(shards):
        shard.tofile(folder / f"shard-{number}.bin")
    write_zarr(folder / "a.zarr", shards, (2, 4 * KiB))
    (folder / "a.pt").write_bytes(torch_files.new_file({"w": torch_files.tensor(shards[0])}))
    tensors = {"w": (gguf_files.F32, (SHARD_BYTES // 4,), shards[0].tobytes())}
    (folder / "a.gguf").write_bytes(gguf_files.gguf_file({}, tensors))


class Soak:
    """Its jobs are the methods that take a folder and a way to make a buffer."""

    def __init__(self, ctx, content):
        self.ctx, self.content, self.jobs = ctx, content, []
        self.rng = random.Random(0)
        self.shards = content[: SHARDS * SHARD_BYTES].reshape(SHARDS, -1)
        self.blocks = content[: BLOCK_ROWS * BLOCK_BYTES].reshape(BLOCK_ROWS, -1)
        self.steps = itertools.count()

    def add(self, job, folders, weight=1):
        self.jobs += [(job, folders)] * weight

    def add_file_jobs(self, folders, local_folder):
        """Each folder holds data.bin, which can be patched."""
        self.add(self.read, folders, weight=3)
        self.add(self.save_and_load, [local_folder])
        for job in self.write, self.gather, self.fail, self.fetch, self.stream, self.read_small:
            self.add(job, folders)

    def add_data_set_jobs(self, folders):
        """Each folder holds data.bin and what `write_data_sets` writes, and may be read-only."""
        for job in self.read, self.read_list, self.load_pt_or_gguf, self.fetch_windows:
            self.add(job, folders)
        self.add(self.fetch_chunks, folders)
        self.add(self.take_batch, folders)
        self.add(self.read_file_object, folders[:1])

    def add_output_jobs(self, folders):
        self.training_run = self.ctx.checkpoints(f"{folders[0]}/run", keep=2)
        self.add(self.replace, folders)
        self.add(self.checkpoint, folders[:1])

    async def add_block_jobs(self, folder):
        tiers = {"mem://localhost/kv?pin=true": "512KiB", folder: "1MiB"}  # Both have to evict.
        self.store = await self.ctx.block_store(tiers, BLOCK_BYTES, namespace="soak")
        self.add(self.put_and_get_blocks, [folder], weight=2)

    def span(self):
        nbytes = self.rng.choice(SIZES)
        return self.rng.randrange(self.content.size - nbytes), nbytes

    def keywords(self):
        timeout = self.rng.choice([None, None, None, 0, 0.01])
        return {"priority": self.rng.choice(list(gpuio.Priority)), "timeout": timeout}

    async def read(self, folder, to_buffer, query=""):
        offset, nbytes = self.span()
        await self.ctx.read(
            f"{folder}/data.bin{query}", out := to_buffer(blank(nbytes)), offset, **self.keywords()
        )
        assert same(gpu.fetch(out), self.content[offset:][:nbytes])

    async def read_encrypted(self, folder, to_buffer):
        await self.read(folder, to_buffer, "?encrypt=true")

    async def read_small(self, folder, to_buffer):
        offset, out = self.span()[0], to_buffer(blank(1))
        async with self.ctx.open(f"{folder}/data.bin") as handle:
            request = handle.read(out, offset, **self.keywords())
            request.promote(self.rng.choice(list(gpuio.Priority)))
            await request
        assert same(gpu.fetch(out), self.content[offset:][:1])

    async def write(self, folder, to_buffer):
        offset, nbytes = self.span()
        data = to_buffer(self.content[offset:][:nbytes])
        await self.ctx.write(f"{folder}/data.bin", data, offset, **self.keywords())

    async def gather(self, folder, to_buffer):
        rows, out = self.rng.sample(range(9000), 50), to_buffer(blank(50, KiB))
        async with self.ctx.open(f"{folder}/data.bin") as handle:
            await handle.read_many(out, np.array(rows) * KiB, **self.keywords())
        assert same(gpu.fetch(out), self.content[: 9000 * KiB].reshape(-1, KiB)[rows])

    async def fail(self, folder, to_buffer):
        name = self.rng.choice(["data.bin", f"missing-{self.rng.random()}"])
        with pytest.raises((FileNotFoundError, gpuio.ShortReadError)):
            await self.ctx.read(f"{folder}/{name}", to_buffer(blank(KiB)), self.content.size - 1)

    async def fetch(self, folder, _):
        ids = self.rng.choices(range(self.content.size), k=20)
        async with await self.ctx.array(f"{folder}/data.bin", offset=0, device="cpu") as array:
            assert same(await array.fetch(ids, **self.keywords()), self.content[ids])

    async def stream(self, folder, _):
        async for chunk in self.ctx.stream(f"{folder}/data.bin", chunk_bytes=MiB, device="cpu"):
            assert same(chunk.data, self.content[:MiB])
            break

    async def save_and_load(self, folder, to_buffer):
        name, state = f"{folder}/state", {"w": to_buffer(self.content[: 70 * KiB])}
        await self.ctx.save(name, state, **self.keywords())
        assert same((await self.ctx.load(name, device="cpu"))["w"], self.content[: 70 * KiB])

    async def read_list(self, folder, to_buffer):
        sources = [f"{folder}/shard-{number}.bin" for number in range(SHARDS)]
        out = to_buffer(blank(SHARDS, SHARD_BYTES))
        await self.ctx.read_many(sources, out, [0] * SHARDS, **self.keywords())
        assert same(gpu.fetch(out), self.shards)

    async def load_pt_or_gguf(self, folder, to_buffer):
        name, dtype = self.rng.choice([("a.pt", "u1"), ("a.gguf", "f4")])
        out = to_buffer(blank(SHARD_BYTES).view(dtype))
        await self.ctx.load(f"{folder}/{name}", into={"w": out}, **self.keywords())
        assert same(gpu.fetch(out).view("u1"), self.shards[0])

    async def fetch_windows(self, folder, _):
        sources = [f"{folder}/shard-{number}.bin" for number in range(SHARDS)]
        ids = self.rng.sample(range(self.shards.size // KiB), 8)
        async with await self.ctx.array(sources, offset=0, device="cpu") as array:
            windows = await array.windows(KiB, KiB).fetch(ids, **self.keywords())
        assert same(windows, self.shards.reshape(-1, KiB)[ids])

    async def fetch_chunks(self, folder, _):
        start = self.rng.randrange(SHARD_BYTES // 2)
        key = np.s_[1:3, start : start + 5 * KiB]
        async with await self.ctx.array(f"{folder}/a.zarr", device="cpu") as array:
            assert same(await array.fetch(key, **self.keywords()), self.shards[key])

    async def take_batch(self, folder, _):
        ids = self.rng.sample(range(SHARD_BYTES), 64)
        async with await self.ctx.array(f"{folder}/shard-0.bin", offset=0, device="cpu") as array:
            async for batch in gpuio.batches(array, 16, indices=ids):
                assert same(batch, self.shards[0, ids[:16]])
                break

    async def read_file_object(self, folder, _):
        def read():
            with gpuio.open_file(f"{folder}/shard-1.bin") as file:
                file.seek(KiB)
                return file.read()

        assert await asyncio.to_thread(read) == self.shards[1, KiB:].tobytes()

    async def replace(self, folder, to_buffer):
        nbytes = self.rng.choice(SIZES)
        name = f"{folder}/new-{nbytes}.bin"
        await self.ctx.write(name, to_buffer(self.content[:nbytes]), **self.keywords())
        assert (await self.ctx.stat(name)).size == nbytes

    async def checkpoint(self, _, to_buffer):
        step = next(self.steps)
        await self.training_run.save(step, {"w": to_buffer(self.shards), "step": step})
        state = await self.training_run.load(device="cpu", **self.keywords())
        assert state["step"] >= step and same(state["w"], self.shards)

    async def put_and_get_blocks(self, _, to_buffer):
        keys = self.rng.sample(range(BLOCK_ROWS), 4)
        await self.store.put(keys, [to_buffer(self.blocks[key]) for key in keys], **self.keywords())
        outs = [to_buffer(blank(BLOCK_BYTES)) for _ in keys]
        count = await self.store.get(keys, outs, **self.keywords())
        for key, out in zip(keys[:count], outs, strict=False):
            assert same(gpu.fetch(out), self.blocks[key])

    async def fill_pools(self):
        """Run many of each job at once. Pools of threads and connections grow only at a peak."""
        for job, folders in self.jobs:
            for folder in folders:
                await asyncio.gather(*(self.run(job, folder) for _ in range(CONCURRENT_JOBS // 2)))

    async def run_round(self):
        chosen = self.rng.choices(self.jobs, k=CONCURRENT_JOBS)
        await asyncio.gather(*(self.run(job, self.rng.choice(folders)) for job, folders in chosen))

    async def run(self, job, folder):
        timeout_s = self.rng.choice([None, None, self.rng.uniform(0, 0.03)])
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await job(folder, self.rng.choice([np.array, gpu.GpuArray]))

    async def lose_a_server(self, path, port):
        """Kill a server in the midst of requests. Return its port, for the next server to use."""
        with ServerProcess(path.parent, "--writable", f"--port={port}") as server:
            await self.ctx.stat(f"{server.url}/data.bin")
            jobs = [
                self.rng.choice([self.read, self.write, self.gather])
                for _ in range(CONCURRENT_JOBS)
            ]
            running = [asyncio.ensure_future(job(server.url, gpu.GpuArray)) for job in jobs]
            await asyncio.sleep(self.rng.uniform(0, 0.03))
            server.kill()
        outcomes = await asyncio.gather(*running, return_exceptions=True)
        assert all(isinstance(each, ConnectionError | TimeoutError | None) for each in outcomes)
        return server.port

    async def fault_in_a_kernel(self, run, folder):
        ids = np.array(self.rng.sample(range(MiB), 8))
        source = f"{folder}/data.bin"
        array = await self.ctx.array(source, MiB, "u4", 0, mode="r+", device="cuda")
        async with array, array.kernel_view() as view:
            await asyncio.to_thread(run, "increment", view, ids, ids.size, 0)
        run.kept.clear()
