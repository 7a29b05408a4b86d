"""A store for zarr-python, and so for xarray and Dask. Each key is a file in a folder.

zarr calls a store on any event loop, and usually on a thread of its own. So the store uses a
blocking context, which belongs to no loop, and awaits its requests from there.
"""

import asyncio
import builtins
import contextlib
import copy
import errno
import functools
import os
import re
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any, Self

import numpy as np

import gpuio
from gpuio.integrations._shared_context import context_or_shared, retrieved

try:
    from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest
    from zarr.abc.store import Store as ZarrStore
    from zarr.core.buffer import default_buffer_prototype
except ImportError as error:
    raise gpuio.UnavailableError("this needs zarr 3: pip install 'zarr>=3.1'") from error

__all__ = ["Store"]

BucketSettings = gpuio.S3Settings | gpuio.GoogleSettings | gpuio.AzureSettings

MIN_GUESS_BYTES, MAX_GUESS_BYTES = 1 << 20, 16 << 20
"""A value is read into a buffer of a guessed size, which saves a `stat`. A larger one gets that."""
READ_ATTEMPTS = 10
REMOVALS_AT_ONCE = 64
FOLDER_CHECK_S = 1.0
"""For this long after the store's folder was found, a missing chunk needs no further request."""

_NO_SUCH_KEY = FileNotFoundError, NotADirectoryError, IsADirectoryError
_METADATA_NAMES = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
_BUCKET_SCHEMES = ("s3", "gs", "az")
_WEB_SCHEMES = ("http", "https")
_READ_ONLY_SCHEMES = (*_WEB_SCHEMES, "hf", "mem")
"""A region of memory cannot be replaced or change its size, as a value must."""


