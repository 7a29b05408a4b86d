"""Tests order, deadlines and cancellation.

No test here has a time to beat. Each puts a long backlog on the transport, and counts how much of
it had moved by the time that something else happened. A busy machine can spoil one such race, so it
is run a few times; a transport that keeps no order loses them all.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import numpy as np
import pytest

import gpuio
from gpuio.testing.conformance._harness import (
    ConformanceFixtures,
    Harness,
    KiB,
    MiB,
    assert_same,
    noise,
)
from gpuio.transports import Capability

LARGE = 16 * MiB
BACKLOG = 48
TRIES = 5
FAR_S = 3600.0
POLL_S = 0.001
SHORTEST_BACKLOG_S = 0.012


class Backlog:
    """A queue of large reads. They share one buffer, since nobody looks at its bytes."""

    def __init__(self, requests: list[gpuio.Request[int]]) -> None:
        self.requests = requests

    def moved(self) -> float:
        return sum(request.transferred for request in self.requests) / (LARGE * BACKLOG)


@contextlib.asynccontextmanager
async def backlog(
    harness: Harness, source: str, sink: Any, **options: Any
) -> AsyncIterator[Backlog]:
    async with harness.ctx.open(source) as handle:
        await handle.read(sink)
        requests = [handle.read(sink, **options) for _ in range(BACKLOG)]
        try:
            await wait_until_started(requests[0])
            yield Backlog(requests)
        finally:
            for request in reversed(requests):
                request.cancel()


async def wait_until_started(request: gpuio.Request[int]) -> None:
    while request.state == "queued":
        await asyncio.sleep(0)


async def wins_once(harness: Harness, race: Callable[[], Awaitable[bool]]) -> bool:
    for _ in range(TRIES):
        if await race():
            return True
    sink = harness.blank(LARGE)
    async with harness.ctx.open(harness.uri("x")) as handle:
        began = harness.ctx.time()
        await asyncio.gather(*(handle.read(sink) for _ in range(BACKLOG)))
    if harness.ctx.time() - began < SHORTEST_BACKLOG_S:
        pytest.skip("the transport moves bytes as fast as requests can be made: no backlog forms")
    return False


class SchedulingTests(ConformanceFixtures):
    @pytest.mark.parametrize(
        ("nbytes", "theirs", "ours"),
        [
            pytest.param(100 * KiB, {}, {}, id="small"),
            pytest.param(LARGE, {"priority": "background"}, {"priority": "urgent"}, id="urgent"),
            pytest.param(LARGE, {"timeout": 2 * FAR_S}, {"timeout": FAR_S}, id="earlier-deadline"),
        ],
    )
    async def test_a_read_passes_a_backlog_that_it_outranks(
        self, harness: Harness, nbytes: int, theirs: dict[str, Any], ours: dict[str, Any]
    ) -> None:
        source, sink = await harness.put("x", noise(LARGE)), harness.blank(LARGE)

        async def race() -> bool:
            out = harness.blank(nbytes)
            async with backlog(harness, source, sink, **theirs) as others:
                await harness.ctx.read(source, out, **ours)
                won = others.moved() < 0.5
            assert_same(harness.host(out), noise(LARGE)[:nbytes])
            return won

        assert await wins_once(harness, race), "it waited for most of the backlog"

    async def test_a_promoted_read_passes_the_backlog_that_it_was_in(
        self, harness: Harness
    ) -> None:
        source, sink = await harness.put("x", noise(LARGE)), harness.blank(LARGE)

        async def race() -> bool:
            async with backlog(harness, source, sink, priority="background") as others:
                others.requests[-1].promote("urgent")
                await others.requests[-1]
                return others.moved() < 0.5

        assert await wins_once(harness, race), "it waited for most of the backlog"

    async def test_large_reads_of_a_class_go_in_the_order_that_they_came(
        self, harness: Harness
    ) -> None:
        source, sink = await harness.put("x", noise(LARGE)), harness.blank(LARGE)

        async def race() -> bool:
            async with backlog(harness, source, sink) as others:
                await asyncio.gather(*others.requests[:4])
                return not any(request.transferred for request in others.requests[-4:])

        assert await wins_once(harness, race), "the last had begun before the first were done"

    async def test_reads_that_keep_passing_each_other_all_get_their_bytes(
        self, harness: Harness
    ) -> None:
        source, outs = await harness.put("x", noise(LARGE)), harness.blank(4, LARGE - 3)
        requests = []
        for row in range(4):
            requests.append(harness.ctx.read(source, outs[row], row, timeout=FAR_S * (4 - row)))
            await wait_until_started(requests[-1])
        await asyncio.gather(*requests)
        for row, found in enumerate(harness.host(outs)):
            assert_same(found, noise(LARGE)[row:][: LARGE - 3])

    async def test_a_cancel_stops_a_backlog(self, harness: Harness) -> None:
        source, sink = await harness.put("x", noise(LARGE)), harness.blank(LARGE)

        async def race() -> bool:
            async with backlog(harness, source, sink) as others:
                pass
            assert {request.state for request in others.requests} <= {"done", "cancelled"}
            return others.moved() < 0.5

        assert await wins_once(harness, race), "most of it was moved all the same"

    async def test_a_deadline_stops_a_backlog(self, harness: Harness) -> None:
        ctx, source, sink = harness.ctx, await harness.put("x", noise(LARGE)), harness.blank(LARGE)

        async def race() -> bool:
            await ctx.read(source, sink)
            began = ctx.time()
            await ctx.read(source, sink)
            deadline = ctx.time() + 3 * (ctx.time() - began)
            requests = [ctx.read(source, sink, deadline=deadline) for _ in range(BACKLOG)]
            ends = await asyncio.gather(*requests, return_exceptions=True)
            assert all(end == LARGE or isinstance(end, gpuio.DeadlineError) for end in ends)
            return ends[-1] != LARGE and Backlog(requests).moved() < 0.5

        assert await wins_once(harness, race), "most of it was moved all the same"

    async def test_a_request_that_has_expired_is_never_begun(self, harness: Harness) -> None:
        source, out = await harness.put("x", bytes(100)), harness.blank(100)
        with pytest.raises(gpuio.DeadlineError):
            await harness.ctx.read(source, out, timeout=0)
        assert harness.host(out).all()

    @pytest.mark.parametrize("nbytes", [MiB, LARGE])
    @pytest.mark.parametrize("how", ["cancel", "deadline"])
    async def test_nothing_touches_the_buffer_of_a_read_that_was_stopped(
        self, harness: Harness, how: str, nbytes: int
    ) -> None:
        ctx, source = harness.ctx, await harness.put("x", noise(LARGE))
        outs = [harness.blank(nbytes) for _ in range(4)]
        seen = []
        for turn, out in enumerate(outs):
            request = ctx.read(source, out, timeout=POLL_S * turn if how == "deadline" else None)
            await wait_until_started(request)
            if how == "cancel":
                await asyncio.sleep(POLL_S * (turn // 2))
                request.cancel()
            await asyncio.gather(request, return_exceptions=True)
            # The tail is looked at first, because that is quick and it is the last to be written.
            tail = harness.host(out[-KiB:])
            seen.append((tail, harness.host(out)))
        await ctx.read(source, harness.blank(LARGE))
        await ctx.aclose()
        for out, (tail, whole) in zip(outs, seen, strict=True):
            assert_same(harness.host(out[-KiB:]), tail)
            assert_same(harness.host(out), whole)

    async def test_nothing_is_written_once_a_cancelled_patch_is_done(
        self, harness: Harness
    ) -> None:
        harness.need(Capability.PATCH)
        source, data = await harness.put("x", bytes(LARGE)), harness.buffer(noise(LARGE))
        await wait_until_started(request := harness.ctx.write(source, data, 0))
        request.cancel()
        await asyncio.gather(request, return_exceptions=True)
        await harness.ctx.write(source, b"the last word", LARGE - 13)
        first = await harness.get(source)
        await harness.ctx.write(harness.uri("y"), data, 0)
        assert first.endswith(b"the last word")
        assert_same(await harness.get(source), first)

    async def test_a_cancelled_replacement_leaves_one_whole_version(self, harness: Harness) -> None:
        harness.need(Capability.REPLACE)
        source, data = await harness.put("x", b"old"), harness.buffer(noise(LARGE))
        for turn in range(3):
            await wait_until_started(request := harness.ctx.write(source, data))
            await asyncio.sleep(POLL_S * turn)
            request.cancel()
            await asyncio.gather(request, return_exceptions=True)
            if (found := await harness.get(source)) != b"old":
                assert_same(np.frombuffer(found, np.uint8), noise(LARGE))
        assert not harness.can(Capability.LIST) or await harness.ctx.list(harness.folder) == ["x"]
