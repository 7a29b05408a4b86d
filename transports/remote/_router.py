"""Chooses a transfer's data path, and says why it is not a faster one. This does no IO.

GDR is GPUDirect RDMA, by which a network card reads and writes GPU memory directly.
"""

from typing import NamedTuple

from gpuio.transports import Route
from gpuio.transports.remote._route_options import RouteOptions
from gpuio.transports.remote._ucxx import EAGER_BYTES
from gpuio.transports.remote.wire import Flag

TCP = Route("rdma", "tcp", "tcp")
TLS = Route("rdma", "tcp", "tls")

SMALL_PIECE_BYTES = 64 << 10
"""Smaller pieces are slow on a link, where each is a message. TCP sends hundreds in one request."""
RDMA_TRANSPORTS = ("rc_", "dc_", "ud_", "srd", "efa", "cxi", "verbs")
"""The prefixes of the transports that use an RDMA card: UCX's, and then libfabric's."""
SHARED_MEMORY_TRANSPORTS = ("xpmem", "knem", "cma")
NO_GPU = "neither the buffer nor the source is on a GPU"
UCX_NOT_ASKED_FOR = (
    "CUDA IPC needs UCX, whose ports any user of this machine can reach: "
    "if you trust them all, add ?via=ucx"
)


class PeerFeatures(NamedTuple):
    """What is known about both machines before a link is made."""

    ours: int
    """This machine's `Flag.UCX`, `RDMA` and `GDR`. `theirs` holds the server's."""
    theirs: int
    why_no_ucx: str | None
    is_loopback: bool
    why_encrypted: str | None = None
    """Why data may not go in the clear, and so by no link. It is None if data may."""
    asks_for_tls: bool = False
    """Whether the URI has `encrypt=true`, so that TLS is no fallback."""
    is_trusted: bool = False
    """Whether the client's user has said that the network is trusted."""


class TransferTraits(NamedTuple):
    """What the route depends on in a transfer. "Here" is the buffer, and "there" the object."""

    here_on_gpu: bool
    there_on_gpu: bool
    piece_bytes: int
    is_scattered: bool
    is_a_mapped_file: bool
    here_on_amd: bool = False


class LinkInfo(NamedTuple):
    """What is known about a link once it is made."""

    transports: list[str]
    here_has_cuda: bool
    there_has_cuda: bool
    why_not_faster: str | None = None
    """Why a better provider than this one failed."""


def choose(
    options: RouteOptions,
    features: PeerFeatures,
    traits: TransferTraits,
    link: LinkInfo | str | None,
) -> Route | None:
    """Return the route, or None if the caller must first try to make a link.

    `link` is None if no link has been tried, and the reason if the attempt failed.
    """
    if features.why_encrypted:
        return _tls_route(options, features, traits, features.why_encrypted)
    if options.via == "tcp":
        return _with_reason(TCP, options, None, "via=tcp was asked for")
    if options.via == "libfabric":
        if isinstance(link, str):
            return _with_reason(TCP, options, link, link)
        return _libfabric_route(options, traits, link) if link else None

    if traits.here_on_amd:
        features = features._replace(why_no_ucx="UCXX cannot reach the memory of an AMD GPU")
    why_no_gdr = _why_no_gdr(features, traits)
    may_share_memory = features.is_loopback and traits.here_on_gpu and traits.there_on_gpu
    if not options.via:
        if not may_share_memory and (
            problem := _why_no_rdma(features) or _only_for_gpu(traits, why_no_gdr)
        ):
            return _with_reason(TCP, options, None if features.is_loopback else problem, why_no_gdr)
        if traits.is_scattered and traits.piece_bytes < SMALL_PIECE_BYTES and not options.gdr:
            return TCP
    if problem := _why_no_ucx(features):
        return _with_reason(TCP, options, problem, why_no_gdr or problem)
    # UCX's ports authenticate nobody, so they open only if the user has asked for that.
    if not (options.via or options.gdr or features.is_trusted):
        return TCP._replace(reason=UCX_NOT_ASKED_FOR if traits.piece_bytes >= EAGER_BYTES else None)
    if link is None:
        return None
    if isinstance(link, str):
        return _with_reason(TCP, options, link, why_no_gdr or link)
    return _ucx_route(options, traits, link, why_no_gdr)


def prefers_staging(options: RouteOptions, piece_bytes: int) -> bool:
    """Return whether to copy GPU memory through the host even if libfabric could use it.

    That is the default for small pieces, because libfabric would register each one.
    """
    return piece_bytes < SMALL_PIECE_BYTES if options.gdr is None else not options.gdr


def as_staged(route: Route) -> Route:
    return route._replace(path=f"{route.path.partition('+')[0]}+staged")


def _tls_route(
    options: RouteOptions, features: PeerFeatures, traits: TransferTraits, why: str
) -> Route:
    if options.via == "tcp":
        return _with_reason(TLS, options, None, "via=tcp was asked for")
    is_fallback = options.via or not features.asks_for_tls
    why_no_gdr = ", and ".join(filter(None, [_why_no_gdr(features, traits), why]))
    return _with_reason(TLS, options, why if is_fallback else None, why_no_gdr)


