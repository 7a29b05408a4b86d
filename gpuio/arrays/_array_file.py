"""An array's file, from its opening to its close.

The array holds one `FileSnapshot`: the file that its name led to when it was last opened. Before
each fetch or store, `is_current` asks whether the name still leads there, and whether the array is
still at the same place in it. If that cannot be told at once, a *revalidation* finds out. That is
an operation which all the waiting requests share, and it opens a new snapshot if one is needed.
"""

import contextlib
import errno
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from gpuio._base.errors import FormatError
from gpuio._base.priority import Priority
from gpuio._core import Core, Operation, OperationGroup, close_file, join_all, syncs
from gpuio.arrays import _opening
from gpuio.arrays._cache_manager import CacheManager
from gpuio.arrays._file_snapshot import FileSnapshot
from gpuio.arrays._opening import OpenArgs
from gpuio.arrays._readahead import ReadAhead
from gpuio.arrays._storage import Storage
from gpuio.transports import Capability, File, Mode, Source, Transport

_VERBS_THAT_USE_A_SNAPSHOT = ("fetch", "prefetch", "store", "view", "stat")
_NAME_IS_GONE = (FileNotFoundError, NotADirectoryError, PermissionError)
"""These say that the name leads to no file that can be opened, so the array keeps its snapshot."""
MAX_SETTLING_S = 0.05
"""A fetch never waits longer than this for a file's timestamps to settle."""
READ_TWICE_BYTES = 1 << 20
"""Reading this much twice is quicker than waiting for a file's timestamps to settle."""


class FileGeneration(NamedTuple):
    """While this stays the same, nobody has changed what an array holds."""

    snapshot: FileSnapshot
    changes: int
    invalidations: int


class StaleFormatError(OSError, FormatError):
    """The `ESTALE` of a store, when the cause is one for which a fetch raises `FormatError`."""


