"""Which engine moves a transfer, and why not a faster one."""

import threading

from gpuio._base.errors import UnavailableError
from gpuio.device._vendors import AMD
from gpuio.transports import Route, Source, Transfer
from gpuio.transports.engine import _engine, with_reason
from gpuio.transports.local import _gds, _kvikio
from gpuio.transports.local._kvikio import KvikioFile
from gpuio.transports.local._mount_state import MountState

CACHE_SAMPLES = 16
NOT_FOR_AMD = "no GPUDirect Storage: the buffer is on an AMD GPU, and KvikIO is for NVIDIA's"
DURING_A_CAPTURE = "KvikIO would break the capture of a CUDA graph"

_making = threading.Lock()  # unlike a router's own lock, it is never held while blocking


class Router:
    """Routes the transfers of one open file."""

    def __init__(self, disk: MountState, source: Source, raw: _engine.File, writable: bool) -> None:
        self.kvikio: KvikioFile | None = None
        self.uses_cufile = False
        self._disk = disk
        self._engine = disk.host.options.engine
        self._source = source
        self._raw = raw
        self._writable = writable
        self._native = disk.native.route(source, raw)
        self._settled: dict[int, Route] = {}  # by device, where every transfer goes the same way
        self._lock = threading.Lock()

    def known(self, transfer: Transfer) -> Route | None:
        """The route, if it can be told without blocking."""
        route = self._settled.get(transfer.device) or self._known_outside_captures(transfer)
        may_be_kvikio = route is None or route.engine == "kvikio"
        if (
            may_be_kvikio
            and self._engine == "auto"
            and _kvikio.would_break_a_capture(transfer.device)
        ):
            return with_reason(self._native, DURING_A_CAPTURE)
        return route

    def _known_outside_captures(self, transfer: Transfer) -> Route | None:
        if self._engine == "native" or (self._engine == "auto" and transfer.device < 0):
            return self._native
        if transfer.device >= AMD:  # KvikIO would take it for host memory
            return self._settle(transfer, with_reason(self._native, NOT_FOR_AMD))
        system = self._disk.system
        if self._engine == "auto":
            if system.refusal:
                return self._settle(transfer, with_reason(self._native, system.refusal))
            if reason := self._disk.gds.refusal():
                return with_reason(self._native, reason)
        elif system.kvikio and system.refusal and transfer.device >= 0:
            return self._settle(transfer, self._compatible(system.refusal))
        return None

    def fall_back(self, transfer: Transfer, failure: Exception) -> Exception | None:
        """Give the rest of a transfer to the native engine, or return the error that it ends in.

        If the fault is the disk's, that engine meets it too, and knows its errno.
        """
        disk_error = _kvikio.as_os_error(failure)
        reason = f"KvikIO failed ({_kvikio.summary(disk_error or failure)})"
        if transfer.route.path == "gds" and not disk_error:
            reason = self._disk.gds.refuse(_gds.failure_reason(failure))
            self._settled.clear()
        if not self._source.flag("fallback", True):
            return disk_error or UnavailableError(f"{self._source.text}: {reason}")
        if transfer.route.engine == "kvikio":
            transfer.route = with_reason(with_reason(self._native, transfer.route.reason), reason)
        return None

    def examine(self, transfer: Transfer) -> Route:
        """The route, whatever it takes to tell."""
        scheme, device, disk = self._source.scheme, transfer.device, self._disk
        with self._lock:
            if device < 0:
                return self._settle(transfer, self._for_host())
            reason = disk.system.check() or disk.gds.refusal() or self._try_gds(device)
            if self._engine == "auto" and reason:
                return with_reason(self._native, reason)
            if reason:
                return self._settle(transfer, self._compatible(reason))
        route = Route(scheme, "kvikio", "gds")
        if self._engine == "auto" and scheme == "file":
            return self._native if self._is_cached(transfer) else route
        return self._settle(transfer, route)

    def _settle(self, transfer: Transfer, route: Route) -> Route:
        self._settled[transfer.device] = route
        return route

    def _for_host(self) -> Route:
        if not self._raw.local:  # a mount that hung would block that pool for the whole process
            return with_reason(
                self._native, "KvikIO's one pool for host buffers is kept to local disks"
            )
        direct = self._source.scheme == "nvme"
        return self._compatible(
            "KvikIO reads host buffers through the page cache" if direct else None
        )

    def _compatible(self, reason: str | None) -> Route:
        self._kvikio_file()
        return Route(self._source.scheme, "kvikio", "compat", reason)

    def _try_gds(self, device: int) -> str | None:
        verdict, system = self._disk.gds, self._disk.system
        # A mount is proven only after it has passed this check.
        if not verdict.proven and (reason := system.mount_refusal(self._disk.target.name)):
            return verdict.refuse(reason)
        if not self.uses_cufile:
            if reason := _gds.registration_refusal(self._raw.fd):
                return verdict.refuse(reason)
            self.uses_cufile = True
        file = self._kvikio_file()
        _kvikio.enter(device)
        try:
            verdict.proven = verdict.proven or file.probe(device)
        except (RuntimeError, OSError) as error:
            return verdict.refuse(_gds.failure_reason(error))
        return None

    def _kvikio_file(self) -> KvikioFile:
        try:
            kvikio = self._disk.system.load_kvikio()
        except ImportError as error:
            raise UnavailableError(f"{self._source.text}: {error}") from None
        with _making:
            if not self.kvikio:
                handles = self._disk.kvikio_handles
                self.kvikio = KvikioFile(kvikio, handles, self._raw, self._writable)
            return self.kvikio

    def _is_cached(self, transfer: Transfer) -> bool:
        if transfer.write:
            return False
        step = -(-transfer.nbytes // min(transfer.count, CACHE_SAMPLES))
        starts = range(0, transfer.nbytes, step)
        samples = (next(transfer.pieces(start, transfer.nbytes)) for start in starts)
        return all(self._raw.is_cached(offset, nbytes) for offset, _, nbytes in samples)
