"""The connections to controllers. SPDK can attach to each only once, so all contexts share them."""

import errno
import os
import threading
from typing import TYPE_CHECKING, NamedTuple

from gpuio._base.errors import UnavailableError
from gpuio._runtime.fork import after_fork
from gpuio.transports.nvme.spdk import _library
from gpuio.transports.nvme.spdk._address import ControllerAddress

if TYPE_CHECKING:
    from gpuio.transports.nvme.spdk._binding import Controller

CONTROLLER_TIMEOUT_S = 30.0  # The kernel's NVMe driver has the same timeout.
USER_SPACE_PCI_DRIVERS = ("vfio-pci", "uio_pci_generic", "igb_uio")


class NvmeNamespace(NamedTuple):
    controller: "Controller"
    nbytes: int
    sector_bytes: int
    metadata_bytes: int
    """The metadata that each sector carries."""
    subsystem: bytes
    """The NVMe qualified name of its subsystem."""


class ControllerConnection:
    """A connection that lasts while it has users. After a failure, the next use connects again."""

    def __init__(self, address: ControllerAddress) -> None:
        self._address = address
        self._connect_lock = threading.Lock()
        """This is held while connecting, which can hang. So `release` takes only `_lock`."""
        self._lock = threading.Lock()
        self._users: set[object] = set()
        self._controller: Controller | None = None
        self._last_failure: tuple[int | None, str | None] | None = None
        """The errno and the message of the last attempt that failed."""

    def namespace(self, user: object, nsid: int) -> NvmeNamespace:
        """Connect if need be, and look a namespace up. The user must call `release` in the end."""
        _library.start(self._address.is_pci)
        earlier_failure = self._last_failure
        with self._connect_lock:
            with self._lock:
                self._users.add(user)
                if self._controller and not self._controller.has_failed():
                    return _look_up(self._controller, nsid)
                self._disconnect()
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

    def release(self, user: object) -> None:
        """Forget a user, and disconnect if it was the last. This may be called more than once."""
        with self._lock:
            self._users.discard(user)
            if not self._users:
                self._disconnect()

    def _disconnect(self) -> None:
        controller, self._controller = self._controller, None
        if controller:
            controller.close()


_connections: dict[ControllerAddress, ControllerConnection] = {}
after_fork(_connections.clear)


def connection_to(address: ControllerAddress) -> ControllerConnection:
    return _connections.setdefault(address, ControllerConnection(address))


def _look_up(controller: "Controller", nsid: int) -> NvmeNamespace:
    if not (found := controller.namespace(nsid)):
        raise OSError(errno.ENOENT, f"The controller has no namespace {nsid}")
    return NvmeNamespace(controller, *found)


def _connect(address: ControllerAddress) -> "Controller":
    from gpuio.transports.nvme.spdk._binding import Controller

    if address.is_pci:
        _check_pci_driver(address.traddr)
    try:
        host = address.hostnqn, address.hostaddr, address.hostsvcid
        return Controller(address.transport_id, *host, CONTROLLER_TIMEOUT_S)
    except OSError as error:
        if error.errno == errno.EPROTONOSUPPORT:
            why = f"this SPDK has no transport {address.trtype}: install one that was built with it"
            raise UnavailableError(why) from None
        if error.errno == errno.EHOSTDOWN:
            why = f"{address} did not answer in {CONTROLLER_TIMEOUT_S:g} s"
            raise OSError(error.errno, why) from None
        detail = f" ({error.strerror.strip()})" if error.strerror else ""
        raise OSError(error.errno, f"SPDK cannot attach to {address}{detail}") from None


def _check_pci_driver(traddr: str) -> None:
    """Raise unless the user has bound the device to a driver for user space.

    gpuio never takes a device from the kernel, which may have it mounted.
    """
    folder = f"/sys/bus/pci/devices/{traddr}"
    if not os.path.exists(folder):
        raise OSError(errno.ENODEV, f"There is no PCI device {traddr}")
    driver = os.path.basename(os.path.realpath(f"{folder}/driver"))
    if driver not in USER_SPACE_PCI_DRIVERS:
        # A device without a driver has no such link, so the name stays "driver".
        holder = "no driver" if driver == "driver" else f"the kernel's {driver}"
        raise OSError(errno.EBUSY, f"{traddr} is bound to {holder}: bind it to vfio-pci")
