"""A forked child's use of the contexts that it inherits."""

import pytest

from tests.support import run_python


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
            if "kvikio" in sys.modules:  # KvikIO's own exit handlers fail in a child.
                handle.close(), ctx.close(), os._exit(0)
            sys.exit()  # This leaves the `with` blocks of the handle and the context.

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


def test_a_part_of_a_save_that_was_made_before_a_fork_raises_in_the_child():
    program = """
        import os, signal, numpy, gpuio
        from gpuio.transports import registry
        from tests import manual
        registry.BUILT_IN["manual"] = "tests.manual:ManualTransport"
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


def test_a_context_is_marked_as_the_parent_s_before_a_child_drops_what_it_has_inherited():
    """Otherwise the finalizer of an array of the C API would wake the parent's event loop."""
    program = """
        import os, gpuio
        from gpuio._runtime.fork import after_fork
        with gpuio.Context() as ctx:
            core = ctx._dispatcher
            after_fork(lambda: os._exit(core.is_inherited))
            print(os.waitstatus_to_exitcode(os.waitpid(os.fork(), 0)[1]))
    """
    assert run_python(program, PYTHONWARNINGS="ignore") == "1"
