"""Finds the transport for a source."""

import contextlib
import threading
from collections.abc import Callable

from gpuio import _late
from gpuio._errors import UnavailableError
from gpuio._source import Source, SourceLike, parse
from gpuio.device import gpu_named
from gpuio.transports import Host, Transport

BUILT_IN = {
    "file": "gpuio.transports.local:LocalTransport",
    "mem": "gpuio.transports.memory:MemoryTransport",
    "nvme": "gpuio.transports.local:LocalTransport",
    "rdma": "gpuio.transports.remote:RemoteTransport",
}
DRIVER_OPTIONS = {"nvme": ("driver", "write")}
"""Any source of the scheme may have these, since they choose the transport that takes it."""
ENTRY_POINTS = "gpuio.transports"
SOURCES_KEPT = 4096


class Registry:
    """One context's transports, each made when its scheme is first used."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._classes = dict(BUILT_IN)
        self._lock = threading.RLock()  # A signal's handler may make a call within another.
        self._parsed: dict[object, tuple[Source, Transport]] = {}
        self._stand_in: Callable[[str], Transport] | None = None
        self._transports: dict[str, Transport] = {}

    def use_stand_in(self, stand_in: Callable[[str], Transport] | None) -> None:
        """Have a function give each scheme's transport, or with None, give each its own again."""
        self._stand_in, self._parsed = stand_in, {}

    def close(self) -> None:
        stand_ins = [self._stand_in(scheme) for scheme in BUILT_IN] if self._stand_in else []
        with contextlib.ExitStack() as closing:  # Each is closed even if another raises.
            for transport in {*self._transports.values(), *stand_ins}:
                closing.callback(transport.close)

    def resolve(self, given: SourceLike | Source) -> tuple[Source, Transport]:
        if type(given) is str and (known := self._parsed.get(given)):
            return known
        source = given if isinstance(given, Source) else parse(given)
        if self._stand_in:
            transport = self._stand_in(source.scheme)
        else:
            transport = self._transport(source).for_source(source)
        transport.check(source)  # first, since it may know of a secret that no error may repeat
        if not self._stand_in:
            check_options(source, (*DRIVER_OPTIONS.get(source.scheme, ()), *transport.options))
        if source.scheme == "mem" and source.flag("managed", False):
            return with_the_caller_s_gpu(source, self._host), transport

        # A relative path means something else after a chdir.
        if type(given) is str and given.startswith(("/", f"{source.scheme}://")):
            if len(self._parsed) >= SOURCES_KEPT:
                self._parsed.clear()
            self._parsed[given] = source, transport
        return source, transport

    def _transport(self, source: Source) -> Transport:
        with self._lock:
            if source.scheme not in self._classes:
                with _late.importing("importlib"):  # reading entries imports more
                    import importlib.metadata  # a tenth of the time that gpuio takes to import

                    entries = importlib.metadata.entry_points(group=ENTRY_POINTS)
                for entry in entries:
                    self._classes.setdefault(entry.name, entry.value)
            name = self._classes.get(source.scheme)
            if name is None:
                known = ", ".join(f"{scheme}://" for scheme in sorted(self._classes))
                raise ValueError(f"{source.text}: unknown scheme {source.scheme!r}: use {known}")
            if name not in self._transports:
                self._transports.setdefault(name, _late.attribute(name)(self._host))
            return self._transports[name]


def with_the_caller_s_gpu(source: Source, host: Host, framework: str | None = None) -> Source:
    """Within the call: after a wait, its thread's current GPU cannot be told."""
    try:
        return source._replace(gpu=gpu_named(host.options.device, framework))
    except UnavailableError as error:
        return source._replace(gpu=UnavailableError(str(error)))  # without the caller's frames


def check_options(source: Source, known: tuple[str, ...]) -> None:
    options = dict.fromkeys(("fallback", *known))
    if unknown := source.options.keys() - options:
        raise ValueError(
            f"{source.text}: unknown option {min(unknown)!r}: "
            f"{source.scheme}:// takes {', '.join(options)}"
        )
    source.flag("fallback", True)
