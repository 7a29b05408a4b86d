"""Works out from a response which version of an object it is of."""

import calendar
import email.utils
import errno
import re
from collections.abc import Mapping
from typing import NamedTuple

from gpuio.transports import Stat
from gpuio.transports.objects._messages import HttpResponse

_CONTENT_RANGE = re.compile(r"bytes \d+-\d+/(\d{1,18})", re.ASCII | re.IGNORECASE)
_LENGTH = re.compile(r"\d{1,18}", re.ASCII)


class ObjectVersion(NamedTuple):
    """One version of an object, and how a read stays on it."""

    size: int
    mtime_ns: int
    """This is 0 if the server does not say."""
    fingerprint: Mapping[str, str]
    """Headers, in lower case, that each response must have before any of its bytes are used. An
    empty value stands for a header that it must not have."""
    conditions: Mapping[str, str]
    """Headers for each request, such as If-Match, by which the server refuses another version."""
    has_validator: bool = True
    """Whether any change would show. If not, all the bytes of a read come from one response."""

    def stat(self) -> Stat:
        return Stat(self.size, self.mtime_ns, False)


def standard_version(response: HttpResponse) -> ObjectVersion:
    """Return the version of a 200 or a 206, by the validators of RFC 9110."""
    headers, size = response.headers, _size_of(response)
    modified = parse_http_date(headers.get("last-modified", ""))
    mtime_ns = (modified or 0) * 10**9
    etag = headers.get("etag", "")
    fingerprint = {"etag": etag, "content-encoding": headers.get("content-encoding", "")}
    if etag and not etag.startswith("W/"):
        conditions = {"If-Match": etag} if etag.startswith('"') else {}
        return ObjectVersion(size, mtime_ns, fingerprint, conditions)

    # A weak ETag may stay the same while the bytes change. So may the time of the last change, but
    # only until that second is over.
    if modified is None or modified == parse_http_date(headers.get("date", "")):
        del fingerprint["etag"]
        return ObjectVersion(size, mtime_ns, fingerprint, {}, has_validator=False)
    fingerprint["last-modified"] = headers["last-modified"]
    return ObjectVersion(size, mtime_ns, fingerprint, {})


def inflated_from(response: HttpResponse) -> str | None:
    """Return the encoding that the object is stored with, if the server has undone that.

    Google's does so for a client that does not accept the encoding.
    """
    stored = response.headers.get("x-goog-stored-content-encoding", "identity")
    return None if stored == response.headers.get("content-encoding", "identity") else stored


def parse_http_date(text: str) -> int | None:
    """Return the seconds since the epoch of a date such as "Sun, 06 Nov 1994 08:49:37 GMT"."""
    try:
        return calendar.timegm(email.utils.parsedate_to_datetime(text).utctimetuple())
    except (ValueError, OverflowError):
        return None


def _size_of(response: HttpResponse) -> int:
    if response.status == 206:
        if found := _CONTENT_RANGE.fullmatch(response.headers.get("content-range", "")):
            return int(found[1])
    elif found := _LENGTH.fullmatch(response.headers.get("content-length", "")):
        return int(found[0])
    raise OSError(errno.ENOTSUP, "The server does not say how long the object is")
