"""Files: plain paths, file:// and nvme://.

- _transport.py    names: opening, stat, list, rename, remove
- _devices.py      which nvme:// sources are raw drives, and so another transport's
- _mounts.py       which mount a path is on
- _mount_lookup.py        which mount a path's symlinks lead to
- _resolve_beneath.py     the way to a file that must not lead out of a server's root
- _mount_state.py         a mount's workers
- _file.py         an open file
- _router.py       which engine moves a transfer, and why not a faster one
- _atomic_file.py  a file that takes its name only when it is whole
- _metadata.py     the owner, mode and extended attributes that a replacement keeps
- _temporaries.py  a replacement's temporary name, and the removal of leftovers
- _mmap_cache.py     mappings that are kept between gathers
- _native.py       files on the native engine
- _kvikio.py       KvikIO's calls
- _kvikio_pool.py  the KvikIO engine's threads
- _gds.py          whether GPUDirect Storage really works
"""

from gpuio.transports.local._transport import LocalTransport

__all__ = ["LocalTransport"]
