"""What a context is doing to a run's steps now: which must stay, and what a request waits for.

It does no IO. It is used under the context's lock, and lives only while some request uses it.
"""

import collections
import contextlib
import weakref
from collections.abc import Hashable, Iterator

from gpuio._core import Core, Operation, OperationGroup
from gpuio.checkpoints._run_folder import RunFolder

_activities = weakref.WeakValueDictionary[Hashable, "RunActivity"]()


class StepUsers:
    """The operations that are doing one kind of thing, by step."""

    def __init__(self) -> None:
        self._users: dict[int, dict[Operation, None]] = {}

    def __contains__(self, step: int) -> bool:
        return step in self._users

    def of(self, step: int) -> list[Operation]:
        return list(self._users.get(step, ()))

    def above(self, step: int) -> list[Operation]:
        return [op for each, users in self._users.items() if each > step for op in users]

    @contextlib.contextmanager
    def including(self, op: Operation, step: int) -> Iterator[None]:
        users = self._users.setdefault(step, {})
        users[op] = None
        try:
            yield
        finally:
            del users[op]
            if not users:
                del self._users[step]


class RunActivity:
    def __init__(self) -> None:
        self.loaders, self.writers, self.removers = StepUsers(), StepUsers(), StepUsers()
        self._failed: set[int] = set()
        self._changes: dict[Operation, float] = {}
        """The requests that change the run, each with the highest step that it may change."""
        self._unchecked = collections.OrderedDict[Operation, Operation | None]()
        """The saves that have yet to look for higher steps, in order, each with the one before."""

    @staticmethod
    def of(core: Core, folder: RunFolder) -> "RunActivity":
        """Return the one that every `Checkpoints` of this context and this folder shares."""
        source = folder.source
        key = id(core), source.host, source.path.rstrip("/"), folder.prefix
        return _activities.setdefault(key, RunActivity())

    @contextlib.contextmanager
    def changing(self, op: Operation, highest_step: float) -> Iterator[None]:
        """Enclose all of a save, a removal or a rollback, from its call on."""
        self._changes[op] = highest_step
        try:
            yield
        finally:
            del self._changes[op]

    def changes_above(self, step: int) -> list[Operation]:
        return [op for op, highest_step in self._changes.items() if highest_step > step]

    @contextlib.contextmanager
    def saving(self, op: Operation, step: int) -> Iterator[None]:
        """Enclose a save, from its call until its file is durable."""
        self._unchecked[op] = next(reversed(self._unchecked), None)
        try:
            with self.writers.including(op, step):
                yield
        except BaseException:
            self._failed.add(step)
            raise
        finally:
            self._unchecked.pop(op, None)
        self._failed.discard(step)

    async def wait_for_earlier_checks(self, op: Operation) -> None:
        """Wait until the saves that were called before this one have looked for higher steps.

        Otherwise one of those could find this save's step, and take it for one that was there.
        """
        # Each save first waits for the one before it, so that the end of a check wakes only one.
        earlier = self._unchecked[op]
        while earlier and earlier is not op:
            await OperationGroup(op).watch([earlier], lambda each: each not in self._unchecked)
            earlier = next(each for each in self._unchecked if each is op or not each.is_complete)

    def mark_checked(self, op: Operation) -> None:
        self._unchecked.pop(op, None)
        op.wake_watchers()

    def is_durable(self, step: int) -> bool:
        """Return False if the step's file may be lost in a power cut, or is about to be removed."""
        return not (step in self.writers or step in self._failed or step in self.removers)

    def may_remove(self, step: int) -> bool:
        return not (step in self.loaders or step in self.writers or step in self.removers)
