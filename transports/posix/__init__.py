"""What the local and the nvme transports share: mounts, device names, and a disk's threads.

This package is no transport. It may import the native engine, the transport protocol, and the
layers below them.

- _mounts.py   the mount table
- _devices.py  the names of drives in /dev
- _workers.py  the target and the threads of one mount or drive
"""

from gpuio.transports.posix._devices import device_at, device_number
from gpuio.transports.posix._mounts import MOUNT_TABLE_TTL_S, Mount, MountTable
from gpuio.transports.posix._workers import DiskWorkers

__all__ = ["MOUNT_TABLE_TTL_S", "DiskWorkers", "Mount", "MountTable", "device_at", "device_number"]
