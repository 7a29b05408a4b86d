"""What gpuio imports at its first use, beside forks and other threads."""

import typing

import numpy as np
import pytest

import gpuio
from tests.support import run_python

# `begun` is set, and the import dawdles, when a module whose name starts so is half imported.
SLOWED = """
        import os, signal, sys, threading, time, gpuio
        begun, ctx = threading.Event(), gpuio.Context(blocking=True, device="cpu")

        def slow(event, arguments):
            if event == "exec" and not begun.is_set():
                if any(name.startswith(sys.argv[2]) for name in sys.modules.keys() - before):
                    begun.set()
                    time.sleep(0.3)

        before = set(sys.modules)
        sys.addaudithook(slow)
"""
USES = {
    "gpuio.ondemand": "gpuio.open(sys.argv[1], device='cpu', offset=0)",
    "gpuio.pipelines": "gpuio.batches",
    "gpuio.transports.remote": "ctx._registry.resolve('rdma://localhost:1/x')",
    "gpuio.transports.raw": "ctx._registry.resolve(f'nvme://{sys.argv[1]}?write=true')",
    "importlib.metadata": "ctx.stat('unknown://x')",
    "zipfile": "ctx.load(sys.argv[1])",
    "difflib": "ctx.load(sys.argv[1], names=['b'])",
    "tqdm": "ctx.load(sys.argv[1], progress=True)",
    "ml_dtypes": "gpuio.formats.safetensors._dtype('bfloat16')",
}


@pytest.mark.parametrize("module", USES)
def test_a_fork_waits_for_a_late_import(tmp_path, module):
    np.savez(path := tmp_path / "some.npz", a=np.ones(3))
    program = f"""{SLOWED}
        def use():
            try:
                {USES[module]}
            except (ValueError, KeyError):  # some are imported only to word an error
                pass

        threading.Thread(target=use).start()
        assert begun.wait(20)
        if not (child := os.fork()):
            signal.alarm(20)
            use()
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(program, path, module, PYTHONWARNINGS="ignore", TQDM_DISABLE="1") == "0"


def test_no_feature_imports_out_of_turn(tmp_path):
    """Nor has a library do so, as `np.unique` and a codec's first use do."""
    np.savez(tmp_path / "some.npz", a=np.ones(3))
    program = """
        import sys, threading, numpy as np, gpuio

        def note(event, arguments):
            if event == "import" and threading.get_ident() not in gpuio._late._importers.values():
                print(arguments[0])

        async def tour(folder, rows):
            async with gpuio.Context(device="cpu") as ctx:
                sys.addaudithook(note)
                with ctx.trace() as trace:
                    await ctx.load(f"{folder}/some.npz", progress=True)
                    await ctx.save(f"{folder}/some.safetensors", {"a": rows, "b": rows.T})
                    await ctx.save(path := f"{folder}/some.npy", rows)
                    async with ctx.array(path, mode="r+") as array:
                        array.prefetch(0, 900)
                        await array.fetch([1, 5, 3, 3])
                        await array.store([4, 2, 4], 1)
                        async for _ in gpuio.batches(array, 256, shuffle=True, epoch=0):
                            pass
                    async for _ in ctx.stream(path):
                        pass
                    await ctx.write("mem://localhost/tour", rows)
                    await ctx.read_many(f"nvme://{path}", np.zeros((3, 8), "u1"), [9, 1, 4])
                    async with gpuio.serve(ctx, folder, ucx=False, libfabric=False) as server:
                        await ctx.load(f"rdma://localhost:{server.port}/some.safetensors")
                trace.save(f"{folder}/trace.json")
                print("done")

        gpuio.run(tour(sys.argv[1], np.ones((4096, 64), "f4")))
    """
    assert run_python(program, tmp_path, TQDM_DISABLE="1") == "done"


def test_a_library_s_import_may_use_gpuio_s_late_parts_and_holds_up_no_other(tmp_path):
    """All while a fork is waiting for it."""
    (tmp_path / "plugin.py").write_text(
        "import __main__, gpuio; __main__.begun.set(); assert __main__.go.wait(20); gpuio.Server"
    )
    program = """
        import os, sys, threading, time, gpuio
        begun, go = threading.Event(), threading.Event()
        threading.Thread(target=gpuio._late.module, args=["plugin"]).start()
        assert begun.wait(20)
        threading.Timer(0.2, lambda: gpuio.Array and go.set()).start()
        if not (child := os.fork()):
            os._exit("gpuio.server" not in sys.modules)
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(program, PYTHONWARNINGS="ignore", PYTHONPATH=str(tmp_path)) == "0"


def test_an_import_that_fails_gives_up_its_turn():
    with pytest.raises(ModuleNotFoundError):
        gpuio._late.module("no_such_library.part")
    assert "no_such_library" not in gpuio._late._importers


def test_the_calls_hints_resolve_though_their_classes_are_imported_late():
    calls = gpuio.open, gpuio.Context.array, gpuio.Context.stream
    kinds = [typing.get_type_hints(call)["return"] for call in calls]
    assert kinds == [gpuio.Array, gpuio.Array, gpuio.Stream]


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
