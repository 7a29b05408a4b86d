"""The simulator and every engine pass the conformance suite."""

import numpy as np
import pytest

from gpuio.testing import Simulator
from gpuio.testing.conformance import TransportConformance
from tests.gpu import GpuArray, fetch


class Conformance(TransportConformance):
    def to_host(self, buffer):
        return np.array(fetch(buffer))


class TestEngines(Conformance):
    @pytest.fixture
    def folder(self, way, tmp_path):
        self.to_buffer = way.put
        return way.uri(tmp_path)

    @pytest.fixture
    def options(self, way):
        return {"engine": way.engine, "threads": 4}


class TestSimulator(Conformance):
    @pytest.fixture(params=["virtual-host", "virtual-gpu", "real-host"])
    def folder(self, request):
        time, memory = request.param.split("-")
        self.to_buffer = GpuArray if memory == "gpu" else np.array
        with Simulator(real_time=time == "real") as sim:
            sim.target("rdma://server", bandwidth="10GB")  # Real copies cannot keep up with this.
            yield "rdma://server/data?use_gdr=true"


class TestRegions(Conformance):
    @pytest.fixture(params=["host", "staged", "pinned", "managed"])
    def folder(self, request, shm):
        if request.param == "managed":
            request.getfixturevalue("managed")
        self.to_buffer = np.array if request.param == "host" else GpuArray
        query = {"pinned": "?pin=true", "managed": "?managed=true"}.get(request.param, "")
        return f"mem://localhost/{query}"


class TestExposedArrays(Conformance):
    """Every object is an array on a GPU, and the buffers are on the host or on either GPU."""

    @pytest.fixture(params=["host", "same", "peer", "apart"])
    def folder(self, request, shm):
        device = 0
        if request.param in ("peer", "apart"):
            device = 1
            request.getfixturevalue("cuda").no_peer_access = request.param == "apart"
        self.to_buffer = np.array if request.param == "host" else lambda x: GpuArray(x, device)
        return "mem://localhost/"

    async def put(self, ctx, source, data):
        ctx.expose(source, GpuArray(np.frombuffer(data, np.uint8)))

    test_a_view_is_the_object_itself_and_outlives_it = None  # The host has no view of a GPU.


class TestSimulatedRegions(Conformance):
    @pytest.fixture
    def folder(self, sim):
        return "mem://localhost/?pin=true"
