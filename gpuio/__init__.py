"""Asyncio-native IO for GPUs, with priorities and deadlines.

async with gpuio.Context() as ctx:
    await ctx.read("/data/weights.bin", gpu_array, priority="urgent", timeout=0.5)
"""

from typing import TYPE_CHECKING

from gpuio import _late
from gpuio._context import Context
from gpuio._default import open
from gpuio._errors import (
    DeadlineError,
    Error,
    FormatError,
    ShortReadError,
    StalledError,
    UnavailableError,
)
from gpuio._handle import Handle
from gpuio._priority import Priority
from gpuio._record import Record
from gpuio._request import Request
from gpuio._run import run
from gpuio._trace import Trace
from gpuio.tensors import Contents, Loading, Saving, TensorInfo
from gpuio.transports import Route, Stat

__version__ = "0.1.0"

__all__ = [
    "Array",
    "Batches",
    "Chunk",
    "Contents",
    "Context",
    "DeadlineError",
    "Error",
    "FormatError",
    "Handle",
    "Loading",
    "Priority",
    "Record",
    "Request",
    "Route",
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
    "open",
    "run",
    "serve",
]

if TYPE_CHECKING:
    from gpuio.ondemand import Array, get_include
    from gpuio.pipelines import Batches, Chunk, Stream, batches
    from gpuio.server import Server, serve
else:
    # Only the programs that use these pay for their import.
    _PACKAGE_OF = {
        **dict.fromkeys(("Array", "get_include"), "ondemand"),
        **dict.fromkeys(("Batches", "Chunk", "Stream", "batches"), "pipelines"),
        **dict.fromkeys(("Server", "serve"), "server"),
    }

    def __getattr__(name: str) -> object:
        if name not in _PACKAGE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        package = _late.module(f"{__name__}.{_PACKAGE_OF[name]}")
        return globals().setdefault(name, getattr(package, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


# So that tracebacks and pickles use the public names. Those packages do this for their own.
for _name in globals().keys() & __all__:
    globals()[_name].__module__ = __name__
