"""The rows of arrays, batch by batch, for one rank."""

import collections
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray

from gpuio._core import Core, PipelineOptions, Request
from gpuio.arrays import Array, Generation, access_to
from gpuio.pipelines._buffer_recycler import Lender
from gpuio.pipelines._permutation import Permutation
from gpuio.pipelines._pipeline import Pass, Pipeline, Shortcut, Wait, abandon, at_least

MAX_GROUP_BYTES, MAX_GROUP_ROWS = 16 << 20, 1 << 16
MOST_OVERHEAD = 1 / 16
"""Of the consumer's own time, that it should spend here."""


class Deal(NamedTuple):
    """Which positions of an epoch's order are one rank's."""

    length: int
    size: int
    rank: int
    world_size: int

    def batches(self, drop_last: bool) -> int:
        full, tail = divmod(self.length, self.size * self.world_size)
        return full + (tail > 0 and not drop_last)

    def positions(self, first: int, end: int) -> NDArray[np.int64]:
        """Of these batches, end to end. Only an epoch's last may be short."""
        stride = self.size * self.world_size
        full, tail = divmod(self.length, stride)
        parts = []
        if first < full:
            starts = np.arange(first, min(end, full)) * stride + self.rank * self.size
            parts.append((starts[:, None] + np.arange(self.size)).reshape(-1))
        if end > full:
            parts.append(full * stride + np.arange(self.rank % tail, tail, self.world_size))
        return np.concatenate(parts)


def batches(
    arrays: Any,
    size: int,
    *,
    shuffle: bool = False,
    seed: int = 0,
    epoch: int | None = None,
    rank: int = 0,
    world_size: int = 1,
    drop_last: bool = False,
    start: int = 0,
    depth: int = 4,
    **options: Unpack[PipelineOptions],
) -> "Batches":
    """One epoch over the rows of an on-demand array, or of a tuple of them, `size` at a time.

    Iterate with `async for`, or `for` if their context is blocking. Every rank gets as many
    batches. `start` skips so many, to resume. A tuple may hold arrays in memory too.
    """
    is_one = not isinstance(arrays, tuple | list)
    members = (arrays,) if is_one else tuple(arrays)
    members = tuple(each if hasattr(each, "shape") else np.asarray(each) for each in members)
    on_demand = [member for member in members if isinstance(member, Array)]
    if not on_demand:
        raise TypeError("batches needs an array from gpuio.open or Context.array")
    if len({bool(access_to(array).core.is_blocking) for array in on_demand}) > 1:
        raise TypeError("the arrays' contexts must be all async, or all blocking")
    if len(lengths := set(map(len, members))) > 1:
        raise ValueError(f"the arrays differ in their counts of rows: {list(map(len, members))}")
    world_size = at_least(1, "world_size", world_size)
    deal = Deal(lengths.pop(), at_least(1, "size", size), at_least(0, "rank", rank), world_size)
    if deal.rank >= world_size:
        raise ValueError(f"there is no rank {rank} in a world of {world_size}")
    if (start := at_least(0, "start", start)) > (count := deal.batches(drop_last)):
        raise ValueError(f"an epoch has {count} batches, so it cannot start at {start}")
    order = None
    if shuffle:
        if epoch is None:
            raise ValueError("shuffle=True needs epoch=, or every epoch would have the same order")
        order = Permutation(
            deal.length, at_least(-(1 << 64), "seed", seed), at_least(0, "epoch", epoch)
        )
    return Batches(members, is_one, deal, order, range(start, count), depth, options)


class _Group(NamedTuple):
    """Batches that are read together."""

    numbers: range
    rows: NDArray[np.int64]
    outs: list[Any]
    requests: list[Request[Any]]
    generations: list[Generation | None]
    """Of the arrays, when these batches were asked for."""


