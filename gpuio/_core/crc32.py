"""Has the context's threads and kernels compute CRC-32s for an operation."""

import collections
import contextlib
import functools
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio._core.operation import Operation
from gpuio._core.states import WaitingFor
from gpuio.device import HOST, Crc32Pieces, crc32_parts

Checksums = NDArray[np.uint32]
"""Some CRC-32s, as `zlib.crc32` gives them, or some terms of those."""

MAX_INFLIGHT_PARTS = 16
PARTS_PER_TURN = 4


async def terms_of(op: Operation, device: int, pieces: Crc32Pieces, keep: object) -> Checksums:
    """Return the term of each piece. A message's CRC-32 is the XOR of its pieces' terms.

    However this ends, nothing reads the memory afterwards.
    """
    pool, terms = op.core.gpus.crc32_pool, np.zeros(len(pieces), np.uint32)
    running = collections.deque[tuple[int, Future[Checksums]]]()

    def compute(part: Crc32Pieces, _keep: object) -> Checksums:
        return pool.terms(device, part)

    async def add_oldest() -> None:
        first, future = running[0]
        found: Checksums = await op.wait_for(future)
        running.popleft()
        terms[first : first + found.size] ^= found

    with op.waiting(WaitingFor.OPERATIONS if device == HOST else WaitingFor.GPU):
        try:
            for number, (first, part) in enumerate(crc32_parts(device, pieces), 1):
                op.raise_if_stopped()
                call = functools.partial(compute, part, keep)
                future = op.core.runtime.run_in_thread(call, pool.threads_for(device))
                running.append((first, future))
                if len(running) == MAX_INFLIGHT_PARTS:
                    await add_oldest()
                elif not number % PARTS_PER_TURN:
                    await op.next_turn()
            while running:
                await add_oldest()
        except Exception:
            begun: list[Any] = [future for _, future in running if not future.cancel()]
            for each in begun:
                with contextlib.suppress(Exception):
                    await op.wait_for(each, shield=True)
            raise
    op.raise_if_stopped()
    return terms
