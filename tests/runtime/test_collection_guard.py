"""A collection on gpuio's thread does not wait for h5py's lock."""

import pytest

from tests.support import run_python

pytest.importorskip("h5py")
pytestmark = pytest.mark.frameworks


def test_h5py_reads_while_the_context_s_thread_collects_its_objects(tmp_path):
    program = """
        import gc, sys, weakref, h5py, numpy as np, gpuio

        with h5py.File(sys.argv[1], "w") as file:
            file["x"] = np.ones(8 << 20, "u1")
        gc.disable()
        with gpuio.Context() as ctx, gpuio.open_file(sys.argv[1], context=ctx) as file:
            with h5py.File(file) as opened:
                cycle = [opened["x"]]
                cycle.append(cycle)
                garbage = weakref.ref(cycle[0])
                del cycle

                def under_the_lock(name):
                    ctx._dispatcher.loop.call_soon_threadsafe(gc.collect)
                    print(opened[name][:].sum())

                opened.visit(under_the_lock)
                gc.collect()
                print(garbage())
    """
    assert run_python(program, tmp_path / "a.h5", seconds=15).split() == [str(8 << 20), "None"]


def test_no_other_thread_gets_a_turn_while_its_objects_are_kept():
    program = """
        import gc, sys, threading, h5py
        from gpuio._runtime import collection_guard as guard

        def collect():  # A thread can lose the GIL as it enters a function.
            sys.setprofile(lambda _, event, __: event == "call" and print(bool(guard._kept)))
            gc.collect()
            sys.setprofile(None)

        gc.disable()
        guard.protect(collect)
        threading.Thread(target=collect, name="gpuio-loop").start()
    """
    assert set(run_python(program).split()) == {"False"}
