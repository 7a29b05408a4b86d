"""GPUDirect Storage on a real tmpfs, with a cuFile that accepts its files."""

import pytest

from gpuio.transports.local import _gds
from tests.cli.doctor.test_trials import here, paths
from tests.transports.local.test_gds import MOUNT_REFUSAL

pytestmark = pytest.mark.system


def test_the_doctor_and_the_route_both_name_the_file_system(gds, mount, monkeypatch):
    monkeypatch.setattr(_gds.GdsSupport, "mount_refusal", MOUNT_REFUSAL)
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    chart = here(mount("-t", "tmpfs", "tmpfs"))
    why = "cuFile does not support tmpfs for DMA"
    assert "gds" not in paths(chart) and why in chart.obstacles["gds"] and not gds.reads
    assert any(why in problem.what for problem in chart.problems)
