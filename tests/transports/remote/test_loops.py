"""Futures that wait for other threads leave no reference cycle."""

import queue
import weakref
from concurrent.futures import Future

import pytest

from gpuio.transports.remote.loops import to_thread, wrap_future
from tests.support import blank, until


@pytest.mark.usefixtures("no_collector")
async def test_what_another_thread_made_is_freed_when_it_is_dropped():
    results = queue.SimpleQueue()
    making = to_thread(results.get)  # It is still running when it is wrapped.
    results.put(blank(1))
    alive = weakref.ref(await making)
    del making
    await until(lambda: alive() is None)


@pytest.mark.usefixtures("no_collector")
async def test_a_future_that_is_told_of_cancels_is_freed_when_it_is_dropped():
    alive = weakref.ref(source := Future())
    following = wrap_future(source, source.cancel)
    source.set_result(None)
    await following
    del source, following
    await until(lambda: alive() is None)
