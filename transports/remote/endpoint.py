"""A link carries messages straight between two buffers, by UCX or by libfabric."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from gpuio._base.errors import UnavailableError
from gpuio.transports.remote.loops import ShieldedFuture


class Messages(NamedTuple):
    """One for each span of memory, or for each part of a long one, in order, all under one tag."""

    sending: bool
    express: bool
    tag: int
    device: int
    spans: Iterable[tuple[int, int]]
    """The address and size of each."""
    keep: object = None
    """What keeps that memory alive, should the library never let go of it."""


class UnregisteredError(OSError):
    """The device cannot be given this memory. No message was begun, and the link is unharmed."""


class BackendMissingError(UnavailableError):
    """What was asked for by name is not installed, and no other path is to stand in for it."""


class Endpoint(Protocol):
    """One session's. All of its methods run on one loop's thread."""

    has_cuda: bool
    transports: list[str]
    """The library's names for those that it uses, once it is connected."""
    failure: OSError | None

    @property
    def address(self) -> bytes: ...

    async def connect(self, address: bytes, patience_s: float | None = None) -> None:
        """Ends once the peer has called this too, and a message has crossed each way."""

    def move(self, messages: Messages) -> ShieldedFuture[None]:
        """Done once the library has let go of the memory. Only `close` can stop it.

        The call itself raises nothing but UnregisteredError.
        """

    def discard(self, express: bool, tag: int, sizes: Sequence[int]) -> ShieldedFuture[None]:
        """Take messages that nobody wants now."""

    def close(self, failure: OSError | None = None) -> None:
        """Fails what is under way, once nothing can touch its memory."""


def end_to_end(address: int, sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Spans of these sizes, in one stretch of memory."""
    return zip(itertools.accumulate(sizes, initial=address), sizes, strict=False)
