"""What an array asks of the place that its values come from: one file, shards, or chunks."""

import abc
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from gpuio._core import Core, Operation, OperationGroup, Resource
from gpuio.arrays._indexing import Integers
from gpuio.arrays._opening import OpenArgs
from gpuio.formats import TensorLayout
from gpuio.transports import Source

Generation = Hashable
"""While this true value stays equal, no change to an array's values has been noticed."""


class ChunkRows(NamedTuple):
    """How an array's rows fall into chunks that are decoded whole."""

    rows: int
    """The rows in one chunk."""
    nbytes: int
    """The size of that many whole rows of the stored array, once they are decoded."""
    skipped: int = 0
    """How many rows of the first chunk lie before the array's first row, as in a view."""


class Storage(Resource):
    """The values of one array and of its views, from the opening to the close.

    `ArrayState` does what every kind shares: the keywords, the result's memory, GPU streams, forks
    and pickles. It turns a key into a `ByteSelection` of `layout`. The methods here run under the
    context's lock, unless they say otherwise.

    The defaults suit a storage that is read-only.
    """

    chunks: tuple[int, ...] | None = None
    """The shape of a chunk, if the values are stored in chunks."""
    chunk_rows: ChunkRows | None = None
    """If this is set, `batches` shuffles by chunks, and reads through the cache."""
    shard_starts: Integers | None = None
    """For shards, the offset of each one's first byte in the array, and then that of the end."""
    read_cached: Callable[[int | bytes, Any], bool] | None = None
    """If this is set, it is a `KnownFiles.reader`, which any thread may call without the lock."""

    def __init__(self, core: Core, source: Source, args: OpenArgs) -> None:
        super().__init__(core, source)
        self.args = args
        self.layout: TensorLayout | None = None
        """It has the shape and the stored dtype, and is None until the storage is open."""
        self.attrs: Mapping[str, Any] = {}

    @abc.abstractmethod
    async def open(self, op: Operation) -> None:
        """Set `layout`, or else raise with nothing left open.

        At the end call `_register` unless the storage is `closed`, or on failure `_on_open_failed`.
        """

    def begin_fetch(self, op: Operation, wanted: Any, use_cache: bool) -> Any:
        """Start any reads that need not wait for the application's GPU work, as read-ahead does.

        Return what `fetch` is to be given as `wanted`.
        """
        return wanted

    @abc.abstractmethod
    async def fetch(self, op: Operation, wanted: Any, use_cache: bool, owns_result: bool) -> None:
        """Fill the result, which is `op.transfers[0]`, in C order and in the host's byte order.

        The result is not empty, and the application's GPU work on it is done. `owns_result` is
        false for the application's `out`, which may change at any time.
        """

    @abc.abstractmethod
    async def prefetch(self, op: Operation, device: int, rows: range) -> None:
        """Cache as many of these rows as fit, for results on that device."""

    async def sync(self, op: Operation) -> None:
        """Wait for the earlier prefetches, and raise any failure that nobody has retrieved."""
        await self._wait_for_earlier(op)
        self._raise_unretrieved()

    @abc.abstractmethod
    def invalidate(self) -> None:
        """Forget what is cached."""

    def follow_backing_gpus(self, op: Operation) -> None:
        """On the caller's thread: have the operation wait for its work on a source's GPU memory."""

    def how_to_reopen(self) -> tuple[str | list[str], OpenArgs]:
        """Return the source and the arguments with which another process finds the same array."""
        return text_to_reopen(self.source), self.args

    # Changes to the values

    @property
    @abc.abstractmethod
    def generation(self) -> Generation | None:
        """It is None while the source has changed so lately that a change might go unnoticed."""

    @abc.abstractmethod
    def is_current(self) -> bool:
        """Return whether `generation` is known to be up to date, without `check_for_changes`."""

    @abc.abstractmethod
    async def check_for_changes(self, op: Operation) -> None:
        """Bring `generation` up to date."""

    @abc.abstractmethod
    def lock_free_check(self) -> Callable[[], bool] | None:
        """Return a function that returns True only while the present generation is current.

        Any thread may call it without the lock. If it returns False, or if there is none, the
        caller must ask `is_current`.
        """

    async def _wait_for_earlier(self, op: Operation) -> None:
        earlier = [o for o in self.operations if o.verb in ("store", "prefetch") and o.id < op.id]
        self.core.stop_if_idle(earlier)
        await OperationGroup(op).watch(earlier)

    def _raise_unretrieved(self) -> None:
        if self.operations.unretrieved and (failure := self.operations.unretrieved.take()):
            raise failure


def text_to_reopen(source: Source) -> str:
    """Return a text that leads to the same source from any working directory."""
    return source.full_text if source.is_uri else source.path
