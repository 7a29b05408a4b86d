"""The benchmark of libfabric's tcp provider on loopback, beside libfabric's own fi_pingpong.

fi_pingpong goes from host memory to host memory, as the read of a region does. The bytes of a file
are copied once more.
"""

import asyncio
import functools
import socket
import subprocess

from gpuio.cli.bench._fixture import BenchFixture, MiB
from gpuio.cli.bench._remote import remote_source
from gpuio.cli.bench._report import RowResults
from gpuio.transports.remote.wire import FABRIC_MESSAGE_BYTES as MESSAGE_BYTES

ONLY_LIBFABRIC = "via=libfabric&fallback=false"
PINGPONG_MODES = ("-e rdm -m tagged", "-e rdm -m msg", "-e msg -m msg")
"""gpuio uses the first of these, but is compared with the fastest."""
MIN_ROUND_TRIPS = 64
"""fi_pingpong's time includes connecting, so a shorter run would understate its rate."""
PINGPONG_ATTEMPTS, PINGPONG_RETRY_S = 100, 0.05
PINGPONG_TIMEOUT_S = 300


async def warm_reads_by_libfabric(fixture: BenchFixture, results: RowResults) -> None:
    """Read a server's region and its warm file to host memory, by libfabric's tcp provider.

    The ceiling is `fi_pingpong`, with the best of its three modes and with messages of 4 MiB.

    `fi_pingpong` copies each byte twice, between buffers that stay in the CPUs' caches. gpuio's
    buffers are as large as the file, and one thread receives them. A file's bytes are copied a
    third time. More or smaller parts in flight were slower.
    """
    fixture = BenchFixture(fixture.settings._replace(gpu=False))
    round_trips = max(fixture.size // MESSAGE_BYTES, MIN_ROUND_TRIPS)
    async with remote_source(fixture, exposed=True) as (ctx, region):
        sources = {"region": f"{region}&", "file": f"{region.partition('?')[0]}data?"}
        trials = {
            name: fixture.read_trial(
                fixture.buffer, functools.partial(ctx.read, source + ONLY_LIBFABRIC, fixture.buffer)
            )
            for name, source in sources.items()
        }
        trials |= {mode: functools.partial(_pingpong, mode, round_trips) for mode in PINGPONG_MODES}
        rates = await fixture.median_rates(trials)
    best = max(PINGPONG_MODES, key=rates.__getitem__)
    results.add(f"fi_pingpong {best}, {MESSAGE_BYTES // MiB} MiB", rates[best], "GB/s")
    for name in sources:
        results.add(f"a {name}", rates[name], "GB/s")
        results.add(f"a {name} / fi_pingpong", rates[name] / rates[best], "%", at_least=80)


async def _pingpong(mode: str, round_trips: int) -> float:
    """Run fi_pingpong and return its rate, which counts the bytes of both directions."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    command = f"fi_pingpong -p tcp -d lo {mode} -S {MESSAGE_BYTES} -I {round_trips}".split()
    with subprocess.Popen([*command, "-B", port], stdout=subprocess.DEVNULL) as server:
        try:
            for _ in range(PINGPONG_ATTEMPTS):
                await asyncio.sleep(PINGPONG_RETRY_S)
                client = subprocess.run(
                    [*command, "-P", port, "127.0.0.1"],
                    capture_output=True,
                    text=True,
                    timeout=PINGPONG_TIMEOUT_S,
                )
                if "refused" not in client.stderr or server.poll():
                    break
        finally:
            server.kill()
    if client.returncode:
        raise ChildProcessError(f"fi_pingpong failed: {client.stderr.strip()}")
    names, values = map(str.split, client.stdout.splitlines()[-2:])
    return float(values[names.index("MB/sec")]) * 1e6
