"""The start of every connection: the version, TLS, and the proof that both sides have the token.

A client decides by itself whether to start TLS, and a server whether to refuse a client that has
not. So nothing that is sent in the clear can make either accept less.

A proof is an HMAC of both greetings. Those hold fresh random bytes, so a proof cannot be replayed.
Inside TLS, it shows that the greetings were not altered. Without a token, each side checks that the
other is its own user, on its own machine.
"""

import errno
import hmac
import secrets
import struct
from typing import NamedTuple

from gpuio._base.errors import UnavailableError
from gpuio.transports.engine import _engine
from gpuio.transports.remote import tls, wire
from gpuio.transports.remote.connection import FrameConnection
from gpuio.transports.remote.security import SHORT_TOKEN, Security
from gpuio.transports.remote.users import is_own_user
from gpuio.transports.remote.wire import Flag, Frame, Kind, protocol_error

GREETING_MAGIC = b"gpuio\0"
GREETING = struct.Struct("<6sH32s")  # Its layout is the same in every version.
PROOF_BYTES, SESSION_BYTES = 32, 16
NEW_SESSION = bytes(SESSION_BYTES)
"""A client sends this in place of a session's ID to start a session."""

NEEDS_TOKEN = "The server needs a token: set GPUIO_TOKEN, or Context(token=)"
SERVER_HAS_NO_TOKEN = (
    "This client has a token and the server has no token, so it may not be the one meant: "
    "give the server the token, or use neither GPUIO_TOKEN nor token= here"
)
_REFUSALS_OF_TLS = {
    errno.ECONNREFUSED: "The server has its limit of connections",
    errno.EACCES: SERVER_HAS_NO_TOKEN,
    errno.ENOPKG: "The server cannot use TLS: run gpuio doctor there",
}
"""Anyone on the network can forge an ERROR before TLS. So its text is not shown, and it cannot have
a code that a caller would take for an answer, such as ENOENT."""


class HandshakeReply(NamedTuple):
    """What a client learns from a server that accepts it."""

    session: bytes
    features: int
    """The server's `Flag.UCX`, `RDMA`, `GDR`, `LIBFABRIC`, `ENDS_SESSIONS` and `TRUSTED`."""
    connection_id: int
    """The server's number for a data connection. It is 0 for a control connection."""


class AuthenticatedClient(NamedTuple):
    """A client that has been authenticated, and waits to be accepted or refused."""

    session: bytes
    greetings: bytes
    allows_clear: bool
    """Whether its bytes may go in the clear, and so by a link."""

    def acceptance(
        self, security: Security, session: bytes, features: int, connection_id: int = 0
    ) -> Frame:
        """Return the frame that accepts the client. It holds the server's own proof."""
        flags = features | _flags_of(security)
        proof = _proof(security.token, b"server", self.greetings, session, flags)
        return Frame(Kind.DONE, flags, count=connection_id, body=proof + session)


def greeting() -> bytes:
    return GREETING.pack(GREETING_MAGIC, wire.PROTOCOL_VERSION, secrets.token_bytes(32))


async def authenticate_to_server(
    connection: FrameConnection, security: Security, session: bytes, use_tls: bool
) -> HandshakeReply:
    """Do the client's side, to start a session or to add a data connection to one."""
    token, ours = security.token, greeting()
    if use_tls:
        _check_token_for_tls(security, connection.is_loopback)
        await tls.ensure_loaded()
        connection.post(ours, Frame(Kind.START_TLS))
    else:
        connection.post(ours)
    theirs = await _receive_greeting(connection, "There is no gpuio server at that address")
    if use_tls:
        await _start_tls_as_client(connection, security)
    flags = _flags_of(security)
    proof = _proof(token, b"client", ours + theirs, session, flags)
    connection.post(Frame(Kind.PROOF, flags, body=proof + session))

    reply = await _receive_reply(connection)
    if reply.kind is Kind.ERROR:
        raise wire.decode_error(reply.count, reply.body)
    proof, session = _proof_and_session(reply, Kind.DONE)
    expected = _proof(token, b"server", ours + theirs, session, reply.flags)
    if reply.flags & Flag.HAS_TOKEN and not hmac.compare_digest(proof, expected):
        raise OSError(errno.EACCES, "The server does not have this token")
    # Anyone may listen at an address, even on this machine, so the server is checked too.
    if token and not reply.flags & Flag.HAS_TOKEN:
        raise OSError(errno.EACCES, SERVER_HAS_NO_TOKEN)
    if not token and not is_own_user(connection.socket):
        raise OSError(
            errno.EACCES,
            "The server has no token, and is not known to be this user's, so it may not be the "
            "one meant: give both the same token",
        )
    return HandshakeReply(session, reply.flags, reply.count)


