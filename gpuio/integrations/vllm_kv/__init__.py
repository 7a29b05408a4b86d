"""vLLM's KV offloading, on a block store. `OffloadingConnector` documents its options.

Each of vLLM's workers has a store for its own part of the KV cache. The scheduler, which may be in
another process or on another host, has none. It asks the workers which blocks they have, in the
messages that vLLM sends with each step, and a block is a hit if every worker has it.
This package may import vLLM, and what `gpuio.integrations` may.

- _connector.py  the class that vLLM is given, its options, and the stores' namespace
- _identity.py   describes the weights and the options that a block depends on
- _manager.py    the scheduler's side
- _worker.py     a worker's side
- _messages.py   what the two send each other
"""

from gpuio.integrations.vllm_kv._connector import GpuioOffloadingSpec, OffloadingConnector

__all__ = ["GpuioOffloadingSpec", "OffloadingConnector"]
