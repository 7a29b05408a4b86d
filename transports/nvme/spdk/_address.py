"""Parses a URI with driver=spdk into a controller's address and a namespace ID."""

import re
from typing import NamedTuple

from gpuio.transports import Source

MAX_NSID = 0xFFFFFFFE
NVME_OF_PORT = "4420"
DISCOVERY_NQN = "nqn.2014-08.org.nvmexpress.discovery"

_PCI_ADDRESS = re.compile(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")
_MAX_LENGTHS = {"traddr": 256, "hostaddr": 256, "subnqn": 223, "hostnqn": 223}


class ControllerAddress(NamedTuple):
    """The fields of SPDK's transport ID, under SPDK's names. One that is not set is empty."""

    trtype: str
    adrfam: str
    traddr: str
    trsvcid: str
    subnqn: str
    priority: str
    hostnqn: str
    hostaddr: str
    hostsvcid: str

    @property
    def is_pci(self) -> bool:
        return self.trtype == "PCIE"

    @property
    def transport_id(self) -> str:
        return " ".join(f"{name}:{value}" for name, value in self._asdict().items() if value)

    def __str__(self) -> str:
        return self.traddr if self.is_pci else f"{self.traddr}:{self.trsvcid}/{self.subnqn}"


def parse(source: Source) -> tuple[ControllerAddress, int]:
    """Return the controller's address and the namespace ID, or raise ValueError."""
    try:
        if source.options["driver"] != "spdk":
            raise ValueError(f"unknown driver {source.options['driver']!r}: there is only spdk")
        fields = {name: source.options.get(name, "") for name in ControllerAddress._fields}
        return _parse_address(fields), _parse_nsid(source)
    except ValueError as error:
        raise ValueError(f"{source.text}: {error}") from None


def _parse_nsid(source: Source) -> int:
    number = re.fullmatch(r"/([0-9]{1,10})", source.path)
    if source.host or not number or not 0 < int(number[1]) <= MAX_NSID:
        raise ValueError("a namespace is a number from 1, as in nvme:///1?driver=spdk&traddr=...")
    return int(number[1])


def _parse_address(fields: dict[str, str]) -> ControllerAddress:
    """Check the fields, and fill in the defaults."""
    for name, value in fields.items():
        limit = _MAX_LENGTHS.get(name, 32)
        # In the text of a transport ID, a space would begin another field.
        if not re.fullmatch(f"[!-~]{{0,{limit}}}", value):
            raise ValueError(f"{name} takes up to {limit} ASCII characters, and no space")
    if not fields["traddr"]:
        raise ValueError("traddr is missing: the controller's PCI or network address")
    fields["trtype"] = fields["trtype"].upper() or "PCIE"
    if fields["trtype"] == "PCIE":
        if not (pci := _PCI_ADDRESS.fullmatch(fields["traddr"].lower())):
            raise ValueError("traddr is no PCI address, such as 0000:5e:00.0: else give a trtype")
        fields["traddr"] = f"{pci[1] or '0000'}:{pci[2]}"
    elif fields["trtype"] in ("TCP", "RDMA"):
        if not fields["subnqn"]:
            raise ValueError("subnqn is missing: the subsystem's name")
        # The discovery service has no namespaces, and SPDK connects to it in one call that no
        # timeout can end.
        if fields["subnqn"] == DISCOVERY_NQN:
            raise ValueError("subnqn is the discovery service's: name a subsystem that it lists")
        fields["adrfam"] = fields["adrfam"].upper() or (
            "IPV6" if ":" in fields["traddr"] else "IPV4"
        )
        fields["trsvcid"] = fields["trsvcid"] or NVME_OF_PORT
    return ControllerAddress(**fields)
