"""The keywords that every request takes, for a feature that makes its own operation."""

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
