"""The HTTP engine. csrc/http.h explains its model. Any thread may call anything here."""

from typing import Any, Generic, TypeAlias, TypeVar

from gpuio.device._gpu import Staging

_Token = TypeVar("_Token")

_Request: TypeAlias = tuple[bytes, bytes, bytes, bytes, bytes, bytes, bytes, float, int]
"""The method, the URL, a line for each header, the request target, the proxy, the file and
the folder of certificate authorities, the most seconds of silence, and the most bytes to keep of a
body that is not a range's."""

OTHER_STATUS: int
"""A range's response was refused because its status is not one that carries the range."""
OTHER_VERSION: int
"""It was refused because its fingerprint or the object's size is not the job's."""
OTHER_RANGE: int
"""It was refused because its Content-Range or its length does not fit the request."""

def load(path: bytes, /) -> str:
    """Load libcurl unless it is loaded, and return its version. Raise ImportError on failure."""

class HttpJob:
    """A job that a lane has taken. It is reported once, whatever happens."""

    def stop(self) -> None:
        """Begin no further exchange."""
    def abandon(self) -> None:
        """Stop, and close the connections of the exchanges that have begun."""
    def moved(self) -> int:
        """Return how many bytes a read has received, or a plain request has sent."""

class HttpReports(Generic[_Token]):
    """A completion queue. Its descriptor is readable while it holds a job."""

    def fileno(self) -> int: ...
    def drain(self) -> list[tuple[_Token, tuple[Any, ...]]]:
        """Return each finished job's token, and the fields of its `_lanes.JobReport`."""
    def close(self) -> None:
        """Close the descriptor. Every pool that reports here must have been closed."""

class HttpPool(Generic[_Token]):
    """Up to `threads` workers. Another starts once each has `exchanges_per_worker`.

    Each keeps up to `idle_connections` open. Bulk workers yield their cores to other threads, and
    do so often while an urgent pool has work.
    """

    def __init__(
        self,
        reports: HttpReports[_Token],
        threads: int,
        exchanges_per_worker: int,
        idle_connections: int,
        is_bulk: bool,
        is_urgent: bool,
        /,
    ) -> None: ...
    def close(self) -> None:
        """End the workers and their connections. Every job must have been reported."""

class HttpLane(Generic[_Token]):
    """A FIFO of jobs. It begins none until it has been configured."""

    def __init__(self, pool: HttpPool[_Token], /) -> None: ...
    def configure(
        self, connections: int, range_bytes: int, last_range_bytes: int, gap_bytes: int, /
    ) -> None:
        """Take the settings of `_tuner.LinkTuner` that have these names."""
    def totals(self) -> tuple[float, ...]:
        """Return the fields of `_tuner.LaneTotals`."""
    def send(
        self, token: _Token, request: _Request, body: bytes | bytearray | memoryview | None, /
    ) -> HttpJob:
        """Queue a plain request. The body is not copied."""
    def read(
        self,
        token: _Token,
        request: _Request,
        pieces: tuple[int, int, int, int, int],
        staging: Staging | None,
        spans: list[tuple[int, int]],
        version: tuple[bytes, bytes, int],
        range_bytes: int,
        is_urgent: bool,
        is_sequential: bool,
        /,
    ) -> HttpJob:
        """Queue a read of some spans of a transfer. The token must keep its memory alive.

        `pieces` is the transfer's offset, address and size, the address of its table or 0, and its
        count. `version` is a line for each header that identifies the object, a line for each of
        their values, and the object's size. With a size of -1 and no values, the first response
        sets those. A sequential read has as few ranges as can be, and also takes each from a
        response that holds the whole object.
        """
