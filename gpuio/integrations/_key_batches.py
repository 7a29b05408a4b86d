"""Splits a list of keys that is too long for one call of a block store."""

from collections.abc import Sized

MAX_KEYS = 65536


def batches_of(keys: Sized) -> list[slice]:
    return [slice(start, start + MAX_KEYS) for start in range(0, len(keys), MAX_KEYS)]
