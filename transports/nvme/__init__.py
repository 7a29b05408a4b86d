"""The transports of whole drives, which have no file system.

The registry offers an nvme:// source to three transports in turn, and the first that `accepts` it
gets it:

1. `spdk.SpdkTransport` takes a source with the option `driver`.
2. `BlockDeviceTransport` takes a drive in /dev, and any source with the option `write`.
3. The local transport takes the rest, which are files.

The first two differ only in how they open a drive. The native engine moves the bytes, as its
csrc/drive.h explains. This package may import `posix`, the native engine, the transport protocol
and the layers below them, but no other transport.

- _transport.py     the base class of both transports
- _drive.py         an open drive
- _block_device.py  the transport of the kernel's devices, and the opening of a block device
- _passthrough.py   the opening of /dev/ng*, which takes NVMe commands
- _write_lock.py    exclusive write access, which is refused while a drive is in use
- spdk/             the transport of SPDK's driver in user space
"""

from gpuio.transports.nvme._block_device import BlockDeviceTransport
from gpuio.transports.nvme._drive import Drive
from gpuio.transports.nvme._transport import DriveTransport

__all__ = ["BlockDeviceTransport", "Drive", "DriveTransport"]
