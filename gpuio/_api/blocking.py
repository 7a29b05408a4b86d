"""The types of a blocking context, and of its handles, arrays, training runs and block stores.

One class serves both kinds of context. `Context.read` returns a `Request[int]` in an async context
and an `int` in a blocking one, but it can have only one annotation, which is the async one. So
`with Context()`, `Context(blocking=True)` and `gpuio.open` claim to return the protocols below.
At run time, `gpuio.BlockingContext` is just another name for `Context`, and so on, and only
tests import this module.

A call that makes a request has three overloads: `wait` is true, it is false, or it is a variable.
The call's other keywords are listed once, in a TypedDict. The first overload has a docstring for
editors to show, which points to the full one in the real class. tests/typing/test_signatures.py
fails if a signature here differs from the real one.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Literal, Protocol, Self, SupportsIndex, TypedDict, Unpack, overload

import numpy as np

from gpuio._api.block_store import Keys, Tiers
from gpuio._api.context_stats import ContextStats
from gpuio._base.priority import Priority
from gpuio._base.source import SourceLike, Sources
from gpuio._base.store_settings import StoreSettings
from gpuio._core import Progress, Request
from gpuio._core.observe.trace import Trace
from gpuio.arrays.kernels import KernelView
from gpuio.blocks import Getting, Putting, TierStats
from gpuio.checkpoints import Contents, Loading, Saving
from gpuio.pipelines import Stream
from gpuio.transports import DirEntry, Stat

Names = list[str]
"""Within `BlockingContext`, the name `list` is taken by a method."""
Entries = list[DirEntry]


class ContextKeywords(TypedDict, total=False):
    engine: Literal["auto", "kvikio", "native"] | None
    device: str | None
    staging_bytes: int | str | None
    cache_bytes: int | str | None
    capture_bytes: int | str | None
    threads: int | None
    stall_timeout: float | None
    token: str | None
    trusted_network: bool | None
    stores: Mapping[str, StoreSettings] | None


class RequestKeywords(TypedDict, total=False):
    priority: Priority | str
    timeout: float | None
    deadline: float | None
    user_data: object


class TransferKeywords(RequestKeywords, total=False):
    after: object


class ReadKeywords(TransferKeywords, total=False):
    partial: bool


class WriteKeywords(TransferKeywords, total=False):
    durable: bool


class ContextWriteKeywords(WriteKeywords, total=False):
    exclusive: bool


class ReadManyKeywords(TransferKeywords, total=False):
    rows: Any


class WriteManyKeywords(WriteKeywords, total=False):
    rows: Any


class MapKeywords(RequestKeywords, total=False):
    create: bool
    framework: Literal["cupy", "numpy", "torch"] | None


class PlacementKeywords(RequestKeywords, total=False):
    framework: Literal["cupy", "numpy", "torch", "jax"] | None
    device: object


class FolderKeywords(TypedDict, total=False):
    variant: str | None
    subfolder: str | os.PathLike[str] | None


class InspectKeywords(FolderKeywords, RequestKeywords, total=False):
    pass


class StepLoadKeywords(PlacementKeywords, TransferKeywords, total=False):
    names: Iterable[str] | None
    slices: Any
    into: Any
    strict: bool
    cast: bool
    verify: bool
    progress: Progress


class LoadKeywords(FolderKeywords, StepLoadKeywords, total=False):
    pass


class StepSaveKeywords(TransferKeywords, total=False):
    metadata: Mapping[str, str] | None
    capture: bool
    progress: Progress


class SaveKeywords(StepSaveKeywords, total=False):
    max_shard_bytes: int | str | None
    overwrite: bool


class FetchKeywords(TransferKeywords, total=False):
    cache: bool


class GetKeywords(TransferKeywords, total=False):
    by_layer: bool
    skip_misses: bool


class BlockingClosable(Protocol):
    """What the types that are closed have in common."""

    def close(self) -> None:
        """Wait for its requests and close it, as the end of its `with` block would."""

    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None: ...


# fmt: off
class BlockingContext(BlockingClosable, Protocol):
    """A `Context` whose calls wait and return their results. `Context` documents each call.

    Under mypy and pyright, `with gpuio.Context()` and `gpuio.Context(blocking=True)` have this
    type. So `ctx.read(...)` is an `int`, or with `wait=False` a `Request[int]`. A function that
    takes either kind of context takes `gpuio.Context | gpuio.BlockingContext`.

    The blocking names matter only to a type checker. At run time they are the same classes as the
    async ones, so use `Context.blocking` and not `isinstance` to tell the kinds apart.

    Example:
        ```python
        def first_bytes(ctx: gpuio.BlockingContext, path: str) -> bytes:
            ctx.read(path, start := bytearray(4))
            return bytes(start)

        with gpuio.Context() as ctx:
            assert list(first_bytes(ctx, "data.bin")) == [0, 1, 2, 3]
        ```
    """

    @property
    def blocking(self) -> bool: ...

    @overload
    def read(self, source: SourceLike, buffer: Any, offset: int = 0, *,
        wait: Literal[True] = True, **keywords: Unpack[ReadKeywords]) -> int:
        """Fill a buffer from a source, and return the count of bytes. See `Context.read`."""
    @overload
    def read(self, source: SourceLike, buffer: Any, offset: int = 0, *,
        wait: Literal[False], **keywords: Unpack[ReadKeywords]) -> Request[int]: ...
    @overload
    def read(self, source: SourceLike, buffer: Any, offset: int = 0, *,
        wait: bool, **keywords: Unpack[ReadKeywords]) -> int | Request[int]: ...

    @overload
    def write(self, source: SourceLike, buffer: Any, offset: int | None = None, *,
        wait: Literal[True] = True, **keywords: Unpack[ContextWriteKeywords]) -> int:
        """Replace or patch a source, and return the count of bytes. See `Context.write`."""
    @overload
    def write(self, source: SourceLike, buffer: Any, offset: int | None = None, *,
        wait: Literal[False], **keywords: Unpack[ContextWriteKeywords]) -> Request[int]: ...
    @overload
    def write(self, source: SourceLike, buffer: Any, offset: int | None = None, *,
        wait: bool, **keywords: Unpack[ContextWriteKeywords]) -> int | Request[int]: ...

    @overload
    def read_many(self, source: Sources, buffers: Any, offsets: Any, *,
        wait: Literal[True] = True, **keywords: Unpack[ReadManyKeywords]) -> int:
        """Read many pieces of one source, or of many, in one request. See `Context.read_many`."""
    @overload
    def read_many(self, source: Sources, buffers: Any, offsets: Any, *,
        wait: Literal[False], **keywords: Unpack[ReadManyKeywords]) -> Request[int]: ...
    @overload
    def read_many(self, source: Sources, buffers: Any, offsets: Any, *,
        wait: bool, **keywords: Unpack[ReadManyKeywords]) -> int | Request[int]: ...

    @overload
    def write_many(self, source: Sources, buffers: Any, offsets: Any, *,
        wait: Literal[True] = True, **keywords: Unpack[WriteManyKeywords]) -> int:
        """Patch many pieces of one source, or of many, in one request. See `Context.write_many`."""
    @overload
    def write_many(self, source: Sources, buffers: Any, offsets: Any, *,
        wait: Literal[False], **keywords: Unpack[WriteManyKeywords]) -> Request[int]: ...
    @overload
    def write_many(self, source: Sources, buffers: Any, offsets: Any, *,
        wait: bool, **keywords: Unpack[WriteManyKeywords]) -> int | Request[int]: ...

    def open(self, source: SourceLike, mode: Literal["r", "r+", "w"] = "r", *,
        durable: bool = False, wait: bool = True,
        **keywords: Unpack[RequestKeywords]) -> "BlockingHandle":
        """Open a source for many requests. See `Context.open`."""

    @overload
    def stat(self, source: SourceLike, *,
        wait: Literal[True] = True, **keywords: Unpack[RequestKeywords]) -> Stat:
        """Look up a source's size and its time of change. See `Context.stat`."""
    @overload
    def stat(self, source: SourceLike, *,
        wait: Literal[False], **keywords: Unpack[RequestKeywords]) -> Request[Stat]: ...
    @overload
    def stat(self, source: SourceLike, *,
        wait: bool, **keywords: Unpack[RequestKeywords]) -> Stat | Request[Stat]: ...

    @overload
    def resolve_branch(self, source: SourceLike, *,
        wait: Literal[True] = True, **keywords: Unpack[RequestKeywords]) -> str:
        """Put a commit in place of a URI's branch. See `Context.resolve_branch`."""
    @overload
    def resolve_branch(self, source: SourceLike, *,
        wait: Literal[False], **keywords: Unpack[RequestKeywords]) -> Request[str]: ...
    @overload
    def resolve_branch(self, source: SourceLike, *,
        wait: bool, **keywords: Unpack[RequestKeywords]) -> str | Request[str]: ...

    @overload
    def list(self, folder: SourceLike, *,
        wait: Literal[True] = True, **keywords: Unpack[RequestKeywords]) -> Names:
        """List the names in a folder. See `Context.list`."""
    @overload
    def list(self, folder: SourceLike, *,
        wait: Literal[False], **keywords: Unpack[RequestKeywords]) -> Request[Names]: ...
    @overload
    def list(self, folder: SourceLike, *,
        wait: bool, **keywords: Unpack[RequestKeywords]) -> Names | Request[Names]: ...

    @overload
    def scandir(self, folder: SourceLike, *,
        wait: Literal[True] = True, **keywords: Unpack[RequestKeywords]) -> Entries:
        """List a folder with each entry's size, time and kind. See `Context.scandir`."""
    @overload
    def scandir(self, folder: SourceLike, *,
        wait: Literal[False], **keywords: Unpack[RequestKeywords]) -> Request[Entries]: ...
    @overload
    def scandir(self, folder: SourceLike, *,
        wait: bool, **keywords: Unpack[RequestKeywords]) -> Entries | Request[Entries]: ...

    @overload
    def mkdir(self, folder: SourceLike, *, parents: bool = False, exist_ok: bool = False,
        wait: Literal[True] = True, **keywords: Unpack[RequestKeywords]) -> None:
        """Make a folder. See `Context.mkdir`."""
    @overload
    def mkdir(self, folder: SourceLike, *, parents: bool = False, exist_ok: bool = False,
        wait: Literal[False], **keywords: Unpack[RequestKeywords]) -> Request[None]: ...
    @overload
    def mkdir(self, folder: SourceLike, *, parents: bool = False, exist_ok: bool = False,
        wait: bool, **keywords: Unpack[RequestKeywords]) -> Request[None] | None: ...

    @overload
    def rmdir(self, folder: SourceLike, *,
        wait: Literal[True] = True, **keywords: Unpack[RequestKeywords]) -> None:
        """Remove an empty folder. See `Context.rmdir`."""
    @overload
    def rmdir(self, folder: SourceLike, *,
        wait: Literal[False], **keywords: Unpack[RequestKeywords]) -> Request[None]: ...
    @overload
    def rmdir(self, folder: SourceLike, *,
        wait: bool, **keywords: Unpack[RequestKeywords]) -> Request[None] | None: ...

    @overload
    def rename(self, source: SourceLike, target: SourceLike, *,
        wait: Literal[True] = True, **keywords: Unpack[RequestKeywords]) -> None:
        """Give a source another name, atomically. See `Context.rename`."""
    @overload
    def rename(self, source: SourceLike, target: SourceLike, *,
        wait: Literal[False], **keywords: Unpack[RequestKeywords]) -> Request[None]: ...
    @overload
    def rename(self, source: SourceLike, target: SourceLike, *,
        wait: bool, **keywords: Unpack[RequestKeywords]) -> Request[None] | None: ...

    @overload
    def remove(self, source: SourceLike, *,
        wait: Literal[True] = True, **keywords: Unpack[RequestKeywords]) -> None:
        """Remove a file or a region. See `Context.remove`."""
    @overload
    def remove(self, source: SourceLike, *,
        wait: Literal[False], **keywords: Unpack[RequestKeywords]) -> Request[None]: ...
    @overload
    def remove(self, source: SourceLike, *,
        wait: bool, **keywords: Unpack[RequestKeywords]) -> Request[None] | None: ...

    def empty(self, shape: Any, dtype: Any = np.uint8, *,
        device: object = None, framework: Literal["cupy", "numpy", "torch"] | None = None,
        ) -> Any:
        """Allocate an array that is aligned for direct IO. See `Context.empty`."""

    @overload
    def map(self, source: SourceLike, shape: Any = None, dtype: Any = np.uint8, *,
        wait: Literal[True] = True, **keywords: Unpack[MapKeywords]) -> Any:
        """Make an array that is a view of a region of memory. See `Context.map`."""
    @overload
    def map(self, source: SourceLike, shape: Any = None, dtype: Any = np.uint8, *,
        wait: Literal[False], **keywords: Unpack[MapKeywords]) -> Request[Any]: ...
    @overload
    def map(self, source: SourceLike, shape: Any = None, dtype: Any = np.uint8, *,
        wait: bool, **keywords: Unpack[MapKeywords]) -> Any | Request[Any]: ...

    def expose(self, source: SourceLike, array: Any) -> None:
        """Make an array a region of this process. See `Context.expose`."""

    def array(self, source: Sources, shape: Any = None, dtype: Any = None,
        offset: int | None = None, *, name: str | None = None, mode: Literal["r", "r+", "w+"] = "r",
        check_changes: bool = True, wait: bool = True,
        **keywords: Unpack[PlacementKeywords]) -> "BlockingArray":
        """Open a source as an array that is fetched as it is indexed. See `Context.array`."""

    def stream(self, sources: SourceLike | Iterable[SourceLike], *,
        chunk_bytes: int | str = 64 << 20, depth: int = 4, progress: Progress = None,
        **keywords: Unpack[PlacementKeywords]) -> Stream:
        """Make an iterable of the sources' bytes, which reads ahead. See `Context.stream`."""

    @overload
    def load(self, source: SourceLike | Iterable[SourceLike], *,
        wait: Literal[True] = True, **keywords: Unpack[LoadKeywords]) -> Any:
        """Load the tensors of a checkpoint. See `Context.load`."""
    @overload
    def load(self, source: SourceLike | Iterable[SourceLike], *,
        wait: Literal[False], **keywords: Unpack[LoadKeywords]) -> Loading: ...
    @overload
    def load(self, source: SourceLike | Iterable[SourceLike], *,
        wait: bool, **keywords: Unpack[LoadKeywords]) -> Any | Loading: ...

    @overload
    def inspect(self, source: SourceLike | Iterable[SourceLike], *,
        wait: Literal[True] = True, **keywords: Unpack[InspectKeywords]) -> Contents:
        """Describe a checkpoint's tensors, from its headers alone. See `Context.inspect`."""
    @overload
    def inspect(self, source: SourceLike | Iterable[SourceLike], *,
        wait: Literal[False], **keywords: Unpack[InspectKeywords]) -> Request[Contents]: ...
    @overload
    def inspect(self, source: SourceLike | Iterable[SourceLike], *,
        wait: bool, **keywords: Unpack[InspectKeywords]) -> Contents | Request[Contents]: ...

    @overload
    def save(self, target: SourceLike, state: Any, *,
        wait: Literal[True] = True, **keywords: Unpack[SaveKeywords]) -> int:
        """Write a checkpoint durably, and either whole or not at all. See `Context.save`."""
    @overload
    def save(self, target: SourceLike, state: Any, *,
        wait: Literal[False], **keywords: Unpack[SaveKeywords]) -> Saving: ...
    @overload
    def save(self, target: SourceLike, state: Any, *,
        wait: bool, **keywords: Unpack[SaveKeywords]) -> int | Saving: ...

    def checkpoints(self, folder: SourceLike, *, keep: int | None = 3) -> "BlockingCheckpoints":
        """Take a folder as the checkpoints of a training run. See `Context.checkpoints`."""

    def block_store(self, tiers: Tiers, layers: Sequence[Any] | int | str, *, namespace: str,
        private: bool = True, wait: bool = True,
        **keywords: Unpack[RequestKeywords]) -> "BlockingBlockStore":
        """Open a cache of blocks by key. See `Context.block_store`."""

    def time(self) -> float:
        """Read the clock that `deadline` and traces use. See `Context.time`."""

    def stats(self) -> ContextStats:
        """Take a snapshot of the context's counters and memory. See `Context.stats`."""

    def trace(self, *, limit: int = 100_000) -> Trace:
        """Record the context's requests. See `Context.trace`."""


