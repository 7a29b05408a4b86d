"""SPDK on PCI: QEMU's controller, behind its IOMMU. The kernel's driver checks the bytes."""

import os
from pathlib import Path

import pytest

from tests.support import MiB, noise, run_python, same, wait_until

SLOT = "0000:00:10.0"
DEVICE = Path("/sys/bus/pci/devices", SLOT)
PROGRAM = """
    import sys, gpuio
    from tests.support import MiB, blank, noise, same
    with gpuio.Context() as ctx:
        for nsid in (1, 2):
            uri, data = f"nvme:///{nsid}?driver=spdk&traddr={sys.argv[1]}", noise(3 * MiB, nsid)
            try:
                request = ctx.write(f"{uri}&write=true", data, 777, durable=True, wait=False)
                request.result()
            except OSError as error:
                print(error.strerror)
                break
            ctx.read(uri, out := blank(data.size), 777)
            print(request.route.path, same(out, data))
"""


def bind(driver):
    if (DEVICE / "driver").exists():
        (DEVICE / "driver/unbind").write_text(SLOT)
    (DEVICE / "driver_override").write_text(driver)
    Path("/sys/bus/pci/drivers_probe").write_text(SLOT)


def namespaces():
    wait_until(lambda: len(list(DEVICE.glob("nvme/*/nvme*n*/nsid"))) == 2)
    assert next(DEVICE.glob("nvme/*/serial")).read_text().strip() == "gpuio-test"
    return {int(x.read_text()): x.parent.name for x in DEVICE.glob("nvme/*/nvme*n*/nsid")}


@pytest.fixture(autouse=True)
def _bound_to_the_kernel():
    bind("nvme")
    namespaces()


def test_a_controller_that_the_kernel_has_is_left_to_it():
    assert "vfio-pci" in run_python(PROGRAM, SLOT, seconds=300) and namespaces()


def test_what_spdk_writes_the_kernel_reads():
    bind("vfio-pci")
    assert run_python(PROGRAM, SLOT, seconds=300).splitlines() == ["pcie True"] * 2
    bind("nvme")
    for nsid, name in namespaces().items():
        with open(f"/dev/{name}", "rb") as file:
            found = os.pread(file.fileno(), 3 * MiB + 2, 776)
        assert same(found, b"\0" + bytes(noise(3 * MiB, nsid)) + b"\0")
