import asyncio
import collections
import gc
import json
import sys
import weakref

import pytest

import gpuio
from tests.support import MiB, blank


def slices_of(trace, tmp_path):
    """By target and request: (depth, name, from, to) of each slice, read back from the file."""
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    targets = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    stacks, slices = collections.defaultdict(list), collections.defaultdict(list)
    for event in sorted((e for e in events if "id2" in e), key=lambda event: event["ts"]):
        key = targets[event["pid"]], int(event["id2"]["local"], 16)
        if event["ph"] in "bn":
            stacks[key].append(event)
        if event["ph"] in "en":
            began = stacks[key].pop()
            assert began["name"] == event["name"]
            slices[key].append((len(stacks[key]), event["name"], began["ts"], event["ts"]))
    assert not any(stacks.values())
    return {
        key: sorted(its, key=lambda each: (each[0], each[2:])) for key, its in slices.items()
    }, events


async def test_a_trace_shows_each_request_queued_moving_and_done(sim, ctx, tmp_path):
    sim.target("/a", latency=1, bandwidth=float("inf"), queue_depth=1)
    sim.put("/a/x", b"1")
    await ctx.stat("/")
    await asyncio.sleep(10 - ctx.time())
    with ctx.trace() as trace:
        first = ctx.read("/a/x", blank(1), priority="urgent")
        second, expired = ctx.read("/a/x", blank(1)), ctx.read("/a/x", blank(1), timeout=0.5)
        await asyncio.gather(expired, first, return_exceptions=True)
        await asyncio.sleep(0.5)
    await second
    slices, events = slices_of(trace, tmp_path)
    assert slices == {
        ("/a", first.id): [
            *[(0, "urgent", 10e6, 11e6), (1, "queued", 10e6, 10e6)],
            *[(1, "moving", 10e6, 11e6), (1, "done", 11e6, 11e6)],
        ],
        ("/a", expired.id): [
            *[(0, "normal", 10e6, 10.5e6), (1, "queued", 10e6, 10.5e6)],
            (1, "failed", 10.5e6, 10.5e6),
        ],
        ("/a", second.id): [
            *[(0, "normal", 10e6, 11.5e6), (1, "queued", 10e6, 11e6)],
            (1, "moving", 11e6, 11.5e6),
        ],
    }
    depths = [(e["ts"], e["args"]["normal"]) for e in events if "normal" in e.get("args", ())]
    assert depths == [(10e6, 2), (10.5e6, 1)]


async def test_every_way_of_a_real_request_is_recorded(way, path):
    async with way.context() as ctx:
        with ctx.trace() as trace:
            async with ctx.open(way.uri(path), "r+") as handle:
                for nbytes in (100, 100, 5 * MiB):
                    await handle.read(way.put(blank(nbytes)), 7)
                await handle.write(way.put(blank(3)))
            await ctx.remove(path)
    verbs = [request.verb for request in trace.requests]
    assert verbs == ["open", "read", "read", "read", "write", "close", "remove"]
    assert [(r.offset, r.transferred) for r in trace.requests[2:4]] == [(7, 100), (7, 5 * MiB)]
    for request in trace.requests:
        assert request.queued_at <= request.started_at <= request.done_at
        assert (request.state, request.target) == ("done", *ctx.stats()["targets"])


async def test_names_stay_text(sim, ctx, tmp_path):
    name = '/"},{"ph":"X"\n</script>\\é\udcff'
    sim.target(name)
    with ctx.trace() as trace, pytest.raises(OSError):
        await ctx.read(name, blank(1))
    slices, events = slices_of(trace, tmp_path)
    shown = name.replace("\udcff", "\\udcff")
    assert [target for target, _ in slices] == [shown]
    assert [event["args"]["source"] for event in events if "verb" in event.get("args", ())] == [
        shown
    ]


async def test_a_trace_keeps_to_its_limit_and_holds_no_buffer(ctx, path):
    async def fail(out):
        with pytest.raises(gpuio.ShortReadError):
            await ctx.read(path, out, 1 << 40)
        return weakref.ref(out)

    with ctx.trace(limit=3) as trace:
        for offset in range(9):
            await ctx.read(path, blank(1), offset)
        buffer = await fail(blank(1))
    await asyncio.sleep(0)
    gc.collect()
    assert ([request.offset for request in trace.requests], trace.dropped) == ([7, 8, 1 << 40], 7)
    assert buffer() is None
    with pytest.raises(ValueError, match="limit"):
        ctx.trace(limit=0)


async def test_a_trace_that_is_off_is_never_called(ctx, path):
    files = set()
    ctx.trace().stop()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename.rpartition("/")[2]))
    try:
        await ctx.read(path, blank(MiB))
    finally:
        sys.setprofile(None)
    assert "dispatcher.py" in files and not files & {"trace.py", "trace_record.py", "perfetto.py"}
