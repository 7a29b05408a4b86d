"""How every connection begins: the version is agreed, and each side proves that it has the token.

A proof is an HMAC of both greetings, which hold fresh random bytes, so it is of no use elsewhere.
Without a token, each side makes sure that the other is its own user, on its own machine.
"""

import errno
import hmac
import secrets
import struct
from typing import NamedTuple

from gpuio.transports.remote import wire
from gpuio.transports.remote.connection import Connection
from gpuio.transports.remote.users import is_own_user
from gpuio.transports.remote.wire import Flag, Frame, Kind, breach

MAGIC = b"gpuio\0"
GREETING = struct.Struct("<6sH32s")  # the same in every version
OLDEST_VERSION = 1
PROOF_BYTES, SESSION_BYTES = 32, 16
NEW_SESSION = bytes(SESSION_BYTES)


class Welcome(NamedTuple):
    session: bytes
    features: int
    lane: int


class Visitor(NamedTuple):
    """A client that has proved itself, and waits to be let in."""

    session: bytes
    greetings: bytes

    def welcome(self, token: str | None, session: bytes, features: int, lane: int = 0) -> Frame:
        proof = _proof(token, b"server", self.greetings, session)
        return Frame(
            Kind.DONE, features | (Flag.PROVED if token else 0), count=lane, body=proof + session
        )


def greeting() -> bytes:
    return GREETING.pack(MAGIC, wire.VERSION, secrets.token_bytes(32))


async def introduce(connection: Connection, token: str | None, session: bytes) -> Welcome:
    """The client's side. It begins a session, or adds a lane to one."""
    connection.post(ours := greeting())
    theirs = await _hear_greeting(connection, "There is no gpuio server at that address")
    proof = _proof(token, b"client", ours + theirs, session)
    connection.post(Frame(Kind.PROOF, Flag.HAS_TOKEN if token else 0, body=proof + session))

    await connection.wait(writing=False)
    answer = await connection.receive()
    if answer.kind is Kind.ERROR:
        raise wire.decode_error(answer.count, answer.body)
    proof, session = _split(answer, Kind.DONE)
    expected = _proof(token, b"server", ours + theirs, session)
    if answer.flags & Flag.PROVED and not hmac.compare_digest(proof, expected):
        raise OSError(errno.EACCES, "The server does not have this token")
    # Anyone may listen at an address, also on this machine, so the server is checked too.
    if token and not answer.flags & Flag.PROVED:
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
    return Welcome(session, answer.flags, answer.count)


async def examine(connection: Connection, token: str | None) -> Visitor:
    """The server's side. After an OSError, only that error is left to be sent."""
    connection.post(ours := greeting())
    theirs = await _hear_greeting(connection, "This is a gpuio server")
    frame = await connection.receive()
    proof, session = _split(frame, Kind.PROOF)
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
    return Visitor(session, theirs + ours)


async def _hear_greeting(connection: Connection, otherwise: str) -> bytes:
    if await connection.receive_bytes(len(MAGIC)) != MAGIC:
        raise breach(otherwise)
    theirs = MAGIC + await connection.receive_bytes(GREETING.size - len(MAGIC))
    if (version := GREETING.unpack(theirs)[1]) < OLDEST_VERSION:  # else the lower one is spoken
        raise breach(
            f"The peer speaks version {version} of the protocol, and this gpuio {wire.VERSION}",
            errno.EPROTONOSUPPORT,
        )
    return theirs


def _split(frame: Frame, kind: Kind) -> tuple[bytes, bytes]:
    if frame.kind is not kind or len(frame.body) != PROOF_BYTES + SESSION_BYTES:
        raise breach("The handshake is malformed")
    return frame.body[:PROOF_BYTES], frame.body[PROOF_BYTES:]


def _proof(token: str | None, role: bytes, greetings: bytes, session: bytes) -> bytes:
    if not token:
        return bytes(PROOF_BYTES)
    return hmac.digest(token.encode(errors="surrogateescape"), role + greetings + session, "sha256")
