"""The counters of tiers, which a context keeps after their stores have closed."""

import collections
import weakref
from collections.abc import Iterable
from typing import Protocol, TypedDict

from gpuio._core import Core


class TierStats(TypedDict):
    """What a tier of a block store has done, and what it holds.

    `BlockStore.stats` has these for one store. `ctx.stats()["blocks"]` adds them up over the
    context's stores, by each tier's source.
    """

    hits: int
    """How many keys of gets this tier has restored."""
    misses: int
    """How many keys of gets neither this tier nor one before it has restored."""
    evictions: int
    """How many blocks have made room for others."""
    dropped: int
    """How many blocks were found to be damaged."""
    errors: int
    """How often the tier has failed."""
    read_bytes: int
    """The bytes that were read from it, with promotions and checksums."""
    written_bytes: int
    """The bytes that were written to it, with promotions and checksums."""
    blocks: int
    """How many blocks it holds now. This and the next two are 0 once the store is closed."""
    bytes: int
    """The stored size of those blocks."""
    capacity_blocks: int
    """How many blocks it may hold."""


class CountedTier(Protocol):
    """The part of a tier that its statistics need."""

    name: str

    def stats(self) -> collections.Counter[str]: ...


class ContextTiers:
    """A context's open tiers, and the counts of its closed ones. It is used under the lock."""

    def __init__(self) -> None:
        self.open = weakref.WeakSet[CountedTier]()
        self.closed = collections.defaultdict[str, collections.Counter[str]](collections.Counter)


_tiers = weakref.WeakKeyDictionary[Core, ContextTiers]()


def tiers_of(core: Core) -> ContextTiers:
    return _tiers.setdefault(core, ContextTiers())


def context_block_stats(core: Core) -> dict[str, TierStats]:
    """Under the lock: add up the counters of all the tiers that the context has had, by source."""
    tiers = _tiers.get(core) or ContextTiers()
    return add_up([*tiers.closed.items(), *((tier.name, tier.stats()) for tier in tiers.open)])


def add_up(counters: Iterable[tuple[str, collections.Counter[str]]]) -> dict[str, TierStats]:
    totals: dict[str, dict[str, int]] = {}
    for name, counts in counters:
        total = totals.setdefault(name, dict.fromkeys(TierStats.__annotations__, 0))
        for key, count in counts.items():
            total[key] += count
    return totals  # type: ignore[return-value]
