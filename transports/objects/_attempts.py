"""Retries, backoff and redirects, for reads, metadata and uploads alike."""

import asyncio
import errno
import random
import re
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple
from urllib.parse import urljoin

from gpuio.device import status_error
from gpuio.transports.objects import _errors
from gpuio.transports.objects._environment import NetworkSettings
from gpuio.transports.objects._lanes import JobReport, OriginLane
from gpuio.transports.objects._messages import HttpRequest, HttpResponse
from gpuio.transports.objects._urls import as_sent, origin_of
from gpuio.transports.objects._versions import parse_http_date

MAX_FAILURES = 10
"""A request is given up after this many failures in a row, which takes about half a minute."""
MAX_UNREACHED = 4
"""A server that has never been reached gets fewer attempts, since its address may be wrong."""
MAX_SILENCES = 3
MAX_REDIRECTS = 10
MAX_RECOVERIES = 3
FIRST_BACKOFF_S, MAX_BACKOFF_S = 0.1, 10.0
MAX_RETRY_AFTER_S = 300.0
"""A request fails at once if the server asks it to wait for longer than this."""
SIGNATURE_REUSE_S = 60.0
"""A signature is used again for this long. A refusal of an older one may only mean it expired."""

REDIRECTS = (301, 302, 303, 307, 308)
CREDENTIALS = ("authorization", "cookie", "host")
"""These never go to another origin, even if a store has put them in an unsigned request."""

_SPENT_QUOTA = re.compile(r";\s*r=0\s*;\s*t=(\d+)", re.ASCII)
"""A header `RateLimit` that leaves no requests for `t` seconds. The Hugging Face Hub sends it."""
_jitter = random.SystemRandom()  # A seeded generator would make many processes retry together.


class StoreHooks(NamedTuple):
    """The methods of these names of an `ObjectStore`, with its call bound."""

    sign: Callable[[HttpRequest], Awaitable[HttpRequest]]
    recover: Callable[[HttpRequest, HttpResponse], Awaitable[HttpRequest | None]]
    is_transient: Callable[[HttpResponse], bool]
    error: Callable[[HttpResponse], OSError]


