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
    name, feature, flag = "UCX", Flag.UCX, 0
    part_bytes, max_direct_bytes = wire.MAX_CHUNK_BYTES, wire.MAX_DIRECT_BYTES
    large_lane_parts, can_stage = 8, False

    async def candidates(self, local_address: str, server_features: int) -> list[EndpointCandidate]:
        return [EndpointCandidate("any", functools.partial(ucx.UcxEndpoint.open, local_address))]

    async def accept(self, local_address: str, client_address: bytes) -> FabricEndpoint:
        return await ucx.UcxEndpoint.open(local_address)


class _LibfabricBackend(FabricBackend):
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
