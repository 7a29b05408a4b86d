"""NVMe from user space by SPDK, on PCI or over a fabric: nvme:///1?driver=spdk&traddr=...

This package may import the modules of its parent, and whatever those may import. Importing it does
not load SPDK. Besides the transport, it exports what `gpuio doctor` reports on.

- _transport.py    opens a namespace as a drive
- _address.py      the controller and the namespace that a URI names
- _connections.py  the process's connections to controllers
- _library.py      loads and starts SPDK
- _binding.pyi     the interface of the C extension
- csrc/            that extension, which is a driver for the native engine
"""

from gpuio.transports.nvme.spdk._library import free_huge_bytes, is_spdk_built, load_spdk
from gpuio.transports.nvme.spdk._transport import SpdkTransport

__all__ = ["SpdkTransport", "free_huge_bytes", "is_spdk_built", "load_spdk"]
