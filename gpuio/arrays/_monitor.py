"""Notices when another process or context changes an array's open file, or replaces it.

It compares the file's `Revision` with the last one that it saw. Three things complicate that:

- Timestamps advance in ticks, so a second change in the same tick looks like none. A revision is
  therefore *settled* only once its tick has passed. Until then nothing is cached.
- The context's own writes change the revision too. The monitor is told of each, checks the file
  just before it, and accepts the revision that it leaves.
- Another writer's change at the same moment as one of those cannot be told from it. So within
  `OWN_WRITES_S` of the context's write, the cache forgets the file anyway.
"""

import errno
import math
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from gpuio._core import Core, Operation
from gpuio.transports import File, Revision, Source, Stat, Transport

POLL_S = 0.1
"""How often a source that has no observer, such as a server's file, is checked at most."""
OWN_WRITES_S = 1.0
USUAL_TICK_S = 0.02
WHOLE_SECONDS_TICK_S = 2.02
"""For timestamps with no fraction of a second. FAT's advance two seconds at a time."""
OLD_S = 60.0
"""A change that is this old is over, even if the clock that dated it differs a little from ours."""


class Monitor:
    """It is used under the context's lock."""

    _revision: Revision

    def __init__(
        self,
        core: Core,
        transport: Transport,
        source: Source,
        file: File,
        is_on: bool,
    ) -> None:
        self.is_on = is_on
        """If not, it takes the file for unchanged, and only compares identities when asked."""
        self.is_settled = not is_on
        self.settles_at = -math.inf
        self.changes = self.foreign_changes = 0
        """How often another writer may have changed the file, and how often one surely has."""
        self.on_change: Callable[[], None] = lambda: None
        """Called when nothing that has been read of the file can be trusted any more."""
        self._core = core
        self._transport, self._source, self._file = transport, source, file
        self._observer = transport.observe(source, file)
        self._answers_at_once = self._is_name_at_hand = False
        self._own_writes = 0  # that are under way
        self._own_writes_begun = 0
        self._expects_own_change = False
        self._own_tick_ends_at = self._is_shared_until = self._next_poll_at = -math.inf
        self._forget_at = math.inf

    @property
    def identity(self) -> object:
        """It is false if the transport cannot tell its objects apart."""
        return self._revision.identity

    @property
    def size(self) -> int:
        return self._revision.size

    async def start(self, op: Operation) -> None:
        began = self._core.clock()
        answer = self._ask_file()
        self._answers_at_once = not isinstance(answer, Future)
        found = await op.wait_for(answer)
        if isinstance(found, Stat) and found.is_dir:
            raise IsADirectoryError(errno.EISDIR, "Is a directory")
        self._revision = self._as_revision(self._file, found)
        self._is_name_at_hand = self._answers_at_once and self._name_at_hand() is not None
        self._next_poll_at = began + POLL_S
        self._date_the_change()

    def is_unchanged(self, has_name: bool, for_store: bool) -> bool:
        """Whether the name has this very revision, as far as that can be told without waiting.

        This is called for every fetch, and for a local file it makes one system call.
        """
        if not self.is_on:
            return True
        if self._forget_at < math.inf and self._core.clock() >= self._forget_at:
            self._forget_after_own_writes()
            return False
        if not self.is_settled:
            return False
        if not self._is_name_at_hand:
            return not (self._observer or for_store) and self._core.clock() < self._next_poll_at
        named = self._name_at_hand()
        if not has_name:
            return named is None and self._file_at_hand() == self._revision
        return named == self._revision or bool(named and self._is_own_change(named))

    def lock_free_check(self) -> Callable[[], bool] | None:
        """A function that does the work of `is_unchanged` later, on any thread, without the lock.

        If it gives False, or if there is none, the caller must ask in the usual way.
        """
        if not self.is_on:
            return lambda: True
        if not self.is_settled or self._forget_at < math.inf:
            return None
        known, next_poll_at, clock = self._revision, self._next_poll_at, self._core.clock
        if self._observer:
            return (lambda: self._name_at_hand() == known) if self._is_name_at_hand else None
        return None if self._is_name_at_hand else lambda: clock() < next_poll_at

    async def is_named(self, op: Operation, open_by_name: Callable[[], Awaitable[File]]) -> bool:
        """Whether the source still names this file. Raises if it names none."""
        if self._observer:
            return (await op.wait_for(self._observer.of_name())).identity == self.identity
        began, other = self._core.clock(), await open_by_name()
        try:
            if self.identity or other.identity():
                is_same = other.identity() == self.identity
            else:
                is_same = await op.wait_for(other.stat()) == await op.wait_for(self._file.stat())
        finally:
            await op.wait_for(other.close(), shield=True)
        if is_same:
            self._next_poll_at = began + POLL_S
        return is_same

    async def has_another_name(self, op: Operation) -> bool:
        """For a file that its source does not name: whether it is known to have been renamed."""
        return (await self._of_file(op)).links > 0

    async def check(self, op: Operation) -> None:
        """Notice any change to the open file that has begun by now."""
        if not self.is_on:
            return
        was_writing, begun = self._own_writes, self._own_writes_begun
        revision = await self._of_file(op)
        if not was_writing and begun == self._own_writes_begun:
            self._compare(revision)
        elif self._answers_at_once and not self._is_own_change(revision):
            self._note_change(revision)

    async def has_come_to_rest(self, op: Operation) -> bool:
        """Whether any change from now on will give a new revision. If so, the caller may read the
        header, and then `settle`."""
        if self.is_settled or self._core.clock() < self.settles_at:
            return self.is_settled
        if self.settles_at > -math.inf:
            await self.wait_for_writes(op)
        return True

    async def wait_for_writes(self, op: Operation) -> None:
        """A long write sets the timestamps when it begins, and not again when it ends."""
        if self._observer:
            await op.wait_for(self._observer.wait_for_writes())

    def settle(self, changes: int) -> None:
        """`changes` is their count from before `has_come_to_rest`."""
        self.is_settled = self.is_settled or changes == self.changes

    def begin_own_write(self) -> None:
        if self.is_on and self._answers_at_once and not self._own_writes:
            self._compare(self._file_at_hand())
        self._own_writes += 1
        self._own_writes_begun += 1
        self._forget_at = min(self._forget_at, self._core.clock() + OWN_WRITES_S)

    def end_own_write(self) -> None:
        self._own_writes -= 1
        self._expects_own_change = True
        self._own_tick_ends_at = (now := self._core.clock()) + self._tick_s()
        self._forget_at = min(self._forget_at, now + OWN_WRITES_S)
        if self.is_on and self._answers_at_once and not self._own_writes:
            self._compare(self._file_at_hand())

    def _compare(self, revision: Revision | None) -> None:
        """`revision` was taken while the context was not writing."""
        known, is_expected = self._revision, self._expects_own_change
        self._expects_own_change = False
        if revision is None:  # the file is broken, and its next read or write will say how
            return
        if is_expected and revision.size >= known.size:
            self._revision = revision
            # In these two cases it is likely enough that our write hides another's.
            if self._tick_s() > OWN_WRITES_S or self._core.clock() < self._is_shared_until:
                self._distrust()
        elif revision.links != known.links and revision[:3] == known[:3]:
            self._revision = revision  # gaining or losing a name sets only the ctime
        elif revision != known:
            self._note_change(revision)

    def _is_own_change(self, revision: Revision) -> bool:
        """Whether a write of the context's that is under way explains it. None shortens a file."""
        known = self._revision
        is_possible = revision.identity == known.identity and revision.size >= known.size
        return is_possible and self._own_writes > 0

    def _note_change(self, revision: Revision) -> None:
        self.foreign_changes += revision[:3] != self._revision[:3]  # a `chmod` sets only the ctime
        self._revision = revision
        self._is_shared_until = self._core.clock() + OWN_WRITES_S
        self._distrust()

    def _distrust(self) -> None:
        self.changes += 1
        self.is_settled = False
        self.settles_at = self._core.clock() + self._tick_s()
        self.on_change()

    def _forget_after_own_writes(self) -> None:
        now = self._core.clock()
        may_hide_more = self._own_writes or now < self._own_tick_ends_at
        self._forget_at = now + OWN_WRITES_S if may_hide_more else math.inf
        self.on_change()

    def _date_the_change(self) -> None:
        """For a file that has just been opened, whose last change may be long past."""
        age_s = (time.time_ns() - self._revision.ctime_ns) / 1e9
        if age_s > OLD_S or self._transport.fixed_size:
            return
        is_age_exact = bool(self._observer and self._observer.shares_our_clock) and age_s > 0
        self.settles_at = self._core.clock() + self._tick_s() - (age_s if is_age_exact else 0)

    def _tick_s(self) -> float:
        tick_s = self._observer.tick_s if self._observer else USUAL_TICK_S
        if self._transport.fixed_size:  # it has no timestamps, and is not cached
            return 0.0
        return WHOLE_SECONDS_TICK_S if tick_s and not self._revision.ctime_ns % 10**9 else tick_s

    def _ask_file(self) -> Any:
        """A `Revision` or a `Stat`, or a future of either."""
        return self._observer.of_file() if self._observer else self._file.stat()

    async def _of_file(self, op: Operation) -> Revision:
        answer = self._ask_file()
        return self._as_revision(self._file, await op.wait_for(answer))

    def _file_at_hand(self) -> Revision | None:
        """None if the transport would have to wait, or raises. This is called as another request
        ends, which must not be stopped by that."""
        try:
            answer = self._ask_file()
            return None if isinstance(answer, Future) else self._as_revision(self._file, answer)
        except Exception:
            return None

    def _name_at_hand(self) -> Revision | None:
        """None if there is no such name, or if the transport would have to wait."""
        try:
            if self._observer:
                answer = self._observer.of_name()
                return None if isinstance(answer, Future) else answer
            if not (file := self._transport.try_open(self._source)):
                return None
            try:
                stat = file.stat()
                return None if isinstance(stat, Future) else self._as_revision(file, stat)
            finally:
                file.close()
        except OSError:
            return None

    @staticmethod
    def _as_revision(file: File, answer: Revision | Stat) -> Revision:
        if isinstance(answer, Revision):
            return answer
        return Revision(file.identity(), answer.size, answer.mtime_ns, answer.mtime_ns, links=0)
