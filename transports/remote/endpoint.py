"""What the UCX and libfabric endpoints have in common.

A link is two connected endpoints, one in the client and one in the server. It carries tagged
messages straight from one buffer to another. It has two lanes, each with an endpoint of the
library's own, because a small message would otherwise wait behind the large ones.

No message is ever cancelled: it completes, or its endpoint is closed.
"""

import abc
import asyncio
import copy
import errno
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from gpuio._base.errors import UnavailableError
from gpuio.transports.remote.connection import silence_error
from gpuio.transports.remote.loops import ShieldedFuture

PROBE_TAG = 0
"""A new link is tested by a probe: one byte each way on each lane, under this tag."""
PROBE_TIMEOUT_S = 3.0


class Messages(NamedTuple):
    """Spans of memory to send or receive, in order, under one tag.

    Each span is one message, unless it is too long for the library.
    """

    sending: bool
    small_lane: bool
    tag: int
    device: int
    spans: Iterable[tuple[int, int]]
    """The address and the size of each span."""
    keep: object = None
    """The owner of the memory. It is leaked if the library never releases the memory."""


class PendingMove(NamedTuple):
    """A call of `FabricEndpoint.move` that the library has not completed."""

    done: ShieldedFuture[None]
    held: Any
    """What must stay alive until then: UCXX's requests, or for libfabric the memory's owner."""
    may_truncate: bool = False
    """Whether a message that is too long for its span counts as received."""


class RegistrationError(OSError):
    """The memory cannot be registered with the card. No message began, and the link still works."""


class BackendMissingError(UnavailableError):
    """A library or provider that the URI names is not installed. No other path may replace it."""


class FabricEndpoint(abc.ABC):
    """One end of a session's link. It is used only on the thread of the loop that made it."""

    has_cuda: bool
    """Whether it can move GPU memory."""
    transports: list[str]
    """The library's names for the transports that it uses, once it is connected."""
    _unreachable_message: str

    def __init__(self) -> None:
        self.failure: OSError | None = None
        """Why it was closed, or None while it is open."""
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        """A subclass keeps this running while messages are pending, to notice a silent peer."""

    @property
    @abc.abstractmethod
    def address(self) -> bytes:
        """What the peer must pass to `connect`."""

    async def connect(self, address: bytes, timeout_s: float | None = None) -> None:
        """Connect to the peer, which must call this too, and wait for the probe.

        Raise ProtocolError for a bad address. If the probe fails, close the endpoint and raise
        UnavailableError.
        """
        peer = self._check_address(address)
        timeout_s = timeout_s or PROBE_TIMEOUT_S
        timer = self._loop.call_later(timeout_s, self.close, silence_error(timeout_s))
        try:
            await self._connect_and_probe(peer)
        except Exception as error:
            self.close()
            why = error.strerror if isinstance(error, OSError) else error
            raise UnavailableError(f"{self._unreachable_message} ({why})") from None
        finally:
            timer.cancel()

    @abc.abstractmethod
    def move(self, messages: Messages) -> ShieldedFuture[None]:
        """Send or receive. The future is done once the library has released the memory.

        Only `close` can stop it. The call itself raises nothing but RegistrationError.
        """

    @abc.abstractmethod
    def discard(self, small_lane: bool, tag: int, sizes: Sequence[int]) -> ShieldedFuture[None]:
        """Receive and drop the messages of a cancelled read, which the peer sends in any case."""

    def close(self, failure: OSError | None = None) -> None:
        """Close the endpoint, and fail each pending move once nothing can touch its memory."""
        if self.failure:
            return
        self.failure = failure or OSError(errno.ECONNRESET, "The link was closed")
        if self._timer:
            self._timer.cancel()
        for pending, error in self._shut_down(self.failure):
            pending.done.fail(copy.copy(error))

    @abc.abstractmethod
    def _check_address(self, address: bytes) -> Any:
        """Validate and decode the peer's address, because both libraries trust what they parse."""

    @abc.abstractmethod
    async def _connect_and_probe(self, peer: Any) -> None:
        """Connect both lanes to an address from `_check_address`, and exchange the probe."""

    @abc.abstractmethod
    def _shut_down(self, failure: OSError) -> list[tuple[PendingMove, Exception]]:
        """Stop the library. Return each move that was pending, with the error that it ends in."""


def contiguous_spans(address: int, sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Return spans of these sizes, laid end to end from an address."""
    return zip(itertools.accumulate(sizes, initial=address), sizes, strict=False)
