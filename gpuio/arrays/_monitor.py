"""Notices when another process or context changes an array's open file, or replaces it.

The monitor compares the file's `Revision` with the last one that it saw. Three things complicate
that:

- Timestamps advance in ticks, so a second change in the same tick looks like none. A revision is
  therefore *settled* only once its tick has passed. Until then nothing is cached.
- The context's own writes change the revision too. The monitor is told of each such write, checks
  the file just before it, and accepts the revision that it leaves.
- Another writer's change at the same moment as such a write cannot be told from it. So within
  `OWN_WRITES_S` of the context's write, the cache forgets the file anyway.
"""

import errno
import math
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from gpuio._base.timestamps import OLD_CHANGE_S, USUAL_TICK_S, WHOLE_SECONDS_TICK_S
from gpuio._core import Core, Operation
from gpuio.transports import File, Revision, Source, Stat, Transport

CHECK_INTERVAL_S = 0.1
"""A source that has no observer, such as a server's file, is checked at most this often."""
OWN_WRITES_S = 1.0
"""The longest that a write of the context's can hide another writer's change."""


class ChangeMonitor:
    """Watches one open file for other writers. It is used under the context's lock."""

    _revision: Revision

    def __init__(
        self, core: Core, transport: Transport, source: Source, file: File, is_enabled: bool
    ) -> None:
        self.is_enabled = is_enabled
        """If false, it takes the file to be unchanged, and only compares identities when asked."""
        self._interval_s = transport.version_check_s or CHECK_INTERVAL_S
        # An object that never changes in place has no timestamps to wait for.
        self.is_settled = not is_enabled or transport.version_check_s is not None
        self.settles_at = -math.inf
        self.changes = self.certain_changes = 0
        """How often another writer may have changed the file, and how often one surely has."""
        self.on_change: Callable[[], None] = lambda: None
        """This is called when nothing that has been read of the file can be trusted any more."""
        self._core = core
        self._transport, self._source, self._file = transport, source, file
        self._observer = transport.observe(source, file)
        # These say whether a revision can be had without waiting: of the open file, and by name.
        self._can_stat_file_inline = self._can_stat_name_inline = False
        self._next_check_at = -math.inf
        self._own_writes_in_flight = self._own_writes_begun = 0
        self._expects_own_change = False
        self._own_tick_ends_at = -math.inf
        # Until this time, another writer that has been seen is likely to write again.
        self._has_other_writer_until = -math.inf
        # At this time the cache forgets the file, in case an own write has hidden a change.
        self._forget_at = math.inf

    @property
    def identity(self) -> object:
        """The file's identity. It is false if the transport cannot tell its objects apart."""
        return self._revision.identity

    @property
    def revision(self) -> Revision:
        return self._revision

    @property
    def shows_every_change(self) -> bool:
        """Whether a file that still has `revision` at some later time is unchanged until then."""
        return self.is_settled and (not self.is_enabled or self._forget_at == math.inf)

    @property
    def size(self) -> int:
        return self._revision.size

    async def start(self, op: Operation) -> None:
        """Take the first revision of a file that has just been opened."""
        began = self._core.clock()
        answer = self._stat_file()
        self._can_stat_file_inline = not isinstance(answer, Future)
        found = await op.wait_for(answer)
        if isinstance(found, Stat) and found.is_dir:
            raise IsADirectoryError(errno.EISDIR, "Is a directory")
        self._revision = _as_revision(self._file, found)
        self._can_stat_name_inline = (
            self._can_stat_file_inline and self._try_stat_name() is not None
        )
        self._next_check_at = began + self._interval_s
        self._set_first_settling_time()

    def is_unchanged(self, has_name: bool, for_store: bool) -> bool:
        """Return whether the name has this very revision, or False if that would take a wait.

        This is called for every fetch, and for a local file it makes one system call.
        """
        if not self.is_enabled:
            return True
        if self._forget_at < math.inf and self._core.clock() >= self._forget_at:
            self._forget_after_own_writes()
            return False
        if not self.is_settled:
            return False
        if not self._can_stat_name_inline:
            return not (self._observer or for_store) and self._core.clock() < self._next_check_at
        named = self._try_stat_name()
        if not has_name:
            return named is None and self._try_stat_file() == self._revision
        return named == self._revision or bool(named and self._is_own_change(named))

    def lock_free_check(self) -> Callable[[], bool] | None:
        """Return a function that does what `is_unchanged` does, on any thread, without the lock.

        If it returns False, or if there is none, the caller must ask in the usual way.
        """
        if not self.is_enabled:
            return lambda: True
        if not self.is_settled or self._forget_at < math.inf:
            return None
        known, next_check_at, clock = self._revision, self._next_check_at, self._core.clock
        if self._observer:
            return (lambda: self._try_stat_name() == known) if self._can_stat_name_inline else None
        return None if self._can_stat_name_inline else lambda: clock() < next_check_at

    async def is_named(self, op: Operation, open_by_name: Callable[[], Awaitable[File]]) -> bool:
        """Return whether the source still names this file. Raise if it names none."""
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
            self._next_check_at = began + self._interval_s
        return is_same

    async def has_another_name(self, op: Operation) -> bool:
        """Return whether a file that its source no longer names is known to have been renamed."""
        return (await self._file_revision(op)).links > 0

    async def check(self, op: Operation) -> None:
        """Notice any change to the open file that has begun by now."""
        if not self.is_enabled:
            return
        was_writing, begun = self._own_writes_in_flight, self._own_writes_begun
        revision = await self._file_revision(op)
        if not was_writing and begun == self._own_writes_begun:
            self._compare(revision)
        elif self._can_stat_file_inline and not self._is_own_change(revision):
            self._note_change(revision)

    async def can_settle(self, op: Operation) -> bool:
        """Return whether any change from now on will give a new revision.

        If so, the caller may read the header, and then call `settle`.
        """
        if self.is_settled or self._core.clock() < self.settles_at:
            return self.is_settled
        if self.settles_at > -math.inf:
            await self.wait_for_writes(op)
        return True

    def settle(self, changes: int) -> None:
        """Mark the revision as settled, unless `self.changes` has grown since `can_settle`."""
        self.is_settled = self.is_settled or changes == self.changes

    async def wait_for_writes(self, op: Operation) -> None:
        """Wait for others' writes in progress, which set the timestamps only as they begin."""
        if self._observer:
            await op.wait_for(self._observer.wait_for_writes())

    # The context's own writes

    def begin_own_write(self) -> None:
        if self.is_enabled and self._can_stat_file_inline and not self._own_writes_in_flight:
            self._compare(self._try_stat_file())
        self._own_writes_in_flight += 1
        self._own_writes_begun += 1
        self._forget_at = min(self._forget_at, self._core.clock() + OWN_WRITES_S)

    def end_own_write(self) -> None:
        self._own_writes_in_flight -= 1
        self._expects_own_change = True
        self._own_tick_ends_at = (now := self._core.clock()) + self._tick_s()
        self._forget_at = min(self._forget_at, now + OWN_WRITES_S)
        if self.is_enabled and self._can_stat_file_inline and not self._own_writes_in_flight:
            self._compare(self._try_stat_file())

    def _is_own_change(self, revision: Revision) -> bool:
        """Return whether an own write in flight explains a revision. None shortens a file."""
        known = self._revision
        is_possible = revision.identity == known.identity and revision.size >= known.size
        return is_possible and self._own_writes_in_flight > 0

    def _forget_after_own_writes(self) -> None:
        now = self._core.clock()
        may_hide_more = self._own_writes_in_flight or now < self._own_tick_ends_at
        self._forget_at = now + OWN_WRITES_S if may_hide_more else math.inf
        self.on_change()

    # Comparing revisions. The first three members of one are its identity, size and mtime.

    def _compare(self, revision: Revision | None) -> None:
        """Take in a revision that was read while the context was not writing."""
        known, is_expected = self._revision, self._expects_own_change
        self._expects_own_change = False
        if revision is None:  # The file is broken, and its next read or write will say how.
            return
        if is_expected and revision.size >= known.size:
            self._revision = revision
            # In these two cases it is likely enough that our write hides another's.
            if self._tick_s() > OWN_WRITES_S or self._core.clock() < self._has_other_writer_until:
                self._unsettle()
        elif revision.links != known.links and revision[:3] == known[:3]:
            self._revision = revision  # Gaining or losing a name sets only the ctime.
        elif revision != known:
            self._note_change(revision)

    def _note_change(self, revision: Revision) -> None:
        self.certain_changes += revision[:3] != self._revision[:3]  # `chmod` sets only the ctime.
        self._revision = revision
        self._has_other_writer_until = self._core.clock() + OWN_WRITES_S
        self._unsettle()

    def _unsettle(self) -> None:
        self.changes += 1
        self.is_settled = False
        self.settles_at = self._core.clock() + self._tick_s()
        self.on_change()

    def _set_first_settling_time(self) -> None:
        """Set `settles_at` for a file that was just opened, whose last change may be long past."""
        age_s = (time.time_ns() - self._revision.ctime_ns) / 1e9
        if age_s > OLD_CHANGE_S or self._transport.fixed_size:
            return
        is_age_exact = bool(self._observer and self._observer.shares_our_clock) and age_s > 0
        self.settles_at = self._core.clock() + self._tick_s() - (age_s if is_age_exact else 0)

    def _tick_s(self) -> float:
        tick_s = self._observer.tick_s if self._observer else USUAL_TICK_S
        if self._transport.fixed_size:  # Such a source has no timestamps, and is not cached.
            return 0.0
        return WHOLE_SECONDS_TICK_S if tick_s and not self._revision.ctime_ns % 10**9 else tick_s

    # Asking the transport

    def _stat_file(self) -> Any:
        """Return the open file's `Revision` or `Stat`, or a future of either."""
        return self._observer.of_file() if self._observer else self._file.stat()

    async def _file_revision(self, op: Operation) -> Revision:
        return _as_revision(self._file, await op.wait_for(self._stat_file()))

    def _try_stat_file(self) -> Revision | None:
        """Return the open file's revision, or None if the transport would wait or raises.

        This is called as another operation ends, which an error here must not stop.
        """
        try:
            answer = self._stat_file()
            return None if isinstance(answer, Future) else _as_revision(self._file, answer)
        except Exception:
            return None

    def _try_stat_name(self) -> Revision | None:
        """Return the name's revision, or None if it is missing or the transport would wait."""
        try:
            if self._observer:
                answer = self._observer.of_name()
                return None if isinstance(answer, Future) else answer
            if not (file := self._transport.try_open(self._source)):
                return None
            try:
                stat = file.stat()
                return None if isinstance(stat, Future) else _as_revision(file, stat)
            finally:
                file.close()
        except OSError:
            return None


def _as_revision(file: File, answer: Revision | Stat) -> Revision:
    if isinstance(answer, Revision):
        return answer
    return Revision(file.identity(), answer.size, answer.mtime_ns, answer.mtime_ns, links=0)
