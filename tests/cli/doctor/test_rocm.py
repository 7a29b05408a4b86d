"""The commands on machines with AMD's GPUs: made-up ones, and the stand-in."""

import json

import pytest

from tests import fakes
from tests.cli import commands

NO_DEVICE = "no AMD GPU can be used: HIP reports hipErrorNoDevice"


@pytest.fixture
def machine(machine):
    machine.results["rocm"] = {"missing": "no AMD GPU can be used", "has_runtime": False}
    return machine


@pytest.fixture(scope="module")
def with_hip(tmp_path_factory):
    root = tmp_path_factory.mktemp("rocm")
    (root / "lib").mkdir()
    fakes.build_hip(root / "lib", 6)
    return {**commands.NO_GPU, "ROCM_PATH": str(root), "UCX_NET_DEVICES": "lo"}


def add_a_card(machine):
    machine.write_files(
        "sys/bus/pci/devices/0000:e0:00.0", vendor="0x1002", **{"class": "0x120000"}
    )


def test_no_hip_is_a_line_and_no_problem_even_with_an_amd_card_beside_nvidia_s(machine):
    add_a_card(machine)
    findings = machine.examine()
    assert (
        dict(findings.rows)["ROCm"] == "no HIP runtime (libamdhip64.so)" and not findings.problems
    )


@pytest.mark.parametrize(
    ("files", "has_runtime", "fix"),
    [
        ([], False, "modprobe amdgpu"),
        (["sys/module/amdgpu"], False, "--device /dev/kfd"),
        (["sys/module/amdgpu", "dev/kfd"], False, "install ROCm"),
        (["sys/module/amdgpu", "dev/kfd"], True, "unset HIP_VISIBLE_DEVICES"),
    ],
)
def test_a_card_that_cannot_be_used_has_its_fix(machine, monkeypatch, files, has_runtime, fix):
    add_a_card(machine)
    machine.remove_gpu_driver("libcuda cannot be loaded")
    machine.write_files("", **dict.fromkeys(files, ""))
    machine.results["rocm"] = {"missing": NO_DEVICE, "has_runtime": has_runtime}
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    (problem,) = [problem for problem in machine.examine().problems if problem.topic == "rocm"]
    assert NO_DEVICE in problem.what and fix in problem.fix


def test_a_gpu_that_fails_its_probe_does_not_meet_the_requirement(machine):
    machine.results["rocm"] = {"tried": "rocm:0", "failure": "the GPU gave back wrong bytes"}
    findings = machine.examine()
    assert (
        findings.has_problem("rocm")
        and findings.obstacles["gpu"] == "the GPU gave back wrong bytes"
    )


def test_a_like_machine_would_not_reach_an_amd_gpu_by_rdma(machine):
    machine.remove_gpu_driver("libcuda cannot be loaded")
    assert machine.examine().obstacles["rdma"] is None
    machine.results["rocm"] = {"tried": "rocm:0"}
    assert machine.examine().obstacles["rdma"] == "UCXX cannot reach the memory of an AMD GPU"


def test_the_doctor_reads_into_an_amd_gpu_and_says_that_it_is_untried(tmp_path, with_hip):
    arguments = "doctor", "--device=rocm:1", "--require=gpu"
    status, output, errors = commands.run(*arguments, cwd=tmp_path, environment=with_hip)
    assert (status, errors) == (0, "") and "none of NVIDIA's" in output
    assert "2 x AMD stand-in, 64 GiB; HIP 6.2; gpuio has not yet run on AMD" in output

    report = json.loads(commands.run(*arguments, "--json", cwd=tmp_path, environment=with_hip)[1])
    assert [(x["device"], x["intact"]) for x in report["routes"]] == [("rocm:1", True)] * 2
    assert report["rocm"]["tried"] == "rocm:1" and not report["works"]["gds"]


def test_check_compares_what_it_copies_back(tmp_path, with_hip):
    arguments = "check", "--device=rocm", "-s", "3"
    status, output, _ = commands.run(*arguments, cwd=tmp_path, environment=with_hip)
    assert status == 0 and "as copied back from the GPU" in output
