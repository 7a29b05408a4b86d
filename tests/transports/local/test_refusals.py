"""The native engine where the kernel refuses its fastest system calls."""

import platform

import pytest

from tests.support import run_python
from tests.transports.local.seccomp import (
    CACHESTAT,
    IO_URING_SETUP,
    OPENAT2,
    PROCESS_VM_WRITEV,
    REFUSE_SYSCALLS,
)

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="uses x86-64's call numbers")

PROGRAM = """
    path = sys.argv[1]
    data = numpy.fromfile(path, numpy.uint8)
    out, rows = numpy.zeros_like(data), numpy.zeros((2000, 9), numpy.uint8)
    offsets = numpy.arange(2000) * 4001
    with gpuio.Context() as ctx:
        ctx.write("nvme://" + path, data[77:], 77)
        request = ctx.read("nvme://" + path, out[5:], 5, wait=False)
        ctx.read(path, out[:5])
        ctx.read_many(path, rows, offsets)
        try:
            ctx.read(f"nvme://{path}?fallback=false", bytearray(1))
        except gpuio.UnavailableError:
            print("raised")
    assert (out == data).all() and (rows == data[offsets[:, None] + numpy.arange(9)]).all()
    print(request.route.path, request.route.reason)
"""


def test_without_io_uring_threads_do_direct_io_and_the_route_says_why(path):
    assert run_python(REFUSE_SYSCALLS + PROGRAM, path, IO_URING_SETUP).splitlines() == [
        "raised",
        "direct-threads io_uring is refused (Operation not permitted)",
    ]


def test_the_bytes_are_right_without_the_newer_system_calls(path):
    assert run_python(REFUSE_SYSCALLS + PROGRAM, path, PROCESS_VM_WRITEV, OPENAT2, CACHESTAT)


def test_a_tiny_memlock_limit_is_named_when_io_uring_finds_no_memory(path):
    said = run_python(REFUSE_SYSCALLS + PROGRAM, path, IO_URING_SETUP, MEMLOCK="tiny")
    assert said.endswith("memory), and the memlock limit is just 4 KiB: see ulimit -l")


def test_with_no_lockable_memory_the_bytes_arrive_and_any_slower_path_is_explained(path):
    program = """
        import ctypes, resource, struct, sys, numpy, gpuio
        from tests import gpu
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
        header = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))
        assert ctypes.CDLL(None).capset(header, bytes(24)) == 0  # This drops root's CAP_IPC_LOCK.
        if not gpu.IS_REAL:
            gpu.cuda_controls.refuse_pinning = 1

        data = numpy.fromfile(sys.argv[1], numpy.uint8)
        with gpuio.Context(engine="native") as ctx:
            for out in (numpy.zeros_like(data), gpu.GpuArray(data[::-1])):
                request = ctx.read("nvme://" + sys.argv[1], out, wait=False)
                request.result()
                assert (gpu.fetch(out) == data).all()
                route = request.route
                assert route[2:] == ("io_uring", None) or "limit is just 0 KiB" in route.reason
        print(gpu.IS_REAL or "refuses to pin" in route.reason)
    """
    assert run_python(program, path) == "True"
