"""Lets an operation that has many children to start share the event loop.

Starting a child takes up to 0.3 ms, and a small request needs the loop for a few iterations in a
row. So the work is done in short *turns*, and between two turns the loop is left to others for that
many iterations. `gpuio._runtime.gil` does the same for a thread.
"""

from gpuio._core import PAUSE, Core, Operation, WaitingFor

TURN_S = 0.00015
FREE_ITERATIONS = 3
"""These are enough for a request to be started and delivered, and for its task to be woken."""
BUSY_S, TURN_PER_WAIT = 0.001, 0.5
"""If others keep the loop this long, the next turn comes at once, and is this part of that time.
So an application that keeps the loop busy does not leave the bus or the disk idle."""


class LoopTurns:
    """The turns of one operation and its children. It is used under the context's lock."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._turn_s = TURN_S
        self._ends_at: float | None = None
        """When the current turn ends. This is None once the loop has been free again."""
        self._waiting: dict[Operation, None] = {}
        self._iterations_left = 0

    async def share(self, op: Operation) -> None:
        """Call this before a piece of work. It waits only if the current turn is over."""
        while self._ends_at is not None and self._core.clock() >= self._ends_at:
            await self._wait(op)
        if self._ends_at is None:
            self._begin_turn()

    async def end_turn(self, op: Operation) -> None:
        """Wait for the next turn, after work that was done without `share`."""
        if self._ends_at is None:
            self._begin_turn()
        await self._wait(op)

    def _begin_turn(self) -> None:
        self._ends_at, self._iterations_left = self._core.clock() + self._turn_s, FREE_ITERATIONS
        self._core.post(self._count_iteration)

    async def _wait(self, op: Operation) -> None:
        self._waiting[op] = None
        with op.waiting(WaitingFor.OPERATIONS):
            while op in self._waiting:
                await PAUSE

    def _count_iteration(self) -> None:
        assert self._ends_at is not None
        self._iterations_left -= 1
        waited_s = self._core.clock() - self._ends_at
        if self._iterations_left and waited_s < BUSY_S:
            self._core.post(self._count_iteration)
            return
        waiting, self._waiting, self._ends_at = self._waiting, {}, None
        self._turn_s = TURN_S if waited_s < BUSY_S else TURN_PER_WAIT * waited_s
        for op in waiting:
            op.wake()
