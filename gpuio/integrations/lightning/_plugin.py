"""`CheckpointIO`: saves, loads and removes the files of a Lightning `Trainer`."""

import collections
import contextlib
import functools
import io
import os
import re
import secrets
import shutil
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import plugins

import gpuio
from gpuio.integrations._folder_mirror import is_uri
from gpuio.integrations._shared_context import context_or_shared, retrieved
from gpuio.integrations.lightning._file_system import GpuioFileSystem, is_there, read_whole
from gpuio.integrations.lightning._step_queue import StepQueue

MAX_SAVES_IN_FLIGHT = 2
"""`ModelCheckpoint` makes two at once: one of the best checkpoints, and the last."""
_PLAIN_VALUES = {type(None), bool, int, float, str, bytes}
_PLAIN_VALUES |= {torch.Tensor, torch.nn.Parameter, torch.dtype, torch.device, torch.Size}
_TORCH_SUFFIXES = (".ckpt", ".pt", ".pth")
_REGION = re.compile(r"mem://localhost/[^/?]+")


class CheckpointIO(plugins.CheckpointIO):
    """Saves a `Trainer`'s checkpoints in the background, as ordinary `.ckpt` files.

    Lightning and `torch.load` open them without gpuio. Each appears whole and durable, or not at
    all. To open one yourself during training, first call `wait`. The plugin is tested with 2.6 of
    the package `lightning`, and is not for `pytorch_lightning`. The FSDP and DeepSpeed strategies
    write their own files.

    - **A save during training** returns once the tensors are copied. It first waits for a save to
      the same path, or if two are in flight. If the checkpoint holds objects, such as a
      `Namespace`, `torch.save` makes the file in host memory while training waits.
    - **Some saves wait until they are durable:** those after training, for SLURM's requeue, and
      with a logger that uploads each checkpoint, as `log_model` of W&B and MLflow does.
    - **An old checkpoint is removed,** or the link `last.ckpt` is moved, only once the save before
      that is durable. If the save fails, this is skipped.
    - **A failure** is logged at once, and raised by the next save, by `wait` or at the end.
    - **The end of training** waits for the saves, even after an exception. At a normal end with a
      `ModelCheckpoint`, every rank does.

    Importing the module wraps five methods of `ModelCheckpoint`, which would otherwise take a file
    in flight for a missing one. They act only in a trainer that has this plugin. If a release lacks
    one, or its parameters differ, the import raises `UnavailableError`.

    Lightning lists folders, and opens the file for `load_from_checkpoint`, by fsspec. So the module
    registers a read-only file system for each of `mem`, `nvme`, `rdma`, `s3`, `gs` and `az` that
    has none installed. It uses the latest plugin's context. Keep the loggers' folders local.
    Lightning appends names to `dirpath`, so that cannot have a query.

    A region cannot grow, so on `mem://localhost/` a checkpoint that replaces another is first saved
    under a second name. Another process may briefly find the first name missing or incomplete.

    Args:
        context: A blocking context. The default is one that the adapters share, which takes its
            options from the variables `GPUIO_<NAME>`. A strategy that spawns processes cannot pass
            a context to them.
    """

    def __init__(self, context: gpuio.BlockingContext | None = None) -> None:
        super().__init__()
        self._given_context = context and context_or_shared(context)
        GpuioFileSystem.context = context
        self._queue: StepQueue | None = None
        self._queue_pid = 0
        self.in_background = True
        """Whether a save returns before it is durable. Training sets it, until `teardown`."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_queue": None}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        """Begin a save, and return once `checkpoint` and its tensors may change again."""
        if storage_options is not None:
            raise TypeError("gpuio takes no storage_options: give CheckpointIO a context instead")
        path = _source_of(path)
        self._steps.wait(path)
        self._steps.wait_for_saves(MAX_SAVES_IN_FLIGHT - 1)
        self._steps.add_save(path, self._begin_save(checkpoint, path))
        # Lightning has SLURM requeue the job as soon as it has saved such a file.
        if not self.in_background or os.path.basename(path).startswith("hpc_ckpt_"):
            self._steps.wait()
        self._steps.raise_failure()

    def load_checkpoint(
        self,
        path: str | os.PathLike[str],
        map_location: Any = None,
        weights_only: bool | None = None,
    ) -> Any:
        """Load a checkpoint, by default to the host. `torch.load` takes any that holds objects."""
        self.wait()
        path = _source_of(path)
        if map_location is None:
            with contextlib.suppress(gpuio.FormatError):
                return self._ctx.load(path, framework="torch", device="cpu")
        file = read_whole(self._ctx, path) if is_uri(path) else path
        return torch.load(file, map_location=map_location or "cpu", weights_only=weights_only)

    def remove_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Remove a file once the save before this call is durable. Keep it if that save fails."""
        path = _source_of(path)
        self._after_save(path, functools.partial(self._remove, path))

    def link_checkpoint(self, path: str | os.PathLike[str], link: str | os.PathLike[str]) -> None:
        """Point a local symlink at a checkpoint once that is durable."""
        link = _source_of(link)
        self._after_save(link, functools.partial(_point_link, _source_of(path), link))

    def wait(self, path: str | os.PathLike[str] | None = None) -> None:
        """Wait for the work in flight on one path, or for all of it, and raise any failure."""
        self._steps.wait(None if path is None else _source_of(path))
        self._steps.raise_failure()

    def teardown(self) -> None:
        """Wait as `wait` does. Later saves wait too, until training starts again."""
        self.in_background = False
        self.wait()

    @property
    def _ctx(self) -> gpuio.BlockingContext:
        return context_or_shared(self._given_context)

    @property
    def _steps(self) -> StepQueue:
        if not self._queue or self._queue_pid != os.getpid():  # A fork does not copy its thread.
            self._queue, self._queue_pid = StepQueue(), os.getpid()
        return self._queue

    def _after_save(self, path: str, step: Callable[[], object]) -> None:
        self._steps.add_after_save(path, step)
        if not self.in_background:
            self.wait()

    def _begin_save(self, checkpoint: dict[str, Any], path: str) -> Callable[[], object]:
        """Capture a checkpoint, and return a function that finishes its save."""
        ctx, is_region = self._ctx, bool(_REGION.fullmatch(path))
        if not is_uri(path) or path.startswith(("nvme://", "rdma://")):
            ctx.mkdir(os.path.dirname(path), parents=True, exist_ok=True)
        # A save would follow a link to another checkpoint, and a region cannot change its size.
        if not (os.path.islink(path) or (is_region and is_there(ctx, path))):
            return self._write(checkpoint, path).result
        writing = self._write(checkpoint, beside := _name_beside(path))

        def finish() -> None:
            writing.result()
            if is_region:  # There is no rename. One of the two names always has a whole checkpoint.
                ctx.remove(path)
                ctx.write(path, ctx.map(beside))
                ctx.remove(beside)
            else:
                ctx.rename(beside, path)

        return finish

    def _write(self, checkpoint: dict[str, Any], path: str) -> gpuio.Request[int]:
        request: gpuio.Request[int] | None = None
        if path.endswith(_TORCH_SUFFIXES) and _is_plain(checkpoint):
            # gpuio refuses a few kinds of tensors, and state that is nested very deeply.
            with contextlib.suppress(TypeError, ValueError):
                request = _captured(self._ctx.save(path, checkpoint, wait=False))
        if request is None:
            torch.save(checkpoint, file := io.BytesIO())
            durable = not path.startswith("mem://")
            request = self._ctx.write(path, file.getbuffer(), durable=durable, wait=False)
        retrieved(request)  # The queue reports a failure.
        return request

    def _remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._ctx.remove(path)


