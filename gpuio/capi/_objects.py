"""What each kind of handle stands for."""

import contextlib
import errno
import threading
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import gpuio
from gpuio._base.errors import ClosedError
from gpuio._core.operation import Operation
from gpuio._core.request import BlockingRequest
from gpuio._runtime.fork import after_fork
from gpuio._runtime.thread_pool import Errands
from gpuio.arrays import KernelView
from gpuio.capi._errors import Refusal, answer_of
from gpuio.device import _reclaimer

_objects: dict[int, "Object"] = {}
_thread = threading.local()

after_fork(_objects.clear)


def numbers_of(kind: type["Object"], session: "Session | None" = None) -> list[int]:
    return [
        number
        for number, found in _objects.copy().items()
        if isinstance(found, kind) and session in (None, found.session)
    ]


def is_in_a_callback() -> bool:
    return getattr(_thread, "runs_callbacks", False)


class Object:
    noun: ClassVar[str]
    session: "Session"

    @classmethod
    def at(cls, number: int) -> Self:
        found = _objects.get(number)
        if not isinstance(found, cls):
            state = "NULL" if not number else f"a {found.noun}" if found else "closed"
            raise ClosedError(f"the {cls.noun} is {state}")
        return found

    @classmethod
    def take(cls, number: int) -> Self:
        """Of several threads only one gets it, and the others find it closed."""
        found = cls.at(number)
        return found if _objects.pop(number, None) else cls.at(number)

    def publish(self, number: int) -> None:
        with self.session.lock:
            self.session.check_open()
            _objects[number] = self


class Session(Object):
    noun = "context"

    def __init__(self, ctx: gpuio.Context, device: str | None) -> None:
        self.session = self
        self.ctx = ctx
        self.device = device
        self.lock = threading.Lock()
        self.callbacks = Errands(1)
        self.owed: set[Pending] = set()
        """Those whose callbacks have yet to return."""
        self._is_open = True

    def check_open(self) -> None:
        if not self._is_open:
            raise ClosedError("the context is closed")

    def close(self) -> None:
        with self.lock:
            self._is_open = False
        try:
            self.ctx.close()
        except ClosedError as error:  # A file that was being created has been discarded.
            raise Refusal(errno.ECANCELED, str(error)) from None
        finally:
            for pending in self.owed.copy():
                pending.called_back.wait()
            self.callbacks.close()
            for number in numbers_of(Object, self):
                _objects.pop(number, None)
            _reclaimer.catch_up()  # C's `exit` would tear the driver down under it
            self.refuse_if_stuck(self.ctx._dispatcher.stalls.targets.values())

    def refuse_if_stuck(self, groups: Iterable[set[Operation]]) -> None:
        """Even for a stall that C has been told of: any other result of a close would say that
        its buffers are free."""
        with self.ctx._dispatcher.lock:
            stuck = [op.source for group in groups for op in group if op.is_stalled]
        if stuck:
            raise gpuio.StalledError(f"{stuck[0]} does not answer, and may still touch a buffer")


class File(Object):
    """Opening for writing has its costs (an overlay copies the whole file), so that is put off."""

    noun = "handle"

    def __init__(self, session: Session, reader: gpuio.Handle, is_writable: bool) -> None:
        self.session = session
        self.reader = reader
        self.refusal: tuple[int, str] | None = None
        """The errno and the message of the first write that was refused."""
        self._writer = reader if is_writable else None
        self._lock = threading.Lock()

    @classmethod
    def of(cls, context: int, number: int) -> Self:
        session, file = Session.at(context), cls.at(number)
        if file.session is not session:
            raise ClosedError("the handle is another context's")
        return file

    @property
    def writer(self) -> gpuio.Handle:
        with self._lock:
            if not self._writer:
                source, identity = self.reader._file.source, self.reader._file.file.identity()
                with contextlib.ExitStack() as unless_the_same:
                    writer = unless_the_same.enter_context(self.session.ctx.open(source, "r+"))  # type: ignore[arg-type]
                    if writer._file.file.identity() != identity:
                        raise OSError(errno.ESTALE, "It was replaced: open it again", source.text)
                    unless_the_same.pop_all()
                self._writer = writer
            return self._writer

    def close(self, discard: bool) -> None:
        group, name = self.reader._file.operations, self.reader._file.source.text
        refusal = self.refusal if group.needs_every_write and not discard else None
        with self._lock:
            handles = {self.reader, self._writer or self.reader}
            try:
                with contextlib.ExitStack() as both:
                    for handle in handles:
                        both.callback(handle._close, abandon=discard or bool(refusal))
            except ClosedError as error:
                raise (
                    Refusal(errno.ECANCELED, str(error)) if group.first_failed_write else error
                ) from None
            finally:
                self.session.refuse_if_stuck(handle._file.operations for handle in handles)
        if refusal:
            raise Refusal(refusal[0], f"{name} was not created, as a write failed: {refusal[1]}")


class Pending(Object):
    noun = "request"
    deliver: ClassVar[Any]
    """Calls a callback, with this thread's message set."""

    def __init__(self, session: Session, number: int, callback: int, user_data: int) -> None:
        self.session = session
        self.called_back = threading.Event()
        self._number = number
        self._callback = callback
        self._user_data = user_data

    def start(self, submit: Callable[[], BlockingRequest[int]]) -> None:
        session = self.session
        with session.lock:  # so that the context's end finds it whole, or not at all
            session.check_open()
            self.request = submit()
            if self._number:
                _objects[self._number] = self
            if self._callback:
                session.owed.add(self)
                self.request._count_as_retrieved()
                self.request.add_done_callback(lambda _: session.callbacks.run(self._call_back))

    def wait(self, seconds: float | None) -> int:
        if self._callback and not is_in_a_callback():
            self.called_back.wait(seconds)
            is_done = self.called_back.is_set()
        else:
            with contextlib.suppress(Exception):  # whatever it is, `result` tells
                self.request.exception(seconds)
            is_done = self.request.done()
        if not is_done:
            raise Refusal(errno.EINPROGRESS, "the request is not done yet")
        _objects.pop(self._number, None)
        return self.request.result()

    def _call_back(self) -> None:
        _thread.runs_callbacks = True
        result, why = answer_of(self.request.result)
        Pending.deliver(self._callback, self._number, result, why, self._user_data)
        self.session.owed.discard(self)
        self.called_back.set()


class Proxy(Object):
    """Its array has a row of bytes for each element."""

    noun = "proxy"

    def __init__(self, session: Session, array: gpuio.Array, is_writable: bool) -> None:
        self.session = session
        self.is_writable = is_writable
        self.array = array
        self._view: KernelView | None = None
        self._lock = threading.Lock()

    def rows(self, start: int, count: int) -> slice:
        if start + count > len(self.array):
            raise IndexError(
                f"the proxy has {len(self.array)} elements, and not {count} from {start} on"
            )
        return slice(start, start + count)

    @property
    def has_view(self) -> bool:
        return self._view is not None

    def begin_view(self) -> bytes:
        with self._lock:
            if self._view is not None:
                raise Refusal(errno.EBUSY, "the proxy has a view already")
            self._view = self.array.kernel_view().__enter__()
            return self._view.tobytes()

    def end_view(self) -> bool:
        """Whether it had one."""
        with self._lock:
            view, self._view = self._view, None
            if view is not None:
                view.__exit__(None, None, None)
            return view is not None