class Attempts:
    """The state of one request across its redirects and retries.

    Send what `next_request` returns. If that fails, call `after_failure` or `after_response`. Each
    returns when it is time for the next attempt, or raises the error that ends the request.
    """

    def __init__(
        self,
        store: StoreHooks,
        settings: NetworkSettings,
        deadline: float,
        request: HttpRequest,
        location: str | None,
    ) -> None:
        self.request = request
        self.url = location or request.url
        self.redirects: tuple[HttpResponse, ...] = ()
        self.signed: HttpRequest | None = None
        """What the next attempt sends. The caller may set it and `signed_at`, to reuse one."""
        self.signed_at = 0.0
        self.has_reached_server = False
        self._store, self._settings, self._deadline = store, settings, deadline
        self._untrusted_origins: set[str] = set()
        self.note_progress()

    def note_progress(self) -> None:
        """Forget the failures so far, because some bytes have arrived since."""
        self._failures = self._silences = self._recoveries = 0

    def change_request(self, request: HttpRequest) -> None:
        """Send other headers from now on, to the same place."""
        self.request, self.signed = request, None

    async def next_request(self) -> HttpRequest:
        if self.signed is None:
            request = self.request.replace(url=self.url)
            self.signed_at = time.monotonic()
            if self._is_at_store():
                self.signed = await self._store.sign(request)
            else:
                kept = {k: v for k, v in request.headers.items() if k.lower() not in CREDENTIALS}
                self.signed = request.replace(headers=kept)
        return self.signed

    async def after_failure(self, report: JobReport, sent: HttpRequest) -> None:
        """Handle a job that ended without a whole response."""
        if report.status:
            raise status_error(report.status)
        if 300 <= report.tunnel_status < 500 and report.tunnel_status not in (408, 429):
            raise _errors.tunnel_refusal(report.tunnel_status, sent)
        code, origin = report.curl_code, origin_of(sent.url)
        is_untrusted = code in (_errors.NOT_TRUSTED, _errors.BAD_AUTHORITIES)
        if is_untrusted and origin not in self._untrusted_origins:
            self._untrusted_origins.add(origin)
            if self._settings.use_bundle(sent):
                return
        error = _errors.curl_failure(code, report.os_errno, report.message, sent)
        self._silences += code == _errors.TIMED_OUT
        if code in _errors.NOT_REACHED:
            may_retry = self.has_reached_server or self._failures + 1 < MAX_UNREACHED
        elif code == _errors.TIMED_OUT:
            may_retry = self._silences < MAX_SILENCES
        else:
            may_retry = code in _errors.CONNECTION_LOST
        if not may_retry:
            raise error
        await self._back_off(error, 0)

    async def after_response(self, response: HttpResponse, lane: OriginLane) -> None:
        """Handle a response that is not the one that was wanted."""
        store = self._store
        self.has_reached_server = True
        may_recover = self._is_at_store() and self._recoveries < MAX_RECOVERIES
        if may_recover and (request := await store.recover(self.request, response)):
            self._recoveries += 1
            self.request = request
            self._start_over()
        elif _is_redirect(response):
            self._follow(response)
        elif store.is_transient(response):
            if response.status in (429, 503):
                lane.throttle()
            await self._back_off(store.error(response), _retry_after_s(response))
        elif self._may_have_expired() and self._recoveries < MAX_RECOVERIES:
            self._recoveries += 1
            self._start_over()
        else:
            raise store.error(response)

    def _is_at_store(self) -> bool:
        """Return whether the request goes to the store, and not to a redirect's other origin."""
        return origin_of(self.url) == origin_of(self.request.url)

    def _may_have_expired(self) -> bool:
        is_remembered = self.url != self.request.url and not self.redirects
        return is_remembered or time.monotonic() - self.signed_at > SIGNATURE_REUSE_S

    def _start_over(self) -> None:
        self.url, self.redirects, self.signed = self.request.url, (), None

    def _follow(self, response: HttpResponse) -> None:
        if len(self.redirects) >= MAX_REDIRECTS:
            raise OSError(errno.ELOOP, f"The server redirected more than {MAX_REDIRECTS} times")
        location = response.headers["location"]
        try:
            # `urljoin` would tidy an absolute URL, and so could break its signature.
            is_absolute = location.lower().startswith(("http://", "https://"))
            url = as_sent(location if is_absolute else urljoin(self.url, location), "latin-1")
            origin = origin_of(url)
        except ValueError:
            raise OSError(errno.EPROTO, "The server redirected to what is no HTTP URL") from None
        if origin.startswith("http:") and origin_of(self.url).startswith("https:"):
            raise OSError(errno.EPROTO, f"The server redirected to {origin}, which is not secure")
        self.url, self.redirects, self.signed = url, (*self.redirects, response), None

    async def _back_off(self, error: OSError, least_s: float) -> None:
        longest_s = min(FIRST_BACKOFF_S * 2**self._failures, MAX_BACKOFF_S)
        self._failures += 1
        wait_s = least_s + _jitter.uniform(longest_s / 4, longest_s)
        left_s = self._deadline - time.monotonic()
        if self._failures >= MAX_FAILURES:
            error.add_note(f"That was the last of {self._failures} attempts.")
            raise error
        if least_s > min(MAX_RETRY_AFTER_S, max(left_s, 0)):
            error.add_note(f"The server asks for a wait of {least_s:.0f} s.")
            raise error
        await asyncio.sleep(wait_s)
        self.signed = None
        if self._failures % 3 == 0:  # The store may redirect to a server that works.
            self._start_over()


def _is_redirect(response: HttpResponse) -> bool:
    # After the first three, a client would turn any other method into a GET.
    is_read = response.request.method in ("GET", "HEAD")
    statuses = REDIRECTS if is_read else (307, 308)
    return response.status in statuses and bool(response.headers.get("location"))


def _retry_after_s(response: HttpResponse) -> float:
    value = response.headers.get("retry-after", "")
    if value.isascii() and value.isdigit():
        return float(value)
    if (when := parse_http_date(value)) is None:
        quota = _SPENT_QUOTA.search(response.headers.get("ratelimit", ""))
        return float(quota[1]) if quota else 0
    return max(when - (parse_http_date(response.headers.get("date", "")) or time.time()), 0)
