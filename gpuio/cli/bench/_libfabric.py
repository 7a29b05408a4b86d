"""Row O1: libfabric's tcp provider on loopback, beside libfabric's own benchmark of it.

That one goes from host memory to host memory, as a region does here. A file is copied once more.
"""

import asyncio
import functools
import socket
import subprocess

from gpuio.cli.bench._fixture import MiB, Rig
from gpuio.cli.bench._remote import served
from gpuio.cli.bench._report import Results
from gpuio.transports.remote.wire import FABRIC_MESSAGE_BYTES as MESSAGE_BYTES

OPTIONS = "via=libfabric&fallback=false"
MODES = ("-e rdm -m tagged", "-e rdm -m msg", "-e msg -m msg")
"""gpuio's is the first, and it is held to the fastest."""
LEAST_ROUND_TRIPS = 64
"""Its time includes connecting."""
DIALS, REDIAL_S = 100, 0.05
PATIENCE_S = 300


async def warm_reads(rig: Rig, results: Results) -> None:
    rig = Rig(rig.settings._replace(gpu=False))
    round_trips = max(rig.size // MESSAGE_BYTES, LEAST_ROUND_TRIPS)
    async with served(rig, exposed=True) as (ctx, region):
        sources = {"region": f"{region}&", "file": f"{region.partition('?')[0]}data?"}
        trials = {
            name: rig.filling(rig.big, functools.partial(ctx.read, source + OPTIONS, rig.big))
            for name, source in sources.items()
        }
        trials |= {mode: functools.partial(_pingpong, mode, round_trips) for mode in MODES}
        rates = await rig.medians(trials)
    best = max(MODES, key=rates.__getitem__)
    results.add(f"fi_pingpong {best}, {MESSAGE_BYTES // MiB} MiB", rates[best], "GB/s")
    for name in sources:
        results.add(f"a {name}", rates[name], "GB/s")
        results.add(f"a {name} / fi_pingpong", rates[name] / rates[best], "%", at_least=80)


async def _pingpong(mode: str, round_trips: int) -> float:
    """The rate that it reports, which counts the bytes of both directions."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    command = f"fi_pingpong -p tcp -d lo {mode} -S {MESSAGE_BYTES} -I {round_trips}".split()
    with subprocess.Popen([*command, "-B", port], stdout=subprocess.DEVNULL) as server:
        try:
            for _ in range(DIALS):
                await asyncio.sleep(REDIAL_S)
                client = subprocess.run(
                    [*command, "-P", port, "127.0.0.1"],
                    capture_output=True,
                    text=True,
                    timeout=PATIENCE_S,
                )
                if "refused" not in client.stderr or server.poll():
                    break
        finally:
            server.kill()
    if client.returncode:
        raise ChildProcessError(f"fi_pingpong failed: {client.stderr.strip()}")
    names, values = map(str.split, client.stdout.splitlines()[-2:])
    return float(values[names.index("MB/sec")]) * 1e6
