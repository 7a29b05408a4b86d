"""The names of drives in /dev."""

import os

from gpuio.transports.posix import device_at


def test_udev_s_links_lead_to_their_drives_and_other_names_are_files(shm):
    shm.mkdir(exist_ok=True)
    (link := shm / "by-id").symlink_to(os.path.relpath("/dev/nvme900n1p2", shm))
    assert device_at(str(link)) == "/dev/nvme900n1p2"
    for path in (str(shm), "/dev/shm", "/dev/nvme900n1/", "/dev/nvme900n1/.", "/dev/nvme900n1/x"):
        assert device_at(path) is None
