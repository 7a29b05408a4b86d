"""Ctrl-C, exit and fork, each in a process of its own."""

import sys
import textwrap

import pytest

from tests.support import run_python


def test_ctrl_c_at_any_moment_of_a_blocking_call_leaves_the_buffer_free_and_the_context_whole(path):
    program = """
        import gc, random, signal, sys, numpy, gpuio
        gc.disable()  # Python ignores an interrupt that strikes in a finaliser, whoever's it is
        path, dice = sys.argv[1], random.Random(0)
        data = numpy.fromfile(path, numpy.uint8)
        out = numpy.zeros_like(data)
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        with gpuio.Context() as ctx:
            ctx.read(path, out[:1])  # or every round would only interrupt the first import
            for round in range(600):
                size = dice.choice([100, 100_000, data.size])
                try:
                    signal.setitimer(signal.ITIMER_REAL, dice.uniform(1e-6, 4e-4))
                    for _ in range(10_000):
                        ctx.read(path, out[:size])
                    sys.exit("the interrupt was lost")
                except KeyboardInterrupt:
                    assert ctx.stats()["queue_depth"] == 0
            ctx.read(path, out)
        print((out == data).all(), signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    assert run_python(program, path) == "True True"


def test_ctrl_c_stops_run_and_cancels_its_requests():
    program = """
        import asyncio, signal, gpuio
        from gpuio.transports import registry
        from tests import manual
        registry.BUILT_IN["manual"] = ["tests.manual:ManualTransport"]
        manual.ManualTransport.device = device = manual.Device()
        device.stops_at_once = True

        async def main():
            async with gpuio.Context() as ctx:
                asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGINT)
                await ctx.read("manual://a/x", bytearray(1))

        try:
            gpuio.run(main())
        except KeyboardInterrupt:
            print(device.stopped, device.open_files)
    """
    assert run_python(program) == "['x'] 0"


@pytest.mark.parametrize("main", ["blocking()", "gpuio.run(awaiting())", "gpuio.run(mixed())"])
def test_a_second_ctrl_c_ends_a_program_whose_target_hangs(main):
    program = f"""
        import logging, os, signal, threading, gpuio
        from gpuio.transports import registry
        from tests import manual
        from tests.support import wait_until
        logging.disable()
        registry.BUILT_IN["manual"] = ["tests.manual:ManualTransport"]
        manual.ManualTransport.device = device = manual.Device()

        def press_twice():
            for has_happened in (device.started, device.stopped):
                wait_until(lambda: has_happened)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        def blocking():
            with gpuio.Context(stall_timeout=1000) as ctx, ctx.open("manual://a/x") as handle:
                handle.read(bytearray(1))

        async def awaiting():
            async with gpuio.Context(stall_timeout=1000) as ctx, ctx.open("manual://a/x") as handle:
                await handle.read(bytearray(1))

        async def mixed():
            blocking()

        threading.Thread(target=press_twice).start()
        try:
            {main}
        except KeyboardInterrupt:
            print("ended")
    """
    assert run_python(program) == "ended"


def test_ctrl_c_again_and_again_never_tears_a_request_from_its_buffer(path):
    program = """
        import asyncio, gc, random, signal, sys, numpy, gpuio
        gc.disable()
        path, dice = sys.argv[1], random.Random(0)
        data = numpy.fromfile(path, numpy.uint8)
        out, ctx = numpy.zeros_like(data), gpuio.Context()
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))

        async def main():
            signal.raise_signal(signal.SIGINT)
            try:
                await asyncio.sleep(9)
            except asyncio.CancelledError:  # the first is ignored
                signal.setitimer(signal.ITIMER_REAL, dice.uniform(1e-5, 1e-3))
            for _ in range(100_000):
                await ctx.read(path, out[: dice.choice([100, 100_000])])

        async def check():
            async with asyncio.timeout(20):
                while ctx.stats()["queue_depth"]:
                    await ctx.stat(path)
                await ctx.read(path, out[:100_000])

        for round in range(300):
            gpuio.run(check())
            try:
                gpuio.run(main())
                sys.exit("the interrupt was lost")
            except KeyboardInterrupt:
                pass
        gpuio.run(check())
        failed = sum(c["failed"] for t in ctx.stats()["targets"].values() for c in t.values())
        print(failed, signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    assert run_python(program, path) == "0 True"


SIGNALLED_UNDER_THE_LOCK = """
        import signal, sys, numpy, gpuio

        def strike_in_the_next_request(ctx, number):
            def register(operation):
                del ctx._dispatcher.register
                ctx._dispatcher.register(operation)
                signal.raise_signal(number)

            ctx._dispatcher.register = register
"""


def test_a_signal_s_handler_may_save_and_exit_in_the_midst_of_a_blocking_call(path):
    program = """
        def handler(number, _):
            ctx.save(sys.argv[1] + ".npy", numpy.array(number))
            sys.exit()

        with gpuio.Context() as ctx:
            for name in ("SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
                signal.signal(number := signal.Signals[name], handler)
                strike_in_the_next_request(ctx, number)
                try:
                    ctx.read(sys.argv[1], bytearray(1 << 20))
                except SystemExit:
                    assert numpy.load(sys.argv[1] + ".npy") == number
                    print(ctx.stats()["queue_depth"], signal.getsignal(number) is handler)
    """
    assert run_python(SIGNALLED_UNDER_THE_LOCK + program, path).split() == ["0", "True"] * 5


def test_a_handler_s_exit_under_run_waits_until_gpuio_s_step_is_over(path):
    program = """
        async def main():
            async with ctx:
                strike_in_the_next_request(ctx, signal.SIGTERM)
                request = ctx.read(sys.argv[1], bytearray(1 << 20))
                print("queued")
                await request

        ctx = gpuio.Context()
        signal.signal(signal.SIGTERM, handler := lambda *_: sys.exit(3))
        try:
            gpuio.run(main())
        except SystemExit as exit:
            print(exit, ctx.stats()["queue_depth"], signal.getsignal(signal.SIGTERM) is handler)
    """
    assert run_python(SIGNALLED_UNDER_THE_LOCK + program, path) == "queued\n3 0 True"


def test_a_blocking_call_leaves_signals_as_the_application_set_them(path):
    program = """
        import ctypes, signal, sys, gpuio
        from concurrent.futures import Future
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
            done.set_result(None)

        signal.signal(signal.SIGINT, once)
        with DeferSignals() as interrupts:
            signal.raise_signal(signal.SIGINT)
            interrupts.wait_for(done := Future())
        print(signal.getsignal(signal.SIGINT) is signal.SIG_DFL)
    """
    assert run_python(program, path) == "True\nTrue"


@pytest.mark.parametrize("engine", ["native", "kvikio"])
@pytest.mark.parametrize("blocking", [False, True])
def test_a_program_may_end_with_requests_in_flight(path, engine, blocking):
    program = f"""
        import asyncio, sys, numpy, gpuio
        from tests.gpu import GpuArray
        ctx = gpuio.Context(engine={engine!r}, blocking={blocking})
        out = GpuArray(numpy.zeros(9 << 20, numpy.uint8))

        async def main():
            requests = [ctx.read(sys.argv[1], out, wait=False) for _ in range(40)]
            while requests[0].state == "queued":
                await asyncio.sleep(0.001)

        gpuio.run(main())
        print("ended")
    """
    assert run_python(program, path) == "ended"


@pytest.mark.parametrize(
    "start",
    [
        "asyncio.run(main())",
        "(loop := asyncio.new_event_loop()).run_until_complete(main())",
        "threading.Thread(target=asyncio.run, args=[main(99)], daemon=True).start(); ready.wait()",
    ],
)
def test_no_slice_is_in_flight_by_the_time_that_libraries_are_torn_down(start):
    program = f"""
        import atexit
        atexit.register(lambda: print(device.in_flight, device.open_files))  # the last to run
        import asyncio, threading, gpuio
        from gpuio.transports import registry
        from tests import manual
        registry.BUILT_IN["manual"] = ["tests.manual:ManualTransport"]
        manual.ManualTransport.device = device = manual.Device()
        device.stops_at_once, ready = True, threading.Event()

        async def main(seconds=0):
            gpuio.Context().read("manual://a/x", bytearray(1))
            ready.set()
            await asyncio.sleep(seconds)

        {start}
    """
    assert run_python(program) == "[] 0"


@pytest.mark.parametrize(
    ("method", "made"), [("fork", "None"), ("forkserver", "None"), ("forkserver", "make()")]
)
def test_a_background_save_is_finished_when_a_worker_ends(tmp_path, method, made):
    program = f"""
        import multiprocessing, sys, numpy, gpuio

        def make():
            return gpuio.Context(blocking=True)

        def work(path):
            global ctx
            ctx = ctx or make()
            ctx.save(path, numpy.ones(20 << 20, numpy.uint8), wait=False)

        ctx = {made}
        if __name__ == "__main__":
            path = sys.argv[1] + ".npy"
            worker = multiprocessing.get_context({method!r}).Process(target=work, args=[path])
            worker.start(), worker.join()
            print(numpy.load(path).sum())
    """
    (script := tmp_path / "script.py").write_text(textwrap.dedent(program))
    launch = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    assert run_python(launch, script) == str(20 << 20)


def test_at_exit_contexts_close_after_the_application_s_handlers_and_before_finalisers(tmp_path):
    program = """
        import atexit, sys, weakref, gpuio, numpy
        path, data = sys.argv[1], numpy.ones(20 << 20, numpy.uint8)
        atexit.register(lambda: ctx.save(path, data, wait=False))
        weakref.finalize(data, lambda: print(numpy.load(path).sum()))
        ctx = gpuio.Context(blocking=True)
    """
    assert run_python(program, tmp_path / "x.npy") == str(20 << 20)


@pytest.mark.parametrize("engine", ["auto", "kvikio"])
def test_a_forked_child_does_host_io_and_leaves_its_parent_unharmed(path, engine):
    program = f"""
        import os, sys, warnings, numpy, pytest, gpuio
        from tests.gpu import GpuArray
        warnings.simplefilter("ignore")
        path = sys.argv[1]
        data = numpy.fromfile(path, numpy.uint8)
        on_gpu = GpuArray(data[::-1])

        def child():
            out = numpy.zeros_like(data)
            for context in (ctx, gpuio.Context(blocking=True)):
                context.read(path, out)
                assert (out == data).all()
            with pytest.raises(gpuio.UnavailableError, match="forked child"):
                ctx.read(path, on_gpu)
            with pytest.raises(RuntimeError, match="before the fork"):
                handle.write(b"child")
            if "kvikio" in sys.modules:  # whose own exit handlers fail in a child
                handle.close(), ctx.close(), os._exit(0)
            sys.exit()  # through the exits of the handle and the context

        with gpuio.Context(engine={engine!r}) as ctx:
            ctx.read(path, on_gpu)
            with ctx.open(path + ".new", "w") as handle:
                for _ in range(5):
                    requests = [ctx.read(path, on_gpu, wait=False) for _ in range(4)]
                    if not (pid := os.fork()):
                        child()
                    assert os.waitpid(pid, 0)[1] == 0
                    assert [request.result() for request in requests] == [data.size] * 4
                handle.write(b"parent")
        print((on_gpu.get() == data).all(), open(path + ".new").read())
    """
    assert run_python(program, path) == "True parent"


def test_the_first_context_may_be_made_as_the_program_ends(tmp_path):
    program = """
        import atexit, sys, gpuio

        @atexit.register
        def save():
            with gpuio.Context() as ctx:
                print(ctx.write(sys.argv[1], b"abc"))
    """
    if sys.version_info >= (3, 12):
        pytest.skip("this Python may start no thread by then")
    assert run_python(program, tmp_path / "x") == "3"


def test_importing_loads_no_cuda_library_and_nothing_that_is_slow_to_import(with_a_gpu):
    program = """
        import re, sys, gpuio
        print(re.findall("libcu|libnv|libuc|hip|fabric|spdk", open("/proc/self/maps").read()))
        print(sys.modules.keys() & {"cupy", "kvikio", "ml_dtypes", "rich", "torch", "tqdm", "ucxx"})
        print(sys.modules.keys() & {"difflib", "gpuio.server", "importlib.metadata"})
        print(sys.modules.keys() & {"gpuio.arrays", "gpuio.pipelines"})
        print("serve" in dir(gpuio), hasattr(gpuio, "Serve"))
        print(*{getattr(gpuio, name).__module__ for name in gpuio.__all__})
    """
    said = run_python(program, **with_a_gpu).split()
    assert said == ["[]", "set()", "set()", "set()", "True", "False", "gpuio"]


def test_it_needs_no_constant_that_a_python_built_on_old_headers_lacks(tmp_path):
    program = """
        import mmap, os, sys
        known = {name: vars(os).pop(name, None) for name in ("O_PATH", "O_TMPFILE")}
        known |= {name: vars(mmap).pop(name, None) for name in ("MADV_FREE", "MADV_HUGEPAGE")}
        import gpuio, gpuio.server
        with gpuio.Context() as ctx:
            print(ctx.write(sys.argv[1], ctx.empty(4 << 20, device="cpu")))
        print(all(value in (None, getattr(gpuio._base.linux, name)) for name, value in known.items()))
    """
    assert run_python(program, tmp_path / "x").split() == [str(4 << 20), "True"]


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
    assert run_python(program, PYTHONWARNINGS="ignore") == "7"  # of the fork, from 3.12 on


@pytest.mark.parametrize("limit", [300, 1024])
def test_the_table_of_descriptors_is_grown_ahead_and_none_is_touched(limit):
    program = """
        import os, resource, sys, gpuio
        from tests.support import wait_until

        def has_room():
            return int(open("/proc/self/status").read().partition("FDSize:")[2].split()[0]) >= limit

        limit = int(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        assert not has_room()
        with gpuio.Context():
            wait_until(has_room)
        if not (child := os.fork()):
            assert not has_room()
            with gpuio.Context():
                wait_until(has_room)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        os.dup2(1, limit - 1)
        gpuio._runtime.fd_prealloc._reach(limit - 1)
        os.write(limit - 1, b"still open")
    """
    assert run_python(program, limit, PYTHONWARNINGS="ignore") == "still open"


def test_the_first_context_may_be_made_by_a_finaliser_at_the_very_end():
    program = """
        import gpuio

        class Late:
            def __del__(self, make=gpuio.Context):
                print(type(make()).__name__)

        late = Late()
    """
    assert run_python(program, seconds=20) == "Context"


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_as_the_loop_starts_or_stops_still_ends_the_run_as_it_should(name):
    """It strikes in turn at each call that uvloop makes then, of which there are a few dozen."""
    program = """
        import asyncio, itertools, signal, sys, gpuio
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))

        async def main():
            loops.append(asyncio.get_running_loop())

        def strike(frame, event, _):
            is_between = loops and loops[0].is_running() and not asyncio._get_running_loop()
            if event == "call" and is_between and next(calls) == moment:
                signal.raise_signal(signal.Signals[sys.argv[1]])

        ends = set()
        for moment in itertools.count():
            loops, calls = [], itertools.count()
            sys.setprofile(strike)
            try:
                gpuio.run(main())
                break
            except BaseException as error:
                ends.add((type(error).__name__, loops[0].is_closed()))
            finally:
                sys.setprofile(None)
        print(ends, next(calls) == moment)
    """
    ending = {"SIGINT": "KeyboardInterrupt", "SIGTERM": "SystemExit"}[name]
    assert run_python(program, name) == f"{{('{ending}', True)}} True"


def test_an_exit_as_the_loop_stops_lets_the_tasks_that_are_left_clean_up():
    program = """
        import asyncio, signal, sys, gpuio
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())

        async def left_over():
            try:
                await asyncio.sleep(99)
            finally:
                await asyncio.sleep(0.01)
                print("clean")

        def strike(frame, event, _):
            if event == "call" and not asyncio._get_running_loop():
                sys.setprofile(None)
                signal.raise_signal(signal.SIGTERM)

        async def main():
            asyncio.create_task(left_over())
            await asyncio.sleep(0)
            sys.setprofile(strike)

        gpuio.run(main())
        print("no exit")
    """
    assert run_python(program) == "clean"


@pytest.mark.parametrize(("name", "code"), [("SIGINT", "1"), ("SIGTERM", "7")])
def test_a_worker_that_is_forked_within_a_run_ends_at_its_first_signal(name, code):
    program = """
        import multiprocessing, os, signal, sys, gpuio
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))

        def work():
            sys.stderr = open(os.devnull, "w")
            signal.raise_signal(signal.Signals[sys.argv[1]])

        async def main():
            (worker := multiprocessing.get_context("fork").Process(target=work)).start()
            worker.join()
            print(worker.exitcode)

        gpuio.run(main())
    """
    assert run_python(program, name, PYTHONWARNINGS="ignore") == code


def test_ctrl_c_cancels_the_run_of_a_worker_that_was_forked_within_a_run():
    program = """
        import asyncio, multiprocessing, signal, gpuio

        async def job():
            signal.raise_signal(signal.SIGINT)
            try:
                await asyncio.sleep(20)
            except asyncio.CancelledError:
                print("cancelled")

        def work():
            for _ in range(2):
                gpuio.run(job())

        async def main():
            (worker := multiprocessing.get_context("fork").Process(target=work)).start()
            worker.join()

        gpuio.run(main())
    """
    assert run_python(program, PYTHONWARNINGS="ignore").split() == ["cancelled"] * 2
