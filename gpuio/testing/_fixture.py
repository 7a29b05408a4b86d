"""A context for one test, whichever plugin runs that, on whichever loop."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

import gpuio
from gpuio.testing._takeover import Takeover


@contextlib.contextmanager
def context_for_a_test(options: dict[str, Any]) -> Iterator[gpuio.Context]:
    """At the end it cancels what is left, and raises a failure that nobody saw."""
    context = gpuio.Context(**options)
    yield context
    dispatcher, closer = context._dispatcher, context._closer
    if dispatcher.closing:
        return
    if dispatcher.live and (takeover := Takeover.active):
        takeover.world.end_stalls()
    if dispatcher.thread or not dispatcher.reactor.loop:
        closer.close_blocking(cancel=True)
    elif loop := dispatcher.reactor.loop:

        async def close() -> None:
            await closer.begin(cancel=True)

        if loop.is_closed():
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                runner.run(close())
        elif loop.is_running():
            asyncio.run_coroutine_threadsafe(close(), loop).result()
        else:
            loop.run_until_complete(close())
    context._raise_unseen()
