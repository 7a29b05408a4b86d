"""Keeps a fetch from mixing the bytes of two versions of a file that is rewritten in place.

Usually the file's timestamps show that it did not change during the fetch. While they cannot, since
it has only just changed or goes on changing, the fetch reads its bytes twice, past the cache. If
both reads agree, the file held exactly those bytes at a moment between them.
"""

import errno
import functools
from collections.abc import Awaitable, Callable

import numpy as np
from numpy.typing import NDArray

from gpuio._base.errors import FormatError, ShortReadError
from gpuio._core import Operation, OperationGroup
from gpuio.arrays import _coalesce
from gpuio.arrays._array_file import ArrayFile
from gpuio.arrays._file_snapshot import FileSnapshot
from gpuio.arrays._indexing import Selection
from gpuio.device import HOST, copy_out
from gpuio.device._gpu import MAX_PIECES
from gpuio.transports import Transfer

ATTEMPTS = 10
FIRST_PAUSE_S = 0.002
"""It doubles after each attempt, so that a fetch goes on trying for about a second."""
COMPARED_BYTES = 16 << 20
COMPARED_PIECE_BYTES = 1 << 20

Read = Callable[[FileSnapshot, bool], Awaitable[Selection | None]]
"""Fills the result from a version. If the flag is true, it must pass the cache by, and give the
selection that it read. If not, it must have the monitor check whatever it reads from the file."""


async def read_one_version(op: Operation, backing: ArrayFile, read: Read) -> FileSnapshot:
    """Fill the operation's one transfer, as often as it takes. Gives the version that it holds."""
    for attempt in range(ATTEMPTS):
        is_last, generation = attempt == ATTEMPTS - 1, backing.generation
        try:
            if version := await _attempt(op, backing, read, is_first=not attempt):
                return version
        except (FormatError, ShortReadError):
            # A writer such as `np.save` first empties the file, which is whole again soon after.
            await backing.version.monitor.check(op)
            if is_last or (generation and generation == backing.generation):
                raise
        op.moved = 0
        if attempt and not is_last:
            await op.sleep_until(op.core.clock() + FIRST_PAUSE_S * 2**attempt)
    raise OSError(errno.ESTALE, "Another writer kept changing these bytes while they were read")


async def _attempt(
    op: Operation, backing: ArrayFile, read: Read, is_first: bool
) -> FileSnapshot | None:
    version = await backing.current(op)
    if is_first and not version.monitor.is_settled and backing.is_worth_waiting_for(op):
        version = await backing.settled(op)
    monitor, changes = version.monitor, version.monitor.changes
    if is_first and monitor.is_settled:
        await read(version, False)
        return version if changes == monitor.changes else None

    wanted = await read(version, True)
    assert wanted
    await monitor.wait_for_writes(op)
    if not await _reads_the_same(op, version, wanted):
        return None
    # The header is read again too. A file that has been replaced since was not changed by that.
    latest = await backing.current(op)
    return version if latest is version or not latest.is_same_file(version) else None


async def _reads_the_same(op: Operation, version: FileSnapshot, wanted: Selection) -> bool:
    count = min(COMPARED_BYTES // min(wanted.run_bytes, COMPARED_PIECE_BYTES), MAX_PIECES)
    for pieces in wanted.batches(0, COMPARED_PIECE_BYTES, count):
        start, end = int(pieces[1, 0]), int(pieces[1:, -1].sum())
        again = np.empty(end - start, np.uint8)
        pieces[1] += again.ctypes.data - start
        transfer = version.transfer(False, HOST, again, _coalesce.joined(pieces))
        async with OperationGroup(op, version.transfers) as crew:
            crew.start("read", [transfer], version.move)
        if not await op.run_in_thread(functools.partial(_holds, op.transfers[0], start, again)):
            return False
    return True


def _holds(result: Transfer, start: int, expected: NDArray[np.uint8]) -> bool:
    return copy_out(result.device, result.address + start, expected.size) == expected.tobytes()
