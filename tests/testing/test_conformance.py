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
            sim.target("rdma://server", bandwidth="10GB")  # more than real time can keep up with
            yield "rdma://server/data?use_gdr=true"
