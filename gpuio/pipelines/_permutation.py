"""A keyed permutation that takes no memory. docs/pipelines.md defines it, and it never changes."""

import math

import numpy as np
from numpy.typing import NDArray

from gpuio._runtime import lazy_import

ROUNDS = 8
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_HALF = np.uint64(32)

Words = NDArray[np.uint64]


class Permutation:
    """A Feistel network on a rectangle that just holds the rows.

    What lands on one of its few spare cells is sent through again.
    """

    def __init__(self, length: int, seed: int, epoch: int) -> None:
        with lazy_import.importing("hashlib"):
            import hashlib

        self._length = np.uint64(length)
        width = math.isqrt(max(length - 1, 0)) + 1
        self._sides = np.uint64(max(-(-length // width), 1)), np.uint64(width)
        digest = hashlib.blake2b(f"{seed} {epoch} {length}".encode(), digest_size=8 * ROUNDS)
        self._keys = np.frombuffer(digest.digest(), "<u8")

    def __call__(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        rows = self._once(positions.astype(np.uint64))
        while (spare := np.flatnonzero(rows >= self._length)).size:
            rows[spare] = self._once(rows[spare])
        return rows.astype(np.int64)

    def _once(self, cells: Words) -> Words:
        halves = list(np.divmod(cells, self._sides[1]))
        for turn, key in enumerate(self._keys):
            side = self._sides[turn % 2]
            mixed = (halves[1 - turn % 2] + key) * _MULTIPLIERS[0]
            mixed ^= mixed >> _HALF
            mixed *= _MULTIPLIERS[1]
            total = halves[turn % 2] + ((mixed >> _HALF) * side >> _HALF)
            halves[turn % 2] = np.minimum(total, total - side)  # modulo the side, by wrapping round
        shuffled: Words = halves[0] * self._sides[1] + halves[1]
        return shuffled
