"""Finds a model's files in its folder, whether or not the transport can list folders."""

import functools
from collections.abc import Iterable
from typing import Any

from gpuio._base.source import file_in
from gpuio._core import io_ops
from gpuio._runtime.gil import paced
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.formats import ZARR_DOCUMENTS, folders, is_within_zarr, naming
from gpuio.transports import Capability, Source, Transport

MAX_SHARDS_PROBED = 4


def is_web_zarr(transport: Transport, source: Source) -> bool:
    """Return whether a URL is zarr by its path. Its server may be unable to list folders."""
    return transport.version_check_s is not None and is_within_zarr(source.path)


class FolderSearch:
    """Looks through one folder, by children of `parent`."""

    def __init__(self, parent: CompositeOp, transport: Transport, folder: Source) -> None:
        self._parent, self._transport, self._folder = parent, transport, folder
        self._listed: list[str] | None = None
        self._found: list[str] | None = None
        self._refusal: PermissionError | None = None

    async def is_zarr(self) -> bool:
        """Return whether the folder is a zarr array or group, and no model's."""
        if is_web_zarr(self._transport, self._folder):
            return True
        names = await self._names(None)
        return any(name in names for name in ZARR_DOCUMENTS)

    async def choose(self, variant: str | None) -> folders.ModelFiles:
        """Return the files of the folder's model, or of a variant of it."""
        names = await self._names(variant)
        with naming(self._folder.text):
            choose = functools.partial(folders.choose_files, names, variant)
            return await self._parent.compute(self._parent, choose, 8 * len(names))

    async def has_any(self, shards: Iterable[str]) -> bool:
        """Return whether any of an index's shards seems to be there."""
        parent, listed = self._parent, self._listed
        distinct = await parent.offload(parent, lambda: sorted(set(paced(shards))))
        if listed is not None and not any("/" in name for name in distinct):
            return not set(distinct).isdisjoint(listed)
        return any([await self._has(name) for name in distinct[:MAX_SHARDS_PROBED]])

    async def _names(self, variant: str | None) -> list[str]:
        """Return the folder's names, or if it cannot be listed, the usual ones that it has."""
        if self._found is None and Capability.LIST in self._transport.capabilities:
            self._found = self._listed = await self._ask("list", self._folder)
        elif self._found is None:
            names = [name for name in folders.usual_names(variant) if await self._has(name)]
            self._found = names or [name for name in ZARR_DOCUMENTS if await self._has(name)]
            if self._refusal and not self._found:
                raise self._refusal
        return self._found or []

    async def _has(self, name: str) -> bool:
        try:
            await self._ask("stat", file_in(self._folder, name))
        except (FileNotFoundError, NotADirectoryError):
            return False
        except PermissionError as error:
            # A bucket that may not be listed gives this answer for a missing key.
            self._refusal = self._refusal or error
            return False
        return True

    async def _ask(self, verb: str, source: Source) -> Any:
        method = getattr(self._transport, verb)
        return await self._parent.run_child(
            verb, source, io_ops.metadata_op, self._transport, source, lambda at: method(at, source)
        )
