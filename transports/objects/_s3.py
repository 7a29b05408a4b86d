"""The store of s3://, for Amazon S3 and whatever is compatible with it."""

import errno
import math
import re
import time
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote_plus

from gpuio._base.store_settings import S3Settings
from gpuio._runtime import gil, lazy_import
from gpuio.transports import Host, Stat
from gpuio.transports.objects import _errors
from gpuio.transports.objects._bucket_store import BucketStore, error_code, query_of
from gpuio.transports.objects._bucket_uri import S3Scheme
from gpuio.transports.objects._credentials import Renewable, vendor_module
from gpuio.transports.objects._listing import ListingPage, listed, whole_seconds_ns, xml_records
from gpuio.transports.objects._messages import HttpRequest, HttpResponse
from gpuio.transports.objects._versions import parse_http_date

if TYPE_CHECKING:
    from gpuio.transports.objects._call import StoreCall
    from gpuio.transports.objects._s3_session import BucketAddress, S3Identity, S3Session

STALE_CREDENTIALS = (
    *("ExpiredToken", "InvalidToken", "TokenRefreshRequired"),
    *("InvalidAccessKeyId", "InvalidTokenId"),
)
WRONG_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
TRANSIENT = ("RequestTimeout", "OperationAborted", "ConditionalRequestConflict", "SlowDown")
ERRNO_OF_CODE = {
    **dict.fromkeys(STALE_CREDENTIALS, errno.EACCES),
    "EntityTooLarge": errno.EFBIG,
    "KeyTooLongError": errno.ENAMETOOLONG,
    "RequestTimeout": errno.ETIMEDOUT,
}
"""These errors come with the status 400, which would be EINVAL."""
EMPTY_MD5 = "1B2M2Y8AsgTpgAmY7PhCfg=="

_REGION = re.compile(r"[A-Za-z0-9][A-Za-z0-9-]{0,62}")
_REGION_IN_ERROR = re.compile(rb"<Region>([\w-]+)</Region>")


class S3Account:
    """The session and the credentials of one `S3Settings`, which many buckets may share."""

    def __init__(self, settings: S3Settings) -> None:
        self.settings = settings
        self._session: S3Session | None = None
        self.identity: Renewable[S3Identity] = Renewable(
            lambda was_refused: self.session.fetch_identity(was_refused)
        )

    @property
    def session(self) -> "S3Session":
        """The first use blocks. If two threads both make a session, either one will do."""
        if not self._session:
            vendor_module("botocore.session", "s3")
            self._session = _session_module().S3Session(self.settings)
        assert self._session
        return self._session


class S3Bucket:
    """What a context has learnt of one bucket."""

    def __init__(self, account: S3Account, name: str) -> None:
        self.account, self.name = account, name
        self.clock_error_s = 0.0
        """How far the server's clock is ahead, once it has complained of that."""
        self.addresses: list[BucketAddress] = []
        """Each that it has had, with the latest first."""
        self._by_region: dict[str | None, Renewable[BucketAddress]] = {}

    async def address(self, call: "StoreCall") -> "BucketAddress":
        if not self.addresses:
            configured = await self._address_in(call, None)
            self.addresses = self.addresses or [configured]
        return self.addresses[0]

    async def move(self, call: "StoreCall", region: str) -> "BucketAddress":
        """Use the address in this region from now on, and return it."""
        new = await self._address_in(call, region)
        self.addresses = [new, *(old for old in self.addresses if old != new)]
        return new

    def address_used(self, url: str) -> "BucketAddress":
        """Return the address that a URL was made from. A request may be older than a move."""
        used = (each for each in self.addresses if url.startswith((f"{each.url}/", f"{each.url}?")))
        return next(used, self.addresses[0])

    async def _address_in(self, call: "StoreCall", region: str | None) -> "BucketAddress":
        if region not in self._by_region:
            account, name = self.account, self.name
            self._by_region[region] = Renewable(
                lambda _: (account.session.address_of(name, region), math.inf)
            )
        return await self._by_region[region].get(call)


