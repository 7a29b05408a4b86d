"""Parses hf:// URIs, as huggingface_hub does. That is too slow to import within a call."""

import math
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from gpuio.transports import Capability, Source
from gpuio.transports.objects._scheme import Scheme

KINDS = ("models", "datasets", "spaces", "kernels")
COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

_URI = re.compile(
    r"(?P<name>[\w.-]+/[\w.-]+)"
    # These two kinds of revision keep their slashes. Any other writes them as %2F.
    r"(?:@(?P<revision>refs/(?:pr/\d+|convert/[\w.-]+)|[^/]+))?"
    r"(?:/(?P<path>.*))?",
    re.ASCII | re.DOTALL,
)


class HubRepository(NamedTuple):
    """A repository on the Hub."""

    kind: str
    """One of `KINDS`."""
    name: str
    """As in "org/name"."""

    def __str__(self) -> str:
        """Return its path on the Hub's site, which names every kind but models."""
        return self.name if self.kind == "models" else f"{self.kind}/{self.name}"


class HubAddress(NamedTuple):
    """What an hf:// URI names."""

    repository: HubRepository
    revision: str
    """A branch, a tag or a commit."""
    path: str
    """It is decoded, and has no slash at either end. That of the root is empty."""
    is_folder: bool
    """Whether the URI itself says so."""


class HubScheme(Scheme):
    """The Hub reads and lists. The files of a commit never change, so arrays need not check."""

    capabilities = frozenset({Capability.LIST, Capability.SCAN})
    version_check_s = math.inf
    has_branches = True

    def check(self, source: Source) -> None:
        address_of(source)

    def locate(self, source: Source) -> str:
        return "hf://"


def address_of(source: Source) -> HubAddress:
    """Parse a source, or raise ValueError. Its `version`, if set, replaces its revision."""
    text = source.full_text[len("hf://") :].partition("?")[0]
    kind, _, rest = text.partition("/")
    if kind == "buckets":
        raise ValueError(f"{source.text}: gpuio reads the Hub's repositories, and not its buckets")
    if f"{kind}s" in KINDS:
        raise ValueError(f"{source.text}: write it as hf://{kind}s/org/name")
    if kind not in KINDS:
        kind, rest = "models", text
    if not (found := _URI.fullmatch(rest)) or "--" in found["name"]:
        raise ValueError(
            f"{source.text}: write it as hf://org/name[@revision][/path], "
            "or as hf://datasets/org/name[@revision][/path]"
        )
    revision = _decoded(found["revision"] or "main")
    path = _decoded(found["path"] or "")
    is_folder, path = path.endswith("/") or not path, path.removesuffix("/")
    # Each of these becomes a part of a path in the cache, and of a URL.
    parts = "/".join(filter(None, (found["name"], revision, path))).split("/")
    if not {"", ".", ".."}.isdisjoint(parts):
        raise ValueError(f'{source.text}: no part of it can be empty, "." or ".."')
    repository = HubRepository(kind, found["name"])
    return HubAddress(repository, source.version or revision, path, is_folder)


def escaped(text: str, safe: str = "") -> str:
    """Return a revision or a path as it stands in a URL."""
    return quote(text, safe, errors="surrogateescape")


def _decoded(text: str) -> str:
    return unquote(text, errors="surrogateescape")
