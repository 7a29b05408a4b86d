"""The store of gs://, for Google Cloud Storage.

Bytes are read by the XML API, which takes a generation as a header. Names go by the JSON API,
which is the one that emulators have.
"""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import quote

from gpuio._base.store_settings import GoogleSettings
from gpuio._runtime import gil
from gpuio.transports import DirEntry, Host, Stat
from gpuio.transports.objects import _errors
from gpuio.transports.objects._bucket_store import BucketStore, query_of
from gpuio.transports.objects._bucket_uri import GoogleScheme
from gpuio.transports.objects._credentials import Renewable
from gpuio.transports.objects._google_session import GoogleAccess, GoogleSession
from gpuio.transports.objects._listing import ListingPage, listed, parse_answer, whole_seconds_ns
from gpuio.transports.objects._messages import HttpRequest, HttpResponse
from gpuio.transports.objects._versions import ObjectVersion, standard_version

if TYPE_CHECKING:
    from gpuio.transports.objects._call import StoreCall

OBJECT_FIELDS = "name,size,updated"

_DETAILS = re.compile(rb"<Details>([^<]+)<")


class GoogleStore(GoogleScheme, BucketStore):
    read_headers: ClassVar[Mapping[str, str]] = {"Accept-Encoding": "gzip"}
    """Without it, Google inflates an object that is stored with gzip. It compresses no other."""
    version_headers = (*BucketStore.version_headers, "x-goog-generation")

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._accesses: dict[str, Renewable[GoogleAccess]] = {}

    # Addresses and credentials

    async def endpoint(self, call: "StoreCall") -> str:
        """Return the URL that the paths of both APIs follow."""
        return (await self._access(call).get(call)).endpoint

    async def object_url(self, call: "StoreCall", key: str) -> str:
        # With its slashes escaped, nothing on the way can take a part of a key for "..".
        return f"{await self.endpoint(call)}/{call.source.host}/{quote(key, safe='')}"

    async def json_url(self, call: "StoreCall", key: str = "") -> str:
        """Return the JSON API's URL of an object, or of the bucket's objects."""
        url = f"{await self.endpoint(call)}/storage/v1/b/{call.source.host}/o"
        return f"{url}/{quote(key, safe='')}" if key else url

    async def sign(self, call: "StoreCall", request: HttpRequest) -> HttpRequest:
        return request.with_headers((await self._access(call).get(call)).headers)

    async def amend(
        self, call: "StoreCall", request: HttpRequest, response: HttpResponse
    ) -> HttpRequest | None:
        token = response.request.headers.get("authorization")
        if response.status != 401 or not token:
            return None
        access = self._access(call)
        is_new = await access.replace(call, lambda old: old.headers.get("authorization") == token)
        return request if is_new else None

    async def describe(self, call: "StoreCall") -> dict[str, str]:
        access = await self._access(call).get(call)
        return {"endpoint": access.endpoint, "identity": access.identity}

    def _access(self, call: "StoreCall") -> Renewable[GoogleAccess]:
        scope, settings = self.settings_of(call.source)
        if scope not in self._accesses:
            assert isinstance(settings, GoogleSettings)
            self._accesses[scope] = Renewable(GoogleSession(settings).fetch)
        return self._accesses[scope]

    # Responses

    def error(self, response: HttpResponse) -> OSError:
        reason = _errors.xml_reason(response.body)
        if details := _DETAILS.search(response.body, 0, 8192):  # It names the missing permission.
            reason += f" {details[1].decode(errors='replace')}"
        with contextlib.suppress(ValueError, LookupError, TypeError):
            reason = str(json.loads(response.body[: 64 << 10])["error"]["message"])
        return _errors.status_failure(response, reason)

    def version_of(self, response: HttpResponse) -> ObjectVersion:
        version, headers = standard_version(response), response.headers
        if not (generation := headers.get("x-goog-generation")):
            return version
        # Unlike an ETag, a generation is never used twice, and outlasts a change of metadata.
        fingerprint = {
            "x-goog-generation": generation,
            "content-encoding": headers.get("content-encoding", ""),
        }
        conditions = {"x-goog-if-generation-match": generation}
        return ObjectVersion(version.size, version.mtime_ns, fingerprint, conditions)

    # Names

    async def head(self, call: "StoreCall", key: str) -> Stat | None:
        url = f"{await self.json_url(call, key)}?{query_of({'fields': OBJECT_FIELDS})}"
        response = await call.send(HttpRequest("GET", url), accept=(404,))
        if response.status == 404:
            return None
        return Stat(*parse_answer(lambda body: _entry(json.loads(body)), response.body)[1:])

    async def page_request(
        self, call: "StoreCall", prefix: str, token: str, limit: int
    ) -> HttpRequest:
        fields = {
            "prefix": prefix,
            "delimiter": "/",
            "maxResults": limit,
            "pageToken": token,
            "fields": f"kind,items({OBJECT_FIELDS}),prefixes,nextPageToken",
        }
        return HttpRequest("GET", f"{await self.json_url(call)}?{query_of(fields)}")

    def read_page(self, body: bytes) -> ListingPage:
        page = json.loads(body)
        if page["kind"] != "storage#objects":
            raise ValueError
        entries = [_entry(item) for item in gil.paced(page.get("items") or ())]
        entries += (listed(key, is_dir=True) for key in gil.paced(page.get("prefixes") or ()))
        return ListingPage(entries, page.get("nextPageToken") or "")

    async def put_marker(self, call: "StoreCall", key: str) -> None:
        query = query_of({"uploadType": "media", "name": f"{key}/"})
        url = f"{await self.endpoint(call)}/upload/storage/v1/b/{call.source.host}/o?{query}"
        await call.send(HttpRequest("POST", url, {"Content-Type": "application/octet-stream"}))

    async def delete(self, call: "StoreCall", key: str) -> None:
        await call.send(HttpRequest("DELETE", await self.json_url(call, key)), accept=(404,))


def _entry(item: Mapping[str, Any]) -> DirEntry:
    return listed(item["name"], int(item["size"]), whole_seconds_ns(item["updated"]))
