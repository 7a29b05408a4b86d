"""A wait that could never end raises, and a signal is neither lost nor the cause of a deadlock."""

import concurrent.futures

import numpy as np
import pytest

import gpuio
from tests.support import blank, run_python


@pytest.mark.parametrize("ask", ["result", "exception"])
@pytest.mark.parametrize("on_the_context_s_thread", [True, False])
def test_a_callback_cannot_wait_for_a_part_of_a_save(device, ask, on_the_context_s_thread):
    def callback(_):
        try:
            outcome.set_result(getattr(captured, ask)(5))
        except Exception as error:
            outcome.set_exception(error)

    outcome = concurrent.futures.Future()
    with gpuio.Context(capture_bytes=0) as ctx:
        running, queued = (ctx.read("manual://b/x", blank(1), wait=False) for _ in range(2))
        saving = ctx.save("manual://a/x.npy", np.ones(3), wait=False)
        captured, device.stops_at_once = saving.captured, True
        first = running if on_the_context_s_thread else queued
        first.add_done_callback(callback)
        first.cancel()
        error = outcome.exception(20)
        for request in (saving, queued, running):
            request.cancel()
    assert isinstance(error, RuntimeError) and "a callback cannot wait" in str(error)


def test_a_part_of_a_save_that_was_made_before_a_fork_raises_in_the_child():
    program = """
        import os, signal, numpy, gpuio
        from gpuio.transports import registry
        from tests import manual
        registry.BUILT_IN["manual"] = ["tests.manual:ManualTransport"]
        manual.ManualTransport.device = device = manual.Device()
        device.stops_at_once = True
        with gpuio.Context(capture_bytes=0) as ctx:
            saving = ctx.save("manual://a/x.npy", numpy.ones(3), wait=False)
            captured = saving.captured
            if not (child := os.fork()):
                signal.alarm(20)
                try:
                    captured.result()
                except RuntimeError as error:
                    os._exit("before the fork" not in str(error))
            print(os.waitpid(child, 0)[1])
            saving.cancel()
    """
    assert run_python(program, PYTHONWARNINGS="ignore") == "0"


def test_waits_that_time_out_leave_nothing_behind(device):
    with gpuio.Context() as ctx:
        request = ctx.read("manual://a/x", blank(1), wait=False)
        for timeout in (-1, 0, 0.001):
            with pytest.raises(TimeoutError):
                request.result(timeout)
        assert request._done_callbacks == []
        device.finish()


STRIKE_AT_EACH_CALL = """
        import faulthandler, itertools, os, signal, sys, time, numpy, gpuio
        faulthandler.dump_traceback_later(90, exit=True)
        os.chdir(sys.argv[1])
        numpy.save("x.npy", numpy.ones(3))

        def strike_at_each_call(action, number):
            '''Run the action again and again, with the signal one function call later each time.'''
            for moment in itertools.count():
                calls, struck = itertools.count(), []

                def strike(frame, event, _):
                    if event in ("call", "c_return") and next(calls) == moment:
                        sys.setprofile(None)
                        struck.append(True)
                        signal.raise_signal(number)

                try:
                    sys.setprofile(strike)
                    action()
                    sys.setprofile(None)
                    if not struck:
                        return moment
                    yield
                except KeyboardInterrupt:
                    yield "interrupted"
"""


@pytest.mark.parametrize(
    "call",
    [
        "ctx.stat('x.npy')",
        "ctx.read('x.npy', bytearray(9))",
        "ctx.read('mem://localhost/x', bytearray(1))",
        "(r := ctx.stat('x.npy', wait=False)).transferred, r.result()",
        "trace.requests, ctx.empty(8, device='cpu')",
    ],
)
def test_a_handler_may_make_the_call_that_it_interrupts_at_any_moment(tmp_path, call):
    program = f"""
        def action(*_):
            {call}
            ctx.stat("x.npy")  # This needs the context's thread.

        with gpuio.Context() as ctx, ctx.trace(limit=1) as trace:
            ctx.write("mem://localhost/x", b"x")
            action()
            signal.signal(signal.SIGALRM, action)
            print(len(list(strike_at_each_call(action, signal.SIGALRM))) > 50)
    """
    assert run_python(STRIKE_AT_EACH_CALL + program, tmp_path) == "True"


@pytest.mark.parametrize("name", ["x.npy", "missing"])
@pytest.mark.parametrize("is_seen", [True, False])
def test_ctrl_c_as_a_request_is_dropped_is_not_lost(tmp_path, name, is_seen):
    """The signal is pending as the last reference goes, so it strikes in any finalizer."""
    program = f"""
        import ctypes, functools, logging, operator, os, signal, sys, time, gpuio
        from tests.support import wait_until
        logging.disable()
        os.chdir(sys.argv[1])
        open("x.npy", "w").close()
        ctx = gpuio.Context(blocking=True)
        held = [ctx.stat({name!r}, wait=False)]
        wait_until(held[0].done)
        if {is_seen}:
            held[0].exception()
        press = functools.partial(ctypes.PyDLL(None)["raise"], int(signal.SIGINT))
        try:
            list(map(operator.call, [press, held.clear]))
            time.sleep(20)
        except KeyboardInterrupt:
            print("interrupted", signal.getsignal(signal.SIGINT) is signal.default_int_handler)
        try:
            ctx.close()
        except FileNotFoundError:
            print("unseen")
    """
    unseen = ["unseen"] * (name == "missing" and not is_seen)
    assert run_python(program, tmp_path).split() == ["interrupted", "True", *unseen]


def test_ctrl_c_as_a_dropped_request_s_failure_is_logged_is_not_lost(tmp_path):
    program = """
        import logging, signal, sys, time, gpuio
        from tests.support import wait_until
        presses = [signal.SIGINT]
        logging.getLogger("gpuio").addFilter(
            lambda _: presses and signal.raise_signal(presses.pop())
        )
        ctx = gpuio.Context(blocking=True)
        request = ctx.stat(sys.argv[1], wait=False)
        wait_until(lambda: sys.getrefcount(request) == 2)
        try:
            del request
            time.sleep(10)
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_python(program, tmp_path / "missing") == "interrupted"


@pytest.mark.parametrize(
    ("handler", "ending"),
    [
        ("signal.default_int_handler", "KeyboardInterrupt()"),
        ("lambda *_: sys.exit(3)", "SystemExit(3)"),
    ],
)
def test_what_a_handler_raises_during_a_fork_s_wait_is_raised_after_the_fork(handler, ending):
    program = f"""
        import logging, os, signal, sys, threading, time, gpuio
        begun, struck, imported = threading.Event(), threading.Event(), []

        def slow_import():
            with gpuio._runtime.lazy_import.importing("gpuio"):
                begun.set()
                struck.wait()
                time.sleep(0.05)
                imported.append(True)

        def on_alarm(*arguments):
            struck.set()
            ({handler})(*arguments)

        threading.Thread(target=slow_import).start()
        begun.wait()
        signal.signal(signal.SIGALRM, on_alarm)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            if not os.fork():
                os._exit(not imported)
            time.sleep(20)
        except BaseException as error:
            print(repr(error), os.wait()[1])
    """
    assert run_python(program, PYTHONWARNINGS="ignore") == f"{ending} 0"
