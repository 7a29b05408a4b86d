"""Messages straight between two buffers, by libfabric. A link's methods run on one loop's thread.

A link has two endpoints, since a small message waits behind the large ones on its own. Its ports
are open only while it is, and closing it is the one way to stop a message.
"""

import asyncio
import contextlib
import copy
import errno
import itertools
import secrets
import socket
import struct
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from gpuio._base.errors import StalledError, UnavailableError
from gpuio._runtime.fork import leak
from gpuio.device import HOST, Pages, _gpu, status_error
from gpuio.transports.remote import wire
from gpuio.transports.remote.connection import PATIENCE_S, is_loopback, silence
from gpuio.transports.remote.endpoint import Messages, UnregisteredError, end_to_end
from gpuio.transports.remote.libfabric import _library
from gpuio.transports.remote.libfabric._providers import Provider
from gpuio.transports.remote.loops import ShieldedFuture, to_thread

if TYPE_CHECKING:
    from gpuio.transports.remote.libfabric._binding import Endpoint

PROBE_TAG = 0
PROBE_S = 3.0
TICK_S = 0.5
UNPACED_BYTES = 16 << 10
# A tag is a request's salted number, and then a message's index. Slingshot matches 48 bits.
NUMBER_BITS, INDEX_BITS = 35, 13
SALT = struct.Struct("<Q")


class Address(NamedTuple):
    provider: str
    salt: int
    """A provider's ports let anyone in, but a stranger cannot guess the tag of a receive."""
    endpoints: tuple[bytes, ...]

    def encode(self) -> bytes:
        return b"".join([self.provider.encode(), b"\0", SALT.pack(self.salt), *self.endpoints])

    @classmethod
    def decode(cls, body: bytes) -> Self:
        provider, _, rest = body.partition(b"\0")
        both = rest[SALT.size :]
        half, odd = divmod(len(both), 2)
        if not half or odd or not provider.isascii():
            raise wire.breach("The libfabric address is damaged")
        return cls(provider.decode(), SALT.unpack_from(rest)[0], (both[:half], both[half:]))


class _Pending(NamedTuple):
    done: ShieldedFuture[None]
    keep: object


class _Channel:
    def __init__(self, endpoint: "Endpoint") -> None:
        self.endpoint = endpoint
        self.pending: dict[int, _Pending] = {}
        self.crossed = self.quiet_ticks = 0