class BlockingHandle(BlockingClosable, Protocol):
    """A `Handle` of a blocking context. `Handle` documents each call."""

    @property
    def closed(self) -> bool: ...

    @overload
    def read(self, buffer: Any, offset: int = 0, *,
        wait: Literal[True] = True, **keywords: Unpack[ReadKeywords]) -> int:
        """Fill a buffer from the file, and return the count of bytes. See `Handle.read`."""
    @overload
    def read(self, buffer: Any, offset: int = 0, *,
        wait: Literal[False], **keywords: Unpack[ReadKeywords]) -> Request[int]: ...
    @overload
    def read(self, buffer: Any, offset: int = 0, *,
        wait: bool, **keywords: Unpack[ReadKeywords]) -> int | Request[int]: ...

    @overload
    def write(self, buffer: Any, offset: int = 0, *,
        wait: Literal[True] = True, **keywords: Unpack[WriteKeywords]) -> int:
        """Write a buffer at an offset, and return the count of bytes. See `Handle.write`."""
    @overload
    def write(self, buffer: Any, offset: int = 0, *,
        wait: Literal[False], **keywords: Unpack[WriteKeywords]) -> Request[int]: ...
    @overload
    def write(self, buffer: Any, offset: int = 0, *,
        wait: bool, **keywords: Unpack[WriteKeywords]) -> int | Request[int]: ...

    @overload
    def read_many(self, buffers: Any, offsets: Any, *,
        wait: Literal[True] = True, **keywords: Unpack[ReadManyKeywords]) -> int:
        """Read many pieces of the file in one request. See `Handle.read_many`."""
    @overload
    def read_many(self, buffers: Any, offsets: Any, *,
        wait: Literal[False], **keywords: Unpack[ReadManyKeywords]) -> Request[int]: ...
    @overload
    def read_many(self, buffers: Any, offsets: Any, *,
        wait: bool, **keywords: Unpack[ReadManyKeywords]) -> int | Request[int]: ...

    @overload
    def write_many(self, buffers: Any, offsets: Any, *,
        wait: Literal[True] = True, **keywords: Unpack[WriteManyKeywords]) -> int:
        """Write many pieces of the file in one request. See `Handle.write_many`."""
    @overload
    def write_many(self, buffers: Any, offsets: Any, *,
        wait: Literal[False], **keywords: Unpack[WriteManyKeywords]) -> Request[int]: ...
    @overload
    def write_many(self, buffers: Any, offsets: Any, *,
        wait: bool, **keywords: Unpack[WriteManyKeywords]) -> int | Request[int]: ...

    @overload
    def stat(self, *,
        wait: Literal[True] = True, **keywords: Unpack[RequestKeywords]) -> Stat:
        """Look up the version of the file that is open. See `Handle.stat`."""
    @overload
    def stat(self, *,
        wait: Literal[False], **keywords: Unpack[RequestKeywords]) -> Request[Stat]: ...
    @overload
    def stat(self, *,
        wait: bool, **keywords: Unpack[RequestKeywords]) -> Stat | Request[Stat]: ...


