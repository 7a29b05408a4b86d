"""What the application holds of a kernel view."""

import asyncio
import contextlib
from collections.abc import Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gpuio._base.errors import ClosedError, FormatError
from gpuio._core import Operation, Outcome
from gpuio.arrays._array_file import ArrayFile
from gpuio.arrays._file_snapshot import FileSnapshot
from gpuio.arrays.kernels._frames import ARGUMENT
from gpuio.arrays.kernels._view_args import ViewArgs
from gpuio.arrays.kernels._view_lifetime import Session

if TYPE_CHECKING:
    from gpuio.arrays._array import Array


class KernelView(np.ndarray[Any, Any]):
    """While it is entered, its bytes are a `gpuio::array`.

    It is a NumPy array of one record, since CuPy passes those to a kernel by value.
    """

    _array: "Array"
    _terms: ViewArgs
    _fields: np.ndarray[Any, Any]
    _session: Session | None = None

    def __new__(cls, array: "Array", terms: ViewArgs) -> Self:
        self = super().__new__(cls, (), ARGUMENT, buffer=(fields := np.zeros((), ARGUMENT)))
        self._array, self._terms, self._fields = array, terms, fields
        return self

    @property
    def size(self) -> int:
        """CuPy asks this at each launch, so one outside the `with` never reaches the GPU."""
        if not np.asarray(self)["state"]:
            raise ClosedError("the kernel view is not open: launch inside its `with`")
        return 1

    def __enter__(self) -> Self:
        self._expect(blocking=True)
        try:
            self._enter()
        except BaseException:
            self._leave(abandon=True)
            raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._leave(abandon := _is_an_interruption(error))
        self._conclude(abandon)

    async def __aenter__(self) -> Self:
        self._expect(blocking=False)
        try:
            await self._enter()
        except BaseException:
            self._leave(abandon=True)
            raise
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if leaving := self._leave(abandon := _is_an_interruption(error)):
            await leaving
        self._conclude(abandon)

    def __repr__(self) -> str:
        return f"<gpuio kernel view of {getattr(self, '_array', 'an array')!r}>"

    __str__ = __repr__

    def _expect(self, blocking: bool) -> None:
        backing = self._array._open_backing()
        if blocking != backing.core.is_blocking:
            how = "`async with`" if blocking else "`with`"
            raise TypeError(f"{backing.source.text}: a kernel view of this context takes {how}")
        if self._session and self._session.op.coroutine:
            raise RuntimeError(f"{backing.source.text}: this kernel view is open already")

    def _enter(self) -> Outcome:
        op = self._array._operation("open", {})
        self._session = Session(self._array._own, self._terms, self._fields, self._reopen)
        return op.core.launch(op, self._session.enter)

    def _leave(self, abandon: bool) -> Outcome:
        session = self._session
        if not session or not session.op.coroutine or session.op.is_complete:
            return None
        if (core := session.op.core).is_inherited:
            return None
        op = Operation(core, "close", session.op.source)
        return core.launch(op, session.leave, abandon, cleanup=True)

    def _conclude(self, abandon: bool) -> None:
        session, self._session = self._session, None
        if session and session.failure and not abandon:
            raise session.failure

    @contextlib.contextmanager
    def _reopen(self, version: FileSnapshot) -> Iterator[ArrayFile]:
        array, tensor = self._array, version.tensor
        options, arguments = array._own.core.options, array._arguments()
        context = array._ctx.new_blocking(
            device="cpu",
            threads=options.threads,
            stall_timeout=options.stall_timeout,
            token=options.token,
        )
        source, mode = arguments["source"], arguments["mode"]
        raw = (source, tensor.nbytes, None, tensor.offset, None, mode, None, None)
        with context as ctx, type(array)(ctx, *raw, {}, check_changes=False) as twin:
            if twin._own.version.file.identity() != version.file.identity():
                raise FormatError(f"{source} has been replaced: call invalidate(), and enter again")
            yield twin._own


def _is_an_interruption(error: BaseException | None) -> bool:
    """One that must neither wait for long nor be replaced."""
    return isinstance(error, asyncio.CancelledError | KeyboardInterrupt)
