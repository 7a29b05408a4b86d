"""The part of the transport protocol by which an array notices that its file has changed."""

from concurrent.futures import Future
from typing import NamedTuple, Protocol


class Revision(NamedTuple):
    """Which object a name or an open file is, and when that object last changed."""

    identity: object
    """A value that is equal for two revisions of one object, and differs for two objects."""
    size: int
    """The object's length in bytes."""
    mtime_ns: int
    """When the object's bytes last changed."""
    ctime_ns: int
    """When anything about the object last changed. A writer cannot set this time back."""
    links: int
    """How many names the object has, or 0 if that is not known."""


class Observer(Protocol):
    """Gives the revisions of one open file. `Transport.observe` returns it.

    Its methods follow the rules of a transport's. It is not used after its file's `close`.
    """

    tick_s: float
    """Two changes that are less than this far apart may get the same timestamps."""
    shares_our_clock: bool
    """Whether the timestamps come from this machine's clock."""

    def of_file(self) -> Revision | Future[Revision]:
        """Return the revision of the object that is open."""

    def of_name(self) -> Revision | Future[Revision]:
        """Return the revision of the object that the source names now.

        An array calls this at every fetch. If it answers without a future, then any thread may
        call it, even while the file is being closed.
        """

    def wait_for_writes(self) -> Future[None] | None:
        """Wait for other writers' calls that have set the timestamps and are still copying bytes.

        Return a future of their end, or None if there is nothing to wait for.
        """
