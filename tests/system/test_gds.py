"""GPUDirect Storage on a real tmpfs, with a cuFile that accepts its files."""

import pytest

from gpuio.transports.local import _gds
from tests.cli.doctor.test_probes import examine_in_process, intact_paths
from tests.transports.local.test_gds import MOUNT_REFUSAL

pytestmark = pytest.mark.system


def test_the_doctor_and_the_route_both_name_the_file_system(gds, mount, monkeypatch):
    monkeypatch.setattr(_gds.GdsSupport, "mount_refusal", MOUNT_REFUSAL)
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    findings = examine_in_process(mount("-t", "tmpfs", "tmpfs"))
    why = "cuFile does not support tmpfs for DMA"
    assert "gds" not in intact_paths(findings)
    assert why in findings.obstacles["gds"] and not gds.reads
    assert any(why in problem.what for problem in findings.problems)
