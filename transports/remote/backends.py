"""The two libraries that can make a link. Neither is imported until an endpoint is opened."""

import abc
import functools
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from gpuio._runtime import lazy_import
from gpuio.transports.remote import ucx, wire
from gpuio.transports.remote._libfabric_build import HOW_TO_INSTALL, NO_BINDING, binding_path
from gpuio.transports.remote.endpoint import BackendMissingError, FabricEndpoint
from gpuio.transports.remote.loops import to_thread
from gpuio.transports.remote.wire import Flag, Frame

__all__ = [
    "ALL",
    "HOW_TO_INSTALL",
    "LIBFABRIC",
    "NO_BINDING",
    "UCX",
    "EndpointCandidate",
    "FabricBackend",
    "backend_of",
    "binding_path",
]


class EndpointCandidate(NamedTuple):
    """One way in which a client can try to open its endpoint."""

    hardware: str
    """Candidates that use the same hardware are equally fast."""
    open: Callable[[], Awaitable[FabricEndpoint]]


class FabricBackend(abc.ABC):
    """A library's limits, and how the client and the server open its endpoints."""

    name: str
    feature: int
    """The flag by which a server offers this backend."""
    flag: int
    """The flag on a LINK, READ or WRITE that uses this backend."""
    part_bytes: int
    """The largest READ or WRITE that passes through the server's buffers."""
    max_direct_bytes: int
    """The largest READ or WRITE that goes straight to or from a region."""
    large_lane_parts: int
    """How many READs and WRITEs a client keeps in flight in the large lane."""
    can_stage: bool
    """Whether gpuio copies GPU memory through the host when the library cannot use it."""

    @abc.abstractmethod
    async def candidates(self, local_address: str, server_features: int) -> list[EndpointCandidate]:
        """Return the ways in which a client can open its endpoint, best first."""

    @abc.abstractmethod
    async def accept(self, local_address: str, client_address: bytes) -> FabricEndpoint:
        """Open a server's endpoint that can connect to the client's."""


class _UcxBackend(FabricBackend):
    """UCX carries bytes by RDMA between machines, and on request by CUDA IPC within one.

    **It has not run on an RDMA card, and nor has GPUDirect RDMA.** Verbs have run on Soft-RoCE.

    gpuio drives UCX through [UCXX](https://github.com/rapidsai/ucxx), which comes with the extras
    `cu12`, `cu13` and `ucx`, and is loaded by the first request that needs it. Bytes go straight
    between the buffer and a region. A file passes through the server's buffers, and so does an
    exposed array that maps a file. For RDMA, both machines need all of the following, and the
    route's reason names what is missing.

    1. Both ends say that [the network is trusted][trusted-networks].
    2. An InfiniBand or RoCE port is up. A container needs `/dev/infiniband` and
       `ulimit -l unlimited`.
    3. The client uses an address of the server that is not loopback.
    4. UCXX is installed, and the server was not given `--no-ucx`.
    5. UCX has verbs, which the one in the wheels has not. Install 1.19 or later from the system or
       conda-forge, put it on `LD_LIBRARY_PATH`, and set `RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=true`.
    6. For GPU memory, UCX was built with CUDA, and the kernel has `nvidia-peermem`, or NVIDIA's
       open modules for DMA-BUF.

    The route's path is the transport that UCX reports for the endpoint and that suits both kinds of
    memory. A piece of under 4 KiB takes the endpoint's first transport. UCX does not report single
    messages, so GPU memory that CUDA IPC cannot export (`cudaMallocAsync`, PyTorch's expandable
    segments) may be called `cuda_ipc` and take a slower way.

    - Loading UCXX sets a few `UCX_` variables. Your own come first, such as `UCX_TLS` and
      `UCX_NET_DEVICES`, except `UCX_PROTOS`, `UCX_RNDV_THRESH` and `UCX_RCACHE_ENABLE`, on which
      the safety of buffers rests.
    - It needs a writable `/tmp`. A forked child of a process that has loaded it uses TCP.
    - UCX caches what it maps by CUDA IPC, which may keep a peer's GPU memory allocated after the
      peer has freed it. `UCX_CUDA_IPC_CACHE=n` turns that off.
    - UCX registers memory for writing even to send it, and the kernel lets no RDMA device write to
      a mapped file. So an `np.memmap` or a read-only `mmap` goes by TCP. For any other buffer that
      maps a file, pass `?via=tcp`.
    """

    name, feature, flag = "UCX", Flag.UCX, 0
    part_bytes, max_direct_bytes = wire.MAX_CHUNK_BYTES, wire.MAX_DIRECT_BYTES
    large_lane_parts, can_stage = 8, False

    async def candidates(self, local_address: str, server_features: int) -> list[EndpointCandidate]:
        return [EndpointCandidate("any", functools.partial(ucx.UcxEndpoint.open, local_address))]

    async def accept(self, local_address: str, client_address: bytes) -> FabricEndpoint:
        return await ucx.UcxEndpoint.open(local_address)


