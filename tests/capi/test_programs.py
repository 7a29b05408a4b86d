"""libgpuio in programs that have no Python of their own."""

import os
import shlex
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from gpuio import capi
from gpuio.cli import bench, config, main
from gpuio.cli.bench._fixture import MIN_FILE_BYTES, BenchFixture, BenchSettings
from tests import gpu
from tests.capi.programs import STRICT, build, run
from tests.fabric import VIA
from tests.remote import ServerProcess
from tests.support import ROOT, same

HERE, EXAMPLES = Path(__file__).parent, ROOT / "examples/c"
LIBPYTHON = Path(
    sysconfig.get_config_var("LIBDIR"), f"libpython{sysconfig.get_python_version()}.so.1.0"
)

pytestmark = pytest.mark.skipif(not LIBPYTHON.exists(), reason="needs Python's shared library")


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return build(HERE / "host.c", tmp_path_factory.mktemp("host"))


@pytest.mark.parametrize(
    "case", ["again", "threads", "too_large", "left_open", "masks", "daemonic", "folder_as_input"]
)
def test_a_program_runs_with_no_variable_set(host, path, case):
    assert run(host, case, path) == ""


@pytest.mark.parametrize("stack_bytes", [48 << 10, 280 << 10])
def test_a_thread_with_a_small_stack_may_make_every_call(host, path, content, stack_bytes):
    assert run(host, "small_stack", path, STACK_BYTES=str(stack_bytes)) == "file"
    assert same(host.with_name("found").read_bytes(), content[7:5007])


def test_a_thread_is_not_cancelled_while_it_starts_python(host):
    assert run(host, "cancelled") == ""


def test_a_call_before_any_init_says_so(host):
    assert "call gpuio_init first" in run(host, "before_init")


@pytest.mark.parametrize("via", [None, "tcp", pytest.param("ucx", marks=pytest.mark.ucx), VIA])
def test_no_handler_mask_or_locale_is_changed_and_ctrl_c_still_kills(request, host, path, via):
    source = (
        f"{request.getfixturevalue('remote')}/{path.name}?via={via}&fallback=false" if via else path
    )
    assert (
        run(host, "signals", source, status=-signal.SIGINT, LANG="C.UTF-8", PYTHONFAULTHANDLER="1")
        == ""
    )


@pytest.mark.parametrize("name", ["PYTHONFAULTHANDLER", "PYTHONDEVMODE"])
def test_python_does_not_take_the_handlers_of_faults_even_as_it_starts(host, tmp_path, name):
    report = "import faulthandler; print(faulthandler.is_enabled(), flush=True)"
    (tmp_path / "sitecustomize.py").write_text(report)
    output = run(host, "variable", name, PYTHONPATH=str(tmp_path), **{name: "yes"})
    assert output.splitlines() == ["False", "yes"]


def test_a_server_that_dies_is_an_error_and_no_sigpipe(host, path):
    with ServerProcess(path.parent, "--writable") as server:
        run(host, "dead_server", f"{server.url}/{path.name}", PID=str(server.process.pid))


def test_a_forked_child_is_refused_and_its_parent_goes_on(host, path):
    assert "forked child" in run(host, "forked", path)


def test_a_program_s_own_python_is_joined_and_its_end_is_survived(host, path):
    paths = os.pathsep.join([*site.getsitepackages(), *sys.path])
    output = run(host, "with_python", path, LIBPYTHON=str(LIBPYTHON), PYTHONPATH=paths)
    assert output.splitlines() == ["True", "the program has ended the Python that gpuio had joined"]


@pytest.mark.parametrize(
    ("script", "why"),
    [
        (None, "cannot be run (No such file or directory)"),
        (
            "echo gpuio needs Python 3.11 or later",
            "does not start as a Python for gpuio: gpuio needs",
        ),
        ("seq 100000; exit 1", "for gpuio: 100000"),
        (r"printf '\ngpuio:3.12.\n/x/python\n\n'", "no shared library: install libpython3.12,"),
        (r"printf '\ngpuio:3.12.\n/x/python\n/etc/passwd\n'", "/etc/passwd: "),
    ],
)
def test_an_unusable_python_is_named_and_another_can_be_tried(host, tmp_path, script, why):
    if script:
        (tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "python").chmod(0o755)
    assert why in run(host, "init", tmp_path / "python")


