"""Passes a simulation to the process's contexts and event loops, and takes it back again."""

import asyncio
import threading
import weakref
from typing import ClassVar

from gpuio._api import environment
from gpuio._core.dispatcher import Dispatcher, all_dispatchers
from gpuio._core.observe.trace import Trace
from gpuio._runtime.fork import after_fork
from gpuio._runtime.runtime import Runtime
from gpuio.testing._environment import SimulatedRegistry, SimulatedRuntime
from gpuio.testing._loops import VirtualLoops
from gpuio.testing._sim_state import SimState
from gpuio.testing._time import Timeline
from gpuio.transports.registry import Registry


class Installation:
    active: ClassVar["Installation | None"] = None

    def __init__(self, seed: int, real_time: bool, trace: Trace) -> None:
        self.sim = SimState(seed)
        self._real_time = real_time
        self._trace = trace
        self._loops: VirtualLoops | None = None
        self._dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()

    def begin(self) -> None:
        if Installation.active:
            raise RuntimeError("another simulator is entered: a process has one at a time")
        if self.sim.closed:
            raise RuntimeError("this simulator has ended: make a new one")
        dispatchers = list(all_dispatchers)
        for dispatcher in dispatchers:
            with dispatcher.lock:
                if dispatcher.live and not dispatcher.is_closing and _has_open_loop(dispatcher):
                    source = next(iter(dispatcher.live)).source
                    raise RuntimeError(f"a real request for {source} is under way: await it first")

        Installation.active, environment.default = self, self._environment
        self.sim.virtual.thread = threading.current_thread()
        if not self._real_time:
            self._loops = VirtualLoops(self.sim.virtual, self._is_busy)
        for dispatcher in dispatchers:
            if not dispatcher.is_closing and not dispatcher.live:
                with dispatcher.lock:
                    dispatcher.use_environment(*self._environment(dispatcher, dispatcher.registry))

    def end(self) -> None:
        Installation.active, environment.default = None, environment.system
        self._trace.stop()
        with self.sim.lock:
            self.sim.close()
        self.sim.real.close()
        if self._loops:
            self._loops.close()
        for dispatcher in list(self._dispatchers):
            loop = dispatcher.loop
            if loop and (not loop.is_running() or loop is asyncio._get_running_loop()):
                # Otherwise the requests that the end of the simulation has failed might never end.
                dispatcher.reactor.flush()
            with dispatcher.lock:
                if isinstance(dispatcher.registry, SimulatedRegistry):
                    dispatcher.use_environment(Runtime(), dispatcher.registry.real)

    def _timeline_of(self, loop: asyncio.AbstractEventLoop | None) -> Timeline:
        return self.sim.virtual if self._loops and loop in self._loops.taken else self.sim.real

    def _environment(
        self, dispatcher: Dispatcher, real: Registry | None = None
    ) -> tuple[Runtime, Registry]:
        """Simulate a context. `real` is the registry that it has, unless it is a new context."""

        def timeline() -> Timeline:
            loop = dispatcher.loop
            if not loop or loop.is_closed():
                loop = asyncio._get_running_loop()
            return self._timeline_of(loop) if loop or not self._loops else self.sim.virtual

        self._trace._attach(dispatcher)
        self._dispatchers.add(dispatcher)
        runtime = SimulatedRuntime(lambda: timeline().now(), self.sim)
        real = real or Registry(dispatcher)
        return runtime, SimulatedRegistry(dispatcher, self.sim, timeline, real)

    def _is_busy(self) -> bool:
        """Whether a request waits for a real GPU, or is another thread's."""
        for dispatcher in list(self._dispatchers):
            elsewhere = self._timeline_of(dispatcher.loop) is self.sim.real
            if dispatcher.live and (elsewhere or dispatcher.gpus.has_fences()):
                return True
        return False


def _has_open_loop(dispatcher: Dispatcher) -> bool:
    loop = dispatcher.loop
    return bool(loop and not loop.is_closed())


def _after_fork() -> None:
    """A forked child goes on with a copy of the files and the faults, in real time."""
    if installation := Installation.active:
        if installation._loops:
            installation._loops.close()
        installation._loops = None
        installation._dispatchers.clear()
        installation.sim.reset_runtime()


after_fork(_after_fork)
