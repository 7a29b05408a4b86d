"""A context's saves to one file take its name in the order of their calls.

That holds however the path is spelled: through symlinks, `..`, a bind mount, `nvme://`, a server's
links or another name of its host. But which file a path leads to is known only once the save has
opened it, and that may take for ever on a mount that hangs. So a save waits only for earlier ones
that are known to have the same target: those whose path is spelled alike, and those that have
opened the same name.

An earlier save that is spelled differently and slow to open can therefore be *overtaken*. It then
succeeds, and leaves the later save's checkpoint in place.

Any number of saves and loads may be queued. In each priority class a target runs at most 128 of
each at once, and fewer if the process may have few file descriptors.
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


class _CommitRecord(NamedTuple):
    """A save's attempt to give a name to its file."""

    number: int
    identity: int
    """The identity of that file."""
    succeeded: bool
    """Even if not, the file may have the name, as after a cancel that came too late."""


class _SaveOrder:
    """The saves of one context that have not ended. They are numbered in the order of the calls.

    A *key* is either a spelling or the identity of a name, and each key has a queue of saves.
    """

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.entries = collections.OrderedDict[int, "SaveOrderEntry"]()
        self.queues: dict[Hashable, list[int]] = {}
        """For each key, the sorted numbers of its saves."""
        self.writers: dict[Hashable, SaveOrderEntry] = {}
        """For each key, the save that is changing the target now."""
        self.commits: dict[Hashable, collections.deque[_CommitRecord]] = {}
        """For each name, the commits in the order in which they ended."""
        self._commit_names = collections.deque[Hashable]()
        """The name of every commit, oldest first."""

    def add_commit(self, name: Hashable, commit: _CommitRecord) -> None:
        self.commits.setdefault(name, collections.deque()).append(commit)
        self._commit_names.append(name)

    def forget_commits(self) -> None:
        """Drop the commits of saves that cannot have overtaken any that is still under way."""
        oldest = next(iter(self.entries), None)
        while self._commit_names:
            commits = self.commits[self._commit_names[0]]
            if oldest is not None and oldest < commits[0].number:
                return
            commits.popleft()
            name = self._commit_names.popleft()
            if not commits:
                del self.commits[name]


_orders = weakref.WeakValueDictionary[int, _SaveOrder]()
"""Each context's order, by the `id` of its core. A reference would keep a dropped one alive."""


class SaveOrderEntry:
    """One save's position in the order.

    Its `with` block must begin within the application's call, and end only when nothing of the
    save can touch the target any more.
    """

    def __init__(self, op: Operation, target: Source) -> None:
        self.op = op
        self._order = _orders.setdefault(id(op.core), _SaveOrder())
        self._number = next(self._order.numbers)
        self._spelling = target.host, os.path.normpath(target.path), target.options.get("region")
        self._name: Hashable = None
        self._keys: list[Hashable] = []
        self.has_opened = False

    def __enter__(self) -> Self:
        self._order.entries[self._number] = self
        self._enqueue(self._spelling)
        return self

    def __exit__(self, *_: object) -> None:
        order = self._order
        del order.entries[self._number]
        for key in self._keys:
            queue = order.queues[key]
            del queue[bisect.bisect_left(queue, self._number)]
            if not queue:
                del order.queues[key]
            if order.writers.get(key) is self:
                del order.writers[key]
        order.forget_commits()

    async def wait_to_open(self, alone: bool) -> None:
        """Wait until the earlier saves of this spelling have opened, or with `alone`, have ended.

        An open save holds a permit. It would deadlock if it waited for one that still needs that.
        """
        while earlier := self._nearest_earlier(self._spelling):
            if earlier.has_opened and not alone:
                return
            await self._wait_for(earlier, or_until_open=not alone)

    def mark_opened(self, name: Hashable) -> None:
        """Say which name the target has turned out to be, or None if its transport cannot say."""
        self.has_opened, self._name = True, name
        if name is not None:
            self._enqueue(name)
        self.op.wake_watchers()

    async def acquire(self) -> None:
        """Wait until this save may change its target. No other does so until it has ended."""
        while other := self._blocker():
            if other.op.is_complete:
                raise StalledError(
                    f"{self.op.source}: a save to {other.op.source} has stalled, "
                    "and may yet change the same target"
                )
            await self._wait_for(other)
        self._order.writers.update(dict.fromkeys(self._keys, self))

    def overtaken_by(self) -> set[int]:
        """Return the identities of later saves' files, if one of those saves has succeeded.

        One of these files then has the name.
        """
        commits = self._order.commits.get(self._name, ())
        later = [commit for commit in commits if commit.number > self._number]
        if any(commit.succeeded for commit in later):
            return {commit.identity for commit in later}
        return set()

    @contextlib.contextmanager
    def committing(self, identity: int) -> Iterator[None]:
        """Enclose the step that gives the name to the file with this identity."""
        succeeded = False
        try:
            yield
            succeeded = True
        finally:
            if self._name is not None:
                self._order.add_commit(self._name, _CommitRecord(self._number, identity, succeeded))

    async def _wait_for(self, other: "SaveOrderEntry", or_until_open: bool = False) -> None:
        await OperationGroup(self.op).watch(
            [other.op], lambda _: or_until_open and other.has_opened
        )

    def _enqueue(self, key: Hashable) -> None:
        bisect.insort(self._order.queues.setdefault(key, []), self._number)
        self._keys.append(key)

    def _blocker(self) -> "SaveOrderEntry | None":
        """Return an earlier save with one of these keys, or any that is changing the target."""
        earlier = map(self._nearest_earlier, self._keys)
        writers = map(self._order.writers.get, self._keys)
        return next(filter(None, itertools.chain(earlier, writers)), None)

    def _nearest_earlier(self, key: Hashable) -> "SaveOrderEntry | None":
        """Return the save before this one. It stands for all earlier ones, as it waits for them."""
        queue = self._order.queues[key]
        for index in reversed(range(bisect.bisect_left(queue, self._number))):
            entry = self._order.entries[queue[index]]
            # A save that has stalled stays in the queue, but begins nothing more.
            if not entry.op.is_complete:
                return entry
        return None
