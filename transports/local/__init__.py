"""The transport of files: plain paths, file://, and nvme:// where that names a file.

file:// goes through the page cache, and nvme:// bypasses it. Each mount is one target. A transfer
runs on the native engine, or on KvikIO where GPUDirect Storage (GDS) works.

This package may import `posix`, the native engine, the transport protocol and the layers below
them, but no other transport. Besides the transport, it exports what `gpuio doctor` reports on.

Names and open files:
- _transport.py        open, stat, list, rename and remove
- _folders.py          the making and the scanning of folders
- _file.py             an open file
- _file_set.py         many files that the native engine opens and closes by itself
- _striped_file.py     several open files as one, for a block store
- _composite_file.py   the base of those two
- _mount_state.py      the threads and caches of one mount
- _mount_lookup.py     which mount a path's symlinks lead to
- _resolve_beneath.py  the lookup of a path that must stay within a server's root
- _mmap_cache.py       the mappings that are kept from one gather to the next
- _known_files.py      files that an array reads without holding them open
- _observer.py         the revisions by which an array notices that its file has changed

Replacing a file:
- _atomic_file.py      a file that takes its name only when it is whole
- _metadata.py         the owner, mode and extended attributes that a replacement keeps
- _temporaries.py      a replacement's temporary name, and the removal of leftovers

Moving the bytes:
- _router.py           which engine moves a transfer, and why not a faster one
- _native.py           the routes of the native engine
- _kvikio.py           the calls of KvikIO
- _kvikio_pool.py      the threads that make those calls
- _gds.py              whether GDS really works
- _gds_mounts.py       the file systems on which it can work
- _cufile_json.py      cuFile's settings
"""

from gpuio.transports.local._cufile_json import (
    cufile_json_path,
    is_cufile_switch_on,
    parse_cufile_json,
)
from gpuio.transports.local._gds_mounts import GDS_STORAGE_ADVICE, gds_obstacle
from gpuio.transports.local._kvikio import kvikio_error_text, load_kvikio
from gpuio.transports.local._router import NOT_FOR_AMD
from gpuio.transports.local._transport import LocalTransport

__all__ = [
    "GDS_STORAGE_ADVICE",
    "NOT_FOR_AMD",
    "LocalTransport",
    "cufile_json_path",
    "gds_obstacle",
    "is_cufile_switch_on",
    "kvikio_error_text",
    "load_kvikio",
    "parse_cufile_json",
]
