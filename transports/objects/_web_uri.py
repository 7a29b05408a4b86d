"""Checks and takes apart the sources of http:// and https://."""

import re

from gpuio.transports import Source
from gpuio.transports.objects._scheme import Scheme
from gpuio.transports.objects._urls import origin_of

_USER = re.compile(r"([^/?#]*)@")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


class WebScheme(Scheme):
    """What a web server has at an `http://` or `https://` URL, for reading.

    The URL is sent as given, with its query and escapes. So a presigned link works, even one that
    allows only GET, and the query holds no options of gpuio's. The fragment is dropped. A user and
    a password are sent as Basic credentials.

    - A web server has no listing, so `load` takes a file, a list of files, or an index of shards.
      The index's query and user go to its shards too, so give links that are signed one by one as a
      list.
    - A version is told by a strong ETag, or else by `Last-Modified`. Without either, only a read by
      name from one response works, and the rest is `ENOTSUP`. An ETag that misses a change, as
      nginx's does within one second, cannot protect a read.
    - A server that ignores `Range`, as `python -m http.server` does, sends the object from its
      start for each read and each batch of a load. The route's path is then `sequential`.
    """

    def check(self, source: Source) -> None:
        # The messages do not repeat the URL, since nobody can tell where a malformed one's secrets
        # are.
        if _CONTROL.search(source.full_text):
            raise ValueError("a URL cannot hold a control character, such as a line's end")
        if not _has_origin(source.full_text):
            raise ValueError(
                f"an {source.scheme}:// URL takes a host, and may take a port from 1 to 65535, "
                f"as in {source.scheme}://example.org:8080/path"
            )

    def locate(self, source: Source) -> str:
        return origin_of(source.full_text)


def _has_origin(url: str) -> bool:
    try:
        return " " not in origin_of(url)
    except ValueError:  # Its message may hold a part of a password, so it must not be chained.
        return False


def split_user(source: Source) -> tuple[str, str]:
    """Return the URL without its user and password, and those."""
    text = source.full_text
    found = _USER.match(text, len(source.scheme) + len("://"))
    return (text[: found.start()] + text[found.end() :], found[1]) if found else (text, "")
