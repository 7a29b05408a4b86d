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
    """An NVMe namespace, on PCI or over a fabric, by SPDK's driver in user space.

    `nvme:///1?driver=spdk&traddr=0000:5e:00.0` is namespace 1 of that controller, and behaves as
    any other raw drive. The route's engine is `spdk`, and its path is the transport type. The
    driver is built if `pkg-config` finds SPDK when gpuio is installed from source. It has run with
    SPDK 26.05, built `--with-shared`.

    <!-- not run: it needs SPDK and a controller -->
    ```sh
    PKG_CONFIG_PATH=/opt/spdk/lib/pkgconfig pip install --no-cache-dir .
    gpuio doctor 'nvme:///1?driver=spdk&trtype=tcp&traddr=10.0.0.7&subnqn=nqn.2016-06.io.spdk:a'
    ```

    The options are the fields of SPDK's transport ID.

    | Option | Default |
    |---|---|
    | `traddr` | None. It is a PCI or network address |
    | `trtype` | `pcie`. The others are `tcp` and `rdma` |
    | `subnqn` | None. A fabric needs it |
    | `trsvcid`, `adrfam` | 4420, and the family of `traddr` |
    | `priority`, `hostnqn`, `hostaddr`, `hostsvcid` | SPDK's own |

    - A controller on PCI must be bound to `vfio-pci` first, since gpuio never takes one from the
      kernel. It needs 128 MiB of free huge pages. A fabric needs none.
    - Each controller is one target, and stays connected until the context closes. It is polled only
      while commands are in flight, and is sent no keep-alive.
    - Commands use the engine's own memory, so one that is lost cannot touch your buffer.
    - Two targets with one `subnqn` count as one. While a namespace is in use on either, writes to
      that number are refused on both. gpuio cannot see whether another host uses a namespace.
    - SPDK starts once in a process, at its first use. A child that is forked later cannot use it.

    After any of these failures, the next open connects again.

    | Error | Cause |
    |---|---|
    | `EHOSTDOWN` | The controller is silent for 30 s, or on a fabric is not ready within 30 s |
    | `ECONNRESET` | The connection broke |
    | `ECONNREFUSED` | The host has not answered TCP's connect in 10 s |
    | `ENOTCONN` | The controller grants no IO queue |

    A write that fails by silence or a broken connection may still reach the drive. SPDK cannot
    cancel an attempt to connect, so the connection to a controller that never gets ready stays
    until the process ends. The 10 s are SPDK's `tcp_connect_timeout_ms`, from 25.05 on, and a value
    that the application has set is kept.
    """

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
