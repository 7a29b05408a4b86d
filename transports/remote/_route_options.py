"""The options by which a URI asks for a data path."""

from typing import NamedTuple

from gpuio.transports import Source

DATA_PATHS = ("ucx", "tcp", "libfabric")


class RouteOptions(NamedTuple):
    """A URI's `via` and `use_gdr`, if it has them, steer the choice of a data path.

    A client has one *session* with each server. That is a TCP connection for names and heartbeats,
    and a data path for the bytes. A data path by UCX or libfabric is called a *link*.

    | Engine | Path | Taken when |
    |---|---|---|
    | `tcp` | `tls` | Data must be [encrypted][encryption]. Then no other row applies |
    | `ucx` | `cuda_ipc` | A GPU buffer meets an exposed GPU array over loopback, if asked for |
    | `ucx` | `rc_mlx5` and its like | Both machines have RDMA, and for GPU memory GPUDirect RDMA |
    | `ucx` | `tcp`, `sysv`, `cma`, ... | Only with `?via=ucx` |
    | `libfabric` | `efa`, `cxi`, `verbs`, `tcp` | Only with `?via=libfabric` |
    | `tcp` | `tcp` | Otherwise, and for many pieces of under 64 KiB |

    UCX's ports [authenticate nobody][reach], so a client never opens them unasked, even on
    loopback. `?via=ucx` asks for UCX, and so do `?use_gdr=true` and a
    [trusted network][trusted-networks]. Without any of those, a copy between two processes' GPU
    arrays goes by TCP, with a reason.

    If a new link's first messages do not arrive in three seconds, TCP takes over, with a reason.
    The link is tried again in the background after ten seconds, a minute and ten minutes, and then
    no more in that session.

    TCP opens up to 13 data connections as they are needed. Each carries one chunk at a time. One is
    kept from large requests, or half of them while there are urgent ones. C threads receive the
    bytes, so busy Python does not slow them. A read of up to 64 KiB is one round trip, even by
    name, and any other request by name takes one more to open the file.

    Without TLS, the server sends a chunk of 1 MiB or more by `sendfile`. A truncation can zero such
    bytes on their way, so the read ends with a round trip for the file's status, and is repeated if
    that has changed. The server copies a file that it has seen change, which takes about half as
    much CPU time again. With TLS it always copies, and AES bounds the rate, which therefore grows
    with the cores at both ends.
    """

    via: str | None
    gdr: bool | None

    @classmethod
    def of(cls, source: Source) -> "RouteOptions":
        via = source.options.get("via")
        if via is not None and via not in DATA_PATHS:
            raise ValueError(
                f"{source.text}: unknown via {via!r}: use one of {', '.join(DATA_PATHS)}"
            )
        return cls(via, source.flag("use_gdr", False) if "use_gdr" in source.options else None)
