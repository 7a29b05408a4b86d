"""How an operation's steps wait for a blocking call, or for other operations."""

from collections.abc import Callable, Collection
from typing import TypeVar

from gpuio import _hooks
from gpuio._errands import start_on_a_thread
from gpuio._operation import PAUSE, Operation
from gpuio.transports import File, Soon

T = TypeVar("T")


async def on_a_thread(op: Operation, blocking: Callable[[], T]) -> T:
    if _hooks.simulation:  # virtual time would not wait for a thread
        return blocking()
    running: Soon[T] = start_on_a_thread(blocking)
    return await op.outcome(running, needed=True)


async def outlast(op: Operation, others: Collection[Operation], cancel: bool = False) -> None:
    """Wait until the others are concluded.

    Those that are not protected are cancelled with `cancel`, or once this operation is interrupted.
    All are stopped if their target does nothing for `stall_timeout`.
    """
    dispatcher = op.dispatcher
    remaining = [other for other in others if not other.concluded]
    dispatcher.watchdog.watch(remaining)
    op.outlasting = True
    passed_on = False
    while remaining:
        if (cancel or op.reason) and not passed_on:
            passed_on = True
            for other in remaining:
                if not other.is_protected:
                    dispatcher.withdraw(other)
        if remaining[-1].concluded:
            remaining.pop()
        else:
            await pause_for(op, remaining[-1])
    op.outlasting = False


async def close_after(
    op: Operation, file: File, users: Collection[Operation], failure: BaseException | None = None
) -> None:
    """Its users are concluded. If some are stuck, answer now, and close it when they end."""
    for user in users:
        while user.steps:
            if not op.concluded:
                op.dispatcher.conclude(op, None, failure)
            await pause_for(op, user)
    await op.outcome(file.close(), needed=True)


async def pause_for(op: Operation, other: Operation) -> None:
    other.watchers = other.watchers or {}
    other.watchers[op] = None
    await PAUSE
