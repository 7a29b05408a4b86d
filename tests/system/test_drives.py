"""Raw block devices: loop devices that the tests make, which enforce their sectors."""

import contextlib
import errno
import json
import os
import subprocess
import types
from pathlib import Path

import numpy as np
import pytest

import gpuio
from gpuio.cli import main
from gpuio.transports.nvme import _write_lock
from tests import gpu
from tests.drives import (
    DISK_BYTES,
    Disk,
    DriveBehaviour,
    DriveConformance,
    KernelsOnADrive,
    raised_by,
)
from tests.support import MiB, blank, noise, run_python, same
from tests.system.conftest import system
from tests.transports.local.seccomp import IO_URING_SETUP, REFUSE_SYSCALLS

pytestmark = pytest.mark.system


@pytest.fixture
def make_disk(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def make(sector_bytes=512, *options, nbytes=DISK_BYTES):
            image = tmp_path_factory.mktemp("disk") / "image"
            system("truncate", f"--size={nbytes}", image)
            device = system("losetup", "--find", "--show", "-b", sector_bytes, *options, image)
            stack.callback(image.unlink)
            stack.callback(subprocess.run, ["losetup", "--detach", device], check=True)
            return Disk(f"nvme://{device}", image, sector_bytes, "io_uring")

        yield make


@pytest.fixture(params=[512, 4096])
def disks(request, make_disk):
    return [make_disk(request.param), make_disk(request.param)]


def device_path(disk):
    return disk.uri.removeprefix("nvme://")


class TestConformance(DriveConformance):
    @pytest.fixture(params=[np.array, gpu.GpuArray], ids=["host", "gpu"])
    def folder(self, request):
        self.to_buffer = request.param
        return "nvme:///dev/nvme900n1?write=true"


class TestBehaviour(DriveBehaviour, KernelsOnADrive):
    pass


async def test_a_mounted_device_is_read_and_not_written(ctx, loop_device, mount):
    point, uri = mount(loop_device), f"nvme://{loop_device}"
    error = await raised_by(ctx.write(f"{uri}?write=true", bytes(2000)))
    assert error.errno == errno.EBUSY and f"{loop_device} is mounted on {point}" in str(error)
    await ctx.read(uri, magic := bytearray(2), 1080)
    assert magic == b"\x53\xef" and await ctx.list(f"{uri}/") == ["lost+found"]


async def test_a_device_is_not_written_while_a_partition_is_in_use(ctx, make_disk, mount):
    disk = make_disk(512, "--partscan")
    system("addpart", device_path(disk), 1, 2048, 32768)
    system("addpart", device_path(disk), 2, 40960, 32768)
    system("mkfs.ext4", "-q", first := f"{device_path(disk)}p1")
    mount(first)
    assert f"{first} is mounted" in str(await raised_by(ctx.write(disk.writable, b"x")))
    await ctx.write(f"{disk.uri}p2?write=true", b"second", 1)
    assert disk.peek(6, 20 * MiB + 1) == b"second"


async def test_a_device_and_its_partition_are_not_written_at_once(ctx, make_disk):
    disk = make_disk(512, "--partscan")
    system("addpart", device_path(disk), 1, 2048, 32768)
    names = [device_path(disk), f"{device_path(disk)}p1"]
    for held, other in (names, names[::-1]):
        async with ctx.open(f"nvme://{held}?write=true", "r+"):
            error = await raised_by(ctx.write(f"nvme://{other}?write=true", b"x"))
        assert error.errno == errno.EBUSY
        assert error.strerror.endswith(f"this process has {held} open for writing")


async def test_only_the_first_of_many_refusals_waits(ctx, make_disk, monkeypatch):
    disk, pauses = make_disk(), []
    monkeypatch.setattr(_write_lock, "time", types.SimpleNamespace(sleep=pauses.append))
    await ctx.write(disk.writable, b"x")
    with open(os.open(device_path(disk), os.O_RDONLY | os.O_EXCL), "rb"):
        pauses.clear()
        for _ in range(3):
            assert (await raised_by(ctx.write(disk.writable, b"x"))).errno == errno.EBUSY
    assert (
        len(pauses) == _write_lock.LOCK_ATTEMPTS - 1 and await ctx.write(disk.writable, b"x") == 1
    )


async def test_a_writer_shuts_out_other_programs_until_it_closes(ctx, make_disk):
    disk = make_disk()
    program = """
        import sys, gpuio
        with gpuio.Context() as ctx:
            try:
                print(ctx.write(sys.argv[1], b"x"))
            except OSError as error:
                print(error.strerror)
    """
    async with ctx.open(disk.writable, "r+"):
        await ctx.write(disk.writable, b"ours")
        assert "another program has it" in run_python(program, disk.writable)
        assert subprocess.run(
            ["mkfs.ext4", "-q", device_path(disk)], capture_output=True
        ).returncode
    assert run_python(program, disk.writable) == "1" and disk.peek(4) == b"xurs"


def test_a_forked_child_neither_shares_its_parent_s_write_lock_nor_keeps_it(make_disk):
    program = """
        import os, sys, gpuio
        def attempt():
            with gpuio.Context() as ctx:
                try:
                    print(ctx.write(sys.argv[1], b"x"), flush=True)
                except OSError as error:
                    print(-error.errno, flush=True)
        (from_child, to_parent), (from_parent, to_child) = os.pipe(), os.pipe()
        with gpuio.Context() as ctx, ctx.open(sys.argv[1], "r+"):
            if not os.fork():
                attempt(), os.write(to_parent, b"."), os.read(from_parent, 1), os._exit(0)
            os.read(from_child, 1)
        attempt(), os.write(to_child, b"."), os.wait()
    """
    said = run_python(program, make_disk().writable, PYTHONWARNINGS="ignore")
    assert said.split() == [str(-errno.EBUSY), "1"]


async def test_a_read_only_device_says_so(ctx, make_disk):
    assert (await raised_by(ctx.write(make_disk(512, "-r").writable, b"x"))).errno == errno.EROFS


async def test_a_last_sector_that_fills_no_page_is_served(ctx, make_disk):
    disk, content = make_disk(nbytes=4096 + 512), noise(4096 + 512)
    await ctx.write(disk.writable, content)
    assert await ctx.read(disk.uri, out := blank(8192), partial=True) == content.size
    assert same(out, bytes(content) + b"\xee" * 3584)


async def test_a_gpu_s_route_says_why_it_is_staged(ctx, make_disk):
    disk, out = make_disk(), gpu.GpuArray(blank(10))
    with pytest.raises(gpuio.UnavailableError, match="GDS only for files"):
        await ctx.read(f"{disk.uri}?fallback=false", out)
    async with gpuio.Context(engine="native") as native:
        assert await native.read(f"{disk.uri}?fallback=false", out) == 10


def test_without_io_uring_threads_do_it_and_the_route_says_why(make_disk):
    program = """
    with gpuio.Context() as ctx:
        request = ctx.write(sys.argv[1], b"abc" * 1000, 511, wait=False)
    print(request.route.path, request.route.reason)
    """
    said = run_python(REFUSE_SYSCALLS + program, (disk := make_disk()).writable, IO_URING_SETUP)
    assert said.startswith("direct-threads io_uring is refused")
    assert disk.peek(3002, 510) == b"\0" + b"abc" * 1000 + b"\0"


async def test_a_server_exports_no_device_that_lies_in_its_root(ctx, server, make_disk, tmp_path):
    os.mknod(tmp_path / "disk", 0o60600, os.stat(device_path(make_disk())).st_rdev)
    assert (await raised_by(ctx.read(f"{server.url}/disk", blank(1)))).errno == errno.ESPIPE


def test_the_doctor_reads_it_and_a_check_overwrites_only_when_told_to(make_disk, capsys):
    disk = make_disk()
    assert main(["doctor", disk.uri, "--json", "--device=cpu"]) == 0
    routes = json.loads(capsys.readouterr().out)["routes"]
    assert [(route["path"], route["intact"]) for route in routes] == [("io_uring", True)]
    check = ["check", "-s", "1", "--device=cpu", "-f"]
    assert main([*check, disk.writable]) == main([*check, disk.uri, "--overwrite"]) == 1
    assert not any(disk.peek(4096))
    assert main([*check, disk.writable, "--overwrite"]) == 0 and any(disk.peek(4096))


def test_the_benchmark_makes_a_device_of_its_own_and_removes_it(tmp_path, capsys):
    system("fio", "--version")
    assert main(["bench", "raw-device", "--size=16MiB", "--runs=1", "--dir", str(tmp_path)]) == 0
    assert "gpuio / fio" in capsys.readouterr().out
    backing = Path("/sys/block").glob("loop*/loop/backing_file")
    assert not [file for file in backing if str(tmp_path) in file.read_text()]


async def test_a_device_ends_with_its_last_whole_sector(ctx, make_disk):
    disk = make_disk(4096, nbytes=MiB + 1024)
    assert (await ctx.stat(disk.uri)).size == MiB
    assert await ctx.read(disk.uri, blank(2 * MiB), partial=True) == MiB


async def test_a_checkpoint_that_does_not_fit_leaves_the_old_one(ctx, make_disk):
    disk = make_disk(nbytes=MiB)
    await ctx.save(disk.writable, {"x": noise(1000)})
    with pytest.raises(OSError):
        await ctx.save(disk.writable, {"x": blank(2 * MiB)})
    assert same((await ctx.load(disk.uri, device="cpu"))["x"], noise(1000))
