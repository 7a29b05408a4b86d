"""Which user of this machine is at the other end of a TCP connection.

Without a token, a client and a server know each other by this alone. TCP has no `SO_PEERCRED`, so
the kernel is asked who owns the socket whose two addresses mirror those of ours.
"""

import contextlib
import errno
import ipaddress
import os
import socket
import struct
from typing import NamedTuple

# These are from linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ANY_STATE = _NO_COOKIE = 0xFFFF_FFFF
_TCP_LISTEN = 10
_HEADER = struct.Struct("=IHH8x")  # length, type and flags
_REQUEST = struct.Struct("=BB2xI36s4xII")  # family, protocol, states, both ends and a cookie
_ENDS = struct.Struct("!HH16s16s")  # the ports, and then the addresses
_ANSWER = struct.Struct("=xB62xII")  # state, owner and inode

_ALL_USERS = 2**32 - 1
_DEFAULT_OVERFLOW_UID = 65534


class _End(NamedTuple):
    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int


class _Socket(NamedTuple):
    state: int
    owner: int
    inode: int


def is_own_user(sock: socket.socket) -> bool:
    """Whether this process's user holds the other end. It is false if that cannot be learnt.

    Raises ConnectionResetError if nobody holds the other end any more.
    """
    theirs, ours = _peer_of(sock), _end_of(*sock.getsockname()[:2])
    found = _find_socket(theirs, ours)
    _peer_of(sock)  # if the connection was reset meanwhile, its addresses may be another's
    # A listener is what netlink finds when there is no such connection.
    if not found or found.state == _TCP_LISTEN:
        return False
    if not found.inode:  # its process has closed it, and the kernel then reports it as root's
        raise _peer_has_left()
    return found.owner == os.geteuid() and not _stands_for_many_users(found.owner)


def _peer_of(sock: socket.socket) -> _End:
    try:
        return _end_of(*sock.getpeername()[:2])
    except OSError:
        raise _peer_has_left() from None


def _peer_has_left() -> OSError:
    return OSError(errno.ECONNRESET, "The peer has closed the connection")


def _find_socket(local: _End, remote: _End) -> _Socket | None:
    """Sandboxes and small kernels lack sock_diag. The tables in /proc say the same, but take
    milliseconds to read."""
    for lookup in (_ask_netlink, _search_proc):
        with contextlib.suppress(OSError):
            return lookup(local, remote)
    return None


def _end_of(address: str, port: int) -> _End:
    parsed = ipaddress.ip_address(address.partition("%")[0])
    return _End(getattr(parsed, "ipv4_mapped", None) or parsed, port)


def _ask_netlink(local: _End, remote: _End) -> _Socket:
    family = socket.AF_INET if local.address.version == 4 else socket.AF_INET6
    ends = _ENDS.pack(local.port, remote.port, local.address.packed, remote.address.packed)
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ANY_STATE, ends, _NO_COOKIE, _NO_COOKIE)
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.sendto(header + request, (0, 0))
        answer = kernel.recv(4096, socket.MSG_DONTWAIT)  # the kernel answers within the send
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        raise OSError(errno.ENOENT, "sock_diag does not know the socket")
    return _Socket(*_ANSWER.unpack_from(answer, _HEADER.size))


def _search_proc(local: _End, remote: _End) -> _Socket | None:
    # An IPv6 socket may be connected to an IPv4 address, and is then in the IPv6 table.
    tables = [("tcp", 4), ("tcp6", 16)] if local.address.version == 4 else [("tcp6", 16)]
    for name, address_bytes in tables:
        ends = f" {_as_in_proc(local, address_bytes)} {_as_in_proc(remote, address_bytes)} "
        with open(f"/proc/net/{name}") as table:
            for line in table:
                if ends in line:
                    row = line.split()
                    return _Socket(int(row[3], 16), int(row[7]), int(row[9]))
    return None


def _as_in_proc(end: _End, address_bytes: int) -> str:
    mapped = bytes(10) + b"\xff\xff" + end.address.packed
    words = memoryview(mapped[-address_bytes:]).cast("I")
    return "".join(f"{word:08X}" for word in words) + f":{end.port:04X}"


def _stands_for_many_users(user: int) -> bool:
    """In a user namespace, all the users from outside it appear under one number."""
    outsiders = _DEFAULT_OVERFLOW_UID
    with contextlib.suppress(OSError), open("/proc/sys/kernel/overflowuid") as setting:
        outsiders = int(setting.read())
    if user != outsiders:
        return False
    with contextlib.suppress(OSError), open("/proc/self/uid_map") as ranges:
        return sum(int(line.split()[2]) for line in ranges) < _ALL_USERS
    return True
