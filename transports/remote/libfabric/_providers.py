"""Which providers to try for a connection, best first."""

import ipaddress
import os
from collections.abc import Iterable
from typing import NamedTuple

from gpuio.transports.remote.connection import is_loopback
from gpuio.transports.remote.endpoint import BackendMissingError
from gpuio.transports.remote.libfabric import _library

CARDS = ("efa", "cxi", "verbs")
"""With tcp, the providers that gpuio uses. Of the others, shm takes the process's signals."""
LAYERS = ("", "ofi_rxm")


class Provider(NamedTuple):
    provider: str
    """Its full name, such as "verbs;ofi_rxm". Both ends must take the same."""
    node: str | None
    """The IP address to bind."""
    registers: bool
    for_gpu: bool

    @property
    def core(self) -> str:
        return self.provider.partition(";")[0]


def providers_for(local_address: str) -> list[Provider]:
    """For a connection that has this address at our end. Blocks, and opens no port."""
    parsed = ipaddress.ip_address(local_address)
    node = str(getattr(parsed, "ipv4_mapped", None) or parsed)
    by_card = [] if is_loopback(node) else cards(node)
    if choices := by_card + _granted([Provider("tcp", node, False, False)]):
        return choices
    wanted = "tcp" if is_loopback(node) else f"{', '.join(CARDS)} or tcp"
    fix = "unset FI_PROVIDER" if "FI_PROVIDER" in os.environ else "install one that has"
    raise BackendMissingError(f"libfabric has no {wanted} provider for {node}: {fix}")


def cards(node: str | None = None) -> list[Provider]:
    """Verbs have IP addresses, so `node` picks among them, unless it is on another network."""
    return _granted(
        Provider(card, where, True, for_gpu)
        for card in CARDS
        for where in ((node, None) if node and card == "verbs" else (None,))
        for for_gpu in (True, False)
    )


def _granted(wishes: Iterable[Provider]) -> list[Provider]:
    """The first for each provider."""
    found: dict[str, Provider] = {}
    for wish in wishes:
        for name in sorted(_library.providers(*wish)):
            if name.partition(";")[2] in LAYERS:
                found.setdefault(name, wish._replace(provider=name))
    return list(found.values())
