"""The objects that C's handles stand for.

A handle is a number that csrc/api.c makes up and never uses again. This module's table maps it to
its object, so a stale or mistaken handle is an error and not a crash.
"""

import contextlib
import errno
import threading
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self, cast

import gpuio
from gpuio._api import core_of, open_file_of
from gpuio._base.errors import ClosedError
from gpuio._core.operation import Operation
from gpuio._core.request import BlockingRequest
from gpuio._runtime.fork import after_fork
from gpuio._runtime.thread_pool import Errands
from gpuio.arrays.kernels import KernelView
from gpuio.capi._errors import ErrnoError, call_for_c
from gpuio.device import flush_reclaimer

_objects: dict[int, "CObject"] = {}
_thread_state = threading.local()

after_fork(_objects.clear)


def handles_of(kind: type["CObject"], owner: "CContext | None" = None) -> list[int]:
    """Return the handles of all objects of a kind, or only of those that `owner` has."""
    return [
        handle
        for handle, found in _objects.copy().items()
        if isinstance(found, kind) and owner in (None, found.owner)
    ]


def is_callback_thread() -> bool:
    return getattr(_thread_state, "runs_callbacks", False)


class CObject:
    """Something that C holds a handle to."""

    kind_name: ClassVar[str]
    """What error messages call it."""
    owner: "CContext"
    """The context that it was made from. Closing that context closes its handle."""

    @classmethod
    def lookup(cls, handle: int) -> Self:
        """Return the object, or raise ClosedError if the handle is not an open one of this kind."""
        found = _objects.get(handle)
        if not isinstance(found, cls):
            state = "NULL" if not handle else f"a {found.kind_name}" if found else "closed"
            raise ClosedError(f"the {cls.kind_name} is {state}")
        return found

    @classmethod
    def take(cls, handle: int) -> Self:
        """Look an object up and close its handle. If several threads race, only one succeeds."""
        found = cls.lookup(handle)
        return found if _objects.pop(handle, None) else cls.lookup(handle)

    def register(self, handle: int) -> None:
        """Make the handle valid, unless the context has been closed meanwhile."""
        with self.owner.lock:
            self.owner.check_open()
            _objects[handle] = self


class CContext(CObject):
    """A gpuio_context_t: a blocking context, and the thread that runs C's callbacks."""

    kind_name = "context"

    def __init__(self, ctx: gpuio.BlockingContext, device: str | None) -> None:
        self.owner = self
        self.ctx = ctx
        self.device = device
        self.lock = threading.Lock()
        self.callback_thread = Errands(1)
        self.awaiting_callback: set[CRequest] = set()
        """The requests whose callbacks have yet to return."""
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
            raise ErrnoError(errno.ECANCELED, str(error)) from None
        finally:
            for c_request in self.awaiting_callback.copy():
                c_request.called_back.wait()
            self.callback_thread.close()
            for handle in handles_of(CObject, self):
                _objects.pop(handle, None)
            # C's `exit` must not tear the driver down while GPU memory is being freed.
            flush_reclaimer()
            self.raise_if_stalled(core_of(self.ctx).stalls.targets.values())

    def raise_if_stalled(self, operation_sets: Iterable[set[Operation]]) -> None:
        """Raise if any of the operations has stalled, even if C has been told of that before.

        Any other result of a close would tell C that all of its buffers are free.
        """
        with core_of(self.ctx).lock:
            stalled = [op.source for ops in operation_sets for op in ops if op.is_stalled]
        if stalled:
            raise gpuio.StalledError(f"{stalled[0]} does not answer, and may still touch a buffer")


