"""Finds keys that would make a dict or a set take quadratic time to build.

Python randomizes the hash of text, but not of numbers. So a file can hold keys that all have one
hash, which a dict must compare with each other. It can also hold keys whose different hashes all
lead a dict to probe the same slots. This module counts both kinds of work, up to a limit.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from gpuio._runtime.gil import paced, paced_slices, share_gil
from gpuio.formats._tensor_table import column_of

SPARE_WORK = 500_000
"""The probes that a whole state has in reserve, so that a few hundred keys may collide freely."""
COMPARISON_WORK = 8
"""Comparing two keys takes about as long as this many probes."""

FEW_KEYS = 8
"""Fewer keys than this need no check."""
_KEYS_PER_SLICE = 2048
_SET_RUN = 10
"""A set probes so many neighbouring slots before it jumps. That costs about as much as one jump."""
_SMALL_TABLE_SLOTS = 2048
"""No sequence of probes in a table of this size is long enough to matter."""
_MIN_ROUND_WORK = 200
"""A round of `_count_probes` takes as long as this many probes, however few keys it has."""


class CollisionBudget:
    """Limits the work of building all the dicts of one state, in proportion to their keys."""

    def __init__(self) -> None:
        self._spare = SPARE_WORK

    def admits(self, keys: Sequence[Hashable], is_set: bool = False) -> bool:
        """Return whether a dict or a set of these keys, in this order, stays within the budget."""
        if len(keys) < FEW_KEYS or are_all_text(keys) or _is_a_count(keys):
            return True
        hashes = column_of(map(hash, keys)).view(np.uint64)
        if not self._charge(_comparison_work(keys, hashes), len(keys)):
            return False
        # Each time that a table grows, it inserts every key again.
        run, inserted = _SET_RUN if is_set else 1, hashes[:0]
        for slots, capacity in _set_tables() if is_set else _dict_tables():
            inserted = np.concatenate((inserted, hashes[inserted.size : capacity]))
            if slots > _SMALL_TABLE_SLOTS:
                limit = run * (self._spare + _allowance(inserted.size))
                probes, owners = _count_probes(inserted, slots, run, limit)
                if not self._charge(-(-probes // run), inserted.size):
                    return False
                if is_set:  # A set grows in the order of its slots, and a dict in that of its keys.
                    inserted = inserted[owners[owners < inserted.size]]
            if capacity >= len(keys):
                break
        return True

    def _charge(self, work: int, keys: int) -> bool:
        # An unused allowance is not carried over, or harmless keys could pay for colliding ones.
        self._spare -= max(work - _allowance(keys), 0)
        return self._spare >= 0


def are_all_text(keys: Sequence[Hashable]) -> bool:
    parts = paced_slices(len(keys), _KEYS_PER_SLICE)
    return all(all(map(str.__instancecheck__, keys[part])) for part in parts)


def _is_a_count(keys: Sequence[Hashable]) -> bool:
    """Return whether the keys are 0, 1, 2 and so on, as those of an optimizer's state are."""
    return all(
        {int}.issuperset(map(type, some := keys[part]))
        and some == list(range(part.start, part.stop))
        for part in paced_slices(len(keys), _KEYS_PER_SLICE)
    )


def _dict_tables() -> Iterator[tuple[int, int]]:
    """Yield the slots of each table that a growing dict has, and how many keys that gets."""
    for shift in itertools.count():
        yield _SMALL_TABLE_SLOTS << shift, (_SMALL_TABLE_SLOTS << shift) * 2 // 3


def _set_tables() -> Iterator[tuple[int, int]]:
    """Do as `_dict_tables` does for a set."""
    slots = _SMALL_TABLE_SLOTS
    while True:
        yield slots, (capacity := -(-(slots - 1) * 3 // 5))
        slots = 1 << (capacity * (2 if capacity > 50_000 else 4)).bit_length()


def _allowance(keys: int) -> int:
    """Return about twice the probes that the worst regular keys, such as `n << 42`, need.

    Those need about 15 each if there are a thousand, and about 50 each if there are a million.
    """
    return keys * (24 + math.isqrt(keys) // 8)


def _comparison_work(keys: Sequence[Hashable], hashes: NDArray[np.uint64]) -> int:
    """Return the work of comparing each key with every earlier one of the same hash."""
    # The hashes are sorted, since a set or a Counter of them would suffer from the same collisions.
    order = hashes.argsort(kind="stable")
    in_order = hashes[order]
    earlier = np.arange(order.size) - in_order.searchsorted(in_order)
    return sum(
        earlier.item(at) * _cost_of_comparing(keys[order.item(at)])
        for at in paced(np.flatnonzero(earlier))
    )


def _cost_of_comparing(key: Hashable) -> int:
    if isinstance(key, tuple | frozenset):
        return COMPARISON_WORK + sum(map(_cost_of_comparing, key))
    return COMPARISON_WORK


def _count_probes(
    hashes: NDArray[np.uint64], slots: int, run: int, limit: int
) -> tuple[int, NDArray[np.int64]]:
    """Count the slots that CPython probes to insert these hashes, or stop past `limit`.

    It probes `run` neighbouring slots, if the table has them, and then jumps. Also return the index
    of each slot's hash, or the number of hashes for a slot that is empty.

    In each round, every key that has no slot probes its next one. An earlier key takes a slot from
    a later one, so each ends where it would if they were inserted one by one.
    """
    no_owner, mask = hashes.size, np.uint64(slots - 1)
    owners = np.full(slots, no_owner)
    starts, perturbations = hashes & mask, hashes.copy()
    steps = np.zeros(hashes.size, np.int64)
    unplaced, probes = np.arange(hashes.size), 0
    while unplaced.size and probes <= limit:
        probes += max(unplaced.size, _MIN_ROUND_WORK * run)
        probed = starts[unplaced].view(np.int64) + steps[unplaced]
        previous = owners[probed]
        np.minimum.at(owners, probed, unplaced)
        has_won = owners[probed] == unplaced
        unplaced = np.concatenate((unplaced[~has_won], previous[has_won & (previous != no_owner)]))
        steps[unplaced] += 1
        jumping = unplaced[(steps[unplaced] == run) | (starts[unplaced] > slots - run)]
        steps[jumping] = 0
        perturbations[jumping] >>= 5
        starts[jumping] = (5 * starts[jumping] + perturbations[jumping] + 1) & mask
        share_gil()
    return probes, owners
