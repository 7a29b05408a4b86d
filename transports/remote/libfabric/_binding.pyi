"""libfabric's inline calls, and a thread for each endpoint. Load it through `_library`."""

from typing import final

@final
class Endpoint:
    """Reliable tagged messages to one peer. One thread at a time may use it."""

    def __new__(
        cls, provider: str, node: str | None, registers: bool, for_gpu: bool, /
    ) -> Endpoint:
        """Blocks, and opens a port. `provider` is a name that `providers` gave for the rest."""
    def describe(self) -> tuple[bytes, str | None, bool]:
        """Its address, its device's name, and whether that can reach GPU memory."""
    def connect(self, address: bytes, /) -> None:
        """Name the peer, and start the thread. No packet is sent until a message is."""
    def submit(
        self,
        number: int,
        sending: bool,
        first_tag: int,
        device: int,
        spans: list[tuple[int, int]],
        /,
    ) -> None:
        """Queue a batch: a message for each address and size, under consecutive tags.

        The memory must stay until `number` is drained, or `close` has said so. An OSError means
        that it cannot be registered: nothing was queued, and the endpoint is unharmed.
        """
    def drain(self) -> tuple[list[int], str | None]:
        """The batches that have crossed whole, and why no more will, if the endpoint has failed."""
    def crossed(self) -> int:
        """How many messages have, so far."""
    def fileno(self) -> int:
        """Readable when there is something to drain."""
    def close(self) -> bool:
        """Whether the provider has let go of all memory."""

def providers(provider: str, node: str | None, registers: bool, for_gpu: bool, /) -> list[str]:
    """The full names, such as "verbs;ofi_rxm", under which a provider can do what gpuio needs.

    `node` is an IP address to bind. `registers` offers to register host memory, and `for_gpu` asks
    for FI_HMEM. The first call initialises libfabric.
    """

def version() -> str:
    """Of the library that was loaded."""
