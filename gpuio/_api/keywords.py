"""The keywords that every call takes if it makes a request.

`priority` is "urgent", "normal" or "background", or that member of `Priority`. Each mount, drive or
server is a *target* with a queue of its own. On a busy target, each priority class gets about eight
times the share of the next, so none starves.

`timeout` is in seconds from the call, and `deadline` is a value of `Context.time`. A request that
has expired is stopped, or never started, and raises `DeadlineError`. Within a class, the earliest
deadline goes first. A request that has none gets every fourth turn once it has waited for a second.
Otherwise the large requests of a class finish in the order that they came, and a small one, of up
to 4 MiB, does not wait for them.

`after` is for calls that are given [buffers][buffers]. It is a stream or an event to follow in
place of the caller's current streams, or "idle" if nothing is using the buffer.

`user_data` is any value. It becomes `Request.user_data`, and shows in traces.

`wait=False` makes a blocking context return the `Request` at once, as an async one always does.
Pipelines do not take it.
"""

from typing import Any

from gpuio._base.priority import Priority


def request_keywords(
    priority: Priority | str,
    timeout: float | None,
    deadline: float | None,
    user_data: object,
    **others: object,
) -> dict[str, Any]:
    """Gather them in a dict, as `Operation` names them."""
    return dict(others, priority=priority, timeout=timeout, deadline=deadline, user_data=user_data)
