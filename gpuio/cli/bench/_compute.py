"""Kernels that only spin for a given time. They stand in for an application's GPU work."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gpuio.cli.bench._fixture import BenchFixture

KERNEL_NS = 10_000_000
SPIN_SOURCE = """
extern "C" __global__ void spin(unsigned long long ns) {
    unsigned long long began, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(began));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - began < ns);
}
"""


def make_compute_step(fixture: BenchFixture) -> Callable[[float], None]:
    """Return a function that launches a kernel for so many seconds. Without a GPU, it sleeps."""
    if not fixture.settings.gpu:
        return time.sleep
    kernel = fixture.xp.RawKernel(SPIN_SOURCE, "spin")
    blocks = fixture.xp.cuda.Device().attributes["MultiProcessorCount"]
    return lambda seconds: kernel((blocks,), (256,), (np.uint64(seconds * 1e9),))


@contextlib.contextmanager
def gpu_kept_full(fixture: BenchFixture) -> Iterator[None]:
    """Keep kernels queued whose blocks take every thread that the GPU has."""
    cuda = fixture.xp.cuda
    kernel, blocks = fixture.xp.RawKernel(SPIN_SOURCE, "spin"), fixture.full_grid_blocks(256)
    running, stop = threading.Event(), threading.Event()

    def launch() -> None:
        try:
            with cuda.Stream(non_blocking=True) as stream:
                queued = []
                while not stop.is_set():
                    kernel((blocks,), (256,), (np.uint64(KERNEL_NS),))
                    queued.append(stream.record(cuda.Event(block=True, disable_timing=True)))
                    running.set()
                    if len(queued) > 2:
                        queued.pop(0).synchronize()
                stream.synchronize()
        finally:
            running.set()

    with ThreadPoolExecutor(1) as pool:
        launching = pool.submit(launch)
        try:
            running.wait()
            yield
        finally:
            stop.set()
        launching.result()
