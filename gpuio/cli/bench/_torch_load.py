"""A benchmark of loading what `torch.save` has written, beside `torch.load`."""

import functools
import importlib
import os

from gpuio.cli.bench._direct_io import delete_and_sync
from gpuio.cli.bench._fixture import BenchFixture
from gpuio.cli.bench._models import llama
from gpuio.cli.bench._report import RowResults
from gpuio.cli.bench._trials import bus_if_gpu

MAPPED, READ = "torch.load(mmap=True)", "torch.load"


async def load_warm(fixture: BenchFixture, results: RowResults) -> None:
    """Load a model's .pt file from the page cache (row Z11)."""
    torch = importlib.import_module("torch")
    with fixture.blocking_context() as ctx:
        with llama(fixture).written() as model:
            tensors = ctx.load(model.path, framework="torch", device=model.device)
        model.path = str(fixture.settings.folder / "llama.pt")
        by_torch = functools.partial(torch.load, map_location=model.device, weights_only=True)
        loaders = {
            "gpuio": functools.partial(ctx.load, framework="torch", device=model.device),
            MAPPED: functools.partial(by_torch, mmap=True),
            READ: by_torch,
        }
        torch.save(tensors, model.path)
        del tensors
        try:
            with open(model.path, "rb") as file:
                os.fsync(file.fileno())  # Otherwise the kernel would write it during the loads.
            trials = {name: model.load_trial(load) for name, load in loaders.items()}
            rates = await fixture.median_rates({**trials, **bus_if_gpu(fixture)})
        finally:
            delete_and_sync(model.path)
    for name, rate in rates.items():
        results.add(name, rate, "GB/s")
    results.add(f"gpuio / {MAPPED}", rates["gpuio"] / rates[MAPPED], "x", at_least=4.5)
    results.add(f"gpuio / {READ}", rates["gpuio"] / rates[READ], "x")
