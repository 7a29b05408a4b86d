"""Chooses the engine that moves a transfer, and says why not a faster one.

The context's option `engine` decides how:

- "native" always uses the native engine.
- "auto" uses KvikIO for a GPU buffer if GDS works, unless the bytes of a file:// source are cached.
  It uses the native engine for everything else.
- "kvikio" uses KvikIO wherever it can, in its compatibility mode if GDS does not work.
"""

import threading

from gpuio._base.errors import UnavailableError
from gpuio._runtime.fork import after_fork
from gpuio.device import AMD
from gpuio.transports import Route, Source, Transfer
from gpuio.transports.engine import _engine, with_reason
from gpuio.transports.local import _gds, _kvikio
from gpuio.transports.local._kvikio import KvikioFile, kvikio_error_text
from gpuio.transports.local._mount_state import MountState

MAX_CACHE_SAMPLES = 16
NOT_FOR_AMD = "no GPUDirect Storage: the buffer is on an AMD GPU, and KvikIO is for NVIDIA's"
DURING_A_CAPTURE = "KvikIO would break the capture of a CUDA graph"

# `try_route` may make a router's KvikioFile too. It cannot take the router's own lock for that,
# because `route` holds that lock while it blocks.
_kvikio_file_lock = threading.Lock()


class FileRouter:
    """Routes the transfers of one open file."""

    def __init__(
        self, mount: MountState, source: Source, native: _engine.NativeFile, writable: bool
    ) -> None:
        self.kvikio_file: KvikioFile | None = None
        """This is set before any transfer is routed to KvikIO. The file must close it."""
        self.uses_cufile = False
        """Whether cuFile has agreed to register the file."""
        self._mount = mount
        self._engine_option = mount.host.options.engine
        self._source = source
        self._native = native
        self._writable = writable
        self._native_route = mount.engine.route(source, native)
        self.fixed_routes: dict[int, Route] = {}
        """The route of each device all of whose transfers go the same way."""
        self._lock = threading.Lock()

    def try_route(self, transfer: Transfer) -> Route | None:
        """Return the transfer's route, or None if it takes the blocking checks of `route`."""
        route = self.fixed_routes.get(transfer.device) or self._route_from_known_facts(transfer)
        may_be_kvikio = route is None or route.engine == "kvikio"
        if (
            may_be_kvikio
            and self._engine_option == "auto"
            and _kvikio.would_break_a_capture(transfer.device)
        ):
            return with_reason(self._native_route, DURING_A_CAPTURE)
        return route

    def route(self, transfer: Transfer) -> Route:
        """Return the route of a transfer for which `try_route` has none. This may block."""
        scheme, device, mount = self._source.scheme, transfer.device, self._mount
        with self._lock:
            if device < 0:
                return self._fix_route(transfer, self._kvikio_host_route())
            reason = (
                mount.gds_support.check() or mount.gds_status.refusal() or self._probe_gds(device)
            )
            if self._engine_option == "auto" and reason:
                return with_reason(self._native_route, reason)
            if reason:
                return self._fix_route(transfer, self._compat_route(reason))
        route = Route(scheme, "kvikio", "gds")
        if self._engine_option == "auto" and scheme == "file":
            return self._native_route if self._is_cached(transfer) else route
        return self._fix_route(transfer, route)

    def fall_back(self, transfer: Transfer, failure: Exception) -> Exception | None:
        """Give the rest of a transfer on which KvikIO has failed to the native engine.

        If the source forbids a fallback, return the error that the transfer ends in. Otherwise even
        a disk's error falls back: the native engine meets it too, and reports its errno.
        """
        disk_error = _kvikio.as_disk_error(failure)
        reason = f"KvikIO failed ({kvikio_error_text(disk_error or failure)})"
        if transfer.route.path == "gds" and not disk_error:
            reason = self._mount.gds_status.refuse(_gds.failure_reason(failure))
            self.fixed_routes.clear()
        if not self._source.flag("fallback", True):
            return disk_error or UnavailableError(f"{self._source.text}: {reason}")
        if transfer.route.engine == "kvikio":
            route = with_reason(self._native_route, transfer.route.reason)
            transfer.route = with_reason(route, reason)
        return None

    def _route_from_known_facts(self, transfer: Transfer) -> Route | None:
        option = self._engine_option
        if option == "native" or (option == "auto" and transfer.device < 0):
            return self._native_route
        if transfer.device >= AMD:  # KvikIO would take an AMD GPU's memory for the host's.
            return self._fix_route(transfer, with_reason(self._native_route, NOT_FOR_AMD))
        support = self._mount.gds_support
        if option == "auto":
            if support.refusal:
                return self._fix_route(transfer, with_reason(self._native_route, support.refusal))
            if reason := self._mount.gds_status.refusal():  # It expires, so the route is not fixed.
                return with_reason(self._native_route, reason)
        elif support.kvikio and support.refusal and transfer.device >= 0:
            return self._fix_route(transfer, self._compat_route(support.refusal))
        return None

    def _fix_route(self, transfer: Transfer, route: Route) -> Route:
        """Use this route for all later transfers on the same device, and return it."""
        self.fixed_routes[transfer.device] = route
        return route

    def _kvikio_host_route(self) -> Route:
        """Return the route of a host buffer under `engine="kvikio"`."""
        # KvikIO moves host buffers on one process-wide pool, which a hung mount would block.
        if not self._native.local:
            reason = "KvikIO's one pool for host buffers is kept to local disks"
            return with_reason(self._native_route, reason)
        direct = self._source.scheme == "nvme"
        return self._compat_route(
            "KvikIO reads host buffers through the page cache" if direct else None
        )

    def _compat_route(self, reason: str | None) -> Route:
        self._ensure_kvikio_file()
        return Route(self._source.scheme, "kvikio", "compat", reason)

    def _probe_gds(self, device: int) -> str | None:
        """Check the mount, the file's registration and a first read. Return any refusal."""
        mount, status = self._mount, self._mount.gds_status
        # A mount that is proven has passed this check before.
        if not status.is_proven and (reason := mount.gds_support.mount_refusal(mount.target.name)):
            return status.refuse(reason)
        if not self.uses_cufile:
            if reason := _gds.registration_refusal(self._native.fd):
                return status.refuse(reason)
            self.uses_cufile = True
        file = self._ensure_kvikio_file()
        _kvikio.enter_device(device)
        try:
            status.is_proven = status.is_proven or file.probe(device)
        except (RuntimeError, OSError) as error:
            return status.refuse(_gds.failure_reason(error))
        return None

    def _ensure_kvikio_file(self) -> KvikioFile:
        try:
            kvikio = self._mount.gds_support.ensure_kvikio()
        except ImportError as error:
            raise UnavailableError(f"{self._source.text}: {error}") from None
        with _kvikio_file_lock:
            if not self.kvikio_file:
                cufiles = self._mount.cufiles
                self.kvikio_file = KvikioFile(kvikio, cufiles, self._native, self._writable)
            return self.kvikio_file

    def _is_cached(self, transfer: Transfer) -> bool:
        """Return whether a read is in the page cache, judging by some evenly spaced pieces."""
        if transfer.write:
            return False
        step = -(-transfer.nbytes // min(transfer.count, MAX_CACHE_SAMPLES))
        starts = range(0, transfer.nbytes, step)
        samples = (next(transfer.pieces(start, transfer.nbytes)) for start in starts)
        return all(self._native.is_cached(offset, nbytes) for offset, _, nbytes in samples)


def _reset_after_fork() -> None:
    global _kvikio_file_lock
    _kvikio_file_lock = threading.Lock()


after_fork(_reset_after_fork)
