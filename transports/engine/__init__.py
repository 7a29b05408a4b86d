"""The native engine: C threads that move slices without the GIL. It is no transport; the local, the
memory and the remote transports all run on it. `csrc/engine.h` maps its source."""

from gpuio.transports.engine._pools import (
    Report,
    WorkerPool,
    WorkerPools,
    memlock_hint,
    why_no_ring,
    with_reason,
)

__all__ = ["Report", "WorkerPool", "WorkerPools", "memlock_hint", "why_no_ring", "with_reason"]
