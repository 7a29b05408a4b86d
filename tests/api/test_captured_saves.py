"""A save that has captured its tensors is finished, and a save's failure is raised soon."""

import asyncio
import contextlib
import errno
import gc
import io
import itertools
import weakref

import numpy as np
import pytest

import gpuio
from tests.support import MiB, run_python, wait_until

PATH = "/data/c.npy"
WEIGHTS = np.arange(MiB)


@pytest.fixture
def slow(sim):
    """A disk on which the save takes 8 s."""
    sim.put(PATH, b"old")
    sim.target("/data", bandwidth=MiB)
    return sim


def is_saved(sim):
    return np.array_equal(np.load(io.BytesIO(sim.get(PATH))), WEIGHTS)


@pytest.mark.parametrize("error", [ZeroDivisionError, asyncio.CancelledError, KeyboardInterrupt])
async def test_an_exception_that_leaves_the_context_waits_for_a_captured_save(slow, error):
    with pytest.raises(error):
        async with gpuio.Context() as ctx:
            await ctx.save(PATH, WEIGHTS).captured
            other = ctx.write("/data/other", WEIGHTS)
            raise error
    assert is_saved(slow) and other.cancelled()


async def test_a_save_that_is_not_yet_captured_is_cancelled(slow):
    with pytest.raises(ZeroDivisionError):
        async with gpuio.Context(capture_bytes=0) as ctx:
            saving = ctx.save(PATH, WEIGHTS)
            await asyncio.sleep(1)
            raise ZeroDivisionError
    assert saving.cancelled() and slow.get(PATH) == b"old"


def test_a_blocking_context_waits_for_it_too(sim):
    sim.target("/data", latency=0.05)
    with pytest.raises(ZeroDivisionError), gpuio.Context() as ctx:
        ctx.save(PATH, WEIGHTS, wait=False).captured.result()
        raise ZeroDivisionError
    assert is_saved(sim)


@pytest.mark.parametrize("wrap", [lambda saving: saving, asyncio.gather, asyncio.create_task])
async def test_a_task_that_awaits_it_is_cancelled_once_it_is_finished(slow, ctx, wrap):
    await (saving := ctx.save(PATH, WEIGHTS)).captured
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1):
            await wrap(saving)
    assert is_saved(slow) and saving.state == "done"


async def test_its_failure_is_not_lost_with_such_a_task(slow):
    slow.fail(PATH, errno.ENOSPC, at=6 * MiB)
    with pytest.raises(OSError, match="No space"):
        async with gpuio.Context() as ctx:
            await (saving := ctx.save(PATH, WEIGHTS)).captured
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(1):
                    await saving


@pytest.mark.parametrize("message", [(), ("why",)])
async def test_its_own_cancel_stops_it(slow, ctx, message):
    await (saving := ctx.save(PATH, WEIGHTS)).captured
    assert saving.cancel(*message)
    with pytest.raises(asyncio.CancelledError):
        await saving
    assert slow.get(PATH) == b"old"


async def test_a_cancelled_task_may_still_cancel_it_on_purpose(slow, ctx):
    await (saving := ctx.save(PATH, WEIGHTS)).captured
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1):
            try:
                await asyncio.sleep(2)
            finally:
                assert saving.cancel()


@pytest.mark.parametrize("waiter", ["context", "task"])
async def test_nobody_waits_for_ever_for_one_whose_target_hangs(slow, waiter):
    slow.stall(PATH, at=MiB, seconds=1000)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1), gpuio.Context(stall_timeout=2) as ctx:
            await (saving := ctx.save(PATH, WEIGHTS)).captured
            await (saving if waiter == "task" else asyncio.sleep(9))
    assert slow.time() < 20 and isinstance(saving.exception(), gpuio.StalledError)
    await asyncio.sleep(1000)


async def test_an_interrupted_close_waits_for_as_long_as_it_makes_progress(slow):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1), gpuio.Context(stall_timeout=2) as ctx:
            await ctx.save(PATH, WEIGHTS).captured
    assert is_saved(slow)


@pytest.mark.parametrize("raises", [False, True])
def test_a_run_ends_only_after_the_captured_save_of_a_context_that_was_dropped(
    tmp_path, run, raises
):
    async def main():
        await gpuio.Context().save(tmp_path / "c.npy", WEIGHTS).captured
        gc.collect()
        if raises:
            raise ZeroDivisionError

    if raises:
        with pytest.raises(ZeroDivisionError):
            run(main())
    else:
        run(main())
    assert np.array_equal(np.load(tmp_path / "c.npy"), WEIGHTS)


@pytest.mark.parametrize(
    "start",
    [
        "run_and_abandon_the_loop()",
        "(loop := asyncio.new_event_loop()).run_until_complete(main()); loop.close()",
        "threading.Thread(target=asyncio.run, args=[main(99)], daemon=True).start(); ready.wait()",
        "multiprocessing.get_context('fork').Process(target=run_and_abandon_the_loop).start()",
    ],
)
def test_it_is_finished_when_the_program_or_a_worker_ends(tmp_path, start):
    program = f"""
        import asyncio, multiprocessing, sys, threading, numpy, gpuio
        ready = threading.Event()

        async def main(seconds=0):
            await gpuio.Context().save(sys.argv[1], numpy.ones(20 << 20, "u1")).captured
            ready.set()
            if seconds:
                await asyncio.sleep(seconds)

        def run_and_abandon_the_loop():
            asyncio.new_event_loop().run_until_complete(main())

        {start}
    """
    run_python(program, tmp_path / "c.npy")
    assert np.load(tmp_path / "c.npy").sum() == 20 * MiB


