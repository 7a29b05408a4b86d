"""The transport of rdma://. It checks URIs, and passes every other call to a `RemoteClient`.

Importing the client would hold up the event loop of the first request. So this file imports little,
and `locate`, which every request calls first, waits while a thread imports the rest.
"""

import builtins
import errno
from typing import TYPE_CHECKING

from gpuio._runtime.background_import import BackgroundImport
from gpuio._runtime.reserved_thread import ReservedThread
from gpuio.transports import Capability, DirEntry, File, Host, Mode, Soon, Source, Stat, Transport
from gpuio.transports.remote._route_options import RouteOptions
from gpuio.transports.remote.addresses import DEFAULT_PORT, parse_authority

if TYPE_CHECKING:
    from gpuio.transports.remote._client import RemoteClient

SHARED_MODULES = (
    *("encodings.idna", "hmac", "random", "secrets"),
    *(
        f"gpuio.transports.remote.{name}"
        for name in (
            *("wire", "loops", "security", "tls", "connection", "users", "handshake", "hardware"),
            *("endpoint", "_ucxx", "ucx", "_libfabric_build", "backends"),
        )
    ),
)
"""What both the client and the server need, in the order of a `BackgroundImport`."""

CLIENT_IMPORT = BackgroundImport(
    *SHARED_MODULES,
    *(
        f"gpuio.transports.remote.{name}"
        for name in (
            *("_rpc", "_pending_requests", "_session", "_router", "_bounce", "_fabric_engine"),
            *("_peer", "_recheck", "_tcp", "_file", "_oneshot_read", "_client"),
        )
    ),
)


