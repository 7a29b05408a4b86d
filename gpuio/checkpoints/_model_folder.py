"""Finds a model's files in its folder, whether or not the transport can list folders."""

import functools
from collections.abc import Iterable
from typing import Any

from gpuio._base.source import file_in
from gpuio._core import io_ops
from gpuio._runtime.gil import paced
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.formats import folders, naming
from gpuio.transports import Capability, Source, Transport

MAX_SHARDS_PROBED = 4


class FolderSearch:
    """Looks through one folder, by children of `parent`."""

    def __init__(self, parent: CompositeOp, transport: Transport, folder: Source) -> None:
        self._parent, self._transport, self._folder = parent, transport, folder
        self._listed: list[str] | None = None
        self._refusal: PermissionError | None = None

    async def choose(self, variant: str | None) -> folders.ModelFiles:
        """Return the files of the folder's model, or of a variant of it."""
        if Capability.LIST in self._transport.capabilities:
            names = self._listed = await self._ask("list", self._folder)
        else:
            names = [name for name in folders.usual_names(variant) if await self._has(name)]
            if self._refusal and not names:
                raise self._refusal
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
