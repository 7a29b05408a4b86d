"""An open file: requests on it skip the lookup, and stay on that version of the file."""

import io
from collections.abc import Awaitable
from typing import Any, Protocol, Unpack

from gpuio import _express, _pieces, _steps, _syncs, _waits
from gpuio._dispatcher import Dispatcher
from gpuio._errors import ClosedError
from gpuio._interrupts import defers_signals
from gpuio._opened import Opened, Outcome
from gpuio._operation import Group, Operation, RequestOptions, StepsOf, TransferOptions
from gpuio._priority import Priority
from gpuio.transports import File, Mode, Source, Stat, Transport

MODES = {"r": Mode.READ, "r+": Mode.UPDATE, "w": Mode.REPLACE}


class Open(Protocol):
    """What a context closes when it is left."""

    def _abandon(self) -> Operation: ...


class Handle(Opened):
    """What `Context.open` gives. Enter it with `async with` or `with`, as its context was.

    Leaving it waits for its requests. A replacement then takes its name, unless the block raised
    or one of its writes failed.
    """

    _waits = True  # to be opened and left, in a blocking context

    def __init__(
        self,
        dispatcher: Dispatcher,
        handles: dict[Open, None],
        owner: object,
        transport: Transport,
        source: Source,
        mode: Mode,
        durable: bool,
    ) -> None:
        self._dispatcher = dispatcher
        self._handles = handles
        self._owner = owner  # a context that is dropped closes itself
        self._transport = transport
        self._source = source
        self._may_fall_back = source.flag("fallback", True)
        self._mode = mode
        self._durable = durable
        self._file: File | None = None
        self._operations = Group()
        self._opening: Outcome = None
        self._priority = Priority.NORMAL  # The final sync and commit take the opening's priority.
        self._closing: Operation | None = None
        self._cut_off = False  # by its context, before it was left
        self._was_written = False

    @property
    def closed(self) -> bool:
        return self._operations.closed

    def read(
        self,
        buffer: Any,
        offset: int = 0,
        *,
        partial: bool = False,
        **options: Unpack[TransferOptions],
    ) -> Outcome:
        """As `Context.read`."""
        op = Operation(self._dispatcher, "read", self._source.text, options)
        op.plan(_pieces.one, False, buffer, offset)
        file, op.group = self._file, self._operations
        if (
            file
            and not (partial or op.group.closed)
            and self._may_fall_back
            and _express.suits(op)
            and (request := _express.read(op, file, self._read_steps))
        ):
            return request
        return self._transfer(op, partial, False)

    def write(
        self,
        buffer: Any,
        offset: int = 0,
        *,
        durable: bool = False,
        **options: Unpack[TransferOptions],
    ) -> Outcome:
        """Write the buffer at an offset."""
        return self._write(_pieces.one, buffer, offset, durable, options)

    def read_many(
        self, buffers: Any, offsets: Any, *, rows: Any = None, **options: Unpack[TransferOptions]
    ) -> Outcome:
        """As `Context.read_many`."""
        op = Operation(self._dispatcher, "read", self._source.text, options)
        op.plan(_pieces.many, False, buffers, (offsets, rows))
        return self._transfer(op, False, False)

    def write_many(
        self,
        buffers: Any,
        offsets: Any,
        *,
        rows: Any = None,
        durable: bool = False,
        **options: Unpack[TransferOptions],
    ) -> Outcome:
        """As `Context.write_many`."""
        return self._write(_pieces.many, buffers, (offsets, rows), durable, options)

    def stat(self, **options: Unpack[RequestOptions]) -> Outcome:
        """The `Stat` of the version of the file that is open."""
        op = Operation(self._dispatcher, "stat", self._source.text, options)
        return self._launch(op, self._stat, self._open_file())

    def __repr__(self) -> str:
        return f"<gpuio.Handle {self._source.text!r}{' closed' * self.closed}>"

    def _expect(self, blocking: bool) -> None:
        if blocking != bool(self._dispatcher.thread):
            how = "`async with` or `aclose`" if blocking else "`with` or `close`"
            raise TypeError(f"{self._source.text}: a handle of this context takes {how}")

    def _write(
        self, build: Any, what: object, where: object, durable: bool, options: TransferOptions
    ) -> Outcome:
        if self._mode is Mode.READ:
            raise io.UnsupportedOperation(f'{self._source.text} is open with "r": use "r+" or "w"')
        try:
            op = Operation(self._dispatcher, "write", self._source.text, options)
            op.plan(build, True, what, where)
            self._open_file()  # A write that comes before the file is open is a failed write too.
        except Exception as error:  # The replacement would lack these bytes.
            if self._operations.is_strict and not self.closed:
                self._operations.note_write_failure(error)
            raise
        self._was_written = True
        return self._transfer(op, False, durable)

    def _open_file(self) -> File:
        if self._file is None or self._operations.closed:
            why = "closed" if self.closed else "not open yet: await it, or use `async with`"
            raise ClosedError(f"{self._source.text}: the handle is {why}")
        return self._file

    def _launch(self, op: Operation, steps: StepsOf, *arguments: object) -> Outcome:
        op.group = self._operations
        return self._dispatcher.launch(op, steps, *arguments)

    @defers_signals
    def _transfer(self, op: Operation, partial: bool, durable: bool) -> Outcome:
        file = self._open_file()
        for gpu in file.gpus_behind():
            op.follow(gpu)
        return self._launch(
            op, _steps.transfer, self._transport, file, self._source, partial, durable
        )

    def _read_steps(self, op: Operation, file: File) -> Awaitable[int]:
        return _steps.transfer(op, self._transport, file, self._source, False, False)

    async def _stat(self, op: Operation, file: File) -> Stat:
        op.target, op.started = file.target.name, self._dispatcher.clock()
        op.checkpoint()
        return await op.outcome(file.stat())

    def _open(self, options: RequestOptions) -> None:
        async def steps(op: Operation) -> object:
            transport, source, mode = self._transport, self._source, self._mode
            self._handles[self] = None
            try:
                if mode is not Mode.READ:
                    _steps.require(transport, mode, self._durable)
                self._file = await _steps.errand(
                    op, transport, source, lambda target: transport.open(target, source, mode, 0)
                )
            except BaseException:
                self._handles.pop(self, None)
                self._operations.failures = None
                raise
            return await self._opened(op, self._file)

        op = Operation(self._dispatcher, "open", self._source.text, options)
        op.wait, self._priority = self._waits, op.priority
        self._opening = self._launch(op, steps)

    async def _opened(self, op: Operation, file: File) -> object:
        """The opening's result."""
        return None

    def _leave(self, abandon: bool) -> Outcome:
        if self._dispatcher.inherited:  # the file is the parent's to commit or discard
            return None
        if self._closing and self._closing.concluded:
            return None if abandon else self._check_not_cut_off()
        op = Operation(self._dispatcher, "close", self._source.text, {"wait": self._waits})
        op.priority = self._priority
        return self._dispatcher.launch(op, self._close, abandon, cleanup=True)

    def _abandon(self) -> Operation:
        """For a context that is closing, under its lock."""
        self._cut_off = True
        op = Operation(self._dispatcher, "close", self._source.text)
        op.unattended = self._operations.is_strict and self._was_written
        self._dispatcher.begin(op, self._discard(op), None)
        return op

    async def _discard(self, op: Operation) -> None:
        await self._close(op, abandon=True)
        if op.unattended:
            raise ClosedError(
                f"{self._source.text} was not replaced: its handle was written but never closed. "
                "Leave or close a handle before its context"
            )

    def _check_not_cut_off(self) -> None:
        if self._cut_off and self._mode is Mode.REPLACE:
            raise ClosedError(f"{self._source.text} was not replaced: its context was closed first")

    async def _close(self, op: Operation, abandon: bool) -> None:
        if self._closing:
            await _waits.outlast(op, [self._closing])
            return None if abandon else self._check_not_cut_off()
        dispatcher, group = self._dispatcher, self._operations
        self._closing, group.closed = op, True
        self._handles.pop(self, None)
        last = sorted(group, key=lambda other: other.id)
        await _waits.outlast(op, last, cancel=abandon)

        failure: BaseException | None = None
        if group.failures and abandon:
            group.failures.pass_to(dispatcher.failures)
        elif group.failures:
            failure = group.failures.take() or self._late_failure(last)
        group.failures = None
        if (file := self._file) is None:
            return None

        op.target, op.started = file.target.name, dispatcher.clock()
        if not abandon and not failure:
            try:
                await self._complete(op, file)
            except Exception as error:
                failure = error
        await _waits.close_after(op, file, list(group), failure)
        if failure:
            raise failure
        return None

    def _late_failure(self, last: list[Operation]) -> BaseException | None:
        """Why a replacement may not take its name, although every failure has been seen.

        A server's handle is not strict, since its client repeats the writes that it preempts. But
        nobody can repeat a write that ends badly once the close has begun.
        """
        for other in last if self._mode is Mode.REPLACE else ():
            if other.verb == "write":
                self._operations.note_write(other)
        return self._operations.write_failure

    async def _complete(self, op: Operation, file: File) -> None:
        _syncs.check(file)
        if self._durable and self._mode is not Mode.READ:
            op.checkpoint()
            await _syncs.sync(op, file)
        if self._mode is Mode.REPLACE:
            await _steps.commit(op, file, self._durable)
