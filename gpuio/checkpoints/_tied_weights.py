"""Finds the names of `into` that share their memory, so that the memory is filled only once."""

import bisect
import collections
import itertools
from typing import Any

from gpuio.checkpoints._destinations import NamedDestinations
from gpuio.checkpoints._overlaps import DestinationSpan, overlapping_pairs
from gpuio.checkpoints._strides import StridedLayout
from gpuio.checkpoints._tensor_read import TensorRead

Tied = dict[TensorRead, list[tuple[str, Any]]]
"""The reads to make. Each has the other names and arrays that it fills, besides its own."""


def tie(
    reads: list[TensorRead], missing: list[str], destinations: NamedDestinations
) -> tuple[Tied, list[str]]:
    """Keep one read for each memory. Return those, and the `missing` names that none fills."""
    sharing: dict[StridedLayout, list[TensorRead]] = collections.defaultdict(list)
    for read in reads:
        sharing[destinations[read.name][1].layout].append(read)
    # Only the last is read into the memory, once the others have been found to equal it.
    tied = {
        last: [(other.name, other.result) for other in others] for *others, last in sharing.values()
    }
    if not missing:
        return tied, []

    # A missing name is also filled if it lies within a tensor that has no gaps.
    spans = (
        DestinationSpan(*layout.bounds(), layout, group[-1])
        for layout, group in sharing.items()
        if layout.nbytes
    )
    gapless = sorted((s for s in spans if s.high - s.low == s.layout.nbytes), key=lambda s: s.low)
    lows = [span.low for span in gapless]
    # Of the spans up to each index, this is the one that reaches highest.
    highest = list(itertools.accumulate(gapless, _higher))

    def read_that_fills(layout: StridedLayout) -> TensorRead | None:
        if not layout.nbytes:
            return None
        if layout in sharing:
            return sharing[layout][-1]
        low, high = layout.bounds()
        below = bisect.bisect_right(lows, low)
        return highest[below - 1].read if below and highest[below - 1].high >= high else None

    unfilled = []
    for name in missing:
        array, tensor = destinations[name]
        if filling := read_that_fills(tensor.layout):
            tied[filling].append((name, array))
        else:
            unfilled.append(name)
    return tied, unfilled


def pairs_to_compare(
    reads: list[TensorRead], kept: list[TensorRead]
) -> list[tuple[TensorRead, TensorRead]]:
    """Return the pairs that must agree, given all the reads and those that `tie` has kept."""
    pairs = list(overlapping_pairs(kept))
    if len(kept) < len(reads):
        kept_for = {read.destination.layout: read for read in kept if read.destination}
        twins = ((read, kept_for[read.destination.layout]) for read in reads if read.destination)
        pairs += [(read, twin) for read, twin in twins if read is not twin and read.in_file.nbytes]
    return pairs


def _higher(first: DestinationSpan, second: DestinationSpan) -> DestinationSpan:
    return first if first.high >= second.high else second
