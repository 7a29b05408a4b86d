"""Iterators whose IO runs ahead of their consumer: `Context.stream` and `gpuio.batches`.

A pipeline has no thread or task. It makes ordinary requests, on the consumer's thread, each time
that the consumer asks for an item. Each read follows the consumer's GPU stream, which is what holds
back a loop that only queues kernels. The package may import the `__init__` of the core and of
`arrays`, the transport protocol, `device`, `_runtime` and `_base`.

The manual's reference shows the docstrings of `_pipeline`, `_permutation` and `_chunk_order`.

- _pipeline.py         the base class of both
- _iterator.py         one pass over a pipeline, driven by `for` or by `async for`
- _stream.py           the chunks of sources
- _batches.py          the rows of arrays, for one rank
- _indices.py          an order that the application gives
- _permutation.py      the order of a shuffled epoch
- _chunk_order.py      the same for a chunked array
- _buffer_recycler.py  the memory of what is yielded
"""

from gpuio.pipelines._batches import Batches, batches
from gpuio.pipelines._stream import Chunk, Stream

__all__ = ["Batches", "Chunk", "Stream", "batches"]
