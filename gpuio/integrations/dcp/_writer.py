"""The storage writer of `dcp.save` and `dcp.async_save`.

A save never writes over a file that a `.metadata` names. It writes new data files, replaces
`.metadata` once all are durable, and only then removes the old ones. So whatever fails, the folder
holds one whole checkpoint, or none.
"""

import errno
import io
import itertools
import logging
import os
import pickle
import re
import threading
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import WriteResult

import gpuio
from gpuio.integrations.dcp import _staging
from gpuio.integrations.dcp._markers import CoordinatorMarkers
from gpuio.integrations.dcp._storage import (
    METADATA,
    CheckpointFolder,
    check_dense,
    completed,
    is_plain,
)

FORMAT_VERSION = "1.0.0"
"""The version of PyTorch's format that this writes."""
MAX_COPIED_BYTES = 1 << 30
"""A rank starts another file once it holds so many bytes that were made just for the save."""

_DATA_FILE = re.compile(r"__\d+_\d+(\.[0-9a-f]+)?\.distcp")
_RANK_METADATA = re.compile(r"__\d+\.metadata")
_PLANNER_HOOKS = "resolve_data", "lookup_object", "transform_object"

_log = logging.getLogger("gpuio")
_publishing_locks: dict[int, threading.Lock] = {}
"""A process's saves publish one at a time, so that an earlier one cannot land on a later one. The
key is the process id, since a forked child may inherit its parent's lock held."""


