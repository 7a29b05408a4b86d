"""Raw namespaces of QEMU's controller, through the block layer and past it."""

import asyncio
import ctypes
import errno
import mmap
import os
import subprocess
from pathlib import Path

import pytest

from tests.drives import Disk, DriveBehaviour, DriveConformance, raised_by
from tests.gpu import GpuArray
from tests.support import KiB, MiB, blank, noise, run_python, same
from tests.transports.local.seccomp import IO_URING_SETUP, REFUSE_SYSCALLS

PATHS = {"nvme": "io_uring", "ng": "passthrough"}
NAMESPACES = {512: (1, 2), 4096: (3, 4)}
BAD, WITH_METADATA = 5, 6
MEMFD_SECRET = 447

both_drivers = pytest.mark.parametrize("kind", PATHS)


def disk_of(kind, nsid, sector_bytes=512):
    assert Path("/sys/class/nvme/nvme0/serial").read_text().strip() == "gpuio-test"
    # The kernel numbers namespaces as it finds them.
    names = (
        x.parent.name for x in Path("/sys/block").glob("nvme*/nsid") if int(x.read_text()) == nsid
    )
    name = next(names)
    return Disk(
        f"nvme:///dev/{name.replace('nvme', kind)}", f"/dev/{name}", sector_bytes, PATHS[kind]
    )


@pytest.fixture(params=[(kind, size) for kind in PATHS for size in NAMESPACES], ids=str)
def disks(request):
    kind, sector_bytes = request.param
    return [disk_of(kind, nsid, sector_bytes) for nsid in NAMESPACES[sector_bytes]]


@pytest.mark.parametrize("disks", [("ng", 512), ("ng", 4096)], indirect=True, ids=str)
class TestConformance(DriveConformance):
    @pytest.fixture
    def folder(self, disks):
        if disks[0].sector_bytes == 4096:
            self.to_buffer = GpuArray
        return "nvme:///dev/ng9n1?write=true"


class TestBehaviour(DriveBehaviour):
    pass


@both_drivers
async def test_a_medium_error_is_that_request_s_alone(ctx, kind):
    disk, bad = disk_of(kind, BAD), 20 * MiB
    async with ctx.open(disk.writable, "r+") as handle:
        before, after = blank(700), blank(700)
        results = await asyncio.gather(
            handle.read(before, bad - 700),
            handle.read(blank(1), bad + 511),
            handle.read(blank(30 * MiB)),
            handle.write(b"part of a sector that cannot be read", bad),
            handle.read(after, bad + 512),
            return_exceptions=True,
        )
    assert results[0] == results[4] == 700 and not before.any() and not after.any()
    for error in results[1:4]:
        assert (error.errno, error.filename) == (errno.ENODATA, disk.writable)
        assert "medium error" in error.strerror


@both_drivers
async def test_a_mounted_namespace_is_not_written_and_its_files_are_reached(ctx, kind, tmp_path):
    disk = disk_of(kind, 1)
    subprocess.run(["mkfs.ext4", "-qF", disk.backing_path], check=True)
    subprocess.run(["mount", disk.backing_path, tmp_path], check=True)
    try:
        error = await raised_by(ctx.write(disk.writable, b"x"))
        assert error.errno == errno.EBUSY and f"mounted on {tmp_path}" in error.strerror
        await ctx.write(f"{disk.uri}/x", b"a file")
        assert (tmp_path / "x").read_bytes() == b"a file"
    finally:
        subprocess.run(["umount", tmp_path], check=True)


@both_drivers
async def test_memory_that_the_kernel_cannot_pin_is_served_too(ctx, kind):
    """This runs only in a guest, because IO on secret memory has crashed kernels."""
    if (fd := ctypes.CDLL(None).syscall(MEMFD_SECRET, 0)) < 0:
        pytest.skip("needs memfd_secret")
    os.ftruncate(fd, 8 * KiB)
    secret, content = mmap.mmap(fd, 8 * KiB), (disk := disk_of(kind, 2)).poke(noise(8 * KiB))
    os.close(fd)
    await ctx.read(disk.uri, secret)
    await ctx.write(disk.writable, secret, 8 * KiB)
    assert same(disk.peek(16 * KiB), content * 2)


async def test_writers_by_both_ways_lose_nothing_of_each_other_s(ctx):
    disks, data = [disk_of(kind, 3, 4096) for kind in PATHS], noise(100 * 9).reshape(100, 9)
    async with ctx.open(disks[0].writable, "r+") as one, ctx.open(disks[1].writable, "r+") as other:
        await asyncio.gather(
            *((one, other)[row % 2].write(data[row], row * 9) for row in range(100))
        )
    assert same(disks[0].peek(data.size), data)


async def test_passthrough_goes_past_the_block_layer_and_leaves_it_no_stale_page(ctx):
    disk = disk_of("ng", 2)
    disk.poke(b"old")
    with open(disk.backing_path, "rb", buffering=0) as cached:
        assert cached.read(3) == b"old"
        counts = Path("/sys/block", os.path.basename(disk.backing_path), "stat")
        before = counts.read_text()
        await ctx.write(disk.writable, b"new", durable=True)
        assert counts.read_text() == before and os.pread(cached.fileno(), 3, 0) == b"new"


async def test_passthrough_heeds_the_read_only_flag(ctx):
    disk = disk_of("ng", 2)
    subprocess.run(["blockdev", "--setro", disk.backing_path], check=True)
    try:
        assert (await raised_by(ctx.write(disk.writable, b"x"))).errno == errno.EROFS
    finally:
        subprocess.run(["blockdev", "--setrw", disk.backing_path], check=True)


async def test_sectors_with_metadata_are_left_to_the_block_layer(ctx):
    error = await raised_by(ctx.read(disk_of("ng", WITH_METADATA).uri, blank(1)))
    assert error.errno == errno.ENOTSUP and "metadata" in error.strerror
    await ctx.write((block := disk_of("nvme", WITH_METADATA)).writable, data := noise(9 * KiB), 5)
    assert same(block.peek(data.size, 5), data)


def test_without_io_uring_commands_go_by_ioctl_and_the_route_says_why():
    program = """
    with gpuio.Context() as ctx:
        request = ctx.write(sys.argv[1], b"abc" * 500_000, 511, wait=False)
    print(request.route.path, request.route.reason)
    """
    output = run_python(
        REFUSE_SYSCALLS + program, (disk := disk_of("ng", 2)).writable, IO_URING_SETUP
    )
    assert output.startswith("passthrough-threads io_uring is refused")
    assert same(disk.peek(1_500_000, 511), b"abc" * 500_000)