async def authenticate_client(
    connection: FrameConnection, security: Security
) -> AuthenticatedClient:
    """Do the server's side. If this raises OSError, the caller need only send that error."""
    token = security.token
    connection.post(ours := greeting())
    theirs = await _receive_greeting(connection, "This is a gpuio server")
    if (frame := await connection.receive()).kind is Kind.START_TLS:
        await _start_tls_as_server(connection, security)
        frame = await connection.receive()
    proof, session = _proof_and_session(frame, Kind.PROOF)
    is_trusted = both_trust(security, frame.flags)
    if not (connection.tls or is_trusted or connection.is_loopback):
        raise OSError(
            errno.EACCES,
            "The server is reached over a network, so it needs TLS: through a tunnel or a proxy, "
            "add ?encrypt=true",
        )
    if token and not frame.flags & Flag.HAS_TOKEN:
        raise OSError(errno.EACCES, NEEDS_TOKEN)
    expected = _proof(token, b"client", theirs + ours, session, frame.flags)
    if token and not hmac.compare_digest(proof, expected):
        raise OSError(errno.EACCES, "The token is not the server's")
    if not token and not is_own_user(connection.socket):
        raise OSError(
            errno.EACCES,
            "The server has no token, so it serves only its own user, and this client is not "
            "known to be that user's: give both the same token",
        )
    return AuthenticatedClient(session, theirs + ours, is_trusted or not connection.tls)


def both_trust(security: Security, their_flags: int) -> bool:
    """Return whether both ends have said that the network is trusted."""
    return security.is_trusted and bool(their_flags & Flag.TRUSTED)


def _flags_of(security: Security) -> int:
    return (Flag.HAS_TOKEN if security.token else 0) | (Flag.TRUSTED if security.is_trusted else 0)


def _check_token_for_tls(security: Security, is_loopback: bool) -> None:
    """Refuse before anything is sent, since even the first message of TLS allows guessing."""
    if not security.token:
        raise OSError(
            errno.EACCES,
            "TLS needs a token, and is used off loopback and with ?encrypt=true: "
            "set GPUIO_TOKEN, or Context(token=)",
        )
    if security.has_short_token and not is_loopback:
        raise OSError(errno.EACCES, f"The token is too short: {SHORT_TOKEN}")


async def _start_tls_as_client(connection: FrameConnection, security: Security) -> None:
    reply = await _receive_reply(connection)
    if reply.kind is Kind.ERROR and reply.count in _REFUSALS_OF_TLS:
        raise OSError(reply.count, _REFUSALS_OF_TLS[reply.count])
    if reply.kind is not Kind.DONE:
        raise protocol_error("The server does not start TLS")
    await _do_tls_handshake(connection, security, is_server=False)


async def _start_tls_as_server(connection: FrameConnection, security: Security) -> None:
    if not security.token:
        raise OSError(errno.EACCES, "The client asks for TLS, and the server has no token")
    try:
        await tls.ensure_loaded()
    except UnavailableError as error:
        raise protocol_error(str(error), errno.ENOPKG) from None
    connection.post(Frame(Kind.DONE))
    await _do_tls_handshake(connection, security, is_server=True)


async def _do_tls_handshake(
    connection: FrameConnection, security: Security, is_server: bool
) -> None:
    assert security.token
    try:
        await connection.start_tls(tls.new_stream(security.token, is_server))
    except OSError as error:
        if error.errno != _engine.TLS_FAILED:
            raise
        why = f"The token is not the server's, or TLS's handshake was altered ({error.strerror})"
        raise OSError(errno.EACCES, why) from None


async def _receive_greeting(connection: FrameConnection, error_message: str) -> bytes:
    if await connection.receive_bytes(len(GREETING_MAGIC)) != GREETING_MAGIC:
        raise protocol_error(error_message)
    theirs = GREETING_MAGIC + await connection.receive_bytes(GREETING.size - len(GREETING_MAGIC))
    # A newer peer may still speak this version, and it is for that peer to say so.
    if (version := GREETING.unpack(theirs)[1]) < wire.PROTOCOL_VERSION:
        raise protocol_error(
            f"One end speaks version {version} of gpuio's protocol, and the other version "
            f"{wire.PROTOCOL_VERSION}: upgrade gpuio at both ends",
            errno.EPROTONOSUPPORT,
        )
    return theirs


async def _receive_reply(connection: FrameConnection) -> Frame:
    await connection.wait(writing=False)  # Unlike `receive`, this has a time limit.
    return await connection.receive()


def _proof_and_session(frame: Frame, kind: Kind) -> tuple[bytes, bytes]:
    if frame.kind is not kind or len(frame.body) != PROOF_BYTES + SESSION_BYTES:
        raise protocol_error("The handshake is malformed")
    return frame.body[:PROOF_BYTES], frame.body[PROOF_BYTES:]


def _proof(token: str | None, role: bytes, greetings: bytes, session: bytes, flags: int) -> bytes:
    if not token:
        return bytes(PROOF_BYTES)
    message = role + greetings + session + bytes([flags])
    return hmac.digest(token.encode(errors="surrogateescape"), message, "sha256")