class CFile(CObject):
    """A gpuio_handle_t.

    It is opened for writing only at its first write, because that can be costly: an overlay file
    system copies the whole file.
    """

    kind_name = "handle"

    def __init__(self, owner: CContext, reader: gpuio.BlockingHandle, is_writable: bool) -> None:
        self.owner = owner
        self.reader = reader
        self.refused_write: tuple[int, str] | None = None
        """The errno and the message of the first write that was refused."""
        self._writer = reader if is_writable else None
        self._lock = threading.Lock()

    @classmethod
    def lookup_in(cls, context: int, handle: int) -> Self:
        """Look a file up, and check that it belongs to the context."""
        owner, file = CContext.lookup(context), cls.lookup(handle)
        if file.owner is not owner:
            raise ClosedError("the handle is another context's")
        return file

    @property
    def writer(self) -> gpuio.BlockingHandle:
        """The handle for writes. Opening it fails with ESTALE if the name is another file's now."""
        with self._lock:
            if not self._writer:
                opened = open_file_of(self.reader)
                source, identity = opened.source, opened.file.identity()
                with contextlib.ExitStack() as on_failure:
                    writer = on_failure.enter_context(self.owner.ctx.open(source, "r+"))  # type: ignore[arg-type]
                    if open_file_of(writer).file.identity() != identity:
                        raise OSError(errno.ESTALE, "It was replaced: open it again", source.text)
                    on_failure.pop_all()
                self._writer = writer
            return self._writer

    def close(self, discard: bool) -> None:
        """Close it. A new file takes its name unless `discard` is set or a write went wrong."""
        opened = open_file_of(self.reader)
        inflight, name = opened.operations, opened.source.text
        refused = self.refused_write if inflight.needs_every_write and not discard else None
        with self._lock:
            files = {opened, open_file_of(self._writer or self.reader)}
            try:
                with contextlib.ExitStack() as stack:
                    for file in files:
                        stack.callback(file.close, abandon=discard or bool(refused))
            except ClosedError as error:
                if inflight.first_failed_write:  # A write was cancelled.
                    raise ErrnoError(errno.ECANCELED, str(error)) from None
                raise
            finally:
                self.owner.raise_if_stalled(file.operations for file in files)
        if refused:
            raise ErrnoError(refused[0], f"{name} was not created, as a write failed: {refused[1]}")


class CRequest(CObject):
    """A gpuio_request_t. Its handle is 0 if C did not ask for one."""

    kind_name = "request"
    run_callback: ClassVar[Any]
    """The library's function that sets this thread's error message and calls a callback."""

    def __init__(self, owner: CContext, handle: int, callback: int, user_data: int) -> None:
        self.owner = owner
        self.called_back = threading.Event()
        self._handle = handle
        self._callback = callback
        self._user_data = user_data

    def start(self, submit: Callable[[], gpuio.Request[int]]) -> None:
        owner = self.owner
        # A close of the context must see the request fully registered, or not at all.
        with owner.lock:
            owner.check_open()
            self.request = cast("BlockingRequest[int]", submit())
            if self._handle:
                _objects[self._handle] = self
            if self._callback:
                owner.awaiting_callback.add(self)
                self.request.promise_retrieval()
                self.request.add_done_callback(lambda _: owner.callback_thread.run(self._call_back))

    def wait(self, seconds: float | None) -> int:
        """Return the result and close the handle, once the request's callback has returned.

        A callback that calls this waits only for the request, since callbacks share one thread.
        """
        if self._callback and not is_callback_thread():
            self.called_back.wait(seconds)
            is_done = self.called_back.is_set()
        else:
            # A timeout is handled below, and `result` raises any other error.
            with contextlib.suppress(Exception):
                self.request.exception(seconds)
            is_done = self.request.done()
        if not is_done:
            raise ErrnoError(errno.EINPROGRESS, "the request is not done yet")
        _objects.pop(self._handle, None)
        return self.request.result()

    def final_route(self) -> gpuio.Route | None:
        """Return the route once the request is done. Its outcome is left for `wait` to retrieve."""
        done = threading.Event()
        self.request.add_done_callback(lambda _: done.set())
        done.wait()
        return self.request.route

    def _call_back(self) -> None:
        _thread_state.runs_callbacks = True
        result, why = call_for_c(self.request.result)
        CRequest.run_callback(self._callback, self._handle, result, why, self._user_data)
        self.owner.awaiting_callback.discard(self)
        self.called_back.set()


class CProxy(CObject):
    """A gpuio_proxy_t. Its array has one row of bytes for each element."""

    kind_name = "proxy"

    def __init__(self, owner: CContext, array: gpuio.BlockingArray, is_writable: bool) -> None:
        self.owner = owner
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
                raise ErrnoError(errno.EBUSY, "the proxy has a view already")
            self._view = self.array.kernel_view().__enter__()
            return self._view.tobytes()

    def end_view(self) -> bool:
        """End the view, and return whether there was one."""
        with self._lock:
            view, self._view = self._view, None
            if view is not None:
                view.__exit__(None, None, None)
            return view is not None
