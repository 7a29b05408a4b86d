"""`BlockStore`: the calls on a cache of blocks.

The results are annotated for an async context. `blocking` has the types for a blocking one.
"""

# The store returns a request or a result, as the context's kind decides, so its type is Any.
# mypy: warn-return-any=False

from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex, TypeAlias

from gpuio import blocks
from gpuio._api.keywords import request_keywords
from gpuio._base.priority import Priority
from gpuio._core import Closable, ContextRef, Outcome, Request
from gpuio._runtime.signals import defers_signals
from gpuio.blocks import Getting, Putting, TierStats

Keys: TypeAlias = Iterable[bytes | bytearray | memoryview | str | SupportsIndex]
Tiers: TypeAlias = Mapping[Any, int | str]
"""Its keys are sources. A `Mapping[SourceLike, ...]` would not accept a `dict[str, ...]`."""


class BlockStore(Closable):
    """A cache of blocks by key, in tiers, from `Context.block_store`.

    Enter it as its context was entered, with `async with` or with `with`. Its calls return a
    `Request` or block, as its context's do. To annotate a blocking one, use
    `gpuio.BlockingBlockStore`. Leaving it waits for its requests, and raises the first failure that
    nobody has retrieved.

    A key is bytes, text or an integer, and 7, "7" and b"7" differ. A call takes up to 65,536 keys,
    in the order of their sequence, so that the store evicts a prefix's tail before its head.
    """

    def __init__(
        self,
        context: ContextRef,
        tiers: Tiers,
        layers: Any,
        namespace: str,
        private: bool,
        options: Mapping[str, Any],
    ) -> None:
        self._context = context  # This keeps the context alive, since a dropped one closes itself.
        self._dispatcher = context.core  # `defers_signals` looks at this.
        self._store = blocks.store_class()(context.core, tiers, layers, namespace, private, options)
        self._opening, self._store.opening = self._store.opening, None

    @property
    def closed(self) -> bool:
        """Whether its close has begun, so that it takes no more requests."""
        return self._store.closed

    @property
    def block_bytes(self) -> int:
        """The size of a block: one row of every layer, or the size given in their place."""
        return self._store.format.block_bytes

    @defers_signals
    def put(
        self,
        keys: Keys,
        rows: Any,
        *,
        priority: Priority | str = Priority.BACKGROUND,
        timeout: float | None = None,
        deadline: float | None = None,
        after: object = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Putting:
        """Store blocks in every tier. Nothing is moved for a key that is present.

        Other blocks are evicted to make room. If that is not enough, a tier keeps only the leading
        blocks. After a failure or a cancel, each block is stored whole or not at all.

        Args:
            keys: The blocks' keys.
            rows: For each key, the row of the layers that has its block. In a store without
                layers, a list with a contiguous buffer for each key. They must not change until
                the request's `captured` is done.
            priority, timeout, deadline, after, user_data, wait: As for `Context.read`.

        Returns:
            A `Putting`, whose result is how many new blocks were stored.

        Raises:
            TypeError: A key is not bytes, text or an integer.
            ValueError: There is no such row, the counts differ, or the store is not open.
            OSError: A tier has failed, other than by being full. The other tiers have the blocks.
                For the other errors, see `Context.read`.

        Example:
            putting = store.put(hashes, [17, 3, 58])
            await putting.captured  # The rows may be reused.
        """
        options = request_keywords(priority, timeout, deadline, user_data, wait=wait, after=after)
        return self._store.put(keys, rows, options)

    @defers_signals
    def get(
        self,
        keys: Keys,
        rows: Any,
        *,
        by_layer: bool = False,
        skip_misses: bool = False,
        priority: Priority | str = Priority.URGENT,
        timeout: float | None = None,
        deadline: float | None = None,
        after: object = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Getting:
        """Restore the leading blocks that are present, and verify their checksums.

        A block that is damaged, or whose tier fails, is a miss. Once the get is done nothing
        touches the rows, but those that were not restored have unspecified content.

        Args:
            keys: The blocks' keys.
            rows: For each key, the row of the layers to fill. In a store without layers, a list
                with a contiguous buffer for each key, as long as the one that was put.
            by_layer: Whether to read the layers one after another, for the request's `layer`.
            skip_misses: Whether to go on after a miss. The request's `restored` tells which keys
                were hits.
            timeout, deadline: When to stop. The result is then the blocks that have arrived, and
                no DeadlineError is raised.
            priority, after, user_data, wait: As for `Context.read`.

        Returns:
            A `Getting`, whose result is how many blocks were restored.

        Raises:
            ValueError: A row is named twice, or is read-only. See `put` for the other arguments.
            StalledError: A tier does not answer, and may still touch the rows.

        Example:
            count = await store.get(hashes, rows, timeout=0.05)
            compute(rows[count:])
        """
        options = request_keywords(priority, timeout, deadline, user_data, wait=wait, after=after)
        return self._store.get(keys, rows, by_layer, skip_misses, options)

    @defers_signals
    def match(
        self,
        keys: Keys,
        *,
        priority: Priority | str = Priority.URGENT,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[int]:
        """Count the leading keys that are present or being put, and mark the present ones as used.

        It reads no block, so a later `get` may restore fewer.

        Args:
            keys: The blocks' keys.
            priority, timeout, deadline, user_data, wait: As for `Context.read`.

        Returns:
            A request for the count.
        """
        options = request_keywords(priority, timeout, deadline, user_data, wait=wait)
        return self._store.match(keys, options)

    @defers_signals
    def contains(
        self,
        keys: Keys,
        *,
        priority: Priority | str = Priority.URGENT,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[list[bool]]:
        """Tell which keys are present or being put. This does not count as a use.

        Args:
            keys: The blocks' keys.
            priority, timeout, deadline, user_data, wait: As for `Context.read`.

        Returns:
            A request for a flag for each key.
        """
        options = request_keywords(priority, timeout, deadline, user_data, wait=wait)
        return self._store.contains(keys, options)

    @defers_signals
    def hold(
        self,
        keys: Keys,
        *,
        priority: Priority | str = Priority.URGENT,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[list[bool]]:
        """Keep this store from evicting the blocks that are present, until they are released.

        Holds are counted. They do not stop `remove`, nor another process that shares a folder.

        Args:
            keys: The blocks' keys.
            priority, timeout, deadline, user_data, wait: As for `Context.read`.

        Returns:
            A request for a flag for each key, which is true if its block is now held.
        """
        options = request_keywords(priority, timeout, deadline, user_data, wait=wait)
        return self._store.hold(keys, options)

    def release(self, keys: Keys) -> None:
        """Undo one `hold` of each key that has any. This is no request, and is not awaited.

        Args:
            keys: The blocks' keys.
        """
        self._store.release(keys)

    @defers_signals
    def remove(
        self,
        keys: Keys,
        *,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[None]:
        """Remove blocks from every tier, and from the puts in flight. An absent key is no error.

        After a failure or a cancel, a tier may still have some of them.

        Args:
            keys: The blocks' keys.
            priority, timeout, deadline, user_data, wait: As for `Context.read`.

        Returns:
            A request for None.
        """
        options = request_keywords(priority, timeout, deadline, user_data, wait=wait)
        return self._store.remove(keys, options)

    @defers_signals
    def clear(
        self,
        *,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[None]:
        """Remove every block, as `remove` does. Other namespaces keep theirs.

        Args:
            priority, timeout, deadline, user_data, wait: As for `Context.read`.

        Returns:
            A request for None.
        """
        options = request_keywords(priority, timeout, deadline, user_data, wait=wait)
        return self._store.clear(options)

    def stats(self) -> dict[str, TierStats]:
        """Take a snapshot of this store's counters. `Context.stats` has those of all stores.

        Returns:
            The hits, misses, evictions, bytes and so on of each tier, by its source.
        """
        return self._store.stats()

    def __repr__(self) -> str:
        return f"<gpuio.BlockStore {self._store.source.text!r}{' closed' * self.closed}>"

    def _check_kind(self, blocking: bool) -> None:
        if blocking != self._store.core.is_blocking:
            how = "`async with` or `aclose`" if blocking else "`with` or `close`"
            raise TypeError(f"{self._store.source.text}: a block store of this context takes {how}")

    def _close(self, abandon: bool) -> Outcome:
        return self._store.close(abandon)
