"""The mounts on which cuFile can do DMA. The router and `gpuio doctor` both use this.

On other mounts cuFile may accept a file all the same, and then copy it through the host in its
compatibility mode. cuFile has no call that reveals this.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple

DISK_FILE_SYSTEMS = ("ext4", "xfs")
NFS_FILE_SYSTEMS = ("nfs", "nfs4")
DISTRIBUTED_FILE_SYSTEMS = (
    "lustre",
    "wekafs",
    "gpfs",
    "beegfs",
    "scatefs",
    "panfs",
    "virtiofs",
    "yrfs",
)
FILE_SYSTEMS_WITHOUT_DMA = ("tmpfs", "devtmpfs", "ramfs", "overlay", "squashfs", "zfs", "btrfs")

GDS_STORAGE_ADVICE = "keep the data on ext4 or XFS on NVMe, or on a file system over RDMA"


class GdsObstacle(NamedTuple):
    """Why GDS cannot work, and what the user can do about it."""

    what: str
    fix: str


def gds_obstacle(fs_type: str, options: Sequence[str]) -> GdsObstacle | None:
    """Return what rules out DMA on a mount with this entry in the mount table, or None."""
    uses_rdma = any(option.startswith("proto=rdma") for option in options)
    if fs_type in NFS_FILE_SYSTEMS and not uses_rdma:
        fix = "mount it with proto=rdma,port=20049"
        return GdsObstacle("this NFS mount does not use RDMA", fix)
    if fs_type in DISK_FILE_SYSTEMS + NFS_FILE_SYSTEMS + DISTRIBUTED_FILE_SYSTEMS:
        return None
    # This is cuFile's switch for a vendor's file system that it does not know by name.
    is_experimental = os.environ.get("CUFILE_EXPERIMENTAL_FS", "").lower() in ("1", "true")
    if is_experimental and fs_type not in FILE_SYSTEMS_WITHOUT_DMA:
        return None
    return GdsObstacle(f"cuFile does not support {fs_type} for DMA", GDS_STORAGE_ADVICE)
