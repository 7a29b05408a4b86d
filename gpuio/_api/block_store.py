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
    """A cache of blocks by key, in tiers, from [`ctx.block_store`][gpuio.Context.block_store].

    Enter it as its context was entered, with `async with` or with `with`. Its calls return a
    `Request` or block, as its context's do. To annotate a blocking one, use
    `gpuio.BlockingBlockStore`. Leaving it waits for its requests, and raises the first failure that
    nobody has retrieved. A forked child must open its own.

    A key is bytes, text or an integer, of any length, and `7`, `"7"` and `b"7"` differ. The store
    keeps a 128-bit SipHash of it. A call takes up to 65,536 keys. Give them in the order of their
    sequence, so that the store evicts a prefix's tail before its head.

    ### Tiers

    | Source | Holds | After a restart | Shared |
    |---|---|---|---|
    | `mem://localhost/name`, usually with `?pin=true` | A region of memory | Empty | No |
    | `rdma://host/?region=name` | A server's region, which must exist | Empty | No |
    | A path, `file://` or `nvme://` | Ten files | Read from one table | Within a host |
    | `rdma://host/folder`, `s3://`, `gs://`, `az://` | A file for each block | Listed | Yes |

    A local region is allocated and pinned as the store opens. If a region has exactly that name,
    the tier takes it over. Otherwise the store makes one with no name, so every rank may give the
    same URI, and a process that is killed leaves no memory behind.

    A folder is made if it is missing. A path goes through the page cache, which keeps recent blocks
    in free memory. `nvme://` bypasses that, and reads cold blocks with less work for the CPU.
    Neither uses GPUDirect Storage, which would take a call for each row. In the simulator, every
    folder has a file for each block.

    Each namespace and layout has its own subfolder, `blocks-v1-<namespace>-<hash>`, and **its own
    capacity**. A store never deletes another's subfolder. A capacity includes the checksums, which
    take 4 KiB of a large block with several layers, and a local folder's table. A tier has at most
    16,777,216 blocks, and its index takes about 70 bytes of memory for each.

    A put writes to the first tier, and from there to the others. Blocks stay in the first tier
    until the others have them. Once it has no room, they go from their rows to the next tier and
    are captured later, so puts that outrun the disk take no other memory. A hit in a slow tier is
    promoted to the tiers before it. A local region gets the block on its way to the rows, and other
    tiers get it in the background. With `by_layer`, all get it in the background.

    ### Eviction

    Each tier is a segmented LRU. A new block is *on probation*, and a get *protects* it. Up to
    three quarters of a tier are protected.

    - Blocks on probation are evicted first. A put takes protected ones only while they fill more
      than half of the tier. So no scan evicts that half, and a put of up to half a tier always
      fits, unless other calls are using the blocks.
    - A put, a get and a `match` make their blocks the newest, and the first key newest of all. If
      you put only the new blocks of a prefix, `match` the whole prefix afterwards.
    - A block that is being read is never evicted.
    - When a disk is full, its tier evicts in place of growing. It tries to grow again after 30 s.
    - A store that is opened with a smaller capacity drops blocks until it fits.

    ### Restarts and sharing

    In a **local folder**, a block whose put has ended survives `kill -9`. Nothing is synced, so a
    power cut may lose blocks or undo recent removals, but it never gives a wrong block. The order
    of eviction is saved within a second.

    Processes that open the same folder share its blocks and its order of eviction. The capacity is
    that of the first, for as long as any has the folder open. Each sees another's put or removal as
    soon as that has ended. A get waits for no other process. A put waits up to 10 s for another
    process's get of a block that it evicts, and after that the get has a miss. The slots that a
    killed process was writing stay unused until a store next opens the folder. The file system must
    have open file description locks. No network file system has been tested.

    With **a file for each block**, a store learns of others' puts by listing the folder in the
    background, at most once a second and for 2% of the time. Until then it can neither find nor
    `remove` those blocks, and the stores together may exceed the capacity. A block that another
    store has evicted is a miss. After a restart, the oldest file is evicted first.

    ### Checksums and failures

    Each row has a CRC-32, which is computed from the rows at the put and again at the get. A kernel
    does that on an NVIDIA GPU, and the CPU does it elsewhere. A block's checksum is a hash of those
    and of its key.

    | What happens | A get | A put |
    |---|---|---|
    | A block is torn, corrupt, missing or foreign | Drops it, and tries the next tier | |
    | A tier fails | Logs that, and tries the next tier | Stores in the others, and raises |
    | A tier is full | | Evicts, and stores fewer blocks if it must |

    Example:
        ```python
        layers = [np.zeros((8, 1024), np.float16) for _ in range(2)]
        async with ctx.block_store({"kv": "64MiB"}, layers, namespace="llama-8b/tp0") as store:
            await store.put([b"a", b"ab"], [5, 6])
            assert await store.match([b"a", b"ab", b"abc"]) == 2
            assert await store.get([b"a", b"ab"], [0, 1]) == 2
        ```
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
        """Store blocks in every tier.

        A key that is present keeps its old block, and its row is not read. Nothing is moved for
        it, unless a lower tier lacks the block. Other blocks are evicted to make room. If that is
        not enough, a tier keeps only the leading blocks. After a failure or a cancel, each block is
        stored whole or not at all.

        Args:
            keys: The blocks' keys. A `set` is refused, because it has no order.
            rows: For each key, the row of the layers that has its block. In a store without
                layers, this is a list with a contiguous buffer for each key, all on one device.
                They must not change until the request's `captured` is done. If they do, a get
                either drops the block or restores a mix of the old and the new bytes.
            priority, timeout, deadline, after, user_data, wait: As for
                [any request][request-keywords].

        Returns:
            A `Putting`, whose result is how many new blocks were stored. It is done once every tier
            has them.

        Raises:
            TypeError: A key is not bytes, text or an integer.
            ValueError: There is no such row, the counts differ, or the store is not open.
            OSError: A tier has failed, other than by being full. The other tiers have the blocks.
                For the other errors, see `Context.read`.

        Example:
            ```python
            layers = [np.zeros((8, 1024), np.float16) for _ in range(2)]
            async with ctx.block_store({"kv": "64MiB"}, layers, namespace="model") as store:
                putting = store.put([b"a", b"ab"], [5, 6])
                await putting.captured  # The rows may be reused.
                assert await putting == 2
            ```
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

        A block that is damaged, or whose tier fails, is a miss. If a block is still being put, the
        get waits for its capture, and the put has the get's priority meanwhile. Once the get is
        done nothing touches the rows, but those that were not restored have unspecified content.
        After a cancel, all of them have.

        Args:
            keys: The blocks' keys.
            rows: For each key, the row of the layers to fill. In a store without layers, a list
                with a contiguous buffer for each key, as long as the one that was put. A buffer of
                another length is a miss.
            by_layer: Whether to read the layers one after another, for the request's `layer`.
                Such a get tries no other tier for a damaged block. At a deadline its result counts
                only the blocks whose last layer has arrived, which is often none.
            skip_misses: Whether to go on after a miss. The request's `restored` tells which keys
                were hits.
            timeout, deadline: When to stop. The result is then the leading blocks that have been
                verified, and no `DeadlineError` is raised. Blocks count in batches of at most an
                eighth of the keys. Only a tier that hangs makes a get late.
            priority, after, user_data, wait: As for [any request][request-keywords].

        Returns:
            A `Getting`, whose result is how many blocks were restored.

        Raises:
            ValueError: A row is named twice, or is read-only. See `put` for the other arguments.
            StalledError: A tier does not answer, and may still touch the rows.

        Example:
            ```python
            layers = [np.zeros((8, 1024), np.float16) for _ in range(2)]
            async with ctx.block_store({"kv": "64MiB"}, layers, namespace="model") as store:
                await store.put([b"a", b"c"], [5, 6])
                assert await store.get([b"a", b"b", b"c"], [0, 1, 2]) == 1
                getting = store.get([b"a", b"b", b"c"], [0, 1, 2], skip_misses=True)
                assert await getting == 2 and getting.restored == [True, False, True]
            ```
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
            priority, timeout, deadline, user_data, wait: As for [any request][request-keywords].

        Returns:
            A request for the count.

        Example:
            ```python
            layers = [np.zeros((8, 1024), np.float16) for _ in range(2)]
            async with ctx.block_store({"kv": "64MiB"}, layers, namespace="model") as store:
                await store.put([1, 2, 4], [0, 1, 2])
                assert await store.match([1, 2, 3, 4]) == 2
            ```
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
            priority, timeout, deadline, user_data, wait: As for [any request][request-keywords].

        Returns:
            A request for a flag for each key.

        Example:
            ```python
            layers = [np.zeros((8, 1024), np.float16) for _ in range(2)]
            async with ctx.block_store({"kv": "64MiB"}, layers, namespace="model") as store:
                await store.put([1, 3], [0, 1])
                assert await store.contains([1, 2, 3]) == [True, False, True]
            ```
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
            priority, timeout, deadline, user_data, wait: As for [any request][request-keywords].

        Returns:
            A request for a flag for each key, which is true if its block is now held.

        Example:
            ```python
            layers = [np.zeros((8, 1024), np.float16) for _ in range(2)]
            async with ctx.block_store({"kv": "64MiB"}, layers, namespace="model") as store:
                await store.put([1], [0])
                assert await store.hold([1, 2]) == [True, False]
                await store.get([1], [5])
                store.release([1])
            ```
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
            priority, timeout, deadline, user_data, wait: As for [any request][request-keywords].

        Returns:
            A request for None.

        Example:
            ```python
            layers = [np.zeros((8, 1024), np.float16) for _ in range(2)]
            async with ctx.block_store({"kv": "64MiB"}, layers, namespace="model") as store:
                await store.put([1, 2], [0, 1])
                await store.remove([2, 3])
                assert await store.contains([1, 2]) == [True, False]
            ```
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
            priority, timeout, deadline, user_data, wait: As for [any request][request-keywords].

        Returns:
            A request for None.
        """
        options = request_keywords(priority, timeout, deadline, user_data, wait=wait)
        return self._store.clear(options)

    def stats(self) -> dict[str, TierStats]:
        """Take a snapshot of this store's counters. `Context.stats` has those of all stores.

        Returns:
            The [`TierStats`][gpuio.blocks.TierStats] of each tier, by its source.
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