class Store(ZarrStore):
    """A store in a folder on any transport, for zarr-python and so for xarray and Dask.

    gpuio moves the bytes, and zarr does its own decoding. The store needs the extra `zarr`, and
    any thread may use it. A call that is cancelled ends once nothing touches its buffer.

    | Root | Reads | Lists | Writes |
    |---|---|---|---|
    | A path, `nvme://`, `rdma://` or a bucket | Yes | Yes | Yes |
    | `hf://` | Yes | Yes | No |
    | `http://`, `https://` | Yes | No, so a group needs consolidated metadata | No |
    | `mem://localhost/` | Keys without a slash | Yes | No |

    Each write replaces its key atomically, and each read gives one version of a key. As in zarr's
    own stores, nothing is atomic across two calls, and zarr reads a shard's index and its chunks
    in two. Removing a group removes the symlinks in it, and keeps what they lead to.

    zarr gives the fill value for a key that is missing, so a key counts as missing only if there is
    no such file. Any other error is raised. So is a chunk that the offline Hub has not cached, a
    symlink that leads nowhere, and a chunk whose store has lost its folder, as in a worker that
    lacks the mount.

    A store can be pickled, for Dask's processes. There it uses the shared context, and its
    `settings` lack their secrets. Pickling raises `TypeError` if the root may hold a secret, or if
    it is a bucket and the store was given `context`.

    zarr makes 10 requests at a time, so for a distant bucket raise its setting `async.concurrency`.
    For small chunks on a local disk, zarr's own `LocalStore` takes less CPU.

    Args:
        root: The folder's path or URI. The first write makes the folder.
        read_only: Whether writes are refused. By default only a transport without them is.
        settings: How to reach the root's bucket, as in the option `stores` of `gpuio.Context`.
        context: A blocking context. The default is one that lasts as long as the process, and takes
            its options from the variables `GPUIO_<NAME>`. An unpickled store always uses that.
        priority: The class of every request, as for [`ctx.read`][gpuio.Context.read].
        timeout: After how many seconds each request is stopped.
        durable: Whether a write ends only once it would survive a power cut.

    Raises:
        ValueError: The root is empty, or cannot be written though `read_only` is false. Or
            `settings` is given together with `context`, or for a root that is no bucket.

    Example:
        <!-- needs: frameworks -->
        ```python
        import zarr

        from gpuio.integrations.zarr import Store

        zarr.create_array(Store("counts.zarr"), data=np.arange(10))
        assert zarr.open_array(Store("counts.zarr"))[3] == 3
        ```
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        read_only: bool | None = None,
        settings: BucketSettings | None = None,
        context: gpuio.BlockingContext | None = None,
        priority: gpuio.Priority | str = gpuio.Priority.NORMAL,
        timeout: float | None = None,
        durable: bool = False,
    ) -> None:
        self._name = gpuio.masked(root)
        if not self._name:
            raise ValueError('the root of a store cannot be empty: the current folder is "."')
        uri = re.match(r"([A-Za-z][A-Za-z0-9+.-]*)://", root) if isinstance(root, str) else None
        self._scheme = uri[1].lower() if uri else "file"
        # A worker process may have another current folder.
        self._root = str(root) if uri else os.path.join(os.getcwd(), os.fsdecode(root))
        self._name = gpuio.masked(self._root)
        super().__init__(read_only=self._checked_read_only(read_only))
        if settings and (context or self._scheme not in _BUCKET_SCHEMES):
            raise ValueError(f"{self._name}: settings= is for a bucket, and in place of context=")
        self._settings, self._has_own_context = settings, context is not None
        self._ctx = _context_for(self._scheme, settings) if settings else context_or_shared(context)
        self._keywords: dict[str, Any] = {"priority": priority, "timeout": timeout}
        self._durable = durable
        self._guess_bytes = MIN_GUESS_BYTES
        self._has_had_keys = False
        self._folder_found_until = 0.0

    @property
    def supports_writes(self) -> bool:
        return self._scheme not in _READ_ONLY_SCHEMES

    @property
    def supports_deletes(self) -> bool:
        return self.supports_writes

    @property
    def supports_listing(self) -> bool:
        return self._scheme not in _WEB_SCHEMES

    def with_read_only(self, read_only: bool = False) -> Self:
        other = copy.copy(self)
        ZarrStore.__init__(other, read_only=self._checked_read_only(read_only))
        return other

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Store):
            return False
        # The `repr` of settings lacks their secrets, as their pickle does.
        return self._root == other._root and repr(self._settings) == repr(other._settings)

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"gpuio.integrations.zarr.Store({self._name!r})"

    def __copy__(self) -> Self:
        other: Self = object.__new__(type(self))
        other.__dict__.update(self.__dict__)
        return other

    def __deepcopy__(self, _: object) -> Self:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._name != self._root:
            raise TypeError(f"{self._name}: this source may hold a secret, so it is never pickled")
        if self._has_own_context and self._scheme in _BUCKET_SCHEMES:
            # Without the context's endpoint, the bucket's name might lead to another service.
            raise TypeError(f"{self._name}: a context cannot be pickled: give the store settings=")
        keywords = {"settings": self._settings, "durable": self._durable, **self._keywords}
        reopen = functools.partial(type(self), self._root, read_only=self.read_only, **keywords)
        return reopen, (), {"_has_had_keys": self._has_had_keys}

    # Reading

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        """Return a value, or a range of it, from one version. Return None if there is no value."""
        kind = (prototype or default_buffer_prototype()).buffer
        # With zarr's GPU buffers, this is CuPy's array, and the bytes go straight to the GPU.
        like = kind.create_zero_length().as_array_like()
        try:
            data = await self._read(self._source(key), like, *_bounds(byte_range))
        except _NO_SUCH_KEY as error:
            await self._check_is_missing(key, error)
            return None
        self._has_had_keys = True
        return kind.from_array_like(data)

    async def get_partial_values(
        self, prototype: Any, key_ranges: Iterable[tuple[str, Any]]
    ) -> builtins.list[Any]:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def exists(self, key: str) -> bool:
        try:
            await self.getsize(key)
        except FileNotFoundError as error:
            await self._check_is_missing(key, error)
            return False
        return True

    async def getsize(self, key: str) -> int:
        try:
            return await self._size(self._source(key))
        except (NotADirectoryError, IsADirectoryError) as error:
            raise FileNotFoundError(errno.ENOENT, "No such key", error.filename) from error

    async def _read(self, source: str, like: Any, start: int, end: int | None) -> Any:
        """Return the bytes `[start:end]` of a source, in an array of the same kind as `like`.

        One read sees one version. It asks for more than it expects, so a short count proves that it
        has reached the end of that version.
        """
        nbytes = self._guess_bytes if end is None else end - start
        needs_size = start < 0 or not 0 < nbytes <= MAX_GUESS_BYTES
        for _ in range(READ_ATTEMPTS):
            offset = start
            if needs_size:
                size = await self._size(source)
                offset = max(size + start, 0) if start < 0 else start
                if offset >= (size if end is None else min(size, end)):
                    return like
                nbytes = (size + 1 if end is None else min(size + 1, end)) - offset
            needs_size = True
            data = np.empty_like(like, shape=nbytes)
            try:
                count = await self._request(self._ctx.read, source, data, offset, partial=True)
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
                continue
            # The offset of a suffix is right only for a version of the expected size.
            if (count == nbytes - 1) if start < 0 else (count < nbytes or offset + count == end):
                if start == 0 and end is None:
                    self._guess_bytes = max(2 * count, MIN_GUESS_BYTES)
                return data[:count].copy() if count < nbytes // 4 else data[:count]
        raise OSError(errno.ESTALE, "The value keeps changing as it is read", gpuio.masked(source))

    async def _size(self, source: str) -> int:
        stat: gpuio.Stat = await self._request(self._ctx.stat, source)
        if stat.is_dir:
            raise IsADirectoryError(errno.EISDIR, "Is a directory", gpuio.masked(source))
        return stat.size

    async def _check_is_missing(self, key: str, error: OSError) -> None:
        """Raise if a key is only out of reach, since zarr would go on without its value."""
        if "broken symlink" in str(error.strerror):
            raise error
        if key.rpartition("/")[2] in _METADATA_NAMES:  # zarr tries the names of both its versions.
            return
        if "HF_HUB_OFFLINE" in str(error.strerror):
            raise error
        needs_check = self._has_had_keys and time.monotonic() >= self._folder_found_until
        if needs_check and self.supports_listing:
            try:
                await self._request(self._ctx.stat, self._source(""))
            except _NO_SUCH_KEY as cause:
                why = "The store's folder is gone, or this machine does not have it"
                raise FileNotFoundError(errno.ENOENT, why, self._name) from cause
            self._folder_found_until = time.monotonic() + FOLDER_CHECK_S

    # Writing

    async def set(self, key: str, value: Any) -> None:
        """Replace a value atomically."""
        await self._write(key, value, exclusive=False)

    async def set_if_not_exists(self, key: str, value: Any) -> None:
        """Write a value unless the key has one, even one that another writer is just storing."""
        with contextlib.suppress(FileExistsError):
            await self._write(key, value, exclusive=True)

    async def _write(self, key: str, value: Any, exclusive: bool) -> None:
        self._check_writable()
        source, data = self._source(key), value.as_array_like()
        data = data if data.flags.c_contiguous else data.copy()
        options = {"durable": self._durable, "exclusive": exclusive}
        try:
            await self._request(self._ctx.write, source, data, **options)
        except FileNotFoundError:
            folder = self._source(key.rpartition("/")[0])
            await self._request(self._ctx.mkdir, folder, parents=True, exist_ok=True)
            await self._request(self._ctx.write, source, data, **options)
        self._has_had_keys = True

    async def delete(self, key: str) -> None:
        self._check_writable()
        await self._remove_file(key)

    async def delete_dir(self, prefix: str) -> None:
        """Remove every key under a prefix. A symlink is removed, and what it leads to is kept."""
        self._check_writable()
        if not (folder := prefix.rstrip("/")):
            await self._remove_entries("")
            return
        with contextlib.suppress(FileNotFoundError):  # A broken symlink is no value either.
            await self.getsize(folder)
            return
        if not await self._remove_file(folder):
            await self._remove_folder(folder)

    async def _remove_file(self, key: str) -> bool:
        """Remove a file or a symlink, if there is one. Return False if the name is a folder's."""
        self._has_had_keys = False  # In a bucket, the store's folder vanishes with its last key.
        try:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                await self._request(self._ctx.remove, self._source(key))
        except IsADirectoryError:
            return False
        return True

    async def _remove_entries(self, folder: str) -> None:
        keys = [_key_in(folder, name) for name in await self._listing(self._ctx.list, folder)]
        for first in range(0, len(keys), REMOVALS_AT_ONCE):
            some = keys[first : first + REMOVALS_AT_ONCE]
            removed = await asyncio.gather(*map(self._remove_file, some))
            for key, is_removed in zip(some, removed, strict=True):
                if not is_removed:
                    await self._remove_folder(key)

    async def _remove_folder(self, folder: str) -> None:
        await self._remove_entries(folder)
        with contextlib.suppress(FileNotFoundError):
            await self._request(self._ctx.rmdir, self._source(folder))

    # Listing

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        """Yield every key under a folder. As in zarr's own stores, "a" does not match "ab/c"."""
        folders = [prefix.rstrip("/")]
        while folders:
            for entry in await self._listing(self._ctx.scandir, folder := folders.pop()):
                if entry.is_dir:
                    folders.append(_key_in(folder, entry.name))
                elif not _is_temporary(entry.name):
                    yield _key_in(folder, entry.name)

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await self._listing(self._ctx.list, prefix.rstrip("/")):
            if not _is_temporary(name):
                yield name

    async def _listing(self, call: Any, folder: str) -> Any:
        try:
            return await self._request(call, self._source(folder and f"{folder}/"))
        except (FileNotFoundError, NotADirectoryError):
            return []

    # Requests

    def _source(self, key: str) -> str:
        if ".." in key.split("/"):
            raise ValueError(f"{self._name}: the key {key[:200]!r} leads out of the store")
        return gpuio.join(self._root, key)

    async def _request(self, call: Any, *arguments: object, **options: object) -> Any:
        """Make a request and await it. A cancel ends only once nothing touches the buffer."""
        request = retrieved(call(*arguments, wait=False, **options, **self._keywords))
        if request.done():
            return request.result()
        outcome = asyncio.wrap_future(request)
        try:
            return await asyncio.shield(outcome)
        except asyncio.CancelledError:
            request.cancel()
            await asyncio.wait([retrieved(outcome)])
            raise

    def _checked_read_only(self, read_only: bool | None) -> bool:
        if read_only is None:
            return not self.supports_writes
        if not read_only and not self.supports_writes:
            raise ValueError(f"{self._name}: a store on {self._scheme}:// can only be read")
        return read_only


def _bounds(byte_range: Any) -> tuple[int, int | None]:
    """Return the start and the end of the slice that one of zarr's byte ranges stands for."""
    match byte_range:
        case None:
            return 0, None
        case RangeByteRequest(start=start, end=end) if start >= 0 and end >= 0:
            return start, end
        case OffsetByteRequest(offset=offset) if offset >= 0:
            return offset, None
        case SuffixByteRequest(suffix=suffix) if suffix >= 0:
            return (-suffix, None) if suffix else (0, 0)
    raise ValueError(f"Unexpected byte_range, got {byte_range!r}")


def _key_in(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def _is_temporary(name: str) -> bool:
    """Return whether a name is one that gpuio gives to a replacement before it is whole."""
    return bool(re.fullmatch(r"\.gpuio-[0-9a-f]+", name))


@functools.cache
def _context_for(scheme: str, settings: BucketSettings) -> gpuio.BlockingContext:
    return gpuio.Context(blocking=True, stores={f"{scheme}://": settings})
