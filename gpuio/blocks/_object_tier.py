"""A tier with a file for each block, for a bucket or a server's folder, where there are no locks.

A file's name has its block's digest and checksum, and the file appears only once it is whole. So a
listing is the index, and stores on any hosts can share the folder. The slots only count the blocks.
"""

import contextlib
import re
from collections.abc import Collection

import numpy as np

from gpuio._base.source import Source, file_in
from gpuio._core import Operation, OperationGroup, io_ops
from gpuio._runtime.gil import clear_paced, paced
from gpuio.blocks._format import FREE, PROBATION, RECORD, Integers, Records, slots_of
from gpuio.blocks._tier import Tier
from gpuio.transports import Capability, DirEntry, Mode, Transfer

NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{8})")
MIN_LISTING_INTERVAL_S = 1.0
LISTING_SHARE = 0.02
"""At most this share of the time is spent on listing the folder again."""
FILES_PER_TURN = 1024
MAX_REMOVALS = 16


class ObjectTier(Tier):
    write_bytes = 256 << 20
    max_blocks = 1

    _listing: Operation | None = None

    async def open(self, op: Operation) -> None:
        self._folder = file_in(self.source, self.format.folder_name)
        self._removals: dict[bytes, Operation] = {}
        """By digest, the operations that are removing files."""
        self._removed_since_listing: set[bytes] | None = None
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
        await group.watch([self._listing])

    def offsets_of(self, blocks: Records) -> Integers:
        return np.zeros(len(blocks), np.int64)

    async def claim(self, op: Operation, count: int) -> Records:
        old = await super().claim(op, count)
        try:
            await self._remove_files(op, old[old["state"] != FREE])
        except Exception:
            self.index.unpin(slots_of(old))
            raise
        return old

    async def settle(self, op: Operation, records: Records) -> None:
        has_block = records["state"] != FREE
        # A listing may have found the file already, and its name must not be evicted twice.
        self.forget_digests(records["digest"][has_block].tobytes())
        self.index.apply(records.tobytes())
        unwanted = records[~has_block]
        self._remove_later(unwanted[self.find(unwanted["digest"].tobytes()) < 0])

    def forget(self, blocks: Records) -> None:
        super().forget(blocks)
        self._remove_later(blocks)

    async def remove(self, op: Operation, digests: bytes, forgotten: Records) -> None:
        await self._remove_files(op, np.concatenate((forgotten, self.forget_digests(digests))))

    async def _move(
        self, op: Operation, verb: str, blocks: Records, transfers: list[Transfer]
    ) -> None:
        (block,) = blocks
        # The removal of the block's earlier file might otherwise take the new one.
        while verb == "write" and (removal := self._removals.get(bytes(block["digest"]))):
            await OperationGroup(op).watch([removal])
        source, mode = self._file_of(block), Mode.READ if verb == "read" else Mode.REPLACE
        arguments = self.transport, source, mode, False, False
        await self._run_child(op, verb, source, transfers, io_ops.transfer_by_name, *arguments)

    def _file_of(self, block: np.void) -> Source:
        return file_in(self._folder, f"{bytes(block['digest']).hex()}-{block['checksum']:08x}")

    # Removing files

    def _remove_later(self, blocks: Records) -> None:
        if blocks.size:
            self.start_in_background("drop", lambda op: self._remove_files(op, blocks))

    async def _remove_files(self, op: Operation, blocks: Records) -> None:
        async with OperationGroup(op, self.operations) as group:
            for number, block in enumerate(blocks, 1):
                await group.wait(leave=MAX_REMOVALS - 1)
                group.start("drop", (), self._remove_file, block)
                if not number % MAX_REMOVALS:
                    await op.next_turn()

    async def _remove_file(self, op: Operation, block: np.void) -> None:
        digest = bytes(block["digest"])
        self._removals[digest] = op
        try:
            with contextlib.suppress(FileNotFoundError):
                await self._call(op, "remove", self._file_of(block))
        finally:
            if self._removals.get(digest) is op:
                del self._removals[digest]
            if self._removed_since_listing is not None:
                self._removed_since_listing.add(digest)
        # A listing may have found the file while it waited for its turn.
        found = self.index.records((slots := self.find(digest))[slots >= 0].tobytes())
        if np.frombuffer(found, RECORD)["checksum"].tolist() == [block["checksum"]]:
            self.forget_digests(digest)

    # Listing

    async def _list(self, op: Operation) -> None:
        """Add the files that the index lacks, oldest first, and evict what exceeds the capacity."""
        started_at = self.core.clock()
        removed = self._removed_since_listing = set()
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
            if not entry.is_dir and (name := NAME.fullmatch(entry.name)):
                digest, checksum = bytes.fromhex(name[1]), int(name[2], 16)
                nbytes = min(entry.size, self.format.slot_bytes)
                blocks[count] = digest, max(entry.mtime_ns, 0), 0, checksum, nbytes, PROBATION, 0
                count += 1
        clear_paced(entries)
        return blocks[blocks["stamp"][:count].argsort()]

    async def _add(self, op: Operation, blocks: Records, removed: Collection[bytes]) -> None:
        blocks = blocks[self.find(blocks["digest"].tobytes()) < 0]
        digests = blocks["digest"].tolist()
        blocks = blocks[[each not in removed and each not in self._removals for each in digests]]
        while blocks.size and (old := self._reserve(len(blocks))).size:
            added, blocks = blocks[: len(old)], blocks[len(old) :]
            added["slot"], added["stamp"] = old["slot"], self.index.clock + 1
            self.index.apply(added.tobytes())
            self.index.unpin(slots_of(added[::-1]))
            self._count_evictions(old)
            await self._remove_files(op, old[old["state"] != FREE])
