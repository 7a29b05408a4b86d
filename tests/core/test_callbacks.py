"""What a transport, a callback or a logging filter raises harms no request."""

import asyncio
import logging
import sys
import threading

import numpy as np
import pytest

import gpuio
from gpuio.transports.local._file import LocalFile
from tests import manual
from tests.gpu import GpuArray
from tests.support import KiB, MiB, blank, same, until


def fail(*_):
    raise LookupError("foreign")


@pytest.fixture
def stop_raises(monkeypatch, failing_callbacks):
    monkeypatch.setattr(manual.ManualFile, "stop", fail)


@pytest.fixture
def filter_that_raises_once(caplog):
    def once(record):
        log.removeFilter(once)
        raise LookupError("foreign")

    caplog.set_level(logging.DEBUG, "gpuio")
    (log := logging.getLogger("gpuio")).addFilter(once)
    yield
    assert once not in log.filters


@pytest.mark.parametrize("how", ["cancel", "deadline"])
async def test_a_request_whose_stop_raises_waits_for_its_slice(
    ctx, device, stop_raises, failing_callbacks, how
):
    request = ctx.read("manual://a/x", blank(4), timeout=0.05 if how == "deadline" else None)
    if how == "cancel":
        request.cancel()
    await until(failing_callbacks)
    assert not request.done() and device.open_files == 1
    device.finish()
    with pytest.raises(asyncio.CancelledError if how == "cancel" else gpuio.DeadlineError):
        await request


async def test_a_request_whose_stop_raises_stalls_if_its_slice_never_ends(device, stop_raises):
    async with gpuio.Context(stall_timeout=0.02) as ctx:
        (request := ctx.read("manual://a/x", blank(4))).cancel()
        with pytest.raises(gpuio.StalledError):
            await request
        device.finish()
        await until(lambda: not device.open_files)


def test_a_request_whose_stop_exits_waits_for_its_slice(device, monkeypatch, failing_callbacks):
    monkeypatch.setattr(manual.ManualFile, "stop", lambda *_: sys.exit())
    with gpuio.Context() as ctx:
        request = ctx.read("manual://a/x", blank(4), wait=False)
        assert request.cancel() and not request.done()
        device.finish()
    assert request.cancelled()


async def test_a_stop_that_raises_in_a_preemption_fails_neither_request(
    ctx, device, stop_raises, failing_callbacks
):
    device.window_bytes = 64 * MiB
    background = ctx.read("manual://a/x", blank(8 * MiB), priority="background")
    urgent = ctx.read("manual://a/y", blank(8 * MiB), priority="urgent")
    await until(failing_callbacks)
    while device.in_flight:
        device.finish()
    assert await asyncio.gather(background, urgent) == [8 * MiB] * 2


async def test_a_small_cached_read_whose_stop_raises_waits_for_its_copy(
    ctx, path, content, cuda, monkeypatch, failing_callbacks
):
    await ctx.read(path, out := GpuArray(blank(KiB)))
    monkeypatch.setattr(LocalFile, "stop", fail)
    cuda.lag_us = 30_000
    request = ctx.read(path, out, 9)
    assert request.cancel() and not request.done()
    with pytest.raises(asyncio.CancelledError):
        await request
    assert same(out.get(), content[9:][:KiB]) and failing_callbacks()


async def test_a_count_of_moved_bytes_that_raises_is_taken_for_none(
    ctx, device, monkeypatch, failing_callbacks
):
    monkeypatch.setattr(manual.ManualFile, "moved", fail)
    request = ctx.read("manual://a/x", blank(4))
    assert request.transferred == 0
    device.finish()
    assert await request == 4 and failing_callbacks()


async def test_a_logging_filter_that_raises_leaves_no_read_running(
    ctx, path, filter_that_raises_once, capsys
):
    async with asyncio.timeout(20):
        assert await asyncio.gather(*(ctx.read(path, blank(9)) for _ in range(5))) == [9] * 5
    assert "LookupError: foreign" in capsys.readouterr().err


def test_nor_in_a_blocking_context(path, filter_that_raises_once):
    with gpuio.Context() as ctx:
        requests = [ctx.read(path, blank(MiB), wait=False) for _ in range(5)]
        assert [request.result(20) for request in requests] == [MiB] * 5


@pytest.mark.parametrize("error", [LookupError(), SystemExit(), asyncio.CancelledError()])
def test_a_transport_s_callback_that_raises_loses_no_other_report(device, failing_callbacks, error):
    def raise_it():
        raise error

    with gpuio.Context() as ctx:
        request = ctx.read("manual://a/x", blank(4), wait=False)
        with ctx._dispatcher.lock:  # So that the loop takes both callbacks at once.
            device.in_flight[0].state.post(raise_it)
            device.finish()
        assert request.result(20) == 4
    assert failing_callbacks() == [error]


async def test_a_request_whose_report_was_lost_in_such_a_callback_stalls(device, failing_callbacks):
    async with gpuio.Context(stall_timeout=0.02) as ctx:
        request = ctx.read("manual://a/x", blank(4))
        device.in_flight[0].state.post(fail)
        with pytest.raises(gpuio.StalledError):
            await request
        device.finish()
        await until(lambda: not device.open_files)


def test_an_exit_in_a_done_callback_stops_neither_the_context_nor_the_next_callback(
    device, failing_callbacks
):
    with gpuio.Context() as ctx:
        first = ctx.read("manual://a/x", blank(4), wait=False)
        first.add_done_callback(lambda _: sys.exit(3))
        first.add_done_callback(lambda _: called.set())
        called = threading.Event()
        device.finish()
        assert called.wait(20)
        second = ctx.read("manual://a/x", blank(5), wait=False)
        device.finish()
        assert second.result(20) == 5
    assert [error.code for error in failing_callbacks()] == [3]


def test_nor_does_an_exit_in_the_callback_of_a_part_of_a_load(sim, failing_callbacks):
    with gpuio.Context(device="cpu") as ctx:
        ctx.save("/x.safetensors", {"a": np.ones(3)})
        with sim.stall("/x.safetensors"):
            loading = ctx.load("/x.safetensors", wait=False)
            loading.ready("a").add_done_callback(lambda _: sys.exit(3))
        assert loading.result(20)["a"].sum() == 3
    assert [error.code for error in failing_callbacks()] == [3]


def test_an_exit_in_an_async_context_s_progress_function_ends_the_loop_s_run(tmp_path):
    async def main():
        async with gpuio.Context() as ctx:
            await ctx.save(tmp_path / "x.npy", np.ones(3), progress=lambda *_: sys.exit(3))
            await asyncio.sleep(20)

    with pytest.raises(SystemExit, match="3"):
        asyncio.run(main())


async def test_a_transport_whose_close_raises_leaves_the_others_closed(device, path, monkeypatch):
    closed = []
    monkeypatch.setattr(manual.ManualTransport, "close", fail)
    with pytest.raises(LookupError):
        async with gpuio.Context() as ctx:
            await ctx.stat("manual://a/x")
            await ctx.stat(path)
            for part in (ctx._dispatcher.resolve(path)[1], ctx._dispatcher.gpus):
                monkeypatch.setattr(part, "close", lambda close=part.close: closed.append(close()))
    assert len(closed) == 2
