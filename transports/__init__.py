"""The protocol between a context and its transports.

A transport is mechanism. It opens a source, moves a slice, and stops one at its next chunk. Order,
shares and deadlines are the scheduler's. To add one, name a subclass of `Transport` in the entry
point group "gpuio.transports", under its URI scheme.

Methods are called one at a time, and must not block: one that has to wait returns a
`concurrent.futures.Future`. They are under the context's lock, except for a small read in an async
context, which has only one thread. An OSError needs no `filename`; the context adds it.
"""

from gpuio._base.options import Options
from gpuio._base.source import Source
from gpuio._runtime.thread_pool import Errands
from gpuio.device import Memory, copy_in, copy_out
from gpuio.transports._fault_server import FaultServer
from gpuio.transports._observer import Observer, Revision
from gpuio.transports.base import (
    INLINE_BYTES,
    SOCKET,
    Caller,
    Capability,
    File,
    Host,
    MappedRegion,
    Mode,
    Route,
    Slice,
    Soon,
    Stat,
    Target,
    Transfer,
    Transport,
    check_fit,
    identity_of,
    name_identity_of,
)

__all__ = [
    "INLINE_BYTES",
    "SOCKET",
    "Caller",
    "Capability",
    "Errands",
    "FaultServer",
    "File",
    "Host",
    "MappedRegion",
    "Memory",
    "Mode",
    "Observer",
    "Options",
    "Revision",
    "Route",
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
