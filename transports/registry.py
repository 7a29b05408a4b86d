"""The registry finds the transport for a source.

It is the one place above the transports that names them. It names each class by a string, so a
transport is imported only when a source first needs it. A package adds a scheme by an entry point
in the group `gpuio.transports`, and cannot replace a built-in one.

To add a transport to gpuio itself:

1. Put it in a new package, `transports/myscheme/`, and export its class. It may import
   `gpuio.transports`, the `engine` and `posix` below that, and `gpuio.device`. It may not import
   the core or another transport.
2. Add `"myscheme":
   "gpuio.transports.myscheme:MyTransport"` to `BUILT_IN` in `transports/registry.py`. Transports
   can share a scheme: of those that `ALTERNATIVES` lists, the first whose `accepts` returns true
   takes a source in place of the usual one.
3. In `pyproject.toml`, add the package to `packages`, and beside `memory` in the two import
   contracts that name the transports.
4. Add it to the lists in `transports/__init__.py`, `docs/architecture.md` and
   `docs/reference/sources.md`.
5. Put its tests in `tests/transports/myscheme/`, and run `make test`.

The core needs no change. To have C threads move the bytes of a file, a drive or memory, submit the
slices to `WorkerPools` of `gpuio.transports.engine`, as `transports/nvme/_transport.py` does.
"""

import contextlib
import re
import threading
from collections.abc import Sequence
from typing import NamedTuple

from gpuio._base.errors import UnavailableError
from gpuio._base.masking import masked_fully
from gpuio._base.source import Source, SourceLike, parse, simple_path
from gpuio._runtime import lazy_import
from gpuio.device import resolve_gpu
from gpuio.transports._fault_server import FaultServer
from gpuio.transports.base import Host, Transport

BUILT_IN = {
    "az": "gpuio.transports.objects:ObjectTransport",
    "file": "gpuio.transports.local:LocalTransport",
    "gs": "gpuio.transports.objects:ObjectTransport",
    "hf": "gpuio.transports.objects:ObjectTransport",
    "http": "gpuio.transports.objects:ObjectTransport",
    "https": "gpuio.transports.objects:ObjectTransport",
    "mem": "gpuio.transports.memory:MemoryTransport",
    "nvme": "gpuio.transports.local:LocalTransport",
    "rdma": "gpuio.transports.remote:RemoteTransport",
    "s3": "gpuio.transports.objects:ObjectTransport",
}
"""Each scheme's usual transport."""


class Alternative(NamedTuple):
    """A transport that takes some sources of a scheme in place of the usual one.

    It is imported, and asked whether it `accepts` a source, only if that source has the option, or
    if the source's path starts with one of the prefixes.
    """

    transport: str
    option: str
    prefixes: tuple[str, ...] = ()


ALTERNATIVES = {
    "nvme": [
        Alternative("gpuio.transports.nvme.spdk:SpdkTransport", "driver"),
        Alternative("gpuio.transports.nvme:BlockDeviceTransport", "write", ("/dev/",)),
    ],
}
"""By scheme, in the order in which they are offered a source."""

ENTRY_POINTS = "gpuio.transports"
"""The entry point group in which other packages name their transports."""

HOST_MEMORY = parse("mem://localhost/")
"""A source whose transport has `open_pages`."""

FAULT_SERVER = "gpuio.transports.engine._engine:FaultServer"
"""The class that implements `FaultServer`."""

MAX_CACHED_SOURCES = 4096
"""The cache of resolved sources is emptied when it holds this many."""
MAX_CACHED_PATHS = 256
"""A plain path empties it at this size already. Such a path is quick to resolve again, and entries
that outlive the young generations bring on the garbage collector's full collections."""


