"""The transport of every scheme that is served over HTTP. It passes each call to a store.

Importing the client would hold up the event loop of the first request. So this file imports little,
and `locate`, which every request calls first, waits while a thread imports the rest.

A context has one transport for each scheme, and they share a client. The registry makes the first,
which has no store, and `for_source` makes the others.
"""

import builtins
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from gpuio._base.masking import MASK
from gpuio._base.source import WEB_SCHEMES
from gpuio._runtime import lazy_import
from gpuio._runtime.background_import import BackgroundImport
from gpuio._runtime.reserved_thread import ReservedThread
from gpuio.transports import Capability, DirEntry, File, Host, Mode, Soon, Source, Stat, Transport
from gpuio.transports.objects._scheme import Scheme

if TYPE_CHECKING:
    from gpuio.transports.objects._call import StoreCall
    from gpuio.transports.objects._client import HttpClient
    from gpuio.transports.objects._store import ObjectStore
    from gpuio.transports.objects._writer import Uploader

T = TypeVar("T")

STORES = {
    "az": ("_bucket_uri:AzureScheme", "_azure:AzureStore"),
    "gs": ("_bucket_uri:GoogleScheme", "_google:GoogleStore"),
    "hf": ("_hub_uri:HubScheme", "_hub:HubStore"),
    "http": ("_web_uri:WebScheme", "_web:WebStore"),
    "https": ("_web_uri:WebScheme", "_web:WebStore"),
    "s3": ("_bucket_uri:S3Scheme", "_s3:S3Store"),
}
"""Each scheme's `Scheme` and its store, in this package. The first is imported within the call that
first needs it. The module of the second must be named in `CLIENT_IMPORT`."""

WRITING = {Capability.REPLACE, Capability.DURABLE}
IDLE_THREAD_WAIT_S = 1.0

CLIENT_IMPORT = BackgroundImport(
    *("calendar", "glob", "html", "random"),
    *("email.errors", "email.encoders", "email.charset", "email.utils"),
    *(
        f"{__package__}.{name}"
        for name in (
            *("_urls", "_messages", "_errors", "_versions", "_store", "_http", "_libcurl"),
            *("_environment", "_tuner", "_lanes", "_client", "_attempts", "_call", "_reader"),
            *("_web_uri", "_web", "_local_copy", "_hub_uri", "_hub_cache", "_hub_errors"),
            *("_hub_settings", "_hub", "_part_layout", "_parts", "_upload_call"),
            *("_upload_protocols", "_upload", "_listing", "_bucket_uri", "_bucket_store"),
            *("_unfinished_uploads", "_write_order", "_writer", "_credentials", "_s3"),
            *("_google_session", "_google", "_azure_session", "_azure"),
        )
    ),
)


