"""Keeps a close from waiting for ever on a target that does nothing."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gpuio._errors import StalledError
from gpuio._operation import Operation

if TYPE_CHECKING:
    from gpuio._dispatcher import Dispatcher

LOOKS_PER_TIMEOUT = 4


class Watchdog:
    """Stops a watched operation once its target has made no progress for `stall_timeout`."""

    def __init__(self, dispatcher: "Dispatcher") -> None:
        self._dispatcher = dispatcher
        # For each: its target's activity when that was last seen to change, and the time.
        self._watched: dict[Operation, tuple[int, float] | None] = {}
        self._alarm = 0

    def watch(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            self._watched.setdefault(operation)
        self._look_later()

    def _look_later(self) -> None:
        dispatcher = self._dispatcher
        if self._watched and not self._alarm:
            delay_s = dispatcher.options.stall_timeout / LOOKS_PER_TIMEOUT
            self._alarm = dispatcher.alarms.set(dispatcher.clock() + delay_s, self._look)

    def _look(self) -> None:
        dispatcher = self._dispatcher
        timeout_s = dispatcher.options.stall_timeout
        now, activity = dispatcher.clock(), dispatcher.stats.activity(dispatcher.live)
        for op in list(self._watched):
            for other in op.awaited:
                self._watched.setdefault(other)
        self._watched = {op: last for op, last in self._watched.items() if not op.concluded}
        for op, last in self._watched.items():
            # Waiting for the application's GPU work is no fault, but a context must get closed.
            excused = op.fenced and not dispatcher.closing
            if last is None or last[0] != activity[op.target] or excused:
                self._watched[op] = activity[op.target], now
            elif now - last[1] >= timeout_s and not op.outlasting:
                error = StalledError(f"{op.source}: no progress for {timeout_s:g} s")
                dispatcher.interrupt(op, error)
        self._alarm = 0
        self._look_later()
