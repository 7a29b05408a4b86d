"""The store of az://, for Azure Blob Storage. A source's bucket is a container.

Azure's own folder marker is an empty blob with the folder's name and the metadata `hdi_isfolder`.
An account with a hierarchical namespace shows its real folders in the same way.
"""

import errno
import time
from email.utils import formatdate
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from gpuio._base.store_settings import AzureSettings
from gpuio.device import status_error
from gpuio.transports import Host, Stat
from gpuio.transports.objects import _errors
from gpuio.transports.objects._azure_session import AzureAccess, AzureSession
from gpuio.transports.objects._bucket_store import FOLDER, BucketStore, error_code, query_of
from gpuio.transports.objects._bucket_uri import AzureScheme
from gpuio.transports.objects._credentials import Renewable
from gpuio.transports.objects._listing import ListingPage, listed, xml_records
from gpuio.transports.objects._messages import HttpRequest, HttpResponse
from gpuio.transports.objects._versions import ObjectVersion, parse_http_date

if TYPE_CHECKING:
    from gpuio.transports.objects._call import StoreCall

API_VERSION = "2023-11-03"
MAX_SKEW_S = 60.0
FOLDER_HEADER = "x-ms-meta-hdi_isfolder"
STALE_CREDENTIALS = ("AuthenticationFailed", "InvalidAuthenticationInfo")
ERRNO_OF_CODE = {
    "PublicAccessNotPermitted": errno.EACCES,
    "BlobArchived": errno.EACCES,
    "BlobImmutableDueToLegalHold": errno.EACCES,
    "BlobImmutableDueToPolicy": errno.EACCES,
    "InvalidAuthenticationInfo": errno.EACCES,
    "LeaseIdMissing": errno.EBUSY,
    "DirectoryIsNotEmpty": errno.ENOTEMPTY,
    "DirectoryNotEmpty": errno.ENOTEMPTY,
    "BlobAlreadyExists": errno.EEXIST,
    "OperationTimedOut": errno.ETIMEDOUT,
}
"""The errors whose status would give another errno."""


class AzureStore(AzureScheme, BucketStore):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._containers: dict[str, tuple[AzureSession, Renewable[AzureAccess]]] = {}

    # Addresses and credentials

    async def object_url(self, call: "StoreCall", key: str) -> str:
        access = await self._container(call)[1].get(call)
        url = f"{access.endpoint}/{call.source.host}"
        return f"{url}/{quote(key)}" if key else url

    async def sign(self, call: "StoreCall", request: HttpRequest) -> HttpRequest:
        session, renewable = self._container(call)
        access, headers = await renewable.get(call), {"x-ms-version": API_VERSION}
        if access.token:
            headers["Authorization"] = f"Bearer {access.token}"
            headers["x-ms-date"] = formatdate(time.time() + session.clock_error_s, usegmt=True)
        elif access.sas and access.sas not in request.url:  # A redirect may have kept it.
            mark = "&" if "?" in request.url else "?"
            request = request.replace(url=request.url + mark + access.sas)
        return request.with_headers(headers)

    async def amend(
        self, call: "StoreCall", request: HttpRequest, response: HttpResponse
    ) -> HttpRequest | None:
        if response.status not in (401, 403):
            return None
        (session, renewable), sent = self._container(call), response.request

        def was_sent(access: AzureAccess) -> bool:
            token = sent.headers.get("Authorization", "").removeprefix("Bearer ")
            return access.sas in sent.url and access.token == token

        # Azure has no code for a wrong clock. It only finds that a SAS has expired.
        server_time = parse_http_date(response.headers.get("date", ""))
        clock_error_s = server_time - time.time() if server_time else session.clock_error_s
        is_skewed = abs(clock_error_s - session.clock_error_s) > MAX_SKEW_S
        if is_skewed:
            session.clock_error_s = clock_error_s
        if is_skewed or error_code(response) in STALE_CREDENTIALS:
            is_new = await renewable.replace(call, was_sent)
        else:
            is_new = not was_sent(await renewable.get(call))
        return request if is_new or is_skewed else None

    async def describe(self, call: "StoreCall") -> dict[str, str]:
        access = await self._container(call)[1].get(call)
        return {"endpoint": access.endpoint, "identity": access.identity}

    def _container(self, call: "StoreCall") -> tuple[AzureSession, Renewable[AzureAccess]]:
        name = call.source.host
        if name not in self._containers:
            settings = self.settings_of(call.source)[1]
            assert isinstance(settings, AzureSettings)
            session = AzureSession(settings, name)
            self._containers[name] = session, Renewable(session.fetch)
        return self._containers[name]

    # Responses

    def error(self, response: HttpResponse) -> OSError:
        # The later lines of a message are the request's ID and the time.
        code, reason = error_code(response), _errors.xml_reason(response.body).partition("\n")[0]
        return _errors.status_failure(response, reason or code, ERRNO_OF_CODE.get(code))

    def version_of(self, response: HttpResponse) -> ObjectVersion:
        if response.headers.get(FOLDER_HEADER, "").lower() == "true":
            raise status_error(errno.EISDIR)
        return super().version_of(response)

    # Names

    async def head(self, call: "StoreCall", key: str) -> Stat | None:
        request = HttpRequest("HEAD", await self.object_url(call, key), self.read_headers)
        response = await call.send(request, accept=(404,))
        if response.status == 404:
            return None
        try:
            version = self.version_of(response)
        except IsADirectoryError:
            return FOLDER
        return version.stat()

    async def page_request(
        self, call: "StoreCall", prefix: str, token: str, limit: int
    ) -> HttpRequest:
        fields = {"restype": "container", "comp": "list", "delimiter": "/", "include": "metadata"}
        query = query_of({**fields, "prefix": prefix, "maxresults": limit, "marker": token})
        return HttpRequest("GET", f"{await self.object_url(call, '')}?{query}")

    def read_page(self, body: bytes) -> ListingPage:
        entries = []
        for tag, fields in xml_records(body, "EnumerationResults", ("Blob", "BlobPrefix")):
            key = fields.get("Name", "")
            key = unquote(key) if fields.get("Name@Encoded") == "true" else key
            # A listing keeps the case of a metadata's name, and some clients capitalize it.
            mark = fields.get("Metadata/hdi_isfolder") or fields.get("Metadata/Hdi_isfolder", "")
            if tag == "BlobPrefix" or mark.lower() == "true":
                entries.append(listed(key, is_dir=True))
            elif tag == "Blob":
                size = int(fields["Properties/Content-Length"])
                modified = parse_http_date(fields["Properties/Last-Modified"])
                entries.append(listed(key, size, (modified or 0) * 10**9))
        return ListingPage(entries, fields.get("NextMarker", ""))  # The last fields are the root's.

    async def put_marker(self, call: "StoreCall", key: str) -> None:
        # The marker has the folder's own name, so it must not replace a blob that has just come.
        headers = {"x-ms-blob-type": "BlockBlob", FOLDER_HEADER: "true", "If-None-Match": "*"}
        request = HttpRequest("PUT", await self.object_url(call, key), headers)
        response = await call.send(request, accept=(409, 412))
        if response.status >= 400 and await self.head(call, key) != FOLDER:
            raise self.error(response)
