"""Imports the code that reads chunks when it is first needed, and off the event loop."""

import functools
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from gpuio._core import Operation
from gpuio._runtime import lazy_import
from gpuio.transports import Source, Transport

if TYPE_CHECKING:
    from gpuio.arrays.chunked._loading import ChunkedArrays


async def import_late(op: Operation, name: str) -> Any:
    """Return a module of this package. A program that reads no chunks never imports those."""
    load = functools.partial(lazy_import.module, name := f"{__package__}.{name}")
    return load() if name in sys.modules else await op.run_in_thread(load)


async def find_for_load(
    op: Operation, transport: Transport, source: Source, wanted: Collection[str] | None
) -> "ChunkedArrays | None":
    """Return a source's wanted arrays, to be closed, or None if it is neither zarr nor HDF5."""
    arrays: ChunkedArrays = (await import_late(op, "_loading")).ChunkedArrays(op)
    is_found = False
    try:
        is_found = await arrays.find(op, transport, source, wanted)
    finally:
        if not is_found:
            arrays.close()
    return arrays if is_found else None
