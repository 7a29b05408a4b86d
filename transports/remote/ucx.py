"""The UCX endpoint, which is driven through UCXX.

Each has a UCX worker of its own. So its tags are private, its ports are open only while it is, and
nothing can touch a buffer once that worker is no longer driven.
"""

import collections
import contextlib
import copy
import errno
import hashlib
import os
import time
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from gpuio._base.errors import UnavailableError
from gpuio._runtime.fork import leak
from gpuio.device import HOST, _gpu, status_error, wrap_address
from gpuio.transports.remote import _ucxx, hardware
from gpuio.transports.remote._ucxx import why_missing
from gpuio.transports.remote.connection import PEER_TIMEOUT_S, silence_error
from gpuio.transports.remote.endpoint import PROBE_TAG, FabricEndpoint, Messages, PendingMove
from gpuio.transports.remote.loops import ShieldedFuture, to_thread
from gpuio.transports.remote.wire import Flag, protocol_error

__all__ = ["UcxEndpoint", "features", "why_missing"]

UCX_POLL_S = 0.001
"""The worker is polled while messages are pending, since not every event wakes its descriptor."""
CLOSE_WAIT_S, CLOSE_WAIT_ON_GPU_S = 0.2, 20.0
CHECKSUM_BYTES = 8
UCS_ERR_MESSAGE_TRUNCATED = -9


def features() -> int:
    """Return the `Flag`s for what this machine can offer, without loading UCX."""
    return (
        (0 if why_missing() else Flag.UCX)
        | (Flag.RDMA if hardware.rdma_ports() else 0)
        | (Flag.GDR if hardware.can_reach_gpu_memory() else 0)
    )