MAINS = [
    "blocking(wait=True)",
    "blocking(wait=False)",
    *(f"{run}.run(awaiting({it}))" for run in ("gpuio", "asyncio") for it in (True, False)),
]


@pytest.mark.parametrize(
    ("main", "presses"), [*itertools.product(MAINS, [1, 2]), ("asyncio.run(in_another_task())", 1)]
)
def test_the_first_ctrl_c_waits_for_it_and_the_second_stops_it(main, presses):
    program = f"""
        import asyncio, logging, signal, threading, time, numpy, gpuio
        from gpuio._core import protection
        from gpuio.transports import registry
        from tests import manual
        from tests.support import wait_until
        registry.BUILT_IN["manual"] = "tests.manual:ManualTransport"
        manual.ManualTransport.device = device = manual.Device()
        logging.disable()  # The second press waits for nothing, so the save may end as stalled.
        device.stops_at_once, named = True, []
        manual.ManualFile.sync = lambda _: None
        manual.ManualFile.commit = lambda *_: named.append(True)
        save = "manual://a/c.npy", numpy.ones(3)

        def press():
            wait_until(lambda: device.in_flight and protection._unfinished)
            for _ in range({presses}):
                assert not device.stopped
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.3)
            if {presses} == 1:
                device.finish()

        def blocking(wait):
            with gpuio.Context() as ctx:
                ctx.save(*save, wait=wait)
                time.sleep(60)

        async def awaiting(the_save):
            async with gpuio.Context() as ctx:
                saving = ctx.save(*save)
                await (saving if the_save else asyncio.sleep(60))

        async def in_another_task():
            await asyncio.gather(awaiting(True), asyncio.sleep(60))

        threading.Thread(target=press).start()
        try:
            {main}
        except KeyboardInterrupt:
            print(bool(named))
    """
    assert run_python(program, seconds=25) == str(presses == 1)


@pytest.mark.parametrize("is_kept", [True, False])
async def test_the_next_save_raises_an_unretrieved_failure(slow, ctx, is_kept):
    slow.fail(PATH, errno.ENOSPC, at=MiB)
    await (saving := ctx.save(PATH, WEIGHTS)).captured
    if not is_kept:
        del saving
    await asyncio.sleep(20)
    with pytest.raises(OSError, match=r"(?s)No space.*c\.npy.*next\.npy was not begun"):
        ctx.save("/data/next.npy", WEIGHTS)
    await ctx.save("/data/next.npy", WEIGHTS)  # It is raised only once, and not again by the close.


def test_a_blocking_save_raises_an_earlier_failure_too(tmp_path):
    with gpuio.Context() as ctx:
        wait_until(ctx.save(tmp_path / "missing/c.npy", WEIGHTS, wait=False).done)
        with pytest.raises(FileNotFoundError, match="missing"):
            ctx.save(tmp_path / "c.npy", WEIGHTS)
        assert ctx.save(tmp_path / "c.npy", WEIGHTS) > WEIGHTS.nbytes


async def test_a_failure_that_is_about_to_be_retrieved_is_not_raised_by_another_save(slow, ctx):
    slow.fail(PATH, errno.ENOSPC)
    failing, others = ctx.save(PATH, WEIGHTS), []
    failing.add_done_callback(lambda _: others.append(ctx.save("/data/next.npy", WEIGHTS)))
    with pytest.raises(OSError, match="No space"):
        await failing
    assert await others[0] > WEIGHTS.nbytes


async def test_leaving_the_context_raises_the_last_save_s_failure(slow):
    slow.fail(PATH, errno.ENOSPC, at=MiB)
    with pytest.raises(OSError, match="No space"):
        async with gpuio.Context() as ctx:
            await ctx.save(PATH, WEIGHTS).captured


def test_a_failure_that_is_still_unretrieved_when_the_program_ends_is_logged(tmp_path):
    program = """
        import logging, sys, numpy, gpuio
        logging.basicConfig(stream=sys.stdout)
        saving = gpuio.Context(blocking=True).save(sys.argv[1], numpy.ones(3), wait=False)
    """
    assert "FileNotFoundError" in run_python(program, tmp_path / "missing/c.npy")


def test_a_save_that_raises_an_earlier_failure_leaves_its_tensors_in_no_cycle(tmp_path, caplog):
    def save(ctx):
        weights = np.ones(3)
        with contextlib.suppress(FileNotFoundError):
            ctx.save(tmp_path / "c.npy", weights)
        return weakref.ref(weights)

    caplog.set_level("CRITICAL", "gpuio")  # A log record would keep the failure.
    gc.disable()
    try:
        with gpuio.Context() as ctx:
            ctx.save(tmp_path / "missing/c.npy", WEIGHTS, wait=False)
            wait_until(lambda: ctx._dispatcher.unretrieved_saves._earliest_dropped)
            weights = save(ctx)
            wait_until(lambda: weights() is None)
            assert not (tmp_path / "c.npy").exists()
    finally:
        gc.enable()
