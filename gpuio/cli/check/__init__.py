"""`gpuio check`: writes a pattern to a source, reads it back, and compares every byte.

It may import what `gpuio.cli` may.

- _destination.py  the file or region that is written, and its removal
- _render.py       the report as text
"""

import argparse
import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Iterator
from typing import Any

import gpuio
from gpuio._base.masking import masked
from gpuio.cli import _arguments, _device, _output
from gpuio.cli.check import _render
from gpuio.cli.check._destination import Destination
from gpuio.device import HOST, PatternBuffer, format_device
from gpuio.transports import Capability
from gpuio.transports.memory import check_memory

WARM_UP_BYTES = 1 << 20
SHOWN_BYTES = 8
REDRAW_S = 0.1


def configure(parser: _arguments.CommandParser) -> None:
    parser.set_help(
        "Fill GPU memory (or host memory, without a GPU) with a pattern, write it, read it back "
        "past the page cache, and verify it. What it creates, it removes. "
        "The exit status is 1 on a mismatch.",
        {
            "gpuio check": "256 MB, in this folder",
            "gpuio check -s 4GiB -f /data": "in a new file there",
            "gpuio check -f mem://localhost/": "in shared memory",
            "gpuio check -f rdma://server/scratch": "on a writable server",
        },
    )
    add = parser.add_argument
    add(
        "-s",
        "--size",
        type=_arguments.size("MB"),
        default="256",
        metavar="MB",
        help="or as in 4GiB (256)",
    )
    add(
        "-f",
        "--file",
        type=_arguments.source,
        default=".",
        metavar="SOURCE",
        help="a folder or a new name (default: .)",
    )
    add("--overwrite", action="store_true", help="write over the start of a SOURCE that exists")
    parser.add_device()
    parser.add_json()


def run(arguments: argparse.Namespace) -> int:
    """Write a pattern durably, invert the memory, read the pattern back, and compare it there.

    No 8-byte word of the pattern occurs twice, and each run has its own pattern, so misplaced and
    stale blocks fail. A mismatch names the first wrong offset and the count. The command needs no
    framework.

    - If SOURCE is a folder, or ends with `/` in a bucket, a file with a random name is made there.
    - If SOURCE is a new name, that file is made. Except for a local file, the name gets a random
      suffix, so that the check cannot harm what another program writes there meanwhile.
    - What the check has made is removed, even after Ctrl-C, SIGTERM or SIGHUP. A second Ctrl-C
      gives up on a server.
    - If SOURCE exists, it is refused. With `--overwrite` its start is written over, and it stays.

    A plain path goes by `nvme://`. With `file://`, the file's pages are dropped before the read.
    The output says if the read may still come from a cache, as on tmpfs or behind a server.

    Each rate is that of one transfer, after a warm-up of 1 MiB, and the write's includes its sync.
    For steady figures, use a larger size or `gpuio bench`.
    """
    if not arguments.size:
        raise ValueError("--size must be at least one byte")
    # Without this, cuFile leaves a cufile.log in the current folder.
    os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)
    report = gpuio.run(_check(arguments))
    if arguments.json:
        _output.print_json(report)
    else:
        _render.show(report)
    return 0 if report["ok"] else 1


async def _check(arguments: argparse.Namespace) -> dict[str, Any]:
    device, why_no_gpu = _device.choose_device(arguments.device)
    with _cancelled_by_signals():
        async with gpuio.Context() as ctx:
            destination = await Destination.resolve(ctx, arguments.file, arguments.overwrite)
            if device != HOST and not destination.supports(Capability.GPU) and not arguments.device:
                device, why_no_gpu = HOST, "this transport takes no GPU buffers"
            memory = _allocate(arguments.size, device)
            async with destination.claimed():
                timings = await _round_trip(destination, memory)
    mismatch = _find_mismatch(memory)
    return {
        "source": masked(destination.uri),
        "bytes": memory.nbytes,
        "device": format_device(device),
        "why_no_gpu": why_no_gpu,
        **timings,
        "mismatch": mismatch,
        "ok": not mismatch,
    }


async def _round_trip(destination: Destination, memory: PatternBuffer) -> dict[str, Any]:
    """Write the pattern and read it back into `memory`. Return the timings for the report."""
    if not destination.has_fixed_size:
        # A first write loads libraries and connects, so that those are not timed. It is left out
        # where it would fix the destination's size.
        await _fill(memory, inverted=True)
        await destination.write(memory.buffer(WARM_UP_BYTES))
    await _fill(memory)
    write = await _timed("Writing", time.perf_counter(), destination.write(memory.buffer()))
    await _fill(memory, inverted=True)  # Any byte that the read misses will now be wrong.
    why_maybe_cached = destination.drop_from_cache(memory.nbytes)
    read = await _timed("Reading", time.perf_counter(), destination.read(memory.buffer()))
    return {"write": write, "read": read, "why_maybe_cached": why_maybe_cached}


async def _fill(memory: PatternBuffer, inverted: bool = False) -> None:
    for _ in memory.fill_in_steps(inverted):
        await asyncio.sleep(0)  # This lets a signal cancel the task.


async def _timed(verb: str, started: float, request: gpuio.Request[int]) -> dict[str, Any]:
    """Wait for a request, with a progress bar if it takes long. Return its time and route."""
    ended: list[float] = []
    request.add_done_callback(lambda _: ended.append(time.perf_counter()))

    async def draw() -> None:
        with _output.progress_bar(verb, request.nbytes) as advance:
            while True:
                advance(request.transferred)
                await asyncio.sleep(REDRAW_S)

    # A bar takes milliseconds to set up, which would distort the rate of a short transfer.
    drawing: list[asyncio.Task[None]] = []
    loop = asyncio.get_running_loop()
    timer = loop.call_later(REDRAW_S, lambda: drawing.append(loop.create_task(draw())))
    try:
        await request
    finally:
        timer.cancel()
        for task in drawing:
            task.cancel()
            await asyncio.wait([task])
    assert request.route
    seconds = ended[0] - started
    route = request.route._asdict()
    return {"seconds": seconds, "bytes_per_second": request.nbytes / seconds, "route": route}


def _allocate(nbytes: int, device: int) -> PatternBuffer:
    try:
        if device == HOST:
            check_memory(nbytes, None)
        return PatternBuffer(nbytes, device)
    except OSError as error:
        what = f"{_output.format_size(nbytes)} on {format_device(device)}"
        raise OSError(error.errno, f"Cannot set up {what}: {error.strerror}") from None


def _find_mismatch(memory: PatternBuffer) -> dict[str, Any] | None:
    if not (found := memory.mismatch()):
        return None
    shown = min(SHOWN_BYTES, memory.nbytes - found.offset)
    return {
        "first_offset": found.offset,
        "wrong_bytes": found.nbytes,
        "expected": memory.expected(found.offset, shown).hex(),
        "found": memory.found(found.offset, shown).hex(),
    }


@contextlib.contextmanager
def _cancelled_by_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into a cancellation, so that the file is removed as after Ctrl-C."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    handled = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is signal.SIG_DFL]
    received: list[int] = []

    def stop(number: int) -> None:
        if not received:  # A second cancellation would interrupt the clean-up.
            task.cancel()
        received.append(number)

    for number in handled:
        loop.add_signal_handler(number, stop, number)
    try:
        yield
    except asyncio.CancelledError:
        if received:
            raise SystemExit(128 + received[0]) from None
        raise
    finally:
        for number in handled:
            loop.remove_signal_handler(number)
