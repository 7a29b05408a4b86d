"""What this machine has for RDMA, as far as the kernel tells without opening a device."""

import contextlib
import fcntl
import ipaddress
import socket
import struct
from pathlib import Path

from gpuio.transports.remote.connection import is_loopback

ROOT = Path("/")
SIOCGIFADDR = 0x8915
PEER_MEMORY = (
    "sys/module/nvidia_peermem",
    "sys/module/nv_peer_mem",
    "sys/kernel/mm/memory_peers/nv_mem",
)


def rdma_ports() -> list[str]:
    """Those that are up, by UCX's names for them."""
    ports = []
    for port in sorted(ROOT.glob("sys/class/infiniband/*/ports/*")):
        with contextlib.suppress(OSError):
            if "ACTIVE" in (port / "state").read_text():
                ports.append(f"{port.parents[1].name}:{port.name}")
    return ports


def has_soft_roce() -> bool:
    return any(ROOT.glob("sys/class/infiniband/*/parent"))


def can_reach_gpu_memory() -> bool:
    """Whether an RDMA card could: by the peer memory module, or the open driver's DMA-BUF."""
    if not any(ROOT.glob("sys/class/infiniband/*/device/driver")):  # Soft-RoCE has none
        return False
    with contextlib.suppress(OSError):
        if "Open Kernel Module" in (ROOT / "proc/driver/nvidia/version").read_text():
            return True
    return any((ROOT / module).exists() for module in PEER_MEMORY)


def devices_for(address: str) -> str:
    """The only ones that UCX may use, for a connection that has this address at our end."""
    if is_loopback(address):
        return "lo"
    return ",".join([*rdma_ports(), *_interfaces_with(address)])


def _interfaces_with(address: str) -> list[str]:
    parsed = ipaddress.ip_address(address.partition("%")[0])
    packed = (getattr(parsed, "ipv4_mapped", None) or parsed).packed
    if len(packed) == 16:
        rows = map(str.split, (ROOT / "proc/net/if_inet6").read_text().splitlines())
        return [row[-1] for row in rows if row[0] == packed.hex()]
    names = []
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no address
                answer = fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("40s", name.encode()))
                names += [name] * (answer[20:24] == packed)
    return names
