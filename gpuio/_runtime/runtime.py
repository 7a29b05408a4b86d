"""What a context takes from the machine besides its transports: time, threads and descriptors."""

import os
import resource
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from gpuio._runtime.thread_pool import Errands, run_in_thread

T = TypeVar("T")


class Runtime:
    """The real machine. A simulator gives a context a subclass, whose runs are repeatable."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock

    def run_in_thread(self, function: Callable[[], T], pool: Errands | None = None) -> Future[T]:
        """Make a blocking call in a pool, or else on a thread of its own."""
        return pool.run(function) if pool else run_in_thread(function)

    def descriptor_limit(self) -> int | None:
        """Return how many descriptors the process may have open, or None if there is no limit."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return None if limit < 0 else limit

    def random_bytes(self, count: int) -> bytes:
        """Return bytes for a name that no other process is to choose."""
        return os.urandom(count)