def _captured(saving: gpuio.Saving) -> gpuio.Saving:
    try:
        saving.captured.exception()
    except BaseException:  # After Ctrl-C the tensors may change, and the file would be a mixture.
        saving.cancel()
        raise
    return saving


def _source_of(path: str | os.PathLike[str]) -> str:
    """Return a URI as it is, and a local path as an absolute one."""
    text = os.fspath(path).removeprefix("file://")
    return text if is_uri(text) else os.path.join(os.getcwd(), os.path.expanduser(text))


def _name_beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".new-{secrets.token_hex(8)}.ckpt")


def _point_link(path: str, link: str) -> None:
    if os.path.exists(path) and os.path.abspath(path) != os.path.abspath(link):
        beside = _name_beside(link)
        try:
            try:
                os.symlink(os.path.relpath(path, os.path.dirname(link)), beside)
            except OSError:  # Where a file system has no symlinks, Lightning copies too.
                shutil.copy(path, beside)
                with open(beside, "rb") as file:
                    os.fsync(file.fileno())
            os.replace(beside, link)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(beside)


def _is_plain(checkpoint: Any) -> bool:
    """Return whether `Context.save` keeps the exact type of every value, as `torch.save` does."""
    values, seen = [checkpoint], set()
    while values:
        if (kind := type(value := values.pop())) in _PLAIN_VALUES or id(value) in seen:
            continue
        seen.add(id(value))
        if getattr(value, "__dict__", {}).keys() - {"_metadata"}:
            return False
        if kind in (dict, collections.OrderedDict, collections.Counter):
            values += [*value, *value.values()]
        elif kind in (list, tuple, set):
            values += value
        else:
            return False
    return True
