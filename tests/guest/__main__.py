"""Runs the tests of every guest, or of one: python -m tests.guest [GUEST [PYTEST ARGUMENT ...]]."""

import dataclasses
import importlib.util
import sys

from tests.guest.launcher import ADDRESS, Guest, GuestError, run


def namespace(nsid: int, sector_bytes: int, *settings: str, drive: str | None = None) -> list[str]:
    """Return QEMU's arguments for an NVMe namespace of 40 MiB, which starts as zeros.

    Its changes go to a file that QEMU removes.
    """
    drive = drive or "file=null-co://,file.size=40M,file.read-zeroes=on,snapshot=on"
    # The drive is throttled, because the one emulated CPU is too slow to build a backlog otherwise.
    drive += ",throttling.bps-total=200000000"
    sizes = [f"{kind}_block_size={sector_bytes}" for kind in ("logical", "physical")]
    device = ",".join([f"nvme-ns,drive=n{nsid},nsid={nsid}", *sizes, *settings])
    return ["-drive", f"{drive},format=raw,if=none,id=n{nsid}", "-device", device]


BAD_AT_20_MIB = (
    "file.driver=blkdebug,file.image.driver=null-co,file.image.size=40M,file.image.read-zeroes=on,"
    "file.inject-error.0.event=read_aio,file.inject-error.0.sector=40960"
)

GUESTS = {
    "memory": Guest(
        tests=["tests/guest/test_dax.py", "tests/guest/test_numa.py"],
        # Node 1 has memory and no CPU, as CXL memory does.
        qemu_arguments=[
            *("-object", "memory-backend-ram,id=near,size=1792M"),
            *("-object", "memory-backend-ram,id=far,size=256M"),
            *("-numa", "node,nodeid=0,cpus=0,memdev=near"),
            *("-numa", "node,nodeid=1,memdev=far"),
        ],
        # Two ranges of node 0 become persistent memory; nokaslr keeps the kernel off node 1.
        kernel_arguments=["memmap=64M!1024M", "memmap=64M!1280M", "nokaslr"],
        modules=["nd_e820", "dax_pmem", "device_dax", "nd_pmem"],
        setup=[
            "ndctl create-namespace -f -e namespace0.0 -m devdax --align 2M > /dev/null",
            "ndctl create-namespace -f -e namespace1.0 -m devdax --align 4K > /dev/null",
        ],
    ),
    "nvme": Guest(
        tests=["tests/guest/test_nvme.py"],
        qemu_arguments=[
            *("-device", "nvme,serial=gpuio-test"),
            *namespace(1, 512),
            *namespace(2, 512),
            *namespace(3, 4096),
            *namespace(4, 4096),
            *namespace(5, 512, drive=BAD_AT_20_MIB),
            *namespace(6, 512, "ms=8"),
        ],
        kernel_arguments=["loglevel=5"],  # This level shows commands that time out.
        modules=["nvme", "crc32c_generic", "ext4"],
        setup=["until [ -e /dev/ng0n6 ]; do sleep 1; done"],
        on_one_core=True,  # Otherwise QEMU 7.2 sometimes leaves throttled commands unanswered.
        seconds=1200,
    ),
    "spdk": Guest(
        tests=["tests/guest/test_spdk.py"],
        qemu_arguments=[
            # With another vendor, SPDK does not see how few address bits the IOMMU has.
            *("-cpu", "max,vendor=GenuineIntel"),
            *("-device", "intel-iommu,intremap=on"),
            *("-device", "nvme,serial=gpuio-test,addr=0x10"),
            *namespace(1, 512),
            *namespace(2, 4096),
        ],
        kernel_arguments=["intel_iommu=on", "hugepages=128"],
        modules=["nvme", "vfio-pci", "vfio_iommu_type1"],
        setup=["mkdir /run/huge", "mount -t hugetlbfs huge /run/huge"],
    ),
    "verbs": Guest(
        tests=["tests/guest/test_verbs.py"],
        modules=["crc32_generic", "rdma_rxe", "rdma_ucm", "ib_uverbs", "dummy"],
        conda_package="ucx=1.22",  # The wheel's UCX has no verbs, and Debian's 1.13 hangs.
        setup=[
            "export RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=true",
            "ulimit -l unlimited",
            "ip link set lo up",
            # This MTU allows the largest packets that RoCE has.
            "ip link add d0 mtu 9000 up type dummy",
            f"ip address add {ADDRESS} dev d0",
            "rdma link add rxe0 type rxe netdev d0",
        ],
        seconds=2400,
    ),
}
GUESTS["fabric"] = dataclasses.replace(GUESTS["verbs"], tests=["tests/guest/test_libfabric.py"])


def main(arguments: list[str]) -> int:
    for name in arguments[:1] or GUESTS:
        if name not in GUESTS:
            sys.exit(f"There is no guest {name!r}, only {', '.join(GUESTS)}")
        if name == "spdk" and not importlib.util.find_spec("gpuio.transports.nvme.spdk._binding"):
            print("Guest 'spdk' is skipped: it needs gpuio built with SPDK, which no registry has")
            continue
        try:
            if status := run(GUESTS[name], arguments[1:]):
                return status
        except GuestError as error:
            sys.exit(f"Guest {name!r} failed: {error}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