class ObjectTransport(Transport):
    """Buckets, web URLs and the Hub are all read over HTTP, by one client for each context.

    They need libcurl: the one that `GPUIO_LIBCURL` names, or the system's, or else the one
    that comes with pycurl, which is installed with gpuio.

    A read is cut into ranges, which go over as many connections as the link rewards. All the ranges
    of a request, a handle or an array come from one version of the object. Once that is replaced or
    removed, they fail with `ESTALE`. `Array.invalidate` moves an array to the new version, and with
    `check_changes` an array that only hits its cache asks once in 10 s. A worker process that is
    given an array opens the object again, and takes the version that it has by then. An object that
    is stored with gzip gives its stored bytes.

    | Cause | Result |
    |---|---|
    | No such object or bucket | `FileNotFoundError` |
    | No credentials, a 401 or 403, or a token that cannot be renewed | `PermissionError` |
    | A 429 or 5xx, or a reset | Up to ten attempts. Lasting throttling is `EBUSY` |
    | A stall | Up to three attempts |
    | A wrong clock | It is corrected by the store's own time |
    | A missing extra, or no libcurl | `UnavailableError` |
    | An S3 directory bucket | `ENOTSUP` |

    Attempts back off, follow `Retry-After`, and end with the deadline. S3 answers 403 for a missing
    object if the identity may not list the bucket.

    Proxies follow `https_proxy`, `http_proxy`, `all_proxy` and `no_proxy`. One that refuses a
    tunnel by 403 or 407 gives `PermissionError` at once. A redirect from https to http is refused.
    Certificates are always verified, by the first of these that applies.

    | Set | Authorities that are trusted |
    |---|---|
    | `REQUESTS_CA_BUNDLE`, or else `CURL_CA_BUNDLE` | Only those of that file or folder |
    | `SSL_CERT_FILE` | Only those of that file, and of `SSL_CERT_DIR` if it is set |
    | `SSL_CERT_DIR` alone | Those of that folder, and of the system's bundle, as in OpenSSL |
    | None | The system's bundle, and on Debian and Ubuntu `/etc/ssl/certs` |

    A folder is tried before a bundle, whose parsing can delay a context's first large read by 0.3
    s.
    """

    _scheme: Scheme
    _store_path: str

    def __init__(self, host: Host, first: "ObjectTransport | None" = None) -> None:
        super().__init__(host)
        self._first = first
        self._thread: ReservedThread = first._thread if first else ReservedThread("gpuio-objects")
        self._by_scheme: dict[str, ObjectTransport] = {}
        self._client: HttpClient | None = None
        self._store: ObjectStore | None = None
        self._uploader: Uploader | None = None

    @property
    def client(self) -> "HttpClient":
        """The context's client. Use it only under the context's lock, and after `locate`."""
        if self._first:
            return self._first.client
        if not self._client:
            from gpuio.transports.objects._client import HttpClient

            self._client = HttpClient(self.host, self._thread)
        return self._client

    @property
    def store(self) -> "ObjectStore":
        """The scheme's store. Its first use must be under the context's lock, after `locate`."""
        if not self._store:
            self._store = lazy_import.attribute(f"{__package__}.{self._store_path}")(self.host)
        assert self._store
        return self._store

    @property
    def uploader(self) -> "Uploader":
        """The uploader of a store that takes writes. Use it as `client` is used."""
        if not self._uploader:
            from gpuio.transports.objects._writer import Uploader

            self._uploader = Uploader(self.client, self.store)
        return self._uploader

    def for_source(self, source: Source) -> Transport:
        if source.scheme not in self._by_scheme:
            transport = ObjectTransport(self.host, self)
            path, transport._store_path = STORES[source.scheme]
            scheme = transport._scheme = lazy_import.attribute(f"{__package__}.{path}")(self.host)
            capabilities = scheme.capabilities | {Capability.GPU}
            capabilities |= WRITING if scheme.upload_protocol else set()
            # These are a class's in other transports, where they are the same for every scheme.
            vars(transport).update(capabilities=capabilities, options=scheme.options)
            transport.version_check_s = scheme.version_check_s
            transport.has_branches = scheme.has_branches
            self._by_scheme.setdefault(source.scheme, transport)
        return self._by_scheme[source.scheme]

    def check(self, source: Source) -> None:
        # A store's own check might quote the host, which would then hold the password.
        has_user = source.text.startswith(MASK, len(f"{source.scheme}://"))
        if has_user and source.scheme not in WEB_SCHEMES:
            raise ValueError(f"{source.text}: {source.scheme}:// takes no user or password")
        self._scheme.check(source)

    def locate(self, source: Source) -> Soon[str]:
        target = self._scheme.locate(source)
        return target if CLIENT_IMPORT.is_done else CLIENT_IMPORT.then(target)

    def open(self, target: str, source: Source, mode: Mode, size: int) -> Soon[File]:
        if mode is Mode.REPLACE:
            return self.uploader.open(target, source, size)
        from gpuio.transports.objects._reader import open_object

        client, store = self.client, self.store
        return store.open(client, target, source) or open_object(client, store, target, source)

    def resolve_versions(self, target: str, sources: Sequence[Source]) -> Soon[list[Source]]:
        return self._call(sources[0], lambda call: self.store.resolve_versions(call, sources))

    def resolve_branch(self, target: str, source: Source) -> Soon[str]:
        return self._call(source, self.store.resolve_branch)

    def discard_unfinished(
        self, target: str, folder: Source, is_leftover: Callable[[str], bool]
    ) -> Soon[None]:
        if not self._scheme.upload_protocol:
            return None
        return self.uploader.discard_unfinished(target, folder, is_leftover)

    def describe(self, source: Source) -> Soon[dict[str, str]]:
        """Return what `ObjectStore.describe` does. Call it as `stat` is called."""
        return self._call(source, self.store.describe)

    def stat(self, target: str, source: Source) -> Soon[Stat]:
        return self._call(source, self.store.stat)

    def list(self, target: str, source: Source) -> Soon[list[str]]:
        return self._call(source, self.store.list)

    def scandir(self, target: str, source: Source) -> Soon[builtins.list[DirEntry]]:
        return self._call(source, self.store.scandir)

    def remove(self, target: str, source: Source) -> Soon[None]:
        return self._call(source, self.store.remove)

    def mkdir(self, target: str, source: Source, parents: bool, exist_ok: bool) -> Soon[None]:
        return self._call(source, lambda call: self.store.mkdir(call, parents, exist_ok))

    def rmdir(self, target: str, source: Source) -> Soon[None]:
        return self._call(source, self.store.rmdir)

    def close(self) -> None:
        CLIENT_IMPORT.join()
        if self._client:
            self._client.close()
        else:
            self._thread.join(IDLE_THREAD_WAIT_S)
        for transport in self._by_scheme.values():
            if transport._uploader:
                transport._uploader.close()
            if transport._store:
                transport._store.close()

    def _call(self, source: Source, work: Callable[["StoreCall"], Awaitable[T]]) -> Soon[T]:
        from gpuio.transports.objects._call import start_call

        return start_call(self.client, self.store, source, work)
