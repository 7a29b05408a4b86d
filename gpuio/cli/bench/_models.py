"""Rows Z1 to Z3: a model of Llama's shapes, whose tensors hold the start of the file."""

import contextlib
import functools
import importlib
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

import gpuio
from gpuio.cli.bench import _loader_baselines
from gpuio.cli.bench._bulk_reads import bus
from gpuio.cli.bench._disk import SHAPES, delete, evict, nvme, plain_io, resident_share
from gpuio.cli.bench._fixture import (
    MULTIPLIER,
    WORD,
    GiB,
    Rig,
    Settings,
    Trial,
    WrongBytesError,
    timed,
)
from gpuio.cli.bench._loader_baselines import Loader
from gpuio.cli.bench._report import Results
from gpuio.device._allocations import aligned
from gpuio.device._arrays import numpy_dtype
from gpuio.formats import TensorLayout, safetensors

LAYERS, HIDDEN, VOCABULARY = 25, 2048, 128_256  # 3.6 GB of bfloat16, for a file of 4 GiB


class _Model:
    def __init__(self, rig: Rig) -> None:
        self.rig, self.path = rig, f"{rig.path}.safetensors"
        self.torch: Any = importlib.import_module("torch")
        self.device = "cuda:0" if rig.settings.gpu else "cpu"
        hidden = HIDDEN
        while hidden**2 > HIDDEN**2 * rig.size // (4 * GiB):
            hidden //= 2
        layer = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            **{f"self_attn.{kind}_proj": (hidden, hidden) for kind in "qo"},
            **{f"self_attn.{kind}_proj": (hidden // 4, hidden) for kind in "kv"},
            **{f"mlp.{kind}_proj": (4 * hidden, hidden) for kind in ("gate", "up")},
            "mlp.down_proj": (hidden, 4 * hidden),
        }
        shapes = {"embed_tokens": (VOCABULARY * hidden // HIDDEN, hidden), "norm": (hidden,)}
        shapes |= {
            f"layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()
        }
        self.tensors: dict[str, TensorLayout] = {}
        self.nbytes = 0
        for name, shape in sorted(shapes.items()):
            tensor = TensorLayout(shape, numpy_dtype("bfloat16"), self.nbytes)
            self.tensors[f"model.{name}.weight"] = tensor
            self.nbytes += tensor.nbytes

    @contextlib.contextmanager
    def written(self) -> Iterator["_Model"]:
        with open(self.path, "wb") as file:
            file.write(safetensors.header_for(self.tensors, {"format": "pt"}))
            file.write(np.memmap(self.rig.path, np.uint8, "r", shape=self.nbytes).data)
            file.flush()
            os.fsync(file.fileno())
        try:
            yield self
        finally:
            delete(self.path)

    def ours(self, ctx: gpuio.Context, spelled: Callable[[str], str] = str) -> Loader:
        return lambda path: ctx.load(spelled(path), framework="torch", device=self.device)

    def seconds_of(self, load: Loader) -> float:
        """Into memory that PyTorch has yet to get from the driver, as a model's is."""
        if self.rig.settings.gpu:
            self.torch.cuda.empty_cache()
        began = time.perf_counter()
        tensors = load(self.path)
        if self.rig.settings.gpu:
            self.torch.cuda.synchronize()
        seconds = time.perf_counter() - began
        self.verify(tensors)
        return seconds

    def loading(self, load: Loader, prepare: Callable[[], None] = lambda: None) -> Trial:
        async def trial() -> float:
            prepare()
            return self.nbytes / self.seconds_of(load)

        return trial

    def verify(self, tensors: dict[str, Any]) -> None:
        if {name: tuple(t.shape) for name, t in tensors.items()} != {
            name: t.shape for name, t in self.tensors.items()
        }:
            raise WrongBytesError("the tensors that arrived are not the file's")
        torch = self.torch
        for name, tensor in self.tensors.items():
            words = tensors[name].reshape(-1).view(torch.int64)
            firsts = torch.arange(1, len(words) + 1, device=words.device) + tensor.offset // WORD
            if not torch.equal(words, firsts * int(MULTIPLIER.view(np.int64))):
                raise WrongBytesError(f"the bytes of {name} are not the file's")


async def warm(rig: Rig, results: Results) -> None:
    with _Model(rig).written() as model, rig.blocking_context() as ctx:
        peers = await _best_settings(model)
        loaders = {"gpuio": model.ours(ctx), **peers}
        trials = {name: model.loading(load) for name, load in loaders.items()}
        if rig.settings.gpu:
            trials["the bus"] = bus(rig, rig.big)
        rates = await rig.medians(trials)
        firsts = _first_calls(rig, peers)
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
    (seconds, taken_bytes), quickest = firsts["gpuio"], min(firsts[name][0] for name in peers)
    results.add("a process's first: gpuio / the quickest", seconds / quickest, "x", at_most=1)
    if rig.settings.gpu:
        results.add("gpuio / the bus", rates["gpuio"] / rates["the bus"], "%")
        results.add("GPU memory beyond the tensors", taken_bytes / model.nbytes - 1, "%", at_most=1)


async def cold(rig: Rig, results: Results) -> None:
    resident: list[float] = []

    def chill() -> None:
        evict(model.path)
        resident.append(resident_share(model.path))

    with _Model(rig).written() as model, rig.blocking_context() as ctx:
        peers = [
            (name, model.loading(load, chill))
            for name, loaders in _loader_baselines.candidates(rig.settings.gpu, cold=True).items()
            for load in loaders
        ]
        fastest = await rig.fastest([trial for _, trial in peers])
        peer = next(f"{name}, the fastest peer" for name, trial in peers if trial is fastest)
        ours = {"gpuio, nvme://": model.ours(ctx, nvme), "gpuio, a path": model.ours(ctx)}
        trials = {name: model.loading(load, chill) for name, load in ours.items()}
        rates = await rig.medians({**trials, peer: fastest})
    for name, rate in rates.items():
        results.add(name, rate, "GB/s")
    share = rates["gpuio, nvme://"] / rates[peer]
    results.add("gpuio, nvme:// / the fastest", share, "x", at_least=1)
    results.add("still in memory before a cold read", max(resident), "%", at_most=0)


async def saving(rig: Rig, results: Results) -> None:
    with rig.blocking_context() as ctx:
        with _Model(rig).written() as model:
            tensors = model.ours(ctx)(model.path)
        host, captures = aligned(model.nbytes - model.nbytes % SHAPES[0][1] or SHAPES[0][1]), []
        host[:] = np.memmap(rig.path, np.uint8, "r", shape=host.size)

        async def ours() -> float:
            began = time.perf_counter()
            request = ctx.save(model.path, tensors, wait=False)
            request.captured.result()
            captures.append(time.perf_counter() - began)
            request.result()
            seconds = time.perf_counter() - began
            model.verify(model.ours(ctx, nvme)(model.path))
            delete(model.path)
            return model.nbytes / seconds

        async def other(nbytes: int, write: Callable[..., object], *arguments: object) -> float:
            seconds = await timed(lambda: write(*arguments))
            delete(model.path)
            return nbytes / seconds

        save_file = importlib.import_module("safetensors.torch").save_file
        disks = [
            functools.partial(other, host.size, plain_io, model.path, host, True, *s)
            for s in SHAPES
        ]
        peer = functools.partial(other, model.nbytes, save_file, tensors, model.path)
        rates = await rig.medians(
            {"gpuio": ours, "peer": peer, "disk": await rig.fastest(list(disks))}
        )
    captured_s, peer_s = statistics.median(captures[1:]), model.nbytes / rates["peer"]
    results.add("captured, the first time", captures[0], "ms")
    results.add("captured", captured_s, "ms")
    results.add("safetensors.save_file, not durable", peer_s, "ms")
    results.add("captured / that", captured_s / peer_s, "%", at_most=10)
    results.add("durable", rates["gpuio"], "GB/s")
    results.add("the disk's direct IO", rates["disk"], "GB/s")
    results.add("durable / that", rates["gpuio"] / rates["disk"], "%", at_least=85)


async def _best_settings(model: _Model) -> dict[str, Loader]:
    best = {}
    for name, loaders in _loader_baselines.candidates(model.rig.settings.gpu, cold=False).items():
        trials = [model.loading(load) for load in loaders]
        await trials[0]()  # which pays for what is done only once
        best[name] = loaders[trials.index(await model.rig.fastest(trials))]
    return best


def _first_calls(rig: Rig, peers: dict[str, Loader]) -> dict[str, tuple[float, float]]:
    """The median seconds, and the GPU memory that was taken, each in a process of its own."""
    forking = multiprocessing.get_context("forkserver")
    forking.set_forkserver_preload(["torch", "safetensors.torch"])
    loaders: dict[str, Loader | None] = {"gpuio": None, **peers}
    found: dict[str, list[tuple[float, int]]] = {name: [] for name in loaders}
    for _ in range(rig.settings.runs):
        for name, load in loaders.items():
            with ProcessPoolExecutor(1, forking) as pool:
                found[name].append(pool.submit(_first_call, rig.settings, load).result())
    return {name: tuple(np.median(runs, axis=0)) for name, runs in found.items()}


def _first_call(settings: Settings, load: Loader | None) -> tuple[float, int]:
    """The imports, and PyTorch's own start on the GPU, are not timed."""
    model, taken = _Model(Rig(settings)), [0]
    _loader_baselines.import_all(settings.gpu)
    free_bytes = model.torch.cuda.mem_get_info if settings.gpu else lambda: [0]
    model.torch.zeros(1, device=model.device)
    before = free_bytes()[0]

    def ours(path: str) -> Any:
        ctx = stack.enter_context(model.rig.blocking_context())
        tensors = model.ours(ctx)(path)
        taken[0] = before - free_bytes()[0]  # nothing was freed meanwhile, so this is the peak
        return tensors

    with contextlib.ExitStack() as stack:
        return model.seconds_of(load or ours), taken[0]