def test_a_stray_pythonhome_is_an_error_and_no_abort(host):
    assert run(host, "init", PYTHONHOME="/nowhere").endswith("(PYTHONHOME is set)")


def test_a_python_without_the_packages_says_which_is_missing(host, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    output = run(host, "init", GPUIO_PYTHON=f"{tmp_path}/bare/bin/python")
    assert f"{tmp_path}/bare/bin/python cannot import gpuio (No module named" in output


@pytest.mark.parametrize("locale", [{}, {"LANG": "C.UTF-8"}])
def test_a_name_keeps_its_bytes_in_any_locale(tmp_path, locale):
    program, name = build(EXAMPLES / "checksum.c", tmp_path), os.fsdecode("é%s".encode() + b"\xff")
    assert run(program, name, status=1, **locale) == f"checksum: {name}: No such file or directory"
    (tmp_path / name).write_bytes(b"\1\2")
    assert run(program, name, **locale) == "2 bytes, whose sum is 3"


def test_the_cpp_header_s_owners_clean_up_and_never_commit(tmp_path, path, content):
    output = run(build(HERE / "owners.cpp", tmp_path), path)
    assert output == f"{path}.missing: No such file or directory"
    assert same(path.read_bytes(), bytes(content[:8]) + b"abcd" + bytes(content[12:]))


def test_the_cpp_header_suits_the_latest_standard_too():
    command = ["c++", "-std=c++20", *STRICT, "-fsyntax-only", *config.cflags()]
    assert subprocess.run([*command, EXAMPLES / "table.cpp"]).returncode == 0


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cuda_example_builds_and_on_a_gpu_gets_the_sum(tmp_path, path, content):
    architecture = "-arch=native" if gpu.IS_REAL else "-arch=sm_90"
    command = ["nvcc", architecture, EXAMPLES / "sum.cu", *config.cflags(), *config.libs()]
    subprocess.run([*command, "-o", tmp_path / "sum"], check=True)
    if not gpu.IS_REAL:
        pytest.skip("it builds; running it needs a GPU")
    total = content[: content.size // 4 * 4].view(np.uint32).sum(dtype=np.uint64)
    assert run(tmp_path / "sum", path, **os.environ) == f"Read whole: {total}\nOn demand: {total}"


def test_the_benchmark_s_program_reads_into_a_gpu_and_notices_a_wrong_bit(tmp_path, with_a_gpu):
    program = build(Path(bench.__file__).with_name("from_c.c"), tmp_path, "-D_GNU_SOURCE")
    fixture = BenchFixture(BenchSettings(tmp_path, MIN_FILE_BYTES, 1, 1, gpu=False))
    fixture.make_file()

    def output():
        command, environment = (
            [program, fixture.path, str(MIN_FILE_BYTES), "gpu"],
            os.environ | with_a_gpu,
        )
        done = subprocess.run(command, input="\n", env=environment, capture_output=True, text=True)
        return done.stdout + done.stderr

    assert float(output()) > 0
    with open(fixture.path, "r+b") as file:
        file.write(b"?")
    assert output() == "wrong bytes arrived\n"


def test_the_library_exports_just_what_the_header_declares():
    table = subprocess.check_output(["nm", "-D", "--defined-only", capi.LIBRARY], text=True)
    names = [line.split()[-1] for line in table.splitlines()]
    header = (ROOT / "gpuio/include/gpuio.h").read_text()
    assert [name for name in names if f"{name}(" not in header] == []
    assert len(names) == len(
        [x for x in header.splitlines() if x.startswith(("int", "const", "double"))]
    )


def test_the_command_prints_flags_that_a_shell_can_take(capsys, monkeypatch, tmp_path):
    (folder := tmp_path / "my $env's").mkdir()
    monkeypatch.setattr(capi, "LIBRARY", folder / "libgpuio.so")
    assert main(["config"]) == 1 and "has not been built" in capsys.readouterr().err
    capi.LIBRARY.touch()
    assert main(["config", "--libs"]) == 0
    assert shlex.split(capsys.readouterr().out)[0] == f"-L{folder}"
