"""What `load` and `inspect` are given: one source, a model's folder, or a list of its files."""

import functools
import os
import posixpath
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from gpuio._base.source import Source, SourceLike, file_in
from gpuio._core import Core, io_ops
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._file_ranges import FileRange, sources_of
from gpuio.transports import Capability, Transport


class FileList(NamedTuple):
    """Files that are loaded together. There is at least one, and each has its own transport."""

    files: list[tuple[Source, Transport]]
    ranges: Mapping[str, FileRange] | None = None
    """If this is given, the tensors are these ranges, and `files` is their `sources_of`."""

    @property
    def text(self) -> str:
        """What errors call the list, as they call a `Source` by its `text`."""
        first, others = self.files[0][0].text, len(self.files) - 1
        return f"{first} (and {others} more)" if others else first


class ModelFolder(NamedTuple):
    """A source that is known to be a folder without opening it."""

    source: Source
    variant: str | None

    @property
    def text(self) -> str:
        return self.source.text


Model: TypeAlias = Source | FileList | ModelFolder


def resolve_model(
    core: Core,
    given: SourceLike | Iterable[SourceLike],
    variant: str | None = None,
    subfolder: str | os.PathLike[str] | None = None,
) -> tuple[Model, Transport]:
    """Do as `Core.resolve`, but take a list too. The transport is then the first file's."""
    if not isinstance(variant, str | None):
        raise TypeError(f'variant is text, such as "fp16", not {type(variant).__name__}')
    if isinstance(given, str | bytes | os.PathLike) or not isinstance(given, Iterable):
        source, transport = core.resolve(given)
        if subfolder:
            source = _below(source, os.fsdecode(subfolder))
        # A web server cannot say that a name is a folder's, so there a final slash says it.
        has_slash = source.path.endswith("/") and Capability.LIST not in transport.capabilities
        is_folder = variant or subfolder or has_slash
        return ModelFolder(source, variant or None) if is_folder else source, transport
    if variant or subfolder:
        raise ValueError("variant= and subfolder= choose from a folder, and not from a list")
    ranges = dict(given) if isinstance(given, Mapping) else None
    files = [core.resolve(each) for each in (given if ranges is None else sources_of(ranges))]
    if not files:
        raise ValueError("the list of files is empty: did a pattern match nothing?")
    return FileList(files, ranges), files[0][1]


def _below(folder: Source, subfolder: str) -> Source:
    path = posixpath.normpath(subfolder)
    if path.partition("/")[0] in ("", "..") or "\0" in path:
        raise ValueError(f"{folder.text}: subfolder={subfolder!r} is no path within the folder")
    return folder if path == "." else file_in(folder, path)


async def with_versions(
    parent: CompositeOp, files: list[tuple[Source, Transport]]
) -> list[tuple[Source, Transport]]:
    """Return the files, with any branch that they name fixed to the one commit that it has now."""
    for transport in dict.fromkeys(each for _, each in files if each.has_branches):
        sources = [source for source, each in files if each is transport]
        resolve = functools.partial(transport.resolve_versions, sources=sources)
        arguments = transport, sources[0], resolve
        fixed = iter(await parent.run_child("stat", sources[0], io_ops.metadata_op, *arguments))
        files = [(next(fixed) if each is transport else source, each) for source, each in files]
    return files


def backing_gpus(source: Model, transport: Transport) -> set[int]:
    """Return the GPUs whose memory holds the source, or any file of the list."""
    if isinstance(source, ModelFolder):
        source = source.source
    files = source.files if isinstance(source, FileList) else [(source, transport)]
    return {gpu for file, file_transport in files for gpu in file_transport.backing_gpus(file)}
