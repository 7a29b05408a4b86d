"""A namespace of an SPDK controller, as a drive."""

import contextlib
import errno
import hashlib
import socket
from collections.abc import Iterator
from pathlib import Path

from gpuio._base.errors import UnavailableError
from gpuio.transports import Host, Route, Source
from gpuio.transports.nvme import Drive, DriveTransport, claim_block_device, shared_claim
from gpuio.transports.nvme.spdk import _address
from gpuio.transports.nvme.spdk._connections import Connection, connection_to


class SpdkTransport(DriveTransport):
    options = ("driver", "write", *_address.Address._fields)
    selecting_options = ("driver",)

    @classmethod
    def accepts(cls, source: Source) -> bool:
        return not source.root and "driver" in source.options

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._connections: set[Connection] = set()
        self._is_closed = False

    def check(self, source: Source) -> None:
        super().check(source)
        _address.parse(source)

    def locate(self, source: Source) -> str:
        return f"spdk:{_address.parse(source)[0]}"

    def attach(self, source: Source, write: bool, undo: contextlib.ExitStack) -> Drive:
        address, nsid = _address.parse(source)
        self._connections.add(connection := connection_to(address))
        try:
            found = connection.namespace(self, nsid)
        except UnavailableError as error:
            raise UnavailableError(f"{source.text}: {error}") from None
        finally:
            if self._is_closed:  # while this was stuck
                connection.leave(self)
        if found.metadata_bytes:
            raise OSError(
                errno.ENOTSUP, "Its sectors carry metadata, which only the kernel provides"
            )
        from gpuio.transports.nvme.spdk._binding import COMMAND_BYTES

        name = b"%d %s" % (nsid, found.subsystem or address.traddr.encode())
        identity = int.from_bytes(hashlib.sha256(name).digest()[:8]) | 1 << 63  # as no st_rdev is
        if write:
            undo.enter_context(shared_claim(identity, lambda: _claim(identity)))
            for path in _block_devices_of(found.subsystem, nsid):
                undo.enter_context(claim_block_device(path, key=(identity, path)))
        return Drive(
            nbytes=found.nbytes,
            sector_bytes=found.sector_bytes,
            command_bytes=COMMAND_BYTES,
            identity=identity,
            route=Route("nvme", "spdk", address.trtype.lower()),
            flush=lambda: found.controller.flush(nsid),
            nsid=nsid,
            driver=found.controller.driver(),
            is_local=address.is_pci,
        )

    def close(self) -> None:
        self._is_closed = True
        for connection in self._connections.copy():
            connection.leave(self)
        super().close()


def _claim(identity: int) -> int:
    """A name that nothing can connect to, and that goes with its process."""
    with socket.socket(socket.AF_UNIX) as holder:
        try:
            holder.bind(b"\0gpuio-spdk-%x" % identity)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            raise OSError(
                errno.EBUSY, "It is not written while another program writes it"
            ) from None
        return holder.detach()


def _block_devices_of(subsystem: bytes, nsid: int) -> Iterator[str]:
    """This machine's kernel may be connected to the same namespace."""
    for folder in Path("/sys/block").glob("nvme*"):
        try:
            its = (
                (folder / "device/subsysnqn").read_bytes().strip(),
                int((folder / "nsid").read_text()),
            )
        except OSError:
            continue
        if its == (subsystem, nsid) and Path("/dev", folder.name).exists():
            yield f"/dev/{folder.name}"
