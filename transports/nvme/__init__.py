"""Raw namespaces: nvme:///dev/nvme0n1, and passthrough on nvme:///dev/ng0n1.

- _transport.py    what every driver's transport shares, and an open drive
- _block_device.py       the transport of the kernel's devices, and the opening of a block device
- _passthrough.py  the opening of /dev/ng*
- _write_lock.py       the right to write, which is refused while a device is in use

The native engine moves the bytes: see its csrc/drive.h.
"""

from gpuio.transports.nvme._block_device import BlockDeviceTransport
from gpuio.transports.nvme._transport import Drive, DriveTransport
from gpuio.transports.nvme._write_lock import claim_block_device, shared_claim

__all__ = ["BlockDeviceTransport", "Drive", "DriveTransport", "claim_block_device", "shared_claim"]
