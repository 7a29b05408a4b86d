"""A tier in a local folder, which outlasts its process, and which processes can share.

`_journal` describes the files. A change is *proposed* with the journal's end as this process knows
it, and is rejected if the slot has changed since. So no lock is ever held while Python decides
anything, and a get waits for no other process.
"""

import contextlib
import errno
import functools
import itertools
import logging
import os
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from gpuio._base.source import file_in, parse
from gpuio._core import Operation, io_ops
from gpuio._runtime.thread_pool import Errands
from gpuio.blocks import _journal, _stripes, _tables
from gpuio.blocks._format import (
    CLAIMED,
    FREE,
    PAGE_BYTES,
    PROBATION,
    RECORD,
    Flags,
    Integers,
    Records,
    as_records,
    slots_of,
)
from gpuio.blocks._journal import JOURNAL_FILE, Journal
from gpuio.blocks._tier import FULL_ERRNOS, TIER_ERRORS, SingleFileTier
from gpuio.device import HOST
from gpuio.transports import File, Mode, Transfer

T = TypeVar("T")

RECORDS_PER_TURN = 2048
RECORDS_PER_LOAD = 1 << 16
FLUSH_DELAY_S = 1.0
"""So long after blocks were used or dropped, the table is told."""
MAX_CLAIM_ATTEMPTS = 64
READER_POLL_S = 0.001
READER_TIMEOUT_S = 10.0
"""Another process's get that takes longer than this loses its blocks, which it sees as misses."""
UNCONDITIONAL = -1


