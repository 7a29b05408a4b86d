"""What gpuio imports at its first use, beside forks and other threads."""

import numpy as np
import pytest

from tests.support import run_python

USES = {
    "gpuio.arrays.kernels._": "gpuio.arrays.kernels.KernelView",
    "gpuio.server": "gpuio.serve",
    "gpuio.server._client": "gpuio.serve(ctx, os.path.dirname(sys.argv[1])).__enter__().close()",
    "gpuio.transports.remote._session": "ctx.stat(refusing)",
    "gpuio.transports.remote": "ctx._dispatcher.resolve(refusing)",
    "gpuio.transports.nvme": "ctx._dispatcher.resolve(f'nvme://{sys.argv[1]}?write=true')",
    "importlib.metadata": "ctx.stat('unknown://x')",
    "difflib": "ctx.load(sys.argv[1], names=['b'])",
    "tqdm": "ctx.load(sys.argv[1], progress=True)",
    "ml_dtypes": "gpuio.formats.safetensors._dtype('bfloat16')",
}


@pytest.mark.parametrize("module", USES)
def test_a_fork_waits_for_a_late_import(tmp_path, module):
    """The import is slow, and the fork comes, when that module is half imported."""
    np.savez(path := tmp_path / "some.npz", a=np.ones(3))
    program = f"""
        import os, signal, socket, sys, threading, time, gpuio
        begun, ctx = threading.Event(), gpuio.Context(blocking=True, device="cpu")
        (bound := socket.socket()).bind((b"127.0.0.1", 0))
        refusing = f"rdma://127.0.0.1:{{bound.getsockname()[1]}}/x"

        def slow(event, arguments):
            if event == "exec" and not begun.is_set():
                if any(name.startswith(sys.argv[2]) for name in sys.modules.keys() - before):
                    begun.set()
                    time.sleep(0.3)

        for name in [name for name in sys.modules if name.startswith(sys.argv[2])]:
            del sys.modules[name]  # Some installations import it as Python starts.
        before = set(sys.modules)
        sys.addaudithook(slow)

        def use():
            try:
                {USES[module]}
            except (ValueError, KeyError, ConnectionRefusedError):  # Some uses end in an error.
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


@pytest.mark.parametrize("via", ["tcp", pytest.param("libfabric", marks=pytest.mark.libfabric)])
def test_no_feature_imports_without_the_lock(tmp_path, with_a_gpu, via):
    """Nor does any feature make a library import, as `np.unique` and a codec's first use would."""
    np.savez(tmp_path / "some.npz", a=np.ones(3))
    program = """
        import contextlib, sys, numpy as np, gpuio
        from gpuio._runtime import lazy_import

        class Witness:
            def find_spec(name, *_):
                is_import = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"
                if is_import and not any(x._is_owned() for x in list(lazy_import._locks.values())):
                    print(name)

        async def tour(folder, via, rows):
            async with gpuio.Context(device="cpu") as ctx:
                sys.meta_path.insert(0, Witness)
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
                    paths = {"ucx": False, "libfabric": via == "libfabric"}
                    async with gpuio.serve(ctx, folder, **paths) as server:
                        await ctx.load(f"rdma://localhost:{server.port}/some.npy?via={via}")
                trace.save(f"{folder}/trace.json")
            async with gpuio.Context(engine="kvikio") as ctx:
                await ctx.read(path, bytearray(1 << 20))
                with contextlib.suppress(gpuio.UnavailableError):  # Searching for it is enough.
                    gpuio.device._frameworks.import_framework("torch")
            print("done")

        gpuio.run(tour(*sys.argv[1:], np.ones((4096, 64), "f4")))
    """
    assert run_python(program, tmp_path, via, TQDM_DISABLE="1", **with_a_gpu) == "done"


def test_a_library_s_import_may_use_gpuio_s_late_parts_and_holds_up_no_other(tmp_path):
    """It all happens while a fork is waiting for that import."""
    (tmp_path / "plugin.py").write_text(
        "import __main__, gpuio; __main__.begun.set(); assert __main__.go.wait(20); gpuio.Server"
    )
    program = """
        import os, sys, threading, time, gpuio
        from gpuio._runtime import lazy_import
        begun, go = threading.Event(), threading.Event()
        threading.Thread(target=lazy_import.module, args=["plugin"]).start()
        assert begun.wait(20)
        threading.Timer(0.2, lambda: gpuio.serve and go.set()).start()
        if not (child := os.fork()):
            os._exit("gpuio.server" not in sys.modules)
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(program, PYTHONWARNINGS="ignore", PYTHONPATH=str(tmp_path)) == "0"


def test_threads_enter_a_package_one_at_a_time(tmp_path):
    """Python alone would let them into two of its modules at once."""
    (tmp_path / "twin").mkdir()
    for name in "ab":
        (tmp_path / f"twin/{name}.py").write_text(
            "import __main__ as m, time; m.log += '('; time.sleep(0.1); m.log += ')'"
        )
    program = """
        import concurrent.futures
        from gpuio._runtime import lazy_import
        log = ""
        list(concurrent.futures.ThreadPoolExecutor(2).map(lazy_import.module, ["twin.a", "twin.b"]))
        print(log)
    """
    assert run_python(program, PYTHONPATH=str(tmp_path)) == "()()"


@pytest.mark.parametrize("how", ["limit", "ctrl_c"])
def test_a_fork_that_gives_up_its_wait_leaves_both_sides_able_to_go_on(path, how):
    program = """
        import os, signal, sys, threading, time, gpuio
        begun, forked, parent = threading.Event(), threading.Event(), os.getpid()

        def stuck():
            with gpuio._runtime.lazy_import.importing("gpuio"):
                begun.set()
                forked.wait()

        threading.Thread(target=stuck).start()
        begun.wait()
        if sys.argv[2] == "limit":
            gpuio._runtime.lazy_import.FORK_WAITS_S = 0.05
        else:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.3, 0.5)  # The second one ends the wait.
        try:
            child = os.fork()
            signal.setitimer(signal.ITIMER_REAL, 0)
            if child and sys.argv[2] == "ctrl_c":
                time.sleep(20)
                sys.exit("the interrupt was lost")
        except KeyboardInterrupt:
            signal.setitimer(signal.ITIMER_REAL, 0)
        forked.set()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        (other := threading.Thread(target=lambda: gpuio.serve)).start()
        other.join()
        with gpuio.Context(device="cpu") as ctx:
            ctx.stat(sys.argv[1])
        print(os.wait()[1]) if os.getpid() == parent else os._exit(0)
    """
    assert run_python(program, path, how, PYTHONWARNINGS="ignore") == "0"