class BlockingArray(BlockingClosable, Protocol):
    """An `Array` of a blocking context, or from `gpuio.open`. `Array` documents each member."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def attrs(self) -> Mapping[str, Any]: ...
    @property
    def chunks(self) -> tuple[int, ...] | None: ...
    @property
    def closed(self) -> bool: ...

    @overload
    def fetch(self, key: Any, out: Any = None, *,
        wait: Literal[True] = True, **keywords: Unpack[FetchKeywords]) -> Any:
        """Read `data[key]` into a new array, or into `out`. See `Array.fetch`."""
    @overload
    def fetch(self, key: Any, out: Any = None, *,
        wait: Literal[False], **keywords: Unpack[FetchKeywords]) -> Request[Any]: ...
    @overload
    def fetch(self, key: Any, out: Any = None, *,
        wait: bool, **keywords: Unpack[FetchKeywords]) -> Any | Request[Any]: ...

    @overload
    def store(self, key: Any, value: Any, *,
        wait: Literal[True] = True, **keywords: Unpack[TransferKeywords]) -> None:
        """Write `data[key] = value` through to the source. See `Array.store`."""
    @overload
    def store(self, key: Any, value: Any, *,
        wait: Literal[False], **keywords: Unpack[TransferKeywords]) -> Request[None]: ...
    @overload
    def store(self, key: Any, value: Any, *,
        wait: bool, **keywords: Unpack[TransferKeywords]) -> Request[None] | None: ...

    def prefetch(self, start: int, count: int, *,
        wait: bool = True, **keywords: Unpack[TransferKeywords]) -> Request[None]:
        """Begin to read some rows into the cache, without blocking. See `Array.prefetch`."""

    @overload
    def sync(self, *,
        wait: Literal[True] = True, **keywords: Unpack[RequestKeywords]) -> None:
        """Wait for earlier requests, and make what was stored durable. See `Array.sync`."""
    @overload
    def sync(self, *,
        wait: Literal[False], **keywords: Unpack[RequestKeywords]) -> Request[None]: ...
    @overload
    def sync(self, *,
        wait: bool, **keywords: Unpack[RequestKeywords]) -> Request[None] | None: ...

    def kernel_view(self, *,
        cache_bytes: int | str | None = None, timeout: float | None = None) -> KernelView:
        """Return a view through which kernels can index the array. See `Array.kernel_view`."""

    def reshape(self, *shape: Any) -> "BlockingArray":
        """Return a view of the same elements in another shape. See `Array.reshape`."""

    def rows(self, start: int | None, stop: int | None) -> "BlockingArray":
        """Return a view of `data[start:stop]`. See `Array.rows`."""

    def windows(self, length: int, step: int | None = None) -> "BlockingArray":
        """Return a view whose rows are windows of this array's rows. See `Array.windows`."""

    def invalidate(self) -> None:
        """Forget what is cached of the array. See `Array.invalidate`."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...
    def __getitem__(self, key: Any) -> Any: ...
    def __getitems__(self, rows: Sequence[int]) -> list[Any]: ...
    def __setitem__(self, key: Any, value: Any) -> None: ...
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]: ...


class BlockingCheckpoints(Protocol):
    """The `Checkpoints` of a blocking context. `Checkpoints` documents each call."""

    @overload
    def save(self, step: SupportsIndex, state: Any, *,
        wait: Literal[True] = True, **keywords: Unpack[StepSaveKeywords]) -> int:
        """Save a step, and then remove those beyond `keep`. See `Checkpoints.save`."""
    @overload
    def save(self, step: SupportsIndex, state: Any, *,
        wait: Literal[False], **keywords: Unpack[StepSaveKeywords]) -> Saving: ...
    @overload
    def save(self, step: SupportsIndex, state: Any, *,
        wait: bool, **keywords: Unpack[StepSaveKeywords]) -> int | Saving: ...

    @overload
    def load(self, step: SupportsIndex | None = None, *,
        wait: Literal[True] = True, **keywords: Unpack[StepLoadKeywords]) -> Any:
        """Load a step, or the latest, and verify it. See `Checkpoints.load`."""
    @overload
    def load(self, step: SupportsIndex | None = None, *,
        wait: Literal[False], **keywords: Unpack[StepLoadKeywords]) -> Loading: ...
    @overload
    def load(self, step: SupportsIndex | None = None, *,
        wait: bool, **keywords: Unpack[StepLoadKeywords]) -> Any | Loading: ...

    @overload
    def latest(self, *,
        wait: Literal[True] = True, **keywords: Unpack[RequestKeywords]) -> int | None:
        """Return the highest whole step, or None. See `Checkpoints.latest`."""
    @overload
    def latest(self, *,
        wait: Literal[False], **keywords: Unpack[RequestKeywords]) -> Request[int | None]: ...
    @overload
    def latest(self, *,
        wait: bool, **keywords: Unpack[RequestKeywords]) -> Request[int | None] | int | None: ...

    @overload
    def steps(self, *,
        wait: Literal[True] = True, **keywords: Unpack[RequestKeywords]) -> list[int]:
        """List the whole steps, lowest first. See `Checkpoints.steps`."""
    @overload
    def steps(self, *,
        wait: Literal[False], **keywords: Unpack[RequestKeywords]) -> Request[list[int]]: ...
    @overload
    def steps(self, *,
        wait: bool, **keywords: Unpack[RequestKeywords]) -> list[int] | Request[list[int]]: ...

    @overload
    def remove(self, step: SupportsIndex, *,
        wait: Literal[True] = True, **keywords: Unpack[RequestKeywords]) -> None:
        """Remove a step. See `Checkpoints.remove`."""
    @overload
    def remove(self, step: SupportsIndex, *,
        wait: Literal[False], **keywords: Unpack[RequestKeywords]) -> Request[None]: ...
    @overload
    def remove(self, step: SupportsIndex, *,
        wait: bool, **keywords: Unpack[RequestKeywords]) -> Request[None] | None: ...

    @overload
    def roll_back(self, step: SupportsIndex, *,
        wait: Literal[True] = True, **keywords: Unpack[RequestKeywords]) -> None:
        """Remove every step above this one. See `Checkpoints.roll_back`."""
    @overload
    def roll_back(self, step: SupportsIndex, *,
        wait: Literal[False], **keywords: Unpack[RequestKeywords]) -> Request[None]: ...
    @overload
    def roll_back(self, step: SupportsIndex, *,
        wait: bool, **keywords: Unpack[RequestKeywords]) -> Request[None] | None: ...

    def source(self, step: SupportsIndex) -> str:
        """Return the path or URI of a step. See `Checkpoints.source`."""


class BlockingBlockStore(BlockingClosable, Protocol):
    """The `BlockStore` of a blocking context. `BlockStore` documents each call."""

    @property
    def closed(self) -> bool: ...
    @property
    def block_bytes(self) -> int: ...

    @overload
    def put(self, keys: Keys, rows: Any, *,
        wait: Literal[True] = True, **keywords: Unpack[TransferKeywords]) -> int:
        """Store blocks, and return how many were new. See `BlockStore.put`."""
    @overload
    def put(self, keys: Keys, rows: Any, *,
        wait: Literal[False], **keywords: Unpack[TransferKeywords]) -> Putting: ...
    @overload
    def put(self, keys: Keys, rows: Any, *,
        wait: bool, **keywords: Unpack[TransferKeywords]) -> int | Putting: ...

    @overload
    def get(self, keys: Keys, rows: Any, *,
        wait: Literal[True] = True, **keywords: Unpack[GetKeywords]) -> int:
        """Restore the leading blocks, and return how many. See `BlockStore.get`."""
    @overload
    def get(self, keys: Keys, rows: Any, *,
        wait: Literal[False], **keywords: Unpack[GetKeywords]) -> Getting: ...
    @overload
    def get(self, keys: Keys, rows: Any, *,
        wait: bool, **keywords: Unpack[GetKeywords]) -> int | Getting: ...

    @overload
    def match(self, keys: Keys, *,
        wait: Literal[True] = True, **keywords: Unpack[RequestKeywords]) -> int:
        """Count the leading keys that are present. See `BlockStore.match`."""
    @overload
    def match(self, keys: Keys, *,
        wait: Literal[False], **keywords: Unpack[RequestKeywords]) -> Request[int]: ...
    @overload
    def match(self, keys: Keys, *,
        wait: bool, **keywords: Unpack[RequestKeywords]) -> int | Request[int]: ...

    @overload
    def contains(self, keys: Keys, *,
        wait: Literal[True] = True, **keywords: Unpack[RequestKeywords]) -> list[bool]:
        """Tell which keys are present. See `BlockStore.contains`."""
    @overload
    def contains(self, keys: Keys, *,
        wait: Literal[False], **keywords: Unpack[RequestKeywords]) -> Request[list[bool]]: ...
    @overload
    def contains(self, keys: Keys, *,
        wait: bool, **keywords: Unpack[RequestKeywords]) -> list[bool] | Request[list[bool]]: ...

    @overload
    def hold(self, keys: Keys, *,
        wait: Literal[True] = True, **keywords: Unpack[RequestKeywords]) -> list[bool]:
        """Keep blocks from eviction, and tell which. See `BlockStore.hold`."""
    @overload
    def hold(self, keys: Keys, *,
        wait: Literal[False], **keywords: Unpack[RequestKeywords]) -> Request[list[bool]]: ...
    @overload
    def hold(self, keys: Keys, *,
        wait: bool, **keywords: Unpack[RequestKeywords]) -> list[bool] | Request[list[bool]]: ...

    @overload
    def remove(self, keys: Keys, *,
        wait: Literal[True] = True, **keywords: Unpack[RequestKeywords]) -> None:
        """Remove blocks. See `BlockStore.remove`."""
    @overload
    def remove(self, keys: Keys, *,
        wait: Literal[False], **keywords: Unpack[RequestKeywords]) -> Request[None]: ...
    @overload
    def remove(self, keys: Keys, *,
        wait: bool, **keywords: Unpack[RequestKeywords]) -> Request[None] | None: ...

    @overload
    def clear(self, *,
        wait: Literal[True] = True, **keywords: Unpack[RequestKeywords]) -> None:
        """Remove every block. See `BlockStore.clear`."""
    @overload
    def clear(self, *,
        wait: Literal[False], **keywords: Unpack[RequestKeywords]) -> Request[None]: ...
    @overload
    def clear(self, *,
        wait: bool, **keywords: Unpack[RequestKeywords]) -> Request[None] | None: ...

    def release(self, keys: Keys) -> None:
        """Undo a `hold`. See `BlockStore.release`."""

    def stats(self) -> dict[str, TierStats]:
        """Take a snapshot of the tiers' counters. See `BlockStore.stats`."""
# fmt: on
