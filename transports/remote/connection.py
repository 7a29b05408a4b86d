"""Frames on one socket. It reads no byte ahead, so that workers can take a payload from there."""

import asyncio
import contextlib
import errno
import ipaddress
import socket

from gpuio.transports.remote import wire
from gpuio.transports.remote.wire import Frame

PATIENCE_S = 8.0
"""For a peer that has begun something, and moves no byte of it."""

_OPTIONS = (
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    # These end an idle connection to a machine that is gone, in half a minute.
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 15),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
)


class Connection:
    """One task at a time may receive. Any may post."""

    def __init__(self, sock: socket.socket, patience_s: float = PATIENCE_S) -> None:
        sock.setblocking(False)
        for option in _OPTIONS:
            sock.setsockopt(*option)
        self.socket = sock
        self.fd = sock.fileno()
        self.patience_s = patience_s
        self.is_waiting = False
        """For the peer."""
        self._loop = asyncio.get_running_loop()
        self._outbox = bytearray()
        self._sent_bytes = 0
        self._emptied = asyncio.Event()

    @property
    def local_address(self) -> str:
        return str(self.socket.getsockname()[0])

    def post(self, *parts: Frame | bytes | memoryview) -> None:
        """Never waits, so no cancel can tear a frame. A failure shows in the next `receive`."""
        data = [part.encode() if isinstance(part, Frame) else part for part in parts]
        sent = 0 if self._outbox else self._send(data)
        for part in data:
            if sent < len(part):
                if not self._outbox:
                    self._emptied.clear()
                    self._loop.add_writer(self.fd, self._flush)
                self._outbox += part[sent:]
            sent = max(sent - len(part), 0)

    async def drain(self) -> None:
        """Wait until the kernel has all that was posted."""
        while self._outbox:
            before, self.is_waiting = self._sent_bytes, True
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._emptied.wait(), self.patience_s)
            self.is_waiting = False
            if self._outbox and self._sent_bytes == before:
                raise silence(self.patience_s)

    async def receive(self) -> Frame:
        await self.ready(writing=False, timeout_s=None)  # which also lets other tasks run
        frame, length = wire.decode_header(await self.receive_bytes(wire.HEADER.size))
        return frame._replace(body=await self.receive_bytes(length)) if length else frame

    async def receive_bytes(self, count: int) -> bytes:
        parts = []
        while count:
            try:
                parts.append(part := self.socket.recv(count))
            except BlockingIOError:
                await self.wait(writing=False)
                continue
            if not part:
                raise OSError(errno.ECONNRESET, "The peer has closed the connection")
            count -= len(part)
        return b"".join(parts)

    async def wait(self, writing: bool) -> None:
        if not await self.ready(writing, self.patience_s):
            raise silence(self.patience_s)

    async def ready(self, writing: bool, timeout_s: float | None) -> bool:
        """To ask about writing, `drain` first."""
        loop = self._loop
        outcome: asyncio.Future[bool] = loop.create_future()
        watch = loop.add_writer if writing else loop.add_reader
        watch(self.fd, _settle, outcome, True)
        timer = timeout_s and loop.call_later(timeout_s, _give_up_soon, outcome)
        self.is_waiting = True
        try:
            return await outcome
        finally:
            self.is_waiting = False
            (loop.remove_writer if writing else loop.remove_reader)(self.fd)
            if timer:
                timer.cancel()

    def hang_up(self) -> None:
        """Wakes a task that receives. And a forked child's copy then keeps nothing open."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """No task may be receiving."""
        if self._outbox:
            self._stop_flushing()
        self.hang_up()
        self.socket.close()

    def _send(self, data: list[bytes | memoryview]) -> int:
        try:
            sent = self.socket.sendmsg(data, (), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except OSError:
            self.hang_up()
            return sum(map(len, data))
        self._sent_bytes += sent
        return sent

    def _flush(self) -> None:
        with memoryview(self._outbox) as view:
            sent = self._send([view])
        del self._outbox[:sent]
        if not self._outbox:
            self._stop_flushing()

    def _stop_flushing(self) -> None:
        self._outbox.clear()
        self._loop.remove_writer(self.fd)
        self._emptied.set()


def silence(seconds: float = PATIENCE_S) -> OSError:
    return OSError(errno.ECONNABORTED, f"The peer has not answered for {seconds:g} s")


def spare_pacing(sock: socket.socket, address: str) -> None:
    """Before connecting or accepting. Loopback has no congestion, and where the default is BBR its
    timers cost as much as the copying."""
    if is_loopback(address):
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def is_loopback(address: str) -> bool:
    parsed = ipaddress.ip_address(address.partition("%")[0])
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def _give_up_soon(outcome: asyncio.Future[bool]) -> None:
    """After one more turn, lest a loop that was itself held up blame the peer."""
    outcome.get_loop().call_later(0.001, _settle, outcome, False)


def _settle(outcome: asyncio.Future[bool], value: bool) -> None:
    if not outcome.done():
        outcome.set_result(value)
