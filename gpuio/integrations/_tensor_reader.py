"""Reads a model's tensors ahead of a library that takes them one at a time, in bounded memory."""

import bisect
import collections
import concurrent.futures
import contextlib
import errno
import functools
import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

import gpuio
from gpuio.integrations._shared_context import retrieved

HOST = torch.device("cpu")
MAX_BATCHES, MAX_BATCH_TENSORS = 4, 4096
MAX_BEGIN_S, BEGIN_POLL_S = 0.01, 0.0005
SMALL_POOL_BYTES = 1 << 20
"""PyTorch's allocator keeps tensors of up to this size apart from the larger ones."""


class _ReadAheadBatch(NamedTuple):
    """Tensors that are being read. A load holds all its tensors, so they are freed together."""

    untaken: dict[str, tuple[gpuio.Loading, torch.Tensor]]
    nbytes: int


class TensorReader:
    """The tensors of some files. One thread calls `schedule`, then `take`, and then `close`.

    Each tensor is contiguous and has its own storage. Where two files have the same name, the
    later one counts.

    Args:
        reserve: Whether to get each batch's GPU memory from the driver in one call. That is
            quicker, and suits tensors that will be kept.
    """

    def __init__(
        self, ctx: gpuio.BlockingContext, files: Sequence[str], reserve: bool = False
    ) -> None:
        self._ctx, self._files, self._reserve = ctx, files, reserve
        inspections = [retrieved(ctx.inspect(file, wait=False)) for file in files]
        stats = [retrieved(ctx.stat(file, wait=False)) for file in files]
        self.contents: list[gpuio.Contents] = [each.result() for each in inspections]
        """What each file holds."""
        self._stats = [each.result() for each in stats]
        self.tensors: dict[str, gpuio.TensorInfo] = {}
        self._file_of: dict[str, str] = {}
        for file, contents in zip(files, self.contents, strict=True):
            self.tensors.update(contents.tensors)
            self._file_of.update(dict.fromkeys(contents.tensors, file))
        self._waiting = collections.OrderedDict[str, torch.device]()
        """The device of each scheduled tensor whose read has not begun, in their order."""
        self._batches: list[_ReadAheadBatch] = []
        self._max_bytes = 0

    def schedule(self, devices: Mapping[str, torch.device], max_bytes: int) -> None:
        """Start to read these tensors in their order, and drop any others that were scheduled.

        At most `max_bytes` are read ahead. A larger tensor is read when it is taken.
        """
        self._waiting, self._max_bytes = collections.OrderedDict(devices), max_bytes
        unwanted = self._loadings()
        for batch in self._batches:
            for name in list(batch.untaken):
                if self._waiting.pop(name, None) is None:
                    del batch.untaken[name]
        unwanted -= self._loadings()
        for loading in unwanted:
            loading.cancel()
        concurrent.futures.wait(unwanted)
        unwanted.clear()
        self._read_ahead()

    @property
    def is_reading_all(self) -> bool:
        """Whether every tensor of the files has been read ahead, or is being read."""
        return sum(len(batch.untaken) for batch in self._batches) == len(self.tensors)

    def wait_until_begun(self) -> None:
        """Wait briefly for the first bytes to move.

        A load needs the GIL many times until then, and seldom afterwards. Beside a thread that
        runs Python, those first steps would take several times as long.
        """
        loadings, limit = self._loadings(), time.monotonic() + MAX_BEGIN_S
        while loadings and time.monotonic() < limit:
            if any(loading.transferred or loading.done() for loading in loadings):
                return
            time.sleep(BEGIN_POLL_S)

    def take(self, name: str) -> torch.Tensor:
        """Wait for a tensor and return it. One that is not scheduled is read to the host."""
        self._read_ahead()  # By now the caller has dropped the last tensor, if it ever will.
        batch = next((each for each in self._batches if name in each.untaken), None)
        batch = batch or self._start({name: self._waiting.pop(name, HOST)})
        loading, tensor = batch.untaken[name]
        if loading.done():
            loading.result()
        else:
            loading.promote("normal")
            loading.ready(name).result()
        del batch.untaken[name]
        return tensor

    def check_unchanged(self) -> None:
        """Raise ESTALE if a file was replaced, since its tensors may then be of two versions."""
        stats = [retrieved(self._ctx.stat(file, wait=False)) for file in self._files]
        for file, before, after in zip(self._files, self._stats, stats, strict=True):
            if after.result() != before:
                problem = "The file changed while the model was loading"
                raise OSError(errno.ESTALE, problem, gpuio.masked(file))

    def close(self) -> None:
        """Stop the reads whose tensors were not taken, and wait until they have ended."""
        self.schedule({}, 0)

    def _loadings(self) -> set[Any]:
        return {loading for batch in self._batches for loading, _ in batch.untaken.values()}

    def _read_ahead(self) -> None:
        self._batches = [batch for batch in self._batches if batch.untaken]
        while self._waiting and len(self._batches) < MAX_BATCHES and (names := self._next_names()):
            self._start({name: self._waiting.pop(name) for name in names})

    def _next_names(self) -> list[str]:
        """Return the next batch, or no names if there is no room for it yet.

        A batch has up to half the limit, so that one is read while another is used. But if all
        the rest fits, it is one batch.
        """
        room = self._max_bytes - sum(batch.nbytes for batch in self._batches)
        limit = max(self._max_bytes // 2, self.tensors[next(iter(self._waiting))].nbytes)
        if limit > room:
            return []
        names = list(itertools.islice(self._waiting, MAX_BATCH_TENSORS))
        ends = list(itertools.accumulate(self.tensors[name].nbytes for name in names))
        is_the_rest = len(names) == len(self._waiting) and ends[-1] <= room
        return names if is_the_rest else names[: bisect.bisect_right(ends, limit)]

    def _start(self, devices: Mapping[str, torch.device]) -> _ReadAheadBatch:
        """Allocate here, since gpuio's thread would wait for the GIL again after each tensor."""
        if self._reserve:
            self._reserve_memory(devices)
        tensors_of = collections.defaultdict[str, dict[str, torch.Tensor]](dict)
        for name, device in devices.items():
            info = self.tensors[name]
            tensor = torch.empty(info.shape, dtype=torch_dtype(info), device=device)
            tensors_of[self._file_of[name]][name] = tensor
        # A later batch must not slow the one that is needed first. `take` promotes it.
        priority = "background" if self._batches else "normal"
        batch = _ReadAheadBatch({}, sum(self.tensors[name].nbytes for name in devices))
        self._batches.append(batch)
        for file, tensors in tensors_of.items():
            loading = retrieved(
                self._ctx.load(file, names=[*tensors], into=tensors, priority=priority, wait=False)
            )
            batch.untaken.update({name: (loading, tensor) for name, tensor in tensors.items()})
        return batch

    def _reserve_memory(self, devices: Mapping[str, torch.device]) -> None:
        """Leave one free block in PyTorch's cache, from which it will cut the large tensors."""
        needed = collections.Counter[torch.device]()
        for name, device in devices.items():
            if device != HOST and (nbytes := self.tensors[name].nbytes) > SMALL_POOL_BYTES:
                needed[device] += nbytes + -nbytes % 512
        for device, nbytes in needed.items():
            if (
                torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
                < nbytes // 2
            ):
                with contextlib.suppress(torch.OutOfMemoryError):
                    torch.empty(nbytes, dtype=torch.uint8, device=device)


def torch_dtype(info: gpuio.TensorInfo) -> torch.dtype:
    """Return a tensor's dtype. If PyTorch lacks it, that is uint8, and the load will name it."""
    name = "float4_e2m1fn_x2" if info.packed == "F4" else _name_of(info.dtype)
    return getattr(torch, name, torch.uint8)


@functools.cache
def _name_of(dtype: Any) -> str:
    return str(dtype.name)  # NumPy takes microseconds for this.


def readable_device(device: Any) -> torch.device:
    """Return the device if gpuio can read to it, and otherwise the host."""
    device = torch.device(device) if device != "disk" else HOST
    return device if device.type == "cuda" else HOST
