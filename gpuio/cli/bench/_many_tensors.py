"""Benchmarks of loading models that have tens of thousands of tensors."""

import contextlib
import gc
import importlib
from collections.abc import Iterator
from typing import Any

import gpuio
from gpuio.cli.bench import _loader_baselines
from gpuio.cli.bench._fixture import BenchFixture, GiB, Trial
from gpuio.cli.bench._load_generator import add_urgent_latency
from gpuio.cli.bench._model_file import ModelFile
from gpuio.cli.bench._report import RowResults
from gpuio.cli.bench._trials import bus_if_gpu

WEIGHTS, EXPERTS_PER_LAYER, PROJECTIONS = 9216, 64, ("down", "gate", "up")
WEIGHT, SCALE = ("bfloat16", (768, 256)), ("float32", (12, 4))
"""These are of 384 KiB and 192 B."""
WARM_UP_WEIGHTS = 24
CONTENDER_SHARE = 0.5
"""A peer whose best run has less than this share of the fastest peer's rate is not run again."""

TINY_TENSORS, TINY_TENSOR = 30_000, ("float32", (8, 8))


async def load_experts(fixture: BenchFixture, results: RowResults) -> None:
    """Load a mixture of experts into new tensors and in place, beside other loaders.

    The model has 9,216 weights of 384 KiB, each followed by a scale of 192 B. The peers are those
    of `model-load`. None of them loads in place, so `into=` is compared with their loads of new
    tensors.
    """
    torch: Any = importlib.import_module("torch")
    model = _experts(fixture, "experts", results.scale(fixture, WEIGHTS, "weights", 4 * GiB))
    with model.written():
        searched = await _search_peers(model)
        enough = CONTENDER_SHARE * max(rate for rate, _ in searched.values())
        peers = {name: trial for name, (rate, trial) in searched.items() if rate >= enough}
        state = {
            name: torch.empty(each.shape, dtype=getattr(torch, each.dtype), device=model.device)
            for name, each in model.tensors.items()
        }
        async with gpuio.Context(device=model.device) as ctx:
            ours = {
                "new tensors": model.load_trial(lambda path: ctx.load(path, framework="torch")),
                "into=": model.load_trial(
                    lambda path: ctx.load(path, into=state),
                    lambda: torch._foreach_zero_(list(state.values())),
                ),
            }
            rates = await fixture.median_rates({**ours, **peers, **bus_if_gpu(fixture)})
            for name, rate in rates.items():
                results.add(name, rate, "GB/s")
            for name, (rate, _) in searched.items():
                if name not in peers:
                    results.add(f"{name}, its best single run", rate, "GB/s")
            fastest = max(rates[name] for name in peers)
            for name, trial in ours.items():
                results.add(f"{name} / the fastest peer", rates[name] / fastest, "x", at_least=1.2)
                await add_urgent_latency(fixture, results, ctx, name, trial)
            with _frozen_heap():
                name = "new tensors, after gc.freeze()"
                await add_urgent_latency(fixture, results, ctx, name, ours["new tensors"])


async def load_tiny_tensors(fixture: BenchFixture, results: RowResults) -> None:
    """Load 30,000 tensors of 256 B into NumPy, beside each way that safetensors has."""
    fixture, count = fixture.on_host(), results.scale(fixture, TINY_TENSORS, "tensors", GiB)
    tensors = {f"model.layers.{number}.bias": TINY_TENSOR for number in range(count)}
    with ModelFile(fixture, "tiny", tensors, "numpy").written() as model:
        peers = {
            f"safetensors' {name}": model.load_trial(load)
            for name, load in _loader_baselines.numpy_candidates().items()
        }
        async with gpuio.Context(device="cpu") as ctx:
            ours = model.load_trial(lambda path: ctx.load(path, framework="numpy"))
            rates = await fixture.median_rates({"gpuio": ours, **peers})
            for name, rate in rates.items():
                results.add(name, model.nbytes / rate, "ms")
            fastest = max(rates[name] for name in peers)
            results.add("gpuio's time / the quickest", fastest / rates["gpuio"], "x", at_most=1)
            await add_urgent_latency(fixture, results, ctx, "gpuio", ours)


@contextlib.contextmanager
def _frozen_heap() -> Iterator[None]:
    """Do as a server is advised to, so that a full collection skips what has been imported."""
    was_frozen = gc.get_freeze_count()
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()


def _experts(fixture: BenchFixture, stem: str, weights: int) -> ModelFile:
    """Describe a model in which each weight is followed by its scale."""
    tensors: dict[str, tuple[str, tuple[int, ...]]] = {}
    for number in range(weights):
        expert, projection = divmod(number, len(PROJECTIONS))
        layer, expert = divmod(expert, EXPERTS_PER_LAYER)
        name = f"model.layers.{layer}.mlp.experts.{expert}.{PROJECTIONS[projection]}_proj"
        tensors |= {f"{name}.weight": WEIGHT, f"{name}.weight_scale": SCALE}
    return ModelFile(fixture, stem, tensors)


async def _search_peers(model: ModelFile) -> dict[str, tuple[float, Trial]]:
    """Run each setting of each library once, and return each library's best rate and trial."""
    best: dict[str, tuple[float, Trial]] = {}
    candidates = _loader_baselines.candidates(model.fixture.settings.gpu, cold=False)
    with _experts(model.fixture, "warm-up", WARM_UP_WEIGHTS).written() as small:
        for name, loaders in candidates.items():
            for load in loaders:
                await small.time_load(load)  # This pays the one-time costs, and takes little else.
                trial = model.load_trial(load)
                if (rate := await trial()) > best.get(name, (0,))[0]:
                    best[name] = rate, trial
    return best
