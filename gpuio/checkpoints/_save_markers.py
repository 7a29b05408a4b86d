"""The marker files that let several processes save shards to one folder without harm.

A save removes the shards that killed saves have left. But those look like the shards of another
process's save that is under way, and a bucket has no locks. So each save keeps two small files
beside its shards, with the same tag in their names:

| File | Exists | Means |
|---|---|---|
| `model-save-TAG.writing` | From before the first shard | The save may still publish |
| `model-save-TAG.publishing` | From after the last shard | It may be replacing the index now |

A save writes its `.publishing`, then checks that it still has its `.writing`, and only then
replaces the index. A new save removes the `.writing` of each earlier one, and then looks for its
`.publishing`. Each side changes one file before it reads the other, so at least one notices:
either the earlier save fails with `ESTALE`, or the new one leaves its shards alone.

A save that has neither file has *ended*, and will never replace the index again. If the index does
not name its shards after that, they can be removed. A `.publishing` that is an hour old, by the
storage's own clock, is taken to be that of a killed process.
"""

import functools

from gpuio._base.source import file_in
from gpuio._core import Operation, io_ops
from gpuio.formats.index_writer import PUBLISHING_SUFFIX, WRITING_SUFFIX
from gpuio.transports import Source, Transport

MAX_PUBLISHING_NS = 3600 * 10**9
"""Replacing an index takes well under a second. This allows for a process that is suspended."""
MARKER_CONTENT = b"A gpuio save has this file while it runs. A later save removes a stale one.\n"


class SaveMarkers:
    """The markers in one folder. A save is known by the start of its files' names.

    The methods that take an `op` are the coroutines of a save's children.
    """

    def __init__(self, transport: Transport, folder: Source) -> None:
        self._transport, self._folder = transport, folder

    async def has_ended(self, op: Operation, save: str) -> bool:
        """The markers must be looked for in this order, which a listing would not promise."""
        for suffix in (WRITING_SUFFIX, PUBLISHING_SUFFIX):
            if await self._mtime_ns(op, save + suffix) is not None:
                return False
        return True

    async def is_stale(self, op: Operation, save: str, new_save: str) -> bool:
        """Return whether a save began to publish long before a new one began to write."""
        then = await self._mtime_ns(op, save + PUBLISHING_SUFFIX)
        now = await self._mtime_ns(op, new_save + WRITING_SUFFIX)
        return then is not None and now is not None and now - then >= MAX_PUBLISHING_NS

    async def _mtime_ns(self, op: Operation, name: str) -> int | None:
        source = file_in(self._folder, name)
        call = functools.partial(self._transport.stat, source=source)
        try:
            return (await io_ops.metadata_op(op, self._transport, source, call)).mtime_ns
        except FileNotFoundError:
            return None
