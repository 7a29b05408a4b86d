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
    """The name of the call, such as "read", "open" or "fetch". docs/observing.md lists them all."""
    source: str
    target: str | None
    priority: Priority
    """Its class, after any promotion."""
    offset: int | None
    """The offset of its first piece."""
    nbytes: int
    transferred: int
    state: Status
    queued_at: float
    started_at: float | None
    done_at: float | None
    deadline: float | None
    missed_deadline: bool
    route: Route | None
    error: BaseException | None
    user_data: object
    id: int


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
