"""The runtime and the transports that a simulator passes to each context."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from gpuio._runtime.runtime import Runtime
from gpuio.testing._regions import SimulatedMemory
from gpuio.testing._sim_state import SimState
from gpuio.testing._time import Timeline
from gpuio.testing._transport import SimulatedTransport
from gpuio.transports import Errands, Host, Source, Transport
from gpuio.transports.registry import Registry

T = TypeVar("T")


class SimulatedRuntime(Runtime):
    def __init__(self, clock: Callable[[], float], sim: SimState) -> None:
        super().__init__(clock)
        self._sim = sim

    def random_bytes(self, count: int) -> bytes:
        return self._sim.names.randbytes(count)

    def run_in_thread(self, function: Callable[[], T], pool: Errands | None = None) -> Future[T]:
        """Make the call at once, because virtual time would not wait for a thread."""
        future: Future[T] = Future()
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)
        return future

    def descriptor_limit(self) -> None:
        """There is no limit, so that a seed replays on any machine."""


class SimulatedRegistry(Registry):
    """Gives mem:// to the simulated memory, and every other scheme to the simulated files."""

    def __init__(
        self, host: Host, sim: SimState, timeline: Callable[[], Timeline], real: Registry
    ) -> None:
        super().__init__(host)
        self.real = real
        """The context gets this registry back when the simulation ends."""
        self._files = SimulatedTransport(host, sim, timeline)
        self._memory = SimulatedMemory(host, sim, timeline)

    def find_transport(self, source: Source) -> Transport:
        transport = self._memory if source.scheme == "mem" else self._files
        transport.check(source)
        return transport

    def close(self) -> None:
        self._memory.close()
        self.real.close()
