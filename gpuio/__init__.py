"""Asyncio-native IO for GPUs, with priorities and deadlines.

    async with gpuio.Context() as ctx:
        await ctx.read("/data/weights.bin", gpu_array, priority="urgent", timeout=0.5)

Start with `Context`, and with `Context.read`. This module only gathers the public names from the
packages below it, and docs/architecture.md describes those.
"""

from typing import TYPE_CHECKING

from gpuio._api.block_store import BlockStore
from gpuio._api.context import Context
from gpuio._api.context_stats import ContextStats
from gpuio._api.default_context import open
from gpuio._api.file_object import open_file
from gpuio._api.handle import Handle
from gpuio._api.locations import join, masked
from gpuio._api.run import run
from gpuio._api.training_run import Checkpoints
from gpuio._base.errors import (
    DeadlineError,
    Error,
    FormatError,
    ShortReadError,
    StalledError,
    UnavailableError,
)
from gpuio._base.priority import Priority
from gpuio._base.store_settings import AzureSettings, GoogleSettings, S3Settings
from gpuio._core.observe.trace import Trace
from gpuio._core.observe.trace_record import Record
from gpuio._core.request import Request
from gpuio._runtime import lazy_import
from gpuio._runtime.signals import DeferSignals
from gpuio.arrays import Array, get_include
from gpuio.blocks import Getting, Putting
from gpuio.checkpoints import Concatenation, Contents, FileRange, Loading, Saving, TensorInfo
from gpuio.pipelines import Batches, Chunk, Stream, batches
from gpuio.transports import DirEntry, Route, Stat

__version__ = "0.1.0"

__all__ = [
    "Array",
    "AzureSettings",
    "Batches",
    "BlockStore",
    "BlockingArray",
    "BlockingBlockStore",
    "BlockingCheckpoints",
    "BlockingContext",
    "BlockingHandle",
    "Checkpoints",
    "Chunk",
    "Concatenation",
    "Contents",
    "Context",
    "ContextStats",
    "DeadlineError",
    "DirEntry",
    "Error",
    "FileRange",
    "FormatError",
    "Getting",
    "GoogleSettings",
    "Handle",
    "Loading",
    "Priority",
    "Putting",
    "Record",
    "Request",
    "Route",
    "S3Settings",
    "Saving",
    "Server",
    "ShortReadError",
    "StalledError",
    "Stat",
    "Stream",
    "TensorInfo",
    "Trace",
    "UnavailableError",
    "batches",
    "get_include",
    "join",
    "masked",
    "open",
    "open_file",
    "run",
    "serve",
]

if TYPE_CHECKING:
    from gpuio._api.blocking import (
        BlockingArray,
        BlockingBlockStore,
        BlockingCheckpoints,
        BlockingContext,
        BlockingHandle,
    )
    from gpuio.server import Server, serve
else:
    # The blocking types differ from the real classes only for a type checker.
    BlockingContext, BlockingHandle, BlockingArray = Context, Handle, Array
    BlockingCheckpoints, BlockingBlockStore = Checkpoints, BlockStore

    def __getattr__(name: str) -> object:
        """Import the server at its first use, so that other programs do not pay for it."""
        if name not in ("Server", "serve"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with DeferSignals():  # A handler's request might wait for the lock that this import holds.
            package = lazy_import.module(f"{__name__}.server")
        return globals().setdefault(name, getattr(package, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


# This makes tracebacks and pickles use the public names. The server does it for its own.
for _name in globals().keys() & __all__:
    globals()[_name].__module__ = __name__
