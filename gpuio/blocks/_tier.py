"""What all tiers share: an index of slots, counters, and the calls that a store makes on them.

All of it is used under the context's lock.
"""

import abc
import collections
import errno
import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gpuio._base.errors import DeadlineError, ShortReadError, StalledError
from gpuio._base.priority import Priority
from gpuio._core import (
    Core,
    CoroutineFunction,
    InflightSet,
    Operation,
    OperationGroup,
    close_file,
    io_ops,
)
from gpuio.blocks import _tables
from gpuio.blocks._format import FREE, BlockFormat, Integers, Records, as_records, slots_of
from gpuio.blocks._write_budget import WriteBudget
from gpuio.transports import File, Mode, Source, Transfer, Transport

TIER_ERRORS = OSError, ShortReadError, StalledError
"""A get treats these as misses, unless `Tier.note_error` raises them again."""
FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
FULL_RETRY_S = 30.0
"""So long after a tier has found its disk full, it tries to grow again."""
LOG_INTERVAL_S = 60.0
_NOTED = "The failure is that of the tier "
BATCH_BYTES = 128 << 20
BATCH_PIECES = 32768
"""A batch costs the event loop much the same at any size, so a GPU's bus needs large ones."""


class TierSettings(NamedTuple):
    """What a store gives each of its tiers."""

    core: Core
    operations: InflightSet[Operation]
    """The store's operations, which its close waits for."""
    format: BlockFormat
    gpus: list[int]
    """The GPUs that the layers are on."""
    is_private: bool


