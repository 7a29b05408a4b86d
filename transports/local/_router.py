"""Which engine moves a transfer, and why not a faster one."""

import threading

from gpuio._errors import UnavailableError
from gpuio.transports import Route, Soon, Source, Transfer
from gpuio.transports.local import _engine, _gds, _kvikio
from gpuio.transports.local._disk import Disk
from gpuio.transports.local._kvikio import KvikioFile
from gpuio.transports.local._native import with_reason

CACHE_SAMPLES = 16


class Router:
    """Routes the transfers of one open file."""

    def __init__(self, disk: Disk, source: Source, raw: _engine.File, writable: bool) -> None:
        self.kvikio: KvikioFile | None = None
        self._disk = disk
        self._engine = disk.host.options.engine
        self._source = source
        self._raw = raw
        self._writable = writable
        self._native = disk.native.route(source, raw)
        self._settled: dict[int, Route] = {}  # by device, where every transfer goes the same way
        self._registered = False
        self._lock = threading.Lock()

    def choose(self, transfer: Transfer) -> Soon[Route]:
        if self._engine == "native" or (self._engine == "auto" and transfer.device < 0):
            return self._native
        if route := self._settled.get(transfer.device):
            return route
        if self._engine == "auto":
            if reason := self._disk.system.refusal:
                route = self._settled[transfer.device] = with_reason(self._native, reason)
                return route
            if reason := self._disk.gds.refusal():
                return with_reason(self._native, reason)
        return self._disk.errands.run(self._examine, transfer)

    def fall_back(self, transfer: Transfer, failure: Exception) -> Exception | None:
        """Give the rest of a transfer to the native engine, or return the error that it ends in.

        If the fault is the disk's, that engine meets it too, and knows its errno.
        """
        disk_error = _kvikio.as_os_error(failure)
        reason = f"KvikIO failed ({_kvikio.summary(failure)})"
        if transfer.route.path == "gds" and not disk_error:
            reason = self._disk.gds.refuse(_gds.failure_reason(failure))
            self._settled.clear()
        if not self._source.flag("fallback", True):
            return disk_error or UnavailableError(f"{self._source.text}: {reason}")
        if transfer.route.engine == "kvikio":
            transfer.route = with_reason(self._native, reason)
        return None

    # The rest may block.

    def _examine(self, transfer: Transfer) -> Route:
        scheme, device, disk = self._source.scheme, transfer.device, self._disk
        with self._lock:
            _kvikio.enter(device)
            reason = None
            if device >= 0:
                reason = disk.system.check() or disk.gds.refusal() or self._try_gds(device)
            if self._engine == "auto" and reason:
                return with_reason(self._native, reason)
            if refusal := self._open_kvikio():
                _kvikio.hand_over(device)
                return with_reason(with_reason(self._native, reason), refusal)

        route = Route(scheme, "kvikio", "compat" if reason or device < 0 else "gds", reason)
        if self._engine == "auto" and scheme == "file":
            return self._native if self._is_cached(transfer) else route
        self._settled[device] = route
        return route

    def _try_gds(self, device: int) -> str | None:
        verdict = self._disk.gds
        if not self._registered:
            if reason := _gds.registration_refusal(self._raw.fd):
                return verdict.refuse(reason)
            self._registered = True
        if refusal := self._open_kvikio():
            return refusal
        assert self.kvikio
        try:
            verdict.proven = verdict.proven or self.kvikio.probe(device)
        except RuntimeError as error:
            return verdict.refuse(_gds.failure_reason(error))
        return None

    def _open_kvikio(self) -> str | None:
        try:
            self.kvikio = self.kvikio or KvikioFile(self._raw.fd, self._writable)
        except ImportError as error:
            raise UnavailableError(f"{self._source.text}: {error}") from None
        except RuntimeError as error:
            return f"KvikIO cannot open the file ({_kvikio.summary(error)})"
        return None

    def _is_cached(self, transfer: Transfer) -> bool:
        if transfer.write:
            return False
        step = -(-transfer.nbytes // min(transfer.count, CACHE_SAMPLES))
        starts = range(0, transfer.nbytes, step)
        samples = (next(transfer.pieces(start, transfer.nbytes)) for start in starts)
        return all(self._raw.is_cached(offset, nbytes) for offset, _, nbytes in samples)
