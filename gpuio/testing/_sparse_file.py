"""A simulated file's bytes, and those that a power cut would leave."""

import functools
import random
from collections.abc import Iterator

PAGE = 64 << 10
NOISE_PERIOD = 1_000_003
"""It is a prime, so that a wrong offset is unlikely to find the same bytes."""

_ZEROS = memoryview(bytes(PAGE))


class SparseFile:
    """Only pages that were written take memory. The rest are noise up to a size, and then zeros."""

    def __init__(self, mtime_ns: int, noise_bytes: int = 0, noise_key: int = 0) -> None:
        self.size = self._durable_size = self._noise_bytes = noise_bytes
        self.mtime_ns = mtime_ns
        self._noise_key = noise_key
        self._pages: dict[int, bytes] = {}
        self._undo: dict[int, bytes | None] = {}

    def read(self, offset: int, nbytes: int) -> Iterator[memoryview]:
        """Yield the bytes in parts, and stop at the end of the file."""
        end = min(offset + nbytes, self.size)
        while offset < end:
            part = self._part_at(offset)[: end - offset]
            yield part
            offset += len(part)

    def write(self, offset: int, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            number, at = divmod(offset, PAGE)
            part, rest = rest[: PAGE - at], rest[PAGE - at :]
            old = b"".join(self.read(number * PAGE, PAGE)) if len(part) < PAGE else b""
            self._undo.setdefault(number, self._pages.get(number))
            self._pages[number] = b"".join((old[:at].ljust(at, b"\0"), part, old[at + len(part) :]))
            offset += len(part)
            self.size = max(self.size, offset)

    def check_write(self, end_offset: int) -> None:
        """Raise if the file cannot take a write that goes on to this byte."""

    def sync(self) -> None:
        self._undo, self._durable_size = {}, self.size

    def roll_back(self) -> None:
        for number, page in self._undo.items():
            if page is None:
                del self._pages[number]
            else:
                self._pages[number] = page
        self._undo, self.size = {}, self._durable_size

    def _part_at(self, offset: int) -> memoryview:
        number, at = divmod(offset, PAGE)
        page = self._pages.get(number)
        if page is not None and at < len(page):
            return memoryview(page)[at:]
        if offset >= self._noise_bytes:
            return _ZEROS[at:]
        noise = _noise()[(offset + self._noise_key) % NOISE_PERIOD :][: self._noise_bytes - offset]
        return noise[: PAGE - at] if self._pages else noise


@functools.cache
def _noise() -> memoryview:
    return memoryview(random.Random(0).randbytes(NOISE_PERIOD))
