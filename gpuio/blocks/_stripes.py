"""Where the bytes of a local folder's slots are among its files. `_journal` has the format."""

FILE_COUNT = 8
STRIPE_BYTES = 1 << 20
FILE_NAMES = tuple(f"blocks.{number}" for number in range(FILE_COUNT))


def file_sizes(nbytes: int) -> list[int]:
    """Return how many of the slots' first `nbytes` each file has."""
    rounds, rest = divmod(nbytes, FILE_COUNT * STRIPE_BYTES)
    return [
        rounds * STRIPE_BYTES + min(max(rest - start, 0), STRIPE_BYTES)
        for start in range(0, FILE_COUNT * STRIPE_BYTES, STRIPE_BYTES)
    ]


def file_ranges(start: int, end: int) -> list[tuple[str, int, int]]:
    """Return the name, the offset and the length of each file's part of a range of those bytes."""
    bounds = zip(FILE_NAMES, file_sizes(start), file_sizes(end), strict=True)
    return [(name, first, last - first) for name, first, last in bounds if last > first]
