"""The rows of arrays, batch by batch, for one rank.

A request costs as much as reading hundreds of rows. So while that cost holds the consumer up, ever
more batches are read together, as a *group*, and are then views of one array.
"""

import collections
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuio._base.priority import Priority
from gpuio._core import Core, Request
from gpuio.arrays import Array, Generation, access_to, chunk_rows_of
from gpuio.pipelines._buffer_recycler import BufferRecycler
from gpuio.pipelines._chunk_order import ChunkOrder, shared_blocks
from gpuio.pipelines._indices import checked_indices
from gpuio.pipelines._iterator import NEXT_TURN, ItemWithShortcut, Pass, WaitStep
from gpuio.pipelines._permutation import Permutation
from gpuio.pipelines._pipeline import Pipeline, checked_int, discard_requests

MAX_GROUP_BYTES, MAX_GROUP_ROWS = 16 << 20, 1 << 16
GROUP_BYTES_PER_SHARD, MAX_SHARDED_GROUP_BYTES = 256 << 10, 64 << 20
"""A shuffled group opens each shard, which costs as much as reading 16 KiB. So it may be larger."""
MAX_OVERHEAD_SHARE = 1 / 16
"""Groups grow while the pipeline takes more than this share of the consumer's own time."""
ROWS_PER_TURN, GROUPS_PER_TURN = 8192, 8
"""Planning this many rows, or starting this many small groups, takes under a millisecond."""

_Order = Callable[[NDArray[np.int64]], NDArray[np.int64]]
"""Gives the row at each of some positions of an epoch."""
_Recyclers = list[BufferRecycler | None]
"""One for each of the arrays, or None for an array that is in memory."""


