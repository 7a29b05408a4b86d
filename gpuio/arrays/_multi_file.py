"""Tells a pipeline when its own context has changed one of the many files behind an array.

To check each file of each batch again would cost almost as much as to read the batch. So nothing is
checked until the context has changed something:

- A write in place says which file it has written, and that is looked up among the array's.
- A replacement, a rename or a removal may have changed what any name leads to. So the names of the
  array's files are looked up again, if that is quick. If it is not, they count as changed.
"""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

from gpuio._core import ANY_NAME, Core, Operation
from gpuio.arrays._cache_manager import CacheManager
from gpuio.arrays._opening import OpenArgs
from gpuio.arrays._storage import Generation, Storage
from gpuio.transports import Source, Transport

MAX_LOOKUPS, LOOKUPS_PER_TURN = 1024, 128
"""Looking up a name takes a few microseconds."""
MAX_NOTED_FILES = 4096


class _NotedFile(NamedTuple):
    transport: Transport
    source: Source
    stamp: Hashable


class MultiFileStorage(Storage):
    """A storage that does not hold all its files open. It gives each to `note_file` instead."""

    _notes_at_each_read = False
    """If so, the notes need to cover only what has been read in the present generation."""

    def __init__(self, core: Core, source: Source, args: OpenArgs) -> None:
        super().__init__(core, source, args)
        self._manager, self._generation = CacheManager.of(core), 1
        self._noted: dict[str, _NotedFile] = {}
        self._keys: set[Hashable] = set()
        self._lacks_files = False
        """Whether the notes leave a file out, so that any change may concern the array."""
        self._name_changes = self._checked_name_changes = 0
        """The first grows whenever a name may have changed. The second is its value when the names
        were last looked up."""
        self._changed_at = -math.inf

    def note_file(
        self, op: Operation, transport: Transport, source: Source, key: Hashable, stamp: Hashable
    ) -> None:
        """Remember a file that the operation has found, before its values are read.

        `key` is its `cache_key`, or None if it is missing. `stamp` has the first four members of
        its revision, or is None if a change might not show in those.
        """
        if noted := self._noted.get(source.text):
            if noted.stamp != stamp:
                self._begin_generation()
            elif key in self._keys:
                return
        elif transport.version_check_s == math.inf:  # It is fixed to a commit.
            return
        # If something changed while the operation looked, its check may have missed this file.
        self._name_changes += op.submitted_at <= self._changed_at
        is_full = self._notes_at_each_read and len(self._noted) >= MAX_NOTED_FILES
        if is_full or key is None:  # A write may create a file that is missing.
            self._lacks_files = True
        else:
            self._noted[source.text] = _NotedFile(transport, source, stamp)
            self._keys.add(key)

    def on_own_change(self, key: Hashable) -> None:
        """The context has written to the file with this key, or for ANY_NAME has changed a name."""
        self._changed_at = self.core.clock()
        if key is ANY_NAME:
            self._name_changes += 1
        elif key in self._keys or self._lacks_files:
            self._begin_generation()

    @property
    def generation(self) -> Generation:
        """It shows the context's own changes, and those of others that a read has met."""
        return self._generation

    def is_current(self) -> bool:
        return self._name_changes == self._checked_name_changes

    def lock_free_check(self) -> Callable[[], bool]:
        operations, state = self.operations, (self._generation, self._checked_name_changes)
        return lambda: not operations.closed and (self._generation, self._name_changes) == state

    async def check_for_changes(self, op: Operation) -> None:
        name_changes = self._name_changes
        if not await self._have_same_stamps(op):
            self._begin_generation()
        self._checked_name_changes = max(self._checked_name_changes, name_changes)

    async def _have_same_stamps(self, op: Operation) -> bool:
        if self._lacks_files or len(self._noted) > MAX_LOOKUPS:
            return False
        for number, (transport, source, stamp) in enumerate(list(self._noted.values()), 1):
            if not (found := transport.try_find(source)) or found.revision[:4] != stamp:
                return False
            if not number % LOOKUPS_PER_TURN:
                await op.next_turn()
        return True

    def _begin_generation(self) -> None:
        self._generation += 1
        if self._notes_at_each_read:
            self._noted, self._keys, self._lacks_files = {}, set(), False

    def _register(self) -> None:
        super()._register()
        self._manager.listeners[self] = self.on_own_change

    def _on_closing(self) -> None:
        self._manager.listeners.pop(self, None)
        for prefetch in sorted(self.operations & self._manager.prefetches, key=lambda op: op.id):
            self.core.cancel(prefetch)
