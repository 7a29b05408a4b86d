"""The benchmark of saving a model that has the shapes of Llama."""

import functools
import importlib
import statistics
import time
from collections.abc import Callable

import numpy as np

from gpuio.cli.bench._direct_io import (
    DIRECT_IO_SETTINGS,
    delete_and_sync,
    direct_io,
    nvme_uri,
)
from gpuio.cli.bench._fixture import BenchFixture, timed
from gpuio.cli.bench._llama import llama
from gpuio.cli.bench._model_load import gpuio_loader
from gpuio.cli.bench._report import RowResults
from gpuio.device import aligned_empty


async def save(fixture: BenchFixture, results: RowResults) -> None:
    """Save the model of `model-load`, and time that until it is captured and until it is durable.

    The time until `captured` is compared with all of `safetensors.save_file`, which is not durable.
    The ceiling is plain direct IO from threads, at the best of three depths.
    """
    with fixture.blocking_context() as ctx:
        with llama(fixture).written() as model:
            tensors = gpuio_loader(model, ctx)(model.path)
        host, capture_times_s = (
            aligned_empty(
                model.nbytes - model.nbytes % DIRECT_IO_SETTINGS[0][1] or DIRECT_IO_SETTINGS[0][1]
            ),
            [],
        )
        host[:] = np.memmap(fixture.path, np.uint8, "r", shape=host.size)

        async def by_gpuio() -> float:
            started = time.perf_counter()
            request = ctx.save(model.path, tensors, wait=False)
            request.captured.result()
            capture_times_s.append(time.perf_counter() - started)
            request.result()
            seconds = time.perf_counter() - started
            model.verify(gpuio_loader(model, ctx, nvme_uri)(model.path))
            delete_and_sync(model.path)
            return model.nbytes / seconds

        async def time_write(
            nbytes: int, write: Callable[..., object], *arguments: object
        ) -> float:
            seconds = await timed(lambda: write(*arguments))
            delete_and_sync(model.path)
            return nbytes / seconds

        save_file = importlib.import_module("safetensors.torch").save_file
        disks = [
            functools.partial(time_write, host.size, direct_io, model.path, host, True, *s)
            for s in DIRECT_IO_SETTINGS
        ]
        peer = functools.partial(time_write, model.nbytes, save_file, tensors, model.path)
        rates = await fixture.median_rates(
            {"gpuio": by_gpuio, "peer": peer, "disk": await fixture.fastest(list(disks))}
        )
    captured_s, peer_s = statistics.median(capture_times_s[1:]), model.nbytes / rates["peer"]
    results.add("captured, the first time", capture_times_s[0], "ms")
    results.add("captured", captured_s, "ms")
    results.add("safetensors.save_file, not durable", peer_s, "ms")
    results.add("captured / that", captured_s / peer_s, "%", at_most=10)
    results.add("durable", rates["gpuio"], "GB/s")
    results.add("the disk's direct IO", rates["disk"], "GB/s")
    results.add("durable / that", rates["gpuio"] / rates["disk"], "%", at_least=85)