class _LazyClient:
    """Makes a context's client when a call first needs it, which is after `locate`."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._thread = ReservedThread("gpuio-remote")
        self._client: RemoteClient | None = None

    def get(self) -> "RemoteClient":
        if not self._client:
            from gpuio.transports.remote._client import RemoteClient

            self._client = RemoteClient(self._host, self._thread)
        return self._client

    def close(self) -> None:
        CLIENT_IMPORT.join()
        if self._client:
            self._client.close()
        self._thread.join()


class _RemoteBase(Transport):
    """What the transports of remote files and of remote regions have in common."""

    options = ("encrypt", "region", "trusted", "use_gdr", "via")

    def __init__(self, host: Host, client: _LazyClient) -> None:
        super().__init__(host)
        self._client = client

    @staticmethod
    def check(source: Source) -> None:
        # The message must not repeat the URI, which holds a secret.
        if "@" in source.host or "token" in source.options:
            raise ValueError("an rdma:// URI takes no token: set GPUIO_TOKEN, or Context(token=)")
        try:
            parse_authority(source.host)
        except ValueError:
            raise ValueError(
                f"{source.text}: an rdma:// URI takes a host, and a port from 1 to 65535 unless "
                f"that is {DEFAULT_PORT}, as in rdma://server:7000/path"
            ) from None
        RouteOptions.of(source)
        source.flag("encrypt", False)
        source.flag("trusted", False)
        if "region" in source.options and source.path not in ("", "/"):
            raise ValueError(f"{source.text}: a region has no path, as in rdma://server/?region=kv")
        if "\0" in source.options.get("region", ""):
            raise ValueError(f"{source.text!r}: a region's name cannot hold a null byte")

    def locate(self, source: Source) -> Soon[str]:
        target = _target_of(source)
        return target if CLIENT_IMPORT.is_done else CLIENT_IMPORT.then(target)

    def open(self, target: str, source: Source, mode: Mode, size: int) -> Soon[File]:
        return self._client.get().open(target, source, mode, size)

    def stat(self, target: str, source: Source) -> Soon[Stat]:
        return self._client.get().stat(target, source)

    def list(self, target: str, source: Source) -> Soon[list[str]]:
        return self._client.get().list(target, source)

    def scandir(self, target: str, source: Source) -> Soon[builtins.list[DirEntry]]:
        return self._client.get().scandir(target, source)


class RemoteRegionTransport(_RemoteBase):
    """The transport of sources that have `?region=`."""

    capabilities = frozenset({Capability.GPU, Capability.PATCH, Capability.LIST, Capability.SCAN})
    fixed_size = True
    builds_beside = True

    def open(self, target: str, source: Source, mode: Mode, size: int) -> Soon[File]:
        # The protocol has no mode for a rewrite. A region's replacement is one, because a client
        # can never change a region's size.
        return super().open(target, source, Mode.REPLACE if mode is Mode.REWRITE else mode, size)


class RemoteTransport(_RemoteBase):
    """The files and regions that [a server][gpuio.serve] exports, by `rdma://`.

    | Source | Meaning |
    |---|---|
    | `rdma://host:port/path` | A file under the server's folder. The default port is 7470 |
    | `rdma://host:port/?region=name` | An exported region. Listing `?region=` gives the names |
    | `...?encrypt=true` | [TLS][encryption] on loopback too, and on a trusted network |
    | `...?trusted=true` | The network is trusted. The default is the context's `trusted_network` |
    | `...?via=tcp`, `ucx` or `libfabric` | That [data path][data-paths] |
    | `...?use_gdr=true` | Asks for GPUDirect RDMA. Without it, the route says what is missing |
    | `...?use_gdr=false` | Keeps GPU memory away from the RDMA card |

    `encrypt=false` is the default, and turns nothing off. A client can read a region, write it in
    place, save to it and `stat` it, but cannot make, remove or map one. A process's first request
    waits about 20 ms while a thread imports the client, and the event loop goes on meanwhile.

    # When a peer fails

    | What happens | The client gets |
    |---|---|
    | The server is killed, or the connection is reset | `ConnectionResetError`, at once |
    | The server is stopped, or the network is silent | `ConnectionAbortedError`, after 4 s |
    | The same, while UCX or libfabric is connecting | The same, after 20 s |
    | TLS finds that bytes were altered | Either error, by which end saw it |
    | The server answers, but its disk is slow or hangs | Nothing, until a deadline or a cancel |
    | The server is back | The next request connects again |

    - No request succeeds in part. An interrupted replacement leaves the old file, or the whole new
      one if only the last answer was lost.
    - After a patch has failed, its range is unspecified, and a server that was only stopped may
      still write it. With `cuda_ipc` or `cma` it may then read the buffer, but never writes it.
    - A patch that loses its connection ends its whole session. The context has the server end that
      session too, before it next opens anything for writing there, or changes a name. So such a
      late write cannot land on top of the context's later ones. It can land on another client's. A
      handle that was open already with other options counts as another client, and so does
      another spelling of the server's address.
    - A cancelled or expired read ends within milliseconds, whatever the server does, unless UCX or
      libfabric has begun to fill its buffer. A patch, rename or removal that has been sent waits
      for its answer.
    - A handle in the mode `"r"` goes on after a restart if its name still has the same file, with
      the same size and mtime, and is `ESTALE` otherwise. A handle that writes fails for good.
    - The server drops a client that moves no byte of a chunk for eight seconds. Over libfabric,
      either end gives up if no whole message arrives for that long, so it needs about 0.5 MB/s.
    - A read that a truncation overtakes gives the bytes that the file had, or raises
      `ShortReadError`. With `partial=True` it counts what is left. One that races a patch may see a
      part of that, as a local read may.
    """

    capabilities = frozenset(Capability) - {Capability.MAP}

    def __init__(self, host: Host) -> None:
        super().__init__(host, _LazyClient(host))
        self._regions = RemoteRegionTransport(host, self._client)

    def for_source(self, source: Source) -> Transport:
        return self._regions if "region" in source.options else self

    def mkdir(self, target: str, source: Source, parents: bool, exist_ok: bool) -> Soon[None]:
        return self._client.get().mkdir(target, source, parents, exist_ok)

    def rmdir(self, target: str, source: Source) -> Soon[None]:
        return self._client.get().rmdir(target, source)

    def rename(self, target: str, source: Source, new: Source) -> Soon[None]:
        if _target_of(new) != target:
            raise OSError(errno.EXDEV, f"{new.text} is on another server")
        return self._client.get().rename(target, source, new)

    def remove(self, target: str, source: Source) -> Soon[None]:
        return self._client.get().remove(target, source)

    def close(self) -> None:
        self._client.close()


def _target_of(source: Source) -> str:
    host, port = parse_authority(source.host)
    return f"rdma://[{host}]:{port}" if ":" in host else f"rdma://{host}:{port}"
