"""Tracks which requests have borrowed which bytes of a fake GPU buffer.

Each allocation has a table of its borrowed bytes. The first fake buffer wraps `Operation.plan`, so
that every request is checked against those tables.
"""

import contextlib
import functools
import itertools
import threading
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Any

from gpuio._core.operation import Operation
from gpuio._runtime import fork

PAGE_BITS = 16

Run = tuple[int, int]
"""A start and an end address."""
Claim = tuple[int, int, Operation]
"""A run, and the request that has it."""

_lock = threading.RLock()
_numbers = itertools.count(1)
_misuses: dict[int, "BufferInUseError"] = {}


class BufferInUseError(AssertionError):
    """A fake GPU buffer was used while a transfer had it.

    It fails the test even if the application catches it, unless it was raised within
    `with BufferInUseError.expected():`.
    """

    @classmethod
    @contextlib.contextmanager
    def expected(cls) -> Iterator[None]:
        """Like `pytest.raises`, for a block that misuses a buffer on purpose."""
        before = mark()
        with contextlib.suppress(cls):
            yield
        if not take_misuses(before):
            raise AssertionError("no buffer was used while a transfer had it")


def _renew_lock() -> None:
    """A forked child does not have the thread that may have been holding the lock."""
    global _lock
    _lock = threading.RLock()


fork.after_fork(_renew_lock)


def mark() -> int:
    """Return a mark of the present, for `take_misuses`."""
    return next(_numbers)


def take_misuses(since: int = 0) -> list[BufferInUseError]:
    with _lock:
        return [_misuses.pop(number) for number in list(_misuses) if number > since]


class BorrowTable:
    """The claims on one allocation.

    A read has its bytes to itself, and a write shares them with whatever only reads them. Nothing
    tells the table when a request ends. It drops that request's claims when it next meets them.
    """

    def __init__(self, memory: Any) -> None:
        self._memory = memory  # A request keeps this table alive, and so the memory too.
        self.start: int = memory.ctypes.data
        self.end: int = self.start + memory.nbytes
        self._filling: dict[int, list[Claim]] = {}  # Both tables are keyed by page.
        self._sending: dict[int, list[Claim]] = {}

    def is_blank(self) -> bool:
        return not (self._filling or self._sending)

    def check(self, runs: Iterable[Run], changes: bool, action: str) -> None:
        __tracebackhide__ = True
        tables = (self._filling, self._sending) if changes else (self._filling,)
        with _lock:
            for (start, end), claims in itertools.product(runs, tables):
                for page in _pages(start, end) if claims else ():
                    for low, high, op in _prune(claims, page):
                        if low < end and start < high:
                            raise self._misuse(action, max(low, start), op)

    def claim(self, runs: Iterable[Run], op: Operation, fills: bool) -> None:
        claims = self._filling if fills else self._sending
        with _lock:
            for start, end in runs:
                for page in _pages(start, end):
                    entries = claims.setdefault(page, [])
                    # Pruning only at powers of two keeps the cost linear.
                    if len(entries).bit_count() == 1:
                        entries[:] = [e for e in entries if e[2] is op or _still_borrows(e[2])]
                    entries.append((start, end, op))

    def _misuse(self, action: str, address: int, op: Operation) -> BufferInUseError:
        advice = "await the request first"
        if op.is_stalled:
            advice = "after a StalledError, a buffer must not be used again"
        error = _misuses[next(_numbers)] = BufferInUseError(
            f"a GPU buffer was {action} while request {op.id}, the {op.verb} of {op.source!r}, "
            f"had its byte {address - self.start}: {advice}"
        )
        return error


@functools.cache
def check_every_request() -> None:
    """From now on, show each request's buffers to `claim_for`, in every context."""
    plan = Operation.plan

    def plan_and_claim(op: Operation, *args: Any) -> None:
        __tracebackhide__ = True
        plan(op, *args)
        claim_for(op)

    Operation.plan = plan_and_claim  # type: ignore[method-assign, assignment]


def claim_for(op: Operation) -> None:
    """Check a request that is being made against the claims on its buffers, and add its own."""
    __tracebackhide__ = True
    for transfer in op.transfers:
        kept: Any = transfer.keep
        owners = kept if isinstance(kept, list) else [kept]
        tables = sorted({o for o in owners if type(o) is BorrowTable}, key=lambda each: each.start)
        if not tables:
            continue
        runs = sorted((at, at + nbytes) for _, at, nbytes in transfer.pieces(0, transfer.nbytes))
        for borrows in tables:
            its = runs[bisect_left(runs, (borrows.start,)) : bisect_left(runs, (borrows.end,))]
            borrows.check(its, not transfer.write, f"given to a {op.verb} of {op.source!r}")
            borrows.claim(its, op, not transfer.write)


def _still_borrows(op: Operation) -> bool:
    """A request borrows its buffer until the application has been told that it is done."""
    return op.request is not None or op.is_stalled


def _pages(start: int, end: int) -> range:
    return range(start >> PAGE_BITS, ((end - 1) >> PAGE_BITS) + 1)


def _prune(claims: dict[int, list[Claim]], page: int) -> list[Claim]:
    entries = [entry for entry in claims.pop(page, ()) if _still_borrows(entry[2])]
    if entries:
        claims[page] = entries
    return entries
