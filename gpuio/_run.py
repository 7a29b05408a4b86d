"""`asyncio.run`, on uvloop."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")


def run(main: Coroutine[Any, Any, T], *, debug: bool | None = None) -> T:
    """Run a coroutine on a new uvloop loop, and give its result."""
    if asyncio._get_running_loop():
        raise RuntimeError(
            "gpuio.run cannot be called where a loop is running: await the coroutine instead"
        )
    with asyncio.Runner(debug=debug, loop_factory=uvloop.new_event_loop) as runner:
        return runner.run(main)
