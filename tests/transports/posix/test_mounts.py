"""The mount table."""

import pytest

from gpuio.transports.posix import MountTable


def mount_table(tmp_path, *entries):
    """Write a table of ext4 mounts under `tmp_path`, and return its reader."""
    (tmp_path / "proc/self").mkdir(parents=True)
    table = [
        f"1 1 {number} {root} {point} rw shared:1 - ext4 {source} rw"
        for number, root, point, source in entries
    ]
    (tmp_path / "proc/self/mountinfo").write_text("\n".join(table) + "\n")
    return MountTable(tmp_path)


def test_a_path_is_on_the_deepest_mount_that_holds_it(tmp_path):
    table = mount_table(
        tmp_path, ("8:1", "/", "/", "/dev/sda1"), ("8:2", "/", r"/my\040data", "/dev/sda2")
    )
    points = [table.point_of(path) for path in ("/my data/x/y", "/my data", "/my database/x", "")]
    assert points == ["/my data", "/my data", "/", "/"]


def test_a_device_stands_for_the_place_where_it_or_its_one_partition_is_mounted(tmp_path):
    table = mount_table(
        tmp_path,
        ("259:1", "/", "/", "/dev/root"),
        ("259:2", "/sub", "/bound", "/dev/nvme1n1"),
        ("259:2", "/", "/data", "/dev/nvme1n1"),
        ("259:3", "/", "/other", "/dev/nvme1n10"),
        ("259:4", "/", "/a", "/dev/nvme2n1p1"),
        ("259:5", "/", "/b", "/dev/nvme2n1p2"),
    )
    (partition := tmp_path / "sys/class/block/nvme0n1/nvme0n1p1").mkdir(parents=True)
    (partition / "dev").write_text("259:1\n")
    for given, meant in [
        ("/dev/nvme0n1/x", "/x"),
        ("/dev/nvme1n1/x/y", "/data/x/y"),
        ("/dev/nvme2n1p2/x", "/b/x"),
        ("/dev/shm/x", "/dev/shm/x"),
    ]:
        assert table.resolve_device_path(given) == meant
    for given, why in [
        ("/dev/nvme2n1/x", "several mounts"),
        ("/dev/nvme3n1/x", "Neither /dev/nvme3n1 nor"),
    ]:
        with pytest.raises(OSError, match=why):
            table.resolve_device_path(given)
