"""Benchmarks of `gpuio.integrations.dcp`, beside PyTorch's own classes, in one process."""

import contextlib
import functools
import importlib
import shutil
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpuio.cli.bench._direct_io import DIRECT_IO_SETTINGS, delete_and_sync, direct_io, sync_folder
from gpuio.cli.bench._fixture import BenchFixture, Trial, timed
from gpuio.cli.bench._llama import llama
from gpuio.cli.bench._model_file import pattern_tensor
from gpuio.cli.bench._report import RowResults
from gpuio.cli.bench._trials import bus_if_gpu
from gpuio.device import aligned_empty

STOCK_THREAD_COUNTS = 4, 16
"""The default, which is one thread, is slower than these."""


class _CheckpointedModel:
    """The tensors of the Llama-shaped model, and a folder for their checkpoint."""

    def __init__(self, fixture: BenchFixture) -> None:
        self._torch: Any = importlib.import_module("torch")
        self.dcp: Any = importlib.import_module("torch.distributed.checkpoint")
        self.adapter: Any = importlib.import_module("gpuio.integrations.dcp")
        self.folder = fixture.settings.folder / "distributed"
        self._fixture, self._model = fixture, llama(fixture)
        self.nbytes = self._model.nbytes
        self.tensors = {
            name: pattern_tensor(self._torch, stored.start, stored.end, self._model.device)
            .view(self._torch.bfloat16)
            .reshape(stored.shape)
            for name, stored in self._model.tensors.items()
        }
        self._synchronize()

    def clear(self) -> None:
        """Zero the tensors, the last one first, as a late copy would reach that one last."""
        for tensor in reversed(self.tensors.values()):
            tensor.zero_()
        self._synchronize()

    async def time_load(self, reader_class: Any) -> float:
        """Load the checkpoint into zeroed tensors, verify those, and return the rate."""
        self.clear()
        seconds = await self.time(
            lambda: self.dcp.load(self.tensors, storage_reader=reader_class(self.folder))
        )
        self._model.verify(self.tensors)
        return self.nbytes / seconds

    async def time(self, work: Callable[[], object]) -> float:
        """Return the seconds until the call has returned and the GPU is idle."""

        def until_idle() -> None:
            work()
            self._synchronize()

        return await timed(until_idle)

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        sync_folder(self.folder.parent)

    def _synchronize(self) -> None:
        if self._fixture.settings.gpu:
            self._torch.cuda.synchronize()


@contextlib.contextmanager
def _checkpointed(fixture: BenchFixture) -> Iterator[_CheckpointedModel]:
    model = _CheckpointedModel(fixture)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            yield model
    finally:
        model.delete()


async def load(fixture: BenchFixture, results: RowResults) -> None:
    """Load the model of `model-load` in place by `dcp.load`, from the page cache.

    PyTorch's own writer has made the checkpoint, and the peer is its own reader. There is one rank.

    Much of gpuio's time passes before the first byte moves: in PyTorch's planning and `.metadata`,
    in checking the arguments and in reading the headers. The rate of PyTorch's reader depends more
    on the host than gpuio's does.
    """
    with _checkpointed(fixture) as model:
        model.dcp.save(model.tensors, storage_writer=model.dcp.FileSystemWriter(model.folder))
        readers = {"gpuio": model.adapter.StorageReader, "stock": model.dcp.FileSystemReader}
        trials = {name: functools.partial(model.time_load, cls) for name, cls in readers.items()}
        rates = await fixture.median_rates({**trials, **bus_if_gpu(fixture)})
    for name, rate in rates.items():
        results.add(name, rate, "GB/s")
    results.add("gpuio / stock", rates["gpuio"] / rates["stock"], "x", at_least=20)


