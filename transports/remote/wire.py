"""The frames of the protocol, and its limits. docs/protocol.md describes them.

This module does no IO. Every decoder checks its input, because the peer is not trusted.
"""

import enum
import errno
import os
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gpuio._base.errors import DeadlineError
from gpuio._base.priority import Priority
from gpuio._runtime.gil import paced, untracked
from gpuio.transports import DirEntry, Mode, Stat
from gpuio.transports.iovec import MAX_OFFSET

PROTOCOL_VERSION = 2

MAX_BODY_BYTES = 64 << 10
MAX_REMOTE_NAME_BYTES = 4095
MAX_MESSAGE_BYTES = 1024
MAX_FRAME_PIECES = 4096
MAX_CHUNK_BYTES = 4 << 20
"""The largest read or write over UCX that passes through the server's own buffers."""
MAX_DIRECT_BYTES = 2 << 30
"""The largest read or write over UCX that goes straight to or from a region."""
MAX_FABRIC_BYTES = 16 << 20
"""The largest read or write over libfabric. It is large because each one costs some Python."""
FABRIC_MESSAGE_BYTES = 4 << 20
"""Over libfabric, a longer piece is sent as several messages."""
MAX_TCP_BYTES = 16 << 20
"""The largest read or write on a data connection."""
MAX_ONESHOT_BYTES = 64 << 10
"""The largest read that gives a name in place of a handle."""
SENDFILE_BYTES = 1 << 20
"""A server uses `sendfile` for pieces of at least this size. For a smaller one, a copy is cheaper
than the extra round trip that the client would need: see `_recheck`.
"""
MAX_SESSION_REQUESTS = 1024
"""A session may have this many requests in flight on its control connection."""

HEADER = struct.Struct("<BBBBIQQQQ")
_STAT_BODY = struct.Struct("<QqQ?")

OPEN_MODES = (Mode.READ, Mode.UPDATE, Mode.PATCH, Mode.REPLACE)
"""The low bits of an OPEN's flags are an index into this tuple."""
MODE_MASK = 0x03
DEADLINE_PASSED = errno.ETIME
"""The code of an ERROR for a deadline that passed on the server."""
BACKEND_MISSING = errno.ENOPKG
"""The code of an ERROR for a LINK whose library or provider the server lacks."""


class Kind(enum.IntEnum):
    # These are replies. The native engine's TCP client has its own copy of the numbers it needs.
    DONE = 1
    ERROR = 2
    MORE = 3
    DATA = 4
    # These requests are about the session.
    PROOF = 8
    PING = 9
    CANCEL = 10
    LINK = 11
    START_TLS = 12
    END_SESSION = 13
    # These are about names.
    OPEN = 16
    STAT = 17
    LIST = 18
    RENAME = 19
    REMOVE = 20
    MKDIR = 21
    RMDIR = 22
    SCAN = 23
    # These are about handles.
    READ = 24
    WRITE = 25
    FSTAT = 26
    SYNC = 27
    COMMIT = 28
    CLOSE = 29


class Flag:
    """The bits of `Frame.flags`. What a bit means depends on the kind of frame."""

    REGION = 0x80
    """On a request with a name: the name is a region's, and not a path."""
    DURABLE = 0x01
    """On COMMIT: the new file must survive a power cut."""
    IF_MISSING = 0x02
    """On COMMIT: fail with EEXIST if another file has the name."""
    PARENTS, EXIST_OK = 0x01, 0x02
    """On MKDIR: make the missing folders above it; accept a folder that exists."""
    SMALL_LANE = 0x01
    """On READ and WRITE over a link: use the lane for small transfers."""
    ON_GPU = 0x01
    """On the reply to OPEN: the object is in GPU memory."""
    BUSY = 0x01
    """On ERROR: the server did nothing, and the client may send the request again."""
    HAS_TOKEN = 0x80
    """On PROOF and its reply: the sender has a token, so its proof is a real one."""
    TRUSTED = 0x40
    """On PROOF and its reply: the sender's user has said that the network is trusted."""
    UCX, RDMA, GDR = 0x01, 0x02, 0x04
    """On the reply to PROOF: the server offers UCX, has an RDMA device, has GPUDirect RDMA."""
    ENDS_SESSIONS = 0x20
    """On the reply to PROOF: the server takes END_SESSION."""
    CUDA = 0x08
    """On the DATA that replies to LINK: the server's endpoint can use GPU memory."""
    LIBFABRIC = 0x10
    """On the reply to PROOF: the server offers libfabric. On LINK, READ and WRITE: use it."""
    STAGED = 0x20
    """On a libfabric READ or WRITE: copy GPU memory through the host. On its DONE: the server had
    to copy, because its card refused the memory."""


