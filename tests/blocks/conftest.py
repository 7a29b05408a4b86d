import pytest

from gpuio.blocks import _folder_tier
from tests.blocks.cache import Cache
from tests.support import LONG_S


@pytest.fixture(autouse=True)
def _no_timed_flush(monkeypatch):
    """On a slow machine, a flush would come in the midst of a test. Those that want one say so."""
    monkeypatch.setattr(_folder_tier, "FLUSH_DELAY_S", LONG_S)


@pytest.fixture
def cache():
    return Cache()


@pytest.fixture
def region(shm):
    return "mem://localhost/kv?pin=true"


@pytest.fixture(params=["region", "folder", "server"])
def source(request, tmp_path):
    """A source of each kind of tier."""
    if request.param == "folder":
        return tmp_path
    return request.getfixturevalue("region" if request.param == "region" else "remote")
