import warnings

import pytest

import gpuio
from tests import gpu


@pytest.fixture(autouse=True)
def _one_process_is_meant():
    warnings.filterwarnings("ignore", "torch.distributed is")


@pytest.fixture
def where():
    """The device for a test's tensors: the GPU, if there is a real one."""
    return "cuda" if gpu.IS_REAL else "cpu"


@pytest.fixture
def blocking():
    with gpuio.Context() as context:
        yield context
