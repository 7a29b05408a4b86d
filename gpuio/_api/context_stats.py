"""The result of `Context.stats`."""

from typing import TypedDict, cast

from gpuio._core.dispatcher import Dispatcher
from gpuio._runtime.signals import DeferSignals
from gpuio.blocks import TierStats, context_block_stats


class LatencyStats(TypedDict):
    """The latency of the last 4,096 successes, in seconds. Each is None before the first."""

    p50: float | None
    """The median."""
    p90: float | None
    """The 90th percentile."""
    p99: float | None
    """The 99th percentile."""


class ClassStats(TypedDict):
    """What one target has done for one priority class."""

    requests: int
    """How many requests have ended, in any way."""
    bytes: int
    """How many bytes they have moved."""
    failed: int
    """How many of them failed."""
    cancelled: int
    """How many of them were cancelled."""
    missed_deadlines: int
    """How many of them expired, or ended after their deadline."""
    queue_depth: int
    """How many requests are not yet done."""
    latency_s: LatencyStats
    """The time from a call to its end."""


class MemoryStats(TypedDict):
    """How much memory the context holds, for each purpose."""

    staging_bytes: int
    """The pinned buffers through which bytes pass to and from GPUs."""
    pinned_page_cache_bytes: int
    """The pages of files that are pinned in place, for DMA."""
    pool_bytes: int
    """The arrays from `Context.empty`."""
    pool_idle_bytes: int
    """The memory that is kept for the next such arrays."""
    capture_bytes: int
    """The copies of tensors that saves are holding."""
    capture_idle_bytes: int
    """The memory that is kept for the next saves."""
    scratch_bytes: int
    """The buffers in which rows with permuted axes are rearranged."""
    capture_pinned_bytes: int
    """How much of `capture_bytes` and `capture_idle_bytes` is pinned."""
    cache_bytes: int
    """The caches of on-demand arrays."""


class CacheStats(TypedDict):
    """How often bytes were found in memory, and how often they had to be read."""

    hits: int
    """Small reads that were answered within the call, and pieces of arrays that were cached.

    The first are reads into host memory from the page cache or a region. A piece is up to 4 KiB.
    """
    hit_bytes: int
    """The bytes of those."""
    misses: int
    """Pieces of arrays that were not cached."""
    miss_bytes: int
    """The bytes of those."""
    prefetched_bytes: int
    """The bytes of arrays that were read before they were needed."""
    faults: int
    """Pages that were read for running kernels.

    They count as urgent requests of their target too, but have a latency there only if this
    context's scheduler served them.
    """
    fault_bytes: int
    """The bytes of those."""
    written_back_bytes: int
    """The bytes that kernels had stored, and that were written back."""


class ContextStats(TypedDict):
    """What `Context.stats` returns. It is a plain dict, which converts to JSON."""

    requests: int
    """How many requests have ended, in any way."""
    bytes: int
    """How many bytes they have moved."""
    queue_depth: int
    """How many requests are not yet done."""
    missed_deadlines: int
    """How many of them expired, or ended after their deadline."""
    targets: dict[str, dict[str, ClassStats]]
    """The counters of each target, by the name of the priority class."""
    fallbacks: dict[str, int]
    """How many requests took a slower route, for each reason."""
    cache: CacheStats
    """How often bytes were found in memory."""
    blocks: dict[str, TierStats]
    """The counters of the block stores' tiers, by source."""
    stalled: list[str]
    """The targets that do not answer."""
    memory: MemoryStats
    """How much memory the context holds."""


def snapshot(dispatcher: Dispatcher) -> ContextStats:
    """Gather the figures of the core, the arrays' caches and the devices, all at one moment."""
    with DeferSignals(), dispatcher.lock:
        cache_bytes = 0
        if caches := dispatcher.cache_observer:
            caches.update_stats()
            cache_bytes = caches.memory_bytes()
        stats = {
            **dispatcher.stats.snapshot(list(dispatcher.live)),
            "blocks": context_block_stats(dispatcher),
            "stalled": sorted(filter(None, dispatcher.stalls.targets)),
            "memory": {**dispatcher.gpus.usage(), "cache_bytes": cache_bytes},
        }
    return cast(ContextStats, stats)
