"""python -m tests.guest [GUEST [PYTEST ARGUMENT ...]]: runs the tests of every guest, or of one."""

import sys

from tests.guest.launcher import ADDRESS, Guest, GuestError, run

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
    "verbs": Guest(
        tests=["tests/guest/test_verbs.py"],
        modules=["crc32_generic", "rdma_rxe", "rdma_ucm", "ib_uverbs", "dummy"],
        conda_package="ucx=1.22",  # the wheel's has no verbs, and Debian's 1.13 hangs
        setup=[
            "export RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=true",
            "ulimit -l unlimited",
            "ip link set lo up",
            "ip link add d0 mtu 9000 up type dummy",  # for the largest packets that RoCE has
            f"ip address add {ADDRESS} dev d0",
            "rdma link add rxe0 type rxe netdev d0",
        ],
        seconds=1200,
    ),
}


def main(arguments: list[str]) -> int:
    for name in arguments[:1] or GUESTS:
        if name not in GUESTS:
            sys.exit(f"There is no guest {name!r}, only {', '.join(GUESTS)}")
        try:
            if status := run(GUESTS[name], arguments[1:]):
                return status
        except GuestError as error:
            sys.exit(f"Guest {name!r} failed: {error}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
