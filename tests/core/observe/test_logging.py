import asyncio
import logging

import pytest

import gpuio
from tests.gpu import GpuArray
from tests.support import MiB, blank


async def test_all_being_well_nothing_is_logged_above_debug(ctx, path, caplog):
    caplog.set_level(logging.INFO, "gpuio")
    await ctx.read(path, blank(MiB))
    assert caplog.messages == []


async def test_debug_has_a_line_for_each_request_whatever_its_name(sim, ctx, caplog):
    caplog.set_level(logging.DEBUG, "gpuio")
    await (done := ctx.write("/a\nERROR %s", b"abc", priority="urgent"))
    with pytest.raises(gpuio.ShortReadError):
        await ctx.read("/a\nERROR %s", blank(4))
    await ctx.aclose()
    first, second = caplog.messages
    assert first == f"Request {done.id}, write of '/a\\nERROR %s' (urgent): 3 of 3 bytes, done"
    assert "3 of 4 bytes, ShortReadError(" in second and "\n" not in second


async def test_a_fallback_is_logged_once(ctx, path, caplog):
    caplog.set_level(logging.INFO, "gpuio")
    for _ in range(3):
        await (request := ctx.read(path, GpuArray(blank(MiB))))
    ((name, level, message),) = caplog.record_tuples
    assert (name, level) == ("gpuio", logging.INFO)
    assert repr(request.route.reason) in message and str(path) in message


async def test_a_stall_and_its_end_are_warnings(sim, ctx, caplog):
    sim.target("/mnt")
    with sim.stall(), pytest.raises(gpuio.StalledError):
        await ctx.stat("/mnt/x", timeout=1)
    await asyncio.sleep(1)
    assert [(level, text[:21]) for _, level, text in caplog.record_tuples] == [
        (logging.WARNING, "'/mnt' does not answe"),
        (logging.WARNING, "'/mnt' answers again"),
    ]


def test_a_handler_runs_with_the_context_unlocked(path, caplog):
    class Handler(logging.Handler):
        def emit(self, record):
            locked.append(ctx._dispatcher.lock._is_owned())

    locked, log = [], logging.getLogger("gpuio")
    caplog.set_level(logging.DEBUG, "gpuio")
    log.addHandler(handler := Handler())
    try:
        with gpuio.Context() as ctx:
            ctx.read(path, GpuArray(blank(MiB)))
    finally:
        log.removeHandler(handler)
    assert locked == [False, False]


def test_a_failure_that_nobody_asked_for_names_its_source(tmp_path, caplog):
    name = f"{tmp_path}/a\nERROR %s"
    with pytest.raises(FileNotFoundError), gpuio.Context() as ctx:
        ctx.read(name, blank(1), wait=False)
    (message,) = caplog.messages
    assert message.startswith(f"A request for {name!r} failed") and "\n" not in message
