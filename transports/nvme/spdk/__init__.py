"""NVMe in user space, on PCI or over fabrics: nvme:///1?driver=spdk&traddr=...

- _address.py      the controller and the namespace that a URI names
- _library.py      loading and starting SPDK
- _connections.py  the process's controllers
- _transport.py    a namespace as a drive
- csrc/            the driver, for the native engine
"""

from gpuio.transports.nvme.spdk._transport import SpdkTransport

__all__ = ["SpdkTransport"]
