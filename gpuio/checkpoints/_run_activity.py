"""What a context is doing to a run's steps now, which decides the steps that may be removed.

It does no IO. It is used under the context's lock, and lives only while some request uses it.
"""

import contextlib
import weakref
from collections.abc import Hashable, Iterator

from gpuio._core import Core, Operation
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
        self._last_saved = -1, -1
        """The id and the step of the last save, by the order of the calls, that has succeeded."""

    @staticmethod
    def of(core: Core, folder: RunFolder) -> "RunActivity":
        """Return the one that every `Checkpoints` of this context and this folder shares."""
        source = folder.source
        key = id(core), source.host, source.path.rstrip("/"), folder.prefix
        return _activities.setdefault(key, RunActivity())

    @contextlib.contextmanager
    def saving(self, op: Operation, step: int) -> Iterator[None]:
        """Enclose a save, from its call until its file is durable."""
        try:
            with self.writers.including(op, step):
                yield
        except BaseException:
            self._failed.add(step)
            raise
        self._failed.discard(step)
        self._last_saved = max(self._last_saved, (op.id, step))

    def is_durable(self, step: int) -> bool:
        """Return False if the step's file may be lost in a power cut, or is about to be removed."""
        return not (step in self.writers or step in self._failed or step in self.removers)

    def may_remove(self, step: int) -> bool:
        """The step that was saved last stays, even if a rollback has left higher ones."""
        is_in_use = step in self.loaders or step in self.writers or step in self.removers
        return not is_in_use and not self.is_last_saved(step)

    def is_last_saved(self, step: int) -> bool:
        return step == self._last_saved[1]
