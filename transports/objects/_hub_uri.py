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
    """The repositories of the Hugging Face Hub, for reading and listing. It needs the extra `hf`.

    | Source | Meaning |
    |---|---|
    | `hf://org/name` | The branch `main` of a model, as a folder |
    | `hf://org/name@v2/unet/model.safetensors` | A file at a branch, a tag or a commit |
    | `hf://org/name@refs/pr/3` | A pull request. `refs/convert/NAME` is written likewise |
    | `hf://org/name@feature%2Fx` | Any other revision with a slash in its name |
    | `hf://datasets/org/name/train.npy` | A data set. There are `models/`, `spaces/`, `kernels/` |

    - The token is `HF_TOKEN`, or that of `hf auth login`, and the endpoint is `HF_ENDPOINT`. A
      private repository is `FileNotFoundError`, as a missing one is. A gated one, or a refused
      token, is `PermissionError`. The Hub's buckets are not supported.
    - A load, a handle or an array stays on one commit, whose files never change. A load asks for
      its branch's commit anew. Every other call, and `Array.invalidate`, reuses an answer for 10 s.
      So name a commit if several calls or processes must agree. Every `mtime_ns` is 0.
    - A file in the Hub's cache (`HF_HUB_CACHE`, `HF_HOME`) is read as a local file. gpuio adds
      nothing to that cache.
    - With `HF_HUB_OFFLINE=1`, or with a warning if the Hub cannot be reached, only the cache is
      used. A branch then has the commit of its last download, and a listing has only what is
      cached.
    """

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
