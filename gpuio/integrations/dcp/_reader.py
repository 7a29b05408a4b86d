"""The storage reader of `dcp.load`."""

import functools
import io
import os
import uuid
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ExtensionRegistry
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.planner import LoadItemType

import gpuio
from gpuio.integrations.dcp._pickles import harmless, load_item, load_metadata
from gpuio.integrations.dcp._storage import (
    METADATA,
    CheckpointFolder,
    check_dense,
    completed,
    is_plain,
    is_plain_dtype,
    memory_key,
)


class _FailedMetadata:
    """Stands for metadata that could not be read. Any use of it raises the cause."""

    def __init__(self, cause: Exception) -> None:
        self._cause = cause

    def __getattr__(self, name: str) -> NoReturn:
        raise self._cause


class StorageReader(CheckpointFolder, dcp.StorageReader):
    """Reads a distributed checkpoint straight into its tensors, and only this rank's part of it.

    A rank reads `.metadata`, its own part of each tensor, and up to 5 KiB of each shard's headers.
    The part may be along any axes, and its destination may have any strides and another dtype. Of
    tied weights only the last is read. A planner that overrides `commit_tensor` gets its tensors
    one at a time, which is slower.

    It reads what `StorageWriter` writes, and what PyTorch's `FileSystemWriter` does with any
    `thread_count`, `single_file_per_rank` or `use_collectives`. A shard with an extension, a rare
    dtype or a tensor subclass is read whole, through the host, and PyTorch decodes it. As in
    PyTorch, the tensors' checksums are not verified.

    These are a `FormatError`: a file that is cut short or damaged, a name that leads out of the
    folder, an extension that is not in `extensions`, and `SerializationFormat.SAFETENSORS`, which
    PyTorch's `FileSystemReader` cannot read back either.

    `.metadata` and every value that is no tensor are pickles. PyTorch's reader runs whatever they
    name. This one runs nothing, and raises a `FormatError` for any global that is not allowed.
    `.metadata` may hold PyTorch's metadata classes, dtypes and paths. A value may hold what
    `torch.load(weights_only=True)` or `Context.load` reads, and its tensors come to the host.
    `torch.serialization.add_safe_globals` allows more in both.

    Args:
        uri: The checkpoint's folder, as for `StorageWriter`, or on `https://` or `hf://`.
        context: As for `StorageWriter`.
        weights_only: Whether the checkpoint's pickles may name only allowed globals. Pass False for
            a planner that stores values in a format of its own. A checkpoint can then run any code.
        extensions: PyTorch's `ExtensionRegistry`, if the checkpoint was written with an extension
            of your own. The default knows Zstandard.

    Example:
        <!-- needs: frameworks -->
        ```python
        import torch
        import torch.distributed.checkpoint as dcp
        from gpuio.integrations.dcp import StorageReader

        dcp.save({"w": torch.ones(4)}, checkpoint_id="step-100")
        dcp.load(state := {"w": torch.zeros(4)}, storage_reader=StorageReader("step-100"))
        assert state["w"].all()
        ```
    """

    def __init__(
        self,
        uri: str | os.PathLike[str],
        *,
        context: gpuio.BlockingContext | None = None,
        weights_only: bool = True,
        extensions: Any = None,
    ) -> None:
        super().__init__(uri, context)
        self._weights_only, self._extensions = weights_only, extensions or ExtensionRegistry()
        self.reset()

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._uri, self.load_id = checkpoint_id or self._uri, str(uuid.uuid4())
        self._metadata: Any = None
        self._infos: dict[Any, Any] = {}
        """The record of where each item lies."""
        self._failure: Exception | None = None
        """Why the last call of `read_metadata` could not read `.metadata`."""
        self._sources: dict[str, str] = {}
        """The source of each data file, by the name that the metadata has for it."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        """Return the `Metadata`. With `rank=`, it is that which one rank has saved by itself."""
        rank, failure, self._failure = kwargs.get("rank"), self._failure, None
        if rank is None:
            try:
                return self._read_metadata(METADATA)
            except Exception as error:
                self._failure = error
                raise
        # After any failure, `dcp.load` asks for this rank's metadata. If that fails too, it raises
        # an AssertionError that may lack the cause. So the cause is raised from its next step.
        if failure and not isinstance(failure, FileNotFoundError):
            return _FailedMetadata(failure)
        try:
            return self._read_metadata(f"__{rank}{METADATA}")
        except Exception as error:
            if not failure:
                raise
            return _FailedMetadata(failure if isinstance(error, FileNotFoundError) else error)

    def _read_metadata(self, name: str) -> Any:
        source = self._file(name)
        with self._context.open(source) as handle:
            handle.read(content := bytearray(handle.stat().size))
        metadata = load_metadata(gpuio.masked(source), content, self._weights_only)
        metadata.storage_meta = metadata.storage_meta or StorageMeta()
        metadata.storage_meta.load_id = self.load_id
        return metadata

    def set_up_storage_reader(
        self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self._metadata, self._infos = metadata, metadata.storage_data

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        """Read the plan's items. Plain values come first, so a refused one changes no tensor."""
        values = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
        contents = self._read_whole(values)
        if self._weights_only:
            names = map(self._describe, values)
            contents = [
                harmless(*pair, self._context) for pair in zip(names, contents, strict=True)
            ]
        for item, content in zip(values, contents, strict=True):
            planner.load_bytes(item, content)

        tensors = [item for item in plan.items if item.type != LoadItemType.BYTE_IO]
        # A planner with its own commit may hand out temporary tensors, or the same one each time.
        is_in_place = type(planner).commit_tensor is dcp.DefaultLoadPlanner.commit_tensor
        for batch in [tensors] if is_in_place else ([item] for item in tensors):
            pairs = [(item, planner.resolve_tensor(item).detach()) for item in batch]
            self._fill(pairs)
            for item, tensor in pairs:
                planner.commit_tensor(item, tensor)
        return completed(None)

    def _fill(self, pairs: list[tuple[Any, Any]]) -> None:
        """Fill each tensor from its item. Of tied weights only the last is read, since it wins."""
        direct: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        for item, tensor in pairs:
            stored, info = self._stored(item), self._info_of(item)
            if info.transform_descriptors or not _is_direct(stored.properties.dtype, tensor):
                self._fill_by_torch(item, tensor)
            elif tensor.numel():
                direct[memory_key(tensor)] = item, tensor, stored, info
        ranges: dict[str, gpuio.FileRange] = {}
        into: dict[str, Any] = {}
        slices = {}
        for item, tensor, stored, info in direct.values():
            name = item.storage_index.fqn
            name = f"{name} (part {len(into)})" if name in into else name
            ranges[name], into[name] = self._range_in(info, item), tensor
            if item.lengths != stored.size or any(item.storage_offsets):
                slices[name] = _part_of(item)
        try:
            if into:
                self._context.load(ranges, into=into, slices=slices, cast=True)
        except gpuio.FormatError:
            if not self._has_no_archive(pairs[0][0]):
                raise
            raise self._bad_metadata(
                "it was saved with SerializationFormat.SAFETENSORS, and so does not say where its "
                "tensors are. PyTorch's FileSystemReader cannot read that either"
            ) from None

    def _has_no_archive(self, item: Any) -> bool:
        """Return whether an item's record has room for its elements, and for nothing else."""
        index, stored = item.storage_index, self._stored(item)
        counts = [chunk.sizes.numel() for chunk in stored.chunks if chunk.offsets == index.offset]
        return self._info_of(item).length in [n * stored.properties.dtype.itemsize for n in counts]

    def _fill_by_torch(self, item: Any, tensor: Any) -> None:
        check_dense(item.dest_index.fqn, tensor)
        (content,) = self._read_whole([item])
        stored = load_item(self._describe(item), content, self._weights_only, "cpu")
        for axis, (start, length) in enumerate(
            zip(item.storage_offsets, item.lengths, strict=True)
        ):
            if length < stored.size(axis):
                stored = stored.narrow(axis, start, length)
        if stored.shape != tensor.shape:
            raise ValueError(
                f"{self._describe(item)}: it has the shape {tuple(stored.shape)}, "
                f"and its destination has {tuple(tensor.shape)}"
            )
        tensor.copy_(stored.detach())

    def _read_whole(self, items: Sequence[Any]) -> list[io.BytesIO]:
        """Read the bytes of some items in one request, and undo what any extension did to them."""
        if not items:
            return []
        sources, offsets, sizes = zip(*map(self._range_of, items), strict=True)
        try:
            buffers = [np.empty(nbytes, np.uint8) for nbytes in sizes]
            self._context.read_many(list(sources), buffers, offsets)
        except (gpuio.ShortReadError, MemoryError):
            stat = functools.cache(self._context.stat)
            for item, source, offset, nbytes in zip(items, sources, offsets, sizes, strict=True):
                if offset + nbytes > stat(source).size:
                    problem = "the file is cut short, and ends before this item does"
                    raise gpuio.FormatError(f"{self._describe(item)}: {problem}") from None
            raise
        return [self._decoded(item, buffer) for item, buffer in zip(items, buffers, strict=True)]

    def _decoded(self, item: Any, buffer: Any) -> io.BytesIO:
        content = stream = io.BytesIO(buffer)
        if not (descriptors := self._info_of(item).transform_descriptors):
            return content
        try:
            extensions = self._extensions.from_descriptor_list(descriptors)
        except ValueError as error:
            raise gpuio.FormatError(
                f"{self._describe(item)}: it needs the extensions {list(descriptors)}: {error}"
            ) from None
        for extension in extensions:
            stream = extension.transform_from(stream)
        return io.BytesIO(stream.read(-1))

    def _stored(self, item: Any) -> Any:
        """Return the metadata of the whole tensor that an item is a part of."""
        return self._metadata.state_dict_metadata[item.storage_index.fqn]

    def _info_of(self, item: Any) -> Any:
        """Return the metadata's record of where an item lies."""
        if (info := self._infos.get(item.storage_index)) is None:
            raise self._bad_metadata(f"it does not say where {item.storage_index.fqn!r} is")
        return info

    def _range_of(self, item: Any) -> gpuio.FileRange:
        return self._range_in(self._info_of(item), item)

    def _range_in(self, info: Any, item: Any) -> gpuio.FileRange:
        """Return the range in an item's record, which may hold anything."""
        name = getattr(info, "relative_path", None)
        offset, nbytes = getattr(info, "offset", None), getattr(info, "length", None)
        if not (
            isinstance(name, str)
            and (isinstance(offset, int) and offset >= 0)
            and (isinstance(nbytes, int) and 0 <= nbytes < 1 << 60)
        ):
            raise self._bad_metadata(f"its record of {item.storage_index.fqn!r} is damaged")
        if name not in self._sources:
            if name.startswith("/") or ".." in name.split("/"):
                raise self._bad_metadata(f"it names {name!r}, which is not in its folder")
            self._sources[name] = self._file(name)
        return gpuio.FileRange(self._sources[name], offset, nbytes)

    def _describe(self, item: Any) -> str:
        return f"{gpuio.masked(self._range_of(item).source)}: {item.storage_index.fqn!r}"

    def _bad_metadata(self, problem: str) -> gpuio.FormatError:
        return gpuio.FormatError(f"{gpuio.masked(self._file(METADATA))}: {problem}")


def _is_direct(stored: Any, tensor: Any) -> bool:
    """Return whether gpuio can read elements of a dtype into a tensor without PyTorch's help."""
    return (
        is_plain(tensor)
        and is_plain_dtype(stored)
        and (not stored.is_complex or tensor.dtype.is_complex)
    )


def _part_of(item: Any) -> tuple[slice, ...]:
    """Return the index that selects an item from the stored shard."""
    pairs = zip(item.storage_offsets, item.lengths, strict=True)
    return tuple(slice(start, start + length) for start, length in pairs)
