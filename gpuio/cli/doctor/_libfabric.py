"""Examines libfabric: which providers it has, and whether the best of them carries bytes."""

import asyncio
from collections.abc import Iterator
from typing import TYPE_CHECKING

import gpuio
from gpuio.cli.doctor import _loopback
from gpuio.cli.doctor._findings import PROBE_BYTES, Facts, Findings, why_unusable
from gpuio.transports.remote import backends

if TYPE_CHECKING:
    from gpuio.transports.remote.libfabric import Provider


def probe() -> Iterator[Facts]:
    """Send bytes through an RDMA card, or else on loopback, so no TCP port opens to a network."""
    if not backends.binding_path():
        yield {"missing": backends.NO_BINDING}
        return
    from gpuio.transports.remote import libfabric

    try:
        version = libfabric.version()
    except gpuio.UnavailableError as error:  # The wheel has the binding, but not libfabric.
        yield {"missing": str(error)}
        return
    yield {"version": version}
    try:
        providers = libfabric.cards() or libfabric.providers_for("127.0.0.1")
        yield {"providers": [each.provider for each in providers]}
        yield asyncio.run(_probe_loopback(providers[0]))
    except (gpuio.Error, OSError) as error:
        yield {"failure": str(error)}


def examine(findings: Findings) -> None:
    result = findings.results.get("libfabric", {"missing": "it was not tried"})
    facts = findings.facts["libfabric"] = {
        "version": result.get("version"),
        "providers": result.get("providers", []),
        "device": result.get("device"),
        "reaches_gpu_memory": result.get("reaches_gpu_memory", False),
        "why_unusable": why_unusable(result),
    }
    if "missing" in result:
        findings.add_row("Fabric", "no libfabric, which only ?via=libfabric needs")
    elif failure := result.get("failure"):
        findings.add_row("Fabric", "libfabric does not work")
        fix = "only ?via=libfabric needs it; run again with FI_LOG_LEVEL=warn --json"
        findings.add_problem("libfabric", f"libfabric does not work: {failure}", fix)
    else:
        gpu = f"GPU memory {'goes directly' if facts['reaches_gpu_memory'] else 'is staged'}"
        works = f"libfabric {facts['version']}: {facts['providers'][0]} on {facts['device']}"
        findings.add_row("Fabric", works, gpu if findings.gpu else None)


async def _probe_loopback(provider: "Provider") -> Facts:
    from gpuio.transports.remote.libfabric import LibfabricEndpoint

    receiver, sender = [await LibfabricEndpoint.open(provider, first) for first in (True, False)]
    if not await _loopback.arrives_intact(receiver, sender, PROBE_BYTES):
        return {"failure": "it delivered wrong bytes"}
    return {"device": receiver.device, "reaches_gpu_memory": receiver.has_cuda}
