"""The requests that are left when a program or a worker ends."""

import sys
import textwrap

import pytest

from tests.support import MiB, run_python


def run_as_a_script(program, folder):
    """Run a program from a file, which a worker that is not forked from it can import."""
    (script := folder / "script.py").write_text(textwrap.dedent(program))
    return run_python("import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')", script)


def test_a_background_write_is_finished_when_the_program_ends(tmp_path):
    program = """
        import sys, gpuio
        ctx = gpuio.Context(blocking=True)
        ctx.write(sys.argv[1], bytes(50 << 20), durable=True, wait=False)
        gpuio.Context(blocking=True).write(sys.argv[2], bytes(50 << 20), wait=False)
    """
    run_python(program, tmp_path / "kept", tmp_path / "dropped")
    assert [file.stat().st_size for file in tmp_path.iterdir()] == [50 * MiB] * 2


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
        atexit.register(lambda: print(device.in_flight, device.open_files))  # This runs last.
        import asyncio, threading, gpuio
        from gpuio.transports import registry
        from tests import manual
        registry.BUILT_IN["manual"] = "tests.manual:ManualTransport"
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
    assert run_as_a_script(program, tmp_path) == str(20 << 20)


def test_a_worker_ends_an_async_context_that_it_made_as_it_imported_the_main_module(tmp_path):
    program = """
        import asyncio, multiprocessing, sys, numpy, gpuio
        ctx = gpuio.Context()

        async def capture(path):
            await ctx.save(path, numpy.ones(20 << 20, numpy.uint8)).captured

        def work(path):
            asyncio.new_event_loop().run_until_complete(capture(path))

        if __name__ == "__main__":
            path = sys.argv[1] + ".npy"
            worker = multiprocessing.get_context("forkserver").Process(target=work, args=[path])
            worker.start(), worker.join()
            print(numpy.load(path).sum())
    """
    assert run_as_a_script(program, tmp_path) == str(20 << 20)


def test_at_exit_contexts_close_after_the_application_s_handlers_and_before_finalizers(tmp_path):
    program = """
        import atexit, sys, weakref, gpuio, numpy
        path, data = sys.argv[1], numpy.ones(20 << 20, numpy.uint8)
        atexit.register(lambda: ctx.save(path, data, wait=False))
        weakref.finalize(data, lambda: print(numpy.load(path).sum()))
        ctx = gpuio.Context(blocking=True)
    """
    assert run_python(program, tmp_path / "x.npy") == str(20 << 20)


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


def test_the_first_context_may_be_made_by_a_finalizer_at_the_very_end():
    program = """
        import gpuio

        class Late:
            def __del__(self, make=gpuio.Context):
                print(type(make()).__name__)

        late = Late()
    """
    assert run_python(program, seconds=20) == "Context"
