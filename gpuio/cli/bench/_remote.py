"""Benchmarks of a server in another process, on loopback. Without a GPU, they use host memory."""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import AsyncIterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import gpuio
from gpuio.cli.bench import _network_baselines
from gpuio.cli.bench._fixture import BenchFixture, BenchSettings
from gpuio.cli.bench._load_generator import measure_mixed_load
from gpuio.cli.bench._peer_process import peer_process
from gpuio.cli.bench._report import RowResults
from gpuio.cli.bench._trials import read_many_trial, with_warm_up

REMOTE_PIECES, REMOTE_PIECE_BYTES = 16_384, 4096
REGION_NAME = "bench"
CONCURRENT_READS = 16
"""One read within a GPU's own memory is so short that it would time the round trips instead."""


@contextlib.asynccontextmanager
async def remote_source(
    fixture: BenchFixture, exposed: bool = False
) -> AsyncIterator[tuple[gpuio.Context, str]]:
    """Start a server, and yield a context and the file's URI on that server.

    With `exposed`, the URI is that of an array in the server that holds the file's bytes.
    """
    token = secrets.token_hex()
    with peer_process(_run_server, fixture.settings, token, exposed) as pipe:
        url = pipe.recv()
        async with gpuio.Context(token=token) as ctx:
            yield ctx, f"{url}/?region={REGION_NAME}" if exposed else f"{url}/data"


def _run_server(pipe: Connection, settings: BenchSettings, token: str, exposed: bool) -> None:
    async def serve() -> None:
        async with (
            gpuio.Context(token=token) as ctx,
            gpuio.serve(ctx, settings.folder, regions=[REGION_NAME], ucx=exposed) as server,
        ):
            if exposed:
                fixture = BenchFixture(settings)
                await ctx.read(fixture.path, fixture.buffer)
                ctx.expose(f"mem://localhost/{REGION_NAME}", fixture.buffer)
            pipe.send(server.url)
            await asyncio.to_thread(pipe.poll, None)

    gpuio.run(serve())


async def warm_file_by_tcp(fixture: BenchFixture, results: RowResults) -> None:
    """Read the whole warm file from a gpuio server in another process, by TCP on loopback.

    The peer is plain `sendfile` on eight connections.

    On loopback, the CPUs are the limit of this row and of the others that use a server.
    """
    async with remote_source(fixture) as (ctx, source):
        with _network_baselines.sendfile(fixture) as plain:
            ours = functools.partial(ctx.read, source, fixture.buffer)
            trials = {
                "gpuio": fixture.read_trial(fixture.buffer, ours),
                "peer": fixture.read_trial(fixture.buffer, plain),
            }
            rates = await fixture.median_rates(trials)
    results.add("gpuio", rates["gpuio"], "GB/s", at_least=20 if fixture.settings.gpu else None)
    results.add(f"sendfile on {_network_baselines.CONNECTIONS} connections", rates["peer"], "GB/s")
    results.add("gpuio / sendfile", rates["gpuio"] / rates["peer"], "%", at_least=80)


async def exposed_array_by_ucx(fixture: BenchFixture, results: RowResults) -> None:
    """Read an array that another process has exposed on the same GPU, by CUDA IPC.

    The ceiling is bare UCXX. Both make 16 reads at once, and then one alone, which is so short that
    it mostly times the round trips. The row asks for UCX by `?via=ucx`, since the default is TCP.

    Those round trips are between Python threads of two processes, and one of them opens the array.
    Spinning in place of sleeping has not shortened them.
    """
    async with remote_source(fixture, exposed=True) as (ctx, region):
        source = f"{region}&via=ucx&fallback=false"
        await (first := ctx.read(source, fixture.buffer))
        assert first.route
        if fixture.settings.gpu and first.route.path != "cuda_ipc":
            raise gpuio.UnavailableError(f"UCX took {first.route.path}, and not CUDA IPC")

        async def ours(reads: int) -> float:
            def read() -> Any:
                return asyncio.gather(*(ctx.read(source, fixture.buffer) for _ in range(reads)))

            return reads * await fixture.read_trial(fixture.buffer, read)()

        with _network_baselines.ucxx(fixture) as bare:
            for name, reads, bar in (
                (f"{CONCURRENT_READS} at once", CONCURRENT_READS, 70),
                ("alone", 1, None),
            ):
                trials = {"gpuio": ours, "peer": bare}
                rates = await fixture.median_rates(
                    {
                        key: with_warm_up(functools.partial(each, reads))
                        for key, each in trials.items()
                    }
                )
                share = rates["gpuio"] / rates["peer"]
                results.add(f"{name}: gpuio", rates["gpuio"], "GB/s")
                results.add(f"{name}: bare UCXX", rates["peer"], "GB/s")
                results.add(f"{name}: gpuio / UCXX", share, "%", at_least=bar)


async def urgent_remote_reads(fixture: BenchFixture, results: RowResults) -> None:
    """Send an urgent read of 64 KiB every 2 ms, beside the bulk reads of `remote-read`."""
    async with remote_source(fixture) as (ctx, source):

        def read(buffer: Any, offset: int) -> Any:
            return ctx.read(source, buffer, offset, priority="urgent")

        found = await measure_mixed_load(
            fixture, fixture.buffer, lambda: ctx.read(source, fixture.buffer), read, fixture.size
        )
    results.add("p50", found.p50_s, "ms")
    results.add("p99", found.p99_s, "ms", at_most=3)
    results.add("bulk", found.bulk_rate, "GB/s")


async def encrypted_reads(fixture: BenchFixture, results: RowResults) -> None:
    """Read a server's whole warm file through TLS, alone and then beside urgent reads."""
    async with remote_source(fixture) as (ctx, plain_source):
        source = f"{plain_source}?encrypt=true"
        bulk = functools.partial(ctx.read, source, fixture.buffer)

        def read(buffer: Any, offset: int) -> Any:
            return ctx.read(source, buffer, offset, priority="urgent")

        await bulk()  # This makes the connections.
        rates = await fixture.median_rates({"alone": fixture.read_trial(fixture.buffer, bulk)})
        found = await measure_mixed_load(fixture, fixture.buffer, bulk, read, fixture.size)
    results.add("alone", rates["alone"], "GB/s", at_least=8 if fixture.settings.gpu else None)
    results.add("urgent p50", found.p50_s, "ms")
    results.add("urgent p99", found.p99_s, "ms", at_most=3)
    results.add("bulk beside them", found.bulk_rate, "GB/s")


async def scattered_remote_pieces(fixture: BenchFixture, results: RowResults) -> None:
    """Read 16,384 random pieces of 4 KiB from a server's warm file, with one `read_many`."""
    blocks = fixture.xp.empty((REMOTE_PIECES, REMOTE_PIECE_BYTES), np.uint8)
    async with remote_source(fixture) as (ctx, source):
        trial = read_many_trial(fixture, blocks, functools.partial(ctx.read_many, source))
        rates = await fixture.median_rates({"by name": trial})
    results.add("by name", rates["by name"], "M/s", at_least=1)