def batches(
    arrays: object,
    size: int,
    *,
    indices: Iterable[Any] | None = None,
    shuffle: bool = False,
    seed: int = 0,
    epoch: int | None = None,
    rank: int = 0,
    world_size: int = 1,
    drop_last: bool = False,
    start: int = 0,
    consumed: int = 0,
    depth: int = 4,
    priority: Priority | str = Priority.NORMAL,
    timeout: float | None = None,
    deadline: float | None = None,
    user_data: object = None,
) -> "Batches":
    """Iterate over the rows of on-demand arrays for one epoch, while the next rows are being read.

    The call itself reads nothing. Leaving a loop over the result, or cancelling its task, cancels
    the reads that are ahead. The batches that you have taken stay valid.

    The ranks take `size` rows of the epoch's order in turn, and the rows that are left over go
    round-robin. Every rank gets equally many batches, because otherwise a collective operation
    would hang. So a rank that gets none of the last rows repeats one. Every other row comes once.

    A chunked array is shuffled [by its chunks][chunked-shuffled-order], and all its rows go
    round-robin. An epoch then decodes each chunk about once, if the context's `cache_bytes` holds
    two windows of that order, which are usually at most 512 MiB. If the rows are sorted by class,
    and a window has few chunks, give `indices` for a fuller shuffle.

    Args:
        arrays: An array from `gpuio.open` or `Context.array`, or a tuple of arrays with equally
            many rows. A tuple may also hold arrays that are in memory, such as labels. A list or
            a pandas object among them is converted to a NumPy array.
        size: The rows in one batch of one rank. The last batch may have fewer.
        indices: The epoch's rows, in order: a sampler, or any iterable or array of integers. They
            may repeat. This call takes them all, at 8 bytes each, and refuses an iterable that
            gives more than its length and more than 2**25. The other keywords treat them as the
            array's rows, so with `world_size` every rank must give the same ones.
        shuffle: Whether to take the rows in a random order, which is
            [the same in every release][shuffled-order], and takes no memory for each row.
        seed: With `epoch`, this decides that order. Give every rank the same one.
        epoch: The number of the epoch. It is required with `shuffle`.
        rank: Which of the ranks this is, from 0.
        world_size: How many ranks share the epoch. Each gets equally many batches.
        drop_last: Whether to leave out a last batch that some rank cannot fill.
        start: How many batches to skip, to resume an epoch.
        consumed: How many rows all the ranks together have taken, to resume an epoch with any
            `size` and `world_size`. `Batches.consumed_after` gives this count. The arrays'
            length, `indices`, `shuffle`, `seed` and `epoch` must be what they were.
        depth: How many reads to keep ahead. Small batches share a read.
        priority: The class of every read.
        timeout: The seconds from this call after which a loop raises DeadlineError.
        deadline: The same, as a time on the clock of `Context.time`.
        user_data: Any value, which every request carries.

    Returns:
        The `Batches`. Iterate with `async for`, or with `for` if the arrays' context is blocking.
        One array yields arrays, and a tuple yields tuples.

    Raises:
        TypeError: No array is on-demand, or the arrays mix async and blocking contexts.
        ValueError: An array is not open, the arrays differ in their rows, a number is out of range,
            or `shuffle` has no `epoch`. Or `indices` seems endless, or is a `DistributedSampler`,
            which has divided the rows already, and `world_size` is given too.
        IndexError: One of `indices` is out of bounds.

    Example:
        ```python
        labels = np.arange(1000)
        with gpuio.open("features.npy", device="cpu") as features:
            for epoch in range(2):
                for x, y in gpuio.batches((features, labels), 256, shuffle=True, epoch=epoch):
                    assert (x[:, 0] == 64 * y).all()
        ```
    """
    given = tuple(arrays) if isinstance(arrays, tuple | list) else (arrays,)
    members = tuple(map(_indexed_by_position, given))
    on_demand = [member for member in members if isinstance(member, Array)]
    if not on_demand:
        raise TypeError("batches needs an array from gpuio.open or Context.array")
    if len({access_to(array).core.is_blocking for array in on_demand}) > 1:
        raise TypeError("the arrays' contexts must be all async, or all blocking")
    if len(set(lengths := list(map(len, members)))) > 1:
        raise ValueError(f"the arrays differ in their counts of rows: {lengths}")

    if world_size != 1 and getattr(indices, "num_replicas", 1) != 1:
        raise ValueError(
            "indices is a sampler that gives only one rank's rows already, so world_size would "
            "leave most rows out: drop rank and world_size, or pass list(sampler) to divide again"
        )
    chosen = None if indices is None else checked_indices(indices, lengths[0])
    length = lengths[0] if chosen is None else len(chosen)
    if (consumed := checked_int("consumed", consumed, minimum=0)) > length:
        raise ValueError(f"an epoch has {length} rows, so {consumed} cannot have been consumed")
    share = _RankShare(
        consumed=consumed,
        length=length - consumed,
        world_size=checked_int("world_size", world_size, minimum=1),
        batch_size=checked_int("size", size, minimum=1),
        rank=checked_int("rank", rank, minimum=0),
    )
    if share.rank >= share.world_size:
        raise ValueError(f"there is no rank {rank} in a world of {share.world_size}")
    start, count = checked_int("start", start, minimum=0), share.count_batches(drop_last)
    if start > count:
        raise ValueError(f"an epoch has {count} batches, so it cannot start at {start}")

    order: _Order | None = None if chosen is None else chosen.__getitem__
    if shuffle:
        if epoch is None:
            raise ValueError("shuffle=True needs epoch=, or every epoch would have the same order")
        seed = checked_int("seed", seed, minimum=-(1 << 64))
        epoch = checked_int("epoch", epoch, minimum=0)
        if chosen is None:
            order = _order_for(on_demand, seed, epoch)
            share = share._replace(is_round_robin=isinstance(order, ChunkOrder))
        else:
            order = functools.partial(_shuffled, chosen, Permutation(length, seed, epoch))
    yields_tuples = isinstance(arrays, tuple | list)
    options = {
        "priority": priority,
        "timeout": timeout,
        "deadline": deadline,
        "user_data": user_data,
    }
    return Batches(members, yields_tuples, share, order, range(start, count), depth, options)


