"""An array's file, from its opening to its close.

Before each request it asks whether the version that it has open is still what the name holds. If
that is in doubt, a *look* finds out, and opens the new version if there is one.
"""

import errno
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from gpuio._base.errors import FormatError
from gpuio._base.priority import Priority
from gpuio._core import (
    Core,
    Operation,
    OperationGroup,
    Resource,
    close_file,
    join_all,
    syncs,
)
from gpuio.arrays import _opening
from gpuio.arrays._cache_manager import CacheManager
from gpuio.arrays._file_snapshot import FileSnapshot
from gpuio.arrays._opening import OpenArgs
from gpuio.arrays._readahead import ReadAhead
from gpuio.formats import TensorLayout
from gpuio.transports import Capability, File, Mode, Source, Transport

_USING = ("fetch", "prefetch", "store", "view", "stat")
_NAMELESS = (FileNotFoundError, NotADirectoryError, PermissionError)
"""With these the name leads to no file that could be opened, so the array keeps the one it has."""
MAX_SETTLING_S = 0.05
READ_TWICE_BYTES = 1 << 20
"""Reading this much twice is quicker than waiting for a file's timestamps to settle."""


class Generation(NamedTuple):
    """While this stays the same, no other writer has changed what an array holds."""

    version: FileSnapshot
    changes: int


class StaleFormatError(OSError, FormatError):
    """A store's `ESTALE`, when the cause is one for which a fetch raises `FormatError`."""


