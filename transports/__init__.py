"""The protocol between a context and its transports, and the transports that are built in.

base.py gives the order of the calls and their rules, and docs/guides/write-a-transport.md builds a
whole transport.

Files
-----
    base            `Transport`, `File` and `Host`, and the values that they exchange
    _transfer       `Transfer`, `Slice` and `Route`
    _observer       how an array notices that its file has changed
    _identity       helpers for `File.identity` and `File.name_identity`
    _fault_server   how a running kernel's faults reach a file
    registry        finds the transport for a source
    iovec           turns the arguments of a read or a write into transfers
    _vectored       the steps of planning many pieces that C leaves to Python
    _row_transfer   a transfer of rows that are too many for the call to list, or are permuted
    _iovec.pyi      documents the C extension of `iovec`, whose sources are in csrc/
    engine/         the C worker threads that the built-in transports share
    posix/          mounts and block devices, which `local` and `nvme` share
    local/  memory/  nvme/  objects/  remote/    the transports, none of which imports another

This package may import `device`, `_runtime` and `_base`, and never the core. The core and the
features may import only this module, `registry` and `iovec`.
"""

from gpuio._base.options import Options
from gpuio._base.source import Source
from gpuio._runtime.thread_pool import Errands
from gpuio.device import Memory, copy_in, copy_out
from gpuio.transports._fault_server import FaultServer
from gpuio.transports._identity import identity_of, name_identity_of
from gpuio.transports._observer import Observer, Revision
from gpuio.transports._row_transfer import RowTransfer
from gpuio.transports._transfer import (
    INLINE_BYTES,
    SOCKET,
    ChecksummedTransfer,
    Route,
    Slice,
    Transfer,
)
from gpuio.transports.base import (
    CachedFile,
    Caller,
    Capability,
    DirEntry,
    File,
    FileSet,
    Host,
    KnownFiles,
    MappedRegion,
    Mode,
    PathList,
    Soon,
    Stat,
    Target,
    Transport,
    check_fit,
)

__all__ = [
    "INLINE_BYTES",
    "SOCKET",
    "CachedFile",
    "Caller",
    "Capability",
    "ChecksummedTransfer",
    "DirEntry",
    "Errands",
    "FaultServer",
    "File",
    "FileSet",
    "Host",
    "KnownFiles",
    "MappedRegion",
    "Memory",
    "Mode",
    "Observer",
    "Options",
    "PathList",
    "Revision",
    "Route",
    "RowTransfer",
    "Slice",
    "Soon",
    "Source",
    "Stat",
    "Target",
    "Transfer",
    "Transport",
    "check_fit",
    "copy_in",
    "copy_out",
    "identity_of",
    "name_identity_of",
]
