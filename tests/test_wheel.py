"""Each form of gpuio, installed into an environment of its own, and used outside the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.capi.programs import run
from tests.support import ROOT

pytestmark = [pytest.mark.wheel, pytest.mark.timeout(600)]

PIP = '"an environment/bin/python" -m pip --quiet --disable-pip-version-check'

# conda's Python is built against old system headers, so it lacks the newer constants and calls.
# This program prints those that gpuio uses.
NAMES_THAT_THE_PYTHON_LACKS = r"""
import pathlib, re, gpuio
source = "".join(file.read_text() for file in pathlib.Path(*gpuio.__path__).rglob("*.py"))
used = re.findall(r"(?<![\w.])(errno|fcntl|mmap|os|resource|select|signal|socket)\.(\w+)", source)
print(sorted({pair for pair in used if not hasattr(__import__(pair[0]), pair[1])}))
"""


def shell(command, folder, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment = inherited | {"PYTHON": sys.executable} | environment
    subprocess.run(["bash", "-euc", command], cwd=folder, env=environment, check=True)


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    """A folder with a git repository of this tree, its sdist, and the wheel built from that."""
    top = tmp_path_factory.mktemp("distributions")
    script = """
        mkdir repository
        git -C "$ROOT" ls-files -z --cached --others --exclude-standard |
            tar -C "$ROOT" --null --ignore-failed-read -cT - | tar -C repository -x
        git -C repository init --quiet
        git -C repository add --all
        git -C repository -c user.name=tests -c user.email= commit --quiet --message=all
        "$PYTHON" -m build --outdir . repository > build.log
    """
    shell(script, top, ROOT=str(ROOT))
    return top


def install(what, folder, python=sys.executable):
    """Install into a new virtual environment, and return that environment's bin folder."""
    script = f'"$PYTHON" -m venv "an environment" && {PIP} install "$WHAT"'
    shell(script, folder, PYTHON=str(python), WHAT=str(what))
    return folder / "an environment/bin"


def python_of(version, folder):
    if sys.version.startswith(f"{version}."):
        return sys.executable
    if not shutil.which("micromamba"):
        pytest.skip(f"needs micromamba, to fetch Python {version}")
    create = "micromamba create --quiet --yes --override-channels --channel=conda-forge"
    shell(f"{create} --prefix ./python python={version}", folder)
    return folder / "python/bin/python"


@pytest.fixture(scope="module")
def environment(distributions, tmp_path_factory):
    return install(*distributions.glob("*.whl"), tmp_path_factory.mktemp("wheel"))


@pytest.mark.parametrize(
    ("form", "version"),
    [("whl", "3.11"), ("whl", "3.12"), ("whl", "3.13"), ("tar.gz", "3.13"), ("git", "3.12")],
)
def test_each_form_installs_and_does_the_main_job(distributions, tmp_path, path, form, version):
    what = next(distributions.glob(f"*.{form}"), f"git+file://{distributions}/repository")
    programs = install(what, tmp_path, python_of(version, tmp_path))
    output = run(programs / "python", ROOT / "examples/read_file.py", path)
    assert output.endswith("Every byte matches the file.")
    output = run(programs / "python", ROOT / "examples/together.py")
    assert output.endswith("All 16 layers came from the server.")
    assert "Verdict" in run(programs / "gpuio", "doctor", tmp_path)
    assert run(programs / "python", "-c", NAMES_THAT_THE_PYTHON_LACKS) == "[]"


@pytest.mark.parametrize("extra", ["cu12", "cu13"])
def test_the_extras_resolve(distributions, environment, tmp_path, extra):
    wanted, report = f"{next(distributions.glob('*.whl'))}[{extra}]", tmp_path / "report.json"
    script = f'{PIP} install --dry-run --report "$REPORT" "$WANTED"'
    shell(script, environment.parents[1], WANTED=wanted, REPORT=str(report))
    names = {each["metadata"]["name"] for each in json.loads(report.read_text())["install"]}
    assert names >= {f"kvikio-{extra}", f"ucxx-{extra}", f"cupy-cuda{extra[2:]}x"}


@pytest.fixture
def examples(tmp_path):
    return shutil.copytree(ROOT / "examples/c", tmp_path / "examples")


def expect_both_examples_to_work(folder, path, content):
    assert run(folder / "checksum", path) == f"{content.size} bytes, whose sum is {content.sum()}"
    assert run(folder / "table", "table.bin").splitlines() == [
        "The last row is 699993; 12800000 bytes came behind it.",
        "Found 21, 699986 and 3500.",
    ]


def test_the_examples_build_with_the_printed_flags(environment, examples, path, content):
    script = """
        eval "cc checksum.c $(gpuio config) -o checksum"
        eval "c++ $(gpuio config --cflags) table.cpp $(gpuio config --libs) -o table"
    """
    shell(script, examples, PATH=f"{environment}:{os.environ['PATH']}")
    expect_both_examples_to_work(examples, path, content)


def test_the_examples_build_with_cmake(environment, examples, path, content):
    script = 'cmake -B build -Dgpuio_DIR="$(gpuio config --cmake-dir)" && cmake --build build'
    shell(script, examples, PATH=f"{environment}:{os.environ['PATH']}")
    expect_both_examples_to_work(examples / "build", path, content)


def test_the_commands_work_with_no_extra(environment, tmp_path):
    assert "OK" in run(environment / "gpuio", "check", "-s", "1", "-f", tmp_path)
    assert "C / Python" in run(
        environment / "gpuio",
        "bench",
        "A1",
        "--size=16MiB",
        "--dir",
        tmp_path,
        PATH=os.environ["PATH"],
    )