class ArrayFile(Resource):
    """All but the constructor runs under the context's lock."""

    version: FileSnapshot
    readahead: ReadAhead

    def __init__(
        self,
        core: Core,
        transport: Transport,
        source: Source,
        wish: OpenArgs,
    ) -> None:
        super().__init__(core, source)
        self.wish = wish
        self.shelf = CacheManager.of(core)
        self.tensor: TensorLayout | None = None
        """Once it is open."""
        self._transport = transport
        self._looked_at = (0, 0)  # the shelf's counts of renamings and changes
        self._is_nameless = False
        self._look: Operation | None = None
        self._files_whose_sync_failed: dict[File, None] = {}

    @property
    def generation(self) -> Generation | None:
        """None while the file has changed so lately that another change might go unnoticed."""
        monitor = self.version.monitor
        return Generation(self.version, monitor.changes) if monitor.is_settled else None

    def is_current(self, for_store: bool = False) -> bool:
        """Whether the version is known to be the name's, with no need of a look."""
        version, (renamings, changes) = self.version, self._looked_at
        if version.doubts != version.doubts_settled or renamings != self.shelf.renamings:
            return False
        if self._is_nameless and changes != self.shelf.changes:  # any write may make its name anew
            return False
        return version.monitor.is_unchanged(not self._is_nameless, for_store)

    def lock_free_check(self) -> Callable[[], bool] | None:
        """A function that gives True only while the present generation is still current.

        Any thread may call it without the lock. If it gives False, or if there is none, the caller
        must ask `is_current`.
        """
        version, shelf, operations = self.version, self.shelf, self.operations
        counts = version.doubts_settled, self._looked_at[0]
        if self._is_nameless or not (is_unchanged := version.monitor.lock_free_check()):
            return None
        return lambda: (
            not operations.closed and (version.doubts, shelf.renamings) == counts and is_unchanged()
        )

    async def open(self, op: Operation, new_file: tuple[bytes, int] | None) -> None:
        try:
            if new_file:
                await _opening.create(op, self._transport, self.source, *new_file)
            self._looked_at = self.shelf.renamings, self.shelf.changes
            self.version = await _opening.open_version(op, self._transport, self.source, self.wish)
        except BaseException:
            self._on_open_failed()
            raise
        self.shelf.add(self.version)
        self.tensor, self.readahead = self.version.tensor, ReadAhead(self.version.tensor.nbytes)
        self._register()

    async def current(self, op: Operation, for_store: bool = False) -> FileSnapshot:
        """With every write that had ended by now."""
        under_way = self._look if self._look and not self._look.is_complete else None
        while not self.is_current(for_store):
            if not self._look or self._look.is_complete:
                self._look = Operation(self.core, "open", op.source, op.priority)
                self._look.inflight = self.operations
                self.core.start(self._look, self._look_again(self._look))
            await OperationGroup(op).watch([look := self._look])
            if look is under_way:  # it began too soon to show every such write
                continue
            if look.error:
                raise look.error
            break
        return self.version

    def is_worth_waiting_for(self, op: Operation) -> bool:
        """Whether a fetch should wait for the timestamps to settle, or read its bytes twice now.

        It waits for a file that was written just before it was opened, to be able to cache it.
        """
        monitor = self.version.monitor
        if monitor.settles_at - self.core.clock() > MAX_SETTLING_S:
            return False
        is_in_a_hurry = op.priority is Priority.URGENT or op.deadline < math.inf
        return op.nbytes > READ_TWICE_BYTES or not (monitor.changes or is_in_a_hurry)

    async def settled(self, op: Operation) -> FileSnapshot:
        """As `current`, after one wait for the timestamps to settle, which may be in vain."""
        version = await self.current(op)
        if version.monitor.is_settled:
            return version
        await op.sleep_until(version.monitor.settles_at)
        return await self.current(op)

    async def check(self, op: Operation) -> None:
        """Look for changes as a fetch does, without reading any values."""
        version = await self.current(op)
        if not version.monitor.is_settled and self.is_worth_waiting_for(op):
            await self.settled(op)

    async def writable(self, op: Operation) -> FileSnapshot:
        """As `current`, if what is written to it will be found by a name."""
        try:
            version = await self.current(op, for_store=True)
        except FormatError as error:
            raise StaleFormatError(errno.ESTALE, str(error)) from None
        if self._is_nameless and not await version.monitor.has_another_name(op):
            raise OSError(errno.ESTALE, "The file has been removed, so a store would be lost")
        return version

    async def confirm_written(self, op: Operation, version: FileSnapshot) -> None:
        """Raise if the file was replaced while it was being written to."""
        if await self.writable(op) is not version and version.monitor.identity:
            raise OSError(
                errno.ESTALE, "The file has been replaced, and the new one lacks what was stored"
            )

    def invalidate(self) -> None:
        self.version.invalidate()

    async def sync(self, op: Operation) -> None:
        earlier = [o for o in self.operations if o.verb in ("store", "prefetch") and o.id < op.id]
        self.core.stop_if_idle(earlier)
        await OperationGroup(op).watch(earlier)
        await self._make_durable(op, self.version)
        await OperationGroup(op).watch(
            [other for other in self.operations if other.verb == "close"]
        )
        if self.operations.unretrieved and (failure := self.operations.unretrieved.take()):
            raise failure

    def _on_closing(self) -> None:
        for prefetch in self.operations & self.shelf.prefetches:
            self.core.cancel(prefetch)
        for view in self.shelf.views:
            if view.op in self.operations:
                view.end()

    async def _release(self, op: Operation, abandon: bool, failure: BaseException | None) -> None:
        """What has been written is synced even if the close abandons the requests."""
        if self.tensor:
            await self._sync_and_close(op, self.version, list(self.operations), failure)
        elif failure:
            raise failure

    async def _look_again(self, op: Operation) -> None:
        counts, old = (self.shelf.renamings, self.shelf.changes), self.version
        is_replaced = is_nameless = False
        try:
            is_replaced = not await self._is_named(op, old)
        except _NAMELESS:
            is_nameless = True
        if is_replaced or not await self._is_in_place(op, old):
            try:
                await self._move_on(op, old)
            except (FileNotFoundError, NotADirectoryError):
                if is_nameless or not await self._is_in_place(op, old):
                    raise OSError(errno.ESTALE, "The file has changed, and been removed") from None
                is_nameless = True
        self._looked_at, self._is_nameless = counts, is_nameless

    async def _is_named(self, op: Operation, version: FileSnapshot) -> bool:
        if not version.monitor.identity and (
            version.doubts != version.doubts_settled or self._looked_at[0] != self.shelf.renamings
        ):
            return False  # nothing could show that it is the same file
        open_by_name = functools.partial(
            _opening.open_file, op, self._transport, self.source, Mode.READ
        )
        return await version.monitor.is_named(op, open_by_name)

    async def _is_in_place(self, op: Operation, version: FileSnapshot) -> bool:
        try:
            return await _opening.is_in_place(op, version, self.wish)
        except OSError as error:
            if error.errno != errno.ESTALE:  # by which a server says that it has let the file go
                raise
            return False

    async def _move_on(self, op: Operation, old: FileSnapshot) -> None:
        new = await _opening.open_version(op, self._transport, self.source, self.wish)
        try:
            _opening.check_alike(self.source, old.tensor, new.tensor)
        except FormatError:
            await op.wait_for(new.file.close(), shield=True)
            raise
        self.shelf.add(new)
        self.version = new
        self._retire(old, [other for other in self.operations if other.verb in _USING])

    def _retire(self, version: FileSnapshot, users: list[Operation]) -> None:
        async def steps() -> None:
            await join_all(op, users)
            await self._sync_and_close(
                op, version, users, None
            )  # it may live on under another name

        op = Operation(self.core, "close", self.source.text)
        op.inflight, op.is_detached = self.operations, True
        self.core.start(op, steps())

    async def _make_durable(self, op: Operation, version: FileSnapshot) -> None:
        if Capability.DURABLE in self._transport.capabilities and version.synced < version.writes:
            async with OperationGroup(op, version.transfers) as crew:
                crew.start("sync", (), self._sync, version)
        # The failure sticks to the open file, which the array may have exchanged for another.
        for file in self._files_whose_sync_failed:
            syncs.raise_if_failed(file)

    async def _sync(self, op: Operation, version: FileSnapshot) -> None:
        op.target, op.started_at = version.file.target.name, op.core.clock()
        writes = version.writes
        try:
            await syncs.sync(op, version.file)
        except Exception:
            self._files_whose_sync_failed[version.file] = None
            raise
        version.synced = max(version.synced, writes)

    async def _sync_and_close(
        self,
        op: Operation,
        version: FileSnapshot,
        users: list[Operation],
        failure: BaseException | None,
    ) -> None:
        """Sync the file and close it. The earliest failure is raised."""
        try:
            await self._make_durable(op, version)
        except Exception as error:
            failure = failure or error
        version.is_closed = True
        try:
            await close_file(op, version.file, [*users, *version.transfers], failure)
        except Exception as error:
            failure = failure or error
        finally:
            self.shelf.remove(version)
        if failure:
            raise failure
