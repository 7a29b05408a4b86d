"""Tools to test code that uses gpuio, with slow and failing devices and no GPU.

with Simulator() as sim:
    sim.target("/data", bandwidth="1MB", latency=0.01)
    sim.put("/data/x.bin", size="1GiB")
    sim.fail("/data/x.bin", errno.EIO, count=1)
    asyncio.run(main())  # in virtual time
"""

from gpuio.testing._borrow_checker import BufferInUseError
from gpuio.testing._fake_gpu import FakeGpuBuffer
from gpuio.testing._faults import Fault
from gpuio.testing._simulator import Simulator

__all__ = ["BufferInUseError", "FakeGpuBuffer", "Fault", "Simulator"]

for _name in __all__:
    globals()[_name].__module__ = __name__