async def save(fixture: BenchFixture, results: RowResults) -> None:
    """Time `dcp.save` and `dcp.async_save` of that model: until they return, and until durable.

    The peer is PyTorch's own writer. For `dcp.save` it has the better of 4 and 16 threads, and for
    `dcp.async_save` it keeps its pinned staging. The ceiling is plain direct IO from threads, at
    the best of three depths.

    `dcp.async_save` writes only after its staging and PyTorch's planning, which counts for more on
    a quicker disk.
    """
    with _checkpointed(fixture) as model:
        dcp, held_s = model.dcp, list[float]()

        async def by_save(make_writer: Callable[[Any], Any], verifies: bool = False) -> float:
            seconds = await model.time(
                lambda: dcp.save(model.tensors, storage_writer=make_writer(model.folder))
            )
            if verifies:
                await model.time_load(model.adapter.StorageReader)
            model.delete()
            return model.nbytes / seconds

        async def by_async_save() -> float:
            started = time.perf_counter()
            seconds, saving = await _start_async_save(model, model.adapter.StorageWriter)
            held_s.append(seconds)
            model.clear()
            saving.result()
            seconds = time.perf_counter() - started
            await model.time_load(model.adapter.StorageReader)
            model.delete()
            return model.nbytes / seconds

        # The stock class is far behind and slow to run, so its best single run stands for it.
        stock_rates = [
            await by_save(functools.partial(dcp.FileSystemWriter, thread_count=count))
            for count in STOCK_THREAD_COUNTS
        ]
        # This goes first, or it would take and keep the pinned memory that gpuio's last save used.
        stock_staging = _stock_staging_trial(model, fixture.settings.gpu)
        await stock_staging()
        rates = await fixture.median_rates(
            {
                "save": functools.partial(by_save, model.adapter.StorageWriter, verifies=True),
                "async_save": by_async_save,
                "stock staging": stock_staging,
                "disk": await fixture.fastest(_disk_trials(fixture, model.nbytes)),
            }
        )
    results.add("the disk's direct IO", rates["disk"], "GB/s")
    for call in ("save", "async_save"):
        results.add(f"{call}: durable", rates[call], "GB/s")
        results.add(f"{call}: durable / the disk", rates[call] / rates["disk"], "%", at_least=90)
    held = {
        "save": (model.nbytes / rates["save"], model.nbytes / max(stock_rates)),
        "async_save": (statistics.median(held_s[1:]), model.nbytes / rates["stock staging"]),
    }
    for call, (ours_s, stock_s) in held.items():
        results.add(f"{call}: training is held", ours_s, "ms")
        results.add(f"{call}: held by the stock class", stock_s, "ms")
        results.add(f"{call}: held / that", ours_s / stock_s, "x", at_most=1)
    results.add("async_save: held, the first time", held_s[0], "ms")


async def _start_async_save(
    model: _CheckpointedModel, make_writer: Callable[[Any], Any]
) -> tuple[float, Any]:
    """Return how long the call has held its caller, and the save's future."""
    savings: list[Any] = []
    seconds = await model.time(
        lambda: savings.append(
            model.dcp.async_save(model.tensors, storage_writer=make_writer(model.folder))
        )
    )
    return seconds, savings[0]


def _stock_staging_trial(model: _CheckpointedModel, has_gpu: bool) -> Trial:
    """Make a trial of the call of `async_save`, with a stock writer that keeps pinned staging.

    Its writing would come after the time is taken, and so is left out.
    """
    futures: Any = importlib.import_module("torch.futures")

    class StagingOnlyWriter(model.dcp.FileSystemWriter):  # type: ignore[misc,name-defined]
        def write_data(self, plan: Any, planner: Any) -> Any:
            (written := futures.Future()).set_result([])
            return written

    writer = StagingOnlyWriter(model.folder, cache_staged_state_dict=has_gpu)

    async def trial() -> float:
        seconds, saving = await _start_async_save(model, lambda _: writer)
        saving.result()
        model.delete()
        return model.nbytes / seconds

    return trial


def _disk_trials(fixture: BenchFixture, nbytes: int) -> list[Trial]:
    """Make a trial of a durable write of about so many bytes, for each setting of direct IO."""
    path, block_bytes = str(fixture.settings.folder / "direct"), DIRECT_IO_SETTINGS[0][1]
    host = aligned_empty(max(nbytes // block_bytes, 1) * block_bytes)
    host[:] = np.memmap(fixture.path, np.uint8, "r", shape=host.size)

    async def trial(threads: int, call_bytes: int) -> float:
        seconds = await timed(lambda: direct_io(path, host, True, threads, call_bytes))
        delete_and_sync(path)
        return float(host.size / seconds)

    return [functools.partial(trial, *settings) for settings in DIRECT_IO_SETTINGS]
