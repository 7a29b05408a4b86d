"""The doctor's line for libfabric."""

import json

from gpuio.cli.doctor import _libfabric
from gpuio.transports.remote import backends
from tests import fabric
from tests.cli import commands


def test_its_absence_is_no_problem_and_the_facts_say_what_to_install(machine, monkeypatch):
    monkeypatch.setattr(backends, "binding_path", lambda: None)
    (machine.results["libfabric"],) = _libfabric.probe()
    findings = machine.examine()
    assert dict(findings.rows)["Fabric"].startswith("no libfabric") and not findings.problems
    assert "libfabric-dev" in findings.facts["libfabric"]["why_unusable"]


def test_a_provider_that_cannot_reach_the_gpu_is_said_to_stage(machine):
    machine.results["libfabric"]["reaches_gpu_memory"] = False
    assert dict(machine.examine().rows)["Fabric"].endswith("on mlx5_0; GPU memory is staged")


def test_a_probe_that_fails_is_a_problem(machine):
    machine.results["libfabric"] = {"version": "1.22", "failure": "it crashed"}
    (problem,) = machine.examine().problems
    assert problem.what == "libfabric does not work: it crashed" and "FI_LOG_LEVEL" in problem.fix


class TestOnThisMachine:
    pytestmark = fabric.NEEDED

    def report(self, folder, provider):
        only = {"FI_PROVIDER": provider, "UCX_NET_DEVICES": "lo"}
        status, output, errors = commands.run("doctor", folder, "--json", environment=only)
        assert (status, errors) == (0, "")
        return json.loads(output)["libfabric"]

    def test_the_tcp_provider_carries_bytes_on_loopback(self, tmp_path):
        found = self.report(tmp_path, "tcp,ofi_rxm")
        assert found["providers"][0].startswith("tcp") and found["version"]
        assert (found["device"], found["why_unusable"]) == ("lo", None)

    def test_a_variable_that_hides_every_provider_is_named(self, tmp_path):
        assert "unset FI_PROVIDER" in self.report(tmp_path, "udp")["why_unusable"]
