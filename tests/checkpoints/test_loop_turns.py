"""The turns in which a save starts its children, on a clock and a loop that the test drives."""

import contextlib
import types

from gpuio.checkpoints._loop_turns import FREE_ITERATIONS, LoopTurns

CHILD_S = 0.0002


def iterations_of_each_start(count, others_s):
    """Start so many children beside others that take this long in each iteration of the loop."""
    now, iteration, posted, woken, starts = 0.0, 0, [], [True], []
    turns = LoopTurns(types.SimpleNamespace(clock=lambda: now, post=posted.append))

    class Parent:
        waiting = staticmethod(contextlib.nullcontext)

        def wake(self):
            woken.append(True)

    async def start_all(op):
        nonlocal now
        for _ in range(count):
            await turns.share(op)
            starts.append(iteration)
            now += CHILD_S

    coroutine = start_all(Parent())
    with contextlib.suppress(StopIteration):
        while True:
            if woken:
                woken.clear()
                coroutine.send(None)
            now, iteration = now + others_s, iteration + 1
            posted.pop()()
    return starts


def test_the_loop_is_free_for_several_iterations_between_two_children():
    assert iterations_of_each_start(4, 0.0001) == [n * FREE_ITERATIONS for n in range(4)]


def test_an_application_that_keeps_the_loop_busy_leaves_a_share():
    assert iterations_of_each_start(16, 0.01) == [0] + [1] * 15
