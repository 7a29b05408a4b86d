"""Asyncio-native IO for GPUs, with priorities and deadlines.

Start with `Context`, and with `Context.read`. A call moves bytes between a *source*, which is a
path or a URI, and a *buffer*, which is an array on a GPU or the host. Neither importing gpuio nor
opening a context initialises CUDA.

## Buffers {#buffers}

A buffer is a C-contiguous array of any dtype. It may be CuPy's, PyTorch's, Numba's or NumPy's, or
anything with the buffer protocol, `__cuda_array_interface__` or DLPack. A strided or read-only
destination is a `ValueError`, and so JAX's arrays can only be written from. A call that fills a
tensor raises its autograd version, as any in-place operation does.

A buffer must lie within the memory that holds it, or the call raises `ValueError`. The check is
made in the call, so do not free or resize a buffer's storage while a request has it.

- A tensor is checked against its storage, which FSDP may have freed. One with no storage of its
  own, such as a `DTensor` or a `FakeTensor`, is refused. Pass a `DTensor`'s `to_local()`.
- A NumPy view, even from `as_strided`, is checked against what it is a view of.
- A CuPy array, or other GPU memory, is checked against its allocation. Memory from a CUDA pool, or
  on an AMD GPU, must be mapped at both ends.

## Streams {#streams}

A transfer on a GPU buffer or a pinned one starts after the work that the calling thread had queued.
That is the work on CuPy's and PyTorch's current streams, and on the stream that the array declares.
Where neither library is in use, it is the work on the default stream. The keyword `after` chooses
otherwise. When the request is done, every stream sees the bytes.

## CUDA graphs {#cuda-graphs}

Requests may run, and any thread may make them, while a graph is being captured in any mode. IO is
never part of the graph. During a capture:

- A request that would follow the captured stream fails with `EBUSY`, and the capture stays valid.
  Make another stream current, or give `after`. The default stream counts as captured while a
  blocking stream is.
- A request whose `after` is an event that was recorded in the capture fails with `EBUSY` too. The
  driver may then invalidate the capture.
- The memory of an array that gpuio has allocated is not freed until the capture has ended.
- If the captured stream is a blocking one, KvikIO's transfers wait for the capture to end. With
  `engine="auto"`, new requests take the native engine.

Dropping what a pipeline yields, and closing a kernel view, wait for all of a GPU's streams, which
CUDA forbids during any capture. gpuio puts that off while it can see a capture: on a stream of
PyTorch's, on a blocking stream, or on the dropping thread's current stream. CUDA has no call that
finds any other, such as another thread's capture of a non-blocking CuPy stream. JAX allocates on
its own threads, whose capture mode gpuio cannot set.
"""

# This module only gathers the public names. docs/architecture.md describes the packages below it.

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
