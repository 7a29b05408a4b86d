"""Opens a namespace of an SPDK controller as a drive."""

import contextlib
import errno
import hashlib
import socket
from collections.abc import Iterator
from pathlib import Path

from gpuio._base.errors import UnavailableError
from gpuio.transports import Host, Route, Source
from gpuio.transports.nvme._drive import Drive
from gpuio.transports.nvme._transport import DriveTransport
from gpuio.transports.nvme._write_lock import hold_write_lock, lock_block_device
from gpuio.transports.nvme.spdk import _address
from gpuio.transports.nvme.spdk._connections import ControllerConnection, connection_to


class SpdkTransport(DriveTransport):
    """Each controller is one target. The transport stays connected to it until `close`."""

    options = ("driver", "write", *_address.ControllerAddress._fields)

    @classmethod
    def accepts(cls, source: Source) -> bool:
        # Only a server's sources have a root, and a server exports no drive.
        return not source.root and "driver" in source.options

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._connections: set[ControllerConnection] = set()
        self._is_closed = False

    def check(self, source: Source) -> None:
        super().check(source)
        _address.parse(source)

    def locate(self, source: Source) -> str:
        return f"spdk:{_address.parse(source)[0]}"

    def open_drive(self, source: Source, write: bool, cleanup: contextlib.ExitStack) -> Drive:
        address, nsid = _address.parse(source)
        self._connections.add(connection := connection_to(address))
        try:
            namespace = connection.namespace(self, nsid)
        except UnavailableError as error:
            raise UnavailableError(f"{source.text}: {error}") from None
        finally:
            if self._is_closed:  # The transport was closed while this call was connecting.
                connection.release(self)
        if namespace.metadata_bytes:
            raise OSError(
                errno.ENOTSUP, "Its sectors carry metadata, which only the kernel provides"
            )
        from gpuio.transports.nvme.spdk._binding import COMMAND_BYTES

        # The top bit keeps the identity apart from every block device's, which is its `st_rdev`.
        name = b"%d %s" % (nsid, namespace.subsystem or address.traddr.encode())
        identity = int.from_bytes(hashlib.sha256(name).digest()[:8]) | 1 << 63
        if write:
            cleanup.enter_context(hold_write_lock(identity, lambda: _bind_lock_socket(identity)))
            for path in _block_devices_of(namespace.subsystem, nsid):
                cleanup.enter_context(lock_block_device(path, key=(identity, path)))
        return Drive(
            nbytes=namespace.nbytes,
            sector_bytes=namespace.sector_bytes,
            command_bytes=COMMAND_BYTES,
            identity=identity,
            route=Route("nvme", "spdk", address.trtype.lower()),
            flush=lambda: namespace.controller.flush(nsid),
            nsid=nsid,
            driver=namespace.controller.driver(),
            is_local=address.is_pci,
        )

    def close(self) -> None:
        self._is_closed = True
        for connection in self._connections.copy():
            connection.release(self)
        super().close()


def _bind_lock_socket(identity: int) -> int:
    """Shut other processes out by binding an abstract socket name, and return the descriptor.

    The kernel frees the name however the process ends. The socket never listens, so nothing can
    connect to it.
    """
    with socket.socket(socket.AF_UNIX) as lock_socket:
        try:
            lock_socket.bind(b"\0gpuio-spdk-%x" % identity)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            raise OSError(
                errno.EBUSY, "It is not written while another program writes it"
            ) from None
        return lock_socket.detach()


def _block_devices_of(subsystem: bytes, nsid: int) -> Iterator[str]:
    """Yield the block devices by which this machine's kernel reaches the same namespace."""
    for folder in Path("/sys/block").glob("nvme*"):
        try:
            its_subsystem = (folder / "device/subsysnqn").read_bytes().strip()
            its_nsid = int((folder / "nsid").read_text())
        except OSError:
            continue
        if (its_subsystem, its_nsid) == (subsystem, nsid) and Path("/dev", folder.name).exists():
            yield f"/dev/{folder.name}"
