"""What a trace keeps of a request."""

import copy
import math
from typing import Any, NamedTuple

from gpuio._operation import Operation, State
from gpuio._priority import Priority
from gpuio.transports import Route


class Record(NamedTuple):
    """One request, as it ended or as it stands. Times are those of `Context.time`."""

    verb: str
    """read, write, open, close, map, stat, list, rename or remove; of arrays also fetch, prefetch,
    store, sync and view."""
    source: str
    target: str | None
    priority: Priority
    """After any promotion."""
    offset: int | None
    """Of its first piece."""
    nbytes: int
    transferred: int
    state: State
    queued_at: float
    started_at: float | None
    done_at: float | None
    deadline: float | None
    missed_deadline: bool
    route: Route | None
    error: BaseException | None
    user_data: Any
    id: int


def record_of(op: Operation, now: float) -> Record:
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
        op.state,
        op.began,
        op.started,
        now if op.concluded else None,
        op.deadline if op.deadline < math.inf else None,
        op.has_missed(now),
        op.route,
        _bare(op.error) if op.error else None,
        op.user_data,
        op.id,
    )


def _bare(error: BaseException) -> BaseException:
    """A copy, since the original gains its catcher's frames, and those hold buffers."""
    try:
        return copy.copy(error)
    except Exception:
        return error
