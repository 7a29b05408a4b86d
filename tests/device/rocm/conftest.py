import sys

import pytest

from tests.device.rocm import frameworks


@pytest.fixture
def cupy(hip, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", module := frameworks.Cupy())
    return module


@pytest.fixture
def torch(hip, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", module := frameworks.Torch())
    return module
