"""The C extension of `iovec`. In both planners, `after` is the request's keyword of that name."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuio.device import SyncPoint
from gpuio.transports._transfer import Transfer

_Integers: TypeAlias = NDArray[np.int64]

MAX_OFFSET: int
"""No piece may end past this offset, which leaves room to round its end up to a block."""

def configure(
    transfer_class: type[Transfer],
    slice_bytes: int,
    named_sync_points: Callable[[Any, int], Sequence[SyncPoint]],
    /,
) -> None:
    """Provide what the planners need from Python."""

def set_helpers(module: ModuleType, /) -> None:
    """Provide the module `_vectored`."""

def plan_contiguous(
    write: bool, buffer: Any, offset: int, after: Any, /
) -> tuple[Sequence[Transfer], Sequence[SyncPoint]]:
    """Plan a `read` or a `write` of one whole buffer. An empty buffer needs no transfer."""

def plan_vectored(
    write: bool, buffers: Any, where: tuple[Any, ...], after: Any, /
) -> tuple[Sequence[Transfer], Sequence[SyncPoint]]:
    """Plan a `read_many` or a `write_many`. `where` holds its `offsets` and its `rows`.

    `buffers` is one array with a piece in each row, a list of such arrays, or a list of buffers
    that are one piece each. All three are treated as *layers* with the same rows in each: the
    first is one layer, and the last is layers of one row.

    For a list of sources, `where` also holds their number and `window_bits`. Each source has a
    column of `offsets`, and `i << window_bits` is added to those of source `i`. The pieces are then
    ordered column by column, not layer by layer.
    """

def fill_table(
    grid: tuple[bytes, int, bool],
    rows: _Integers | None,
    terms: _Integers | None,
    table: _Integers,
    /,
) -> None:
    """Fill in the addresses and the positions of a `Transfer.table`, for a `PieceGrid`.

    If the offsets are sums, which csrc/pieces.h explains, fill them in too from their `terms`.
    """
