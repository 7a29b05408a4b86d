"""The tests that every transport must pass. They need pytest and pytest-asyncio.

class TestMyTransport(TransportConformance):
    @pytest.fixture
    def folder(self, tmp_path):
        return f"myscheme://localhost{tmp_path}"
"""

import pytest

for _part in ("bytes", "gpu", "names", "order", "rig"):
    pytest.register_assert_rewrite(f"{__name__}._{_part}")

from gpuio.testing.conformance._bytes import Bytes  # noqa: E402
from gpuio.testing.conformance._gpu import Gpu  # noqa: E402
from gpuio.testing.conformance._names import Names  # noqa: E402
from gpuio.testing.conformance._order import Order  # noqa: E402

__all__ = ["TransportConformance"]


@pytest.mark.asyncio(loop_scope="function")
class TransportConformance(Bytes, Gpu, Names, Order):
    """Subclass it in a test module, and give it the fixture `folder`.

    A capability that the transport declares is tested, and one that it does not must be refused.
    `Subject` lists what else a subclass may override.
    """
