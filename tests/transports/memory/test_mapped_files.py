"""Exposed arrays that map a file, which another process may truncate."""

import errno
import mmap
import os
import platform

import numpy as np
import pytest

from gpuio.transports.memory._mapped_files import maps_a_file
from tests import gpu
from tests.remote import ServerProcess
from tests.support import MiB, blank, run_python, same
from tests.transports.local.seccomp import PROCESS_VM_READV, PROCESS_VM_WRITEV, REFUSE_SYSCALLS

SERVER = """
    import sys, numpy, gpuio
    with gpuio.Context() as ctx:
        ctx.expose("mem://localhost/kv", numpy.memmap(sys.argv[1], numpy.uint8, "r+"))
        with gpuio.serve(ctx, regions=["kv"], writable=True) as server:
            print(server.url, flush=True)
            sys.stdin.read()
"""


async def test_a_server_outlives_the_truncation_of_a_file_that_it_exposes(ctx, path, content, via):
    with ServerProcess(path, program=SERVER) as server:
        source = f"{server.url}/?region=kv&{via}"
        await ctx.read(source, out := blank(content.size))
        assert same(out, content)
        os.truncate(path, MiB)
        for call, nbytes in (ctx.read, 8), (ctx.read, MiB), (ctx.write, 8), (ctx.write, MiB):
            with pytest.raises(OSError) as raised:
                await call(source, blank(nbytes), 2 * MiB)
            assert raised.value.errno == errno.ESTALE
        with pytest.raises(OSError, match="maps a file that has been truncated"):
            await ctx.save(source, {"x": blank(2 * MiB)})
        await ctx.write(source, content[:MiB], 0)
        await ctx.read(source, out := blank(MiB))
        assert same(out, content[:MiB]) and same(path.read_bytes(), out)


@pytest.mark.parametrize("put", [np.array, gpu.GpuArray], ids=["host", "gpu"])
async def test_a_mapped_file_is_read_written_and_saved_to(ctx, shm, path, content, put):
    ctx.expose(region := "mem://localhost/kv", np.memmap(path, np.uint8, "r+"))
    await ctx.read_many(region, rows := put(blank(3, 100)), [5, MiB, 300])
    assert same(gpu.fetch(rows)[1], content[MiB : MiB + 100])
    await ctx.write(region, put(content[::-1].copy()), 0)
    assert same(path.read_bytes(), content[::-1].copy())
    await ctx.save(region, {"x": content[:-4096]})
    await ctx.load(region, into={"x": (out := blank(content.size - 4096))})
    assert same(out, content[:-4096])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="uses x86-64's call numbers")
def test_a_truncation_is_an_error_where_the_kernel_refuses_its_quickest_copy(path):
    program = """
    mapped, out = numpy.memmap(sys.argv[1], numpy.uint8, "r+"), numpy.zeros(1 << 20, numpy.uint8)
    with gpuio.Context() as ctx:
        ctx.expose(region := f"mem://localhost/kv-{os.getpid()}", mapped)
        ctx.read(region, out, 7)
        assert (out == mapped[7:][: out.size]).all()
        os.truncate(sys.argv[1], 4096)
        for call in ctx.read, ctx.write:
            try:
                call(region, out, 0)
            except OSError as error:
                print(error.errno)
    """
    said = run_python(REFUSE_SYSCALLS + program, path, PROCESS_VM_READV, PROCESS_VM_WRITEV)
    assert said.split() == [str(errno.ESTALE)] * 2


def test_only_a_mapping_of_a_file_takes_the_slower_copies(path):
    shared = np.frombuffer(mmap.mmap(-1, MiB), np.uint8)
    arrays = [np.memmap(path, mode="r")[-1:], np.memmap(path, mode="c"), blank(MiB), shared]
    found = [maps_a_file(array.ctypes.data, array.size) for array in arrays]
    assert found == [True, True, False, False]
