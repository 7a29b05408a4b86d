"""Deferring signals leaves their handlers as they were, and loses none in a fork."""

import pytest

from tests.support import run_python


def test_a_blocking_call_leaves_signals_as_the_application_set_them(path):
    program = """
        import ctypes, signal, sys, threading, gpuio
        from gpuio._runtime.signals import DeferSignals

        def flags():
            ctypes.CDLL(None).sigaction(signal.SIGTERM, None, action := (ctypes.c_int * 64)())
            return action[34]

        signal.signal(signal.SIGTERM, print)
        interrupting = flags()
        signal.siginterrupt(signal.SIGTERM, False)
        restarting = flags()
        with gpuio.Context() as ctx:
            ctx.stat(sys.argv[1])
        print(flags() == restarting != interrupting)

        def once(*_):
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            lock.release()

        (lock := threading.Lock()).acquire()
        signal.signal(signal.SIGINT, once)
        with DeferSignals() as signals:
            signal.raise_signal(signal.SIGINT)
            signals.acquire(lock)
        print(signal.getsignal(signal.SIGINT) is signal.SIG_DFL)
    """
    assert run_python(program, path) == "True\nTrue"


def test_a_child_that_another_thread_forks_during_a_call_gets_its_signals():
    program = """
        import os, signal, threading
        from gpuio._runtime.signals import DeferSignals

        def fork():
            if not (child := os.fork()):
                signal.raise_signal(signal.SIGTERM)
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

        signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
        with DeferSignals():
            (thread := threading.Thread(target=fork)).start()
            thread.join()
    """
    # From 3.12 on, Python warns of a fork in a process that has threads.
    assert run_python(program, PYTHONWARNINGS="ignore") == "7"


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
        begun, was_sent, imported = threading.Event(), threading.Event(), []

        def slow_import():
            with gpuio._runtime.lazy_import.importing("gpuio"):
                begun.set()
                was_sent.wait()
                time.sleep(0.05)
                imported.append(True)

        def on_alarm(*arguments):
            was_sent.set()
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


def test_signals_are_still_deferred_after_one_that_left_a_block_unfinished():
    program = """
        from gpuio._runtime.signals import DeferSignals

        with DeferSignals():
            block = DeferSignals.letting_through()
            block.__enter__()  # A handler that raises as `__exit__` begins leaves it like this.
        del block
        print(DeferSignals.current)
    """
    assert run_python(program) == "None"
