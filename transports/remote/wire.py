"""The frames of the protocol, and its limits. There is no IO here, and nothing is trusted."""

import enum
import errno
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gpuio._base.errors import DeadlineError
from gpuio._base.priority import Priority
from gpuio.transports import Mode, Stat
from gpuio.transports.iovec import MAX_OFFSET

VERSION = 1
DEFAULT_PORT = 7470

MAX_BODY_BYTES = 64 << 10
MAX_NAME_BYTES = 4095
MAX_MESSAGE_BYTES = 1024
MAX_PIECES = 4096
MAX_CHUNK_BYTES = 4 << 20
"""Of a read or write over UCX that passes through the server's own buffers."""
MAX_DIRECT_BYTES = 2 << 30
"""Of one over UCX that goes straight to or from a region."""
MAX_FABRIC_BYTES = 16 << 20
"""Of one over libfabric. It is so large because each costs both ends some Python."""
FABRIC_MESSAGE_BYTES = 4 << 20
"""A longer piece crosses as several messages."""
MAX_LANE_BYTES = 16 << 20
"""Of one on a lane."""
MAX_GLANCE_BYTES = 64 << 10
"""Of a read that gives a name in place of a handle."""
SENDFILE_BYTES = 1 << 20
"""The least that a server sends by `sendfile`. For less, a copy is cheaper than the round trip
that the client then needs: see `_recheck`."""
MAX_REQUESTS = 1024
"""In flight for one client."""

HEADER = struct.Struct("<BBBBIQQQQ")
_STAT = struct.Struct("<QqQ?")

MODES = (Mode.READ, Mode.UPDATE, Mode.PATCH, Mode.REPLACE)
"""An OPEN's flags start with an index into these."""
MODE_MASK = 0x03
EXPIRED = errno.ETIME
"""The code of an ERROR for a deadline that passed on the server."""
ABSENT = errno.ENOPKG
"""And of one for a LINK that the server has nothing installed for."""


class Kind(enum.IntEnum):
    # Answers. The engine's remote.c has its own copy of the numbers that it needs.
    DONE = 1
    ERROR = 2
    MORE = 3
    DATA = 4
    # About the connection.
    PROOF = 8
    PING = 9
    CANCEL = 10
    LINK = 11
    # About names.
    OPEN = 16
    STAT = 17
    LIST = 18
    RENAME = 19
    REMOVE = 20
    # About handles.
    READ = 24
    WRITE = 25
    FSTAT = 26
    SYNC = 27
    COMMIT = 28
    CLOSE = 29


class Flag:
    """Each has a meaning in some kinds of frame only."""

    REGION = 0x80  # the name is a region's
    DURABLE = 0x01  # COMMIT
    EXPRESS = 0x01  # READ and WRITE over a link: on the endpoint for small transfers
    ON_GPU = 0x01  # the answer to OPEN
    BUSY = 0x01  # ERROR: nothing was done, and it is worth asking again
    HAS_TOKEN = 0x01  # PROOF
    UCX, RDMA, GDR, CUDA = 0x01, 0x02, 0x04, 0x08  # the answers to PROOF and LINK
    LIBFABRIC = 0x10  # the answer to PROOF; LINK, READ and WRITE: by that, and not by UCX
    STAGED = 0x20  # READ and WRITE by libfabric, and their DONE: the card is not given the memory
    PROVED = 0x80  # the answer to PROOF


class ProtocolError(OSError):
    """The peer is out of step, so its connection is of no more use."""


def breach(message: str, code: int = errno.EPROTO) -> ProtocolError:
    return ProtocolError(code, message)


class Frame(NamedTuple):
    kind: Kind
    flags: int = 0
    priority: Priority = Priority.URGENT
    id: int = 0
    handle: int = 0
    count: int = 0  # type: ignore[assignment]
    timeout_us: int = 0
    """What is left until the deadline, since clocks differ; 0 if there is none."""
    body: bytes = b""

    def encode(self) -> bytes:
        kind, flags, priority, *numbers, body = self
        return HEADER.pack(kind, flags, priority, 0, len(body), *numbers) + self.body


_KINDS = {kind.value: kind for kind in Kind}
_PRIORITIES = tuple(Priority)


def decode_header(header: bytes) -> tuple[Frame, int]:
    """The frame without its body, and that body's length."""
    kind, flags, priority, reserved, length, *numbers = HEADER.unpack(header)
    if kind not in _KINDS or priority >= len(_PRIORITIES) or reserved:
        raise breach("The peer sent something that is no frame of gpuio's protocol")
    if length > MAX_BODY_BYTES:
        limit = f"A frame's body is at most {MAX_BODY_BYTES} bytes long, not {length}"
        raise breach(limit, errno.EMSGSIZE)
    return Frame(_KINDS[kind], flags, _PRIORITIES[priority], *numbers), length