class S3Store(S3Scheme, BucketStore):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._accounts: dict[str, S3Account] = {}
        self._buckets: dict[str, S3Bucket] = {}

    # Addresses and credentials

    async def object_url(self, call: "StoreCall", key: str) -> str:
        return f"{(await self._bucket(call).address(call)).url}/{quote(key)}"

    async def sign(self, call: "StoreCall", request: HttpRequest) -> HttpRequest:
        bucket = self._bucket(call)
        address, settings = bucket.address_used(request.url), bucket.account.settings
        if address.ca_bundle:
            request = request.replace(ca_bundle=address.ca_bundle)
        if settings.anonymous:
            return request
        if settings.requester_pays:
            request = request.with_headers({"x-amz-request-payer": "requester"})
        identity = await bucket.account.identity.get(call)
        return identity.sign(request, address.region, time.time() + bucket.clock_error_s)

    async def amend(
        self, call: "StoreCall", request: HttpRequest, response: HttpResponse
    ) -> HttpRequest | None:
        bucket, code, sent = self._bucket(call), error_code(response), response.request
        if response.status in (301, 302, 307) or code in WRONG_REGION:
            return await self._follow_region(call, request, response)
        if "Authorization" not in sent.headers:
            return None
        server_time = parse_http_date(response.headers.get("date", ""))
        if code == "RequestTimeTooSkewed" and server_time:
            bucket.clock_error_s = server_time - time.time()
            return request
        if code in STALE_CREDENTIALS:
            is_new = await bucket.account.identity.replace(call, lambda old: old.has_signed(sent))
            return request if is_new else None
        return None

    async def describe(self, call: "StoreCall") -> dict[str, str]:
        bucket = self._bucket(call)
        address, identity = await bucket.address(call), "anonymous"
        if not bucket.account.settings.anonymous:
            identity = f"keys from {(await bucket.account.identity.get(call)).origin}"
        return {"endpoint": address.url, "region": address.region, "identity": identity}

    def _bucket(self, call: "StoreCall") -> S3Bucket:
        name = call.source.host
        if name not in self._buckets:
            scope, settings = self.settings_of(call.source)
            assert isinstance(settings, S3Settings)
            account = self._accounts.setdefault(scope, S3Account(settings))
            self._buckets[name] = S3Bucket(account, name)
        return self._buckets[name]

    async def _follow_region(
        self, call: "StoreCall", request: HttpRequest, response: HttpResponse
    ) -> HttpRequest | None:
        """Return the request for the bucket's real region, unless it went there already."""
        bucket = self._bucket(call)
        old, region = bucket.address_used(request.url), _region_named(response)
        if not region and error_code(response).endswith(("Redirect", "ConstraintException")):
            asked = HttpRequest("HEAD", f"{old.url}/")
            region = _region_named(await call.send(asked, accept=range(300, 500)))
        if not region:
            return None
        new, rest = await bucket.move(call, region), request.url.removeprefix(old.url)
        signed_for = _session_module().region_signed(response.request) or new.region
        is_same = (new.url, new.region) == (old.url, signed_for)
        return None if is_same else request.replace(url=new.url + rest)

    # Errors

    def is_transient(self, response: HttpResponse) -> bool:
        is_named = response.status >= 400 and error_code(response) in TRANSIENT
        return is_named or super().is_transient(response)

    def error(self, response: HttpResponse) -> OSError:
        code = ERRNO_OF_CODE.get(error_code(response))
        return _errors.status_failure(response, _errors.xml_reason(response.body), code)

    # Names

    async def head(self, call: "StoreCall", key: str) -> Stat | None:
        request = HttpRequest("HEAD", await self.object_url(call, key), self.read_headers)
        response = await call.send(request, accept=(400, 403, 404))
        if response.status in (400, 403):  # Only the answer to a GET has a body that says why.
            # The query keeps `recover` from taking this for a read.
            request = request.replace(method="GET", url=f"{request.url}?x-id=GetObject")
            try:
                response = await self.probe(call, request)
            except FileNotFoundError:
                return None
        if response.status == 404:
            return None
        version = self.version_of(response)
        return version.stat()

    async def page_request(
        self, call: "StoreCall", prefix: str, token: str, limit: int
    ) -> HttpRequest:
        fields = {"list-type": 2, "delimiter": "/", "encoding-type": "url", "max-keys": limit}
        query = query_of({**fields, "prefix": prefix, "continuation-token": token})
        return HttpRequest("GET", f"{await self.object_url(call, '')}?{query}")

    def read_page(self, body: bytes) -> ListingPage:
        entries = []
        for tag, fields in xml_records(body, "ListBucketResult", ("Contents", "CommonPrefixes")):
            if tag == "CommonPrefixes":
                entries.append(listed(fields["Prefix"], is_dir=True))
            elif tag == "Contents":
                mtime_ns = whole_seconds_ns(fields["LastModified"])
                entries.append(listed(fields["Key"], int(fields["Size"]), mtime_ns))
        if fields.get("EncodingType") == "url":  # The last fields are the root's.
            for index, entry in gil.paced(enumerate(entries)):
                entries[index] = listed(unquote_plus(entry.name), *entry[1:])
        is_truncated = fields.get("IsTruncated") == "true"
        token = fields.get("NextContinuationToken", "") if is_truncated else ""
        if is_truncated and not token:
            raise OSError(errno.ENOTSUP, "The server does not support ListObjectsV2")
        return ListingPage(entries, token)

    async def put_marker(self, call: "StoreCall", key: str) -> None:
        # A bucket with Object Lock takes no object without a checksum.
        url = await self.object_url(call, f"{key}/")
        await call.send(HttpRequest("PUT", url, {"Content-MD5": EMPTY_MD5}))


def _region_named(response: HttpResponse) -> str:
    """Return the region that a response says its bucket is in, or ""."""
    found = _REGION_IN_ERROR.search(response.body)
    region = response.headers.get("x-amz-bucket-region") or (found[1].decode() if found else "")
    return region if _REGION.fullmatch(region) else ""


def _session_module() -> Any:
    return lazy_import.module("gpuio.transports.objects._s3_session")
