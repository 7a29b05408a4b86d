"""What the remote rows are measured beside: the same bytes from another process, with no gpuio."""

import contextlib
import os
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from gpuio.cli.bench._fixture import MiB, Rig, Settings
from gpuio.cli.bench._subprocesses import companion
from gpuio.transports.remote.connection import spare_pacing

CONNECTIONS = 8
CHUNK_BYTES = 2 * MiB


@contextlib.contextmanager
def sendfile(rig: Rig) -> Iterator[Callable[[], object]]:
    """Gives a call that fills `rig.big`. Each connection has its share of the file, and a thread
    at either end. For a GPU, one pinned chunk is received while the one before it is on the bus."""
    shares = rig.big.reshape(CONNECTIONS, -1)
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(companion(_send_shares, rig.path, shares.shape[1])).recv()
        ends = [socket.create_connection(("127.0.0.1", port)) for _ in shares]
        receivers = [_receiver(rig, stack.enter_context(end)) for end in ends]
        pool = stack.enter_context(ThreadPoolExecutor(CONNECTIONS))

        def fetch(number: int) -> None:
            ends[number].send(bytes([number]))
            receivers[number](shares[number])

        yield lambda: list(pool.map(fetch, range(CONNECTIONS)))


def _send_shares(pipe: Connection, path: str, share_bytes: int) -> None:
    def serve(end: socket.socket) -> None:
        with end, open(path, "rb") as file:
            while number := end.recv(1):
                at = number[0] * share_bytes
                while at < (stop := (number[0] + 1) * share_bytes):
                    at += os.sendfile(end.fileno(), file.fileno(), at, stop - at)

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        ThreadPoolExecutor(CONNECTIONS) as pool,
    ):
        spare_pacing(listener, "127.0.0.1")  # as gpuio does
        pipe.send(listener.getsockname()[1])
        list(pool.map(serve, [listener.accept()[0] for _ in range(CONNECTIONS)]))


def _receiver(rig: Rig, end: socket.socket) -> Callable[[Any], None]:
    def fill(memory: Any) -> None:
        view = memoryview(memory)
        while view:
            if not (count := end.recv_into(view, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError("the sending process has ended")
            view = view[count:]

    if not rig.settings.gpu:
        return fill
    cuda = rig.xp.cuda
    pinned = np.frombuffer(cuda.alloc_pinned_memory(2 * CHUNK_BYTES), np.uint8, 2 * CHUNK_BYTES)
    slots = [(chunk, cuda.Stream(non_blocking=True)) for chunk in pinned.reshape(2, -1)]

    def fill_on_gpu(share: Any) -> None:
        for turn, at in enumerate(range(0, share.size, CHUNK_BYTES)):
            chunk, stream = slots[turn % 2]
            stream.synchronize()
            fill(chunk)
            way = cuda.runtime.memcpyHostToDevice
            cuda.runtime.memcpyAsync(
                share.data.ptr + at, chunk.ctypes.data, chunk.size, way, stream.ptr
            )
        for _, stream in slots:
            stream.synchronize()

    return fill_on_gpu


class _Ucx:
    """One end, with UCXX's own settings, that spins while it waits."""

    def __init__(self, pipe: Connection, array: Any) -> None:
        from ucxx._lib import arr, libucxx

        self._worker = libucxx.UCXWorker(libucxx.UCXContext({"NET_DEVICES": "lo"}))
        pipe.send(bytes(self._worker.address))
        address = libucxx.UCXAddress.create_from_buffer(pipe.recv())
        self.endpoint = self._worker.create_endpoint_from_worker_address(address, True)
        self.message = arr.Array(array), libucxx.UCXXTag(1)

    def finish(self, requests: list[Any]) -> None:
        for request in requests:
            while not request.completed:
                self._worker.progress_once()
            request.check_error()


@contextlib.contextmanager
def ucxx(rig: Rig) -> Iterator[Callable[[int], Awaitable[float]]]:
    """Messages that are each all of `rig.big`, and are waiting when the clock starts."""
    with companion(_send_array, rig.settings) as pipe:
        ours = _Ucx(pipe, rig.big)

        async def trial(count: int) -> float:
            rig.wipe(rig.big)
            pipe.send(count)
            pipe.recv()
            began = time.perf_counter()
            ours.finish([ours.endpoint.tag_recv(*ours.message) for _ in range(count)])
            seconds = time.perf_counter() - began
            rig.verify_start(rig.big)
            return count * rig.size / seconds

        yield trial


def _send_array(pipe: Connection, settings: Settings) -> None:
    rig = Rig(settings)
    rig.big[:] = rig.xp.asarray(np.memmap(rig.path, np.uint8, "r"))
    rig.verify_start(rig.big)  # which also waits for that copy
    ours = _Ucx(pipe, rig.big)
    with contextlib.suppress(EOFError):
        while True:
            requests = [ours.endpoint.tag_send(*ours.message) for _ in range(pipe.recv())]
            pipe.send(None)
            ours.finish(requests)