def _indexed_by_position(member: Any) -> Any:
    """Return an array whose keys are row numbers. Those of a pandas object are its labels."""
    return (
        member if hasattr(member, "shape") and not hasattr(member, "iloc") else np.asarray(member)
    )


def _order_for(arrays: list[Array], seed: int, epoch: int) -> _Order:
    """Return the order of a shuffled epoch."""
    if chunked := list(filter(None, map(chunk_rows_of, arrays))):
        return ChunkOrder(len(arrays[0]), shared_blocks(chunked), seed, epoch)
    return Permutation(len(arrays[0]), seed, epoch)


def _shuffled(chosen: NDArray[np.int64], order: _Order, positions: NDArray[np.int64]) -> Any:
    return chosen[order(positions)]


class _RankShare(NamedTuple):
    """Which positions of an epoch's order are one rank's.

    The ranks take `batch_size` positions in turn. The tail that cannot fill a batch for every rank
    goes round-robin.
    """

    consumed: int
    """The positions before this one are nobody's."""
    length: int
    """How many positions follow those."""
    batch_size: int
    rank: int
    world_size: int
    is_round_robin: bool = False
    """Whether all positions go round-robin, so that the ranks need different chunks."""

    def count_batches(self, drop_last: bool) -> int:
        full, tail = divmod(self.length, self.batch_size * self.world_size)
        return full + (tail > 0 and not drop_last)

    def positions(self, first: int, end: int) -> NDArray[np.int64]:
        """Return the positions of the batches from `first` to `end`, one batch after another."""
        stride = self.batch_size * self.world_size
        full, tail = divmod(self.length, stride)
        parts = []
        if first < full and self.is_round_robin:
            stop = min(end, full) * stride
            parts.append(np.arange(first * stride + self.rank, stop, self.world_size))
        elif first < full:
            starts = np.arange(first, min(end, full)) * stride + self.rank * self.batch_size
            parts.append((starts[:, None] + np.arange(self.batch_size)).reshape(-1))
        if end > full:  # With `rank % tail`, a rank beyond the tail repeats one of its rows.
            parts.append(full * stride + np.arange(self.rank % tail, tail, self.world_size))
        return np.concatenate(parts) + self.consumed


class _BatchGroup(NamedTuple):
    """Batches that are read together, with one request for each on-demand array."""

    numbers: range
    rows: NDArray[np.int64]
    buffers: list[Any]
    """One for each of the arrays, or None for an array that is in memory."""
    requests: list[Request[Any]]
    generations: list[Generation | None]
    """The generation that each on-demand array had when the requests were made."""