class Tier(abc.ABC):
    """A place that holds blocks, each in one slot. A subclass says how their bytes are reached.

    A new block takes three steps: `claim` gives it a slot, `write` stores its bytes, and `settle`
    lets it be found.
    """

    write_bytes: ClassVar[int]
    """How many bytes of puts may be in flight in each priority class."""
    max_blocks = _tables.MAX_SLOTS
    """The most blocks in one `read` or `write`."""
    max_claims = _tables.MAX_SLOTS
    needs_checksums_first = False
    """Whether a block takes one `write`, whose records must have their checksums already."""
    has_zero_padding = False
    """Whether the padding of every trailer is zeros already, so that it need not be written."""
    address = 0
    """Where the slots are in this process's memory, if they are."""
    keep: object = None
    """This keeps that memory alive."""
    index: _tables.Index
    """It is set by `open`."""

    def __init__(
        self, settings: TierSettings, source: Source, transport: Transport, capacity: int
    ) -> None:
        self.core, self.operations, self.format = settings[:3]
        self.source, self.transport, self.name = source, transport, source.text
        self.counts = collections.Counter[str]()
        self.budget = WriteBudget(self.write_bytes)
        self.incoming: dict[bytes, Operation] = {}
        """By digest, the operation that is copying a block here from another tier."""
        self._settings = settings
        self._slot_count = min(self._slots_within(capacity), _tables.MAX_SLOTS)
        if self._slot_count < 1:
            raise ValueError(
                f"{self.name}: a capacity of {capacity} bytes is too small for one block of "
                f"{self.format.block_bytes} bytes and its checksums"
            )
        self._full_until = self._quiet_until = 0.0

    @abc.abstractmethod
    async def open(self, op: Operation) -> None:
        """Find the blocks that the tier has. `close` is called even if this fails."""

    async def close(self, op: Operation, users: Collection[Operation]) -> None:  # noqa: B027
        """Release what the tier holds. `users` are complete, but may be stuck."""

    def on_closing(self) -> None:  # noqa: B027
        """Stop any work in the background that the close need not wait for."""

    def stats(self) -> collections.Counter[str]:
        index, stats = self.index, self.counts.copy()
        stats.update(blocks=index.block_count, bytes=index.block_bytes, capacity_blocks=index.limit)
        return stats

    # Finding blocks

    async def refresh(self, op: Operation) -> None:  # noqa: B027
        """Learn what other processes have changed."""

    async def refresh_all(self, op: Operation) -> None:
        """Do as `refresh` does, but miss no change, however long that takes."""
        await self.refresh(op)

    async def begin_reading(self, op: Operation) -> Callable[[], None] | None:
        """Keep other processes from overwriting blocks. Return what to call to end that."""
        return None

    def find(self, digests: bytes) -> Integers:
        """Return each digest's slot, or -1."""
        return np.frombuffer(self.index.find(digests), np.int32)

    def touch(self, digests: bytes, is_hit: bool = False) -> bytes:
        """See `Index.touch`."""
        return self.index.touch(digests, is_hit)

    # Moving bytes

    def offsets_of(self, blocks: Records) -> Integers:
        """Return where each block begins in its file."""
        return blocks["slot"].astype(np.int64) * self.format.slot_bytes

    async def read(self, op: Operation, blocks: Records, transfers: list[Transfer]) -> None:
        await self._move(op, "read", blocks, transfers)
        self.counts["read_bytes"] += sum(each.nbytes for each in transfers)

    async def write(self, op: Operation, blocks: Records, transfers: list[Transfer]) -> None:
        await self._move(op, "write", blocks, transfers)
        self.counts["written_bytes"] += sum(each.nbytes for each in transfers)

    def blocks_per_read(self, nbytes: int, pieces: int) -> int:
        """Return how many blocks make a batch, if each moves so many bytes in so many pieces."""
        return max(min(BATCH_BYTES // nbytes, BATCH_PIECES // pieces, self.max_blocks), 1)

    def blocks_per_write(self) -> int:
        nbytes = self.format.slot_bytes
        most = min(self.blocks_per_read(nbytes, self.format.layer_count), self.max_claims)
        return max(min(most, self.write_bytes // 2 // nbytes), 1)

    # Changing what it holds

    async def claim(self, op: Operation, count: int) -> Records:
        """Take and pin up to so many slots for new blocks. Return the records that they had."""
        old = self._reserve(count)
        self._count_evictions(old)
        return old

    async def settle(self, op: Operation, records: Records) -> None:
        """End claims, even if the operation is stopped. Each slot gets a block, or becomes free."""
        self.index.apply(records.tobytes())

    async def shrink(self, op: Operation, failed: Records) -> None:
        """Use fewer slots, since the disk had no room for these."""
        self._lower_limit(int(failed["slot"].min()))

    def forget(self, blocks: Records) -> None:
        """Free the slots that still hold these blocks. Other processes may learn of it later."""
        now = as_records(self.index.records(slots_of(blocks)))
        self._drop(blocks["slot"][now["digest"] == blocks["digest"]])

    def forget_digests(self, digests: bytes) -> Records:
        """Do as `forget` does, for every block that has one of these digests. Return those."""
        forgotten = [as_records(b"")]
        while (slots := np.unique((found := self.find(digests))[found >= 0])).size:
            forgotten.append(as_records(self.index.records(slots.tobytes())))
            self._drop(slots)
        return np.concatenate(forgotten)

    async def remove(self, op: Operation, digests: bytes, forgotten: Records) -> None:  # noqa: B027
        """Finish what `forget_digests` has begun, so that a restart does not find those blocks."""

    # Failures and work in the background

    def note_error(self, op: Operation, error: Exception) -> None:
        """Count a failure of the tier, and log some. Raise it if it is the operation's own end."""
        if op.stop_reason or op.is_stalled or isinstance(error, DeadlineError):
            raise error
        if any(note.startswith(_NOTED) for note in getattr(error, "__notes__", ())):
            return  # It was the failure of the tier that a block was being copied from.
        error.add_note(f"{_NOTED}{self.name}")
        self.counts["errors"] += 1
        if (now := self.core.clock()) >= self._quiet_until:
            self._quiet_until = now + LOG_INTERVAL_S
            self.core.log.add(logging.WARNING, "The tier %s has failed: %s", self.name, str(error))

    def start_in_background(
        self, verb: str, work: Callable[[Operation], Awaitable[None]]
    ) -> Operation:
        """Start an operation with no request. Its failure is counted, and raised to nobody."""

        async def run() -> None:
            try:
                await work(op)
            except TIER_ERRORS as error:
                self.note_error(op, error)
                raise

        op = Operation(self.core, verb, self.name, Priority.BACKGROUND)
        op.inflight, op.has_buffer = self.operations, False
        self.core.start(op, run())
        return op

    # For subclasses

    def _slots_within(self, capacity: int) -> int:
        return capacity // self.format.slot_bytes

    @abc.abstractmethod
    async def _move(
        self, op: Operation, verb: str, blocks: Records, transfers: list[Transfer]
    ) -> None:
        """Carry out transfers whose offsets come from `offsets_of`."""

    async def _run_child(
        self,
        op: Operation,
        verb: str,
        source: Source,
        transfers: Sequence[Transfer],
        function: CoroutineFunction,
        *args: object,
    ) -> Any:
        """Do one thing on the target in a child, which is all that is stuck if the target hangs."""
        async with OperationGroup(op, self.operations) as group:
            child = group.start(verb, transfers, function, *args, source=source.text)
        return child.result

    async def _call(self, op: Operation, verb: str, source: Source, *args: object) -> Any:
        """Call the transport's method of this name, which moves no data."""
        method = getattr(self.transport, verb)
        arguments = self.transport, source, lambda target: method(target, source, *args)
        return await self._run_child(op, verb, source, (), io_ops.metadata_op, *arguments)

    async def _make_index(self, op: Operation) -> None:
        self.index = await op.run_in_thread(lambda: _tables.Index(self._slot_count))

    def _reserve(self, count: int) -> Records:
        if self._full_until and self.core.clock() >= self._full_until:
            self._full_until = 0.0
            self.index.set_limit(self.index.slot_count)
        return as_records(self.index.reserve(count))

    def _drop(self, slots: Integers) -> None:
        """Free slots that have blocks."""
        self.index.free(slots.tobytes())

    def _count_evictions(self, old: Records) -> None:
        self.counts["evictions"] += int(np.count_nonzero(old["state"] != FREE))

    def _lower_limit(self, limit: int) -> bool:
        is_lower = limit < self.index.limit
        if is_lower:
            self.index.set_limit(limit)
            self._full_until = self.core.clock() + FULL_RETRY_S
        return is_lower


class SingleFileTier(Tier):
    """A tier whose slots are side by side in one open file, so that a batch is one transfer."""

    _file: File | None = None
    _file_source: Source

    async def close(self, op: Operation, users: Collection[Operation]) -> None:
        file, self._file, self.keep = self._file, None, None
        if file:
            await close_file(op, file, users)

    async def _open_file(self, op: Operation, source: Source, mode: Mode, size: int = 0) -> File:
        """Open a file on the operation itself, so that a stop cannot lose one that was opened."""
        transport = self.transport
        return await io_ops.metadata_op(
            op, transport, source, lambda target: transport.open(target, source, mode, size)
        )

    async def _move(
        self, op: Operation, verb: str, blocks: Records, transfers: list[Transfer]
    ) -> None:
        arguments = self.transport, self._file, self._file_source
        await self._run_child(op, verb, self.source, transfers, io_ops.transfer, *arguments)
