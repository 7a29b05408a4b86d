"""The one parser of paths and URIs."""

import os
import posixpath
import re
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote_to_bytes, urlencode

from gpuio._base.errors import UnavailableError
from gpuio._base.masking import SecretText, masked

SourceLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Sources = SourceLike | list[Any] | tuple[SourceLike, ...]
"""One source, or several. A `list[SourceLike]` would not accept a `list[str]`."""

_URI = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/?]*)([^?]*)\??(.*)", re.DOTALL)
FLAG_VALUES = {"true": True, "1": True, "false": False, "0": False}
WEB_SCHEMES = ("http", "https")
"""The query of such a URL is the server's, and holds no options."""
_VERBATIM_SCHEMES = (*WEB_SCHEMES, "hf")
"""Such a URI says more than its decoded path does: "a%2Fb" is not "a/b"."""


class Root(NamedTuple):
    """A folder that a server exports."""

    path: str
    """It has no symlink in it, and no slash at its end."""
    lets_links_out: bool
    """Whether a symlink in the folder may lead out of it."""


class Source(NamedTuple):
    """A parsed path or URI."""

    text: str
    """The source as the user gave it, but with any secret masked. Use it in every message."""
    scheme: str
    """The URI's scheme. It is "file" for a plain path."""
    host: str
    """The URI's host, with its port if it has one. It is empty for a plain path."""
    path: str
    """The path, percent-decoded and absolute."""
    options: Mapping[str, str]
    """The options in the URI's query, by name."""
    root: Root | None = None
    """If given, `path` starts with it and holds no "..", and must not lead out of it."""
    gpu: int | UnavailableError | None = None
    """The GPU that was current at the call, or why there was none. It is set only if the transport
    `needs_current_gpu`."""
    unmasked: SecretText | None = None
    """The source as the user gave it, if `text` hides a part of that."""
    version: str | None = None
    """The version to which `Transport.resolve_versions` has fixed it, such as a commit."""

    def __repr__(self) -> str:
        return f"<Source {self.text!r}>"

    @property
    def full_text(self) -> str:
        """The source as the user gave it, secrets and all. Never put it in a message."""
        return self.unmasked or self.text

    @property
    def key(self) -> Hashable:
        """What is the same for each mention of a source. For a plain path, it is that path."""
        if self.is_plain:
            return self.path
        if self.scheme in _VERBATIM_SCHEMES:
            return (self.full_text,)
        return self.scheme, self.host, self.path, *sorted(self.options.items())

    @property
    def is_uri(self) -> bool:
        """Whether the user gave a URI, and not a plain path."""
        return self.text.lower().startswith(f"{self.scheme}://")

    @property
    def is_plain(self) -> bool:
        """Whether it is a path, or a file:// URI that says no more than its path does."""
        return self.scheme == "file" and bool(self.path) and not self.options and not self.root

    def flag(self, name: str, default: bool) -> bool:
        """Return the value of an option that is true or false."""
        value = self.options.get(name)
        if value is None:
            return default
        if value.lower() not in FLAG_VALUES:
            raise ValueError(f"{self.text}: {name} must be true or false, not {value!r}")
        return FLAG_VALUES[value.lower()]


def _with_text(source: Source, text: str) -> Source:
    shown = masked(text)
    return source._replace(text=shown, unmasked=None if shown == text else SecretText(text))


def parse(given: SourceLike, cwd: str | None = None) -> Source:
    """Parse a source. A relative path starts from `cwd`, or else from the current folder."""
    try:
        text = os.fsdecode(given)
    except TypeError:
        raise TypeError(f"a source is a path or a URI, not {type(given).__name__}") from None
    if not text.isascii() and (problem := _why_not_encodable(text)):
        raise ValueError(f"{masked(text)!r}: {problem}")

    uri, pairs = _URI.fullmatch(text) if isinstance(given, str) else None, []
    if uri:
        scheme, host, quoted, query = uri[1].lower(), *uri.group(2, 3, 4)
        if scheme in WEB_SCHEMES:
            quoted = "" if "#" in host else quoted.partition("#")[0]
            host = host.partition("#")[0].rpartition("@")[2]
        else:
            pairs = parse_qsl(query, keep_blank_values=True)
        path = os.fsdecode(unquote_to_bytes(os.fsencode(quoted)))
        source = Source(text, scheme, host, path, dict(pairs))
    else:
        # `abspath` would be wrong here, since it removes "link/.." without following the link.
        path = text if not text or text[0] == "/" else os.path.join(cwd or os.getcwd(), text)
        source = Source(text, "file", "", path, {})
    if "?" in text or "@" in text or "#" in text:
        source = _with_text(source, text)
    if len(source.options) < len(pairs):
        raise ValueError(f"{source.text}: an option is given twice")
    if "\0" in source.path and source.scheme not in WEB_SCHEMES:
        raise ValueError(f"{source.text!r}: a path cannot hold a null byte")
    return source


def _why_not_encodable(text: str) -> str | None:
    """This raises nothing, because the codec's error holds the whole text, and would be chained."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError as error:
        return f"a name in {error.encoding} cannot hold {text[error.start]!r}"
    return None


def simple_path(given: SourceLike, cwd: str | None) -> str | None:
    """Return `parse(given, cwd).path` for a path in ASCII, or None if it takes `parse` to tell."""
    text = os.fspath(given) if type(given) is not str and isinstance(given, os.PathLike) else given
    if type(text) is not str or not text.isascii() or "\0" in text:
        return None
    if "?" in text or ":/" in text:  # It is a URI, or may have to be masked.
        return None
    if text[:1] == "/":
        return text
    return os.path.join(cwd, text) if cwd and text else None


def uri_of(source: Source) -> str:
    """Return text that `parse` turns into the same scheme, host, path and options."""
    if source.scheme in _VERBATIM_SCHEMES:
        return source.full_text
    query = f"?{urlencode(source.options)}" if source.options else ""
    return f"{source.scheme}://{source.host}{quote(os.fsencode(source.path))}{query}"


def file_in(folder: Source, name: str) -> Source:
    """Return the source of a file in a folder, with the same query. The name is never parsed."""
    file = folder._replace(path=posixpath.join(folder.path or "/", name))
    if not folder.is_uri:
        return _with_text(file, posixpath.join(folder.full_text, name))
    base, query = _split_query(folder)
    escaped = quote(name, errors="surrogateescape")
    return _with_text(file, f"{base.removesuffix('/')}/{escaped}{query}")


def folder_of(file: Source) -> Source:
    """Return a file's folder. Links are not resolved: a Hugging Face cache's blobs are unnamed."""
    base, query = _split_query(file) if file.is_uri else (file.full_text, "")
    start = base[: base.rfind("/") + 1] or "./"
    folder = file._replace(path=posixpath.dirname(file.path))
    # A URL that ends with its host is in the root, and not in "https://".
    return _with_text(folder, (base if file.is_uri and not file.path else start) + query)


def _split_query(uri: Source) -> tuple[str, str]:
    """Return what comes before the query, and the query with its "?". Drop any fragment."""
    text = uri.full_text.partition("#")[0] if uri.scheme in WEB_SCHEMES else uri.full_text
    base, separator, query = text.partition("?")
    return base, separator + query
