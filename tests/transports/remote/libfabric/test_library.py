"""What loading libfabric does to a process, and which way a request then takes."""

import asyncio
import time
from pathlib import Path

import pytest

import gpuio
from tests import fabric, gpu
from tests.remote import ServerProcess
from tests.support import KiB, MiB, blank, run_python, same

pytestmark = fabric.NEEDED

TRY_TO_READ = """
    import sys, gpuio
    with gpuio.Context() as ctx:
        try:
            ctx.read(sys.argv[1], bytearray(9))
        except gpuio.UnavailableError as error:
            print(error)
"""


@pytest.fixture
def source(remote, path):
    return f"{remote}/{path.name}?via=libfabric"


@pytest.fixture(params=["library", "provider"])
def lack(request, tmp_path):
    """Give an environment that lacks the library or the provider, and the expected message."""
    if request.param == "provider":
        return {"FI_PROVIDER": "udp"}, "no tcp provider for 127.0.0.1: unset FI_PROVIDER"
    (tmp_path / "libfabric.so.1").touch()
    return {"LD_LIBRARY_PATH": str(tmp_path)}, "add your cluster's own to LD_LIBRARY_PATH"


def test_what_is_missing_here_is_named(source, lack):
    assert lack[1] in run_python(TRY_TO_READ, source, **lack[0])


async def test_what_is_missing_on_the_server_is_named(ctx, path, lack):
    with ServerProcess(path.parent, **lack[0]) as server:
        with pytest.raises(gpuio.UnavailableError, match=f"on the server.*{lack[1]}"):
            await ctx.read(f"{server.url}/{path.name}?via=libfabric", blank(9))
        assert await ctx.read(f"{server.url}/{path.name}", blank(9)) == 9


async def test_the_route_names_the_provider_and_says_that_it_stages(ctx, source, content):
    await (request := ctx.read(source, blank(9)))
    assert request.route == ("rdma", "libfabric", "tcp", None)
    await (request := ctx.read(source, out := gpu.GpuArray(blank(MiB))))
    assert request.route == ("rdma", "libfabric", "tcp+staged", None)
    await (request := ctx.read(f"{source}&use_gdr=true", out, 1))
    assert "GPUDirect RDMA is not used: libfabric's tcp provider" in request.route.reason
    with pytest.raises(gpuio.UnavailableError, match="cannot reach GPU memory"):
        await ctx.read(f"{source}&use_gdr=true&fallback=false", out)
    assert same(out.get(), content[1:][:MiB])


async def test_a_server_on_ipv6_is_reached(ctx, path):
    try:
        server = await gpuio.serve(ctx, path.parent, host="::1")
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    async with server:
        assert await ctx.read(f"{server.url}/{path.name}?{fabric.ONLY}", blank(MiB)) == MiB


def test_it_changes_no_signal_s_handler_and_no_variable(source):
    program = """
        import ctypes, signal, subprocess, sys, gpuio

        def state():
            handlers = [(ctypes.c_void_p * 32)() for _ in signal.Signals]
            for number, handler in zip(signal.Signals, handlers):
                ctypes.CDLL(None).sigaction(number, None, handler)
            return [each[0] for each in handlers], sorted(subprocess.getoutput("env").split())

        before = state()
        with gpuio.Context() as ctx:
            ctx.read(sys.argv[1], bytearray(1 << 20))
            print(state() == before)
    """
    assert run_python(program, source, FI_MR_CACHE_MAX_COUNT="5") == "True"


def scheduler_stats(server):
    """Return how long and how often each progress thread has run."""
    tasks = sorted(Path(f"/proc/{server.process.pid}/task").iterdir())
    ours = [task for task in tasks if (task / "comm").read_text() == "gpuio-fabric\n"]
    return [(task / "schedstat").read_text() for task in ours]


async def test_an_idle_link_is_never_woken(ctx, path):
    with ServerProcess(path.parent) as server:
        await ctx.read(f"{server.url}/{path.name}?{fabric.ONLY}", blank(9 * MiB))
        await asyncio.sleep(0.5)
        before, cpu = scheduler_stats(server), time.process_time()
        await asyncio.sleep(0.5)
        assert before and scheduler_stats(server) == before and time.process_time() - cpu < 0.05


def test_links_that_are_closed_in_mid_transfer_leave_no_memory(source):
    program = """
        import ctypes, gc, sys, time, gpuio

        class Heap(ctypes.Structure):
            _fields_ = [("counts", ctypes.c_size_t * 10)]

        (libc := ctypes.CDLL(None)).mallinfo2.restype = Heap

        def allocated_after(links):
            for turn in range(links):
                with gpuio.Context() as ctx:
                    ctx.read(sys.argv[1], out := bytearray(9 << 20))
                    requests = [ctx.read(sys.argv[1], out, wait=False) for _ in range(9)]
                    time.sleep(turn / 300)
                    for request in requests:
                        request.cancel()
            del out, request, requests
            gc.collect()
            counts = libc.mallinfo2().counts
            return counts[4] + counts[7]  # The bytes from mmap, and from the heap.

        before = allocated_after(2)
        print(allocated_after(8) - before)
    """
    assert int(run_python(program, source)) < 256 * KiB
