"""Tools to test code that uses gpuio, with slow and failing devices and no GPU.

Start with `Simulator`. It is a runtime and a transport that are passed to each context, so the real
core runs. How far a transfer has come is computed from the time, so a run's cost does not grow with
its length. A loop's clock and selector are replaced in place, so any test runner may make the loop.
In real time, a thread runs the timers.

This package may import any other but `cli` and `capi`, and nothing in gpuio imports it.

- _simulator.py       `Simulator`, the public class
- _install.py         passes the simulation to the process's contexts and event loops
- _environment.py     the runtime and the registry that it passes
- _transport.py       the simulated transport; _regions.py is the one for mem://
- _observer.py        tells arrays of changes to a simulated file
- _sim_state.py       what all contexts share: files, targets and faults
- _file_system.py     folders and names; _sparse_file.py has a file's bytes
- _sim_path.py        the path that a source names
- _device.py          how long a target takes
- _sim_io.py          one transfer or call on a target, and the faults that it meets
- _faults.py          `Fault`, and which calls it picks
- _time.py            virtual and real time; _loops.py puts asyncio's loops on virtual time
- _fake_gpu.py        `FakeGpuBuffer`; _borrow_checker.py finds its use during a transfer
- pytest_gpuio/       the pytest plugin, with _fixture.py, _leaks.py and _gpu_count.py
- conformance/        the tests that every transport must pass
"""

from gpuio.testing._borrow_checker import BufferInUseError
from gpuio.testing._fake_gpu import FakeGpuBuffer
from gpuio.testing._faults import Fault
from gpuio.testing._simulator import Simulator

__all__ = ["BufferInUseError", "FakeGpuBuffer", "Fault", "Simulator"]

for _name in __all__:
    globals()[_name].__module__ = __name__
