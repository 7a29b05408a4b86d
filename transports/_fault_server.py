"""The part of the transport protocol by which a running kernel's page faults reach a file.

A transport from outside gpuio needs nothing from here: the faults reach its `File` as ordinary
transfers on host memory. `registry.new_fault_server` makes the one implementation, which is in C.
"""

from typing import Protocol


class FaultServer(Protocol):
    """Polls the fault queue of one kernel view, and answers the faults that warps post there.

    A fault asks the host to read or to write one page of the view's array. One thread drives the
    server, in one of two ways, and neither holds the GIL while it waits:

    - If `File.fault_server` returns a function, the thread calls that function with the server.
    - Otherwise the thread calls `next_batch` in a loop, and has each batch moved as a transfer.

    Any thread may call the other methods.
    """

    def next_batch(self) -> tuple[int, bool, tuple[bytes, bytes, bytes]] | None:
        """Wait for some faults that all read or all write.

        Return the batch's number, whether it writes, and the three rows of its `Transfer.table`.
        Return None once the server is closed and every batch is complete.
        """

    def complete(self, number: int, succeeded: bool, /) -> None:
        """Answer a batch's faults. After a failure, every later fault is refused too."""

    def refuse(self) -> None:
        """Refuse every fault from now on, as after a failure."""

    def close(self) -> None:
        """Take no more faults. The driving thread returns once every batch is complete."""

    def report(self) -> tuple[int, int, int, int, int]:
        """Return a status, the pages and the bytes read, and the pages and the bytes written.

        The status is 0, or the errno of the first failure. It is ERANGE if the file ended before
        the array did. A page counts as written as soon as its write begins.
        """
