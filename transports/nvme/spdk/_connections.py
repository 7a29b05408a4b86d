"""The process's controllers. SPDK can attach to each just once, so contexts share them."""

import errno
import os
import threading
from typing import TYPE_CHECKING, NamedTuple

from gpuio._base.errors import UnavailableError
from gpuio._runtime.fork import after_fork
from gpuio.transports.nvme.spdk import _library
from gpuio.transports.nvme.spdk._address import Address

if TYPE_CHECKING:
    from gpuio.transports.nvme.spdk._binding import Controller

TIMEOUT_S = 30.0  # as the kernel's


class Namespace(NamedTuple):
    controller: "Controller"
    nbytes: int
    sector_bytes: int
    metadata_bytes: int
    subsystem: bytes


class Connection:
    """It lasts while anything uses it, and is made again after a failure."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._turn = threading.Lock()  # to connect, which can hang, so `leave` does not need it
        self._lock = threading.Lock()
        self._users: set[object] = set()
        self._controller: Controller | None = None
        self._last_failure: tuple[int | None, str | None] | None = None  # its errno and message

    def namespace(self, user: object, nsid: int) -> Namespace:
        _library.start(self._address.is_pci)
        earlier_failure = self._last_failure
        with self._turn:
            with self._lock:
                self._users.add(user)
                if self._controller and not self._controller.has_failed():
                    return _look_up(self._controller, nsid)
                self._close()
            # Callers that waited for an attempt share its failure. If each made its own in turn,
            # the last would wait for as many timeouts as there are callers.
            if self._last_failure and self._last_failure is not earlier_failure:
                raise OSError(*self._last_failure)
            try:
                controller = _connect(self._address)
            except OSError as error:
                self._last_failure = error.errno, error.strerror
                raise
            with self._lock:
                self._controller = controller
                return _look_up(controller, nsid)

    def leave(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            if not self._users:
                self._close()

    def _close(self) -> None:
        controller, self._controller = self._controller, None
        if controller:
            controller.close()


_connections: dict[Address, Connection] = {}
after_fork(_connections.clear)


def connection_to(address: Address) -> Connection:
    return _connections.setdefault(address, Connection(address))


def _look_up(controller: "Controller", nsid: int) -> Namespace:
    if not (found := controller.namespace(nsid)):
        raise OSError(errno.ENOENT, f"The controller has no namespace {nsid}")
    return Namespace(controller, *found)


def _connect(address: Address) -> "Controller":
    from gpuio.transports.nvme.spdk._binding import Controller

    if address.is_pci:
        _check_binding(address.traddr)
    try:
        host = address.hostnqn, address.hostaddr, address.hostsvcid
        return Controller(address.transport_id, *host, TIMEOUT_S)
    except OSError as error:
        if error.errno == errno.EPROTONOSUPPORT:
            why = f"this SPDK has no transport {address.trtype}: install one that was built with it"
            raise UnavailableError(why) from None
        if error.errno == errno.EHOSTDOWN:
            raise OSError(error.errno, f"{address} did not answer in {TIMEOUT_S:g} s") from None
        said = f" ({error.strerror.strip()})" if error.strerror else ""
        raise OSError(error.errno, f"SPDK cannot attach to {address}{said}") from None


def _check_binding(traddr: str) -> None:
    """gpuio never takes a device from the kernel, which may have it mounted."""
    folder = f"/sys/bus/pci/devices/{traddr}"
    if not os.path.exists(folder):
        raise OSError(errno.ENODEV, f"There is no PCI device {traddr}")
    driver = os.path.basename(os.path.realpath(f"{folder}/driver"))
    if driver not in ("vfio-pci", "uio_pci_generic", "igb_uio"):
        holder = "no driver" if driver == "driver" else f"the kernel's {driver}"
        raise OSError(errno.EBUSY, f"{traddr} is bound to {holder}: bind it to vfio-pci")
