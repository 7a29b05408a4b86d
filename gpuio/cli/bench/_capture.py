"""The benchmark of how long a save keeps training waiting: until its tensors may change again."""

import asyncio
import contextlib
import functools
import importlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gpuio
from gpuio.cli.bench._direct_io import delete_and_sync
from gpuio.cli.bench._fixture import (
    BenchFixture,
    GiB,
    MiB,
    Stopwatch,
    Trial,
    WrongBytesError,
    timed,
)
from gpuio.cli.bench._load_generator import add_urgent_latency
from gpuio.cli.bench._model_file import pattern_tensor
from gpuio.cli.bench._report import RowResults
from gpuio.cli.bench._trials import bus_if_gpu

TENSORS, TENSOR_BYTES = 120, 16 * MiB


class _TrainingState:
    """Tensors that change after each capture, so that a late or a stale copy is noticed."""

    def __init__(self, fixture: BenchFixture, count: int) -> None:
        self._torch: Any = importlib.import_module("torch")
        self.device = "cuda:0" if fixture.settings.gpu else "cpu"
        self.nbytes = count * TENSOR_BYTES
        self._words = {
            f"layers.{number}.weight": pattern_tensor(
                self._torch, start, start + TENSOR_BYTES, self.device
            )
            for number, start in enumerate(range(0, self.nbytes, TENSOR_BYTES))
        }
        self.tensors = {name: w.view(self._torch.bfloat16) for name, w in self._words.items()}

    def step(self) -> None:
        """Add one to every word, the last tensor first, as a copy would reach that one last."""
        for words in reversed(self._words.values()):
            words.add_(1)
        self.synchronize()

    def synchronize(self) -> None:
        if self.device != "cpu":
            self._torch.cuda.synchronize()

    def verify(self, saved: dict[str, Any]) -> None:
        """Raise WrongBytesError unless `saved` is the state from before the last step."""
        torch = self._torch
        if saved.keys() != self._words.keys() or not all(
            torch.equal(saved[name].to(self.device).view(torch.int64) + 1, words)
            for name, words in self._words.items()
        ):
            raise WrongBytesError("the tensors that were saved are not those of the call")


async def time_until_captured(
    save: Callable[[], gpuio.Saving], stopwatch: Stopwatch = timed
) -> float:
    """Return the seconds until a save is captured. Then cancel it, so as not to await the disk."""
    seconds, saving = await _capture(save, stopwatch)
    ended = asyncio.Event()
    saving.add_done_callback(lambda _: ended.set())
    saving.cancel()
    await ended.wait()
    return seconds


async def _capture(
    save: Callable[[], gpuio.Saving], stopwatch: Stopwatch
) -> tuple[float, gpuio.Saving]:
    savings: list[gpuio.Saving] = []

    def work() -> Any:
        savings.append(save())
        return savings[0].captured

    return await stopwatch(work), savings[0]


async def save_until_captured(fixture: BenchFixture, results: RowResults) -> None:
    """Time a repeated save of 120 tensors of 16 MiB, until they may change again.

    The peer is PyTorch's `dcp.async_save`, which keeps its pinned staging. It runs with
    `BlockingAsyncStager`, and with a stager that queues every copy and waits once. The tensors
    change after each capture, so a late copy fails the row.
    """
    state = _TrainingState(fixture, results.scale(fixture, TENSORS, "tensors", 2 * GiB))
    path = str(fixture.settings.folder / "checkpoint.safetensors")

    async def until_captured() -> float:
        seconds, saving = await _capture(save, timed)
        state.step()
        await saving
        state.verify(await ctx.load(path, framework="torch"))
        delete_and_sync(path)
        return state.nbytes / seconds

    async def cancelled_once_captured(stopwatch: Stopwatch = timed) -> float:
        seconds = await time_until_captured(save, stopwatch)
        with contextlib.suppress(FileNotFoundError):
            delete_and_sync(path)
        return state.nbytes / seconds

    async with gpuio.Context(device=state.device) as ctx:
        save = functools.partial(ctx.save, path, state.tensors)
        with _async_save_trials(fixture, state) as peers:
            bus = bus_if_gpu(fixture, to_gpu=False)
            rates = await fixture.median_rates({"captured": until_captured, **peers, **bus})
        for name, rate in rates.items():
            results.add(name, state.nbytes / rate, "ms")
        fastest = max(rates[name] for name in peers)
        results.add("captured / the quickest", fastest / rates["captured"], "x", at_most=1)
        await add_urgent_latency(fixture, results, ctx, "until captured", cancelled_once_captured)


@contextlib.contextmanager
def _async_save_trials(fixture: BenchFixture, state: _TrainingState) -> Iterator[dict[str, Trial]]:
    """Yield a trial of `async_save` for each way to stage into pinned memory that is kept.

    Writing is no part of the time. So the writer waits until that is taken, which leaves the GIL to
    the caller, and then hands over the staged tensors in place of writing them.
    """
    torch: Any = importlib.import_module("torch")
    dcp: Any = importlib.import_module("torch.distributed.checkpoint")
    staging: Any = importlib.import_module("torch.distributed.checkpoint.staging")
    staged: dict[str, Any] = {}
    may_write = threading.Event()

    class StagedTensorsWriter(dcp.FileSystemWriter):  # type: ignore[misc]
        def storage_meta(self) -> Any:
            may_write.wait()
            return super().storage_meta()

        def write_data(self, plan: Any, planner: Any) -> Any:
            staged.update(planner.state_dict)
            (written := torch.futures.Future()).set_result([])
            return written

        def finish(self, metadata: Any, results: Any) -> None:
            pass

    class NonBlockingStager(staging.BlockingAsyncStager):  # type: ignore[misc]
        """Queues every copy and waits once. So does DefaultStager, but in 2.11 it keeps nothing."""

        should_synchronize_after_execute = True

        def stage(self, state_dict: dict[str, Any]) -> Any:
            for name, tensor in state_dict.items():
                self.state_dict_cache[name].copy_(tensor, non_blocking=True)
            return self.state_dict_cache

        def synchronize_staging(self) -> None:
            state.synchronize()

    def trial(stager: Any) -> Trial:
        async def run() -> float:
            writer, uploads = StagedTensorsWriter(fixture.settings.folder / "dcp"), []
            options = {"storage_writer": writer, "async_stager": stager, "no_dist": True}
            may_write.clear()
            try:
                seconds = await timed(
                    lambda: uploads.append(dcp.async_save(state.tensors, **options))
                )
            finally:
                may_write.set()
            state.step()
            uploads[0].result()
            state.verify(staged)
            staged.clear()
            return state.nbytes / seconds

        return run

    pinned = {
        name: torch.empty_like(tensor, device="cpu", pin_memory=fixture.settings.gpu)
        for name, tensor in state.tensors.items()
    }
    stagers = {
        "async_save, BlockingAsyncStager": staging.BlockingAsyncStager(True),
        "async_save, non-blocking copies": NonBlockingStager(True),
    }
    for stager in stagers.values():
        stager.state_dict_cache = pinned
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        yield {name: trial(stager) for name, stager in stagers.items()}