class ArrayFile(Storage):
    """The file behind one array, whichever snapshot of it is current.

    Its coroutines and `is_current` run under the context's lock.
    """

    # These two are set once the file is open.
    snapshot: FileSnapshot
    readahead: ReadAhead

    def __init__(self, core: Core, transport: Transport, source: Source, args: OpenArgs) -> None:
        super().__init__(core, source, args)
        self.cache_manager = CacheManager.of(core)
        self._transport = transport
        # These are the cache manager's `name_changes` and `changes` at the last revalidation.
        self._validated_at = (0, 0)
        self._is_nameless = False
        self._revalidation: Operation | None = None
        self._files_whose_sync_failed: dict[File, None] = {}

    async def open_file(self, op: Operation, new_file: tuple[bytes, int] | None) -> None:
        """Open the file. Given a header and a size in `new_file`, create it first."""
        try:
            if new_file:
                await _opening.create(op, self._transport, self.source, *new_file)
            self._validated_at = self.cache_manager.name_changes, self.cache_manager.changes
            snapshot = await _opening.open_snapshot(op, self._transport, self.source, self.args)
        except BaseException:
            self._on_open_failed()
            raise
        self.cache_manager.add(snapshot)
        self.snapshot, self.readahead = snapshot, ReadAhead(snapshot.layout.nbytes)
        self.layout = snapshot.layout
        if not self.closed:  # A close that began meanwhile has unregistered the file already.
            self._register()

    # Whether the snapshot is current

    @property
    def generation(self) -> FileGeneration | None:
        """It is None while the file has changed so lately that a change might go unnoticed."""
        snapshot = self.snapshot
        if not snapshot.monitor.is_settled:
            return None
        return FileGeneration(snapshot, snapshot.monitor.changes, snapshot.invalidations)

    def is_current(self, for_store: bool = False) -> bool:
        """Return whether the snapshot is known to be current, without a revalidation."""
        snapshot, manager = self.snapshot, self.cache_manager
        name_changes, changes = self._validated_at
        if snapshot.header_epoch != snapshot.checked_epoch or name_changes != manager.name_changes:
            return False
        if self._is_nameless and changes != manager.changes:  # Any write may create the name again.
            return False
        return snapshot.monitor.is_unchanged(not self._is_nameless, for_store)

    def lock_free_check(self) -> Callable[[], bool] | None:
        snapshot, manager, operations = self.snapshot, self.cache_manager, self.operations
        counts = snapshot.checked_epoch, snapshot.invalidations, self._validated_at[0]
        if self._is_nameless or not (is_unchanged := snapshot.monitor.lock_free_check()):
            return None
        return lambda: (
            not operations.closed
            and (snapshot.header_epoch, snapshot.invalidations, manager.name_changes) == counts
            and is_unchanged()
        )

    async def current_snapshot(self, op: Operation, for_store: bool = False) -> FileSnapshot:
        """Return a snapshot that has every write that had ended by now."""
        earlier = self._revalidation
        if earlier and earlier.is_complete:
            earlier = None
        while not self.is_current(for_store):
            revalidation = self._revalidation
            if not revalidation or revalidation.is_complete:
                # It is no child of `op`, because others may still need it after `op` has stopped.
                self._revalidation = revalidation = self.new_operation("open", priority=op.priority)
                self.core.start(revalidation, self._revalidate(revalidation))
            await OperationGroup(op).watch([revalidation])
            if revalidation is earlier:  # It began too soon to have seen every such write.
                continue
            if revalidation.error:
                raise revalidation.error
            break
        return self.snapshot

    async def settled_snapshot(self, op: Operation) -> FileSnapshot:
        """Return the current snapshot after one wait for its timestamps to settle.

        If the file has changed again meanwhile, they have still not settled.
        """
        snapshot = await self.current_snapshot(op)
        if snapshot.monitor.is_settled:
            return snapshot
        await op.sleep_until(snapshot.monitor.settles_at)
        return await self.current_snapshot(op)

    async def writable_snapshot(self, op: Operation) -> FileSnapshot:
        """Return the current snapshot, or raise if no name would lead to what is written to it."""
        try:
            snapshot = await self.current_snapshot(op, for_store=True)
        except FormatError as error:
            raise StaleFormatError(errno.ESTALE, str(error)) from None
        if self._is_nameless and not await snapshot.monitor.has_another_name(op):
            raise OSError(errno.ESTALE, "The file has been removed, so a store would be lost")
        return snapshot

    def should_wait_to_settle(self, op: Operation) -> bool:
        """Return whether a fetch should wait for the timestamps to settle, or read twice now.

        A small fetch waits only for a file that was written just before it was opened, so that it
        can cache that file.
        """
        monitor = self.snapshot.monitor
        if monitor.settles_at - self.core.clock() > MAX_SETTLING_S:
            return False
        is_time_critical = op.priority is Priority.URGENT or op.deadline < math.inf
        return op.nbytes > READ_TWICE_BYTES or not (monitor.changes or is_time_critical)

    async def check_for_changes(self, op: Operation) -> None:
        """Notice changes as a fetch does, without reading any values."""
        snapshot = await self.current_snapshot(op)
        if not snapshot.monitor.is_settled and self.should_wait_to_settle(op):
            await self.settled_snapshot(op)

    async def check_not_replaced(self, op: Operation, written: FileSnapshot) -> None:
        """Raise if the name no longer leads to a snapshot that has been written to."""
        if await self.writable_snapshot(op) is not written and written.monitor.identity:
            raise OSError(
                errno.ESTALE, "The file has been replaced, and the new one lacks what was stored"
            )

    # Revalidation

    async def _revalidate(self, op: Operation) -> None:
        old, manager = self.snapshot, self.cache_manager
        counts = manager.name_changes, manager.changes
        is_replaced = is_nameless = False
        if self._transport.version_check_s is not None:
            await self._keep_version(op, old)
            self._validated_at = counts
            return
        try:
            is_replaced = not await self._name_leads_to(op, old)
        except _NAME_IS_GONE:
            is_nameless = True
        if is_replaced or not await self._has_same_layout(op, old):
            try:
                await self._replace_snapshot(op, old)
            except (FileNotFoundError, NotADirectoryError):
                if is_nameless or not await self._has_same_layout(op, old):
                    raise OSError(errno.ESTALE, "The file has changed, and been removed") from None
                is_nameless = True
        self._validated_at, self._is_nameless = counts, is_nameless

    async def _keep_version(self, op: Operation, old: FileSnapshot) -> None:
        """Check an object that has versions. Only `invalidate` moves the array to another one."""
        if old.header_epoch != old.checked_epoch:
            await self._replace_snapshot(op, old)
        elif self._transport.version_check_s != math.inf:
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                if await self._name_leads_to(op, old):
                    return
            raise OSError(
                errno.ESTALE,
                "The object was replaced or removed after it was opened: call invalidate(), "
                "or open it again",
            )

    async def _name_leads_to(self, op: Operation, snapshot: FileSnapshot) -> bool:
        is_in_doubt = (
            snapshot.header_epoch != snapshot.checked_epoch
            or self._validated_at[0] != self.cache_manager.name_changes
        )
        if is_in_doubt and not snapshot.monitor.identity:
            return False  # Without an identity, nothing could show that it is the same file.
        open_by_name = functools.partial(
            _opening.open_file, op, self._transport, self.source, Mode.READ
        )
        return await snapshot.monitor.is_named(op, open_by_name)

    async def _has_same_layout(self, op: Operation, snapshot: FileSnapshot) -> bool:
        try:
            return await _opening.has_same_layout(op, snapshot, self.args)
        except OSError as error:
            if error.errno != errno.ESTALE:  # A server says by this that it has closed the file.
                raise
            return False

    async def _replace_snapshot(self, op: Operation, old: FileSnapshot) -> None:
        new = await _opening.open_snapshot(op, self._transport, self.source, self.args)
        try:
            _opening.check_same_layout(self.source, old.layout, new.layout)
        except FormatError:
            await op.wait_for(new.file.close(), shield=True)
            raise
        self.cache_manager.add(new)
        self.snapshot = new
        users = [other for other in self.operations if other.verb in _VERBS_THAT_USE_A_SNAPSHOT]
        closing = self.new_operation("close")
        closing.is_detached = True
        self.core.start(closing, self._retire(closing, old, users))

    async def _retire(self, op: Operation, old: FileSnapshot, users: list[Operation]) -> None:
        """Close a replaced snapshot. It is synced, because its file may have another name."""
        await join_all(op, users)
        await self._sync_and_close(op, old, users, None)

    # Syncing and closing

    async def sync(self, op: Operation) -> None:
        await self._wait_for_earlier(op)
        await self._make_durable(op, self.snapshot)
        # Each replaced snapshot is synced by its close.
        await OperationGroup(op).watch([o for o in self.operations if o.verb == "close"])
        self._raise_unretrieved()

    def _on_closing(self) -> None:
        prefetches = self.operations & self.cache_manager.prefetches
        for prefetch in sorted(prefetches, key=lambda op: op.id):
            self.core.cancel(prefetch)
        for view in self.cache_manager.views:
            if view.op in self.operations:
                view.end()

    async def _release(self, op: Operation, abandon: bool, failure: BaseException | None) -> None:
        """Close the snapshot. What was written is synced even if the close abandons requests."""
        if self.layout:
            await self._sync_and_close(op, self.snapshot, list(self.operations), failure)
        elif failure:
            raise failure

    async def _make_durable(self, op: Operation, snapshot: FileSnapshot) -> None:
        can_sync = Capability.DURABLE in self._transport.capabilities
        if can_sync and snapshot.synced_writes < snapshot.writes:
            async with OperationGroup(op, snapshot.operations) as group:
                group.start("sync", (), self._sync_snapshot, snapshot)
        # A failure is remembered by the open file, which may belong to a replaced snapshot.
        for file in self._files_whose_sync_failed:
            syncs.raise_if_failed(file)

    async def _sync_snapshot(self, op: Operation, snapshot: FileSnapshot) -> None:
        op.target, op.started_at = snapshot.file.target.name, op.core.clock()
        writes = snapshot.writes
        try:
            await syncs.sync(op, snapshot.file)
        except Exception:
            self._files_whose_sync_failed[snapshot.file] = None
            raise
        snapshot.synced_writes = max(snapshot.synced_writes, writes)

    async def _sync_and_close(
        self,
        op: Operation,
        snapshot: FileSnapshot,
        users: list[Operation],
        failure: BaseException | None,
    ) -> None:
        """Sync a snapshot's file, close it, and raise the earliest failure."""
        try:
            await self._make_durable(op, snapshot)
        except Exception as error:
            failure = failure or error
        snapshot.is_closed = True
        try:
            await close_file(op, snapshot.file, [*users, *snapshot.operations], failure)
        except Exception as error:
            failure = failure or error
        finally:
            self.cache_manager.remove(snapshot)
        if failure:
            raise failure
