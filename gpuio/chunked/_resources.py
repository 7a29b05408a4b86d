"""All of a context's chunked arrays share its decoding threads, a memory budget and a cache.

## Threads and memory

Chunks are decoded on the host, without the GIL, by one thread for each core, up to 32. If the
context's option `threads` is set, it limits those too. Urgent requests have as many threads of
their own. gzip and zstd are quicker with the packages `isal` and `backports.zstd`, which the extra
`chunked` installs. The threads also read those chunks of a local disk that the page cache holds.
Such a read counts in `ctx.stats()`, but waits in no target's queue, and has no trace record.

| Memory on the host | Limit |
|---|---|
| The cache of decoded chunks | The context's `cache_bytes` |
| Chunks in flight | For each priority class, 24 MiB for each thread, and at least 128 MiB |
| Idle buffers, which are kept for reuse | As much as one class may have in flight |
| Each thread's own buffers, until it is idle | One chunk as it is stored, and one decoded |
| Pinned buffers, for a GPU | 16 MiB for each thread, and up to as much on the GPU |

Chunks in flight count by their decoded size, and their stored bytes come on top. A chunk that is
larger than that limit goes alone. All this memory is taken as it is needed, and is freed when the
context's last chunked array is closed.

The cache is apart from [that of other arrays][array-cache], and drops the least recently used
chunk. A fetch with `cache=False`, or of more than half the cache, keeps nothing. Fetches that need
the same chunk at once decode it once. There is no automatic read-ahead, so use `prefetch` or
`gpuio.batches`, which shuffles in [an order that suits chunks][chunked-shuffled-order]. In
`ctx.stats()["cache"]`, a miss is one chunk that had to be decoded.
"""

import collections
import itertools
from collections.abc import Callable, Hashable
from typing import Any

from gpuio._base.priority import Priority
from gpuio._core import PAUSE, Core, Operation, WaitingFor
from gpuio._runtime.gil import paced
from gpuio._runtime.thread_pool import Errands
from gpuio.chunked._assembly import TileJob
from gpuio.chunked._decoders import DecoderThreads
from gpuio.chunked._files import StoreFiles
from gpuio.chunked._native import BufferPool
from gpuio.chunked._staging import StagingPool
from gpuio.chunked._tiles import MAX_TILE_BYTES
from gpuio.transports import INLINE_BYTES, Transport

MIN_BUDGET_BYTES = 128 << 20
TILES_PER_THREAD = 1.5
"""A class has room for this many whole tiles, so some are read while the others are decoded."""
MAX_MAPPINGS = 16384
"""Linux allows a process about 65,000 mappings, and a large cache of small chunks could need more.
At that limit even `munmap` fails, whenever it would split a mapping."""
ENTRY_BYTES = 1024
"""The cache counts this much for each entry's objects."""
MAX_FILE_VERSIONS_BYTES = 64 << 20


