"""A fetch sees every change that had ended before it began, and never mixes two versions of a file.

That holds whether the file was rewritten in place, or its name was given to another file. If the
shape, dtype or order has changed, the fetch raises `FormatError`. A removed file can still be read,
and raw bytes keep their shape when their file grows.

| Writer | Source | An array sees the change |
|---|---|---|
| Its own context | Any | At the next fetch, by whichever call and name it was made |
| Another context or process | A local file | At the next fetch, which costs one `stat` |
| | A file on NFS or FUSE | At the next fetch, which opens the file on another thread |
| | A server's file | Within 0.1 s, or at once if the fetch misses the cache |
| | A region or a raw drive | At the next fetch |

A server is asked only so often because a round trip for each hit would defeat the cache. The same
goes for any transport that has no observer. Regions and raw drives have no timestamps. So they are
not cached, and a fetch during another's write may get a part of that write.

An array on an object in a bucket stays on the version that it opened, until
[`invalidate`][gpuio.Array.invalidate]. Once that version is replaced or removed, a fetch raises
`ESTALE`: at once if it misses the cache or its own context made the change, and otherwise within
10 s. An array on `hf://` stays on its commit, and makes no check.

A change shows in the file's identity, size, mtime or ctime, and makes the cache drop the whole
file. A server reports no ctime. Timestamps advance in ticks, so for 20 ms after a change, or 2 s if
they are whole seconds, a second change might not show. During that time nothing is cached. A fetch
then waits for the tick to pass, or reads its bytes twice: if both reads agree, the file held just
those bytes between them.

A fetch that meets a change starts again. After about a second it gives up: with `ESTALE` if its own
bytes keep changing, or with `FormatError` or `ShortReadError` if the file is still not whole.

Linux's timestamps cannot show two kinds of change. Call `invalidate` after either.

- A write through a memory map, such as `np.memmap`, need not set them.
- Another writer's change in place looks like the context's own write, if it comes during that
  write or in the same tick, or on a network source just before it. Such a change is seen within
  1 s, because the cache drops the whole file that long after the context writes to it.

With `check_changes=False` an array makes none of these checks, and caches regions and raw drives
too. It sees its own context's writes, and those of others after `invalidate`. Until then each line
is old or new, and the array stays on a file that was replaced.
"""

import errno
import functools
from collections.abc import Awaitable, Callable

import numpy as np
from numpy.typing import NDArray

from gpuio._base.errors import FormatError, ShortReadError
from gpuio._core import Operation, OperationGroup
from gpuio._runtime.gil import paced_slices
from gpuio.arrays import _coalesce
from gpuio.arrays._array_file import ArrayFile
from gpuio.arrays._file_snapshot import FileSnapshot
from gpuio.arrays._indexing import ByteSelection
from gpuio.device import HOST, MAX_TABLE_PIECES, copy_out
from gpuio.transports import Transfer

MAX_FETCH_ATTEMPTS = 10
FIRST_BACKOFF_S = 0.002
"""The pause doubles after each attempt, so that a fetch goes on trying for about a second."""
REREAD_BATCH_BYTES = 16 << 20
REREAD_PIECE_BYTES = 1 << 20

FillResult = Callable[[FileSnapshot, bool], Awaitable[ByteSelection | None]]
"""Fills a fetch's result from a snapshot. If the flag is true, it must bypass the cache and return
the selection that it read. If not, it must have the monitor check the file after any read of it."""


async def read_one_version(op: Operation, file: ArrayFile, read: FillResult) -> FileSnapshot:
    """Call `read` until the result holds one version of the file. Return that one's snapshot."""
    for attempt in range(MAX_FETCH_ATTEMPTS):
        is_last, generation = attempt == MAX_FETCH_ATTEMPTS - 1, file.generation
        try:
            if snapshot := await _attempt(op, file, read, is_first=not attempt):
                return snapshot
        except (FormatError, ShortReadError):
            # A writer such as `np.save` first empties the file, which is whole again soon after.
            await file.snapshot.monitor.check(op)
            if is_last or (generation and generation == file.generation):
                raise
        op.moved = 0
        if attempt and not is_last:
            await op.sleep_until(op.core.clock() + FIRST_BACKOFF_S * 2**attempt)
    raise OSError(errno.ESTALE, "Another writer kept changing these bytes while they were read")


async def _attempt(
    op: Operation, file: ArrayFile, read: FillResult, is_first: bool
) -> FileSnapshot | None:
    """Fill the result once. Return None if it may hold parts of two versions."""
    snapshot = await file.current_snapshot(op)
    if is_first and not snapshot.monitor.is_settled and file.should_wait_to_settle(op):
        snapshot = await file.settled_snapshot(op)
    monitor, changes = snapshot.monitor, snapshot.monitor.changes
    if is_first and monitor.is_settled:
        await read(snapshot, False)
        return snapshot if changes == monitor.changes else None

    wanted = await read(snapshot, True)
    assert wanted
    await monitor.wait_for_writes(op)
    if not await _second_read_agrees(op, snapshot, wanted):
        return None
    # This checks the header again. A new snapshot of the same file means that the header changed.
    # If it is of another file, then the file that was read has only lost its name.
    latest = await file.current_snapshot(op)
    return snapshot if latest is snapshot or not latest.is_same_file(snapshot) else None


async def _second_read_agrees(op: Operation, snapshot: FileSnapshot, wanted: ByteSelection) -> bool:
    count = min(REREAD_BATCH_BYTES // min(wanted.run_bytes, REREAD_PIECE_BYTES), MAX_TABLE_PIECES)
    for pieces in wanted.batches(0, REREAD_PIECE_BYTES, count):
        start, end = int(pieces[1, 0]), int(pieces[1:, -1].sum())
        again = np.empty(end - start, np.uint8)
        pieces[1] += again.ctypes.data - start
        transfer = snapshot.make_transfer(False, HOST, again, _coalesce.join_adjacent(pieces))
        async with OperationGroup(op, snapshot.operations) as group:
            group.start("read", [transfer], snapshot.transfer)
        if not await op.run_in_thread(functools.partial(_holds, op.transfers[0], start, again)):
            return False
    return True


def _holds(result: Transfer, start: int, expected: NDArray[np.uint8]) -> bool:
    return all(
        copy_out(result.device, result.address + start + part.start, part.stop - part.start)
        == expected[part].tobytes()
        for part in paced_slices(expected.size, REREAD_PIECE_BYTES)
    )
