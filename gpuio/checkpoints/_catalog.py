"""A load first finds which file holds each tensor. Its source may be any of these.

| Source | The load's result |
|---|---|
| `.npy`, of any version, order and byte order | The array. Where it needs a name, that is `arr_0` |
| `.npz`, stored or compressed | A dict. Members that are not `.npy` are skipped |
| `.safetensors` | A dict, or the [nested state][nested-state] that was saved |
| `.pt`, `.pth`, `.bin`, `.ckpt` | What [`torch.load`][torch-files] gives with `weights_only=True` |
| `.gguf` | [A dict][gguf-files] |
| An index of shards, `.json` | A dict of the tensors that it names, each from its shard |
| A folder | [The model in it][model-folders] |
| A list of files | One dict of all their tensors, by their flat names |
| A dict of [`FileRange`][gpuio.FileRange] | A dict of tensors |

A suffix may be in upper case, and a file with another suffix is known by its first bytes. Symlinks
are followed, so a Hugging Face cache works, but an index cannot name a path outside its folder.
`names` and `into` may ask for a tensor that is in a shard and that the index omits. The files of a
list may have any formats and be on any transports, and a name may be in only one of them.

If a shard is missing while the headers are read, the index is read again, since a save may just
have replaced it.
"""

import collections
import errno
import functools
import itertools
import posixpath
from collections.abc import Awaitable, Callable, Collection, Container, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpuio._base.errors import FormatError
from gpuio._base.source import file_in, folder_of
from gpuio._core import Operation, OperationGroup
from gpuio._runtime.gil import paced, untracked
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._file_list import FileList, Model, ModelFolder, with_versions
from gpuio.checkpoints._file_ranges import FileRange, RangeReader, by_file
from gpuio.checkpoints._files import CheckpointFiles
from gpuio.checkpoints._model_folder import FolderSearch, is_web_zarr
from gpuio.checkpoints._shard import Shard, read_chunked, read_shard
from gpuio.formats import (
    Column,
    TensorTable,
    column_of,
    distinct_kinds,
    first_repeat,
    gguf,
    items_at,
    naming,
    quoted,
    rows_by_name,
)
from gpuio.transports import Source, Transport

MAX_INFLIGHT_HEADERS = 16
MAX_RETRIES = 8
"""A model's headers are read again so many times, if its files keep changing meanwhile."""


class _MissingShardError(FormatError):
    """A file that an index or a listing names is not there."""


class Catalog(NamedTuple):
    """The tensors of a model, which may have several files."""

    tensors: TensorTable
    shards: list[Shard]
    """Each file whose header has been read, once."""
    shard_numbers: Column
    """For each tensor, the index in `shards` of its file."""
    metadata: Mapping[str, Any]
    skipped: Collection[str]
    """The names that the model has, but that `tensors` lacks because they were not wanted."""
    head: Shard | None = None
    """The file that describes the whole model: its only file, or its index."""

    @property
    def item_count(self) -> int:
        """A measure of the work of going through it."""
        return len(self.tensors) + sum(len(shard.header.metadata) for shard in self.shards)


async def read_catalog(
    parent: CompositeOp, files: CheckpointFiles, model: Model, wanted: Collection[str] | None
) -> Catalog:
    """Read a model's headers. Tensors and shards that are not `wanted` may be left out."""
    if isinstance(model, FileList):
        listed = FileList(await with_versions(parent, model.files))
        if model.ranges is not None:
            return await _read_ranges(parent, files, listed, model.ranges, wanted)
        return await _join(parent, await _read_list(parent, files, listed, wanted))
    source, variant = model if isinstance(model, ModelFolder) else (model, None)
    source = (await with_versions(parent, [(source, files.transport)]))[0][0]
    earlier_failures: list[str] = []
    while True:
        try:
            if isinstance(model, ModelFolder) or is_web_zarr(files.transport, source):
                return await _read_folder(parent, files, source, variant, wanted)
            return await _read_file_or_folder(parent, files, source, wanted)
        except _MissingShardError as error:
            # A save may have replaced the index, and removed the files that the old one named.
            if str(error) in earlier_failures or len(earlier_failures) == MAX_RETRIES:
                raise FormatError(*error.args) from None
            earlier_failures.append(str(error))


async def _read_file_or_folder(
    parent: CompositeOp, files: CheckpointFiles, source: Source, wanted: Collection[str] | None
) -> Catalog:
    try:
        shard = await parent.run_child("read", source, read_shard, parent, files, source, wanted)
    except IsADirectoryError:
        pass
    else:
        return await _catalog_from(parent, files, shard, wanted)
    return await _read_folder(parent, files, source, None, wanted)


