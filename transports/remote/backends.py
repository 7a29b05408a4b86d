"""The libraries that a link can be made with. Neither is imported until one is opened."""

import abc
import functools
from collections.abc import Awaitable, Callable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from gpuio._runtime import lazy_import
from gpuio.transports.remote import ucx, wire
from gpuio.transports.remote.endpoint import BackendMissingError, Endpoint
from gpuio.transports.remote.loops import to_thread
from gpuio.transports.remote.wire import Flag, Frame

HOW_TO_INSTALL = (
    "install libfabric with its headers (libfabric-dev, libfabric-devel, or your cluster's own) "
    "and pkg-config, and then install gpuio again from source"
)
NO_SHIM = f"gpuio was built without libfabric: {HOW_TO_INSTALL}"


class Opener(NamedTuple):
    hardware: str
    """Those that have the same are as fast as each other."""
    open: Callable[[], Awaitable[Endpoint]]


class FabricBackend(abc.ABC):
    name: str
    feature: int
    """The flag by which a server offers it."""
    flag: int
    """The flag of the requests that go by it."""
    part_bytes: int
    """The most of one request."""
    most_direct_bytes: int
    """Or of one that goes straight to or from a region."""
    bulk_parts: int
    """How many a client has in flight, for large transfers."""
    can_stage: bool
    """Whether the ends copy GPU memory through the host for it, where it cannot have that."""

    @abc.abstractmethod
    async def propose(self, local_address: str, server_features: int) -> list[Opener]:
        """A client's ways to open a link, best first."""

    @abc.abstractmethod
    async def accept(self, local_address: str, proposal: bytes) -> Endpoint:
        """Open a server's link, to match the address of a client's."""


class _Ucx(FabricBackend):
    name, feature, flag = "UCX", Flag.UCX, 0
    part_bytes, most_direct_bytes = wire.MAX_CHUNK_BYTES, wire.MAX_DIRECT_BYTES
    bulk_parts, can_stage = 8, False

    async def propose(self, local_address: str, server_features: int) -> list[Opener]:
        return [Opener("any", functools.partial(ucx.UcxEndpoint.open, local_address))]

    async def accept(self, local_address: str, proposal: bytes) -> Endpoint:
        return await ucx.UcxEndpoint.open(local_address)


class _Libfabric(FabricBackend):
    name, feature, flag = "libfabric", Flag.LIBFABRIC, Flag.LIBFABRIC
    part_bytes = most_direct_bytes = wire.MAX_FABRIC_BYTES
    bulk_parts, can_stage = 4, True

    async def propose(self, local_address: str, server_features: int) -> list[Opener]:
        if not shim_path():
            raise BackendMissingError(NO_SHIM)
        if not server_features & self.feature:
            raise BackendMissingError(
                f"the server offers no libfabric: on its machine, {HOW_TO_INSTALL}; "
                "and do not pass it --no-libfabric"
            )
        with lazy_import.importing("gpuio"):
            from gpuio.transports.remote import libfabric

        choices = await to_thread(libfabric.providers_for, local_address)
        return [
            Opener(x.core, functools.partial(libfabric.LibfabricEndpoint.open, x, True))
            for x in choices
        ]

    async def accept(self, local_address: str, proposal: bytes) -> Endpoint:
        with lazy_import.importing("gpuio"):
            from gpuio.transports.remote import libfabric

        provider = libfabric.LibfabricEndpoint.provider_of(proposal)
        for choice in await to_thread(libfabric.providers_for, local_address):
            if choice.provider == provider:
                return await libfabric.LibfabricEndpoint.open(choice, False)
        raise BackendMissingError(f"libfabric has no {provider} provider: install one that has")


UCX, LIBFABRIC = _Ucx(), _Libfabric()
ALL: tuple[FabricBackend, ...] = UCX, LIBFABRIC


def of(request: Frame) -> FabricBackend:
    return LIBFABRIC if request.flags & Flag.LIBFABRIC else UCX


def shim_path() -> str | None:
    """Where libfabric's shim is, if it was built, told without importing its package."""
    spec = PathFinder.find_spec("_binding", [str(Path(__file__).with_name("libfabric"))])
    return spec.origin if spec else None
