"""Keeps a context's saves to one file in the order of their calls.

Which file a path leads to is known only once the save has opened it, and that may take for ever on
a mount that hangs. So a save waits only for earlier ones that are known to have the same target:
those whose path is spelled alike, and those that have opened the same name.

An earlier save that is spelled differently and slow to open can therefore be overtaken. It learns
of that from `Turn.overtaken_by`, and then must leave the later save's checkpoint in place.
"""

import bisect
import collections
import contextlib
import itertools
import os
import weakref
from collections.abc import Hashable, Iterator
from typing import NamedTuple, Self

from gpuio._base.errors import StalledError
from gpuio._core import Operation, OperationGroup
from gpuio.transports import Source


class _Result(NamedTuple):
    """Of a save that has tried to take a name."""

    number: int
    identity: int
    """Its file's."""
    succeeded: bool
    """If not, its file may have the name all the same, as after a cancel that came too late."""


class _SaveOrder:
    """The saves of one context that have not ended. They are numbered in the order of the calls."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.turns = collections.OrderedDict[int, "Turn"]()
        self.queues: dict[Hashable, list[int]] = {}
        """The sorted numbers of the saves to each spelling, and to each name that was opened."""
        self.writers: dict[Hashable, Turn] = {}
        """The save that is changing each of those now."""
        self.results: dict[Hashable, collections.deque[_Result]] = {}
        """For each name, in the order in which the saves ended."""
        self._result_names = collections.deque[Hashable]()

    def add_result(self, name: Hashable, result: _Result) -> None:
        self.results.setdefault(name, collections.deque()).append(result)
        self._result_names.append(name)

    def forget_results(self) -> None:
        """Drop the results of saves that cannot have overtaken any that is still under way."""
        oldest = next(iter(self.turns), None)
        while self._result_names:
            results = self.results[self._result_names[0]]
            if oldest is not None and oldest < results[0].number:
                return
            results.popleft()
            name = self._result_names.popleft()
            if not results:
                del self.results[name]


_orders = weakref.WeakValueDictionary[int, _SaveOrder]()
"""By the `id` of the core, since a reference would keep a dropped context alive."""


class Turn:
    """One save's place in the order. It must be entered within the call, and left only when
    nothing of the save can touch the target any more."""

    def __init__(self, job: Operation, target: Source) -> None:
        self._job = job
        self._order = _orders.setdefault(id(job.core), _SaveOrder())
        self._number = next(self._order.numbers)
        self._spelling = target.host, os.path.normpath(target.path), target.options.get("region")
        self._name: Hashable = None
        self._keys: list[Hashable] = []
        self._has_opened = False

    def __enter__(self) -> Self:
        self._order.turns[self._number] = self
        self._join(self._spelling)
        return self

    def __exit__(self, *_: object) -> None:
        order = self._order
        del order.turns[self._number]
        for key in self._keys:
            queue = order.queues[key]
            del queue[bisect.bisect_left(queue, self._number)]
            if not queue:
                del order.queues[key]
            if order.writers.get(key) is self:
                del order.writers[key]
        order.forget_results()

    async def wait_to_open(self, alone: bool) -> None:
        """Wait until the earlier saves of this spelling have opened, or with `alone`, have ended.

        An open save holds a place at a gate, which one that it waits for must not still need.
        """
        while earlier := self._nearest_earlier(self._spelling):
            if earlier._has_opened and not alone:
                return
            await self._wait_for(earlier, or_its_open=not alone)

    def opened(self, name: Hashable) -> None:
        """Tell which name the target has turned out to be, or None if its transport cannot say."""
        self._has_opened, self._name = True, name
        if name is not None:
            self._join(name)
        self._job.wake_watchers()

    async def take(self) -> None:
        """Wait until this save may change its target. No other does so until it has ended."""
        while other := self._in_the_way():
            if other._job.is_complete:
                raise StalledError(
                    f"{self._job.source}: a save to {other._job.source} has stalled, "
                    "and may yet change the same target"
                )
            await self._wait_for(other)
        self._order.writers.update(dict.fromkeys(self._keys, self))

    def overtaken_by(self) -> set[int]:
        """If a later save has succeeded already: the identities of the files of later saves, one of
        which has the name now."""
        results = self._order.results.get(self._name, ())
        later = [result for result in results if result.number > self._number]
        if any(result.succeeded for result in later):
            return {result.identity for result in later}
        return set()

    @contextlib.contextmanager
    def taking_the_name(self, identity: int) -> Iterator[None]:
        """Enter this for the step that gives the name to the file with this identity."""
        succeeded = False
        try:
            yield
            succeeded = True
        finally:
            if self._name is not None:
                self._order.add_result(self._name, _Result(self._number, identity, succeeded))

    async def _wait_for(self, other: "Turn", or_its_open: bool = False) -> None:
        await OperationGroup(self._job).watch(
            [other._job], lambda _: or_its_open and other._has_opened
        )

    def _join(self, key: Hashable) -> None:
        bisect.insort(self._order.queues.setdefault(key, []), self._number)
        self._keys.append(key)

    def _in_the_way(self) -> "Turn | None":
        earlier = map(self._nearest_earlier, self._keys)
        writers = map(self._order.writers.get, self._keys)
        return next(filter(None, itertools.chain(earlier, writers)), None)

    def _nearest_earlier(self, key: Hashable) -> "Turn | None":
        """It stands for all the earlier ones, since it waits for them likewise."""
        queue = self._order.queues[key]
        for index in reversed(range(bisect.bisect_left(queue, self._number))):
            turn = self._order.turns[queue[index]]
            if not turn._job.is_complete:  # one that has stalled stays, but begins nothing more
                return turn
        return None
