"""Which requests have which bytes of a fake GPU buffer."""

import contextlib
import functools
import itertools
import threading
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Any

from gpuio._core.operation import Operation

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

    It fails the test even if the application catches it, unless it was `expected`.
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


def mark() -> int:
    """The present, for `take_misuses`."""
    return next(_numbers)


def take_misuses(since: int = 0) -> list[BufferInUseError]:
    with _lock:
        return [_misuses.pop(number) for number in list(_misuses) if number > since]


class Ledger:
    """One allocation's. A read has its bytes to itself; a write shares them with all who only look.

    Nothing tells it when a request ends: a claim is dropped when it is next seen to have lapsed.
    """

    def __init__(self, memory: Any) -> None:
        self._memory = memory  # a request keeps us, and so this
        self.start: int = memory.ctypes.data
        self.end: int = self.start + memory.nbytes
        self._filling: dict[int, list[Claim]] = {}  # by page
        self._sending: dict[int, list[Claim]] = {}

    def is_blank(self) -> bool:
        return not (self._filling or self._sending)

    def check(self, runs: Iterable[Run], changes: bool, deed: str) -> None:
        __tracebackhide__ = True
        tables = (self._filling, self._sending) if changes else (self._filling,)
        with _lock:
            for (start, end), claims in itertools.product(runs, tables):
                for page in _pages(start, end) if claims else ():
                    for low, high, op in _prune(claims, page):
                        if low < end and start < high:
                            raise self._misuse(deed, max(low, start), op)

    def claim(self, runs: Iterable[Run], op: Operation, fills: bool) -> None:
        claims = self._filling if fills else self._sending
        with _lock:
            for start, end in runs:
                for page in _pages(start, end):
                    entries = claims.setdefault(page, [])
                    if len(entries).bit_count() == 1:  # seldom, so that the cost stays linear
                        entries[:] = [e for e in entries if e[2] is op or _holds_on(e[2])]
                    entries.append((start, end, op))

    def _misuse(self, deed: str, address: int, op: Operation) -> BufferInUseError:
        advice = "await the request first"
        if op.is_stalled:
            advice = "after a StalledError, a buffer must not be used again"
        error = _misuses[next(_numbers)] = BufferInUseError(
            f"a GPU buffer was {deed} while request {op.id}, the {op.verb} of {op.source!r}, "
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
    """Check a request that is being made against those that have its buffers, and enter it."""
    __tracebackhide__ = True
    for transfer in op.transfers:
        kept: Any = transfer.keep
        owners = [memory[-1] for memory in kept] if transfer.table is not None else [kept]
        ledgers = sorted({o for o in owners if type(o) is Ledger}, key=lambda each: each.start)
        if not ledgers:
            continue
        runs = sorted((at, at + nbytes) for _, at, nbytes in transfer.pieces(0, transfer.nbytes))
        for ledger in ledgers:
            its = runs[bisect_left(runs, (ledger.start,)) : bisect_left(runs, (ledger.end,))]
            ledger.check(its, not transfer.write, f"given to a {op.verb} of {op.source!r}")
            ledger.claim(its, op, not transfer.write)


def _holds_on(op: Operation) -> bool:
    """From the call until the application has been told that it is done."""
    return op.request is not None or op.is_stalled


def _pages(start: int, end: int) -> range:
    return range(start >> PAGE_BITS, ((end - 1) >> PAGE_BITS) + 1)


def _prune(claims: dict[int, list[Claim]], page: int) -> list[Claim]:
    entries = [entry for entry in claims.pop(page, ()) if _holds_on(entry[2])]
    if entries:
        claims[page] = entries
    return entries