class StorageWriter(CheckpointFolder, dcp.StorageWriter, AsyncStager):
    """Writes a distributed checkpoint durably, and either whole or not at all.

    `StorageReader` and PyTorch's `FileSystemReader` read it. It needs PyTorch 2.11 or later. A
    writer serves one save at a time, and PyTorch raises any rank's error on every rank, in a
    `CheckpointException`.

    Each rank writes one file, straight from its tensors, with a name such as `__0_0.<hex>.distcp`.
    Once all are durable, the coordinator writes `.metadata`. A checkpoint that the folder holds
    stays loadable until then, so the folder needs room for both. The old files, and those that
    failed saves have left, are removed last, so those take room until a save succeeds. A load that
    is under way then fails, or gives the old checkpoint.

    If two saves to a folder overlap, even from different jobs, the earlier one fails if the later
    one finishes first, unless it is already replacing `.metadata`. Either way the folder keeps one
    whole checkpoint. For this a save has small files named `.save-*` there while it runs. A save
    that is killed as it replaces `.metadata` cannot be told from a slow one, so its data files stay
    until a save at least an hour later.

    `dcp.async_save` returns once the state is copied to the host. This writer makes that copy,
    unless you give another `async_stager`. The state may differ from one save to the next, and
    saves to different folders may overlap. `AsyncCheckpointerType.PROCESS` works without `context`.

    - It has no thread count, extensions or other options of `FileSystemWriter`. It refuses
      `use_collectives=False`, with which a failure could leave the parts of different saves.
    - A planner that overrides `resolve_data`, `lookup_object` or `transform_object` may make
      copies. So a rank then writes a file for each GiB.
    - PyTorch serializes tensor subclasses and rare dtypes, such as complex128, through the host. A
      sparse tensor is a `TypeError`.

    Args:
        uri: The checkpoint's folder: a path, or on `nvme://`, `rdma://` or a bucket. It is made if
            it is missing. A `mem://` region is no folder.
        context: A blocking context to write with. The default is one that the process shares, which
            takes its options from the variables `GPUIO_<NAME>`.
        overwrite: Whether to replace a checkpoint that the folder holds. If not, that is a
            `FileExistsError`.
        pin_memory: Whether `dcp.async_save` copies GPU tensors to pinned memory. PyTorch rounds
            each up to a power of two, and keeps it for the next save with any writer, so the first
            save takes longer. Otherwise each copy is slower, and is freed after its save.

    Example:
        <!-- needs: frameworks -->
        ```python
        import torch
        import torch.distributed.checkpoint as dcp
        from gpuio.integrations.dcp import StorageWriter

        saving = dcp.async_save({"w": torch.ones(4)}, storage_writer=StorageWriter("step-100"))
        saving.result()  # The checkpoint is durable.
        ```
    """

    def __init__(
        self,
        uri: str | os.PathLike[str],
        *,
        context: gpuio.BlockingContext | None = None,
        overwrite: bool = True,
        pin_memory: bool = True,
    ) -> None:
        super().__init__(uri, context)
        self._overwrite, self._pin_memory = overwrite, pin_memory
        self._rank = 0
        self._older_files: list[str] = []
        """On the coordinator, the files that earlier saves have left in the folder."""
        self._own_files: list[str] = []
        self._markers: CoordinatorMarkers | None = None
        self.reset()

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._uri, self.save_id = checkpoint_id or self._uri, str(uuid.uuid4())

    def storage_meta(self) -> Any:
        return StorageMeta(checkpoint_id=self.checkpoint_id, save_id=self.save_id)

    def stage(self, state_dict: dict[str, Any]) -> Mapping[str, Any]:
        """Start to copy the state to the host, and return the copy. `dcp.async_save` calls this."""
        return _staging.stage(state_dict, self._pin_memory)

    def synchronize_staging(self) -> None:
        """Wait until the state may change. `dcp.async_save` calls this last."""
        _staging.wait_until_staged()

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ValueError(
                "gpuio's StorageWriter does not take use_collectives=False: each rank would "
                "publish its own part, and a failure could leave the parts of different saves"
            )
        self._rank = kwargs["rank"]

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """Note what the folder holds. The plans stay as they are, as a planner may cache them."""
        self._context.mkdir(self._uri, parents=True, exist_ok=True)
        names = self._context.list(self._uri)
        of_ranks = list(filter(_RANK_METADATA.fullmatch, names))
        if not self._overwrite and (METADATA in names or of_ranks):
            raise FileExistsError(
                errno.EEXIST, "It holds a checkpoint, and overwrite is false", self.checkpoint_id
            )
        self._older_files = [*of_ranks, *filter(_DATA_FILE.fullmatch, names)]
        self._markers = CoordinatorMarkers(self._context, self._uri, names)
        return plans

    def write_data(self, plan: Any, planner: Any) -> Any:
        """Write this rank's items durably, to files whose names no other save has or will have.

        So a load that has read an older `.metadata` fails, and does not read the newer tensors.
        Each rank makes up its own names, since a planner may cache the coordinator's plans.
        """
        results: list[Any] = []
        self._own_files = []
        self._context.mkdir(self._uri, parents=True, exist_ok=True)  # Each node may have its own.
        tag, files = uuid.uuid4().hex[:16], _contents_of_files(plan.items, planner)
        for number in itertools.count():
            name = f"__{self._rank}_{number}.{tag}.distcp"
            if not (written := self._write_file(name, next(files, []))):
                return completed(results)
            results += written
            self._own_files.append(name)

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        """Publish the checkpoint, and remove the one that it replaces."""
        metadata.storage_data = {each.index: each.storage_data for part in results for each in part}
        metadata.storage_meta, metadata.version = self.storage_meta(), FORMAT_VERSION
        content = pickle.dumps(metadata)
        in_use = {info.relative_path for info in metadata.storage_data.values()}
        assert self._markers
        lock = _publishing_locks.setdefault(os.getpid(), threading.Lock())
        with lock, self._markers.publishing(self._context, in_use) as of_other_saves:
            # Only this rank's files can be looked for, as each node may have a folder of its own.
            for name in self._own_files:
                self._context.stat(self._file(name))
            self._context.write(self._file(METADATA), content, durable=True)
        self._remove(sorted(set(self._older_files) - in_use - of_other_saves))

    def _write_file(self, name: str, contents: list[tuple[Any, Any]]) -> list[Any]:
        """Write items, each with its tensor or its bytes, as one file. With none, write nothing."""
        if not contents:
            return []
        file = gpuio.Concatenation([data for _, data in contents])
        self._context.save(self._file(name), file, capture=False)
        return [
            WriteResult(item.index, nbytes, _StorageInfo(name, offset, nbytes))
            for (item, _), (offset, nbytes) in zip(contents, file.ranges, strict=True)
        ]

    def _remove(self, names: list[str]) -> None:
        """The new checkpoint is whole by now, so a failure here does not fail the save."""
        for request in [self._context.remove(self._file(name), wait=False) for name in names]:
            if (error := request.exception()) and not isinstance(error, FileNotFoundError):
                _log.warning("A file of an older checkpoint could not be removed: %s", error)


def _contents_of_files(items: list[Any], planner: Any) -> Iterator[list[tuple[Any, Any]]]:
    """Yield the items of each file, with their data. That is one file, unless copies are many."""
    may_copy = any(
        getattr(type(planner), hook, None) is not getattr(dcp.DefaultSavePlanner, hook)
        for hook in _PLANNER_HOOKS
    )
    contents, copied_bytes = [], 0
    for item in items:
        data = _writable(item.index.fqn, planner.resolve_data(item))
        contents.append((item, data))
        if may_copy or isinstance(data, memoryview):
            copied_bytes += data.nbytes
        if copied_bytes >= MAX_COPIED_BYTES:
            yield contents
            contents, copied_bytes = [], 0
    yield contents


def _writable(name: str, data: Any) -> Any:
    """Return a planner's data as a plain tensor, or else as the bytes to store."""
    if isinstance(data, io.BytesIO):
        return memoryview(data.getvalue())
    if is_plain(data):
        return data.detach()
    check_dense(name, data)
    # Without a copy, a view would be saved with all of its storage.
    torch.save(data.detach().to("cpu", copy=True), stream := io.BytesIO())
    return stream.getbuffer()
