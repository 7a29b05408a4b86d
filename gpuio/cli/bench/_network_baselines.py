"""The baselines of the remote rows: the same bytes from another process, without gpuio."""

import contextlib
import os
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from gpuio.cli.bench._fixture import BenchFixture, BenchSettings, MiB
from gpuio.cli.bench._peer_process import peer_process
from gpuio.transports.remote.connection import disable_pacing_on_loopback

CONNECTIONS = 8
PINNED_CHUNK_BYTES = 2 * MiB


@contextlib.contextmanager
def sendfile(fixture: BenchFixture) -> Iterator[Callable[[], object]]:
    """Yield a function that fills `fixture.buffer` from a process that calls `sendfile`.

    Each connection carries its own share of the file, and has a thread at either end.
    """
    shares = fixture.buffer.reshape(CONNECTIONS, -1)
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(peer_process(_send_shares, fixture.path, shares.shape[1])).recv()
        sockets = [socket.create_connection(("127.0.0.1", port)) for _ in shares]
        receivers = [_make_receiver(fixture, stack.enter_context(sock)) for sock in sockets]
        pool = stack.enter_context(ThreadPoolExecutor(CONNECTIONS))

        def fetch(number: int) -> None:
            sockets[number].send(bytes([number]))
            receivers[number](shares[number])

        yield lambda: list(pool.map(fetch, range(CONNECTIONS)))


def _send_shares(pipe: Connection, path: str, share_bytes: int) -> None:
    def serve(sock: socket.socket) -> None:
        with sock, open(path, "rb") as file:
            while number := sock.recv(1):
                offset = number[0] * share_bytes
                while offset < (stop := (number[0] + 1) * share_bytes):
                    offset += os.sendfile(sock.fileno(), file.fileno(), offset, stop - offset)

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        ThreadPoolExecutor(CONNECTIONS) as pool,
    ):
        disable_pacing_on_loopback(listener, "127.0.0.1")  # gpuio's server does the same.
        pipe.send(listener.getsockname()[1])
        list(pool.map(serve, [listener.accept()[0] for _ in range(CONNECTIONS)]))


def _make_receiver(fixture: BenchFixture, sock: socket.socket) -> Callable[[Any], None]:
    """Return a function that fills a buffer from the socket.

    For a GPU buffer, it receives one pinned chunk while the previous one is copied to the GPU.
    """

    def fill(memory: Any) -> None:
        view = memoryview(memory)
        while view:
            if not (count := sock.recv_into(view, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError("the sending process has ended")
            view = view[count:]

    if not fixture.settings.gpu:
        return fill
    cuda = fixture.xp.cuda
    pinned = np.frombuffer(
        cuda.alloc_pinned_memory(2 * PINNED_CHUNK_BYTES), np.uint8, 2 * PINNED_CHUNK_BYTES
    )
    slots = [(chunk, cuda.Stream(non_blocking=True)) for chunk in pinned.reshape(2, -1)]

    def fill_on_gpu(share: Any) -> None:
        for index, offset in enumerate(range(0, share.size, PINNED_CHUNK_BYTES)):
            chunk, stream = slots[index % 2]
            stream.synchronize()
            fill(chunk)
            direction = cuda.runtime.memcpyHostToDevice
            cuda.runtime.memcpyAsync(
                share.data.ptr + offset, chunk.ctypes.data, chunk.size, direction, stream.ptr
            )
        for _, stream in slots:
            stream.synchronize()

    return fill_on_gpu


class _BareUcxEndpoint:
    """One end of a UCXX connection with the default settings. It spins while it waits."""

    def __init__(self, pipe: Connection, array: Any) -> None:
        from ucxx._lib import arr, libucxx

        self._worker = libucxx.UCXWorker(libucxx.UCXContext({"NET_DEVICES": "lo"}))
        pipe.send(bytes(self._worker.address))
        address = libucxx.UCXAddress.create_from_buffer(pipe.recv())
        self.endpoint = self._worker.create_endpoint_from_worker_address(address, True)
        self.message = arr.Array(array), libucxx.UCXXTag(1)

    def wait_for(self, requests: list[Any]) -> None:
        for request in requests:
            while not request.completed:
                self._worker.progress_once()
            request.check_error()


@contextlib.contextmanager
def ucxx(fixture: BenchFixture) -> Iterator[Callable[[int], Awaitable[float]]]:
    """Yield a trial that receives a given number of messages, each into all of the buffer.

    The other process has posted its sends before the clock starts.
    """
    with peer_process(_send_array, fixture.settings) as pipe:
        bare = _BareUcxEndpoint(pipe, fixture.buffer)

        async def trial(count: int) -> float:
            fixture.clear(fixture.buffer)
            pipe.send(count)
            pipe.recv()
            started = time.perf_counter()
            bare.wait_for([bare.endpoint.tag_recv(*bare.message) for _ in range(count)])
            seconds = time.perf_counter() - started
            fixture.verify_start(fixture.buffer)
            return count * fixture.size / seconds

        yield trial


def _send_array(pipe: Connection, settings: BenchSettings) -> None:
    fixture = BenchFixture(settings)
    fixture.buffer[:] = fixture.xp.asarray(np.memmap(fixture.path, np.uint8, "r"))
    fixture.verify_start(fixture.buffer)  # This also waits for the copy above.
    bare = _BareUcxEndpoint(pipe, fixture.buffer)
    with contextlib.suppress(EOFError):
        while True:
            requests = [bare.endpoint.tag_send(*bare.message) for _ in range(pipe.recv())]
            pipe.send(None)
            bare.wait_for(requests)