class ProtocolError(OSError):
    """The peer has broken the protocol, so its connection cannot be used again."""


def protocol_error(message: str, code: int = errno.EPROTO) -> ProtocolError:
    return ProtocolError(code, message)


class Frame(NamedTuple):
    kind: Kind
    flags: int = 0
    priority: Priority = Priority.URGENT
    id: int = 0
    handle: int = 0
    count: int = 0  # type: ignore[assignment]
    timeout_us: int = 0
    """The time left until the deadline, or 0 for none. It is relative because clocks differ."""
    body: bytes = b""

    def encode(self) -> bytes:
        kind, flags, priority, *numbers, body = self
        return HEADER.pack(kind, flags, priority, 0, len(body), *numbers) + self.body


_KINDS = {kind.value: kind for kind in Kind}
_PRIORITY_BY_NUMBER = tuple(Priority)


def decode_header(header: bytes) -> tuple[Frame, int]:
    """Return the frame without its body, and the length of that body."""
    kind, flags, priority, reserved, length, *numbers = HEADER.unpack(header)
    if kind not in _KINDS or priority >= len(_PRIORITY_BY_NUMBER) or reserved:
        raise protocol_error("The peer sent something that is no frame of gpuio's protocol")
    if length > MAX_BODY_BYTES:
        limit = f"A frame's body is at most {MAX_BODY_BYTES} bytes long, not {length}"
        raise protocol_error(limit, errno.EMSGSIZE)
    return Frame(_KINDS[kind], flags, _PRIORITY_BY_NUMBER[priority], *numbers), length


# Errors


def encode_error(request_id: int, error: OSError) -> Frame:
    """Return an ERROR frame. It omits the filename, which would reveal the server's folders."""
    code = DEADLINE_PASSED if isinstance(error, DeadlineError) else error.errno or errno.EIO
    message = (error.strerror or os.strerror(code)).encode(errors="replace")
    return Frame(Kind.ERROR, id=request_id, count=code, body=message[:MAX_MESSAGE_BYTES])


def decode_error(code: int, message: bytes = b"") -> OSError:
    """Return the exception for an ERROR frame's code and body."""
    if code == DEADLINE_PASSED:
        return DeadlineError(errno.ETIMEDOUT, "The deadline passed")
    if code not in errno.errorcode:
        code = errno.EIO
    text = message[:MAX_MESSAGE_BYTES].decode(errors="replace")
    return OSError(code, "".join(filter(str.isprintable, text)) or os.strerror(code))


# Bodies


def encode_names(*names: str) -> bytes:
    return b"".join(os.fsencode(name) + b"\0" for name in names)


def encode_list(names: list[str]) -> Iterator[bytes]:
    """Pack names into as many frame bodies as they need."""
    return _pack(map(encode_names, names))


def encode_entries(entries: list[DirEntry]) -> Iterator[bytes]:
    """Pack entries into as many frame bodies as they need. Each is a status and then a name."""
    return _pack(encode_stat(Stat(*entry[1:])) + encode_names(entry.name) for entry in entries)


def _pack(items: Iterable[bytes]) -> Iterator[bytes]:
    body = bytearray()
    for item in paced(items):
        if len(body) + len(item) > MAX_BODY_BYTES:
            yield bytes(body)
            body.clear()
        body += item
    yield bytes(body)


def decode_list(body: bytes) -> Iterator[str]:
    """Yield the names in a body from `encode_list`."""
    *names, rest = body.split(b"\0")
    if rest:
        raise protocol_error("The names in a frame are malformed")
    return map(_entry_name, names)


def decode_entries(body: bytes) -> Iterator[DirEntry]:
    """Yield the entries in a body from `encode_entries`."""
    start = 0
    while start < len(body):
        name_start = start + _STAT_BODY.size
        if (name_end := body.find(b"\0", name_start)) < 0:
            raise protocol_error("The entries in a frame are malformed")
        name = _entry_name(body[name_start:name_end])
        yield untracked(DirEntry(name, *decode_stat(body[start:name_start])[0]))
        start = name_end + 1


