"""Messages straight between two buffers, by UCXX. All of a link's methods run on one loop's thread.

A link has a worker of its own, so its tags are private, its ports are open only while it is, and
nothing can touch a buffer once that worker is no longer driven. It has two endpoints, since a small
message waits behind the large ones on its own.
"""

import asyncio
import collections
import contextlib
import copy
import errno
import hashlib
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gpuio._base.errors import UnavailableError
from gpuio._runtime.fork import leak
from gpuio.device import HOST, _gpu, status_error
from gpuio.device._buffers import span
from gpuio.transports.remote import _ucxx, hardware
from gpuio.transports.remote._ucxx import why_missing
from gpuio.transports.remote.connection import PATIENCE_S, silence
from gpuio.transports.remote.endpoint import Messages
from gpuio.transports.remote.loops import ShieldedFuture, to_thread
from gpuio.transports.remote.wire import Flag, breach

__all__ = ["UcxEndpoint", "features", "why_missing"]

PROBE_TAG = 0
PROBE_S = 3.0
TICK_S = 0.001  # not all that a request waits for makes the worker's descriptor readable
SETTLE_S, SETTLE_ON_GPU_S = 0.2, 20.0
CHECK_BYTES = 8
TRUNCATED = -9  # UCS_ERR_MESSAGE_TRUNCATED


class _Pending(NamedTuple):
    requests: collections.deque[Any]
    is_wanted: bool
    done: ShieldedFuture[None]


def features() -> int:
    """What this end could offer, told without loading UCX."""
    return (
        (0 if why_missing() else Flag.UCX)
        | (Flag.RDMA if hardware.rdma_ports() else 0)
        | (Flag.GDR if hardware.can_reach_gpu_memory() else 0)
    )


