import pytest

from tests.blocks.cache import Cache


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
