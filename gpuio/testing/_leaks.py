"""Finds requests that a test left under way."""

from gpuio import _forks
from gpuio._operation import LEAVE, Operation, _ids


def mark() -> int:
    return next(_ids)


def since(mark: int) -> list[str]:
    """Each request made after the mark that is not done, in any context, in words."""
    leaked = []
    for dispatcher in list(_forks.dispatchers):
        with dispatcher.lock:
            leaked += [
                op for op in dispatcher.look_at_live() if op.id > mark and _is_the_test_s(op)
            ]
    leaked.sort(key=lambda op: op.id)
    return [f"request {op.id}, the {op.verb} of {op.source!r}, is {op.state}" for op in leaked]


def _is_the_test_s(op: Operation) -> bool:
    """Not what gpuio does unasked, such as reading ahead."""
    return op.request is not None and op.verb != LEAVE
