"""Copies between GPUs of different vendors, neither of whose drivers knows the other's memory."""

import functools
from concurrent.futures import Future

from gpuio.device import copy_in, copy_out
from gpuio.transports import Errands, Host, Slice
from gpuio.transports.memory._region import Region

CROSS_VENDOR_CHUNK_BYTES = 4 << 20


class CrossVendorCopy:
    """Copies one slice through host memory, a chunk at a time, on the one thread of its lane."""

    def __init__(self, host: Host, lane: Errands, region: Region, slice_: Slice) -> None:
        self._host, self._region, self._slice = host, region, slice_
        self._moved = 0
        self._is_stopped = False
        self._future = lane.run(self._copy)
        self._future.add_done_callback(
            lambda future: host.post(functools.partial(self._report, future))
        )

    def moved(self) -> int:
        return self._moved

    def stop(self) -> None:
        self._is_stopped = True
        self._future.cancel()

    def _copy(self) -> bool:
        """Copy the slice, and return whether the region ended before the slice did."""
        region, slice_, transfer = self._region, self._slice, self._slice.transfer
        base = region.address_on(region.device)
        for offset, address, nbytes in transfer.pieces(slice_.start, slice_.end):
            in_region = min(nbytes, region.nbytes - offset)
            for done in range(0, in_region, CROSS_VENDOR_CHUNK_BYTES):
                if self._is_stopped:
                    return False
                sides = (region.device, base + offset + done), (transfer.device, address + done)
                destination, origin = sides if transfer.write else sides[::-1]
                chunk = copy_out(*origin, min(CROSS_VENDOR_CHUNK_BYTES, in_region - done))
                copy_in(*destination, chunk)
                self._moved += len(chunk)
            if in_region < nbytes:
                return True
        return False

    def _report(self, future: Future[bool]) -> None:
        at_end, error = False, None
        try:
            at_end = not future.cancelled() and future.result()
        except Exception as failure:
            error = failure.with_traceback(None)
        self._slice.state = None
        del self._future  # Its callback refers to this object, a cycle that would hold the region.
        self._host.finished(self._slice, self._moved, at_end, error)
