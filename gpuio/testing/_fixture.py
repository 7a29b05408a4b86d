"""Makes a context for one test, whichever plugin runs that test, and on whichever loop."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

import gpuio
from gpuio.testing._install import Installation


@contextlib.contextmanager
def context_for_a_test(options: dict[str, Any]) -> Iterator[gpuio.Context]:
    """Yield a context. Then cancel its requests, and raise a failure that nobody retrieved."""
    context = gpuio.Context(**options)
    yield context
    dispatcher, shutdown = context._dispatcher, context._shutdown
    if dispatcher.is_closing:
        return
    if dispatcher.live and (installation := Installation.active):
        installation.sim.end_stalls()
    if dispatcher.is_blocking or not dispatcher.loop:
        shutdown.close_blocking(cancel=True)
    elif loop := dispatcher.loop:

        async def close() -> None:
            await shutdown.begin(cancel=True)

        if loop.is_closed():
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                runner.run(close())
        elif loop.is_running():
            asyncio.run_coroutine_threadsafe(close(), loop).result()
        else:
            loop.run_until_complete(close())
    context._raise_unretrieved()
