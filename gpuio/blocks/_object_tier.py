"""A tier with a file for each block, for a bucket or a server's folder, where there are no locks.

A file's name has its block's digest, checksum and size, and the file appears only once it is whole.
So a listing is the index, and stores on any hosts can share the folder. Slots only count blocks.
"""

import contextlib
import functools
import re
from collections.abc import Collection

import numpy as np

from gpuio._base.source import file_in
from gpuio._core import Operation, OperationGroup, io_ops
from gpuio._runtime.gil import clear_paced, paced
from gpuio.blocks._format import DIGEST, FREE, PROBATION, RECORD, Integers, Records, slots_of
from gpuio.blocks._tier import Tier
from gpuio.transports import Capability, DirEntry, Mode, Transfer

NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{8})-([1-9][0-9]{0,9})")
MIN_LISTING_INTERVAL_S = 1.0
LISTING_SHARE = 0.02
"""At most this share of the time is spent on listing the folder again."""
FILES_PER_TURN = 1024
MAX_REMOVALS = 16

Files = list[tuple[bytes, str]]
"""The digest and the name of each file."""


class ObjectTier(Tier):
    write_bytes = 256 << 20
    max_blocks = 1
    needs_checksums_first = True

    _listing: Operation | None = None

    async def open(self, op: Operation) -> None:
        self._folder = file_in(self.source, self.format.folder_name)
        self._removals: dict[bytes, dict[str, Operation]] = {}
        """By digest and name, the operation that is removing each file, or has failed to."""
        self._removed_since_listing: set[bytes] | None = None
        self._unsettled: set[bytes] = set()
        """The digests of the blocks being written. Their puts decide whether those are kept."""
        await self._make_index(op)
        if Capability.FOLDERS in self.transport.capabilities:
            await self._call(op, "mkdir", self._folder, True, True)
        await self._list(op)

    def on_closing(self) -> None:
        if self._listing and not self._listing.is_complete:
            self.core.cancel(self._listing)

    async def refresh(self, op: Operation) -> None:
        """Look for other stores' blocks in the background, since a listing may take long."""
        is_idle = not self._listing or self._listing.is_complete
        if is_idle and self.core.clock() >= self._next_listing_at and not self.operations.closed:
            self._listing = self.start_in_background("refresh", self._list)

    async def refresh_all(self, op: Operation) -> None:
        group = OperationGroup(op)
        if self._listing:  # This one may have begun before the latest change.
            await group.watch([self._listing])
        if not self._listing or self._listing.is_complete:
            self._listing = self.start_in_background("refresh", self._list)
        await group.watch([listing := self._listing])
        if listing.error:
            raise listing.error

    def offsets_of(self, blocks: Records) -> Integers:
        return np.zeros(len(blocks), np.int64)

    async def claim(self, op: Operation, count: int) -> Records:
        old = await super().claim(op, count)
        try:
            await self._remove_now(op, _files_of(old[old["state"] != FREE]))
        except Exception:
            self.index.unpin(slots_of(old))
            raise
        return old

    async def settle(self, op: Operation, records: Records) -> None:
        has_block = records["state"] != FREE
        self._unsettled.difference_update(records["digest"].tolist())
        # A listing may have found another store's file of this name, which must not count twice.
        self.forget_digests(records["digest"][has_block].tobytes())
        self.index.apply(records.tobytes())
        unwanted = records[~has_block]
        self._remove_later(_files_of(unwanted[self.find(unwanted["digest"].tobytes()) < 0]))

    def forget(self, blocks: Records) -> None:
        super().forget(blocks)
        self._remove_later(_files_of(blocks))

    async def remove(self, op: Operation, digests: bytes, forgotten: Records) -> None:
        files = _files_of(np.concatenate((forgotten, self.forget_digests(digests))))
        # A block that was evicted may still have its file, which a listing could bring back.
        for digest in np.frombuffer(digests, DIGEST).tolist() if self._removals else ():
            files += [(digest, name) for name in self._removals.get(digest, ())]
        await self._remove_now(op, files)

    async def _move(
        self, op: Operation, verb: str, blocks: Records, transfers: list[Transfer]
    ) -> None:
        ((digest, name),) = _files_of(blocks)
        if verb == "write":
            self._unsettled.add(digest)
        # The removal of the block's earlier file might otherwise take the new one.
        while verb == "write" and (removal := self._removals.get(digest, {}).get(name)):
            if removal.is_complete:
                self._end_removal(digest, name)
            else:
                await OperationGroup(op).watch([removal])
        source, mode = file_in(self._folder, name), Mode.READ if verb == "read" else Mode.REPLACE
        arguments = self.transport, source, mode, False, False
        await self._run_child(op, verb, source, transfers, io_ops.transfer_by_name, *arguments)

    # Removing files. That is done in the background, so that no cancel leaves a file uncounted.

    def _remove_later(self, files: Files) -> Operation | None:
        work = functools.partial(self._remove_files, files)
        return self.start_in_background("drop", work) if files else None

    async def _remove_now(self, op: Operation, files: Files) -> None:
        if removal := self._remove_later(files):
            await OperationGroup(op).watch([removal])
            if removal.error:
                raise removal.error

    async def _remove_files(self, files: Files, op: Operation) -> None:
        for digest, name in files:
            self._removals.setdefault(digest, {})[name] = op
        async with OperationGroup(op, self.operations) as group:
            for number, (digest, name) in enumerate(files, 1):
                await group.wait(leave=MAX_REMOVALS - 1)
                group.start("drop", (), self._remove_file, op, digest, name)
                if not number % MAX_REMOVALS:
                    await op.next_turn()

    async def _remove_file(
        self, op: Operation, parent: Operation, digest: bytes, name: str
    ) -> None:
        if name in self._removals.get(digest, ()):
            with contextlib.suppress(FileNotFoundError):
                await self._call(op, "remove", file_in(self._folder, name))
            if self._removals.get(digest, {}).get(name) is parent:
                self._end_removal(digest, name)

    def _end_removal(self, digest: bytes, name: str) -> None:
        del self._removals[digest][name]
        if not self._removals[digest]:
            del self._removals[digest]
        if self._removed_since_listing is not None:
            self._removed_since_listing.add(digest)

    # Listing

    async def _list(self, op: Operation) -> None:
        """Add the files that the index lacks, oldest first, and evict what exceeds the capacity."""
        started_at = self.core.clock()
        removed = self._removed_since_listing = set()
        removals = (
            (digest, *each) for digest, names in self._removals.items() for each in names.items()
        )
        self._remove_later([(digest, name) for digest, name, last in removals if last.is_complete])
        try:
            try:
                entries = await self._call(op, "scandir", self._folder)
            except FileNotFoundError:  # A bucket's folder may vanish with its last object.
                entries = []
            blocks = await op.run_in_thread(lambda: self._parse(entries))
            for start in range(0, len(blocks), FILES_PER_TURN):
                await self._add(op, blocks[start : start + FILES_PER_TURN], removed)
                await op.next_turn()
        finally:
            self._removed_since_listing, now = None, self.core.clock()
            interval_s = max((now - started_at) / LISTING_SHARE, MIN_LISTING_INTERVAL_S)
            self._next_listing_at = now + interval_s

    def _parse(self, entries: list[DirEntry]) -> Records:
        """On a thread: return the records of the files that are blocks, oldest first."""
        blocks, count = np.zeros(len(entries), RECORD), 0
        for entry in paced(entries):
            name = NAME.fullmatch(entry.name)
            if name and not entry.is_dir and (nbytes := int(name[3])) <= self.format.slot_bytes:
                digest, checksum = bytes.fromhex(name[1]), int(name[2], 16)
                blocks[count] = digest, max(entry.mtime_ns, 0), 0, checksum, nbytes, PROBATION, 0
                count += 1
        clear_paced(entries)
        return blocks[blocks["stamp"][:count].argsort()]

    async def _add(self, op: Operation, blocks: Records, removed: Collection[bytes]) -> None:
        blocks = blocks[self.find(blocks["digest"].tobytes()) < 0]
        is_new = [
            each not in removed and each not in self._removals and each not in self._unsettled
            for each in blocks["digest"].tolist()
        ]
        blocks = blocks[is_new]
        while blocks.size and (old := self._reserve(len(blocks))).size:
            added, blocks = blocks[: len(old)], blocks[len(old) :]
            added["slot"], added["stamp"] = old["slot"], self.index.clock + 1
            self.index.apply(added.tobytes())
            self.index.unpin(slots_of(added[::-1]))
            self._count_evictions(old)
            await self._remove_now(op, _files_of(old[old["state"] != FREE]))


def _files_of(blocks: Records) -> Files:
    fields = blocks[["digest", "checksum", "nbytes"]].tolist()
    return [(digest, f"{digest.hex()}-{checksum:08x}-{size}") for digest, checksum, size in fields]
