"""Memory: mem://.

- _transport.py    names: opening, mapping, exposing, stat, list, remove
- _region_table.py      the process's regions, whichever contexts use them
- _region.py       one region, and the way to it from each device
- _shm.py       regions that processes share, in /dev/shm
- _lineage.py      what such a region inherits from the one that it has replaced
- _dax.py          DAX devices
- _file.py         an open region
- _replacement.py  one that is open for writing, in place or beside the old bytes
"""

from gpuio.transports.memory._transport import MemoryTransport

__all__ = ["MemoryTransport"]
