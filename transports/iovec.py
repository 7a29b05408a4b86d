"""Checks the arguments of a read or a write, and turns them into transfers.

The planners are in C, and _iovec.pyi documents them. They run within the application's call, since
they ask which streams are current on its thread.

Bad arguments must raise from the call, and the caller may change `offsets` and `rows` afterwards.
So the call checks and copies both, and csrc/overlap.c shows without a sort that the usual
destinations are distinct. Above 131,072 pieces, or 8,192 with a list of sources, the request
finishes the table later: see `RowTransfer`. If each offset is then a term of its layer plus a term
of its column, the call keeps only those terms.
"""

from collections.abc import Sequence

from gpuio.device import SyncPoint, named_sync_points
from gpuio.transports import _iovec, _vectored
from gpuio.transports._transfer import SLICE_BYTES, Transfer

Plan = tuple[Sequence[Transfer], Sequence[SyncPoint]]
"""A transfer for each device, and the GPU work that the transfers must wait for."""

MAX_OFFSET = _iovec.MAX_OFFSET
MAX_PIECES_IN_CALL = _vectored.MAX_PIECES_IN_CALL
MAX_LIST_PIECES_IN_CALL = _vectored.MAX_LIST_PIECES_IN_CALL

_iovec.configure(Transfer, SLICE_BYTES, named_sync_points)
_iovec.set_helpers(_vectored)
plan_contiguous = _iovec.plan_contiguous
plan_vectored = _iovec.plan_vectored
