"""What a context's chunked arrays share: threads, a memory budget, and a cache on the host."""

import collections
import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Hashable
from typing import Any

from gpuio._base.priority import Priority
from gpuio._core import PAUSE, Core, Operation, WaitingFor
from gpuio._runtime.gil import clear_paced
from gpuio._runtime.thread_pool import Errands
from gpuio.chunked._assembly import MAX_TILE_BYTES, TileJob, Workspace
from gpuio.device import HOST
from gpuio.formats.chunk_codecs import Bytes
from gpuio.formats.chunk_layout import ChunkIndex

MIN_BUDGET_BYTES = 128 << 20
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
        self.thread_count = min(core.options.threads, core.options.cores)
        self.threads = Errands(self.thread_count)
        self.cache = LruCache(core.options.cache_bytes)
        """It holds the decoded chunks."""
        self.files = LruCache(MAX_FILE_VERSIONS_BYTES)
        """It holds the files' versions, and the shards' indices."""
        self.decoding: dict[Hashable, Operation] = {}
        """For the key of each chunk that is on its way to the cache, the tile that brings it."""
        self.ticks = itertools.count(1)
        """These put fetches and the checks of files in order."""
        self.budget_bytes = max(MIN_BUDGET_BYTES, 2 * self.thread_count * MAX_TILE_BYTES)
        # Each class has its own budget, so that an urgent fetch never waits for a bulk one's.
        self._budgets = [MemoryBudget(self.budget_bytes) for _ in Priority]
        self._workspaces = collections.defaultdict[int, list[Workspace]](list)
        self._core, self._users = core, 0

    @classmethod
    def acquire(cls, core: Core) -> "ChunkResources":
        if core not in _of_context:
            _of_context[core] = cls(core)
        _of_context[core]._users += 1
        return _of_context[core]

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            del _of_context[self._core]
            self._workspaces.clear()
            for entries in filter(None, (self.cache.entries, self.files.entries)):
                clear = functools.partial(clear_paced, entries)
                self._core.runtime.run_in_thread(clear, self.threads)
            self.threads.close()

    @contextlib.asynccontextmanager
    async def reserving(self, op: Operation, nbytes: int) -> AsyncIterator[None]:
        """Wait until the tiles in flight leave room for so many more bytes, and hold that room."""
        while not await (budget := self._budgets[op.priority]).take(op, nbytes):
            pass
        try:
            yield
        finally:
            budget.give_back(nbytes)

    async def run(self, op: Operation, job: TileJob) -> dict[ChunkIndex, Bytes]:
        """Have a thread do a tile's work, and return what that returns."""
        device = HOST if job.device is None else job.device
        idle, allocate = self._workspaces[device], self._core.gpus.scratch_pool.allocate

        def work() -> dict[ChunkIndex, Bytes]:
            try:
                workspace = idle.pop()
            except IndexError:
                workspace = Workspace(device, allocate)
            decoded = job.run(workspace)
            if not workspace.is_oversized and len(idle) < self.thread_count:
                idle.append(workspace)
            return decoded

        op.raise_if_stopped()
        # The target is not to blame for this wait, in which the application's kernels may share.
        with op.waiting(WaitingFor.GPU):
            return await op.run_in_thread(work, self.threads)


_of_context: dict[Core, ChunkResources] = {}
