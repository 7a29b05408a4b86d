"""A piece of work for one request of the context, which runs as a coroutine on the client's
thread. A store sends all of its requests through one."""

import asyncio
import errno
import functools
import math
from collections.abc import Awaitable, Callable, Container
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from gpuio._base.priority import Priority
from gpuio.transports import Caller, Source
from gpuio.transports.objects._attempts import Attempts, StoreHooks
from gpuio.transports.objects._client import HttpClient
from gpuio.transports.objects._lanes import JobReport, OriginLane, Traffic
from gpuio.transports.objects._messages import HttpRequest, HttpResponse, parse_response

T = TypeVar("T")

LARGE_BODY_BYTES = 1 << 20


class RequestRules(Protocol):
    """The part of an `ObjectStore` that sending a request needs. That class documents it."""

    async def sign(self, call: "StoreCall", request: HttpRequest) -> HttpRequest: ...
    async def recover(
        self, call: "StoreCall", request: HttpRequest, response: HttpResponse
    ) -> HttpRequest | None: ...
    def is_transient(self, response: HttpResponse) -> bool: ...
    def error(self, response: HttpResponse) -> OSError: ...


def start_call(
    client: HttpClient,
    store: RequestRules,
    source: Source,
    work: Callable[["StoreCall"], Awaitable[T]],
) -> Future[T]:
    """Run `work` for the host's current caller, and return a future that a cancel stops."""
    return StoreCall(client, store, source, client.host.caller).start(work)


class StoreCall:
    """The priority, the deadline and the cancellation of some work on one source.

    There are two ways to stop it. Cancelling its future ends that future at once, and cancels the
    task soon after. `interrupt` cancels only the task, so the future ends once the task has. Use
    that for work that reads the application's memory, or that must clean up after itself.
    """

    def __init__(
        self, client: HttpClient, store: RequestRules, source: Source, caller: Caller | None
    ) -> None:
        """Without a caller, the call is of the normal class and has no deadline."""
        self.client, self.store, self.source = client, store, source
        self.priority = caller.priority if caller else Priority.NORMAL
        self.deadline = caller.deadline if caller else math.inf
        self.is_for_header = bool(caller and caller.verb == "read" and not caller.transfers)
        """Whether the caller will go on to read the start of the object, as a load does."""
        self._future: Future[Any] | None = None
        self._task: asyncio.Task[None] | None = None
        self._is_interrupted = False

    # From any thread

    def start(self, work: Callable[["StoreCall"], Awaitable[T]]) -> Future[T]:
        """Run `work(self)` on the client's thread. A call is started once."""
        future = self._future = Future[T]()
        future.add_done_callback(lambda done: self.interrupt() if done.cancelled() else None)
        is_urgent = self.priority is Priority.URGENT
        schedule = self.client.call_soon if is_urgent else self.client.call_in_turn
        if not schedule(lambda: self._spawn(work)):
            future.set_exception(OSError(errno.ESHUTDOWN, "The context is closed"))
        return future

    def interrupt(self) -> None:
        """Cancel the task, once. If that ends the work, the future fails with ECANCELED."""
        self.client.call_soon(self._cancel_task)

    # On the client's thread

    async def send(self, request: HttpRequest, accept: Container[int] = ()) -> HttpResponse:
        """Sign and send a request, and return its response, whose status is 2xx or in `accept`.

        This follows redirects, and retries what may pass, so the request must be safe to repeat.
        Any other status raises what `ObjectStore.error` returns. If the task is cancelled, this
        closes the connection, and raises only once nothing reads the request's body.
        """
        if request.body is None and request.method in ("PUT", "POST"):
            request = request.replace(body=b"")
        attempts = self.attempts(request)
        while True:
            sent = await attempts.next_request()
            lane = self.client.lane(sent.url, self._traffic_of(sent))
            report = await self._exchange(lane, sent)
            if report.status or report.curl_code:
                await attempts.after_failure(report, sent)
                continue
            response = parse_response(report.head, report.body, sent)
            is_success = 200 <= response.status < 300 and not self.store.is_transient(response)
            if not is_success and response.status not in accept:
                await attempts.after_response(response, lane)
            elif report.is_truncated and not request.may_truncate:
                limit = request.max_response_bytes
                raise OSError(errno.EMSGSIZE, f"The server's answer is over {limit} bytes long")
            else:
                return response._replace(redirects=attempts.redirects, url=attempts.url)

    async def blocking(self, function: Callable[..., T], *args: object) -> T:
        """Make a call that may block, such as one for credentials, on another thread.

        If the task is cancelled, a call that has begun goes on, and its result is dropped.
        """
        return await asyncio.wrap_future(self.client.errands.run_for(self, function, *args))

    def make_uncancellable(self) -> None:
        """Call this before a step whose outcome the context must learn, such as a change.

        From then on the future refuses a cancel. Raise CancelledError if it is too late for that.
        """
        if not self._try_claim():
            raise asyncio.CancelledError

    def attempts(self, request: HttpRequest, location: str | None = None) -> Attempts:
        """Begin a request's attempts. `location` is where it was redirected to the last time."""
        store = self.store
        sign, recover = functools.partial(store.sign, self), functools.partial(store.recover, self)
        hooks = StoreHooks(sign, recover, store.is_transient, store.error)
        return Attempts(hooks, self.client.settings, self.deadline, request, location)

    async def _exchange(self, lane: OriginLane, request: HttpRequest) -> JobReport:
        encoded = self.client.encode(request)
        return await lane.start(lambda token: lane.native.send(token, encoded, request.body), None)

    def _traffic_of(self, request: HttpRequest) -> Traffic:
        if request.body is not None and memoryview(request.body).nbytes >= LARGE_BODY_BYTES:
            return Traffic.UPLOAD
        return Traffic.URGENT if self.priority is Priority.URGENT else Traffic.PLAIN

    def _spawn(self, work: Callable[["StoreCall"], Awaitable[Any]]) -> None:
        self.client.spawn(self._run(work))

    def _cancel_task(self) -> None:
        if self._task and not self._is_interrupted:
            self._task.cancel()
        self._is_interrupted = True

    async def _run(self, work: Callable[["StoreCall"], Awaitable[Any]]) -> None:
        future, self._task = self._future, asyncio.current_task()
        assert future
        try:
            if self._is_interrupted:
                raise asyncio.CancelledError
            result = await work(self)
        except asyncio.CancelledError:
            if self._try_claim():
                future.set_exception(OSError(errno.ECANCELED, "The call was stopped"))
        except Exception as error:
            if isinstance(error, OSError):  # Its frames would keep buffers alive, in a cycle.
                error.__traceback__ = error.__context__ = None
            if self._try_claim():
                future.set_exception(error)
        else:
            if self._try_claim():
                future.set_result(result)
        finally:  # These would make cycles, which would keep the result alive.
            self._future = self._task = future = None

    def _try_claim(self) -> bool:
        """Mark the future as running, which no cancel can undo. Return False if it is too late."""
        future = self._future
        if future is None:
            return True
        return future.running() or (not future.done() and future.set_running_or_notify_cancel())
