"""The versions of KvikIO and UCXX: the two ends of the range, and one that lacks something."""

import os
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from gpuio.transports.local import _kvikio
from gpuio.transports.remote import _ucxx
from tests.remote import ServerProcess
from tests.support import ROOT, blank, same
from tests.transports.local.test_gds import read_cold


def requirements(lines):
    """Return the one version that each requirement names."""
    parsed = [Requirement(line) for line in lines if not line.startswith("#")]
    return {each.name: Version(bound.version) for each in parsed for bound in each.specifier}


OLDEST = requirements((ROOT / "tests/oldest-requirements.txt").read_text().splitlines())


def test_the_oldest_kvikio_and_ucxx_of_the_tests_are_the_oldest_that_the_extras_allow():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    allowed = requirements(extras["cu12"] + extras["ucx"])
    assert allowed == {name: OLDEST[name] for name in ("kvikio-cu12", "ucxx-cu12", "libucx-cu12")}
    assert allowed["kvikio-cu12"].release[:2] == _kvikio.OLDEST_KVIKIO
    assert allowed["ucxx-cu12"].release[:2] == _ucxx.OLDEST_UCXX
    assert allowed["libucx-cu12"].release[:2] == _ucxx.OLDEST_UCX


@pytest.mark.skipif(not os.environ.get("GPUIO_TEST_OLDEST"), reason="for make test-oldest")
def test_the_oldest_kvikio_and_ucxx_are_the_ones_that_load(kvikio):
    _ucxx.new_context("lo")
    assert Version(kvikio.__version__) == OLDEST["kvikio-cu12"]
    assert Version(sys.modules["ucxx"].__version__) == OLDEST["ucxx-cu12"]
    assert _ucxx.library().get_ucx_version() == OLDEST["libucx-cu12"].release


@pytest.mark.parametrize(
    ("name", "value", "why"),
    [
        ("kvikio.__version__", "25.08.00", "KvikIO 25.08.00 holds the GIL during IO"),
        ("kvikio.CuFile", object, "has no CuFile.read"),
    ],
)
async def test_an_unsuitable_kvikio_gives_way_to_the_native_engine_with_the_reason(
    gds, path, content, monkeypatch, name, value, why
):
    monkeypatch.setattr(name, value)
    route = await read_cold(path, content)
    assert route.engine == "native" and gds.reads == 0
    assert f"{why}: install a version from" in route.reason


@pytest.mark.parametrize("version", ["26.12a0", "0+unknown", None])
def test_a_kvikio_with_an_unusual_version_is_used(kvikio, monkeypatch, version):
    if version:
        monkeypatch.setattr(kvikio, "__version__", version)
    else:
        monkeypatch.delattr(kvikio, "__version__")
    assert _kvikio.load_kvikio() is kvikio


@pytest.mark.ucx
@pytest.mark.parametrize(
    ("name", "value", "why"),
    [
        ("ucxx.__version__", "0.44.00", "version 0.44.00 is too old"),
        ("ucxx._lib.libucxx.get_ucx_version", lambda: (1, 15, 0), "UCX 1.15 is too old"),
        ("ucxx._lib.libucxx.UCXWorker", object, "has no UCXWorker.address"),
    ],
)
async def test_an_unsuitable_ucxx_gives_way_to_tcp_with_the_reason(
    ctx, path, content, monkeypatch, name, value, why
):
    pytest.importorskip("libucx")
    _ucxx.new_context("lo")
    monkeypatch.setattr(name, value)
    with ServerProcess(path.parent) as server:
        request = ctx.read(f"{server.url}/{path.name}?via=ucx", out := blank(content.size))
        await request
    assert request.route.engine == "tcp" and same(out, content)
    assert f"{why}: install UCXX" in request.route.reason
