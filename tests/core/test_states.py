"""The table of an operation's states: every entry, every path, and real requests along each."""

import asyncio
import errno
import itertools

import pytest

import gpuio
from gpuio._core.states import COMPLETE, TRANSITIONS, Event, State
from tests.support import blank

ASKING = (Event.STOP, Event.CANCEL, Event.STALL)
ENDING = (Event.RETURN, Event.RAISE)


def state_after(events):
    state = State.ACTIVE
    for event in events:
        state = TRANSITIONS[state][event]
    return state


def promised_outcome(before, end, after):
    """The rules of the manual, written without the table."""
    if Event.STALL in before:
        return State.STALLED
    if Event.CANCEL in before or Event.DISCARD in after:
        return State.CANCELLED
    return State.DONE if end is Event.RETURN else State.FAILED


def sequences(events, longest):
    return [s for n in range(longest + 1) for s in itertools.product(events, repeat=n)]


@pytest.mark.parametrize("state", State)
def test_a_state_takes_exactly_the_events_that_can_happen_in_it(state):
    possible = {*ASKING, Event.DISCARD} if state in COMPLETE else {*ASKING, *ENDING}
    assert TRANSITIONS[state].keys() == possible


def test_every_sequence_of_events_has_the_promised_outcome_and_they_use_every_entry():
    used = set()
    for before, end, after in itertools.product(
        sequences(ASKING, 3), ENDING, sequences((*ASKING, Event.DISCARD), 3)
    ):
        assert state_after(before) not in COMPLETE
        events = (*before, end, *after)
        assert state_after(events) is promised_outcome(before, end, after), events
        used.update((state_after(events[:n]), event) for n, event in enumerate(events))
    assert used == {(state, event) for state, row in TRANSITIONS.items() for event in row}


@pytest.mark.parametrize("report", ["success", "failure", "stall", "none"])
@pytest.mark.parametrize("asked", sequences(["deadline", "cancel"], 2), ids="-".join)
async def test_a_real_read_ends_as_the_table_says(device, asked, report):
    if report == "none" and not asked:
        asked = ("cancel",)  # Nothing gives up a read that nobody has asked to stop.
    errors = {"failure": OSError(errno.EIO, "bad sector"), "stall": gpuio.StalledError("hung")}
    stalls = report in ("stall", "none")
    async with gpuio.Context(stall_timeout=0.01 if report == "none" else 60) as ctx:
        request = ctx.read("manual://disk/x", blank(10))
        op, dispatcher = request._operation, ctx._dispatcher
        for what in asked:
            if what == "cancel":
                request.cancel()
            else:
                dispatcher.call(lambda: dispatcher._on_deadline(op))
        events = [Event.CANCEL if what == "cancel" else Event.STOP for what in asked]
        assert op.state is state_after(events) and not request.done()

        if report != "none":
            device.finish(error=errors.get(report))
        (outcome,) = await asyncio.gather(request, return_exceptions=True)
        if report == "none":
            assert op.coroutine, "it still holds the buffer"
            device.finish()

    end = Event.RAISE if asked or report != "success" else Event.RETURN
    assert op.state is promised_outcome([*events, Event.STALL] if stalls else events, end, ())
    failure = gpuio.DeadlineError if asked else OSError
    kinds = {"done": int, "cancelled": asyncio.CancelledError, "stalled": gpuio.StalledError}
    assert isinstance(outcome, kinds.get(op.state, failure))


@pytest.mark.parametrize("name", ["data.bin", "missing"])
async def test_a_cancel_between_completion_and_delivery_discards_the_outcome(ctx, path, name):
    await ctx.read(path, blank(10))
    request = ctx.read(path.with_name(name), blank(10), timeout=None if name == "data.bin" else 0)
    assert request._operation.state is (State.DONE if name == "data.bin" else State.FAILED)
    assert request.cancel()
    with pytest.raises(asyncio.CancelledError):
        await request
    assert request._operation.state is State.CANCELLED
