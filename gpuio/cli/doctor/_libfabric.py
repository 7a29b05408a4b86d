"""libfabric: which providers it has, and whether the best of them carries bytes."""

import asyncio
from collections.abc import Iterator
from typing import TYPE_CHECKING

import gpuio
from gpuio.cli.doctor import _loopback
from gpuio.cli.doctor._findings import TRIAL_BYTES, Chart, Facts, why_unusable
from gpuio.transports.remote import backends

if TYPE_CHECKING:
    from gpuio.transports.remote.libfabric import Provider


def attempt() -> Iterator[Facts]:
    """It sends to itself through a card or on loopback, so the tcp provider opens no other port."""
    if not backends.shim_path():
        yield {"missing": backends.NO_SHIM}
        return
    from gpuio.transports.remote import libfabric

    try:
        yield {"version": libfabric.version()}
        choices = libfabric.cards() or libfabric.providers_for("127.0.0.1")
        yield {"providers": [choice.provider for choice in choices]}
        yield asyncio.run(_send_to_ourselves(choices[0]))
    except (gpuio.Error, OSError) as error:
        yield {"failure": str(error)}


def examine(chart: Chart) -> None:
    outcome = chart.outcomes.get("libfabric", {"missing": "it was not tried"})
    facts = chart.facts["libfabric"] = {
        "version": outcome.get("version"),
        "providers": outcome.get("providers", []),
        "device": outcome.get("device"),
        "reaches_gpu_memory": outcome.get("reaches_gpu_memory", False),
        "why_unusable": why_unusable(outcome),
    }
    if "missing" in outcome:
        chart.say("Fabric", "no libfabric, which only ?via=libfabric needs")
    elif failure := outcome.get("failure"):
        chart.say("Fabric", "libfabric does not work")
        fix = "only ?via=libfabric needs it; run again with FI_LOG_LEVEL=warn --json"
        chart.warn("libfabric", f"libfabric does not work: {failure}", fix)
    else:
        gpu = f"GPU memory {'goes directly' if facts['reaches_gpu_memory'] else 'is staged'}"
        works = f"libfabric {facts['version']}: {facts['providers'][0]} on {facts['device']}"
        chart.say("Fabric", works, gpu if chart.gpu else None)


async def _send_to_ourselves(choice: "Provider") -> Facts:
    from gpuio.transports.remote.libfabric import LibfabricEndpoint

    here, there = [await LibfabricEndpoint.open(choice, first) for first in (True, False)]
    if not await _loopback.arrives_intact(here, there, TRIAL_BYTES):
        return {"failure": "it delivered wrong bytes"}
    return {"device": here.device, "reaches_gpu_memory": here.has_cuda}