class Batches(Pipeline[Any]):
    """The batches of one epoch, for one rank. `gpuio.batches` makes it.

    Iterate with `async for`, or with `for` if the arrays' context is blocking. Each loop yields the
    same batches. Leaving the loop, or cancelling its task, cancels the reads that are ahead.

    A batch is yours: keep it, change it, or use it on any GPU stream. Small batches are views of
    an array of up to 16 MiB, or 64 MiB for many shards, so copy one that you will keep for long.

    Rows are read straight into the batch. Except for a chunked array, they bypass the cache. While
    the reads hold your loop up, ever more batches are read as one, and `depth` counts such groups.
    The loop raises a read's error only when it gets to that batch.

    A batch [sees changes][array-changes] as a fetch does: after its own context's write to the
    array, or `invalidate`, the batches that were read ahead are read again. So a loop that changes
    its array at every step gets right values, but no read-ahead. Shards and chunks may also be read
    again after a write elsewhere, if their files are remote or missing, or number over 1,024.

    The same goes for another process's write to a single file. To check the many files of shards or
    chunks for that would cost almost as much as the read, and a region or a raw drive cannot show
    it. If another process changes one of these during a loop, call the array's `invalidate`.
    """

    def __init__(
        self,
        members: tuple[Any, ...],
        yields_tuples: bool,
        share: _RankShare,
        order: _Order | None,
        numbers: range,
        depth: int,
        options: Mapping[str, Any],
    ) -> None:
        """Do not call this. Use `gpuio.batches`."""
        on_demand = [member for member in members if isinstance(member, Array)]
        self._accesses = accesses = [access_to(array) for array in on_demand]
        super().__init__(accesses[0].core, accesses[0].source_text, options)
        self._members, self._yields_tuples = members, yields_tuples
        self._share, self._order, self._numbers = share, order, numbers
        self._depth = checked_int("depth", depth, minimum=1)
        row_bytes = sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in on_demand)
        shards = max(access.shard_count for access in accesses) if order else 1
        sharded_bytes = min(shards * GROUP_BYTES_PER_SHARD, MAX_SHARDED_GROUP_BYTES)
        max_bytes = max(sharded_bytes, MAX_GROUP_BYTES)
        self._group_scale = max_bytes // MAX_GROUP_BYTES
        max_rows = min(max_bytes // max(row_bytes, 1), MAX_GROUP_ROWS)
        has_views = all(access.placement.framework != "jax" for access in accesses)
        self._max_group_size = max(max_rows // share.batch_size, 1) if has_views else 1

    def __len__(self) -> int:
        """Return how many batches a loop yields. Those before `start` do not count."""
        return len(self._numbers)

    def consumed_after(self, count: int) -> int:
        """Return the `consumed` that resumes the epoch once each rank has taken so many batches.

        Args:
            count: How many batches a loop over this object has yielded.

        Raises:
            ValueError: A loop yields fewer batches than that.
        """
        if (count := checked_int("count", count, minimum=0)) > len(self):
            raise ValueError(f"a loop yields {len(self)} batches, not {count}")
        share = self._share
        taken = (self._numbers.start + count) * share.batch_size * share.world_size
        return share.consumed + min(taken, share.length)

    def _current_core(self) -> Core:
        return self._accesses[0].core

    def _run_pass(self) -> Pass[Any]:
        recyclers = list(map(_recycler_for, self._members))
        groups: collections.deque[_BatchGroup] = collections.deque()
        unread, group_size, depth = self._numbers, 1, self._depth
        generations: list[Generation | None] = []

        def read_ahead() -> Iterator[WaitStep]:
            nonlocal unread
            effort = 0.0  # This counts in turns.
            # A generation is None while its file has just changed, and may change again unnoticed.
            while unread and len(groups) < depth and None not in self._generations():
                if _are_over_budget(recyclers):
                    return
                if effort >= 1:
                    effort = 0
                    yield NEXT_TURN
                    continue
                yield from self._start_group(unread[:group_size], recyclers, groups)
                unread = unread[group_size:]
                effort += len(groups[-1].rows) / ROWS_PER_TURN + 1 / GROUPS_PER_TURN

        clock, consumer_s = self._core.clock, 0.0
        try:
            while unread or groups:
                # Get the next group, and wait until it has been read.
                began_at = clock()
                was_read_ahead = bool(groups)
                if not was_read_ahead:
                    yield from self._check_for_changes()
                    # While an array changes at every step, whatever is read ahead is read in vain.
                    has_changed = generations and generations != self._generations()
                    depth = 0 if has_changed else self._depth
                yield from read_ahead()
                if not groups and _are_over_budget(recyclers):
                    yield WaitStep(None)
                    continue
                if not groups:
                    yield from self._start_group(unread[:1], recyclers, groups)
                    unread = unread[1:]
                for request in groups[0].requests:
                    if not request.done():
                        yield WaitStep(request)
                    request.result()
                numbers, rows, buffers, _, generations = groups.popleft()
                yield from read_ahead()

                ready_at = clock()
                if depth and ready_at - began_at > consumer_s * MAX_OVERHEAD_SHARE:
                    # A loop that ends early must not have read much more than it took.
                    started = (len(self._numbers) - len(unread)) * self._group_scale
                    group_size = min(2 * group_size, self._max_group_size, max(started // 8, 1))

                # Yield its batches, for as long as no file changes.
                indices = iter(range(len(numbers)))  # A shortcut takes from this iterator too.
                make_batch = functools.partial(self._make_batch, rows, buffers, recyclers)
                for index in indices:
                    if index or was_read_ahead:
                        yield from self._check_for_changes()
                        if None in generations or generations != self._generations():
                            _discard_groups(groups)
                            unread, group_size = range(numbers[index], self._numbers.stop), 1
                            break
                    if index + 1 < len(numbers) and (checks := self._lock_free_checks(generations)):
                        shortcut = functools.partial(_next_in_group, checks, indices, make_batch)
                        yield ItemWithShortcut(make_batch(index), shortcut)
                        del shortcut
                    else:
                        yield make_batch(index)
                consumer_s = clock() - ready_at
                del buffers, request, make_batch  # The consumer decides when the memory is freed.
        finally:
            _discard_groups(groups)

    def _generations(self) -> list[Generation | None]:
        return [access.generation for access in self._accesses]

    def _lock_free_checks(self, generations: list[Generation | None]) -> list[Callable[[], bool]]:
        """Return a check of each array's generation, or an empty list if one has no such check."""
        checks = []
        for access, generation in zip(self._accesses, generations, strict=True):
            if not (check := access.lock_free_check(generation)):
                return []
            checks.append(check)
        return checks

    def _check_for_changes(self) -> Iterator[WaitStep]:
        """Bring the generations up to date. For a local file, that is one system call."""
        for access in self._accesses:
            if request := access.check_for_changes(self._request_options):
                try:
                    if not request.done():
                        yield WaitStep(request)
                    request.result()
                finally:
                    discard_requests([request])

    def _start_group(
        self, numbers: range, recyclers: _Recyclers, groups: collections.deque[_BatchGroup]
    ) -> Iterator[WaitStep]:
        rows = self._share.positions(numbers.start, numbers.stop)
        if self._order:
            for at in range(0, len(rows), ROWS_PER_TURN):
                if at:
                    yield NEXT_TURN
                rows[at : at + ROWS_PER_TURN] = self._order(rows[at : at + ROWS_PER_TURN])
        group = _BatchGroup(numbers, rows, [], [], self._generations())
        groups.append(group)  # If a fetch raises, those before it are discarded with the rest.
        key: Any = rows
        if not self._order and rows[-1] - rows[0] == len(rows) - 1:
            key = slice(int(rows[0]), int(rows[-1]) + 1)
        for array, recycler in zip(self._members, recyclers, strict=True):
            if recycler and len(rows) > ROWS_PER_TURN:
                yield NEXT_TURN
            out = recycler.empty((len(rows), *array.shape[1:]), array.dtype) if recycler else None
            group.buffers.append(out)
            if recycler:
                cache = chunk_rows_of(array) is not None  # Other batches need the same chunks.
                group.requests.append(array.fetch(key, out, cache=cache, **self._request_options))

    def _make_batch(self, rows: Any, buffers: list[Any], recyclers: _Recyclers, index: int) -> Any:
        """Return the batch at an index within a group that has been read."""
        part = slice(index * self._share.batch_size, (index + 1) * self._share.batch_size)
        batch = tuple(
            recycler.result_from(buffer, part, member.dtype) if recycler else member[rows[part]]
            for member, buffer, recycler in zip(self._members, buffers, recyclers, strict=True)
        )
        return batch if self._yields_tuples else batch[0]


def _recycler_for(member: object) -> BufferRecycler | None:
    if not isinstance(member, Array):
        return None
    access = access_to(member)
    return BufferRecycler(access.core, access.placement)


def _next_in_group(
    checks: list[Callable[[], bool]], indices: Iterator[int], make_batch: Callable[[int], Any]
) -> Any:
    """Return the next batch of a group, or None if it has no more or a file may have changed."""
    if not operator.length_hint(indices) or not all(check() for check in checks):
        return None
    index = next(indices, None)
    return None if index is None else make_batch(index)


def _are_over_budget(recyclers: _Recyclers) -> bool:
    return any(recycler and recycler.is_over_budget for recycler in recyclers)


def _discard_groups(groups: collections.deque[_BatchGroup]) -> None:
    discard_requests([request for group in groups for request in group.requests])
    groups.clear()
