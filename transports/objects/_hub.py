"""The store of hf://, the Hugging Face Hub, which only reads.

Every request first turns its branch or tag into a commit, and then names that. The files of a
commit never change, so a read needs no condition to stay on one version, and any copy in the Hub's
local cache is as good as the original.

The Hub redirects the request for a large file to a signed link on another origin. The reader
remembers that link, and `Attempts` keeps the token from it.
"""

import asyncio
import builtins
import contextlib
import copy
import errno
import functools
import json
import math
import os
import re
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuio._base.masking import masked
from gpuio._runtime.callbacks import log
from gpuio._runtime.gil import paced
from gpuio.device import status_error
from gpuio.transports import DirEntry, File, Host, Soon, Source, Stat
from gpuio.transports.objects._attempts import REDIRECTS
from gpuio.transports.objects._call import StoreCall, start_call
from gpuio.transports.objects._client import HttpClient
from gpuio.transports.objects._hub_cache import CachedRepository
from gpuio.transports.objects._hub_errors import NO_SUCH_PATH, hub_error
from gpuio.transports.objects._hub_settings import HubSettings, read_hub_settings
from gpuio.transports.objects._hub_uri import (
    COMMIT,
    HubAddress,
    HubRepository,
    HubScheme,
    address_of,
    escaped,
)
from gpuio.transports.objects._local_copy import open_local_copy
from gpuio.transports.objects._messages import HttpRequest, HttpResponse
from gpuio.transports.objects._reader import SLICE_BYTES, ObjectFile
from gpuio.transports.objects._store import ObjectStore
from gpuio.transports.objects._urls import origin_of
from gpuio.transports.objects._versions import ObjectVersion, standard_version

REMEMBER_S = 10.0
"""For this long the store reuses the settings and a branch's commit, and does without a Hub that
has failed. The Hub limits the rate of requests, so one for each read would be too many."""
MAX_REMEMBERED_COMMITS = 1024
REFUSALS = (errno.ENOENT, errno.EACCES, errno.EINVAL)
"""After any other error the Hub counts as unreachable, and the cache stands in for it."""

_NEXT_PAGE = re.compile(r'<[^>?]*(\?[^>]*)>\s*;\s*rel="?next\b')


class _Commit(NamedTuple):
    digest: str
    asked_at: float


