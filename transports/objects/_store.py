"""`ObjectStore`, which a vendor's protocol implements.

A store builds requests and reads responses. It opens no connection, retries nothing and follows no
redirect: it gives each request to `StoreCall.send`, and the transport reads the objects.

Its coroutines run on the client's thread, which serves every request of the context. So they must
not block or compute for long. They give such work, and any slow import, to `StoreCall.blocking`.
Each takes a call, whose `source` is the object or the folder in question.
"""

import abc
import builtins
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from gpuio.transports import Capability, DirEntry, File, Soon, Source, Stat
from gpuio.transports.objects import _errors
from gpuio.transports.objects._messages import HttpRequest, HttpResponse
from gpuio.transports.objects._scheme import Scheme
from gpuio.transports.objects._versions import ObjectVersion, inflated_from, standard_version

if TYPE_CHECKING:
    from gpuio.transports.objects._call import StoreCall
    from gpuio.transports.objects._client import HttpClient

PROBE_BYTES = 64 << 10
"""A probe receives at most this much, which holds an error's reason or most files' headers."""


class ObjectStore(Scheme):
    """One context's access to a scheme. A subclass implements `locate` and `read_request`.

    It is made under the context's lock, so that must be quick.
    """

    version_headers: ClassVar[tuple[str, ...]] = ("etag", "last-modified", "content-encoding")
    """Every header that `version_of` may put in a fingerprint. A read that does not know its
    version yet demands that all of its responses agree in these."""

    # Requests and responses

    @abc.abstractmethod
    async def read_request(self, call: "StoreCall") -> HttpRequest:
        """Return the object's GET, unsigned. The transport adds ranges and conditions."""

    async def sign(self, call: "StoreCall", request: HttpRequest) -> HttpRequest:
        """Return the request with its credentials, in its headers or its query.

        This is called for each attempt, and after a redirect that stays on the request's origin.
        It is never called for another origin. A read uses the result for many ranges and for a
        minute or more, and adds `Range` to it, so the signature must not cover that header.
        """
        return request

    async def recover(
        self, call: "StoreCall", request: HttpRequest, response: HttpResponse
    ) -> HttpRequest | None:
        """Return an unsigned request to send at once in place of one that has failed, or None.

        This is the first to see a failure or a redirect from the request's origin. Use it to go to
        a bucket's real region, or to drop an expired token. A request gets three such chances.
        """
        return None

    def is_transient(self, response: HttpResponse) -> bool:
        """Return whether to back off and try again. This is asked of a plain request's 2xx too."""
        status = response.status
        return status in (408, 429) or (status >= 500 and status not in (501, 505, 507))

    def error(self, response: HttpResponse) -> OSError:
        """Return the error for a response that failed. `_errors.status_failure` makes one."""
        return _errors.status_failure(response, _errors.xml_reason(response.body))

    def version_of(self, response: HttpResponse) -> ObjectVersion:
        """Return the version that a 200 or a 206 is of. Only its head is given."""
        return standard_version(response)

    # Operations

    def open(self, client: "HttpClient", target: str, source: Source) -> Soon[File] | None:
        """As `Transport.open` with `Mode.READ`, and under the context's lock as that is.

        Return None to have the object opened by `_reader.open_object`, as it usually is.
        """
        return None

    async def resolve_versions(
        self, call: "StoreCall", sources: Sequence[Source]
    ) -> builtins.list[Source]:
        """As `Transport.resolve_versions`."""
        return list(sources)

    async def resolve_branch(self, call: "StoreCall") -> str:
        """As `Transport.resolve_branch`."""
        return call.source.full_text

    async def probe(self, call: "StoreCall", request: HttpRequest) -> HttpResponse:
        """Return a 200 or a 206 to a `read_request`, at little cost, for its head.

        This asks for the first byte, because a presigned link that allows GET refuses HEAD. For
        a load it asks for more, which saves the round trips for the file's header.
        """
        request = request.replace(max_response_bytes=PROBE_BYTES, may_truncate=True)
        start = {"Range": f"bytes=0-{PROBE_BYTES - 1 if call.is_for_header else 0}"}
        response = await call.send(request.with_headers(start), accept=(416,))
        # The object is empty. Azurite tells that by a 206 with no bytes.
        if response.status == 416 or response.headers.get("content-range", "").endswith("/0"):
            response = await call.send(request)
        if response.status not in (200, 206):
            raise self.error(response)
        stored = inflated_from(response)
        if stored and request.headers.get("Accept-Encoding") != stored:
            return await self.probe(call, request.with_headers({"Accept-Encoding": stored}))
        if stored:
            raise _errors.inflated_error(stored)
        return response

    async def stat(self, call: "StoreCall") -> Stat:
        """As `Transport.stat`. A store that has folders must override this."""
        version = self.version_of(await self.probe(call, await self.read_request(call)))
        return version.stat()

    async def scandir(self, call: "StoreCall") -> builtins.list[DirEntry]:
        """As `Transport.scandir`, for `Capability.SCAN`."""
        raise Capability.SCAN.refusal()

    async def list(self, call: "StoreCall") -> builtins.list[str]:
        """As `Transport.list`, for `Capability.LIST`."""
        return [entry.name for entry in await self.scandir(call)]

    async def remove(self, call: "StoreCall") -> None:
        """As `Transport.remove`, for `Capability.REMOVE`. See `StoreCall.make_uncancellable`."""
        raise Capability.REMOVE.refusal()

    async def mkdir(self, call: "StoreCall", parents: bool, exist_ok: bool) -> None:
        """As `Transport.mkdir`, for `Capability.FOLDERS`."""
        raise Capability.FOLDERS.refusal()

    async def rmdir(self, call: "StoreCall") -> None:
        """As `Transport.rmdir`, for `Capability.FOLDERS`."""
        raise Capability.FOLDERS.refusal()

    async def describe(self, call: "StoreCall") -> dict[str, str]:
        """Tell `gpuio doctor` the "identity", the "region" and the "endpoint" that are in use.

        The values are for a person to read, and hold no secret. Leave out what does not apply.
        """
        return {}

    def close(self) -> None:
        """Release what the store holds. The client has been closed. This may block."""