class LruCache:
    """Values by key, of which the least recently used are dropped to stay within a size."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.nbytes = capacity, 0
        self.entries = collections.OrderedDict[Hashable, tuple[Any, int]]()

    def get(self, key: Hashable) -> Any:
        if not (entry := self.entries.get(key)):
            return None
        self.entries.move_to_end(key)
        return entry[0]

    def put(self, key: Hashable, value: object, nbytes: int = 0) -> None:
        self.nbytes -= self.entries.pop(key, (None, 0))[1]
        if (nbytes := nbytes + ENTRY_BYTES) <= self.capacity:
            self.entries[key] = value, nbytes
            self.nbytes += nbytes
        while self.nbytes > self.capacity:
            self.nbytes -= self.entries.popitem(last=False)[1][1]


class MemoryBudget:
    """Admits tiles in the order of their arrival. One that is larger than the budget runs alone."""

    def __init__(self, nbytes: int) -> None:
        self._limit, self._used = nbytes, 0
        self._waiting = collections.OrderedDict[Operation, None]()

    def try_take(self, nbytes: int) -> bool:
        """Take room if that needs no wait."""
        if can_take := not self._waiting and self._has_room(nbytes):
            self._used += nbytes
        return can_take

    async def take(self, op: Operation, nbytes: int) -> bool:
        """Wait for room. Return False, with nothing taken, if the operation has been promoted."""
        self._waiting[op], priority = None, op.priority
        try:
            with op.waiting(WaitingFor.OPERATIONS):
                while next(iter(self._waiting)) is not op or not self._has_room(nbytes):
                    op.raise_if_stopped()
                    if op.priority is not priority:
                        return False
                    await PAUSE
            self._used += nbytes
            return True
        finally:
            del self._waiting[op]
            self._wake_first()

    def give_back(self, nbytes: int) -> None:
        self._used -= nbytes
        self._wake_first()

    def _has_room(self, nbytes: int) -> bool:
        return not self._used or self._used + nbytes <= self._limit

    def _wake_first(self) -> None:
        if self._waiting:
            next(iter(self._waiting)).wake()


class ChunkResources:
    """They last while one of the context's chunked arrays is open. Use them under its lock."""

    def __init__(self, core: Core) -> None:
        self.thread_count = core.options.decode_threads
        self.budget_bytes = max(
            MIN_BUDGET_BYTES, int(TILES_PER_THREAD * self.thread_count * MAX_TILE_BYTES)
        )
        self.buffers = BufferPool(self.budget_bytes, MAX_MAPPINGS)
        self.stagings = StagingPool(core.gpus.scratch_pool.allocate)
        self.threads = Errands(self.thread_count)
        """These plan the selections that would take the event loop too long."""
        self.cache = LruCache(core.options.cache_bytes)
        """It holds the decoded chunks."""
        self.files = LruCache(MAX_FILE_VERSIONS_BYTES)
        """It holds the files' versions, and the shards' indices."""
        self.decoding: dict[Hashable, Operation] = {}
        """For the key of each chunk that is on its way to the cache, the tile that brings it."""
        self.ticks = itertools.count(1)
        """These put fetches and the checks of files in order."""
        # Each class has its own budget, so that an urgent fetch never waits for a bulk one's.
        self._budgets = [MemoryBudget(self.budget_bytes) for _ in Priority]
        # Urgent tiles have their own threads too, because a tile that has begun is not interrupted.
        self._decoders = DecoderThreads(core, self.thread_count)
        self._urgent_decoders = DecoderThreads(core, self.thread_count)
        self._core, self._users = core, 0

    @classmethod
    def acquire(cls, core: Core) -> "ChunkResources":
        if core not in _of_context:
            _of_context[core] = cls(core)
        _of_context[core]._users += 1
        return _of_context[core]

    def files_of(
        self,
        op: Operation,
        transport: Transport,
        check_changes: bool,
        count_own_changes: Callable[[], int],
    ) -> StoreFiles:
        """Return a new view of a source's files, which knows no version of any yet."""
        shared = self.files, self.buffers, self.ticks
        return StoreFiles(op, transport, *shared, check_changes, count_own_changes)

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            del _of_context[self._core]
            self._decoders.close()
            self._urgent_decoders.close()
            self.stagings.clear()
            self._core.runtime.run_in_thread(self._free_memory, self.threads)
            self.threads.close()

    def _free_memory(self) -> None:
        self.buffers.close()
        for entries in (self.cache.entries, self.files.entries):
            for _ in paced(range(len(entries))):
                entries.popitem()

    async def reserve(self, op: Operation, nbytes: int) -> MemoryBudget:
        """Wait until the tiles in flight leave room for so many more bytes, and take that room.

        Return the budget to give it back to.
        """
        while True:
            budget = self._budgets[op.priority]
            if budget.try_take(nbytes) or await budget.take(op, nbytes):
                return budget

    async def run(self, op: Operation, job: TileJob) -> None:
        """Do a tile's work. When this ends, however it does, no thread touches the result."""
        op.raise_if_stopped()
        if not job.is_for_gpu and not job.encoded_count and job.nbytes <= INLINE_BYTES:
            job.copy()
        else:
            await self._run_on_threads(op, job)
        if job.error:
            raise job.error
        op.raise_if_stopped()

    async def _run_on_threads(self, op: Operation, job: TileJob) -> None:
        is_urgent = op.priority is Priority.URGENT
        decoders = self._urgent_decoders if is_urgent else self._decoders
        decoders.add(job)
        # The target is not to blame for this wait, in which the application's kernels may share.
        before, op.waiting_for = op.waiting_for, WaitingFor.GPU
        while not job.is_done:
            await PAUSE
            if op.stop_reason:
                job.stop()
                if decoders.remove(job):
                    break
            elif op.priority is Priority.URGENT and not is_urgent and decoders.remove(job):
                is_urgent, decoders = True, self._urgent_decoders
                decoders.add(job)
        op.waiting_for = before


_of_context: dict[Core, ChunkResources] = {}
