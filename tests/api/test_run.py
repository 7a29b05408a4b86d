"""`gpuio.run`, and the signals that arrive within it."""

import asyncio

import pytest

import gpuio
from tests.support import run_python


def test_run_uses_uvloop():
    async def main():
        return type(asyncio.get_running_loop()).__module__

    assert gpuio.run(main()) == "uvloop"


def test_ctrl_c_stops_run_and_cancels_its_requests():
    program = """
        import asyncio, signal, gpuio
        from gpuio.transports import registry
        from tests import manual
        registry.BUILT_IN["manual"] = "tests.manual:ManualTransport"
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


def test_ctrl_c_again_and_again_never_tears_a_request_from_its_buffer(path):
    program = """
        import asyncio, gc, random, signal, sys, numpy, gpuio
        gc.disable()
        path, rng = sys.argv[1], random.Random(0)
        data = numpy.fromfile(path, numpy.uint8)
        out, ctx = numpy.zeros_like(data), gpuio.Context()
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))

        async def main():
            signal.raise_signal(signal.SIGINT)
            try:
                await asyncio.sleep(9)
            except asyncio.CancelledError:  # The first Ctrl-C is ignored.
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))
            for _ in range(100_000):
                await ctx.read(path, out[: rng.choice([100, 100_000])])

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


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_as_the_loop_starts_or_stops_still_ends_the_run_as_it_should(name):
    """The signal is sent in turn at each of the few dozen calls that uvloop makes then."""
    program = """
        import asyncio, itertools, signal, sys, gpuio
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))

        async def main():
            loops.append(asyncio.get_running_loop())

        def send_signal(frame, event, _):
            is_between = loops and loops[0].is_running() and not asyncio._get_running_loop()
            if event == "call" and is_between and next(calls) == moment:
                signal.raise_signal(signal.Signals[sys.argv[1]])

        ends = set()
        for moment in itertools.count():
            loops, calls = [], itertools.count()
            sys.setprofile(send_signal)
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

        def send_signal(frame, event, _):
            if event == "call" and not asyncio._get_running_loop():
                sys.setprofile(None)
                signal.raise_signal(signal.SIGTERM)

        async def main():
            asyncio.create_task(left_over())
            await asyncio.sleep(0)
            sys.setprofile(send_signal)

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
