"""The operations that another one starts, steers, and does not end without."""

import collections
from collections.abc import Callable, Sequence

from gpuio._operation import Group, Interrupted, Operation, StepsOf
from gpuio._waits import pause_for
from gpuio.transports import Transfer


class Crew:
    """As a task group. Members have their leader's class and deadline, and no request."""

    def __init__(self, leader: Operation, group: Group | None = None) -> None:
        self.members: collections.deque[Operation] = collections.deque()
        self._leader, self._group = leader, group

    def start(
        self,
        verb: str,
        transfers: Sequence[Transfer],
        steps: StepsOf,
        *arguments: object,
        source: str | None = None,
    ) -> Operation:
        leader = self._leader
        leader.checkpoint()
        member = Operation(
            leader.dispatcher, verb, source or leader.source, {"priority": leader.priority}
        )
        member.deadline, member.group, member.user_data = (
            leader.deadline,
            self._group,
            leader.user_data,
        )
        member.transfers, member.nbytes = transfers, sum(part.nbytes for part in transfers)
        member.protection = leader.protection
        self.members.append(member)
        leader.dispatcher.begin(member, steps(member, *arguments), None)
        return member

    async def wait(self, leave: int = 0) -> None:
        """Until only so many are left, the newest. A member's failure is raised."""
        while len(self.members) > leave:
            await self.watch([member := self.members[0]])
            self._leader.route = member.route or self._leader.route
            if member.error or member.cancelled:
                raise member.error or Interrupted()
            self.members.popleft()

    async def wait_for_oldest(self) -> None:
        await self.wait(len(self.members) - 1)

    async def watch(
        self, others: Sequence[Operation], or_until: Callable[[Operation], bool] = lambda _: False
    ) -> None:
        """Until these are concluded, whoever's they are. They rise to the leader's class."""
        leader = self._leader
        leader.awaited, leader.outlasting = (*self.members, *others), True
        try:
            for other in others:
                while not other.concluded and not or_until(other):
                    leader.checkpoint()
                    self.promote(leader.awaited)
                    await pause_for(leader, other)
        finally:
            leader.awaited, leader.outlasting = (), False
        leader.checkpoint()

    def promote(self, others: Sequence[Operation]) -> None:
        for other in others:
            if self._leader.priority < other.priority and not other.concluded:
                other.priority = self._leader.priority
                other.wake()

    async def __aenter__(self) -> "Crew":
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is GeneratorExit:  # the context was dropped, and nothing will be stepped again
            return
        try:
            if kind is None:
                await self.wait()
        finally:
            await self._dismiss()

    async def _dismiss(self) -> None:
        leader = self._leader
        for member in self.members:
            if not member.reason:  # such as its deadline, which is to count as missed
                leader.dispatcher.withdraw(member)
        leader.outlasting = True
        for member in self.members:
            while not member.concluded:
                await pause_for(leader, member)
        leader.outlasting = False
        for member in self.members:
            if member.stalled and member.error and not leader.concluded:
                leader.stalled = True
                raise member.error