class Registry:
    """One context's transports. Each is made when a source first needs it."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._lock = threading.RLock()  # A signal handler may resolve a source within `resolve`.
        self._classes: dict[str, type[Transport]] = {}
        self._transports: dict[type[Transport], Transport] = {}
        self._resolved: dict[str, tuple[Source, Transport]] = {}
        self._of_paths: Transport | None = None

    def resolve(self, given: SourceLike | Source) -> tuple[Source, Transport]:
        """Parse and check a source, and return it with its transport. Any thread may call this."""
        if type(given) is str and (known := self._resolved.get(given)):
            return known
        if not isinstance(given, Source) and (path := simple_path(given, None)):
            # One transport takes every absolute path, and finds nothing wrong with any.
            source = Source(path, "file", "", path, {})
            transport = self._of_paths = self._of_paths or self.find_transport(source)
        else:
            source = given if isinstance(given, Source) else parse(given)
            transport = self.find_transport(source)
        if transport.needs_current_gpu(source, for_map=False):
            return with_current_gpu(source, self._host.options.device), transport

        # A relative path is not cached, because it means something else after a chdir.
        if type(given) is str and given.startswith(("/", f"{source.scheme}://")):
            if len(self._resolved) >= (MAX_CACHED_PATHS if given[0] == "/" else MAX_CACHED_SOURCES):
                self._resolved.clear()
            self._resolved[given] = source, transport
        return source, transport

    def find_transport(self, source: Source) -> Transport:
        """Return the transport that takes a source. Raise ValueError if the source is malformed."""
        alternatives = ALTERNATIVES.get(source.scheme, ())
        with self._lock:
            chosen = _accepting_class(alternatives, source) if alternatives else None
            chosen = chosen or self._classes.get(source.scheme)
            chosen = chosen or self._classes.setdefault(source.scheme, _usual_class(source))
            if chosen not in self._transports:
                self._transports.setdefault(chosen, chosen(self._host))
        transport = self._transports[chosen].for_source(source)
        transport.check(source)
        if source.options:
            check_options(source, (*(each.option for each in alternatives), *transport.options))
        return transport

    def close(self) -> None:
        """Close every transport, even if one raises. This may block."""
        with contextlib.ExitStack() as closing:
            for transport in self._transports.values():
                closing.callback(transport.close)


def _accepting_class(alternatives: Sequence[Alternative], source: Source) -> type[Transport] | None:
    for name, option, prefixes in alternatives:
        if option in source.options or source.path.startswith(prefixes):
            candidate: type[Transport] = lazy_import.attribute(name)
            if candidate.accepts(source):
                return candidate
    return None


def _usual_class(source: Source) -> type[Transport]:
    """Import the transport of a source's scheme. A built-in scheme hides an entry point's."""
    names = BUILT_IN if source.scheme in BUILT_IN else _installed_transports() | BUILT_IN
    if source.scheme not in names:
        known = ", ".join(f"{scheme}://" for scheme in sorted(names))
        shown = masked_fully(source.full_text)
        raise ValueError(f"{shown}: unknown scheme {source.scheme!r}: use {known}")
    usual: type[Transport] = lazy_import.attribute(names[source.scheme])
    return usual


def _installed_transports() -> dict[str, str]:
    """Return the class that each scheme's first entry point names."""
    # importlib.metadata would add a tenth to gpuio's import time, and reading entries imports more.
    with lazy_import.importing("importlib"):
        import importlib.metadata

        entries = list(importlib.metadata.entry_points(group=ENTRY_POINTS))
    return {entry.name: entry.value for entry in reversed(entries)}


def mangled_scheme(path: str) -> str | None:
    """Return the scheme of the URI that a path seems to have been, as "s3" for "s3:/bucket/x".

    `pathlib.Path` and `os.path.abspath` drop one of a URI's two slashes.
    """
    found = re.search(rf"(?:^|/)({'|'.join(BUILT_IN)}):/", path)
    return found[1] if found and "://" not in path else None


def new_fault_server(queue: int, offset: int, nbytes: int, writable: bool) -> FaultServer:
    """Make a server for the empty fault queue at the host address `queue`.

    The view's array is the `nbytes` bytes at `offset` in its file. The caller keeps the queue's
    memory alive until the thread that drives the server has returned.
    """
    server: FaultServer = lazy_import.attribute(FAULT_SERVER)(queue, offset, nbytes, writable)
    return server


def with_current_gpu(source: Source, device: str | None, framework: str | None = None) -> Source:
    """Set `source.gpu` to the named device, or else to the calling thread's current GPU."""
    try:
        return source._replace(gpu=resolve_gpu(device, framework))
    except UnavailableError as error:
        # The new error has no traceback, which would keep the caller's frames alive.
        return source._replace(gpu=UnavailableError(str(error)))


def check_options(source: Source, known: tuple[str, ...]) -> None:
    """Raise ValueError if the source has an option that is neither known nor `fallback`."""
    options = dict.fromkeys(("fallback", *known))
    if unknown := source.options.keys() - options:
        name = min(unknown)
        hint = "" if source.options[name] else ". Write a question mark in a name as %3F"
        raise ValueError(
            f"{source.text}: unknown option {name!r}: "
            f"{source.scheme}:// takes {', '.join(options)}{hint}"
        )
    source.flag("fallback", True)  # This raises if the value is neither true nor false.
