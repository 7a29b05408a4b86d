"""Gives the revisions of a simulated file, by which an array notices changes to it."""

from gpuio.testing._files import Folder
from gpuio.testing._sim_path import Place
from gpuio.testing._sim_state import World
from gpuio.testing._sparse_file import Blob
from gpuio.transports._observer import Revision


class SimulatedObserver:
    """It takes no simulated time, and no fault applies to it."""

    tick_s = 0.0  # every simulated change gets a timestamp of its own
    shares_our_clock = False

    def __init__(self, world: World, place: Place, blob: Blob) -> None:
        self._world, self._place, self._blob = world, place, blob

    def of_file(self) -> Revision:
        with self._world.lock:
            return _revision(self._blob)

    def of_name(self) -> Revision:
        with self._world.lock:
            return _revision(self._world.find(self._place))

    def wait_for_writes(self) -> None:
        """A simulated write sets the timestamp each time that some of its bytes land."""


def _revision(node: Blob | Folder) -> Revision:
    return Revision(id(node), node.size, node.mtime_ns, node.mtime_ns, links=0)