class _LibfabricBackend(FabricBackend):
    """libfabric reaches the networks that UCX does not, such as EFA and Slingshot.

    **It has not run on either of those, or on any RDMA card.** Its tcp provider has run on
    loopback, its verbs provider on Soft-RoCE, and its direct path to GPU memory on stand-ins.

    It is used only with `?via=libfabric`. Both machines need the same release of it, 1.14 or later:
    the tcp providers of 1.17 and 2.6, for example, cannot link with each other. gpuio's wheel needs
    only the library. A build from source must find it by `pkg-config`.

    <!-- not run: it installs packages -->
    ```sh
    apt-get install pkg-config libfabric-dev  # or name your cluster's own in PKG_CONFIG_PATH
    pip install .
    gpuio doctor  # its line "Fabric" names the provider
    ```

    If either end lacks the library or a provider, the request raises `UnavailableError`, and says
    what to install. The client takes the first of `efa`, `cxi`, `verbs` and `tcp` that works at
    both ends, or `tcp` alone over loopback. `FI_PROVIDER` narrows the choice. If no link can be
    made, or in a forked child of a process that has loaded libfabric, TCP takes over, with a
    reason.

    With GPU memory at either end, the route's path ends in `+gdr` or `+staged`.

    - `+gdr` means that the card is given the memory, which needs a provider with `FI_HMEM`. It may
      still copy short messages through the host, as verbs does up to 128 KiB.
    - `+staged` means that gpuio copies through the host. It does so with `?use_gdr=false`, for the
      tcp provider, and for pieces of under 64 KiB unless `?use_gdr=true`. It also does so, with a
      reason, if the card cannot reach GPU memory or refuses this memory. libfabric then needs CUDA
      support, and the kernel `nvidia-peermem` or its like.

    A card may refuse host memory too, such as a mapped file that is to be filled, or more than
    `ulimit -l` allows. A refusal shows only as the bytes are about to move, so with
    `?fallback=false` a part of a patch may have been written when `UnavailableError` is raised.

    - Memory is registered for 16 MiB and one direction at a time, and is not cached, so that the
      peer loses it when the request ends.
    - gpuio sets a few `FI_` variables while libfabric starts, and then takes them back. Your own
      come first, except `FI_MR_CACHE_MAX_COUNT`, `FI_MR_CACHE_MONITOR` and those that choose RxM's
      protocols. libfabric reads most of them once. So MPI or NCCL gets these settings if it starts
      later in the same process, and if it started first, its cache may keep a buffer registered.
    - On verbs, [a fault in RxM](https://github.com/ofiwg/libfabric/issues/11828) can crash the
      process if a message arrives just as a link closes. gpuio first takes what has arrived, which
      shortens that moment but cannot remove it.
    - A link has two threads and two ports at each end, and takes 35 to 100 MB on the tcp provider.
      A child that inherits descriptors, as by `os.system`, keeps the ports open until it exits.
    """

    name, feature, flag = "libfabric", Flag.LIBFABRIC, Flag.LIBFABRIC
    part_bytes = max_direct_bytes = wire.MAX_FABRIC_BYTES
    large_lane_parts, can_stage = 4, True

    async def candidates(self, local_address: str, server_features: int) -> list[EndpointCandidate]:
        if not binding_path():
            raise BackendMissingError(NO_BINDING)
        if not server_features & self.feature:
            raise BackendMissingError(
                f"the server offers no libfabric: on its machine, {HOW_TO_INSTALL}; "
                "and do not pass it --no-libfabric"
            )
        with lazy_import.importing("gpuio"):
            from gpuio.transports.remote import libfabric

        providers = await to_thread(libfabric.providers_for, local_address)
        return [
            EndpointCandidate(
                each.core, functools.partial(libfabric.LibfabricEndpoint.open, each, True)
            )
            for each in providers
        ]

    async def accept(self, local_address: str, client_address: bytes) -> FabricEndpoint:
        with lazy_import.importing("gpuio"):
            from gpuio.transports.remote import libfabric

        wanted = libfabric.LibfabricEndpoint.provider_of(client_address)
        for each in await to_thread(libfabric.providers_for, local_address):
            if each.provider == wanted:
                return await libfabric.LibfabricEndpoint.open(each, False)
        raise BackendMissingError(f"libfabric has no {wanted} provider: install one that has")


UCX, LIBFABRIC = _UcxBackend(), _LibfabricBackend()
ALL: tuple[FabricBackend, ...] = UCX, LIBFABRIC


def backend_of(request: Frame) -> FabricBackend:
    return LIBFABRIC if request.flags & Flag.LIBFABRIC else UCX
