"""The priority classes."""

import enum


class Priority(enum.IntEnum):
    """A request's class. On a busy target, each gets about eight times the share of the next.

    A call takes a member, or its name in lower case, such as "urgent".
    """

    URGENT = 0
    """For a request that something is waiting for now, such as a row that a query needs."""
    NORMAL = 1
    """The default."""
    BACKGROUND = 2
    """For bulk work that should yield to the rest, such as a checkpoint or a prefetch."""


URGENT, NORMAL, BACKGROUND = Priority  # The core's C code imports these names.

_BY_NAME = {priority.name.lower(): priority for priority in Priority}


def as_priority(value: Priority | str, source: str) -> Priority:
    if isinstance(value, Priority):
        return value
    if isinstance(value, str) and value in _BY_NAME:
        return _BY_NAME[value]
    raise ValueError(f"{source}: unknown priority {value!r}: use one of {', '.join(_BY_NAME)}")
