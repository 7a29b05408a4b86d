"""Which tensor is where: from a file, a list of files, an index of shards, or a model's folder."""

import errno
import posixpath
from collections.abc import Collection, Container
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from gpuio._base.errors import FormatError
from gpuio._core import Operation, OperationGroup, io_ops
from gpuio.checkpoints._arrays import native
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._files import CheckpointFiles
from gpuio.checkpoints._lists import FileList
from gpuio.checkpoints._shard import Kind, Shard, read_header
from gpuio.formats import naming, quoted, sharded, state
from gpuio.transports import Source, Transport

HEADERS_AT_ONCE = 16


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """NumPy's, in the host's byte order."""
    nbytes: int


class Contents(NamedTuple):
    """What `Context.inspect` gives."""

    tensors: dict[str, TensorInfo]
    metadata: dict[str, str]


class Catalog(NamedTuple):
    kind: Kind
    shards: dict[str, Shard]
    """Of each tensor. Those that were not wanted may be left out."""
    metadata: dict[str, str]
    unwanted: Collection[str] = ()


async def inspect(job: CompositeOp, transport: Transport, source: Source | FileList) -> Contents:
    with job.running():
        async with CheckpointFiles(job, transport) as files:
            _, shards, metadata, _ = await find(job, files, source, None)
    tensors = ((name, shard.tensors[name]) for name, shard in shards.items())
    return Contents(
        {name: TensorInfo(t.shape, native(t.dtype), t.nbytes) for name, t in tensors},
        {key: text for key, text in metadata.items() if key not in state.RESERVED_KEYS},
    )


async def find(
    job: CompositeOp,
    files: CheckpointFiles,
    source: Source | FileList,
    wanted: Container[str] | None,
) -> Catalog:
    if isinstance(source, FileList):
        return _joined(await _listed(job, files, source, wanted))

    async def header_of(source: Source) -> Shard:
        shard: Shard = await job.delegate("read", source, read_header, job, files, source, wanted)
        return shard

    try:
        first = await header_of(source)
    except IsADirectoryError:
        transport, folder = files.transport, source
        names = await job.delegate(
            "list",
            folder,
            io_ops.metadata_op,
            transport,
            folder,
            lambda on: transport.list(on, folder),
        )
        with naming(folder.text):
            chosen = sharded.choose_files(names)
        if len(chosen) > 1:
            return _joined((await _shards(job, files, folder, chosen)).values())
        try:
            first = await header_of(source := _within(folder, chosen[0]))
        except FileNotFoundError:
            raise _missing(folder, chosen[0]) from None
    if first.kind != "index":
        return Catalog(
            first.kind, dict.fromkeys(first.tensors, first), first.metadata, first.unwanted
        )

    index = {name: file for name, file in first.index.items() if wanted is None or name in wanted}
    shards = await _shards(job, files, _folder_of(source), dict.fromkeys(index.values()))
    for name, file in index.items():
        if name not in shards[file].tensors:
            raise FormatError(
                f"{source.text}: it has {quoted(name)} in {quoted(file)}, which lacks that: "
                "are they of different versions of the model?"
            )
    places = {name: shards[file] for name, file in index.items()}
    unwanted = dict.fromkeys(name for name in first.index if name not in index)
    return Catalog("index", places, _metadata_of(shards.values()), unwanted)


async def _shards(
    job: CompositeOp, files: CheckpointFiles, folder: Source, names: Collection[str]
) -> dict[str, Shard]:
    async def steps(op: Operation, name: str, source: Source) -> None:
        try:
            shards[name] = await read_header(op, job, files, source, None, "safetensors")
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise _missing(folder, name) from None
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                raise _missing(folder, name) from None
            raise

    shards: dict[str, Shard] = {}
    async with OperationGroup(job) as crew:
        for name in names:
            source = _within(folder, name)
            crew.start("read", (), steps, name, source, source=source.text)
            await crew.wait(HEADERS_AT_ONCE - 1)
    return {name: shards[name] for name in names}


async def _listed(
    job: CompositeOp, files: CheckpointFiles, listed: FileList, wanted: Container[str] | None
) -> list[Shard]:
    async def steps(op: Operation, number: int, source: Source, transport: Transport) -> None:
        shards[number] = await read_header(op, job, files, source, wanted, transport=transport)
        if shards[number].kind == "index":
            raise FormatError(f"{source.text}: it is an index: pass it alone, and not in a list")

    shards: dict[int, Shard] = {}
    async with OperationGroup(job) as crew:
        for number, (source, transport) in enumerate(listed.files):
            crew.start("read", (), steps, number, source, transport, source=source.text)
            # `CheckpointFiles` requires that its first open has no other beside it.
            await crew.wait(HEADERS_AT_ONCE - 1 if number else 0)
    return [shards[number] for number in sorted(shards)]


def _joined(shards: Collection[Shard]) -> Catalog:
    """The catalog of files that have no index to say which of them holds a tensor."""
    places: dict[str, Shard] = {}
    for shard in shards:
        for name in shard.tensors:
            if (other := places.setdefault(name, shard)) is not shard:
                raise FormatError(
                    f"{shard.source.text}: {quoted(name)} is in two shards, this one and "
                    f"{other.source.text}, and no index says which to use"
                )
    unwanted = dict.fromkeys(name for shard in shards for name in shard.unwanted)
    return Catalog("index", places, _metadata_of(shards), unwanted)


def _metadata_of(shards: Collection[Shard]) -> dict[str, str]:
    return {key: text for shard in shards for key, text in shard.metadata.items()}


def _missing(folder: Source, name: str) -> FormatError:
    return FormatError(
        f"{folder.text}: {quoted(name)} is missing, or a broken link: was a download cut short?"
    )


def _within(folder: Source, name: str) -> Source:
    path = posixpath.join(folder.path or "/", name)
    if not _is_uri(folder):
        return folder._replace(text=posixpath.join(folder.text, name), path=path)
    place, mark, query = folder.text.partition("?")
    spelled = quote(name, errors="surrogateescape")
    return folder._replace(text=f"{place.removesuffix('/')}/{spelled}{mark}{query}", path=path)


def _folder_of(file: Source) -> Source:
    """Not of the file behind a link: in a Hugging Face cache, only the links have names."""
    place, mark, query = file.text.partition("?") if _is_uri(file) else (file.text, "", "")
    folder = place[: place.rfind("/") + 1] or "./"
    return file._replace(text=f"{folder}{mark}{query}", path=posixpath.dirname(file.path))


def _is_uri(source: Source) -> bool:
    return source.text.lower().startswith(f"{source.scheme}://")
