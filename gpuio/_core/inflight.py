"""The operations that are using one open resource, and the failures that its close will raise."""

import copy
from typing import TypeVar

from gpuio._base.errors import ClosedError
from gpuio._core.operation_info import OperationInfo
from gpuio._core.unretrieved import UnretrievedErrors

Op = TypeVar("Op", bound=OperationInfo)


class InflightSet(set[Op]):
    """The dispatcher keeps an operation in its set for as long as its coroutine runs."""

    __slots__ = ("closed", "first_failed_write", "needs_every_write", "unretrieved")

    def __init__(self) -> None:
        self.closed = False
        """Whether new requests are refused."""
        self.unretrieved: UnretrievedErrors | None = UnretrievedErrors()
        """It is None once the resource is closed or has failed to open. Failures then go to the
        context."""
        self.needs_every_write = False
        """Whether any incomplete write, even one whose failure was retrieved, fails the close."""
        self.first_failed_write: BaseException | None = None

    def check_write(self, op: OperationInfo) -> None:
        """Remember a complete write if it did not write all of its bytes."""
        if op.error:
            self.note_failed_write(op.error)
        elif op.moved < op.nbytes:
            why = f"{op.source} was not replaced: a write was stopped"
            self.note_failed_write(ClosedError(why))

    def note_failed_write(self, error: BaseException) -> None:
        if self.first_failed_write is None:
            # The copy has no traceback, which would hold the frames and buffers of a caller.
            self.first_failed_write = _copy_of(error)
            self.first_failed_write.add_note("A write failed, so the file was not replaced.")


def _copy_of(error: BaseException) -> BaseException:
    try:
        duplicate = copy.copy(error)
    except TypeError:  # Its class cannot be made again from its arguments.
        return ClosedError(str(error))
    duplicate.__notes__ = list(getattr(error, "__notes__", ()))
    return duplicate
