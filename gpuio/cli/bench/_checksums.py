"""The benchmark of what a training run's checksums cost its loads and its saves."""

import functools
import importlib
import os

import gpuio
from gpuio.cli.bench._capture import time_until_captured
from gpuio.cli.bench._fixture import BenchFixture, GiB, MiB
from gpuio.cli.bench._llama import llama
from gpuio.cli.bench._load_generator import add_urgent_latency
from gpuio.cli.bench._many_tensors import SCALE, WEIGHT, WEIGHTS
from gpuio.cli.bench._model_file import ModelFile, pattern_tensor
from gpuio.cli.bench._report import RowResults

MAX_COST = 0.1


async def checksum_costs(fixture: BenchFixture, results: RowResults) -> None:
    """Load a training run's step with and without its checksums, and capture it likewise.

    The row compares `run.load()`, which includes finding the step, with `ctx.load(verify=False)`.
    It uses the models of `model-load` and of `model-load-experts`.
    """
    count = results.scale(fixture, WEIGHTS, "weights", 4 * GiB)
    experts = {
        f"experts.{number}.{name}": tensor
        for number in range(count)
        for name, tensor in (("weight", WEIGHT), ("scale", SCALE))
    }
    await _measure(llama(fixture), results, "Llama")
    await _measure(ModelFile(fixture, "experts", experts), results, "experts")


async def _measure(model: ModelFile, results: RowResults, label: str) -> None:
    fixture, torch = model.fixture, importlib.import_module("torch")
    state = {
        name: pattern_tensor(torch, start, end, model.device)
        .view(getattr(torch, dtype))
        .view(shape)
        for name, (dtype, shape, start, end) in model.tensors.items()
    }
    async with gpuio.Context(device=model.device) as ctx:
        run = ctx.checkpoints(fixture.settings.folder / "run", keep=None)
        await run.save(1, state)
        with open(run.source(1), "rb", buffering=0) as file:  # The save has bypassed the cache.
            while file.read(16 * MiB):
                pass

        verified = model.load_trial(lambda _: run.load(framework="torch"))
        plain = model.load_trial(lambda _: ctx.load(run.source(1), framework="torch", verify=False))
        rates = await fixture.median_rates({"verified": verified, "plain": plain})
        for name, rate in rates.items():
            results.add(f"{label}: a {name} load", rate, "GB/s")
        cost = rates["plain"] / rates["verified"] - 1
        results.add(f"{label}: the checksums' cost", cost, "%", at_most=100 * MAX_COST)
        await add_urgent_latency(fixture, results, ctx, label, verified)

        saves = {
            "with checksums": functools.partial(run.save, 2, state),
            "without": functools.partial(ctx.save, run.source(3), state),
        }
        trials = {
            name: functools.partial(time_until_captured, save) for name, save in saves.items()
        }
        for name, seconds in (await fixture.median_rates(trials)).items():
            results.add(f"{label}: captured, {name}", seconds, "ms")
    for entry in os.scandir(fixture.settings.folder / "run"):
        os.remove(entry)