class LibfabricEndpoint:
    def __init__(self, choice: Provider, endpoints: list["Endpoint"], is_client: bool) -> None:
        addresses, devices, reach = zip(*(each.describe() for each in endpoints), strict=True)
        self.has_cuda = all(reach)
        self.transports = [choice.core]
        self.device: str | None = devices[0]
        self.failure: OSError | None = None
        self._choice, self._is_client = choice, is_client
        self._ours = self._theirs = Address(
            choice.provider, secrets.randbits(NUMBER_BITS), addresses
        )
        self._loop = asyncio.get_running_loop()
        self._channels = [_Channel(endpoint) for endpoint in endpoints]
        self._numbers = itertools.count()
        self._timer: asyncio.TimerHandle | None = None
        self._scratch = Pages(wire.MAX_FABRIC_BYTES)
        self._a_byte = [(self._scratch.address, 1)]
        for channel in self._channels:
            self._loop.add_reader(channel.endpoint.fileno(), self._collect, channel)

    @classmethod
    async def open(cls, choice: Provider, is_client: bool) -> Self:
        """Opens the provider's ports."""
        try:
            endpoints = await to_thread(lambda: [_library.new_endpoint(*choice) for _ in range(2)])
            return cls(choice, endpoints, is_client)
        except OSError as error:
            why = f"libfabric's {choice.core} provider cannot start ({error.strerror})"
            raise UnavailableError(why) from None

    @staticmethod
    def provider_of(address: bytes) -> str:
        return Address.decode(address).provider

    @property
    def address(self) -> bytes:
        return self._ours.encode()

    async def connect(self, address: bytes, patience_s: float | None = None) -> None:
        self._theirs = self._vetted(Address.decode(address))
        patience_s = patience_s or PROBE_S
        timer = self._loop.call_later(patience_s, self.close, silence(patience_s))
        try:
            if self.failure:
                raise copy.copy(self.failure)
            for channel, peer in zip(self._channels, self._theirs.endpoints, strict=True):
                channel.endpoint.connect(peer)
            # In turn, so that the client's is the only connection that the provider makes.
            for express in (False, True):
                for sending in (self._is_client, not self._is_client):
                    await self.move(Messages(sending, express, PROBE_TAG, HOST, self._a_byte))
        except OSError as error:
            self.close()
            why = f"libfabric cannot reach the peer by {self._choice.core} ({error.strerror})"
            raise UnavailableError(why) from None
        finally:
            timer.cancel()

    def move(self, messages: Messages) -> ShieldedFuture[None]:
        done: ShieldedFuture[None] = ShieldedFuture()
        messages = messages._replace(spans=_cut(messages.spans))
        go_ahead = messages._replace(sending=not messages.sending, device=HOST, spans=self._a_byte)
        if not self._is_paced(messages):
            self._submit(messages, done)
        elif messages.sending:
            self.move(go_ahead).add_done_callback(lambda _: self._submit(messages, done))
        else:
            self._submit(messages, done)
            self.move(go_ahead)
        return done

    def discard(self, express: bool, tag: int, sizes: Sequence[int]) -> ShieldedFuture[None]:
        """They are taken whole, since to libfabric a message that is cut short is an error."""
        spans = end_to_end(self._scratch.address, sizes)
        return self.move(Messages(False, express, tag, HOST, spans))

    def close(self, failure: OSError | None = None) -> None:
        if self.failure:
            return
        self.failure = failure or OSError(errno.ECONNRESET, "The link was closed")
        if self._timer:
            self._timer.cancel()
        for channel in self._channels:
            self._loop.remove_reader(channel.endpoint.fileno())
            error: Exception = self.failure
            if not channel.endpoint.close():
                leak((self._scratch, [keep for _, keep in channel.pending.values()]))
                error = StalledError("libfabric cannot close its endpoint, and keeps the buffer")
            for done, _ in channel.pending.values():
                done.fail(copy.copy(error))
            channel.pending.clear()

    def _is_paced(self, messages: Messages) -> bool:
        """Whether they wait for a byte that says that their receives are posted, as a write's are.

        This provider would allocate for those that came early, copy them, and leak them if closed.
        """
        return (
            self._choice.provider == _library.RXM_ON_TCP
            and messages.sending != self._is_client
            and any(size > UNPACED_BYTES for _, size in messages.spans)
        )

    def _submit(self, messages: Messages, done: ShieldedFuture[None]) -> None:
        if self.failure:
            return done.fail(copy.copy(self.failure))
        sending, express, tag, device, spans, keep = messages
        salt = (self._theirs if sending else self._ours).salt
        first_tag = (salt + tag) % (1 << NUMBER_BITS) << INDEX_BITS
        channel, number = self._channels[express], next(self._numbers)
        try:
            if device != HOST and (status := _gpu.enter(device)):
                raise status_error(status)
            channel.endpoint.submit(number, sending, first_tag, device, list(spans))
        except OSError as error:
            hint = ": see ulimit -l" if error.errno == errno.ENOMEM else ""
            why = f"libfabric cannot register the memory ({error.strerror}){hint}"
            raise UnregisteredError(error.errno, why) from None
        channel.pending[number] = _Pending(done, keep)
        self._timer = self._timer or self._loop.call_later(TICK_S, self._tick)

    def _vetted(self, theirs: Address) -> Address:
        """The provider trusts what it parses, and would connect to wherever that says."""
        ours, node = self._ours, self._choice.node
        if theirs.provider != ours.provider:
            raise wire.breach("The libfabric address is another provider's")
        if node and is_loopback(node) and not all(map(_is_on_loopback, theirs.endpoints)):
            raise wire.breach("The libfabric address is not on loopback, though its session is")
        return theirs

    def _collect(self, channel: _Channel) -> None:
        numbers, failure = channel.endpoint.drain()
        for number in numbers:
            channel.pending.pop(number).done.set_result(None)
        if failure:
            self.close(OSError(errno.ECONNRESET, f"libfabric failed ({failure})"))

    def _tick(self) -> None:
        """Silence is counted, not timed, lest a stall of our own be blamed on the peer."""
        busy = [channel for channel in self._channels if channel.pending]
        self._timer = self._loop.call_later(TICK_S, self._tick) if busy else None
        for channel in busy:
            before, channel.crossed = channel.crossed, channel.endpoint.crossed()
            channel.quiet_ticks = channel.quiet_ticks + 1 if channel.crossed == before else 0
            if channel.quiet_ticks * TICK_S > PATIENCE_S:
                self.close(silence())


def _cut(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    most = wire.FABRIC_MESSAGE_BYTES
    return [
        (address + at, min(size - at, most))
        for address, size in spans
        for at in range(0, size, most)
    ]


def _is_on_loopback(sockaddr: bytes) -> bool:
    family = int.from_bytes(sockaddr[:2], sys.byteorder)
    packed = sockaddr[4:8] if family == socket.AF_INET else sockaddr[8:24]
    with contextlib.suppress(ValueError):
        return is_loopback(socket.inet_ntop(family, packed))
    return False
