"""The native engine: C threads that move slices without the GIL.

It is not a transport. The local, NVMe, memory and remote transports all run on it, and so does the
server. It may import the transport protocol, `device`, `_runtime` and `_base`.

Python submits each slice as a job to its target's pool. C threads claim the job in chunks, and a
finished job goes to a completion queue that the event loop watches. The sizes and times that decide
among the ways below are constants of the files that are named.

- Bulk reads to a GPU go into a pinned slot while the slot before it is on the bus (worker.c). Few
  copies are queued at once, so that an urgent one waits for few.
- Small reads to a GPU use the copy kernel, which bypasses the copy engine's queue. Many of them
  share one launch (pool.c). The caller launches an isolated one by itself (inline_copy.c).
- Pinned regions and GPU memory are moved by DMA, through a *bare* slot that has a table and an
  event but no memory. Its chunks are shorter for a while after any urgent copy (pool.c).
- Pieces that follow one another in the file take one system call, or one operation of the worker's
  io_uring. What that leaves undone is finished piece by piece (file_io.c).
- Small scattered rows are copied out of a mapping by the kernel, so that a truncated file raises no
  SIGBUS (file_io.c). With few cores the page cache is pinned where it lies (pagecache_dma.c).
- The size of a file is checked after every read from the page cache, since a truncation zeroes a
  page in place (page_cache.c).
- A remote file takes one RPC for each chunk, on a TCP connection from a pool (tcp_client.c). On the
  server, the socket takes the buffer's place (tcp_server.c).

Staging belongs to a GPU, and its last slot is kept for the small lane. Network and FUSE mounts can
hang, so their IO may hold only half of it. Past that they copy through a worker's bounce buffer.

    _pools        `WorkerPools`, by which a transport submits slices and has them reported
    _engine.pyi   documents the C extension
    csrc/         the extension's source, of which `engine.h` has the model and a list of the files

Import the extension as `from gpuio.transports.engine import _engine`. import-linter cannot see an
import of a name from inside it.
"""

from gpuio.transports.engine._pools import (
    FinishedCallback,
    WorkerPool,
    WorkerPools,
    memlock_hint,
    why_no_ring,
    with_reason,
)

__all__ = [
    "FinishedCallback",
    "WorkerPool",
    "WorkerPools",
    "memlock_hint",
    "why_no_ring",
    "with_reason",
]
