"""Syncs an open file of any transport, and remembers a failure for as long as the file is open.

Linux reports a failed write-back to one fsync, and then takes the pages for clean. The next fsync
succeeds, though the bytes never reached the disk. So the first failure is raised again by every
later sync of that file.

For the same reason, of two fsyncs that run at once only one fails, and the other may return first.
So a file runs one sync at a time, and the requests that arrive meanwhile share the next one.
"""

import errno
import os

from gpuio._base.errors import DeadlineError, StalledError
from gpuio._core.operation import PAUSE, Operation
from gpuio._runtime import thread_pool
from gpuio.transports import File, Soon


class _SyncState:
    """The state of one open file's syncs, which are numbered from 1. It is used under the lock."""

    def __init__(self) -> None:
        self.last_started = 0
        self.last_succeeded = 0
        self.failed_with = 0
        """The errno of the sync that failed, if one has."""
        self.is_running = False
        self.pending: Soon[None] = None
        """What the transport has returned for the sync that is running."""
        self.waiters: dict[Operation, None] = {}


async def sync(op: Operation, file: File) -> None:
    """Make the writes that have ended durable. Use this, and never `File.sync` itself."""
    if not isinstance(syncs := file.context_state, _SyncState):
        syncs = file.context_state = _SyncState()
    # A sync that is running does not count, since it may have begun before those writes ended.
    needed = syncs.last_started + 1
    while syncs.is_running and syncs.last_succeeded < needed:
        op.raise_if_stopped()
        thread_pool.promote(syncs.pending, op.priority)
        syncs.waiters[op] = None
        await PAUSE
    if syncs.last_succeeded < needed:
        raise_if_failed(file)
        await _run(op, file, syncs)


def raise_if_failed(file: File) -> None:
    """Raise if a sync of this file has failed."""
    if isinstance(syncs := file.context_state, _SyncState) and (code := syncs.failed_with):
        raise OSError(
            code,
            f"An earlier sync failed ({os.strerror(code)}), so what was written may be lost. "
            "Open the file again, and repeat the writes since the last sync that succeeded",
        )


async def _run(op: Operation, file: File, syncs: _SyncState) -> None:
    syncs.last_started += 1
    syncs.is_running = True
    try:
        syncs.pending = file.sync()
        await op.wait_for(syncs.pending)
        syncs.last_succeeded = syncs.last_started
    except Exception as error:
        if error is not op.stop_reason and not _was_not_carried_out(error):
            syncs.failed_with = getattr(error, "errno", None) or errno.EIO
        raise
    finally:
        syncs.is_running, syncs.pending = False, None
        waiters, syncs.waiters = syncs.waiters, {}
        for waiter in waiters:
            waiter.wake()


def _was_not_carried_out(error: Exception) -> bool:
    """Whether a server only turned the request away, or stopped waiting for it. If its fsync did
    fail, the server remembers that, and tells the next request."""
    if isinstance(error, DeadlineError | StalledError):
        return True
    return isinstance(error, OSError) and error.errno in (errno.EAGAIN, errno.ECANCELED)
