"""The result of `Context.stats`. docs/observing.md explains each key."""

from typing import TypedDict, cast

from gpuio._core.dispatcher import Dispatcher
from gpuio._runtime.signals import DeferSignals
from gpuio.blocks import TierStats, context_block_stats


class LatencyStats(TypedDict):
    """The percentiles of recent successes, in seconds. Each is None until there has been one."""

    p50: float | None
    p90: float | None
    p99: float | None


class ClassStats(TypedDict):
    """What one target has done for one priority class."""

    requests: int
    bytes: int
    failed: int
    cancelled: int
    missed_deadlines: int
    queue_depth: int
    latency_s: LatencyStats


class MemoryStats(TypedDict):
    """How much memory the context holds, for each purpose."""

    staging_bytes: int
    pinned_page_cache_bytes: int
    pool_bytes: int
    pool_idle_bytes: int
    capture_bytes: int
    capture_idle_bytes: int
    scratch_bytes: int
    capture_pinned_bytes: int
    cache_bytes: int


class CacheStats(TypedDict):
    """How often bytes were found in memory, and how often they had to be read."""

    hits: int
    hit_bytes: int
    misses: int
    miss_bytes: int
    prefetched_bytes: int
    faults: int
    fault_bytes: int
    written_back_bytes: int


class ContextStats(TypedDict):
    """What `Context.stats` returns. It is a plain dict, which converts to JSON."""

    requests: int
    bytes: int
    queue_depth: int
    """How many requests are not yet done."""
    missed_deadlines: int
    targets: dict[str, dict[str, ClassStats]]
    """The counters of each target, by the name of the priority class."""
    fallbacks: dict[str, int]
    """How many requests took a slower route, for each reason."""
    cache: CacheStats
    blocks: dict[str, TierStats]
    """The counters of the block stores' tiers, by source."""
    stalled: list[str]
    """The targets that do not answer."""
    memory: MemoryStats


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