def _entry_name(name: bytes) -> str:
    """Refuse what no folder can hold, because the application will join it to paths of its own."""
    if name in (b"", b".", b"..") or b"/" in name or len(name) > MAX_REMOTE_NAME_BYTES:
        raise protocol_error("The name of an entry in a frame is malformed")
    return os.fsdecode(name)


def decode_names(body: bytes, expected: int) -> list[str]:
    *names, rest = body.split(b"\0")
    if rest or len(names) != expected:
        raise protocol_error("The names in a frame are malformed")
    check_lengths(*names)
    return [os.fsdecode(name) for name in names]


def check_lengths(*names: bytes) -> None:
    if any(len(name) > MAX_REMOTE_NAME_BYTES for name in names):
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))


def encode_numbers(numbers: list[int]) -> bytes:
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def decode_numbers(body: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f"<{len(body) // 8}Q", body)


def encode_stat(stat: Stat, identity: int = 0) -> bytes:
    mtime_ns = min(max(stat.mtime_ns, -(2**63)), 2**63 - 1)
    return _STAT_BODY.pack(stat.size, mtime_ns, identity, stat.is_dir)


def decode_stat(body: bytes) -> tuple[Stat, int]:
    """Return a status, and the object's `File.identity`."""
    if len(body) < _STAT_BODY.size:
        raise protocol_error("The status in a frame is cut short")
    size, mtime_ns, identity, is_dir = _STAT_BODY.unpack_from(body)
    return Stat(size, mtime_ns, is_dir), identity


def decode_name_identity(body: bytes) -> bytes:
    """Return the `File.name_identity` in the reply to an OPEN. It is empty if there is none."""
    return body[_STAT_BODY.size :]


class Pieces:
    """Ranges of an object, whose bytes are sent end to end. No range is empty."""

    __slots__ = ("nbytes", "table")
    ROW_BYTES = 16

    def __init__(self, table: NDArray[np.int64], nbytes: int) -> None:
        self.table = table
        """Each row is the offset and the size of one piece."""
        self.nbytes = nbytes

    @classmethod
    def decode(cls, frame: Frame, max_bytes: int) -> Self:
        """Return the pieces of a READ or WRITE. Raise ProtocolError if they are not valid."""
        nbytes, (count, rest) = frame.count, divmod(len(frame.body), cls.ROW_BYTES)
        if nbytes > max_bytes or count > MAX_FRAME_PIECES:
            limit = f"One request moves at most {max_bytes} bytes, in {MAX_FRAME_PIECES} pieces"
            raise protocol_error(limit, errno.EMSGSIZE)
        if rest or not count:
            raise protocol_error("The pieces in a frame are malformed")
        table = np.frombuffer(frame.body, "<u8").reshape(-1, 2)
        if count == 1:
            max_offset, min_size = table[0].tolist()
            total = max_size = min_size
        else:
            max_offset, max_size = table.max(axis=0).tolist()
            min_size, total = int(table[:, 1].min()), int(table[:, 1].sum())
        if not 0 < min_size <= max_size <= total == nbytes or max_offset > MAX_OFFSET:
            raise protocol_error("The pieces in a frame do not add up")
        return cls(table.view("<i8"), nbytes)

    def encode(self) -> bytes:
        return self.table.astype("<i8", copy=False).tobytes()

    def between(self, start: int, end: int) -> "Pieces":
        """Return the pieces, and parts of pieces, between two positions in the bytes sent."""
        if (start, end) == (0, self.nbytes):
            return self
        ends = np.cumsum(self.table[:, 1])
        first, last = np.searchsorted(ends, [start + 1, end]).tolist()
        table = self.table[first : last + 1].copy()
        skipped = start - (ends[first] - table[0, 1])
        table[0] += skipped, -skipped
        table[-1, 1] -= ends[last] - end
        return Pieces(table, end - start)

    def end_offset(self) -> int:
        """Return the offset at which the furthest piece ends."""
        offsets, sizes = self.table.view(np.uint64).T
        return int((offsets + sizes).max())

    def overlap(self) -> bool:
        """Return whether any two pieces share a byte."""
        offsets, sizes = self.table.view(np.uint64).T
        return bool((np.sort(offsets)[1:] < np.sort(offsets + sizes)[:-1]).any())
