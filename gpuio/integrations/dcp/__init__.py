"""Storage for `torch.distributed.checkpoint`, in the files of PyTorch's own `FileSystemWriter`.

A load is one `Context.load` of a `FileRange` for each item, and a rank's save is one `Context.save`
of a `Concatenation`. This package imports only PyTorch and gpuio's public API.

- _reader.py    `StorageReader`
- _writer.py    `StorageWriter`
- _storage.py   what those two share: the folder, the context, and which tensors gpuio moves itself
- _markers.py   the files that keep two jobs' saves to one folder apart
- _staging.py   the copy of a state that `async_save` writes from
- _pickles.py   reading `.metadata` and plain values without running anything in them
"""

from gpuio.integrations.dcp._reader import StorageReader
from gpuio.integrations.dcp._writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]
