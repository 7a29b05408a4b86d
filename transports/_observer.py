"""The part of the transport protocol by which an array notices that its file has changed."""

from concurrent.futures import Future
from typing import NamedTuple, Protocol


class Revision(NamedTuple):
    """Which object a name or an open file is, and when that object last changed."""

    identity: object
    """It is equal for two revisions of one object, and differs for two objects."""
    size: int
    mtime_ns: int
    ctime_ns: int
    """Unlike `mtime_ns`, a writer cannot set this back."""
    links: int
    """How many names the object has, or 0 if that is not known."""


class Observer(Protocol):
    """Gives the revisions of one open file. It is not used after that file's `close`."""

    tick_s: float
    """Two changes that are less than this far apart may get the same timestamps."""
    shares_our_clock: bool
    """Whether the timestamps come from this machine's clock."""

    def of_file(self) -> Revision | Future[Revision]:
        """The revision of the object that is open."""

    def of_name(self) -> Revision | Future[Revision]:
        """The revision of the object that the source names now. An array asks at every fetch.

        If it answers without a future, any thread may call it, also while the file is being closed.
        """

    def wait_for_writes(self) -> Future[None] | None:
        """Wait for writes that have set the timestamps already, and are still copying bytes."""
