"""Finds keys that would make a dict take quadratic time to build.

Python randomizes the hash of text, but not of numbers. So a file can hold keys that all have one
hash, or keys whose different hashes all lead a dict to search the same slots. To find both kinds,
this module counts the slots that CPython's dict would probe, and stops counting at a limit.
"""

import sys
from collections.abc import Collection, Hashable

PROBES_PER_INSERT = 20
"""Regular keys that differ only in their high bits, such as n / 1024, need up to about 13."""
SPARE_PROBES = 500_000
"""Allowed once for a whole state, so that a few hundred keys may collide in any way."""
PROBES_PER_COMPARISON = 8
"""Keys with equal hashes must also be compared, which takes about as long as this many probes."""

_FIRST_TABLE_SLOTS = 8
_UNSIGNED = (1 << sys.hash_info.width) - 1


class ProbeBudget:
    """Limits the work of building all the dicts of one state, in proportion to their keys."""

    def __init__(self) -> None:
        self._probes_left = SPARE_PROBES

    def admits(self, keys: Collection[Hashable]) -> bool:
        """Return whether a dict of these keys, inserted in this order, stays within the budget."""
        if len(keys) < _FIRST_TABLE_SLOTS or all(type(key) is str for key in keys):
            return True
        # A dict doubles its table when that is two thirds full, and inserts every key again.
        in_order, slots, count = list(keys), _FIRST_TABLE_SLOTS, 0
        while count < len(in_order):
            slots *= 2
            count = slots * 2 // 3
            if not self._insert_all(in_order[:count], slots):
                return False
        return True

    def _insert_all(self, keys: list[Hashable], slots: int) -> bool:
        table: list[int | None] = [None] * slots
        mask, left = slots - 1, self._probes_left + PROBES_PER_INSERT * len(keys)
        for key in keys:
            hashed = perturbation = hash(key) & _UNSIGNED
            slot = hashed & mask
            while (occupant := table[slot]) is not None:
                left -= 1 if occupant != hashed else _comparison_cost(key)
                if left < 0:
                    return False
                perturbation >>= 5
                slot = (5 * slot + perturbation + 1) & mask
            table[slot] = hashed
        # What is unused is not carried over, or harmless keys could pay for colliding ones.
        self._probes_left = min(left, self._probes_left)
        return True


def _comparison_cost(key: Hashable) -> int:
    if isinstance(key, tuple):
        return PROBES_PER_COMPARISON + sum(map(_comparison_cost, key))
    return PROBES_PER_COMPARISON
