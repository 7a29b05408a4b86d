"""Finds and aborts the multipart uploads that a killed process has left on S3 or on Google."""

import errno
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import unquote_plus

from gpuio.transports.objects._bucket_store import BucketStore, prefix_of, query_of
from gpuio.transports.objects._bucket_uri import key_of
from gpuio.transports.objects._call import StoreCall
from gpuio.transports.objects._listing import parse_answer, xml_records
from gpuio.transports.objects._messages import HttpRequest


class _UploadId(NamedTuple):
    key: str
    upload: str


async def abort_unfinished(
    store: BucketStore, call: StoreCall, is_leftover: Callable[[str], bool]
) -> None:
    """Abort each upload in the call's folder whose name `is_leftover` accepts just before."""
    prefix = prefix_of(key_of(call.source))
    after: _UploadId | None = _UploadId("", "")
    seen = set()
    while after:
        if after in seen:
            raise OSError(errno.EPROTO, "The server's listing repeats a page")
        seen.add(after)
        fields = {"prefix": prefix, "key-marker": after.key, "upload-id-marker": after.upload}
        query = query_of({**fields, "delimiter": "/", "encoding-type": "url"})
        url = f"{await store.object_url(call, '')}?uploads=&{query}"
        response = await call.send(HttpRequest("GET", url))
        uploads, after = await call.blocking(parse_answer, _read_page, response.body)
        for key, upload in uploads:
            name = key.removeprefix(prefix)
            url = f"{await store.object_url(call, key)}?{query_of({'uploadId': upload})}"
            if key.startswith(prefix) and name and "/" not in name and is_leftover(name):
                await call.send(HttpRequest("DELETE", url), accept=(404,))


def _read_page(body: bytes) -> tuple[list[_UploadId], _UploadId | None]:
    """Return a page's uploads, and the one that the next page follows, if there is a next page."""
    *records, (_, page) = xml_records(body, "ListMultipartUploadsResult", ("Upload",))
    decode = unquote_plus if page.get("EncodingType") == "url" else str
    # Without an ID, the request to abort an upload would be one to delete the object.
    uploads = [
        _UploadId(decode(fields["Key"]), fields["UploadId"])
        for _, fields in records
        if fields.get("UploadId")
    ]
    if page.get("IsTruncated") != "true":
        return uploads, None
    return uploads, _UploadId(decode(page["NextKeyMarker"]), page.get("NextUploadIdMarker", ""))
