"""What s3://, gs:// and az:// share: buckets, keys, and folders that are made of keys.

A *folder* exists while some key starts with its name and a slash. A *folder marker* is an empty
object that keeps a folder in being, such as the vendors' consoles make.
"""

import abc
import builtins
import contextlib
import errno
import re
from collections.abc import AsyncGenerator, Mapping
from typing import TYPE_CHECKING, ClassVar
from urllib.parse import quote, urlencode

from gpuio._base.store_settings import SETTINGS_OF_SCHEME, StoreSettings, scope_of
from gpuio.device import status_error
from gpuio.transports import DirEntry, Source, Stat
from gpuio.transports.objects._bucket_uri import MAX_KEY_LENGTH, BucketScheme, key_of, names_folder
from gpuio.transports.objects._listing import FolderEntries, ListingPage, names_of, parse_answer
from gpuio.transports.objects._messages import HttpRequest, HttpResponse
from gpuio.transports.objects._store import ObjectStore

if TYPE_CHECKING:
    from gpuio.transports.objects._call import StoreCall

FOLDER = Stat(0, 0, True)
PAGE_KEYS = 1000
"""S3 and Google give no more than this in a page."""

_ERROR_CODE = re.compile(rb"<Code>([\w.]+)</Code>")


class BucketStore(BucketScheme, ObjectStore):
    """A subclass speaks its vendor's protocol for one key or one page, and this does the rest."""

    read_headers: ClassVar[Mapping[str, str]] = {"Accept-Encoding": "identity"}

    # What a vendor's protocol supplies

    @abc.abstractmethod
    async def object_url(self, call: "StoreCall", key: str) -> str:
        """Return the URL of a key in the call's bucket, with no query and no credentials."""

    @abc.abstractmethod
    async def head(self, call: "StoreCall", key: str) -> Stat | None:
        """Return the status of the object with exactly this key, or None if there is none."""

    @abc.abstractmethod
    async def page_request(
        self, call: "StoreCall", prefix: str, token: str, limit: int
    ) -> HttpRequest:
        """Return the request for a page of a listing. The first page's token is empty."""

    @abc.abstractmethod
    def read_page(self, body: bytes) -> ListingPage:
        """Parse the answer to a `page_request`. This runs on a pool's thread."""

    @abc.abstractmethod
    async def put_marker(self, call: "StoreCall", key: str) -> None:
        """Make the marker of a folder. The key has no slash at its end."""

    @abc.abstractmethod
    async def amend(
        self, call: "StoreCall", request: HttpRequest, response: HttpResponse
    ) -> HttpRequest | None:
        """As `recover`, for what is wrong with the credentials, the clock or the address."""

    @abc.abstractmethod
    async def describe(self, call: "StoreCall") -> dict[str, str]:
        """Return the "endpoint", the "identity" and any "region" in use, with no secret."""

    async def delete(self, call: "StoreCall", key: str) -> None:
        """Delete an object. A missing one is no error, since an earlier attempt may have worked."""
        await call.send(HttpRequest("DELETE", await self.object_url(call, key)), accept=(404,))

    # Settings

    def settings_of(self, source: Source) -> tuple[str, StoreSettings]:
        """Return the settings for a source's bucket, after the key that they are shared under."""
        stores = self.host.options.stores
        scope = scope_of(stores, source.scheme, source.host)
        return scope, stores.get(scope) or SETTINGS_OF_SCHEME[source.scheme]()

    # Reads

    async def read_request(self, call: "StoreCall") -> HttpRequest:
        if names_folder(call.source):
            await self.stat(call)
            raise status_error(errno.EISDIR)
        url = await self.object_url(call, key_of(call.source))
        return HttpRequest("GET", url, self.read_headers)

    async def recover(
        self, call: "StoreCall", request: HttpRequest, response: HttpResponse
    ) -> HttpRequest | None:
        is_read = request.method == "GET" and "?" not in request.url
        if is_read and response.status == 404 and await self._is_folder(call, key_of(call.source)):
            raise status_error(errno.EISDIR)
        return await self.amend(call, request, response)

    # Names

    async def stat(self, call: "StoreCall") -> Stat:
        return await self._stat(call, key_of(call.source))

    async def scandir(self, call: "StoreCall") -> builtins.list[DirEntry]:
        prefix = prefix_of(key_of(call.source))
        folder = FolderEntries(prefix)
        async with contextlib.aclosing(self._pages(call, prefix, PAGE_KEYS)) as pages:
            async for page in pages:
                await call.blocking(folder.add, page)
        if prefix and not folder.has_keys:
            await self._check_folder_object(call, prefix)
        return await call.blocking(folder.by_name)

    async def list(self, call: "StoreCall") -> builtins.list[str]:
        return await call.blocking(names_of, await self.scandir(call))

    async def remove(self, call: "StoreCall") -> None:
        # S3 does not say whether there was an object to delete, and no store does after a retry.
        try:
            if (await self.stat(call)).is_dir:
                raise status_error(errno.EISDIR)
        except PermissionError:  # An identity may be allowed to delete what it may not read.
            if names_folder(call.source):
                raise
        call.make_uncancellable()
        await self.delete(call, key_of(call.source))

    async def mkdir(self, call: "StoreCall", parents: bool, exist_ok: bool) -> None:
        key = key_of(call.source).removesuffix("/")
        missing: builtins.list[str] = []
        while not (found := await self._find(call, key)):
            if missing and not parents:
                raise status_error(errno.ENOENT)
            missing.append(key)
            key = key.rpartition("/")[0]
        if not missing and not (exist_ok and found.is_dir):
            raise status_error(errno.EEXIST)
        if not found.is_dir:
            raise status_error(errno.ENOTDIR)
        call.make_uncancellable()
        for key in reversed(missing):
            await self.put_marker(call, key)

    async def rmdir(self, call: "StoreCall") -> None:
        prefix = prefix_of(key_of(call.source))
        if not prefix:
            raise OSError(errno.ENOTSUP, "gpuio neither makes nor removes buckets")
        keys = await self._first_keys(call, prefix, 2)
        if any(key != prefix for key in keys):
            raise status_error(errno.ENOTEMPTY)
        if not keys:
            await self._check_folder_object(call, prefix)
        call.make_uncancellable()
        await self.delete(call, prefix if keys else prefix[:-1])

    async def _stat(self, call: "StoreCall", key: str) -> Stat:
        if found := await self._find(call, key):
            return found
        raise status_error(errno.ENOENT)

    async def _find(self, call: "StoreCall", key: str) -> Stat | None:
        """Return the status of the object with this key, or else of the folder, or None."""
        if key and not key.endswith("/"):
            if found := await self.head(call, key):
                return found
            return FOLDER if await self._is_folder(call, key) else None
        if await self._first_keys(call, key, 1) or not key:
            return FOLDER
        found = await self.head(call, key[:-1]) if key[:-1] else None
        if found and not found.is_dir:
            raise status_error(errno.ENOTDIR)
        return found

    async def _is_folder(self, call: "StoreCall", key: str) -> bool:
        """Return whether a key that no object has is a folder's, as far as the identity may see."""
        if self.key_length(key) >= MAX_KEY_LENGTH:
            return False
        try:
            return bool(await self._first_keys(call, prefix_of(key), 1))
        except PermissionError:
            return False

    async def _check_folder_object(self, call: "StoreCall", prefix: str) -> None:
        """Raise unless a prefix that no key has is still a folder, by a marker such as Azure's."""
        found = await self.head(call, prefix[:-1]) if prefix[:-1] else None
        if not found or not found.is_dir:
            raise status_error(errno.ENOTDIR if found else errno.ENOENT)

    async def _first_keys(self, call: "StoreCall", prefix: str, count: int) -> builtins.list[str]:
        """Return `count` or more of the keys and common prefixes under a prefix, or all."""
        keys: builtins.list[str] = []
        async with contextlib.aclosing(self._pages(call, prefix, count)) as pages:
            async for page in pages:
                keys += (entry.name for entry in page.entries)
                if len(keys) >= count:
                    break
        return keys

    async def _pages(
        self, call: "StoreCall", prefix: str, limit: int
    ) -> AsyncGenerator[ListingPage, None]:
        token, seen = "", set[str]()
        while True:
            response = await call.send(await self.page_request(call, prefix, token, limit))
            page = await call.blocking(parse_answer, self.read_page, response.body)
            yield page
            if not (token := page.next_token):
                return
            if token in seen:
                raise OSError(errno.EPROTO, "The server's listing repeats a page")
            seen.add(token)
            limit = PAGE_KEYS  # A short page may have been taken up by deleted keys.


def query_of(fields: Mapping[str, object]) -> str:
    """Return a query of the fields that are not empty, escaped as a signature needs it."""
    return urlencode({name: value for name, value in fields.items() if value}, quote_via=quote)


def error_code(response: HttpResponse) -> str:
    """Return the store's name for an error, such as "NoSuchKey", or else ""."""
    found = _ERROR_CODE.search(response.body, 0, 4096)
    return found[1].decode() if found else response.headers.get("x-ms-error-code", "")


def prefix_of(key: str) -> str:
    """Return what every key in the folder of this name starts with."""
    return key if not key or key.endswith("/") else f"{key}/"
