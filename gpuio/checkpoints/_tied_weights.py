"""Names of `into` that share their memory."""

import bisect
import collections
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpuio.checkpoints._arrays import Placed
from gpuio.checkpoints._overlaps import overlapping_pairs
from gpuio.checkpoints._strides import Grid
from gpuio.checkpoints._tensor_read import Item

Tied = dict[Item, list[tuple[str, Any]]]
"""The names and tensors that are ready when an item is, besides its own."""


class _Span(NamedTuple):
    low: int
    high: int
    item: Item


def tie(
    items: list[Item], missing: list[str], outs: Mapping[str, tuple[Any, Placed]]
) -> tuple[list[Item], Tied, list[str]]:
    """Gives the items with each memory once, their ties, and the names that none of them fills."""
    sharing: dict[Grid, list[Item]] = collections.defaultdict(list)
    for item in items:
        sharing[outs[item.name][1].grid].append(item)
    # Only the last is read into the memory, once the others have been found to equal it.
    tied = {
        last: [(other.name, other.result) for other in others] for *others, last in sharing.values()
    }
    if not missing:
        return list(tied), tied, []

    # A missing name is also filled if it lies within a tensor that has no gaps.
    spans = (
        (grid, _Span(*grid.bounds(), group[-1])) for grid, group in sharing.items() if grid.nbytes
    )
    solid = sorted((s for grid, s in spans if s.high - s.low == grid.nbytes), key=lambda s: s.low)
    lows = [span.low for span in solid]
    furthest = list(itertools.accumulate(solid, _further))

    def filler_of(grid: Grid) -> Item | None:
        if not grid.nbytes:
            return None
        if grid in sharing:
            return sharing[grid][-1]
        low, high = grid.bounds()
        below = bisect.bisect_right(lows, low)
        return furthest[below - 1].item if below and furthest[below - 1].high >= high else None

    untied = []
    for name in missing:
        array, out = outs[name]
        if filler := filler_of(out.grid):
            tied[filler].append((name, array))
        else:
            untied.append(name)
    return list(tied), tied, untied


def pairs_to_compare(items: list[Item], kept: list[Item]) -> list[tuple[Item, Item]]:
    """Return the pairs that must agree, of all the items and those that `tie` has kept."""
    pairs = list(overlapping_pairs(kept))
    if len(kept) < len(items):
        kept_for = {item.out.grid: item for item in kept if item.out}
        twins = ((item, kept_for[item.out.grid]) for item in items if item.out)
        pairs += [(item, twin) for item, twin in twins if item is not twin and item.source.nbytes]
    return pairs


def _further(first: _Span, second: _Span) -> _Span:
    return first if first.high >= second.high else second
