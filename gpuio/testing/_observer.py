"""Gives the revisions of a simulated file, by which an array notices changes to it."""

from gpuio.testing._file_system import Folder
from gpuio.testing._sim_path import SimPath
from gpuio.testing._sim_state import SimState
from gpuio.testing._sparse_file import SparseFile
from gpuio.transports import Revision


class SimulatedObserver:
    """It takes no simulated time, and no fault applies to it."""

    tick_s = 0.0  # Every simulated change gets a timestamp of its own.
    shares_our_clock = False

    def __init__(self, sim: SimState, path: SimPath, content: SparseFile) -> None:
        self._sim, self._path, self._content = sim, path, content

    def of_file(self) -> Revision:
        with self._sim.lock:
            return _revision(self._content)

    def of_name(self) -> Revision:
        with self._sim.lock:
            return _revision(self._sim.find(self._path))

    def wait_for_writes(self) -> None:
        """A simulated write sets the timestamp each time that it copies some bytes."""


def _revision(node: SparseFile | Folder) -> Revision:
    return Revision(id(node), node.size, node.mtime_ns, node.mtime_ns, links=0)