def _libfabric_route(options: RouteOptions, traits: TransferTraits, link: LinkInfo) -> Route:
    (provider,), reason = link.transports, link.why_not_faster
    # Without a card, staging is no fallback, because there is no faster way.
    has_card = provider.startswith(RDMA_TRANSPORTS)
    route = Route("rdma", "libfabric", provider)
    if not traits.here_on_gpu and not traits.there_on_gpu:
        return _with_reason(route, options, reason, NO_GPU)
    if prefers_staging(options, traits.piece_bytes):
        return _with_reason(as_staged(route), options, reason, None)
    if traits.here_on_amd:
        why_no_gdr = "gpuio gives libfabric no memory of an AMD GPU"
        return _with_reason(
            as_staged(route), options, reason or (why_no_gdr if has_card else None), why_no_gdr
        )
    out_of_reach = [
        *["this machine"] * (traits.here_on_gpu and not link.here_has_cuda),
        *["the server"] * (traits.there_on_gpu and not link.there_has_cuda),
    ]
    if not out_of_reach:
        return _with_reason(route._replace(path=f"{provider}+gdr"), options, reason, None)
    why_no_gdr = f"libfabric's {provider} provider cannot reach GPU memory"
    if has_card:
        why_no_gdr += f" on {' or '.join(out_of_reach)}: it needs CUDA support, and nvidia-peermem"
        reason = reason or why_no_gdr
    return _with_reason(as_staged(route), options, reason, why_no_gdr)


def _ucx_route(
    options: RouteOptions, traits: TransferTraits, link: LinkInfo, why_no_gdr: str | None
) -> Route:
    path = _ucx_path(traits, link.transports)
    is_rdma, is_short = path.startswith(RDMA_TRANSPORTS), traits.piece_bytes < EAGER_BYTES
    problem = None
    if traits.here_on_gpu and not link.here_has_cuda:
        problem = "UCX has no CUDA support here"
    elif traits.there_on_gpu and not link.there_has_cuda:
        problem = "UCX has no CUDA support on the server"
    elif is_rdma and traits.is_a_mapped_file:
        problem = "UCX cannot register a mapped file with an RDMA device"
    elif is_rdma and options.gdr is False and (traits.here_on_gpu or traits.there_on_gpu):
        conflict = "use_gdr=false keeps GPU memory from UCX's RDMA"
        return TCP._replace(reason=conflict if options.via else None)
    elif not options.via and not is_rdma and path != "cuda_ipc":
        if is_short and "cuda_ipc" in link.transports:
            return _with_reason(TCP, options, None, why_no_gdr)
        missing = "verbs (see UCX in the manual)" if path == "tcp" else "CUDA IPC, and no verbs"
        problem = f"UCX has only {path} for this peer: it has no {missing}"
    if problem:
        return _with_reason(TCP, options, problem, why_no_gdr or problem)
    if not is_rdma:
        why_no_gdr = why_no_gdr or f"UCX uses {path}"
    elif is_short:
        why_no_gdr = (
            why_no_gdr or f"UCX copies a piece of under {EAGER_BYTES >> 10} KiB through the host"
        )
    return _with_reason(Route("rdma", "ucx", path), options, None, why_no_gdr)


def _with_reason(
    route: Route, options: RouteOptions, reason: str | None, why_no_gdr: str | None
) -> Route:
    """Set a route's reason. If the URI asks for GDR, the reason also says why that is not used."""
    if options.gdr and why_no_gdr:
        others = f"; {reason}" if reason and reason not in why_no_gdr else ""
        reason = f"GPUDirect RDMA is not used: {why_no_gdr}{others}"
    return route._replace(reason=reason)


def _ucx_path(traits: TransferTraits, transports: list[str]) -> str:
    """Return the transport that UCX will use for this kind of memory and size of piece."""
    preferred: tuple[str, ...] = RDMA_TRANSPORTS
    if traits.here_on_gpu == traits.there_on_gpu:
        preferred = (
            *(["cuda_ipc"] if traits.here_on_gpu else SHARED_MEMORY_TRANSPORTS),
            *preferred,
        )
    for prefix in preferred if traits.piece_bytes >= EAGER_BYTES else ():
        for transport in transports:
            if transport.startswith(prefix):
                return transport
    return transports[0] if transports else "unknown"


def _why_no_ucx(features: PeerFeatures) -> str | None:
    return features.why_no_ucx or (
        None if features.theirs & Flag.UCX else "the server offers no UCX"
    )


def _why_no_rdma(features: PeerFeatures) -> str | None:
    if not features.ours & Flag.RDMA:
        return "this machine has no RDMA device"
    if features.is_loopback:
        return "the server was reached over loopback, where no RDMA device is used"
    return None if features.theirs & Flag.RDMA else "the server has no RDMA device"


def _why_no_gdr(features: PeerFeatures, traits: TransferTraits) -> str | None:
    missing = [_why_no_rdma(features), _why_no_ucx(features)]
    if not traits.here_on_gpu and not traits.there_on_gpu:
        missing.append(NO_GPU)
    for whose, on_gpu, flags in (
        ("this machine", traits.here_on_gpu, features.ours),
        ("the server", traits.there_on_gpu, features.theirs),
    ):
        if on_gpu and not flags & Flag.GDR and not missing[0]:
            missing.append(f"no RDMA card of {whose} can reach GPU memory: load nvidia-peermem")
    return ", and ".join(filter(None, missing)) or None


def _only_for_gpu(traits: TransferTraits, why_no_gdr: str | None) -> str | None:
    """A lack of GDR rules UCX out for GPU memory, which it stages more slowly than TCP does."""
    return why_no_gdr if traits.here_on_gpu or traits.there_on_gpu else None