class UcxEndpoint:
    def __init__(self, context: Any) -> None:
        # The flag alone is true with no GPU, and UCX would take a GPU's address for the host's.
        self.has_cuda: bool = context.cuda_support and "cuda_copy/" in context.info
        self.transports: list[str] = []
        self.failure: OSError | None = None
        self._loop = asyncio.get_running_loop()
        self._worker = _ucxx.library().UCXWorker(context)
        self._worker.init_blocking_progress_mode()
        self._fd = os.dup(self._worker.epoll_file_descriptor)
        self._endpoints: list[Any] = []
        self._pending: dict[int, _Pending] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._quiet_ticks = 0
        self._has_used_a_gpu = False
        self._scratch = np.zeros(1, np.uint8)
        self._loop.add_reader(self._fd, self._progress)

    @classmethod
    async def open(cls, local_address: str) -> Self:
        """Opens UCX's ports, on the devices that go with a connection from this address."""
        context = await to_thread(lambda: _ucxx.new_context(hardware.devices_for(local_address)))
        try:
            return cls(context)
        except Exception as error:
            raise UnavailableError(f"UCX cannot start ({error})") from None

    @property
    def address(self) -> bytes:
        address = bytes(self._worker.address)
        return address + _check_of(address)

    async def connect(self, address: bytes, patience_s: float | None = None) -> None:
        """Ends once the peer has called this too, and a message has crossed each way."""
        address, check = address[:-CHECK_BYTES], address[-CHECK_BYTES:]
        if not address or check != _check_of(address):  # UCX trusts what it parses
            raise breach("The UCX address is damaged")
        patience_s = patience_s or PROBE_S
        timer = self._loop.call_later(patience_s, self.close, silence(patience_s))
        try:
            peer = _ucxx.library().UCXAddress.create_from_buffer(address)
            for _ in range(2):
                self._endpoints.append(self._worker.create_endpoint_from_worker_address(peer, True))
            spans = [(self._scratch.ctypes.data, 1)]
            for express in (False, True):
                sent = self.move(Messages(True, express, PROBE_TAG, HOST, spans))
                await self.move(Messages(False, express, PROBE_TAG, HOST, spans))
                await sent
            self.transports = _ucxx.transports_of(self._endpoints[0])
        except Exception as error:
            self.close()
            why = error.strerror if isinstance(error, OSError) else error
            raise UnavailableError(f"UCX cannot reach the peer ({why})") from None
        finally:
            timer.cancel()

    def move(self, messages: Messages, is_wanted: bool = True) -> ShieldedFuture[None]:
        """Done once UCX has let go of the memory. A receive cannot be stopped: see `discard`."""
        sending, express, tag, device, spans, _ = messages
        pending = _Pending(collections.deque(), is_wanted, ShieldedFuture())
        if self.failure:
            pending.done.fail(copy.copy(self.failure))
            return pending.done
        self._pending[id(pending)] = pending
        try:
            self._has_used_a_gpu |= device != HOST
            if device != HOST and (status := _gpu.enter(device)):
                raise status_error(status)
            endpoint, label = self._endpoints[express], _ucxx.library().UCXXTag(tag)
            begin = endpoint.tag_send if sending else endpoint.tag_recv
            for address, nbytes in spans:
                array = _ucxx.array_of(span(address, (nbytes,), device != HOST))
                pending.requests.append(begin(array, label))
        except Exception as error:  # the peer would wait for the rest
            self.close(OSError(errno.ECONNRESET, f"UCX failed ({error})"))
        else:
            self._progress()
        return pending.done

    def discard(self, express: bool, tag: int, sizes: Sequence[int]) -> ShieldedFuture[None]:
        """Take messages that nobody wants now. To their sender, being cut short is a success."""
        spans = [(self._scratch.ctypes.data, 1)] * len(sizes)
        return self.move(Messages(False, express, tag, HOST, spans), is_wanted=False)

    def close(self, failure: OSError | None = None) -> None:
        """Fails what is under way, once nothing can touch its memory."""
        if self.failure:
            return
        self.failure = failure or OSError(errno.ECONNRESET, "The link was closed")
        self._loop.remove_reader(self._fd)
        os.close(self._fd)
        if self._timer:
            self._timer.cancel()
        for endpoint in self._endpoints:
            with contextlib.suppress(Exception):
                endpoint.close_blocking()

        pendings, self._pending = self._pending.values(), {}
        if left := self._settle([request for each in pendings for request in each.requests]):
            # They are never driven again, and UCXX would wait for them for ever to free them.
            leak((left, self._endpoints, self._worker))
        self._endpoints, self._worker = [], None
        for pending in pendings:
            pending.requests.clear()
            pending.done.fail(copy.copy(self.failure))

    def _settle(self, requests: list[Any]) -> list[Any]:
        """Let copies that a GPU has begun end, and take what has come unasked. Gives the rest."""
        anything = _ucxx.library().UCXXTag(0), _ucxx.library().UCXXTagMask(0)
        until = time.monotonic() + (SETTLE_ON_GPU_S if self._has_used_a_gpu else SETTLE_S)
        while True:
            self._worker.progress()
            while self._worker.tag_probe(*anything):
                requests.append(self._worker.tag_recv(_ucxx.array_of(self._scratch), *anything))
            requests = [request for request in requests if not request.completed]
            if not requests or time.monotonic() > until:
                return requests

    def _tick(self) -> None:
        self._timer = None
        self._quiet_ticks += 1
        if self._quiet_ticks * TICK_S > PATIENCE_S:  # counted, lest our own stall be the peer's
            self.close(silence())
        self._progress()

    def _progress(self) -> None:
        if self.failure:
            return
        self._worker.progress()
        if not self._worker.arm():
            self._loop.call_soon(self._progress)
        for number, pending in list(self._pending.items()):
            requests = pending.requests
            while requests and requests[0].completed:
                status, self._quiet_ticks = requests.popleft().status, 0
                if status and (pending.is_wanted or status != TRUNCATED):
                    return self.close(OSError(errno.ECONNRESET, f"UCX failed (status {status})"))
            if not requests:
                del self._pending[number]
                pending.done.set_result(None)
        if self._pending and not self._timer:
            self._timer = self._loop.call_later(TICK_S, self._tick)


def _check_of(address: bytes) -> bytes:
    return hashlib.blake2b(address, digest_size=CHECK_BYTES).digest()
