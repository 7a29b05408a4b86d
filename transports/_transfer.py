"""The part of the transport protocol that describes bytes to move.

A request has one *transfer* for each device that its buffers are on. A transfer is a list of
*pieces*, each of which is one range of the object and one range of memory of the same length. The
scheduler cuts a transfer into *slices*, and a transport moves each slice in *chunks* of a size that
it chooses itself.

Three kinds of number say where a byte is. An *offset* is its place in the object, and an *address*
its place in memory. A *position* is its place in the transfer, with the pieces laid end to end.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SOCKET = -2
"""The `Transfer.device` of a read whose `address` is a socket's descriptor: see `File.can_send`.
Its `keep` is that socket's `TlsStream`, or None."""

SLICE_BYTES = 32 << 20
"""The usual size of a slice of a large transfer."""

INLINE_BYTES = 64 << 10
"""Copying up to this many bytes within memory is quicker than waking a thread to do it."""


class Route(NamedTuple):
    """The way that a request's bytes take. The application sees it as `Request.route`.

    These are the routes of local files. Drives, regions and servers have routes of their own.

    | `engine` | `path` | How the bytes go, and when |
    |---|---|---|
    | `kvikio` | `gds` | From the disk to the GPU by DMA, where GPUDirect Storage (GDS) works |
    | `kvikio` | `compat` | Through bounce buffers, with `engine="kvikio"` where GDS is not used |
    | `native` | `page-cache` | Through the page cache and pinned staging, on `file://` |
    | `native` | `page-cache-in-place` | From the page cache to the GPU by DMA, on few cores |
    | `native` | `io_uring` | Past the page cache, on `nvme://` |
    | `native` | `direct-threads` | The same by `pread` and `pwrite`, where io_uring is refused |

    With `engine="auto"`, cached bytes on `file://` come from the page cache even where GDS works.
    They are read in place if there are at least 64 MiB of them and at most six cores. Those pages
    stay pinned until the mount is idle or 4 GiB are pinned, and unpinning waits for the GPU's
    running kernels. `engine="native"` never asks for GDS, and so gives no reason about it.
    [The reference on files][files] says when GDS counts as working.

    In a server's own context, a large piece of a file that it sends in the clear has the path
    `sendfile`.
    """

    transport: str
    """The transport's name, which is usually its scheme, such as "file"."""
    engine: str
    """What moves the bytes, such as "native" or "kvikio"."""
    path: str
    """How the engine moves them, such as "page-cache" or "io_uring"."""
    reason: str | None = None
    """Why a faster path was not taken, if this route is a fallback.

    For a source with `fallback=false`, the context fails a request whose route has a reason.
    """


class Transfer:
    """The pieces of one request that lie on one device. No piece is empty.

    The context makes a transfer, and a transport changes only its `route`, `slice_bytes` and
    `state`. The simplest way to read it is `pieces`.
    """

    __slots__ = (
        "_end_offset",
        "address",
        "count",
        "device",
        "keep",
        "nbytes",
        "offset",
        "route",
        "slice_bytes",
        "state",
        "table",
        "write",
    )

    write: bool
    """Whether the bytes go from the memory to the object."""
    device: int
    """The number of the GPU that the memory is on. It is -1 for host memory, or `SOCKET`."""
    keep: object
    """A reference that keeps the memory alive."""
    nbytes: int
    """The total size of the pieces. Positions run from 0 to this."""
    count: int
    """The number of pieces."""
    offset: int
    """Where the only piece is in the object, if there is no `table`."""
    address: int
    """Where the only piece is in memory, if there is no `table`."""
    table: NDArray[np.int64] | None
    """A contiguous array with a column for each piece, or None for a plain read or write.

    Its three rows are the offsets, the addresses, and the positions at which the pieces end.
    """
    route: Route
    """What `File.prepare` returned. The transport replaces it if the bytes take another way."""
    slice_bytes: int
    """The size of its slices. `File.prepare` may raise this, if the usual size slows its route."""
    state: object
    """The transport's own. It is unset until the transport sets it, usually in `File.prepare`."""
    crc_terms: NDArray[np.uint32] | None = None
    """This is None except in a `ChecksummedTransfer`. A transport may ignore it."""

    def __init__(
        self,
        write: bool,
        device: int,
        keep: object,
        nbytes: int,
        offset: int = 0,
        address: int = 0,
        table: NDArray[np.int64] | None = None,
        end_offset: int | None = None,
    ) -> None:
        # csrc/plan.c sets the same attributes, without calling this.
        self._end_offset = end_offset
        self.write = write
        self.device = device
        self.keep = keep
        self.nbytes = nbytes
        self.offset = offset
        self.address = address
        self.table = table
        self.slice_bytes = SLICE_BYTES
        self.count = 1 if table is None else table.shape[1]

    def end_offset(self) -> int:
        """Return the offset at which the furthest piece ends."""
        if self._end_offset is None:
            if self.table is None:
                return self.offset + self.nbytes
            self._end_offset = int((self.table[0] + np.diff(self.table[2], prepend=0)).max())
        return self._end_offset

    def select(self, pieces: slice | NDArray[np.int64], table: NDArray[np.int64]) -> "Transfer":
        """Return a transfer of the pieces at these indices. `table` may give them other offsets."""
        return Transfer(self.write, self.device, self.keep, int(table[2, -1]), table=table)

    def pieces(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Yield the offset, address and size of each piece between two positions, in order.

        The first and the last are cut to fit the range. Any thread may call this.
        """
        if self.table is None:
            yield self.offset + start, self.address + start, end - start
            return
        ends = self.table[2]
        index = int(np.searchsorted(ends, start, side="right"))
        piece_start = int(ends[index - 1]) if index else 0
        while start < end:
            offset, address, piece_end = self.table[:, index].tolist()
            skipped = start - piece_start
            yield offset + skipped, address + skipped, min(piece_end, end) - start
            start = piece_start = piece_end
            index += 1


class ChecksummedTransfer(Transfer):
    """A transfer of host memory, with a table, whose maker wants the CRC-32 of each piece.

    The engine's workers compute those while the bytes are in the CPU's cache. `crc_terms` starts as
    zeros, and has a column for each piece. For each part of a piece that a worker moves, it
    XORs the part's term into the first row, and adds the part's size to the second. So a piece has
    its CRC-32 if that sum is its size. Otherwise the maker must compute the CRC-32 by itself.
    """

    __slots__ = ("crc_terms",)

    crc_terms: NDArray[np.uint32]
    """Its two rows are the XOR of each piece's terms, and the sum of their sizes."""


class Slice:
    """A range of a transfer's positions, which the scheduler hands to `File.start`.

    It may span any number of the transfer's pieces. A reference to it keeps its buffers alive.
    """

    __slots__ = ("end", "start", "state", "transfer", "urgent")

    transfer: Transfer
    """The transfer that this is a part of. Several of its slices may be in flight at once."""
    start: int
    """The position of the first byte."""
    end: int
    """The position just past the last byte."""
    urgent: bool
    """Whether the slice takes the transport's small lane, as opposed to its large lane.

    Each lane is first in, first out, and a slice in the small lane must not wait for the large
    lane. This is not the request's class: small requests of every class take the small lane.
    """
    state: object
    """The transport's own. It is unset until the transport sets it, usually in `File.start`."""