class HubStore(HubScheme, ObjectStore):
    """Only the client's thread uses its attributes."""

    version_headers = ("content-encoding",)

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._settings: HubSettings | None = None
        self._settings_expire_at = self._unreachable_until = -math.inf
        self._reading_settings = asyncio.Lock()
        self._commits: dict[tuple[HubRepository, str], _Commit] = {}
        self._asking: dict[tuple[HubRepository, str], asyncio.Future[OSError | None]] = {}

    # Requests and responses

    async def read_request(self, call: StoreCall) -> HttpRequest:
        settings, (repository, commit, path, _) = await self._find(call)
        if settings.is_offline:
            raise _offline_error()
        url = f"{settings.endpoint}/{repository}/resolve/{commit}/{escaped(path, safe='/')}"
        return HttpRequest("GET", url, {"Accept-Encoding": "identity"})

    async def sign(self, call: StoreCall, request: HttpRequest) -> HttpRequest:
        settings = await self._current_settings(call)
        if not settings.token or origin_of(request.url) != origin_of(settings.endpoint):
            return request
        return request.with_headers({"Authorization": f"Bearer {settings.token}"})

    def error(self, response: HttpResponse) -> OSError:
        assert self._settings
        if response.status in (401, 403, 404):  # The user may log in, and try again at once.
            self._settings_expire_at = -math.inf
        return hub_error(
            response, origin_of(response.request.url) == origin_of(self._settings.endpoint)
        )

    def version_of(self, response: HttpResponse) -> ObjectVersion:
        # ETags and dates are left out, since two servers of one file need not agree in them.
        encoding = {"content-encoding": response.headers.get("content-encoding", "")}
        return ObjectVersion(standard_version(response).size, 0, encoding, {})

    # Operations

    async def resolve_versions(
        self, call: StoreCall, sources: Sequence[Source]
    ) -> builtins.list[Source]:
        commits: dict[tuple[HubRepository, str], str] = {}
        resolved = []
        for source in sources:
            await asyncio.sleep(0)  # A long list must not hold up the client's other work.
            key = address_of(source)[:2]
            if key not in commits:
                commits[key] = await self._commit_of(call, *key, since=time.monotonic())
            resolved.append(source._replace(version=commits[key]))
        return resolved

    async def resolve_branch(self, call: StoreCall) -> str:
        (resolved,) = await self.resolve_versions(call, [call.source])
        repository, commit, path, is_folder = address_of(resolved)
        below = f"/{escaped(path, safe='/')}{'/' if is_folder else ''}" if path else ""
        return f"hf://{repository}@{commit}{below}{''.join(resolved.full_text.partition('?')[1:])}"

    def open(self, client: HttpClient, target: str, source: Source) -> Soon[File]:
        caller = self.host.caller
        sizes = [transfer.nbytes for transfer in caller.transfers]

        async def find_file(call: StoreCall) -> File:
            settings, address = await self._find(call)
            call.source = source._replace(version=address.revision)
            if address.is_folder:
                raise status_error(errno.EISDIR)
            if path := await self._cached_path(call, settings, address):
                call.make_uncancellable()
                return await open_local_copy(self.host, caller, path)
            file = ObjectFile(client, self, target, call.source, is_for_one_read=len(sizes) == 1)
            if not file.is_for_one_read or sizes[0] > SLICE_BYTES:
                try:
                    await file.probe(call)
                except FileNotFoundError:
                    await self._listing_page(call, settings, address)
                    raise status_error(errno.EISDIR) from None
            return file

        return start_call(client, self, source, find_file)

    async def stat(self, call: StoreCall) -> Stat:
        settings, address = await self._find(call)
        call.source = call.source._replace(version=address.revision)
        cache = CachedRepository(settings.cache_folder, address.repository)
        if path := await call.blocking(cache.find, address.revision, address.path):
            is_dir = await call.blocking(os.path.isdir, path)
            return Stat(0 if is_dir else await call.blocking(os.path.getsize, path), 0, is_dir)
        if not address.is_folder:
            with contextlib.suppress(FileNotFoundError):
                return await super().stat(call)
        await self._listing_page(call, settings, address)
        return Stat(0, 0, True)

    async def scandir(self, call: StoreCall) -> builtins.list[DirEntry]:
        settings, address = await self._find(call)
        call.source = call.source._replace(version=address.revision)
        cache = CachedRepository(settings.cache_folder, address.repository)
        cached = functools.partial(cache.entries, address.revision, address.path)
        entries = await call.blocking(cached) if self._does_without_hub(settings) else None
        try:
            if entries is None:
                entries = await self._list_on_hub(call, settings, address)
        except FileNotFoundError:
            if not address.path:
                raise
            await super().stat(call)
            raise OSError(errno.ENOTDIR, "Not a directory") from None
        except OSError as error:
            if error.errno in REFUSALS or (entries := await call.blocking(cached)) is None:
                raise
            self._note_unreachable(address.repository, error)
        return await call.blocking(sorted, entries)

    async def describe(self, call: StoreCall) -> dict[str, str]:
        settings = await self._current_settings(call)
        facts = {"endpoint": masked(settings.endpoint), "cache": settings.cache_folder}
        if settings.is_offline:
            return {"identity": "none, since HF_HUB_OFFLINE is set", **facts}
        if not settings.token:
            return {"identity": "anonymous", **facts}
        try:
            response = await call.send(HttpRequest("GET", f"{settings.endpoint}/api/whoami-v2"))
            return {"identity": f"the token of {_field(response, 'name')}", **facts}
        except OSError as error:
            is_refused = error.errno in REFUSALS
            why = "that the Hub refuses" if is_refused else f"of unknown owner ({error.strerror})"
            return {"identity": f"a token {why}", **facts}

    # Settings and commits

    async def _current_settings(self, call: StoreCall) -> HubSettings:
        async with self._reading_settings:
            if not self._settings or time.monotonic() >= self._settings_expire_at:
                self._settings = await call.blocking(read_hub_settings)
                self._settings_expire_at = time.monotonic() + REMEMBER_S
            return self._settings

    async def _find(self, call: StoreCall) -> tuple[HubSettings, HubAddress]:
        """Return the settings, and the source's address with a commit for its revision."""
        address, since = address_of(call.source), time.monotonic() - REMEMBER_S
        commit = await self._commit_of(call, address.repository, address.revision, since)
        return await self._current_settings(call), address._replace(revision=commit)

    async def _commit_of(
        self, call: StoreCall, repository: HubRepository, revision: str, since: float
    ) -> str:
        """Return a commit that the revision has had at that time or later."""
        if COMMIT.fullmatch(revision):
            return revision
        key = repository, revision
        while not (known := self._commits.get(key)) or known.asked_at < since:
            if asking := self._asking.get(key):  # Many reads at once share one request.
                if failure := await asyncio.shield(asking):
                    raise copy.copy(failure)
                continue
            self._asking[key], asked_at, failure = asyncio.Future(), time.monotonic(), None
            try:
                digest = await self._ask_for_commit(call, repository, revision)
            except OSError as error:
                failure = copy.copy(error)  # Each request puts its own source in its error.
                raise
            finally:
                self._asking.pop(key).set_result(failure)
            if len(self._commits) >= MAX_REMEMBERED_COMMITS:
                self._commits.clear()
            self._commits[key] = _Commit(digest, asked_at)
        return known.digest

    async def _ask_for_commit(
        self, call: StoreCall, repository: HubRepository, revision: str
    ) -> str:
        settings = await self._current_settings(call)
        cache = CachedRepository(settings.cache_folder, repository)
        cached = functools.partial(cache.commit_of, revision)
        if self._does_without_hub(settings) and (commit := await call.blocking(cached)):
            return commit
        url = f"{_api_url(settings, repository)}/revision/{escaped(revision)}?expand=sha"
        try:
            commit = _field(await call.send(HttpRequest("GET", url)), "sha")
            if not COMMIT.fullmatch(commit):
                raise _not_a_hub_error()
        except OSError as error:
            if error.errno in REFUSALS or not (commit := await call.blocking(cached)):
                raise
            self._note_unreachable(repository, error)
        return commit

    # The cache

    def _does_without_hub(self, settings: HubSettings) -> bool:
        return settings.is_offline or time.monotonic() < self._unreachable_until

    def _note_unreachable(self, repository: HubRepository, error: OSError) -> None:
        self._unreachable_until = time.monotonic() + REMEMBER_S
        why = "The Hub failed (%s), so hf://%s is taken to be what the local cache has of it"
        log.warning(why, error.strerror, str(repository))

    async def _cached_path(
        self, call: StoreCall, settings: HubSettings, address: HubAddress
    ) -> str | None:
        cache = CachedRepository(settings.cache_folder, address.repository)
        if path := await call.blocking(cache.find, address.revision, address.path):
            if await call.blocking(os.path.isdir, path):
                raise status_error(errno.EISDIR)
            return path
        if settings.is_offline or not await call.blocking(cache.has_blobs):
            return None
        # Most commits change no weights, so the file may have been downloaded with another commit.
        request = (await self.read_request(call)).replace(method="HEAD")
        headers = (await call.send(request, accept=(*REDIRECTS, 404))).headers
        etag = headers.get("x-linked-etag") or headers.get("etag", "")
        return await call.blocking(cache.find_blob, etag.removeprefix("W/").strip('"'))

    # Listings

    async def _list_on_hub(
        self, call: StoreCall, settings: HubSettings, address: HubAddress
    ) -> builtins.list[DirEntry]:
        entries: builtins.list[DirEntry] = []
        queries = [""]
        while True:
            response = await self._listing_page(call, settings, address, queries[-1])
            entries += await call.blocking(_entries_in, response, address.path)
            # Only the link's query is used, so the token cannot be led to another server.
            if not (found := _NEXT_PAGE.search(response.headers.get("link", ""))):
                return entries
            if found[1] in queries:
                raise OSError(errno.ELOOP, "The pages of the listing go round in a circle")
            queries.append(found[1])

    async def _listing_page(
        self, call: StoreCall, settings: HubSettings, address: HubAddress, query: str = ""
    ) -> HttpResponse:
        """Return a page of a folder's listing. Raise FileNotFoundError if it is no folder."""
        url = f"{_api_url(settings, address.repository)}/tree/{address.revision}"
        url += f"/{escaped(address.path)}" if address.path else ""
        response = await call.send(HttpRequest("GET", url + query))
        if address.path and not query and response.body.strip() == b"[]":  # No folder is empty.
            raise OSError(errno.ENOENT, NO_SUCH_PATH.capitalize())
        return response


def _api_url(settings: HubSettings, repository: HubRepository) -> str:
    if settings.is_offline:
        raise _offline_error()
    return f"{settings.endpoint}/api/{repository.kind}/{repository.name}"


def _field(response: HttpResponse, name: str) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        if isinstance(value := json.loads(response.body)[name], str):
            return value
    raise _not_a_hub_error()


def _entries_in(response: HttpResponse, folder: str) -> list[DirEntry]:
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        if isinstance(items := json.loads(response.body), list):
            return [_entry_of(item, folder) for item in paced(items)]
    raise _not_a_hub_error()


def _entry_of(item: Any, folder: str) -> DirEntry:
    is_dir = item["type"] == "directory"
    name = item["path"].removeprefix(f"{folder}/")
    return DirEntry(name, 0 if is_dir else int(item["size"]), 0, is_dir)


def _offline_error() -> OSError:
    return OSError(errno.ENOENT, "HF_HUB_OFFLINE is set, and it is not in the Hub's local cache")


def _not_a_hub_error() -> OSError:
    return OSError(
        errno.EPROTO, "The server does not answer as the Hub does: is HF_ENDPOINT right?"
    )