class Batches(Pipeline[Any]):
    """What `batches` gives.

    A request costs as much as reading hundreds of rows. So while that holds the consumer up, ever
    more batches are read as one, and are views of one array.
    """

    def __init__(
        self,
        members: tuple[Any, ...],
        is_one: bool,
        deal: Deal,
        order: Permutation | None,
        numbers: range,
        depth: int,
        options: PipelineOptions,
    ) -> None:
        arrays = [member for member in members if isinstance(member, Array)]
        self._accesses = list(map(access_to, arrays))
        super().__init__(self._accesses[0].core, self._accesses[0].source_text, options)
        self._members, self._is_one, self._deal, self._order = members, is_one, deal, order
        self._numbers, self._depth = numbers, at_least(1, "depth", depth)
        row_bytes = sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in arrays)
        most_rows = min(MAX_GROUP_BYTES // max(row_bytes, 1), MAX_GROUP_ROWS)
        has_views = all(access.placement.framework != "jax" for access in self._accesses)
        self._most_grouped = max(most_rows // deal.size, 1) if has_views else 1

    def __len__(self) -> int:
        """How many it yields."""
        return len(self._numbers)

    def _current_core(self) -> Core:
        return self._accesses[0].core

    def _pass(self) -> Pass[Any]:
        lenders = [
            Lender((a := access_to(each)).core, a.placement) if isinstance(each, Array) else None
            for each in self._members
        ]
        groups: collections.deque[_Group] = collections.deque()
        left, grouped = self._numbers, 1

        def top_up() -> None:
            """Nothing is read ahead of files that have just changed, and may change unnoticed."""
            nonlocal left
            while left and len(groups) < self._depth and None not in self._generations():
                if _are_overdrawn(lenders):
                    return
                self._ask(left[:grouped], lenders, groups)
                left = left[grouped:]

        clock, consumer_s = self._core.clock, 0.0
        try:
            while left or groups:
                began = clock()
                if was_not_read_ahead := not groups:
                    yield from self._check_arrays()
                top_up()
                if not groups and _are_overdrawn(lenders):
                    yield Wait(None)
                    continue
                if not groups:
                    self._ask(left[:1], lenders, groups)
                    left = left[1:]
                for request in groups[0].requests:
                    if not request.done():
                        yield Wait(request)
                    request.result()
                numbers, rows, outs, _, generations = groups.popleft()
                top_up()
                if (given_at := clock()) - began > consumer_s * MOST_OVERHEAD:
                    # A loop that ends early must not have read much more than it took.
                    asked = len(self._numbers) - len(left)
                    grouped = min(2 * grouped, self._most_grouped, max(asked // 8, 1))
                indices = iter(range(len(numbers)))  # a shortcut takes from these too
                make = functools.partial(self._batch, rows, outs, lenders)
                for index in indices:
                    if index or not was_not_read_ahead:
                        yield from self._check_arrays()
                        if None in generations or generations != self._generations():
                            _discard(groups)  # a file has changed since these were read
                            left, grouped = range(numbers[index], self._numbers.stop), 1
                            break
                    if index + 1 < len(numbers) and (checks := self._lock_free_checks(generations)):
                        yield Shortcut(make(index), functools.partial(_take, checks, indices, make))
                    else:
                        yield make(index)
                consumer_s = clock() - given_at
                del outs, request, make
        finally:
            _discard(groups)

    def _generations(self) -> list[Generation | None]:
        return [access.generation for access in self._accesses]

    def _lock_free_checks(self, generations: list[Generation | None]) -> list[Callable[[], bool]]:
        """For each array, one that passes while it has this generation. Empty if any has none."""
        checks = []
        for access, generation in zip(self._accesses, generations, strict=True):
            if not (check := access.lock_free_check(generation)):
                return []
            checks.append(check)
        return checks

    def _check_arrays(self) -> Iterator[Wait]:
        """Notice changes to their files, which for a local file is one system call."""
        for access in self._accesses:
            if request := access.check_for_changes(self._options):
                try:
                    if not request.done():
                        yield Wait(request)
                    request.result()
                finally:
                    abandon([request])

    def _ask(
        self, numbers: range, lenders: list[Lender | None], groups: collections.deque[_Group]
    ) -> None:
        rows = self._deal.positions(numbers.start, numbers.stop)
        ordered = self._order(rows) if self._order else rows
        groups.append(group := _Group(numbers, ordered, [], [], self._generations()))
        key: Any = group.rows
        if not self._order and rows[-1] - rows[0] == len(rows) - 1:
            key = slice(int(rows[0]), int(rows[-1]) + 1)
        for array, lender in zip(self._members, lenders, strict=True):
            out = lender.empty((len(rows), *array.shape[1:]), array.dtype) if lender else None
            group.outs.append(out)
            if lender:
                group.requests.append(array.fetch(key, out, cache=False, **self._options))

    def _batch(self, rows: Any, outs: list[Any], lenders: list[Lender | None], index: int) -> Any:
        part = slice(index * self._deal.size, (index + 1) * self._deal.size)
        batch = tuple(
            lender.part_of(out, part, member.dtype) if lender else member[rows[part]]
            for member, out, lender in zip(self._members, outs, lenders, strict=True)
        )
        return batch[0] if self._is_one else batch


def _take(
    checks: list[Callable[[], bool]], indices: Iterator[int], make: Callable[[int], Any]
) -> Any:
    """The next batch of a group. None if it has no more, or if a file may have changed."""
    if not operator.length_hint(indices) or not all(check() for check in checks):
        return None
    index = next(indices, None)
    return None if index is None else make(index)


def _are_overdrawn(lenders: list[Lender | None]) -> bool:
    return any(lender and lender.is_overdrawn for lender in lenders)


def _discard(groups: collections.deque[_Group]) -> None:
    abandon([request for group in groups for request in group.requests])
    groups.clear()
