"""The conformance suite on the tcp provider, between real processes."""

import numpy as np
import pytest

from tests import fabric, gpu
from tests.testing.test_conformance import Conformance

pytestmark = fabric.NEEDED


class TestLibfabric(Conformance):
    @pytest.fixture(params=["host", "gpu"])
    def folder(self, request, remote):
        self.to_buffer = gpu.GpuArray if request.param == "gpu" else np.array
        return f"{remote}?{fabric.ONLY}"
