"""Every transport passes the conformance suite with buffers on an AMD GPU.

Each transport's own tests run the same suite with other buffers. So `make test` runs it here only
for local files, and `make test-rocm` runs the rest.
"""

import numpy as np
import pytest

from gpuio.testing.conformance import TransportConformance
from tests.device.rocm import amd
from tests.device.rocm.amd import AmdArray, OnlyDLPack
from tests.gpu import GpuArray

pytestmark = pytest.mark.usefixtures("hip")


class Conformance(TransportConformance):
    to_buffer = AmdArray

    @pytest.fixture
    def options(self):
        return {"device": "rocm:0", "threads": 4}

    def to_host(self, buffer):
        return np.array(amd.fetch(buffer))


class TestFiles(Conformance):
    @pytest.fixture(params=["file", pytest.param("nvme", marks=pytest.mark.rocm)])
    def folder(self, request, tmp_path):
        if request.param == "nvme":
            self.to_buffer = lambda content: OnlyDLPack(AmdArray(content, device=1))
        return f"{request.param}://{tmp_path}"


@pytest.mark.rocm
class TestRegions(Conformance):
    @pytest.fixture(params=["", "?pin=true", "?managed=true"])
    def folder(self, request, shm):
        return f"mem://localhost/{request.param}"


@pytest.mark.rocm
class TestExposedArrays(Conformance):
    @pytest.fixture(params=["host", "same", "peer", "nvidia"])
    def folder(self, request, shm):
        others = {"host": np.array, "peer": lambda x: AmdArray(x, 1), "nvidia": GpuArray}
        self.to_buffer = others.get(request.param, AmdArray)
        return "mem://localhost/"

    async def put(self, ctx, source, data):
        ctx.expose(source, AmdArray(np.frombuffer(data, np.uint8)))

    test_a_view_is_the_object_itself_and_outlives_it = None  # The host cannot map one.


@pytest.mark.rocm
class TestRemote(Conformance):
    @pytest.fixture
    def folder(self, remote):
        return f"{remote}?fallback=false"
