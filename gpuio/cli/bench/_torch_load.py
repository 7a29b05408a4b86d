"""A benchmark of loading what `torch.save` has written, beside `torch.load`."""

import functools
import importlib
import os
from typing import Any

from gpuio.cli.bench._direct_io import delete_and_sync
from gpuio.cli.bench._fixture import BenchFixture
from gpuio.cli.bench._llama import llama
from gpuio.cli.bench._model_file import ModelFile, pattern_tensor
from gpuio.cli.bench._report import RowResults
from gpuio.cli.bench._trials import bus_if_gpu

MAPPED, READ = "torch.load(mmap=True)", "torch.load"


async def load_warm(fixture: BenchFixture, results: RowResults) -> None:
    """Load the model of `model-load` from a warm file that `torch.save` has written.

    The peer is `torch.load`, with and without `mmap=True`. With it, the peer has the faster of
    `map_location` and of mapping to the host and then copying.
    """
    torch = importlib.import_module("torch")
    model = llama(fixture)
    model.path = str(fixture.settings.folder / "llama.pt")
    by_torch = functools.partial(torch.load, map_location=model.device, weights_only=True)

    def map_and_then_move(path: str) -> dict[str, Any]:
        mapped = by_torch(path, map_location="cpu", mmap=True)
        return {name: each.to(model.device, non_blocking=True) for name, each in mapped.items()}

    _save_by_torch(torch, model)
    try:
        with fixture.blocking_context() as ctx:
            by_gpuio = functools.partial(ctx.load, framework="torch", device=model.device)
            ways = functools.partial(by_torch, mmap=True), map_and_then_move
            trials = {
                "gpuio": model.load_trial(by_gpuio),
                MAPPED: await fixture.fastest([model.load_trial(way) for way in ways]),
                READ: model.load_trial(by_torch),
            }
            rates = await fixture.median_rates({**trials, **bus_if_gpu(fixture)})
    finally:
        delete_and_sync(model.path)
    for name, rate in rates.items():
        results.add(name, rate, "GB/s")
    results.add(f"gpuio / {MAPPED}", rates["gpuio"] / rates[MAPPED], "x", at_least=4.5)
    results.add(f"gpuio / {READ}", rates["gpuio"] / rates[READ], "x")


def _save_by_torch(torch: Any, model: ModelFile) -> None:
    tensors = {
        name: pattern_tensor(torch, start, end, model.device)
        .view(getattr(torch, dtype))
        .view(shape)
        for name, (dtype, shape, start, end) in model.tensors.items()
    }
    torch.save(tensors, model.path)
    with open(model.path, "rb") as file:
        os.fsync(file.fileno())  # Otherwise the kernel would write it during the loads.