class FolderTier(SingleFileTier):
    # This makes two batches, so that one is written while the other claims its slots.
    write_bytes = 64 << 20

    _journal: Journal | None = None
    _journal_file: File | None = None

    async def open(self, op: Operation) -> None:
        self._read_threads, self._write_threads = Errands(2), Errands(1)
        self._known_end = 0
        """The index has the journal's records before this one."""
        self._dropped: set[int] = set()
        """The slots whose blocks this store has given up, but which the journal still has."""
        self._reloading: Operation | None = None
        """The operation that last made a new index, because the journal had lost records."""
        self._reader_numbers = itertools.count()
        self._overdue_end = 0
        """Other stores' gets that began before the journal had this end are not waited for."""
        self._unlocks: set[Future[Any]] = set()
        self._is_local = False
        """Whether a read of the journal has shown that its file system needs no server."""
        self._flush_timer = 0
        self._end = np.zeros(1, np.uint64)
        self._read_end = Transfer(
            False, HOST, self._end, self._end.nbytes, _tables.END_OFFSET, self._end.ctypes.data
        )

        op.target = await op.wait_for(self.transport.locate(self.source))
        await op.run_in_thread(self._open_and_load)
        journal = self.journal
        self.max_claims = min(journal.ring_records // 4, RECORDS_PER_TURN)
        if journal.slot_count != self._slot_count:
            text = "%s is open in another store, whose capacity of %d blocks holds for this one too"
            self.core.log.add(logging.WARNING, text, self.name, journal.slot_count)

        plain_folder = parse(journal.folder)
        # A direct write of a slot that shares a sector could undo another process's write.
        is_aligned = not self.format.slot_bytes % PAGE_BYTES
        folder = file_in(self.source, self.format.folder_name) if is_aligned else plain_folder
        sources = [file_in(folder, name) for name in _stripes.FILE_NAMES]
        self._file_source = sources[0]
        self._file = await io_ops.metadata_op(
            op,
            self.transport,
            self._file_source,
            lambda target: self.transport.open_striped(target, sources, _stripes.STRIPE_BYTES),
        )
        self._journal_file = await self._open_file(
            op, file_in(plain_folder, JOURNAL_FILE), Mode.READ
        )
        await self._catch_up(op)
        self._flush_later()

    @property
    def journal(self) -> Journal:
        assert self._journal
        return self._journal

    async def close(self, op: Operation, users: Collection[Operation]) -> None:
        if not (journal := self._journal):
            return
        self.core.timers.cancel(self._flush_timer)
        journal_file, self._journal_file = self._journal_file, None
        try:
            if journal_file:
                await op.wait_for(journal_file.close(), shield=True)
                op.target = journal_file.target.name
                if op.target not in self.core.stalled_targets:
                    with contextlib.suppress(*TIER_ERRORS):  # Only the order of eviction is lost.
                        await self._flush(op)
        finally:
            await super().close(op, users)
            for unlock in list(self._unlocks):
                with contextlib.suppress(OSError):
                    await op.wait_for(unlock, shield=True)
            self._read_threads.close()
            self._write_threads.close()
            await op.run_in_thread(journal.close)

    # Finding blocks

    async def refresh(self, op: Operation) -> None:
        is_read = self._journal_file and self._journal_file.try_transfer(self._read_end)
        self._is_local |= bool(is_read)
        if not is_read or self._end.item() != self._known_end:
            await self._catch_up(op)

    async def begin_reading(self, op: Operation) -> Callable[[], None]:
        journal, reader = self.journal, (self._known_end, next(self._reader_numbers))
        end_reading = functools.partial(self._end_reading, reader)
        if self._is_local:
            journal.set_reader(*reader, True, True)
        else:
            await self._read_call(op, journal.set_reader, *reader, True, False)
        try:
            await self.refresh(op)
        except Exception:
            end_reading()
            raise
        return end_reading

    def _end_reading(self, reader: tuple[int, int]) -> None:
        journal = self.journal
        if not self._journal_file:  # The tier is closing, which releases all its locks.
            return
        if self._is_local:
            with contextlib.suppress(OSError):  # Other stores then wait for READER_TIMEOUT_S, once.
                journal.set_reader(*reader, False, True)
            return
        unlock = self.core.runtime.run_in_thread(
            lambda: journal.set_reader(*reader, False, False), self._read_threads
        )
        self._unlocks.add(unlock)
        unlock.add_done_callback(self._unlocks.discard)

    def touch(self, digests: bytes, is_hit: bool = False) -> bytes:
        self._flush_later()
        return self.index.touch(digests, is_hit)

    # Changing what it holds

    async def claim(self, op: Operation, count: int) -> Records:
        claimed = as_records(b"")
        try:
            for _ in range(MAX_CLAIM_ATTEMPTS):
                await self.refresh(op)
                if not (old := self._reserve(count - len(claimed))).size:
                    break
                won = await self._try_to_claim(op, old)
                # `np.concatenate` is slow on records, since it compares all their fields' types.
                claimed = as_records(claimed.tobytes() + won.tobytes())
                if len(claimed) == count:
                    break
            if np.count_nonzero(claimed["stamp"]):
                await self._wait_for_readers(op)
        except Exception:
            try:
                await self.settle(op, _with_state(claimed, FREE, 1))
            finally:
                self.index.unpin(slots_of(claimed))
            raise
        return claimed

    async def settle(self, op: Operation, records: Records) -> None:
        if records.size:
            await self._propose(op, records, UNCONDITIONAL)

    async def shrink(self, op: Operation, failed: Records) -> None:
        slots = sorted(failed["slot"].tolist())
        limit = await self._write_call(op, lambda: self.journal.first_without_room(slots))
        self._lower_limit(limit)

    async def remove(self, op: Operation, digests: bytes, forgotten: Records) -> None:
        await self.refresh(op)
        self.forget_digests(digests)
        # A block that was dropped or evicted just before may have one of these digests too.
        left = set(self._dropped)
        while left:
            slots = np.fromiter(left, np.int32, len(left))
            for start in range(0, slots.size, self.max_claims):
                op.raise_if_stopped()
                now = as_records(
                    self.index.records(slots[start : start + self.max_claims].tobytes())
                )
                await self._propose(op, now[now["state"] == FREE], self._known_end)
            left &= self._dropped
            left.update(self.forget_digests(digests)["slot"].tolist())

    def _slots_within(self, capacity: int) -> int:
        return _journal.slots_within(capacity, self.format.slot_bytes)

    def _drop(self, slots: Integers) -> None:
        super()._drop(slots)
        self._dropped.update(slots.tolist())
        self._flush_later()

    async def _try_to_claim(self, op: Operation, old: Records) -> Records:
        """Propose claims of slots that were just reserved. Return and keep pinned those it gets."""
        is_won = np.zeros(len(old), np.bool_)
        self._dropped.update(old["slot"][old["state"] != FREE].tolist())
        try:
            claims = _with_state(old, CLAIMED, self.journal.owner)
            is_won = await self._propose(op, claims, self._known_end, old["stamp"] == 0)
        except OSError as error:
            if error.errno not in FULL_ERRNOS:
                raise
            if not self._lower_limit(await self._write_call(op, self.journal.table_length)):
                raise
        finally:
            self.index.unpin(slots_of(old[~is_won]))
        self._count_evictions(old)
        return old[is_won]

    async def _wait_for_readers(self, op: Operation) -> None:
        """Wait for the gets of other stores that may be reading what the claimed slots held."""
        end, give_up_at = self._known_end, self.core.clock() + READER_TIMEOUT_S
        while await self._write_call(op, lambda: self.journal.has_reader(self._overdue_end, end)):
            if (now := self.core.clock()) >= give_up_at:
                self._overdue_end = max(self._overdue_end, end)
                return
            await op.sleep_until(now + READER_POLL_S)

    # The journal

    def _open_and_load(self) -> None:
        """On a thread: open the files, and make the index of the table."""
        path = self.transport.local_path(self.source)
        assert path
        self._journal = journal = Journal(os.path.join(path, self.format.folder_name), self.format)
        journal.open(self._slot_count, self._settings.is_private)
        self._known_end, self.index = self._load()

    def _load(self) -> tuple[int, _tables.Index]:
        """On a thread: return the journal's end, and an index that is at least as new as that."""
        journal, claims = self.journal, [as_records(b"")]
        end, index = journal.read(0, 0)[0], _tables.Index(journal.slot_count)
        for first in range(0, journal.table_length(), RECORDS_PER_LOAD):
            index.load(table := journal.read_table(first, RECORDS_PER_LOAD))
            records = as_records(table)
            claims.append(records[records["state"] == CLAIMED])
        index.finish_loading()

        claimed = np.concatenate(claims)
        dead = [owner for owner in set(claimed["stamp"].tolist()) if not journal.is_alive(owner)]
        index.free(slots_of(claimed[np.isin(claimed["stamp"], np.array(dead, np.uint64))]))
        return end, index

    async def _reload(self, op: Operation) -> None:
        self._known_end, index = await op.run_in_thread(self._load)
        index.inherit(self.index)
        old, self.index = [self.index], index
        self._dropped.clear()
        self.core.runtime.run_in_thread(old.clear, self._read_threads)  # Freeing it takes long.

    async def _propose(
        self, op: Operation, records: Records, known_end: int, is_unused: Flags | None = None
    ) -> Flags:
        """Write records, even if the operation is stopped. Return which were not rejected.

        The same call on a thread then takes disk space for the slots that were never used. It
        leaves out those that another process has won, since on some file systems taking space
        writes to the slot.
        """
        journal, first = self.journal, self._known_end

        def append_and_read() -> tuple[bytes, tuple[int, bytes | None]]:
            accepted = journal.append(known_end, records.tobytes())
            if is_unused is not None:
                is_new = is_unused & np.frombuffer(accepted, np.bool_)
                journal.allocate(np.sort(records["slot"][is_new]))
            return accepted, journal.read(first, RECORDS_PER_TURN)

        accepted, (end, newer) = await self._write_call(op, append_and_read)
        self._take_records(first, newer)
        if self._known_end < end:
            await self._catch_up(op, shield=True)
        return np.frombuffer(accepted, np.bool_)

    async def _catch_up(self, op: Operation, shield: bool = False) -> None:
        """Apply all that the journal has now. Any number of operations may be doing so at once."""
        journal, goal = self.journal, None
        while goal is None or self._known_end < goal:
            if not shield:
                op.raise_if_stopped()
            first = self._known_end
            end, records = await self._read_call(op, journal.read, first, RECORDS_PER_TURN)
            goal = end if goal is None else goal
            self._take_records(first, records)
            if records is None and first == self._known_end:
                await self._wait_for_reload(op, shield)
                goal = None  # The journal mends the records that were changing as they were read.

    async def _wait_for_reload(self, op: Operation, shield: bool) -> None:
        """The reload has an operation of its own, so that no get's deadline stops it."""
        index = self.index
        if not self._reloading or not self._reloading.coroutine:
            self._reloading = self.start_in_background("refresh", self._reload)
        while self._reloading.coroutine and self.index is index:
            if not shield:
                op.raise_if_stopped()
            await op.watch(self._reloading)
        if self.index is index:
            raise OSError(errno.EIO, "The store's table cannot be read")

    def _take_records(self, first: int, records: bytes | None) -> None:
        """Apply the result of `Journal.read`, but for what another operation has applied since."""
        skipped = self._known_end - first
        if records and skipped >= 0 and (unseen := records[skipped * RECORD.itemsize :]):
            self.index.apply(unseen)
            self._known_end += len(unseen) // RECORD.itemsize
            if self._dropped:
                self._drop_again(as_records(unseen))

    def _drop_again(self, applied: Records) -> None:
        """Drop the blocks that a flush has brought back, whether it was this store's or another's.

        A slot gets a new block only after a claim. Until a record says that a dropped slot is
        claimed or free, any block in it is therefore the old one.
        """
        slots, has_block = applied["slot"], applied["state"] >= PROBATION
        self._dropped.difference_update(slots[~has_block].tolist())
        if returned := self._dropped.intersection(slots[has_block].tolist()):
            self._drop(np.fromiter(returned, np.int32, len(returned)))

    def _flush_later(self) -> None:
        def start() -> None:
            self._flush_timer = 0
            if self.index.changed_count and not (self.operations.closed or self.core.is_closing):
                self.start_in_background("flush", self._flush)

        if not self._flush_timer:
            self._flush_timer = self.core.timers.set(self.core.clock() + FLUSH_DELAY_S, start)

    async def _flush(self, op: Operation) -> None:
        """Tell the table, and so other processes, which blocks were used or dropped."""
        for _ in range(0, self.index.changed_count, self.max_claims):
            await self.refresh(op)
            changes = as_records(self.index.take_changes(self.max_claims))
            try:
                await self._propose(op, changes[changes["state"] != CLAIMED], self._known_end)
            except OSError:
                self.index.mark_changed(slots_of(changes))
                raise

    async def _read_call(self, op: Operation, function: Callable[..., T], *args: object) -> T:
        running = self.core.runtime.run_in_thread(lambda: function(*args), self._read_threads)
        return await op.wait_for(running, shield=True)

    async def _write_call(self, op: Operation, function: Callable[[], T]) -> T:
        running = self.core.runtime.run_in_thread(function, self._write_threads)
        return await op.wait_for(running, shield=True)


def _with_state(records: Records, state: int, stamp: int) -> Records:
    """Return records of the same slots, with no blocks."""
    new = np.zeros(len(records), RECORD)
    new["slot"], new["state"], new["stamp"] = records["slot"], state, stamp
    return new
