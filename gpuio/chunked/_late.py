"""The entry points. They import the code that reads chunks off the event loop, at its first use."""

import functools
import sys
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from gpuio._core import Operation
from gpuio._runtime import lazy_import
from gpuio.transports import Source, Transport

if TYPE_CHECKING:
    from gpuio.chunked._loading import ChunkedArrays
    from gpuio.chunked._reader import ChunkedReader


async def open_reader(
    op: Operation,
    transport: Transport,
    source: Source,
    name: str | None,
    check_changes: bool,
    count_own_changes: Callable[[], int],
) -> "ChunkedReader | None":
    """Return a reader of one array, to be closed, or None if the source is neither zarr nor HDF5.

    `count_own_changes` grows whenever the context itself has changed any file.
    """
    kind: type[ChunkedReader] = (await _import(op, "_reader")).ChunkedReader
    return await kind.open(op, transport, source, name, check_changes, count_own_changes)


async def find_for_load(
    op: Operation, transport: Transport, source: Source, wanted: Collection[str] | None
) -> "ChunkedArrays | None":
    """Return a source's wanted arrays, to be closed, or None if it is neither zarr nor HDF5."""
    arrays: ChunkedArrays = (await _import(op, "_loading")).ChunkedArrays(op)
    is_found = False
    try:
        is_found = await arrays.find(op, transport, source, wanted)
    finally:
        if not is_found:
            arrays.close()
    return arrays if is_found else None


async def _import(op: Operation, name: str) -> Any:
    load = functools.partial(lazy_import.module, name := f"{__package__}.{name}")
    return load() if name in sys.modules else await op.run_in_thread(load)
