"""The binding of libfabric, with a progress thread for each endpoint. Load it by `_library`."""

from typing import final

@final
class Endpoint:
    """Exchanges reliable tagged messages with one peer. One thread at a time may use it."""

    def __new__(
        cls, provider: str, node: str | None, registers: bool, for_gpu: bool, /
    ) -> Endpoint:
        """Open a port. This blocks. `provider` is a name from `providers`, for these arguments."""
    def describe(self) -> tuple[bytes, str | None, bool]:
        """Return its address, its device's name, and whether the device can reach GPU memory."""
    def connect(self, address: bytes, /) -> None:
        """Set the peer, and start the progress thread. No packet is sent until a message is."""
    def submit(
        self,
        batch_id: int,
        sending: bool,
        first_tag: int,
        device: int,
        spans: list[tuple[int, int]],
        /,
    ) -> None:
        """Queue a batch: a message for each address and size, under consecutive tags.

        The memory must stay valid until `drain` returns `batch_id`, or `close` returns True. An
        OSError means that it cannot be registered: nothing was queued, and the endpoint still
        works.
        """
    def drain(self) -> tuple[list[int], str | None]:
        """Return the IDs of the completed batches, and the endpoint's failure if it has one."""
    def completed_messages(self) -> int:
        """Return how many messages have completed so far."""
    def fileno(self) -> int:
        """Return a descriptor that is readable when there is something to drain."""
    def close(self) -> bool:
        """Close the endpoint. Return whether the provider has released all memory."""

def providers(provider: str, node: str | None, registers: bool, for_gpu: bool, /) -> list[str]:
    """Return the full names, such as "verbs;ofi_rxm", under which a provider suits gpuio.

    `node` is an IP address to bind. `registers` offers to register host memory, and `for_gpu` asks
    for FI_HMEM. The first call initialises libfabric.
    """

def version() -> str:
    """Return the version of the library that was loaded."""
