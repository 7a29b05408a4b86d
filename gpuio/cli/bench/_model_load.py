"""Benchmarks of loading a model that has the shapes of Llama."""

import asyncio
import contextlib
import importlib
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

import gpuio
from gpuio.cli.bench import _loader_baselines
from gpuio.cli.bench._direct_io import (
    cached_fraction,
    evict,
    nvme_uri,
)
from gpuio.cli.bench._fixture import BenchFixture, BenchSettings, Trial
from gpuio.cli.bench._llama import llama
from gpuio.cli.bench._loader_baselines import Loader
from gpuio.cli.bench._model_file import ModelFile
from gpuio.cli.bench._report import RowResults
from gpuio.cli.bench._trials import bus_if_gpu


def gpuio_loader(
    model: ModelFile, ctx: gpuio.BlockingContext, to_uri: Callable[[str], str] = str
) -> Loader:
    return lambda path: ctx.load(to_uri(path), framework="torch", device=model.device)


async def load_warm(fixture: BenchFixture, results: RowResults) -> None:
    """Load a Llama-shaped safetensors file of 3.6 GB from the page cache into PyTorch.

    The peers are safetensors, InstantTensor and fastsafetensors, each with the best of its back
    ends, threads and buffers. Every load allocates from an empty PyTorch cache. A process's first
    load is timed in a new process, after the imports and PyTorch's start on the GPU.

    The limit is the CPUs' copying out of the page cache, as in `file-read`. Before the first byte
    moves, the load opens the file, parses its header, plans and allocates. Larger batches and
    slices, or more of them in flight, have gained little or nothing.
    """
    with llama(fixture).written() as model, fixture.blocking_context() as ctx:
        peers = await _best_settings(model)
        loaders = {"gpuio": gpuio_loader(model, ctx), **peers}
        trials = {name: model.load_trial(load) for name, load in loaders.items()}
        rates = await fixture.median_rates({**trials, **bus_if_gpu(fixture)})
        firsts = _first_calls(fixture, peers)
    for name, rate in rates.items():
        results.add(name, rate, "GB/s")
    results.add(
        "gpuio / the fastest",
        rates["gpuio"] / max(map(rates.__getitem__, peers)),
        "x",
        at_least=1.2,
    )
    for name, (seconds, _) in firsts.items():
        results.add(f"a process's first: {name}", seconds, "ms")
    (seconds, gpu_bytes_used), quickest = firsts["gpuio"], min(firsts[name][0] for name in peers)
    results.add("a process's first: gpuio / the quickest", seconds / quickest, "x", at_most=1)
    if fixture.settings.gpu:
        results.add("gpuio / the bus", rates["gpuio"] / rates["the bus"], "%")
        results.add(
            "GPU memory beyond the tensors", gpu_bytes_used / model.nbytes - 1, "%", at_most=1
        )


async def load_cold(fixture: BenchFixture, results: RowResults) -> None:
    """Load the model of `model-load` from the disk, on `nvme://` and by a plain path.

    The peer is the fastest of the other loaders, over all their settings.
    """
    cached_fractions: list[float] = []

    def evict_caches() -> None:
        evict(model.path)
        cached_fractions.append(cached_fraction(model.path))

    with llama(fixture).written() as model, fixture.blocking_context() as ctx:
        peers = [
            (name, model.load_trial(load, evict_caches))
            for name, loaders in _loader_baselines.candidates(
                fixture.settings.gpu, cold=True
            ).items()
            for load in loaders
        ]
        fastest = await fixture.fastest([trial for _, trial in peers])
        peer = next(f"{name}, the fastest peer" for name, trial in peers if trial is fastest)
        by_gpuio = {
            "gpuio, nvme://": gpuio_loader(model, ctx, nvme_uri),
            "gpuio, a path": gpuio_loader(model, ctx),
        }
        trials = {name: model.load_trial(load, evict_caches) for name, load in by_gpuio.items()}
        rates = await fixture.median_rates({**trials, peer: fastest})
    for name, rate in rates.items():
        results.add(name, rate, "GB/s")
    share = rates["gpuio, nvme://"] / rates[peer]
    results.add("gpuio, nvme:// / the fastest", share, "x", at_least=1)
    results.add("still in memory before a cold read", max(cached_fractions), "%", at_most=0)


async def _best_settings(model: ModelFile) -> dict[str, Loader]:
    """Return each library's loader with the settings in which it is fastest."""
    best = {}
    for name, loaders in _loader_baselines.candidates(
        model.fixture.settings.gpu, cold=False
    ).items():
        trials: list[Trial] = [model.load_trial(load) for load in loaders]
        await trials[0]()  # This run pays the library's one-time costs.
        best[name] = loaders[trials.index(await model.fixture.fastest(trials))]
    return best


def _first_calls(fixture: BenchFixture, peers: dict[str, Loader]) -> dict[str, tuple[float, float]]:
    """Return the median seconds and GPU bytes of each loader's first call in a new process."""
    forkserver = multiprocessing.get_context("forkserver")
    forkserver.set_forkserver_preload(["torch", "safetensors.torch"])
    loaders: dict[str, Loader | None] = {"gpuio": None, **peers}
    found: dict[str, list[tuple[float, int]]] = {name: [] for name in loaders}
    for _ in range(fixture.settings.runs):
        for name, load in loaders.items():
            with ProcessPoolExecutor(1, forkserver) as pool:
                found[name].append(pool.submit(_first_call, fixture.settings, load).result())
    return {name: tuple(np.median(runs, axis=0)) for name, runs in found.items()}


def _first_call(settings: BenchSettings, load: Loader | None) -> tuple[float, int]:
    """Time one load, by gpuio if `load` is None. Imports and PyTorch's start are not timed."""
    model, gpu_bytes_used = llama(BenchFixture(settings)), [0]
    _loader_baselines.import_all(settings.gpu)
    torch = importlib.import_module("torch")
    free_bytes = torch.cuda.mem_get_info if settings.gpu else lambda: [0]
    torch.zeros(1, device=model.device)
    before = free_bytes()[0]

    def by_gpuio(path: str) -> Any:
        ctx = stack.enter_context(model.fixture.blocking_context())
        tensors = gpuio_loader(model, ctx)(path)
        # Nothing has been freed yet, so this is the peak.
        gpu_bytes_used[0] = before - free_bytes()[0]
        return tensors

    with contextlib.ExitStack() as stack:
        return asyncio.run(model.time_load(load or by_gpuio)), gpu_bytes_used[0]
