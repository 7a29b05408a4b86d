"""What each end demands of a connection. This does no IO."""

from typing import NamedTuple

from gpuio._base.options import Options
from gpuio.transports import Source

MIN_TOKEN_LENGTH = 32
"""Whoever records a handshake can test guesses at leisure. 32 random hex digits have 128 bits."""
HOW_TO_MAKE_A_TOKEN = "make one with gpuio serve --new-token FILE"
SHORT_TOKEN = (
    f"a token of under {MIN_TOKEN_LENGTH} characters can be guessed, so it is refused off "
    f"loopback: {HOW_TO_MAKE_A_TOKEN}"
)


class Security(NamedTuple):
    """Each end demands encryption by its own settings, and by the addresses of its own socket.

    Nothing that the other end or the network sends can make it accept less.

    | Connection | Names | Data |
    |---|---|---|
    | Over a network | TLS | TLS |
    | Over a network that both ends trust | TLS, except in a small read by name | In the clear |
    | On loopback | In the clear | In the clear |
    | Any, with `?encrypt=true` | TLS | TLS |

    TLS 1.3 takes its key from the token, so nobody needs a certificate. A byte that is altered,
    lost or repeated ends its connection with an `OSError`, and none reaches a buffer or a file
    before it has been authenticated. A token that leaks does not reveal traffic that was recorded
    earlier. The network still sees addresses, sizes and timing.

    The near end of a tunnel or a proxy looks like loopback, so add `?encrypt=true` there. Any
    server that has a token accepts that. One that is reached over a network refuses a client
    without TLS.

    gpuio loads OpenSSL 1.1.1 or later when it first needs TLS: the one that Python's `ssl` uses, or
    else the system's. Without one it raises `UnavailableError`. `gpuio doctor` shows the version.

    # Tokens

    - Both ends prove that they have the token, by challenge and response. It is never sent or
      logged. Neither a URI nor a command's option takes it, since other users can see those.
    - `gpuio serve --new-token FILE` writes 64 random hex digits to a new file of mode 600. Off
      loopback both ends refuse a token of under 32 characters, because whoever records a handshake
      can test guesses against it.
    - A token file that every user can read or write is refused: `chmod 600` it, or `640` for a
      group. It may be UTF-8, or UTF-16 with its byte-order mark. That mark and the white space
      around a token are no part of it.
    - Whoever has the token can act as any client or server that has it, and the network can send a
      client to another such server. So give each group that must be kept apart its own token.
    - A client that has a token refuses a server that has none. To reach one while `GPUIO_TOKEN` is
      set, use `Context(token="")`.
    - Without a token, both ends must belong to one user, on one machine. Each asks the kernel who
      owns the other's socket, and raises `PermissionError` if that is another user, even root, or
      cannot be learnt. A proxy that you run counts as you, whoever connects, so use a token there.

    # Trusting a network

    UCX and libfabric carry bytes in the clear, and trust their peer with memory. Off loopback they
    are used only if both ends say that nobody else can read or alter the traffic, which also makes
    TCP's data connections plain. A server says so by `--trusted-network` or `trusted_network=True`.
    A client says so by `?trusted=true`, `Context(trusted_network=True)`,
    `GPUIO_TRUSTED_NETWORK=true`, or in C `config.trusted_network = 1`.

    If only one end does, bytes go by TLS, whatever `via` and `use_gdr` ask for, and the route's
    reason names the switch. To ask for TLS and have no reason, add `?encrypt=true` or `?via=tcp`.
    The ends learn each other's word through TLS, so they still need OpenSSL and a long token.

    On loopback, the network is every user of the machine. There the client's word is enough: with
    it, a copy between two processes' GPU arrays takes UCX, as it would with `?via=ucx`.
    """

    token: str | None
    is_trusted: bool = False
    """Whether bytes may cross the network in the clear, if the other end agrees."""
    always_encrypts: bool = False
    """Whether a client uses TLS on loopback too."""

    @classmethod
    def of(cls, options: Options, *sources: Source) -> "Security":
        """Return a client's demands for a call. With several sources, the strictest counts."""
        encrypts = any(source.flag("encrypt", False) for source in sources)
        is_trusted = all(source.flag("trusted", options.trusted_network) for source in sources)
        return cls(options.token, is_trusted and not encrypts, encrypts)

    @property
    def has_short_token(self) -> bool:
        return 0 < len(self.token or "") < MIN_TOKEN_LENGTH

    def __repr__(self) -> str:
        return f"<Security is_trusted={self.is_trusted} always_encrypts={self.always_encrypts}>"

    def why_encrypted(self) -> str:
        """Return why a client whose session has TLS sends no data in the clear, and the switch."""
        if self.always_encrypts:
            return "encrypt=true was asked for, and UCX and libfabric do not encrypt"
        client = "" if self.is_trusted else ", and here ?trusted=true or trusted_network=True"
        return (
            "UCX, libfabric and plain TCP do not encrypt, so they need a trusted network: "
            f"if this is one, use gpuio serve --trusted-network{client}"
        )
