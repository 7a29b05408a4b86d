"""The public calls: `Context`, `Handle`, `gpuio.run` and `gpuio.open`."""

from gpuio._api.context import core_of
from gpuio._api.handle import open_file_of

__all__ = ["core_of", "open_file_of"]