async def _read_folder(
    parent: CompositeOp,
    files: CheckpointFiles,
    folder: Source,
    variant: str | None,
    wanted: Collection[str] | None,
) -> Catalog:
    search = FolderSearch(parent, files.transport, folder)
    if not variant and await search.is_zarr():
        shard = await read_chunked(parent, files, files.transport, folder, wanted)
        return await _catalog_from(parent, files, shard, wanted)
    names, fallback = await search.choose(variant)
    if len(names) > 1:
        return await _join(parent, await _read_shards(parent, files, folder, names))
    (shard,) = await _read_shards(parent, files, folder, names, wanted)
    index = shard.header.shard_index
    if fallback and index is not None and not await search.has_any(index.values()):
        (shard,) = await _read_shards(parent, files, folder, [fallback], wanted)
    return await _catalog_from(parent, files, shard, wanted)


async def _catalog_from(
    parent: CompositeOp, files: CheckpointFiles, shard: Shard, wanted: Collection[str] | None
) -> Catalog:
    """Return the catalog of the model that this file is, or that it leads to."""
    header = shard.header
    if header.shard_index is not None:
        return await _follow_index(parent, files, shard, wanted)
    if header.split:
        return await _join(parent, await _read_split(parent, files, shard, header.split))
    shards, numbers = [shard], np.zeros(len(shard.tensors), np.int64)
    return Catalog(shard.tensors, shards, numbers, header.metadata, header.skipped, shard)


async def _read_split(
    parent: CompositeOp, files: CheckpointFiles, shard: Shard, split: tuple[int, int]
) -> list[Shard]:
    """Return all the files of a split GGUF model, given one of them."""
    with naming(shard.source.text):
        names = gguf.split_names(posixpath.basename(shard.source.path), split)
    del names[split[0]]
    shards = await _read_shards(parent, files, folder_of(shard.source), names)
    shards.insert(split[0], shard)
    for number, each in enumerate(shards):
        if each.header.split != (number, split[1]):
            raise FormatError(
                f"{each.source.text}: its header does not call it file {number + 1} of "
                f"{split[1]}: are the files of different models?"
            )
    return shards


async def _follow_index(
    parent: CompositeOp, files: CheckpointFiles, head: Shard, wanted: Collection[str] | None
) -> Catalog:
    """Read the headers of the shards in which an index has the wanted tensors.

    If the index omits a wanted name, every shard is searched for that.
    """
    source, index = head.source, head.header.shard_index or {}
    names: list[str] = untracked([])
    omitted: list[str] = untracked([])
    skipped: dict[str, None] = {}
    number_of: dict[str, int] = {}  # This numbers the files that are needed.
    other_files: dict[str, None] = {}
    parent.free_later(names, omitted, skipped)

    def choose() -> None:
        for name, file in paced(index.items()):
            if wanted is None or name in wanted:
                names.append(name)
                number_of.setdefault(file, len(number_of))
            else:
                skipped[name] = other_files[file] = None
        omitted.extend(name for name in paced(wanted or ()) if name not in index)

    def make_catalog() -> Catalog:
        numbers = column_of(map(number_of.__getitem__, map(index.__getitem__, names)))
        if found := _find_omitted(source, shards, omitted):
            names.extend(found)
            numbers = np.append(numbers, column_of(found.values()))
        tables = [shard.tensors.row_of for shard in shards]
        rows = column_of(map(dict.get, items_at(tables, numbers), names, itertools.repeat(-1)))
        for name in items_at(names, np.flatnonzero(rows < 0)[:1]):
            raise FormatError(
                f"{source.text}: it has {quoted(name)} in {quoted(index[name])}, which lacks that: "
                "are they of different versions of the model?"
            )
        tensors = _select(parent, shards, names, numbers, rows)
        return Catalog(tensors, shards, numbers, _join_metadata([*shards, head]), skipped, head)

    await parent.compute(parent, choose, len(index) + len(wanted or ()))
    searched = {file: None for file in other_files if file not in number_of} if omitted else {}
    folder, every_file = folder_of(source), [*number_of, *searched]
    shards = await _read_shards(parent, files, folder, every_file, optional=searched)
    return await parent.offload(parent, make_catalog)


def _find_omitted(index: Source, shards: list[Shard], omitted: list[str]) -> dict[str, int]:
    """Return the number of the shard that has each of these names, where one has."""
    found: dict[str, int] = {}
    asked = set(paced(omitted))
    for number, shard in enumerate(shards if asked else ()):
        for name in filter(asked.__contains__, paced(shard.tensors.names)):
            if found.setdefault(name, number) != number:
                raise FormatError(
                    f"{index.text}: it omits {quoted(name)}, which is in two shards, "
                    f"{shards[found[name]].source.text} and {shard.source.text}: load one of those"
                )
    return found


