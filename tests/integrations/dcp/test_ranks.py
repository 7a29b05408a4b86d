"""FSDP2 under torchrun, on gloo and loopback. ranks.py has the checks."""

import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.transports.objects.nginx import free_port

pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks


def torchrun(ranks, folder):
    """Run ranks.py, and return the steps and the loss that the example has printed at its end."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    done = subprocess.run(
        [*launcher, *loopback, "-m", "tests.integrations.dcp.ranks", folder],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    steps, loss = re.search(r"After steps (.*), the loss is ([\d.]+)\.", done.stdout).groups()
    return steps, float(loss)


@pytest.mark.timeout(400)
def test_what_two_ranks_save_loads_with_one_and_with_three(tmp_path):
    first_steps, first_loss = torchrun(2, tmp_path)
    later_steps, later_loss = torchrun(3, tmp_path)
    assert (first_steps, later_steps) == ("1 to 20", "21 to 40") and later_loss < first_loss
