"""Copies between GPUs of different vendors, neither of whose drivers knows the other's memory."""

import functools
from concurrent.futures import Future

from gpuio.device import copy_in, copy_out
from gpuio.transports import Errands, Host, Slice
from gpuio.transports.memory._region import Region

CHUNK_BYTES = 4 << 20


class Relay:
    """One slice, which goes by way of the host a chunk at a time."""

    def __init__(self, host: Host, lane: Errands, region: Region, piece: Slice) -> None:
        self._host, self._region, self._piece = host, region, piece
        self._moved = 0
        self._is_stopped = False
        self._future = lane.run(self._run)
        self._future.add_done_callback(lambda done: host.post(functools.partial(self._end, done)))

    def moved(self) -> int:
        return self._moved

    def stop(self) -> None:
        self._is_stopped = True
        self._future.cancel()

    def _run(self) -> bool:
        """Whether the region ended before the slice did."""
        region, piece, transfer = self._region, self._piece, self._piece.transfer
        base = region.address_on(region.home)
        for offset, address, nbytes in transfer.pieces(piece.start, piece.end):
            there = min(nbytes, region.nbytes - offset)
            for at in range(0, there, CHUNK_BYTES):
                if self._is_stopped:
                    return False
                ends = (region.home, base + offset + at), (transfer.device, address + at)
                to, origin = ends if transfer.write else ends[::-1]
                chunk = copy_out(*origin, min(CHUNK_BYTES, there - at))
                copy_in(*to, chunk)
                self._moved += len(chunk)
            if there < nbytes:
                return True
        return False

    def _end(self, done: Future[bool]) -> None:
        at_end, error = False, None
        try:
            at_end = not done.cancelled() and done.result()
        except Exception as failure:
            error = failure.with_traceback(None)
        self._piece.state = None
        del self._future  # its callback refers to this, which would keep the region alive
        self._host.finished(self._piece, self._moved, at_end, error)
