"""An array's file, from its opening to its close.

An array stays on the version that it opened, as a handle does, until its own context replaces,
renames or removes anything, or writes to its header. Its next request then looks at the name again.
"""

from gpuio import _waits
from gpuio._crew import Crew
from gpuio._dispatcher import Dispatcher
from gpuio._errors import FormatError
from gpuio._handle import Open
from gpuio._operation import Group, Operation
from gpuio.formats import Tensor
from gpuio.ondemand import _opening
from gpuio.ondemand._opening import Wish
from gpuio.ondemand._readahead import ReadAhead
from gpuio.ondemand._shelf import Shelf
from gpuio.ondemand._version import Version
from gpuio.transports import Capability, Source, Transport

_USING = ("fetch", "prefetch", "store", "view")


class Backing:
    """All but the constructor runs under the dispatcher's lock."""

    version: Version
    readahead: ReadAhead

    def __init__(
        self,
        dispatcher: Dispatcher,
        handles: dict[Open, None],
        transport: Transport,
        source: Source,
        wish: Wish,
    ) -> None:
        self.dispatcher, self.source, self.wish = dispatcher, source, wish
        self.shelf = Shelf.of(dispatcher)
        self.operations = Group()
        self.tensor: Tensor | None = None
        """Once it is open."""
        self.closing: Operation | None = None
        self._handles, self._transport = handles, transport
        self._looked_at = (0, 0)  # the shelf's counts of renamings and changes
        self._is_nameless = False
        self._look: Operation | None = None

    @property
    def is_current(self) -> bool:
        renamings, changes = self._looked_at
        if self.version.doubts != self.version.doubts_settled:
            return False
        if self._is_nameless:  # so that any write may make its name anew
            return changes == self.shelf.changes
        return renamings == self.shelf.renamings

    async def open(self, op: Operation, new_file: tuple[bytes, int] | None) -> None:
        try:
            if new_file:
                await _opening.create(op, self._transport, self.source, *new_file)
            self._looked_at = self.shelf.renamings, self.shelf.changes
            self.version = await _opening.open_version(op, self._transport, self.source, self.wish)
        except BaseException:
            self.operations.failures = None
            raise
        self.shelf.add(self.version)
        self.tensor, self.readahead = self.version.tensor, ReadAhead(self.version.tensor.nbytes)
        self._handles[self] = None

    async def current(self, op: Operation) -> Version:
        """With every write that had ended by now."""
        for _ in range(2):  # a look that is under way may have begun too soon
            if self.is_current:
                break
            is_new = not self._look or self._look.concluded
            if is_new:
                self._look = Operation(
                    self.dispatcher, "open", op.source, {"priority": op.priority}
                )
                self._look.group = self.operations
                self.dispatcher.begin(self._look, self._look_again(self._look), None)
            assert self._look
            await Crew(op).watch([look := self._look])
            if look.error:
                raise look.error
            if is_new:
                break
        return self.version

    def invalidate(self) -> None:
        self.version.doubts += 1
        self.version.forget()

    async def sync(self, op: Operation) -> None:
        earlier = [o for o in self.operations if o.verb in ("store", "prefetch") and o.id < op.id]
        self.dispatcher.watchdog.watch(earlier)
        await Crew(op).watch(earlier)
        await self._make_durable(op, self.version)
        await Crew(op).watch([other for other in self.operations if other.verb == "close"])
        if self.operations.failures and (failure := self.operations.failures.take()):
            raise failure

    async def close(self, op: Operation, abandon: bool) -> None:
        """With `abandon`, requests are cancelled, but what has been written is still synced."""
        if self.closing:
            return await _waits.outlast(op, [self.closing])
        dispatcher, group = self.dispatcher, self.operations
        self.closing, group.closed = op, True
        for prefetch in group & self.shelf.prefetches:
            dispatcher.withdraw(prefetch)
        for view in self.shelf.views:
            if view.op in group:
                view.end()
        while others := [other for other in group if not other.concluded]:
            await _waits.outlast(op, sorted(others, key=lambda other: other.id), cancel=abandon)
        self._handles.pop(self, None)

        failure = None
        if group.failures and abandon:
            group.failures.pass_to(dispatcher.failures)
        elif group.failures:
            failure = group.failures.take()
        group.failures = None
        if self.tensor:
            await self._release(op, self.version, list(group), failure)
        elif failure:
            raise failure

    def _abandon(self) -> Operation:
        """For a context that is closing, or a dropped array. The context gets its failure."""
        op = Operation(self.dispatcher, "close", self.source.text)
        op.unattended = True
        self.dispatcher.begin(op, self.close(op, abandon=False), None)
        return op

    async def _look_again(self, op: Operation) -> None:
        counts, old = (self.shelf.renamings, self.shelf.changes), self.version
        doubts = old.doubts
        try:
            new = await _opening.open_version(op, self._transport, self.source, self.wish, old)
        except (FileNotFoundError, NotADirectoryError):
            self._looked_at, self._is_nameless, old.doubts_settled = counts, True, doubts
            return
        if new.tensor._replace(offset=0) != old.tensor._replace(offset=0):
            await op.outcome(new.file.close(), needed=True)
            raise FormatError(
                f"{op.source} has been replaced, and now holds the shape {new.tensor.shape} "
                f"of {new.tensor.dtype}{' in Fortran order' * new.tensor.fortran_order}: "
                "open it again"
            )
        self._looked_at, self._is_nameless, old.doubts_settled = counts, False, doubts
        if new is not old:
            self.shelf.add(new)
            self.version = new
            self._retire(old, [other for other in self.operations if other.verb in _USING])

    def _retire(self, version: Version, users: list[Operation]) -> None:
        async def steps() -> None:
            await _waits.outlast(op, users)
            await self._release(op, version, users, None)  # it may live on under another name

        op = Operation(self.dispatcher, "close", self.source.text)
        op.group, op.unattended = self.operations, True
        self.dispatcher.begin(op, steps(), None)

    async def _make_durable(self, op: Operation, version: Version) -> None:
        if Capability.DURABLE in self._transport.capabilities and version.synced < version.writes:
            async with Crew(op, version.transfers) as crew:
                crew.start("sync", (), _sync, version)

    async def _release(
        self, op: Operation, version: Version, users: list[Operation], failure: BaseException | None
    ) -> None:
        """Sync the file and close it. The earliest failure is raised."""
        try:
            await self._make_durable(op, version)
        except Exception as error:
            failure = failure or error
        try:
            await _waits.close_after(op, version.file, [*users, *version.transfers], failure)
        except Exception as error:
            failure = failure or error
        finally:
            self.shelf.remove(version)
        if failure:
            raise failure


async def _sync(op: Operation, version: Version) -> None:
    op.target, op.started, writes = version.file.target.name, op.dispatcher.clock(), version.writes
    await op.outcome(version.file.sync())
    version.synced = max(version.synced, writes)
