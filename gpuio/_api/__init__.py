"""The public calls of `Context` and `Handle`, and `gpuio.run` and `gpuio.open`.

A call checks its arguments, makes an operation, and hands that to the core or to a feature. This
package may import the features, the core and everything below them. The server and the tools use
the public classes, and reach the core behind them through the two functions below.

- context.py          `Context`: every call that makes a request
- base_context.py     how a context starts, is entered, closes, and starts again after a fork
- handle.py           `Handle`, an open file
- training_run.py     `Checkpoints`, the steps of a training run
- block_store.py      `BlockStore`, a cache of blocks
- blocking.py         the types of a blocking context and of what it opens
- keywords.py         the keywords that every request takes, as a dict
- allocation.py       the work of `Context.empty`, `map` and `expose`
- context_stats.py    the result of `Context.stats`
- context_ref.py      the reference to a context that arrays and streams hold
- default_context.py  `gpuio.open`
- file_object.py      `gpuio.open_file`
- file_blocks.py      the cache and the read-ahead of its file objects
- locations.py        `gpuio.join` and `gpuio.masked`
- environment.py      the runtime and the transports that a new context gets
- run.py              `gpuio.run`
- at_exit.py          the hook that ends the contexts that a program leaves open
"""

from gpuio._api.base_context import core_of
from gpuio._api.handle import open_file_of

__all__ = ["core_of", "open_file_of"]
