"""The start of every connection: both sides agree on a version, and prove that they have the token.

A proof is an HMAC of both greetings. Those hold fresh random bytes, so a proof cannot be replayed.
Without a token, each side checks that the other is its own user, on its own machine.
"""

import errno
import hmac
import secrets
import struct
from typing import NamedTuple

from gpuio.transports.remote import wire
from gpuio.transports.remote.connection import FrameConnection
from gpuio.transports.remote.users import is_own_user
from gpuio.transports.remote.wire import Flag, Frame, Kind, protocol_error

GREETING_MAGIC = b"gpuio\0"
GREETING = struct.Struct("<6sH32s")  # Its layout is the same in every version.
OLDEST_VERSION = 1
PROOF_BYTES, SESSION_BYTES = 32, 16
NEW_SESSION = bytes(SESSION_BYTES)
"""A client sends this in place of a session's ID to start a session."""


class HandshakeReply(NamedTuple):
    """What a client learns from a server that accepts it."""

    session: bytes
    features: int
    """The server's `Flag.UCX`, `RDMA`, `GDR`, `LIBFABRIC` and `FOLDERS`."""
    connection_id: int
    """The server's number for a data connection. It is 0 for a control connection."""


class AuthenticatedClient(NamedTuple):
    """A client that has been authenticated, and waits to be accepted or refused."""

    session: bytes
    greetings: bytes

    def acceptance(
        self, token: str | None, session: bytes, features: int, connection_id: int = 0
    ) -> Frame:
        """Return the frame that accepts the client. It holds the server's own proof."""
        proof = _proof(token, b"server", self.greetings, session)
        return Frame(
            Kind.DONE,
            features | (Flag.PROVED if token else 0),
            count=connection_id,
            body=proof + session,
        )


def greeting() -> bytes:
    return GREETING.pack(GREETING_MAGIC, wire.PROTOCOL_VERSION, secrets.token_bytes(32))


async def authenticate_to_server(
    connection: FrameConnection, token: str | None, session: bytes
) -> HandshakeReply:
    """Do the client's side, to start a session or to add a data connection to one."""
    connection.post(ours := greeting())
    theirs = await _receive_greeting(connection, "There is no gpuio server at that address")
    proof = _proof(token, b"client", ours + theirs, session)
    connection.post(Frame(Kind.PROOF, Flag.HAS_TOKEN if token else 0, body=proof + session))

    await connection.wait(writing=False)
    reply = await connection.receive()
    if reply.kind is Kind.ERROR:
        raise wire.decode_error(reply.count, reply.body)
    proof, session = _proof_and_session(reply, Kind.DONE)
    expected = _proof(token, b"server", ours + theirs, session)
    if reply.flags & Flag.PROVED and not hmac.compare_digest(proof, expected):
        raise OSError(errno.EACCES, "The server does not have this token")
    # Anyone may listen at an address, even on this machine, so the server is checked too.
    if token and not reply.flags & Flag.PROVED:
        raise OSError(
            errno.EACCES,
            "This client has a token and the server has no token, so it may not be the one meant: "
            "give the server the token, or use neither GPUIO_TOKEN nor token= here",
        )
    if not token and not is_own_user(connection.socket):
        raise OSError(
            errno.EACCES,
            "The server has no token, and is not known to be this user's, so it may not be the "
            "one meant: give both the same token",
        )
    return HandshakeReply(session, reply.flags, reply.count)


async def authenticate_client(
    connection: FrameConnection, token: str | None
) -> AuthenticatedClient:
    """Do the server's side. If this raises OSError, the caller need only send that error."""
    connection.post(ours := greeting())
    theirs = await _receive_greeting(connection, "This is a gpuio server")
    frame = await connection.receive()
    proof, session = _proof_and_session(frame, Kind.PROOF)
    if token and not frame.flags & Flag.HAS_TOKEN:
        raise OSError(errno.EACCES, "The server needs a token: set GPUIO_TOKEN, or Context(token=)")
    if token and not hmac.compare_digest(proof, _proof(token, b"client", theirs + ours, session)):
        raise OSError(errno.EACCES, "The token is not the server's")
    if not token and not is_own_user(connection.socket):
        raise OSError(
            errno.EACCES,
            "The server has no token, so it serves only its own user, and this client is not "
            "known to be that user's: give both the same token",
        )
    return AuthenticatedClient(session, theirs + ours)


async def _receive_greeting(connection: FrameConnection, error_message: str) -> bytes:
    if await connection.receive_bytes(len(GREETING_MAGIC)) != GREETING_MAGIC:
        raise protocol_error(error_message)
    theirs = GREETING_MAGIC + await connection.receive_bytes(GREETING.size - len(GREETING_MAGIC))
    # A newer peer is fine, because both sides speak the lower of the two versions.
    if (version := GREETING.unpack(theirs)[1]) < OLDEST_VERSION:
        raise protocol_error(
            f"The peer speaks version {version} of the protocol, "
            f"and this gpuio {wire.PROTOCOL_VERSION}",
            errno.EPROTONOSUPPORT,
        )
    return theirs


def _proof_and_session(frame: Frame, kind: Kind) -> tuple[bytes, bytes]:
    if frame.kind is not kind or len(frame.body) != PROOF_BYTES + SESSION_BYTES:
        raise protocol_error("The handshake is malformed")
    return frame.body[:PROOF_BYTES], frame.body[PROOF_BYTES:]


def _proof(token: str | None, role: bytes, greetings: bytes, session: bytes) -> bytes:
    if not token:
        return bytes(PROOF_BYTES)
    return hmac.digest(token.encode(errors="surrogateescape"), role + greetings + session, "sha256")
