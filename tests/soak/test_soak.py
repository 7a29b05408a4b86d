"""One context makes every kind of request, for GPUIO_TEST_ROUNDS rounds. Some fail, expire or are
cancelled, kernels fault, and one of two servers is killed again and again."""

import collections
import json
import logging
import os
from pathlib import Path

import numpy as np
import pytest

import gpuio
from gpuio.transports import registry
from tests import gpu, kernels
from tests.arrays.kernels.conftest import SOURCE, Kernels
from tests.footprint import footprint
from tests.remote import ServerProcess
from tests.soak.jobs import Soak, write_data_sets
from tests.support import MiB, same
from tests.transports.objects import servers
from tests.transports.objects.conftest import no_cloud, plain_network  # noqa: F401
from tests.transports.objects.proxy import FaultProxy

pytestmark = [pytest.mark.scale, pytest.mark.timeout(3600)]

ROUNDS = int(os.environ.get("GPUIO_TEST_ROUNDS", 480))
SAMPLES = 60
SERVER = """
    import asyncio, json, sys, gpuio
    from tests.footprint import footprint

    async def main():
        async with gpuio.Context() as ctx, gpuio.serve(ctx, sys.argv[1], writable=True) as server:
            print(server.url, flush=True)
            while await asyncio.to_thread(sys.stdin.readline):
                print(json.dumps(footprint()), flush=True)

    gpuio.run(main())
"""


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUIO_TOKEN", "a token lets the server take encrypted connections")
    with ServerProcess(tmp_path, program=SERVER) as running:
        yield running


@pytest.fixture
def bucket(tmp_path_factory, no_cloud):  # noqa: F811
    """A bucket of S3, or None unless the servers of `make test-objects` are installed."""
    if "GPUIO_TEST_SERVERS" not in os.environ:
        yield None
        return
    with servers.Minio(tmp_path_factory.mktemp("minio")) as running:
        yield servers.Bucket(running)


@pytest.fixture
def web():
    with FaultProxy() as running:
        running.seen = collections.deque(maxlen=0)  # Its record of requests would grow.
        yield running


@pytest.fixture(autouse=True)
def quiet_and_bounded(caplog, monkeypatch):
    # At its usual size, this table would grow all through the test.
    monkeypatch.setattr(registry, "MAX_CACHED_SOURCES", 8)
    caplog.set_level(logging.CRITICAL, "gpuio")


def own_footprint():
    # The stand-in's device memory is in this process, so that counts too.
    return footprint(0 if gpu.IS_REAL else gpu.cuda_controls.dead_stream_bytes)


async def test_memory_threads_and_descriptors_stay_flat(path, content, server, shm):
    local = f"file://{path.parent}"
    folders = [local, f"nvme://{path.parent}", "mem://localhost", server.url]
    write_data_sets(path.parent, content)
    run, ours, theirs, port = Kernels(kernels.compiled(SOURCE)), [], [], 0
    async with gpuio.Context(cache_bytes="16MiB", staging_bytes="16MiB") as ctx:
        await ctx.write("mem://localhost/data.bin", content)
        soak = Soak(ctx, content)
        soak.add_file_jobs(folders, local)
        soak.add_data_set_jobs([local, server.url])
        soak.add_output_jobs([local, server.url])
        soak.add(soak.read_encrypted, [server.url])
        await soak.add_block_jobs(path.parent / "blocks")
        await soak.fill_pools()
        for number in range(1, ROUNDS + 1):
            await soak.run_round()
            if number % 10 == 0:
                await soak.fault_in_a_kernel(run, local)
            if number % 10 == 5:
                port = await soak.lose_a_server(path, port)
            if number % (ROUNDS // SAMPLES) == 0:
                ours.append(own_footprint())
                print(file=server.process.stdin, flush=True)
                theirs.append(json.loads(server.process.stdout.readline()))
                print(number, *ours[-1].values(), "server:", *theirs[-1].values())
        requests = ctx.stats()["requests"]
    assert same(path.read_bytes(), content)
    expect_flat(ours, requests)
    expect_flat(theirs, requests / len(folders))


async def test_they_stay_flat_with_object_storage(path, content, web, bucket):
    write_data_sets(path.parent, content)
    for file in filter(Path.is_file, path.parent.rglob("*")):
        web.put(f"/{file.relative_to(path.parent)}", file.read_bytes())
        if bucket:
            bucket.put(f"data/{file.relative_to(path.parent)}", file.read_bytes())

    options, samples = bucket.options if bucket else {}, []
    async with gpuio.Context(cache_bytes="16MiB", staging_bytes="16MiB", **options) as ctx:
        soak = Soak(ctx, content)
        soak.add_data_set_jobs([web.url, bucket.uri("data")] if bucket else [web.url])
        if bucket:
            soak.add_output_jobs([bucket.uri("new")])
        for number in range(1, SAMPLES + 1):
            for _ in range(max(1, ROUNDS // SAMPLES // 5)):
                await soak.run_round()
            samples.append(own_footprint())
            print(number, *samples[-1].values())
    # A cancel closes a connection, so their number varies. Each has a descriptor and buffers at
    # both ends, and a thread's stack in the web server. A leak in one kind of job would add more.
    expect_little_growth(samples, objects=20_000, mappings=200, threads=8, descriptors=150)


def expect_flat(samples, requests):
    expect_little_growth(samples, objects=requests / 30, mappings=40, threads=8, descriptors=4)
    # The interpreter's tables grow in rare leaps, but a leak grows at every step.
    heap, step = np.array([sample["heap_bytes"] for sample in samples[SAMPLES // 3 :]]), 6
    assert np.median(heap[step:] - heap[:-step]) <= 10 * requests * step / SAMPLES


def expect_little_growth(samples, **allowed):
    # Pools fill in the first third. Idle threads come and go, so each later third's median counts.
    thirds = samples[SAMPLES // 3 : -SAMPLES // 3], samples[-SAMPLES // 3 :]
    allowed["resident_bytes"] = 64 * MiB  # A pool keeps as much as it took at its peak.
    for name, most in allowed.items():
        middle, last = (np.median([sample[name] for sample in third]) for third in thirds)
        assert last - middle <= most, name
