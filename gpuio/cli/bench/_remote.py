"""Rows O to R: a server in another process, on loopback. Without a GPU, buffers are the host's."""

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
from gpuio.cli.bench._bulk_reads import in_stride
from gpuio.cli.bench._fixture import Rig, Settings
from gpuio.cli.bench._latency import mix
from gpuio.cli.bench._report import Results
from gpuio.cli.bench._small_reads import gathering
from gpuio.cli.bench._subprocesses import companion

PIECES, PIECE_BYTES = 16_384, 4096
REGION = "bench"
IN_FLIGHT = 16
"""One read of a card's own memory is so short that it times the round trips, not the rate."""


@contextlib.asynccontextmanager
async def served(rig: Rig, exposed: bool = False) -> AsyncIterator[tuple[gpuio.Context, str]]:
    """A context, and the URI of the file or of an array that holds it."""
    token = secrets.token_hex()
    with companion(_run_server, rig.settings, token, exposed) as pipe:
        url = pipe.recv()
        async with gpuio.Context(token=token) as ctx:
            yield ctx, f"{url}/?region={REGION}" if exposed else f"{url}/data"


def _run_server(pipe: Connection, settings: Settings, token: str, exposed: bool) -> None:
    async def serve() -> None:
        async with (
            gpuio.Context(token=token) as ctx,
            gpuio.serve(ctx, settings.folder, regions=[REGION], ucx=exposed) as server,
        ):
            if exposed:
                rig = Rig(settings)
                await ctx.read(rig.path, rig.big)
                ctx.expose(f"mem://localhost/{REGION}", rig.big)
            pipe.send(server.url)
            await asyncio.to_thread(pipe.poll, None)

    gpuio.run(serve())


async def warm_file(rig: Rig, results: Results) -> None:
    async with served(rig) as (ctx, source):
        with _network_baselines.sendfile(rig) as plain:
            ours = functools.partial(ctx.read, source, rig.big)
            trials = {"gpuio": rig.filling(rig.big, ours), "peer": rig.filling(rig.big, plain)}
            rates = await rig.medians(trials)
    results.add("gpuio", rates["gpuio"], "GB/s", at_least=20 if rig.settings.gpu else None)
    results.add(f"sendfile on {_network_baselines.CONNECTIONS} connections", rates["peer"], "GB/s")
    results.add("gpuio / sendfile", rates["gpuio"] / rates["peer"], "%", at_least=80)


async def exposed_array(rig: Rig, results: Results) -> None:
    async with served(rig, exposed=True) as (ctx, region):
        source = f"{region}&via=ucx&fallback=false"
        await (first := ctx.read(source, rig.big))
        if rig.settings.gpu and first.route.path != "cuda_ipc":
            raise gpuio.UnavailableError(f"UCX took {first.route.path}, and not CUDA IPC")

        async def ours(reads: int) -> float:
            def read() -> Any:
                return asyncio.gather(*(ctx.read(source, rig.big) for _ in range(reads)))

            return reads * await rig.filling(rig.big, read)()

        with _network_baselines.ucxx(rig) as bare:
            for name, reads, bar in ((f"{IN_FLIGHT} at once", IN_FLIGHT, 70), ("alone", 1, None)):
                trials = {"gpuio": ours, "peer": bare}
                rates = await rig.medians(
                    {key: in_stride(functools.partial(each, reads)) for key, each in trials.items()}
                )
                share = rates["gpuio"] / rates["peer"]
                results.add(f"{name}: gpuio", rates["gpuio"], "GB/s")
                results.add(f"{name}: bare UCXX", rates["peer"], "GB/s")
                results.add(f"{name}: gpuio / UCXX", share, "%", at_least=bar)


async def urgent(rig: Rig, results: Results) -> None:
    async with served(rig) as (ctx, source):

        def read(buffer: Any, offset: int) -> Any:
            return ctx.read(source, buffer, offset, priority="urgent")

        found = await mix(rig, rig.big, lambda: ctx.read(source, rig.big), read, rig.size)
    results.add("p50", found.p50_s, "ms")
    results.add("p99", found.p99_s, "ms", at_most=3)
    results.add("bulk", found.bulk_rate, "GB/s")


async def scattered(rig: Rig, results: Results) -> None:
    blocks = rig.xp.empty((PIECES, PIECE_BYTES), np.uint8)
    async with served(rig) as (ctx, source):
        trial = gathering(rig, blocks, functools.partial(ctx.read_many, source))
        rates = await rig.medians({"by name": trial})
    results.add("by name", rates["by name"], "M/s", at_least=1)
