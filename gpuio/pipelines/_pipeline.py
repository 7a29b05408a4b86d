"""A pipeline is an iterable whose reads run ahead of its loop.

Use `async for`, or `for` if the context is blocking. These rules hold for streams and for batches.

- Each loop is a new pass. It keeps `depth` reads ahead, and then waits for you.
- Leaving the loop stops the IO. If you hold the iterator itself, drop it, or call `close()` or
  `aclose()` on it or on the pipeline.
- A failed read is raised when the loop gets to its item. It ends the pass, as a cancel does.
- What is yielded is yours: keep it, or use it on any GPU stream. GPU memory that you drop is reused
  only once all the work that the GPU had then is done, and not during the capture of a CUDA graph.
  While over 1 GiB is waiting for that, the pipeline waits too, so a kernel that never ends will
  stop it.
- `priority` and `user_data` go to every request. `timeout` and `deadline` are for the whole
  pipeline, and a timeout counts from the call that made it.
- `next()` raises `RuntimeError` where it could never return: in a callback of the context, on an
  async pipeline, and in a child that was forked after the iterator was made. That child may begin a
  new loop.
"""

import abc
import math
import operator
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

from gpuio._core import Core, Operation, Request, mark_retrieved
from gpuio.pipelines._iterator import Pass, PipelineIterator

T = TypeVar("T")


class Pipeline(abc.ABC, Generic[T]):
    """An iterable that reads ahead. Each loop over it is a new *pass*, with its own requests."""

    def __init__(self, core: Core, name: str, options: Mapping[str, Any]) -> None:
        # This operation is never launched. It checks the keywords, and makes a timeout a deadline.
        checked = Operation(core, "stream", name, **options)
        self._core, self._name = core, name
        self._request_options: dict[str, Any] = {
            "priority": checked.priority,
            "deadline": checked.deadline if checked.deadline < math.inf else None,
            "user_data": checked.user_data,
            "wait": False,
        }
        self._iterators = weakref.WeakSet[PipelineIterator[T]]()

    def __iter__(self) -> PipelineIterator[T]:
        """Begin a pass, in a blocking context. In an async one, raise TypeError."""
        self._follow_fork()
        if not self._core.is_blocking:
            raise TypeError(f"{self._name}: its context is async: use `async for`")
        return self._begin_pass()

    def __aiter__(self) -> PipelineIterator[T]:
        """Begin a pass, in an async context. In a blocking one, raise TypeError."""
        self._follow_fork()
        if self._core.is_blocking:
            raise TypeError(f"{self._name}: its context is blocking: use `for`")
        return self._begin_pass()

    def close(self) -> None:
        """End every pass that is under way, and cancel its reads. Any thread may call this.

        Leaving a loop does the same, so this is needed only if you hold an iterator. It does not
        wait for the reads to stop. What was yielded stays valid, and a new loop may begin.
        """
        for iterator in list(self._iterators):
            iterator.close()

    async def aclose(self) -> None:
        """Do as `close`. This is for `contextlib.aclosing`."""
        self.close()

    @abc.abstractmethod
    def _run_pass(self) -> Pass[T]:
        """The generator of one pass. Its `finally` discards the requests that it has made."""

    @abc.abstractmethod
    def _current_core(self) -> Core:
        """Return the context's core. In a forked child, that is a new one."""

    def _follow_fork(self) -> None:
        if self._core.is_inherited:
            self._core = self._current_core()

    def _begin_pass(self) -> PipelineIterator[T]:
        iterator = PipelineIterator(self._run_pass(), self._core)
        self._iterators.add(iterator)
        return iterator


def checked_int(name: str, value: Any, minimum: int) -> int:
    """Return an argument as an integer, or raise an error that names it."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    return number


def discard_requests(requests: Iterable[Request[Any]]) -> None:
    """Cancel requests whose bytes nobody wants, and count their failures as retrieved."""
    for request in requests:
        request.add_done_callback(mark_retrieved)
        if request.done():  # An async request would run that callback only on a later turn.
            mark_retrieved(request)
        else:
            request.cancel()
