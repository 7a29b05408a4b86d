"""What a trace keeps of a request."""

import copy
import math
from typing import NamedTuple

from gpuio._base.priority import Priority
from gpuio._core.operation_info import OperationInfo, Status
from gpuio.transports import Route


class Record(NamedTuple):
    """A trace's record of one request, as it ended or as it stands now.

    Its times are those of `Context.time`.
    """

    verb: str
    """The name of the call, such as "read", "write", "open", "close", "stat" or "rename".

    A call that is made of other requests shows beside the reads and writes that it makes. Those
    are an array's "fetch", "prefetch", "store" and "sync", and "load", "inspect", "save" and a
    save's "capture". A kernel's "view" lasts from its entry to its end.
    """
    source: str
    """The source as it was given, with any secret masked."""
    target: str | None
    """Its mount, drive or server, once that is known."""
    priority: Priority
    """Its class, after any promotion."""
    offset: int | None
    """The offset of its first piece."""
    nbytes: int
    """How many bytes were asked for."""
    transferred: int
    """How many bytes have moved."""
    state: Status
    """As `Request.state`."""
    queued_at: float
    """When the call was made."""
    started_at: float | None
    """When its transport was given the first slice of it, or None until then."""
    done_at: float | None
    """When it ended, or None until then."""
    deadline: float | None
    """When it expires, or None if it never does."""
    missed_deadline: bool
    """Whether it expired, or ended after its deadline."""
    route: Route | None
    """The way that its bytes took."""
    error: BaseException | None
    """What it failed with, or None."""
    user_data: object
    """The value of the call's keyword `user_data`."""
    id: int
    """As `Request.id`."""


def record_of(op: OperationInfo, now: float) -> Record:
    offset = None
    if op.transfers:
        first = op.transfers[0]
        offset = first.offset if first.table is None else int(first.table[0, 0])
    return Record(
        op.verb,
        op.source,
        op.target,
        op.priority,
        offset,
        op.nbytes,
        op.transferred,
        op.status,
        op.submitted_at,
        op.started_at,
        now if op.is_complete else None,
        op.deadline if op.deadline < math.inf else None,
        op.has_missed_deadline(now),
        op.route,
        _without_traceback(op.error) if op.error else None,
        op.user_data,
        op.id,
    )


def _without_traceback(error: BaseException) -> BaseException:
    """Copy an error, since the original gains its catcher's frames, and those hold buffers."""
    try:
        return copy.copy(error)
    except Exception:
        return error
