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
    """The tests that every transport must pass. They need the extra `testing`.

    Subclass it in a test module, and give it the fixture `folder`. It may also override the other
    members below. It tests these things:

    - Bytes arrive for any range, scattered rows, several slices and short objects, and nothing
      outside the range is touched.
    - Each capability works if it is declared, and is refused if not. GPU memory is skipped where
      there is no GPU, and no test can tell whether a durable write survives a power cut.
    - Awkward names work, each failure has its errno, and a handle stays on its version.
    - A small, urgent, promoted or earlier read passes a backlog of 768 MiB. This counts bytes and
      not time, has five tries, and is skipped if the backlog drains in 12 ms.
    - A cancel or a deadline stops a backlog, leaves buffers alone, and keeps a replacement whole.
    - Each slice is reported once, under the context's lock, with a count that fits.

    Its largest object is 33 MiB. It reads back only bytes that it has stored through `put`, so a
    transport that generates its bytes needs tests of its own.
    """
