"""The benchmark of how long the call of a save holds the event loop, for very many tensors."""

import collections
import importlib
import time
from typing import Any

import gpuio
from gpuio.cli.bench._fixture import BenchFixture, GiB, Trial, WrongBytesError
from gpuio.cli.bench._report import RowResults

TENSORS, SHAPE = 18_432, (16, 32)
MOMENTS = ("step", "exp_avg", "exp_avg_sq")


async def save_call(fixture: BenchFixture, results: RowResults) -> None:
    """Time the call alone of a save of 18,432 tensors, as a state dict and as an optimizer's state.

    For scale, the row also times a `detach` of each tensor, which `state_dict` itself does.
    """
    torch: Any = importlib.import_module("torch")
    device = "cuda:0" if fixture.settings.gpu else "cpu"
    count = results.scale(fixture, TENSORS // len(MOMENTS), "parameters", GiB) * len(MOMENTS)
    tensors = [each.clone() for each in torch.rand(count, *SHAPE, device=device)]
    model = collections.OrderedDict(
        (f"model.layers.{number // 384}.mlp.experts.{number % 384}.weight", tensor)
        for number, tensor in enumerate(tensors)
    )
    groups = zip(*[iter(tensors)] * len(MOMENTS), strict=True)
    optimizer = {n: dict(zip(MOMENTS, group, strict=True)) for n, group in enumerate(groups)}
    path = fixture.settings.folder / "many.safetensors"

    def trial_of(state: Any, last_name: str) -> Trial:
        async def trial() -> float:
            began = time.perf_counter()
            saving = ctx.save(path, state)
            seconds = time.perf_counter() - began
            await saving
            found = await ctx.load(path, names=[last_name], framework="torch")
            if not torch.equal(found[last_name], tensors[-1]):
                raise WrongBytesError("the tensors that were saved are not those of the call")
            return 1 / seconds

        return trial

    async def detach_each() -> float:
        began = time.perf_counter()
        _aliases = [tensor.detach() for tensor in tensors]
        return 1 / (time.perf_counter() - began)

    async with gpuio.Context(device=device) as ctx:
        trials = {
            "a state dict": trial_of(model, next(reversed(model))),
            "an optimizer's state": trial_of(optimizer, f"{len(optimizer) - 1}.{MOMENTS[-1]}"),
            "detach() of each tensor": detach_each,
        }
        for name, rate in (await fixture.median_rates(trials)).items():
            results.add(name, 1 / rate, "ms")
    path.unlink()
