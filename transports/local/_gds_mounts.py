"""The mounts on which cuFile can do DMA. The route and `gpuio doctor` both go by this.

On other mounts cuFile may accept a file all the same, and then copy it through the host in its
compatibility mode. No call of cuFile's tells that it does.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple

ON_DRIVES = ("ext4", "xfs")
NFS = ("nfs", "nfs4")
DISTRIBUTED = ("lustre", "wekafs", "gpfs", "beegfs", "scatefs", "panfs", "virtiofs", "yrfs")
NEVER = ("tmpfs", "devtmpfs", "ramfs", "overlay", "squashfs", "zfs", "btrfs")

MOVE_THE_DATA = "keep the data on ext4 or XFS on NVMe, or on a file system over RDMA"


class Obstacle(NamedTuple):
    what: str
    fix: str


def obstacle(kind: str, options: Sequence[str]) -> Obstacle | None:
    """What rules out DMA on a mount, given its kind and options from the mount table."""
    if kind in NFS and not any(option.startswith("proto=rdma") for option in options):
        return Obstacle("this NFS mount does not use RDMA", "mount it with proto=rdma,port=20049")
    if kind in ON_DRIVES + NFS + DISTRIBUTED:
        return None
    # This is cuFile's switch for a vendor's file system that it does not know by name.
    is_experimental = os.environ.get("CUFILE_EXPERIMENTAL_FS", "").lower() in ("1", "true")
    if is_experimental and kind not in NEVER:
        return None
    return Obstacle(f"cuFile does not support {kind} for DMA", MOVE_THE_DATA)
