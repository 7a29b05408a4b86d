"""The doctor on this machine."""

import asyncio
import errno
import json
import os
import select
import subprocess
import sys
import tempfile
import time

import pytest

import gpuio
from gpuio.cli import doctor, main
from gpuio.cli.doctor import _isolation, _network, _probes, _transfers
from gpuio.cli.doctor._probes import ProbeArgs
from gpuio.transports.engine import _engine
from gpuio.transports.remote import _ucxx
from tests import gpu
from tests.cli import commands
from tests.support import same


@pytest.fixture(autouse=True)
def _no_rdma_device(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")


def examine_in_process(source):
    """Run the probes in this process, where the tests can control the stand-in driver."""
    args, results = ProbeArgs(str(source), None), {"network": {"missing": "not tried"}}
    for name in ("gpus", "storage", "kvikio"):
        results[name] = {}
        for facts in _probes.PROBES[name](args):
            results[name] |= facts
    return doctor.examine(args, results)


def intact_paths(findings):
    """Return the path of each route whose bytes came intact."""
    return [route["path"] for route in findings.routes if route["intact"]]


def test_it_needs_no_gpu_and_no_extras(tmp_path):
    (tmp_path / "site").mkdir()
    hide = "import sys; sys.modules.update(dict.fromkeys(['cupy', 'kvikio', 'ucxx', 'torch']))"
    (tmp_path / "site/sitecustomize.py").write_text(hide)
    bare = {**commands.NO_GPU, "PYTHONPATH": f"{tmp_path}/site:{commands.ROOT}"}
    status, output, errors = commands.run("doctor", "--require=gpu", cwd=tmp_path, environment=bare)
    assert (status, errors) == (1, "") and len(output.splitlines()) <= 24
    assert "UCXX is not installed" in output and "to host memory" in output
    assert "FAILED   gpu is required, but no GPU can be used" in output


def test_with_a_gpu_the_verdict_is_a_request_s_own_route_and_nothing_is_left(
    tmp_path, with_a_gpu, cufile_json
):
    """The real cuFile is loaded, which drops a log wherever it runs."""
    environment = {**with_a_gpu, "HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    arguments = "doctor", "--json", "--require", "gpu"
    status, output, errors = commands.run(*arguments, cwd=tmp_path, environment=environment)
    report = json.loads(output)
    assert (status, errors, report["unmet"], os.listdir(tmp_path)) == (0, "", {}, [])
    assert report["gpu"]["devices"][0]["memory_bytes"] > 1 << 30
    assert report["gds"]["use_pci_p2pdma"] and report["gds"]["kvikio"]["version"]
    assert [(x["device"], x["intact"]) for x in report["routes"]] == [("cuda:0", True)] * 2
    assert report["works"]["gds"] == (report["routes"][0]["path"] == "gds")
    assert report["works"]["gds"] or "gds" in [problem["topic"] for problem in report["problems"]]


async def test_the_routes_are_those_that_a_program_gets(ctx, path):
    for found in examine_in_process(path).routes:
        request = ctx.read(f"{found['transport']}://{path}", gpu.GpuArray(bytearray(1 << 20)))
        await request
        assert request.route == tuple(found[field] for field in gpuio.Route._fields)


def test_gds_counts_only_when_cufile_moved_the_bytes(tmp_path, gds):
    findings = examine_in_process(tmp_path)
    assert intact_paths(findings)[0] == "gds" and not findings.obstacles["gds"] and gds.reads
    gds.ios_left = 0
    findings = examine_in_process(tmp_path)
    assert "cuFile failed" in findings.obstacles["gds"] and findings.has_problem("gds")


def test_a_file_is_only_read_and_stays_cached(path, content, gds):
    before = path.stat().st_mtime_ns
    assert intact_paths(examine_in_process(path)) == ["gds", "page-cache"]
    file = _engine.open(os.fsencode(path), os.O_RDONLY, 0, False)
    assert file.is_cached(0, content.size)
    file.close()
    assert path.stat().st_mtime_ns == before and same(path.read_bytes(), content)


def test_a_folder_that_cannot_be_written_is_tried_on_a_file_in_it(tmp_path, monkeypatch):
    def refuse(**_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    (tmp_path / "empty").touch()
    os.mkfifo(tmp_path / "fifo")
    assert (
        "(Read-only file system), and it has none to read"
        in examine_in_process(tmp_path).obstacles["gds"]
    )
    (tmp_path / "shard").mkdir()
    (tmp_path / "shard/100% ?").write_text("short")
    assert len(intact_paths(examine_in_process(tmp_path))) == 2


def test_wrong_bytes_are_noticed(tmp_path, monkeypatch):
    read = _transfers._read
    monkeypatch.setattr(_transfers, "_read", lambda *how: (read(*how)[0], bytes(how[-1])))
    assert "WRONG BYTES" in examine_in_process(tmp_path).problems[-1].what


def test_a_gpu_that_fails_its_probe_does_not_count(tmp_path, cuda):
    cuda.fail_copies = 1
    findings = examine_in_process(tmp_path)
    assert "ILLEGAL_ADDRESS" in findings.obstacles["gpu"] and findings.has_problem("gpu")


@pytest.mark.ucx
def test_ucx_sends_to_itself_and_tells_by_which_transports():
    """Loopback stands in for the RDMA ports that the probe would use."""
    assert asyncio.run(_network._probe_loopback(_ucxx.new_context("lo")))["link"].transports


def test_a_server_and_a_region_are_tried_by_their_own_routes(remote, path, shm):
    findings = examine_in_process(f"{remote}?via=tcp")
    assert (
        intact_paths(findings) == ["tcp"]
        and findings.obstacles["rdma"] == "the bytes took the path tcp"
    )
    with gpuio.Context() as ctx:
        ctx.write("mem://localhost/kv", b"bytes")
        assert [
            route["transport"] for route in examine_in_process("mem://localhost/kv").routes
        ] == ["mem"]


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (["/dev/null"], "neither a file nor a folder"),
        (["ftp://x/y"], "unknown scheme"),
        (["--device", "tpu"], "unknown device"),
        (["--timeout", "nan"], "positive number"),
    ],
)
def test_a_bad_argument_is_one_line(capsys, arguments, why):
    assert main(["doctor", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert why in line


@pytest.mark.parametrize(
    ("failure", "why"),
    [("time.sleep(1000)", "no answer in 8 s"), ("os.abort()", "crashed"), ("1 / 0", "by zero")],
)
def test_a_probe_that_hangs_or_dies_costs_only_its_own_answer(tmp_path, monkeypatch, failure, why):
    program = f"""if True:
        import os, time
        from gpuio.cli.doctor import _isolation, _transfers
        _transfers._read = lambda *_: {failure}
        _isolation.child_main()
    """
    monkeypatch.setattr(_isolation, "CHILD_PROGRAM", program)
    monkeypatch.chdir(tmp_path)
    started = time.monotonic()
    results = _isolation.run(
        ["storage", "gpus"], ProbeArgs(".", None), 8 if "sleep" in failure else 90
    )
    assert why in results["storage"]["failure"] and results["storage"]["path"] == str(tmp_path)
    assert "failure" not in results["gpus"]
    assert time.monotonic() - started < 90 and not os.listdir()


def test_a_killed_doctor_takes_its_probes_with_it(tmp_path):
    os.mkfifo(lifeline := tmp_path / "lifeline")
    hang = f"""if True:
        import time
        from gpuio.cli.doctor import _isolation, _transfers
        _transfers._read = lambda *_: (open({str(lifeline)!r}, "w"), time.sleep(100))
        _isolation.child_main()
    """
    program = f"""if True:
        from gpuio.cli.doctor import _isolation, _probes
        _isolation.CHILD_PROGRAM = {hang!r}
        _isolation.run(["storage"], _probes.ProbeArgs({str(tmp_path)!r}, "cpu"), 100)
    """
    with subprocess.Popen([sys.executable, "-c", program]) as process, lifeline.open() as held:
        process.kill()
        assert select.select([held], [], [], 30)[0]


def test_a_bad_setting_of_kvikio_s_is_a_problem_among_the_rest(tmp_path, with_a_gpu, cufile_json):
    environment = {**with_a_gpu, "KVIKIO_COMPAT_MODE": "maybe"}
    report = json.loads(commands.run("doctor", "--json", cwd=tmp_path, environment=environment)[1])
    assert [route["intact"] for route in report["routes"]] == [True, True]
    assert any("mode: maybe" in problem["what"] for problem in report["problems"])


def test_probes_take_turns_on_a_gpu_that_is_in_exclusive_mode(tmp_path, monkeypatch):
    program = f"""if True:
        import fcntl, time
        from gpuio.cli.doctor import _isolation
        def probe(_):
            try:
                card = open({str(tmp_path / "card")!r}, "w")
                fcntl.flock(card, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OSError("The GPU reported CUDA_ERROR_DEVICE_UNAVAILABLE") from None
            time.sleep(0.5)
            yield dict(worked=True)
        _isolation.PROBES.update(gpus=probe, storage=probe)
        _isolation.child_main()
    """
    monkeypatch.setattr(_isolation, "CHILD_PROGRAM", program)
    results = _isolation.run(["storage", "gpus"], ProbeArgs(".", None), 90)
    assert list(results.values()) == [{"worked": True, "log": []}] * 2
