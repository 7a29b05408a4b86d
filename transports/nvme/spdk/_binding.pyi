"""SPDK's NVMe driver. It is built only where SPDK is installed."""

from typing import final

VERSION: str
COMMAND_BYTES: int

def start(has_huge_pages: bool, /) -> None:
    """Start SPDK. This may be called only once in a process, even if it fails."""

@final
class Controller:
    """An attached controller, which must be closed.

    The constructor raises EHOSTDOWN if a controller on a fabric is not ready within `timeout_s`.
    The text of an OSError from the constructor is SPDK's own, and may be empty.
    """

    def __new__(
        cls, transport_id: str, hostnqn: str, hostaddr: str, hostsvcid: str, timeout_s: float, /
    ) -> Controller: ...
    def namespace(self, nsid: int, /) -> tuple[int, int, int, bytes] | None:
        """Return the sizes of a namespace, a sector and its metadata, and the subsystem's name.

        Return None if there is no such namespace. This must not be called during `close`.
        """
    def driver(self) -> object:
        """Return the capsule by which the native engine sends commands to this controller."""
    def flush(self, nsid: int, /) -> None: ...
    def has_failed(self) -> bool:
        """Return whether the connection broke, or was silent for `timeout_s`. That is final."""
    def close(self) -> None:
        """Detach. Commands that are running end with an error, as do all later ones."""
