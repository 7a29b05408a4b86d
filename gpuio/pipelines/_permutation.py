"""A shuffled epoch of `n` rows has the same order in every release.

The order is a keyed permutation, which takes no memory for each row. The row at position `p` is:

1. Let `w = isqrt(n - 1) + 1` and `sides = (ceil(n / w), w)`. The eight keys are the little-endian
   64-bit words of BLAKE2b-512 of the text `"{seed} {epoch} {n}"`.
2. Let `h = divmod(p, w)`. For each key `i` from 0, with `a = i % 2`, and modulo 2⁶⁴:
   `x = (h[1 - a] + key) * 0xBF58476D1CE4E5B9`, then `x = (x ^ x >> 32) * 0x94D049BB133111EB`, and
   `h[a] = (h[a] + ((x >> 32) * sides[a] >> 32)) % sides[a]`.
3. Let `p = h[0] * w + h[1]`. If that is `n` or more, go back to step 2. Otherwise it is the row.
"""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

FEISTEL_ROUNDS = 8
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_HALF_WORD_BITS = np.uint64(32)

Words = NDArray[np.uint64]


class Permutation:
    """A Feistel network on a rectangle that just holds the rows.

    A position that is mapped to one of the few spare cells is mapped again (cycle walking).
    """

    def __init__(self, length: int, seed: int, epoch: int) -> None:
        self._length = np.uint64(length)
        width = math.isqrt(max(length - 1, 0)) + 1
        self._sides = np.uint64(max(-(-length // width), 1)), np.uint64(width)
        digest = hashlib.blake2b(
            f"{seed} {epoch} {length}".encode(), digest_size=8 * FEISTEL_ROUNDS
        )
        self._keys = np.frombuffer(digest.digest(), "<u8")

    def __call__(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the row at each of these positions of the epoch."""
        rows = self._encrypt(positions.astype(np.uint64))
        while (spare := np.flatnonzero(rows >= self._length)).size:
            rows[spare] = self._encrypt(rows[spare])
        return rows.astype(np.int64)

    def _encrypt(self, cells: Words) -> Words:
        halves = list(np.divmod(cells, self._sides[1]))
        for round_number, key in enumerate(self._keys):
            this, other = round_number % 2, 1 - round_number % 2
            side = self._sides[this]
            mixed = (halves[other] + key) * _MULTIPLIERS[0]
            mixed ^= mixed >> _HALF_WORD_BITS
            mixed *= _MULTIPLIERS[1]
            total = halves[this] + ((mixed >> _HALF_WORD_BITS) * side >> _HALF_WORD_BITS)
            # This is `total % side`, because the subtraction wraps round if `total` is smaller.
            halves[this] = np.minimum(total, total - side)
        shuffled: Words = halves[0] * self._sides[1] + halves[1]
        return shuffled
