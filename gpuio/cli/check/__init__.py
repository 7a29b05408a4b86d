"""`gpuio check`: a pattern goes to a source and back, and every byte is compared."""

import argparse
import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Iterator
from typing import Any

import gpuio
from gpuio.cli import _arguments, _device, _output
from gpuio.cli.check import _render
from gpuio.cli.check._destination import Site
from gpuio.device import HOST
from gpuio.device._pattern import Patterned
from gpuio.device._vendors import name_of
from gpuio.transports import Capability
from gpuio.transports.memory._shm import check_memory

WARM_UP_BYTES = 1 << 20
SHOWN_BYTES = 8
REDRAW_S = 0.1


def configure(parser: _arguments.Parser) -> None:
    parser.explain(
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
    if not arguments.size:
        raise ValueError("--size must be at least one byte")
    os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)  # or it drops cufile.log here
    report = gpuio.run(_check(arguments))
    if arguments.json:
        _output.print_json(report)
    else:
        _render.show(report)
    return 0 if report["ok"] else 1


async def _check(arguments: argparse.Namespace) -> dict[str, Any]:
    device, why_host = _device.choose(arguments.device)
    with _cancelled_by_signals():
        async with gpuio.Context() as ctx:
            site = await Site.at(ctx, arguments.file, arguments.overwrite)
            if device != HOST and not site.can(Capability.GPU) and not arguments.device:
                device, why_host = HOST, "this transport takes no GPU buffers"
            memory = _allocate(arguments.size, device)
            async with site.taken():
                legs = await _round_trip(site, memory)
    mismatch = _mismatch(memory)
    return {
        "source": site.uri,
        "bytes": memory.nbytes,
        "device": name_of(device),
        "why_no_gpu": why_host,
        **legs,
        "mismatch": mismatch,
        "ok": not mismatch,
    }


async def _round_trip(site: Site, memory: Patterned) -> dict[str, Any]:
    if not site.has_fixed_size:  # so that loading libraries and connecting are not timed
        await _fill(memory, inverted=True)
        await site.write(memory.buffer(WARM_UP_BYTES))
    await _fill(memory)
    write = await _timed("Writing", time.perf_counter(), site.write(memory.buffer()))
    await _fill(memory, inverted=True)
    caveat = site.leave_the_cache(memory.nbytes)
    read = await _timed("Reading", time.perf_counter(), site.read(memory.buffer()))
    return {"write": write, "read": read, "why_maybe_cached": caveat}


async def _fill(memory: Patterned, inverted: bool = False) -> None:
    for _ in memory.fill_in_steps(inverted):
        await asyncio.sleep(0)  # for a signal


async def _timed(verb: str, began: float, request: gpuio.Request[int]) -> dict[str, Any]:
    ended: list[float] = []
    request.add_done_callback(lambda _: ended.append(time.perf_counter()))

    async def draw() -> None:
        with _output.working(verb, request.nbytes) as advance:
            while True:
                advance(request.transferred)
                await asyncio.sleep(REDRAW_S)

    # A bar takes milliseconds to set up, which only a long transfer can spare.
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
    seconds = ended[0] - began
    route = request.route._asdict()
    return {"seconds": seconds, "bytes_per_second": request.nbytes / seconds, "route": route}


def _allocate(nbytes: int, device: int) -> Patterned:
    try:
        if device == HOST:
            check_memory(nbytes, None)
        return Patterned(nbytes, device)
    except OSError as error:
        what = f"{_output.size_text(nbytes)} on {name_of(device)}"
        raise OSError(error.errno, f"Cannot set up {what}: {error.strerror}") from None


def _mismatch(memory: Patterned) -> dict[str, Any] | None:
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
    """So that a scheduler's SIGTERM, or a lost terminal, leaves no file either."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    heeded = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is signal.SIG_DFL]
    received: list[int] = []

    def stop(number: int) -> None:
        if not received:  # another would cut the clean-up short
            task.cancel()
        received.append(number)

    for number in heeded:
        loop.add_signal_handler(number, stop, number)
    try:
        yield
    except asyncio.CancelledError:
        if received:
            raise SystemExit(128 + received[0]) from None
        raise
    finally:
        for number in heeded:
            loop.remove_signal_handler(number)