# Errors


def encode_error(number: int, error: OSError) -> Frame:
    """It leaves out the file's name, which would tell of the server's folders."""
    code = EXPIRED if isinstance(error, DeadlineError) else error.errno or errno.EIO
    message = (error.strerror or os.strerror(code)).encode(errors="replace")
    return Frame(Kind.ERROR, id=number, count=code, body=message[:MAX_MESSAGE_BYTES])


def decode_error(code: int, message: bytes = b"") -> OSError:
    if code == EXPIRED:
        return DeadlineError(errno.ETIMEDOUT, "The deadline passed")
    if code not in errno.errorcode:
        code = errno.EIO
    text = message[:MAX_MESSAGE_BYTES].decode(errors="replace")
    return OSError(code, "".join(filter(str.isprintable, text)) or os.strerror(code))


# Bodies


def encode_names(*names: str) -> bytes:
    return b"".join(os.fsencode(name) + b"\0" for name in names)


def encode_list(names: list[str]) -> Iterator[bytes]:
    """As many bodies as it takes."""
    body = bytearray()
    for name in names:
        if len(body) + len(encoded := encode_names(name)) > MAX_BODY_BYTES:
            yield bytes(body)
            body.clear()
        body += encoded
    yield bytes(body)


def decode_names(body: bytes, expected: int | None = None) -> list[str]:
    *names, rest = body.split(b"\0")
    if rest or expected not in (None, len(names)):
        raise breach("The names in a frame are malformed")
    check_lengths(*names)
    return [os.fsdecode(name) for name in names]


def check_lengths(*names: bytes) -> None:
    if any(len(name) > MAX_NAME_BYTES for name in names):
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))


def encode_numbers(numbers: list[int]) -> bytes:
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def decode_numbers(body: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f"<{len(body) // 8}Q", body)


def encode_stat(stat: Stat, identity: int = 0) -> bytes:
    mtime_ns = min(max(stat.mtime_ns, -(2**63)), 2**63 - 1)
    return _STAT.pack(stat.size, mtime_ns, identity, stat.is_dir)


def decode_stat(body: bytes) -> tuple[Stat, int]:
    if len(body) < _STAT.size:
        raise breach("The status in a frame is cut short")
    size, mtime_ns, identity, is_dir = _STAT.unpack_from(body)
    return Stat(size, mtime_ns, is_dir), identity


def decode_name_identity(body: bytes) -> bytes:
    """What follows the status in the answer to an OPEN. It is empty if the server cannot tell."""
    return body[_STAT.size :]


class Pieces:
    """Ranges of an object, whose bytes cross the wire laid end to end. None is empty."""

    __slots__ = ("nbytes", "table")
    ROW_BYTES = 16

    def __init__(self, table: NDArray[np.int64], nbytes: int) -> None:
        self.table = table
        """A row of offset and size for each."""
        self.nbytes = nbytes

    @classmethod
    def decode(cls, frame: Frame, most_bytes: int) -> Self:
        nbytes, (count, rest) = frame.count, divmod(len(frame.body), cls.ROW_BYTES)
        if nbytes > most_bytes or count > MAX_PIECES:
            limit = f"One request moves at most {most_bytes} bytes, in {MAX_PIECES} pieces"
            raise breach(limit, errno.EMSGSIZE)
        if rest or not count:
            raise breach("The pieces in a frame are malformed")
        table = np.frombuffer(frame.body, "<u8").reshape(-1, 2)
        if count == 1:
            furthest, least = table[0].tolist()
            total = most = least
        else:
            furthest, most = table.max(axis=0).tolist()
            least, total = int(table[:, 1].min()), int(table[:, 1].sum())
        if not 0 < least <= most <= total == nbytes or furthest > MAX_OFFSET:
            raise breach("The pieces in a frame do not add up")
        return cls(table.view("<i8"), nbytes)

    def encode(self) -> bytes:
        return self.table.astype("<i8", copy=False).tobytes()

    def between(self, start: int, end: int) -> "Pieces":
        """What lies from one position to a later one."""
        if (start, end) == (0, self.nbytes):
            return self
        ends = np.cumsum(self.table[:, 1])
        first, last = np.searchsorted(ends, [start + 1, end]).tolist()
        table = self.table[first : last + 1].copy()
        lead = start - (ends[first] - table[0, 1])
        table[0] += lead, -lead
        table[-1, 1] -= ends[last] - end
        return Pieces(table, end - start)

    def reach(self) -> int:
        return int(self.table.view(np.uint64).sum(axis=1).max())
