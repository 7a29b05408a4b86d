"""Reads the usual variables for proxies and certificate authorities.

OpenSSL 3.0 takes 55 ms to parse the system's bundle, on each thread. So a folder of certificates is
tried alone first, and an origin that it cannot verify gets the bundle from then on.
"""

import contextlib
import functools
import ipaddress
import os
from typing import NamedTuple
from urllib.parse import urlsplit

from gpuio.transports.objects._messages import HttpRequest
from gpuio.transports.objects._urls import DEFAULT_PORTS, origin_of, target_of

BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
"""A libcurl from a wheel knows only where the system that built it kept its bundle."""
FOLDER_OF_BUNDLE = {SYSTEM_BUNDLES[0]: "/etc/ssl/certs"}
"""A system that has this bundle keeps the same certificates here, one in each file."""


class NetworkSettings(NamedTuple):
    """What the environment says. libcurl would read it on its own threads, which is not safe."""

    proxies: dict[str, bytes]
    """By scheme."""
    no_proxy: bytes
    authorities: tuple[bytes, bytes]
    """A file and a folder. Either may be empty."""
    first_folder: bytes
    """A folder of authorities to try by itself first, if this is not empty. OpenSSL reads only the
    one certificate that it needs from a folder, and takes tens of milliseconds for a bundle."""
    bundle_origins: set[str]
    """The origins for which that folder was not enough."""

    @classmethod
    def read(cls, has_openssl: bool) -> "NetworkSettings":
        proxies = {
            scheme: _variable(f"{scheme}_proxy", "all_proxy") for scheme in ("http", "https")
        }
        file, folder, first_folder = map(os.fsencode, _authorities())
        first_folder = first_folder if has_openssl else b""
        return cls(proxies, _variable("no_proxy"), (file, folder), first_folder, set())

    def of(self, request: HttpRequest) -> tuple[bytes, bytes, bytes, bytes]:
        """Return the request's target, its proxy, and the authorities' file and folder."""
        origin, target = origin_of(request.url), target_of(request.url)
        scheme = origin.partition(":")[0]
        proxy = self.proxies[scheme] if request.proxy is None else os.fsencode(request.proxy)
        if proxy and _bypasses_proxy(origin, self.no_proxy):
            proxy = b""
        if proxy and scheme == "http" and not proxy.lower().startswith(b"socks"):
            target = origin + target  # Any other request goes through a tunnel.
        authorities = self.authorities
        if request.ca_bundle:
            file, folder = _file_or_folder(request.ca_bundle)
            authorities = os.fsencode(file), os.fsencode(folder)
        elif self.first_folder and origin not in self.bundle_origins:
            authorities = b"", self.first_folder
        return target.encode(), proxy, *authorities

    def use_bundle(self, request: HttpRequest) -> bool:
        """Use all the authorities for a request's origin. Return False if it never used fewer."""
        if request.ca_bundle or not self.first_folder:
            return False
        self.bundle_origins.add(origin_of(request.url))
        return True


@functools.lru_cache(256)
def _bypasses_proxy(origin: str, no_proxy: bytes) -> bool:
    """Return whether an entry is "*", the host, a domain or a network of it, or one with a port."""
    parts = urlsplit(origin)
    host = (parts.hostname or "").rstrip(".")
    port = f":{parts.port or DEFAULT_PORTS[parts.scheme]}"
    for entry in os.fsdecode(no_proxy).lower().replace(",", " ").split():
        name = entry.removeprefix("*.").removesuffix(port).strip(".[]")
        if entry == "*" or host == name:
            return True
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            if name and host.endswith(f".{name}"):
                return True
        else:
            with contextlib.suppress(ValueError):
                if address in ipaddress.ip_network(name, strict=False):
                    return True
    return False


def _variable(*names: str) -> bytes:
    """Return the first of these that is set, in lower case or else in upper case."""
    for name in names:
        # A CGI program gets its client's header "Proxy" as HTTP_PROXY.
        is_from_client = name == "http_proxy" and "REQUEST_METHOD" in os.environ
        for spelling in (name,) if is_from_client else (name, name.upper()):
            if spelling in os.environ:
                return os.fsencode(os.environ[spelling])
    return b""


def _authorities() -> tuple[str, str, str]:
    """Return the file and the folder of the authorities, and any folder to try first."""
    for name in BUNDLE_VARIABLES:
        if path := os.environ.get(name):
            return *_file_or_folder(path), ""
    file, folder = os.environ.get("SSL_CERT_FILE", ""), os.environ.get("SSL_CERT_DIR", "")
    if file:
        return file, folder, folder
    # Given a file alone, libcurl parses it once for each thread, and not for each connection.
    file = next(filter(os.path.exists, SYSTEM_BUNDLES), "")
    return file, folder, folder or FOLDER_OF_BUNDLE.get(file, "")


def _file_or_folder(path: str) -> tuple[str, str]:
    return ("", path) if os.path.isdir(path) else (path, "")
