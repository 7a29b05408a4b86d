import pytest

import gpuio


@pytest.fixture
def blocking():
    with gpuio.Context(device="cpu") as ctx:
        yield ctx
