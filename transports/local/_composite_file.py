"""What the files that stand for several regular files have in common."""

from gpuio.device import AMD
from gpuio.transports import File, Route, Slice, Source, Transfer
from gpuio.transports.engine import _engine, with_reason
from gpuio.transports.local._mount_state import MountState
from gpuio.transports.local._native import PAGE_CACHE_ROUTE
from gpuio.transports.local._router import NOT_FOR_AMD


def known_route(mount: MountState, transfer: Transfer) -> Route | None:
    """Return the route of any file on the mount, or None if GDS might work for one."""
    if transfer.device < 0 or mount.host.options.engine == "native":
        return PAGE_CACHE_ROUTE
    if transfer.device >= AMD:
        return with_reason(PAGE_CACHE_ROUTE, NOT_FOR_AMD)
    reason = mount.gds_support.refusal or mount.gds_status.refusal()
    return with_reason(PAGE_CACHE_ROUTE, reason) if reason else None


class CompositeFile(File):
    """A file set or a striped file. The native engine moves all of its bytes, and never KvikIO."""

    def __init__(self, mount: MountState, source: Source, native: _engine.NativeFile) -> None:
        self.target = mount.target
        self._mount, self._source, self._native = mount, source, native

    def start(self, slice_: Slice) -> None:
        mount, gpu = self._mount, slice_.transfer.device
        pool, priority = mount.transfer_pool, mount.host.caller.priority
        mount.engine.submit(pool, self._native, self._source, slice_, gpu, False, priority)

    def stop(self, slice_: Slice) -> None:
        if isinstance(slice_.state, _engine.Job):
            slice_.state.stop()

    def moved(self, slice_: Slice) -> int:
        return slice_.state.moved() if isinstance(slice_.state, _engine.Job) else 0
