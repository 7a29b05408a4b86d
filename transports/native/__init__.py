"""The native engine: C threads that move slices without the GIL. It is no transport; the local and
the memory transports both run on it. `csrc/engine.h` maps its source."""

from gpuio.transports.native._pools import Pools, memlock_hint, with_reason

__all__ = ["Pools", "memlock_hint", "with_reason"]
