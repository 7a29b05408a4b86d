"""Guesses what an array will be asked for next. It does no IO, and has no clock of its own.

A *stream* is a window that moves through the array by a steady stride: forward or backward, with
gaps or overlapping itself. Two accesses that touch begin one, and so do three that are evenly
spaced, whatever others come between. Each access that continues a stream doubles how far it is read
ahead. An access that continues none causes no read, so random access is left alone.
"""

import collections
import dataclasses
from typing import NamedTuple

from gpuio.arrays._indexing import Axis, Selection

MAX_STREAMS = 16
STRAYS_KEPT = 32
"""Accesses that may yet begin a stream. One that sees this many go by has ended."""
FIRST_DEPTH, MAX_DEPTH = 2, 1 << 16
LEAST_COST = 512  # of a run, however short


class _Window(NamedTuple):
    low: int
    high: int
    tick: int


@dataclasses.dataclass(eq=False)
class _Stream:
    last: _Window
    stride: int
    front: int
    """The trailing edge of the first window that has not been read ahead."""
    depth: int = FIRST_DEPTH
    seen_at: int = 0


class Advice(NamedTuple):
    since: int
    """The tick of this stream's last access. To meet the same lines again is no reuse of them."""
    ahead: Selection | None = None


class ReadAhead:
    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._streams: list[_Stream] = []  # the one that was last used is last
        self._strays: collections.deque[_Window] = collections.deque(maxlen=STRAYS_KEPT)
        self._accesses = 0

    def note(self, access: Selection, tick: int, budget_bytes: int, most_bytes: int) -> Advice:
        """Streams share the budget, but each may have one window of up to `most_bytes`."""
        if not access.run_bytes or not access.is_regular:
            return Advice(tick)
        self._accesses += 1
        self._streams = [s for s in self._streams if s.seen_at + STRAYS_KEPT >= self._accesses]
        window = _Window(*access.bounds(), tick)
        stream = self._continued_by(window) or self._begun_by(window)
        if not stream:
            self._strays.append(window)
            return Advice(tick)
        since, stream.last, stream.seen_at = stream.last.tick, window, self._accesses
        self._streams = [*self._streams[1 - MAX_STREAMS :], stream]

        cost = _cost_of_a_step(access, stream.stride)
        if cost * len(self._streams) > most_bytes:
            return Advice(since)
        stream.depth = min(stream.depth, max(budget_bytes // len(self._streams) // cost, 1))
        return Advice(since, self._next_windows(stream, access))

    def _continued_by(self, window: _Window) -> _Stream | None:
        for stream in self._streams:
            last, stride = stream.last, stream.stride
            if (window.low - last.low, window.high - last.high) != (stride, stride):
                stride = _stride_if_touching(last, window)
            if stride * stream.stride > 0:
                self._streams.remove(stream)
                stream.stride, stream.depth = stride, min(2 * stream.depth, MAX_DEPTH)
                return stream
        return None

    def _begun_by(self, window: _Window) -> _Stream | None:
        if not self._may_begin_a_stream(window):
            return None
        width = window.high - window.low
        alike = {stray.low: stray for stray in self._strays if stray.high - stray.low == width}
        for stray in reversed(self._strays):
            stride, step = _stride_if_touching(stray, window), window.low - stray.low
            if not stride and step and alike.get(stray.low) is stray and stray.low - step in alike:
                stride = step
                self._strays.remove(alike[stray.low - step])
            if stride:
                self._strays.remove(stray)
                return _Stream(stray, stride, stray.low if stride > 0 else stray.high)
        return None

    def _may_begin_a_stream(self, window: _Window) -> bool:
        """A quick test, which nearly every random access fails."""
        if not self._strays:
            return False
        lows, highs, _ = zip(*self._strays, strict=True)
        low = window.low
        if low in highs or window.high in lows:
            return True
        return not set(lows).isdisjoint([2 * middle - low for middle in lows])

    def _next_windows(self, stream: _Stream, access: Selection) -> Selection | None:
        """Only once half of the lead is used up, so that reads are few and long."""
        (low, high, _), stride = stream.last, stream.stride
        edge, width = low if stride > 0 else high, high - low
        lead = max((stream.front - edge) // stride - 1, 0)
        if 2 * lead > stream.depth:
            return None
        front = stream.front if lead else edge + stride
        count = stream.depth - lead
        stream.front = front + count * stride
        first = front if stride > 0 else front - width

        if not access.axes and abs(stride) <= width:  # one range, less what the last window has
            last = first + (count - 1) * stride
            start, end = (
                (first + width - stride, last + width) if stride > 0 else (last, first - stride)
            )
            start, end = max(start, 0), min(end, self._nbytes)
            return Selection.of(start, [], end - start) if start < end else None
        room = self._nbytes - width - first if stride > 0 else first
        windows = Axis(min(count, room // abs(stride) + 1), stride)
        if windows.length <= 0:
            return None
        return Selection.of(access.start + first - low, [windows, *access.axes], access.run_bytes)


def _stride_if_touching(last: _Window, window: _Window) -> int:
    width = window.high - window.low
    return width if window.low == last.high else -width if window.high == last.low else 0


def _cost_of_a_step(access: Selection, stride: int) -> int:
    """About how much of the cache one more window takes."""
    if not access.axes and abs(stride) <= access.run_bytes:
        return abs(stride)
    low, high = access.bounds()
    return min(access.runs * max(access.run_bytes, LEAST_COST), max(high - low, LEAST_COST))