class UcxEndpoint(FabricEndpoint):
    _unreachable_message = "UCX cannot reach the peer"

    def __init__(self, context: Any) -> None:
        super().__init__()
        # `cuda_support` is true even with no GPU, where UCX would treat GPU memory as the host's.
        self.has_cuda = context.cuda_support and "cuda_copy/" in context.info
        self.transports = []
        self._worker = _ucxx.library().UCXWorker(context)
        self._worker.init_blocking_progress_mode()
        self._fd = os.dup(self._worker.epoll_file_descriptor)
        self._lanes: list[Any] = []
        self._pending: dict[int, PendingMove] = {}
        self._quiet_polls = 0
        self._has_used_a_gpu = False
        self._scratch = np.zeros(1, np.uint8)
        self._loop.add_reader(self._fd, self._progress)

    @classmethod
    async def open(cls, local_address: str) -> Self:
        """Open UCX's ports, on the devices that suit a session from this address."""
        context = await to_thread(lambda: _ucxx.new_context(hardware.devices_for(local_address)))
        try:
            return cls(context)
        except Exception as error:
            raise UnavailableError(f"UCX cannot start ({error})") from None

    @property
    def address(self) -> bytes:
        address = bytes(self._worker.address)
        return address + _checksum(address)

    def move(self, messages: Messages, may_truncate: bool = False) -> ShieldedFuture[None]:
        sending, small_lane, tag, device, spans, _ = messages
        pending = PendingMove(ShieldedFuture(), collections.deque(), may_truncate)
        if self.failure:
            pending.done.fail(copy.copy(self.failure))
            return pending.done
        self._pending[id(pending)] = pending
        try:
            self._has_used_a_gpu |= device != HOST
            if device != HOST and (status := _gpu.enter(device)):
                raise status_error(status)
            lane, ucx_tag = self._lanes[small_lane], _ucxx.library().UCXXTag(tag)
            start = lane.tag_send if sending else lane.tag_recv
            for address, nbytes in spans:
                array = _ucxx.array_of(wrap_address(address, (nbytes,), device != HOST))
                pending.held.append(start(array, ucx_tag))
        except Exception as error:  # Closing keeps the peer from waiting for the other messages.
            self.close(OSError(errno.ECONNRESET, f"UCX failed ({error})"))
        else:
            self._progress()
        return pending.done

    def discard(self, small_lane: bool, tag: int, sizes: Sequence[int]) -> ShieldedFuture[None]:
        """Receive one byte of each message. UCX tells the sender that all of it has arrived."""
        spans = [(self._scratch.ctypes.data, 1)] * len(sizes)
        return self.move(Messages(False, small_lane, tag, HOST, spans), may_truncate=True)

    def _check_address(self, address: bytes) -> bytes:
        address, checksum = address[:-CHECKSUM_BYTES], address[-CHECKSUM_BYTES:]
        if not address or checksum != _checksum(address):
            raise protocol_error("The UCX address is damaged")
        return address

    async def _connect_and_probe(self, peer: bytes) -> None:
        address = _ucxx.library().UCXAddress.create_from_buffer(peer)
        for _ in range(2):
            self._lanes.append(self._worker.create_endpoint_from_worker_address(address, True))
        spans = [(self._scratch.ctypes.data, 1)]
        for small_lane in (False, True):
            sent = self.move(Messages(True, small_lane, PROBE_TAG, HOST, spans))
            await self.move(Messages(False, small_lane, PROBE_TAG, HOST, spans))
            await sent
        self.transports = _ucxx.transports_of(self._lanes[0])

    def _shut_down(self, failure: OSError) -> list[tuple[PendingMove, Exception]]:
        self._loop.remove_reader(self._fd)
        os.close(self._fd)
        for lane in self._lanes:
            with contextlib.suppress(Exception):
                lane.close_blocking()

        moves, self._pending = self._pending.values(), {}
        if stuck := self._wait_for_requests([request for move in moves for request in move.held]):
            # The worker is never driven again, so UCXX would wait for ever to free these.
            leak((stuck, self._lanes, self._worker))
        self._lanes, self._worker = [], None
        for move in moves:
            move.held.clear()
        return [(move, failure) for move in moves]

    def _wait_for_requests(self, requests: list[Any]) -> list[Any]:
        """Wait for copies that a GPU has begun, and drop unexpected messages.

        Return the requests that did not complete in time.
        """
        any_tag = _ucxx.library().UCXXTag(0), _ucxx.library().UCXXTagMask(0)
        deadline = time.monotonic() + (
            CLOSE_WAIT_ON_GPU_S if self._has_used_a_gpu else CLOSE_WAIT_S
        )
        while True:
            self._worker.progress()
            while self._worker.tag_probe(*any_tag):
                requests.append(self._worker.tag_recv(_ucxx.array_of(self._scratch), *any_tag))
            requests = [request for request in requests if not request.completed]
            if not requests or time.monotonic() > deadline:
                return requests

    def _poll(self) -> None:
        self._timer = None
        self._quiet_polls += 1
        # We count polls instead of time, so that a delay of our own is not blamed on the peer.
        if self._quiet_polls * UCX_POLL_S > PEER_TIMEOUT_S:
            self.close(silence_error())
        self._progress()

    def _progress(self) -> None:
        """Drive the worker, and complete each move whose messages have all completed."""
        if self.failure:
            return
        self._worker.progress()
        if not self._worker.arm():
            self._loop.call_soon(self._progress)
        for number, pending in list(self._pending.items()):
            requests = pending.held
            while requests and requests[0].completed:
                status, self._quiet_polls = requests.popleft().status, 0
                if status and not (pending.may_truncate and status == UCS_ERR_MESSAGE_TRUNCATED):
                    return self.close(OSError(errno.ECONNRESET, f"UCX failed (status {status})"))
            if not requests:
                del self._pending[number]
                pending.done.set_result(None)
        if self._pending and not self._timer:
            self._timer = self._loop.call_later(UCX_POLL_S, self._poll)


def _checksum(address: bytes) -> bytes:
    return hashlib.blake2b(address, digest_size=CHECKSUM_BYTES).digest()
