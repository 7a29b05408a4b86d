"""Memory: mem://.

- _transport.py  names: opening, mapping, exposing, stat, list, remove
- _regions.py    the process's regions, whichever contexts use them
- _region.py     one region, and the way to it from each device
- _shared.py     regions that processes share, in /dev/shm
- _dax.py        DAX devices
- _file.py       an open region
"""

from gpuio.transports.memory._transport import MemoryTransport

__all__ = ["MemoryTransport"]
