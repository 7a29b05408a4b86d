"""The native engine: C threads that move slices without the GIL.

It is not a transport. The local, NVMe, memory and remote transports all run on it, and so does the
server. It may import the transport protocol, `device`, `_runtime` and `_base`.

    _pools        `WorkerPools`, by which a transport submits slices and has them reported
    _engine.pyi   documents the C extension
    csrc/         the extension's source, of which `engine.h` has the model and a list of the files

Import the extension as `from gpuio.transports.engine import _engine`. import-linter cannot see an
import of a name from inside it.
"""

from gpuio.transports.engine._pools import (
    FinishedCallback,
    WorkerPool,
    WorkerPools,
    memlock_hint,
    why_no_ring,
    with_reason,
)

__all__ = [
    "FinishedCallback",
    "WorkerPool",
    "WorkerPools",
    "memlock_hint",
    "why_no_ring",
    "with_reason",
]
