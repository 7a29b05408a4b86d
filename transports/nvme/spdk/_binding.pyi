"""SPDK's NVMe driver. It is built only where SPDK is installed."""

from typing import final

VERSION: str
COMMAND_BYTES: int

def start(has_huge_pages: bool, /) -> None:
    """Once for the process, whether it succeeds or not."""

@final
class Controller:
    """It must be closed. The text of an OSError from making it is SPDK's own, and may be empty.

    Making it raises EHOSTDOWN if a controller on a fabric is not ready within `timeout_s`.
    """

    def __new__(
        cls, transport_id: str, hostnqn: str, hostaddr: str, hostsvcid: str, timeout_s: float, /
    ) -> Controller: ...
    def namespace(self, nsid: int, /) -> tuple[int, int, int, bytes] | None:
        """Its bytes, those of a sector and of that's metadata, and its subsystem's name. It must
        not be called during `close`."""
    def driver(self) -> object:
        """The capsule for the native engine."""
    def flush(self, nsid: int, /) -> None: ...
    def has_failed(self) -> bool:
        """Its connection broke, or it was silent for `timeout_s`. It does not recover."""
    def close(self) -> None:
        """Commands that are running end with an error, as do all later ones."""
