"""What `load` and `inspect` are given: one source, or a list of files that make up one model."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from gpuio._base.source import Source, SourceLike
from gpuio._core import Core
from gpuio.transports import Transport


class FileList(NamedTuple):
    """Files that are loaded together. There is at least one, and each has its own transport."""

    files: list[tuple[Source, Transport]]

    @property
    def text(self) -> str:
        """What errors call the list, as they call a `Source` by its `text`."""
        first, others = self.files[0][0].text, len(self.files) - 1
        return f"{first} (and {others} more)" if others else first


def resolve_model(
    core: Core, given: SourceLike | Iterable[SourceLike]
) -> tuple[Source | FileList, Transport]:
    """Do as `Core.resolve`, but take a list too. The transport is then the first file's."""
    if isinstance(given, str | bytes | os.PathLike) or not isinstance(given, Iterable):
        return core.resolve(given)
    files = [core.resolve(each) for each in given]
    if not files:
        raise ValueError("the list of files is empty: did a pattern match nothing?")
    return FileList(files), files[0][1]


def backing_gpus(source: Source | FileList, transport: Transport) -> set[int]:
    """Return the GPUs whose memory holds the source, or any file of the list."""
    files = source.files if isinstance(source, FileList) else [(source, transport)]
    return {gpu for file, file_transport in files for gpu in file_transport.backing_gpus(file)}
