"""Iterators whose IO runs ahead of their consumer: `Context.stream` and `gpuio.batches`.

They make ordinary requests, on the consumer's thread, each time that it asks for an item.

- _pipeline.py     the iteration, async or blocking, and its end
- _buffer_recycler.py       the memory of what is yielded
- _stream.py       chunks of sources
- _batches.py      rows of arrays, for one rank
- _permutation.py  the order of a shuffled epoch
"""

from gpuio.pipelines._batches import Batches, batches
from gpuio.pipelines._stream import Chunk, Stream

__all__ = ["Batches", "Chunk", "Stream", "batches"]

Batches.__module__ = Chunk.__module__ = Stream.__module__ = batches.__module__ = "gpuio"
