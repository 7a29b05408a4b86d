"""Cached reads on tmpfs and overlayfs, which refuse RWF_NOWAIT."""

import contextlib
import mmap
import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import gpuio
from gpuio.transports.engine import _engine
from gpuio.transports.posix import MountTable
from tests.gpu import GpuArray, fetch
from tests.support import KiB, MiB, blank, evict, noise, run_python, same
from tests.system.conftest import system
from tests.transports.local.seccomp import CACHESTAT, REFUSE_SYSCALLS

pytestmark = pytest.mark.system

MADV_PAGEOUT = 21
PAGE = 4 * KiB


@pytest.fixture
def overlay(tmp_path, mount, path):
    """A file that holds `content`, in the lower layer of an overlay."""
    layers = {name: tmp_path / name for name in ("lowerdir", "upperdir", "workdir")}
    for folder in layers.values():
        folder.mkdir()
    with open(shutil.copy(path, layers["lowerdir"] / "x")) as lower:
        os.fsync(lower)  # Only clean pages can be evicted.
    options = ",".join(f"{name}={folder}" for name, folder in layers.items())
    return mount("-t", "overlay", "-o", options, "overlay") / "x"


@pytest.fixture
def tmpfs(mount, path):
    return Path(shutil.copy(path, mount("-t", "tmpfs", "tmpfs") / "x"))


@pytest.fixture(params=["tmpfs", "overlay"])
def file(request):
    return request.getfixturevalue(request.param)


def open_native(path):
    return contextlib.closing(_engine.open(os.fsencode(path), os.O_RDONLY, 0, False))


def reads_without_blocking(native, offset=0):
    out = blank(PAGE)
    done = native.read_cached(out.ctypes.data, out.size, offset)
    assert done == native.is_cached(offset, out.size)
    return done


@pytest.mark.parametrize(("put", "hits"), [(np.asarray, 2), (GpuArray, 0)], ids=["host", "gpu"])
async def test_a_cached_read_needs_no_worker_and_counts_as_a_hit(file, content, put, hits):
    """Only a read into host memory is a hit. One into a GPU takes its turn in the queue."""
    out = put(blank(PAGE))
    async with gpuio.Context(engine="native") as ctx, ctx.open(file) as handle:
        await handle.read(out, 77)
        assert same(fetch(out), content[77:][:PAGE])
        await ctx.read(file, out, MiB)
        assert same(fetch(out), content[MiB:][:PAGE])
        assert ctx.stats()["cache"]["hits"] == hits
    assert str(file) not in Path("/proc/self/maps").read_text()


async def test_a_read_past_the_end_is_short(ctx, file, content):
    async with ctx.open(file) as handle:
        with pytest.raises(gpuio.ShortReadError):
            await handle.read(blank(PAGE), content.size - 1)


def test_a_file_that_grows_while_it_is_open_is_cached_to_its_new_end(file, content):
    with open_native(file) as native:
        assert reads_without_blocking(native)
        with file.open("ab") as appending:
            appending.write(bytes(4 * MiB))
        assert reads_without_blocking(native, content.size + 3 * MiB)


async def test_a_cold_page_of_an_overlay_is_left_to_a_worker(ctx, overlay, content):
    async with ctx.open(overlay) as handle:
        evict(overlay)
        await handle.read(out := blank(PAGE))
    assert same(out, content[:PAGE])
    assert ctx.stats()["cache"]["hits"] == 0


@pytest.mark.parametrize("shards", [1, 600], ids=["kept open", "opened for each read"])
def test_an_array_leaves_a_cold_row_of_an_overlay_to_a_worker(overlay, content, shards):
    time.sleep(0.03)  # The file's timestamps are then old enough to show any change.
    with gpuio.Context(device="cpu") as ctx, ctx.array([overlay] * shards) as data:
        firsts = list(range(0, len(data), content.size))
        assert data.__getitems__(firsts) == [content[0]] * shards
        assert ctx.stats()["cache"]["misses"] == 0
        evict(overlay)
        assert data[-1] == content[-1]
        assert ctx.stats()["cache"]["misses"] == 1


def test_after_a_copy_up_it_is_the_upper_layer_that_is_checked(overlay):
    with open_native(overlay) as native:
        assert reads_without_blocking(native)
        with overlay.open("r+b") as writing:
            writing.write(b"new")
        evict(overlay)  # This leaves the lower layer's pages in the cache.
        assert not reads_without_blocking(native)
        overlay.read_bytes()
        assert reads_without_blocking(native)


async def test_after_a_copy_up_scattered_rows_have_the_new_bytes(ctx, overlay, content):
    rows, offsets = blank(2000, 8), np.arange(2000) * 1000
    async with ctx.open(overlay) as handle:
        await handle.read_many(rows, offsets)
        with overlay.open("r+b") as writing:
            writing.write(new := noise(content.size, 1))
        await handle.read_many(rows, offsets)
    assert same(rows, new[offsets[:, None] + np.arange(8)])


def test_a_swapped_page_of_tmpfs_is_left_to_a_worker(tmpfs, tmp_path):
    swap = tmp_path / "swap"
    swap.write_bytes(bytes(16 * MiB))
    swap.chmod(0o600)
    system("mkswap", swap)
    system("swapon", swap)
    try:
        with tmpfs.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as pages:
            pages.read()
            pages.madvise(MADV_PAGEOUT)
        with open_native(tmpfs) as native:
            assert not reads_without_blocking(native, MiB)
            tmpfs.read_bytes()
            assert reads_without_blocking(native, MiB)
    finally:
        subprocess.run(["swapoff", swap], check=True)


PRINT_IS_CACHED = """
    import os, sys
    from gpuio.transports.engine import _engine
    native = _engine.open(os.fsencode(sys.argv[1]), os.O_RDONLY, 0, False)
    if os.getenv("AS_NOBODY"):
        os.setuid(65534)
    print(native.is_cached(0, 4096))
"""


def test_tmpfs_counts_as_cached_without_cachestat(tmpfs):
    assert run_python(REFUSE_SYSCALLS + PRINT_IS_CACHED, tmpfs, CACHESTAT) == "True"


def test_a_cold_page_is_not_taken_for_cached_where_the_kernel_hides_the_answer(overlay):
    """For a file that the caller neither owns nor may write, mincore calls every page cached."""
    evict(overlay)
    assert run_python(PRINT_IS_CACHED, overlay, AS_NOBODY="yes") == "False"


@pytest.mark.parametrize(("kind", "is_local"), [("tmpfs", True), ("ramfs", False)])
def test_the_mount_table_and_an_open_file_agree_on_what_is_local(mount, kind, is_local):
    (path := mount("-t", kind, kind) / "x").touch()
    mounts = MountTable()
    with open_native(path) as native:
        assert native.local == mounts.is_local(mounts.point_of(str(path))) == is_local