async def _read_shards(
    parent: CompositeOp,
    files: CheckpointFiles,
    folder: Source,
    names: Iterable[str],
    wanted: Container[str] | None = None,
    optional: Container[str] = (),
) -> list[Shard]:
    """Read the headers of these files of a folder. Leave out `optional` ones that are missing."""

    async def read(op: Operation, source: Source, name: str) -> Shard | None:
        try:
            return await read_shard(op, parent, files, source, wanted)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            pass
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
        if name in optional:
            return None
        raise _MissingShardError(
            f"{folder.text}: {quoted(name)} is missing, or a broken link: was a download cut short?"
        )

    sources = ((file_in(folder, name), name) for name in names)
    return await _read_concurrently(parent, files, read, sources)


async def _read_list(
    parent: CompositeOp, files: CheckpointFiles, listed: FileList, wanted: Container[str] | None
) -> list[Shard]:
    async def read(op: Operation, source: Source, transport: Transport) -> Shard:
        shard = await read_shard(op, parent, files, source, wanted, transport=transport)
        if shard.header.shard_index is not None:
            raise FormatError(f"{source.text}: it is an index: pass it alone, and not in a list")
        return shard

    return await _read_concurrently(parent, files, read, listed.files)


async def _read_ranges(
    parent: CompositeOp,
    files: CheckpointFiles,
    listed: FileList,
    ranges: Mapping[str, FileRange],
    wanted: Container[str] | None,
) -> Catalog:
    grouping = functools.partial(by_file, ranges, wanted)
    of_files, skipped = await parent.compute(parent, grouping, len(ranges))
    pairs = zip(listed.files, of_files, strict=True)
    sources = ((source, (transport, some)) for (source, transport), some in pairs if some)
    shards = await _read_concurrently(parent, files, RangeReader(parent, files).read_shard, sources)
    return (await _join(parent, shards))._replace(skipped=skipped)


async def _read_concurrently(
    parent: CompositeOp,
    files: CheckpointFiles,
    read: Callable[[Operation, Source, Any], Awaitable[Shard | None]],
    sources: Iterable[tuple[Source, object]],
) -> list[Shard]:
    """Run `read(child, source, argument)` for each pair. Return the shards in that order."""

    async def read_and_keep(op: Operation, number: int, source: Source, argument: object) -> None:
        shards[number] = await read(op, source, argument)

    shards: dict[int, Shard | None] = {}
    async with OperationGroup(parent) as group:
        for number, (source, argument) in enumerate(sources):
            group.start("read", (), read_and_keep, number, source, argument, source=source.text)
            await group.wait(MAX_INFLIGHT_HEADERS - 1 if files.has_permit else 0)
    return [shard for number in range(len(shards)) if (shard := shards[number])]


async def _join(parent: CompositeOp, every_shard: list[Shard]) -> Catalog:
    """Return the catalog of files that have no index to say which of them holds a tensor."""

    def make_catalog() -> Catalog:
        shards = [shard for shard in every_shard if shard.tensors]
        names = [name for shard in shards for name in paced(shard.tensors.names)]
        counts = column_of(len(shard.tensors) for shard in shards)
        numbers = np.arange(len(shards)).repeat(counts)
        rows = np.arange(len(names)) - (counts.cumsum() - counts)[numbers]
        tensors = _select(parent, shards, names, numbers, rows)
        if len(tensors.row_of) < len(names):
            first, again = first_repeat(names)
            raise FormatError(
                f"{shards[numbers[again]].source.text}: {quoted(names[again])} is in two shards, "
                f"this one and {shards[numbers[first]].source.text}, and no index says which to use"
            )
        skipped = dict.fromkeys(n for shard in every_shard for n in paced(shard.header.skipped))
        return Catalog(tensors, shards, numbers, _join_metadata(every_shard), skipped)

    return await parent.offload(parent, make_catalog)


def _select(
    parent: CompositeOp, shards: list[Shard], names: list[str], shard_numbers: Column, rows: Column
) -> TensorTable:
    """Return a table of these names, given the shard of each and its row in that."""
    tables = [shard.tensors for shard in shards]
    kinds, joined_numbers = distinct_kinds(kind for table in tables for kind in table.kinds)
    offsets, kind_numbers = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    earlier_kinds = 0
    for table in paced(tables):
        offsets.append(table.offsets)
        kind_numbers.append(joined_numbers[earlier_kinds + table.kind_numbers])
        earlier_kinds += len(table.kinds)
    counts = column_of(map(len, tables))
    chosen = (counts.cumsum() - counts)[shard_numbers] + rows
    row_of = rows_by_name(names)
    parent.free_later(row_of, names)
    columns = np.concatenate(offsets)[chosen], np.concatenate(kind_numbers)[chosen]
    return TensorTable(names, row_of, *columns, kinds)


def _join_metadata(shards: Collection[Shard]) -> Mapping[str, Any]:
    """Join the files' metadata without looking up any value, which can take long in GGUF."""
    maps: list[Any] = [shard.header.metadata for shard in shards if shard.header.metadata]
    is_split = any(shard.header.split for shard in shards)  # Its first file describes the model.
    return collections.ChainMap(*(maps if is_split else reversed(maps)))
