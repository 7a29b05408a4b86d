"""Servers in processes of their own, a TCP proxy that can be cut, and a client of bare frames."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
from urllib.parse import urlsplit

from gpuio.transports import Mode
from gpuio.transports.remote import handshake, wire
from gpuio.transports.remote.connection import FrameConnection
from gpuio.transports.remote.security import Security
from gpuio.transports.remote.wire import Frame, Kind
from tests.support import ROOT

LISTENING = "0A"  # This is the state of a socket, as /proc/net/tcp shows it.


class ServerProcess:
    """Runs `gpuio serve`, or a program that prints a server's URL."""

    def __init__(self, *arguments, program=None, **environment):
        start = (
            ["-c", textwrap.dedent(program)] if program else ["-m", "gpuio", "serve", "--port=0"]
        )
        self.process = subprocess.Popen(
            [sys.executable, *start, *map(str, arguments)],
            env={**os.environ, **environment},
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.url = self.process.stdout.readline().strip()
        assert self.url.startswith("rdma://"), self.process.communicate()
        self.port = urlsplit(self.url).port
        self.stderr = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        self.wait()

    def wait(self):
        if self.stderr is None:
            try:
                self.stderr = self.process.communicate(timeout=40)[1]
            finally:
                self.process.kill()
            assert "Traceback" not in self.stderr, self.stderr
        return self.process.returncode

    def kill(self):
        self.process.kill()
        self.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def descriptors(self):
        folder = f"/proc/{self.process.pid}/fd"
        found = []
        for fd in os.listdir(folder):
            with contextlib.suppress(FileNotFoundError):
                found.append(os.readlink(f"{folder}/{fd}"))
        return found

    def _tcp_sockets(self):
        """Return the rows of /proc/net/tcp that are this process's."""
        with open(f"/proc/{self.process.pid}/net/tcp") as table:
            rows = [line.split() for line in table]
        ours = set(self.descriptors())
        return [row for row in rows if f"socket:[{row[9]}]" in ours]

    def listening_ports(self):
        return {row[1] for row in self._tcp_sockets() if row[3] == LISTENING}

    def has_unread_bytes(self):
        queues = (row[4] for row in self._tcp_sockets() if row[3] != LISTENING)
        return any(int(each.partition(":")[2], 16) for each in queues)

    def own_memory(self):
        with open(f"/proc/{self.process.pid}/status") as status:
            return next(int(x.split()[1]) << 10 for x in status if x.startswith("RssAnon"))


class TcpProxy:
    """Forwards connections to a server, and keeps the start of each in `seen`.

    `passes(n, inbound, so_far)` says whether more bytes may go on the nth connection. While it says
    no, that direction is silent. The proxy reads up to `step_bytes` from a socket at a time.
    `alter(n, inbound, so_far, data)` returns what to send in place of those.
    """

    def __init__(
        self,
        port,
        passes=lambda number, inbound, so_far: True,
        step_bytes=1 << 16,
        near="127.0.0.1",
        far="127.0.0.1",
    ):
        self.alter, self._far = lambda number, inbound, so_far, data: data, far
        self._step_bytes = step_bytes
        self.passes, self.seen, self.connections = passes, bytearray(), 0
        self._port, self._sockets, self._threads = port, [], []
        self._listener = socket.create_server((near, 0))
        self.url = f"rdma://{near}:{self._listener.getsockname()[1]}"
        self._closed, self.is_holding = threading.Event(), False
        self._start(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        self.cut()
        for thread in self._threads:
            thread.join()
        for each in (self._listener, *self._sockets):
            each.close()

    def cut(self, first=None, skip=0):
        """Shut down the connections so far, or the `first` so many, except the first `skip`."""
        for each in self._sockets[2 * skip : first and 2 * first]:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _start(self, *call):
        self._threads.append(threading.Thread(target=call[0], args=call[1:]))
        self._threads[-1].start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection((self._far, self._port))
                self._sockets += [near, far]
                number, self.connections = self.connections, self.connections + 1
                self._start(self._copy, number, True, near, far)
                self._start(self._copy, number, False, far, near)

    def _copy(self, number, inbound, origin, to):
        so_far = 0
        to.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while data := origin.recv(self._step_bytes):
                while not self.passes(number, inbound, so_far):
                    self.is_holding = True
                    if self._closed.wait(0.005):
                        return
                self.seen += data[: max(4096 - so_far, 0)]
                to.sendall(self.alter(number, inbound, so_far, data))
                so_far += len(data)
            to.shutdown(socket.SHUT_WR)


class RawClient:
    """A session with a server, on which a test sends whatever frames it likes."""

    def __init__(self, url, token=None, use_tls=False, trusted=False):
        self._port, self._all, self._number = urlsplit(url).port, [], 0
        self._security, self.use_tls = Security(token, trusted), use_tls

    async def __aenter__(self):
        self.control, self.session = await self.authenticate(handshake.NEW_SESSION)
        return self

    async def __aexit__(self, *_):
        self.close()

    def close(self):
        for connection in self._all:
            connection.close()

    def connect(self):
        self._all.append(FrameConnection(socket.create_connection(("127.0.0.1", self._port))))
        return self._all[-1]

    async def authenticate(self, session):
        connection = self.connect()
        return connection, (
            await handshake.authenticate_to_server(
                connection, self._security, session, self.use_tls
            )
        ).session

    async def data_connection(self):
        return (await self.authenticate(self.session))[0]

    def send(self, kind, **fields):
        self._number += 1
        self.control.post(Frame(kind, id=self._number, **fields))
        return self._number

    async def request(self, kind, **fields):
        self.send(kind, **fields)
        return await self.control.receive()

    async def open(self, name, mode=Mode.READ):
        reply = await self.request(Kind.OPEN, flags=wire.OPEN_MODES.index(mode), body=name + b"\0")
        assert reply.kind is Kind.DONE, reply
        return reply.id


def transfer_frame(kind, handle, *pieces, **fields):
    """Return a READ or WRITE of these pieces, each an offset and a size."""
    body = b"".join(value.to_bytes(8, "little") for piece in pieces for value in piece)
    return Frame(kind, handle=handle, count=sum(size for _, size in pieces), body=body, **fields)


async def is_closed(connection):
    """Return whether the server closes a connection soon, whatever it sends first."""
    try:
        async with asyncio.timeout(3):
            while True:
                await connection.receive_bytes(1)
    except ConnectionError:
        return True
    except TimeoutError:
        return False
