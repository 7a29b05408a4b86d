"""The tests that every transport must pass. They need pytest and pytest-asyncio.

class TestMyTransport(TransportConformance):
    @pytest.fixture
    def folder(self, tmp_path):
        return f"myscheme://localhost{tmp_path}"

`_harness.py` has what a subclass may override. Each other file has one group of tests.
The tests import gpuio's public names, and the device layer for GPU memory.
"""

import pytest

for _part in ("bytes", "gpu", "harness", "names", "scheduling"):
    pytest.register_assert_rewrite(f"{__name__}._{_part}")

from gpuio.testing.conformance._bytes import ByteTests  # noqa: E402
from gpuio.testing.conformance._gpu import GpuTests  # noqa: E402
from gpuio.testing.conformance._names import NameTests  # noqa: E402
from gpuio.testing.conformance._scheduling import SchedulingTests  # noqa: E402

__all__ = ["TransportConformance"]


@pytest.mark.asyncio(loop_scope="function")
class TransportConformance(ByteTests, GpuTests, NameTests, SchedulingTests):
    """Subclass it in a test module, and give it the fixture `folder`.

    A capability that the transport declares is tested, and one that it does not must be refused.
    `ConformanceFixtures` lists what else a subclass may override.
    """
