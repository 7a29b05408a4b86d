"""Raw drives with no privilege: plain files stand in for the devices, under the block driver."""

import errno
import os

import numpy as np
import pytest

from gpuio.transports import Route
from gpuio.transports.nvme import BlockDeviceTransport, Drive
from tests import gpu
from tests.drives import (
    DISK_BYTES,
    Disk,
    DriveBehaviour,
    DriveConformance,
    KernelsOnADrive,
    raised_by,
)
from tests.support import blank, run_python


@pytest.fixture(params=[512, 4096])
def disks(request, tmp_path, monkeypatch):
    def open_drive(_, source, write, cleanup):
        image = tmp_path / os.path.basename(source.path)
        cleanup.callback(os.close, fd := os.open(image, os.O_RDWR if write else os.O_RDONLY))
        route, identity = Route("nvme", "native", "io_uring"), image.stat().st_ino
        return Drive(DISK_BYTES, request.param, 64 << 10, identity, route, lambda: None, fd)

    monkeypatch.setattr(BlockDeviceTransport, "open_drive", open_drive)
    for name in (names := ["nvme900n1", "nvme900n2"]):
        with open(tmp_path / name, "wb") as file:
            file.truncate(DISK_BYTES)
    return [Disk(f"nvme:///dev/{x}", tmp_path / x, request.param, "io_uring") for x in names]


@pytest.mark.parametrize(
    ("disks", "put"), [(512, np.array), (4096, gpu.GpuArray)], indirect=["disks"]
)
class TestConformance(DriveConformance):
    @pytest.fixture
    def folder(self, put):
        self.to_buffer = put
        return "nvme:///dev/nvme900n3?write=true"


class TestBehaviour(DriveBehaviour, KernelsOnADrive):
    async def test_a_drive_that_shrinks_is_an_error_and_no_short_read(self, ctx, disk):
        os.truncate(disk.backing_path, 4096)
        assert (
            await raised_by(ctx.read(disk.uri, blank(8192), partial=True))
        ).errno == errno.ENODEV


async def test_a_file_on_a_device_takes_no_write_option(ctx):
    with pytest.raises(NotADirectoryError, match="needs no write=true"):
        await ctx.write("nvme:///dev/null/x?write=true", b"x", 0)


async def test_an_array_is_not_made_anew_on_a_drive(ctx, disks):
    with pytest.raises(OSError, match=r'open it with "r\+"'):
        await ctx.array(disks[0].writable, 4096, mode="w+")


@pytest.mark.parametrize(
    ("uri", "why"),
    [
        ("nvme:///data/x?write=true", "a file needs no write=true"),
        ("nvme://dev/nvme900n1?write=true", "as in nvme:///dev/nvme0n1"),
        ("nvme:///dev/nvme900n1?write=please", "true or false"),
        ("nvme:///dev/nvme900n1?wirte=true", "takes fallback, driver, write$"),
        ("nvme:///1?traddr=5e:00.0", "takes fallback, driver, write$"),
        ("file:///dev/nvme900n1?write=true", "unknown option 'write'"),
    ],
)
async def test_a_malformed_uri_is_refused_at_the_call(ctx, uri, why):
    with pytest.raises(ValueError, match=why):
        ctx.read(uri, blank(1))


async def test_only_a_drive_is_opened_and_none_is_made(ctx):
    assert (await raised_by(ctx.write("nvme:///dev/null?write=true", b"x"))).errno == errno.ENOTBLK
    assert (
        await raised_by(ctx.write("nvme:///dev/ng900n1?write=true", b"x"))
    ).errno == errno.ENOENT
    assert (await raised_by(ctx.write("nvme:///dev/ng900n1", b"x"))).errno == errno.EPERM
    assert not os.path.exists("/dev/ng900n1")


def test_a_file_imports_no_transport_of_drives(path):
    program = """
        import sys, gpuio
        with gpuio.Context() as ctx:
            ctx.read("nvme://" + sys.argv[1], bytearray(1))
        print([name for name in sys.modules if name.endswith((".nvme", ".spdk"))])
    """
    assert run_python(program, path) == "[]"
