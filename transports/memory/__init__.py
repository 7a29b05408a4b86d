"""The transport of named memory, mem://. `MemoryTransport` describes it for users.

A *region* is memory of a fixed size that has a name. A *shared* region is a file in /dev/shm or a
DAX device, which other processes can map too. A *private* region is known only to this process: it
is unified memory, or an array that the application has exposed.

This package may import the native engine, the transport protocol and the layers below them, but no
other transport. Besides the transport, it exports what the simulator and `gpuio check` need.

- _transport.py          open, map, expose, stat, list and remove
- _region_table.py       the process's regions by name, which all contexts share
- _region.py             one region, and the access path to it from each device
- _mapped_files.py       exposed arrays that map a file, which may be truncated
- _file.py               an open region
- _writable_file.py      a region that is open for writing, in place or beside the old bytes
- _workers.py            one context's threads
- _cross_vendor_copy.py  copies between an NVIDIA GPU and an AMD GPU
- _shm.py                the files in /dev/shm
- _lineage.py            what such a file inherits from the one that it has replaced
- _dax.py                DAX devices
- _capacity.py           whether there is enough memory for a new region
"""

from gpuio.transports.memory._capacity import check_memory
from gpuio.transports.memory._region_table import DAX_PREFIX
from gpuio.transports.memory._transport import MemoryTransport

__all__ = ["DAX_PREFIX", "MemoryTransport", "check_memory"]
