"""Storage for `torch.distributed.checkpoint`, in the files of PyTorch's own `FileSystemWriter`.

    dcp.save(state, storage_writer=StorageWriter("s3://bucket/step-100"))
    dcp.load(state, storage_reader=StorageReader("s3://bucket/step-100"))

docs/distributed.md is the manual. This package imports only PyTorch and gpuio's public API.

- _reader.py    `StorageReader`
- _writer.py    `StorageWriter`
- _storage.py   what those two share: the folder, the context, and which tensors gpuio moves itself
- _staging.py   the copy of a state that `async_save` writes from
- _pickles.py   reading `.metadata` and plain values without running anything in them
"""

from gpuio.integrations.dcp._reader import StorageReader
from gpuio.integrations.dcp._writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]
