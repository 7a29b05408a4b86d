import asyncio
import errno

import pytest

import gpuio
from tests.support import MiB, blank, same


@pytest.fixture(autouse=True)
def _disk(sim):
    """1,000 bytes a second, and no latency."""
    sim.target("/", bandwidth=1000, latency=0)
    sim.put("/data/x", size=1000)


async def end_of(request):
    """Its result, or the name of its errno or its error."""
    try:
        return await request
    except (OSError, gpuio.Error) as error:
        return errno.errorcode.get(getattr(error, "errno", None), type(error).__name__)


@pytest.mark.parametrize(
    ("source", "picked"),
    [
        (None, "1111"),
        ("/data", "1110"),
        ("nvme:///data/x", "1000"),
        ("/dat", "0000"),
        ("/data/*.bin", "0110"),
        ("/*/a[1]", "0010"),
        ("/data/a[1]/*", "0010"),
        ("rdma://server", "0001"),
        ("rdma://*", "0001"),
        ("rdma://server:7470/data", "0001"),
        ("*.bin", "0110"),
        ("*/x", "1001"),
    ],
)
async def test_a_fault_picks_by_source(sim, ctx, source, picked):
    names = ["/data/x", "/data/x.bin", "/data/a[1]/b.bin", "rdma://server/data/x"]
    for name in names:
        sim.put(name, b"1")
    sim.fail(source, errno.EACCES)
    ends = [await end_of(ctx.read(name, blank(1))) for name in names]
    assert ends == ["EACCES" if flag == "1" else 1 for flag in picked]


async def test_an_errno_is_raised_as_a_real_one_is_until_it_is_cleared(sim, ctx):
    with sim.fail("/data/x", errno.EACCES) as fault, pytest.raises(PermissionError) as caught:
        await ctx.stat("file:///data/x")
    assert (caught.value.filename, fault.hits) == ("file:///data/x", 1)
    assert (await ctx.stat("/data/x")).size == 1000


async def test_a_fault_picks_by_count_and_counts_requests_not_slices(sim, ctx):
    sim.target("/", bandwidth=1e12)
    sim.put("/big", size=70 * MiB)
    fault, out = sim.fail(on="read", skip=1, count=2), blank(70 * MiB)
    ends = [await end_of(ctx.read("/big", out)) for _ in range(4)]
    assert (ends, fault.hits) == ([out.size, "EIO", "EIO", out.size], 2)


async def test_a_fault_picks_by_probability(sim, ctx):
    fault = sim.fail(probability=0.25)
    ends = [await end_of(ctx.read("/data/x", blank(1))) for _ in range(1000)]
    assert 200 < ends.count("EIO") == fault.hits < 300


@pytest.mark.parametrize(
    ("offsets", "nbytes", "end", "transferred"),
    [
        ([0], 500, 500, 500),
        ([0], 501, "EIO", 500),
        ([550], 10, "EIO", 0),
        ([600], 400, 400, 400),
        ([0, 700, 490], 50, "EIO", 110),
        ([450, 600], 50, 100, 100),
    ],
)
async def test_a_fault_strikes_at_its_first_byte(sim, ctx, offsets, nbytes, end, transferred):
    sim.fail("/data/x", at=range(500, 600))
    request = ctx.read_many("/data/x", blank(len(offsets), nbytes), offsets)
    assert (await end_of(request), request.transferred) == (end, transferred)
    assert ctx.time() == pytest.approx(transferred / 1000)


@pytest.mark.parametrize("at", [32 * MiB - 1, 32 * MiB, 32 * MiB + 1])
async def test_also_at_the_edge_of_a_slice(sim, ctx, at):
    sim.put("/big", size=40 * MiB)
    with sim.fail(at=at):
        request = ctx.read("/big", out := blank(40 * MiB))
        assert await end_of(request) == "EIO"
    with sim.short_read(at=at):
        assert await ctx.read("/big", out, partial=True) == request.transferred == at


async def test_a_fault_reaches_a_request_that_is_under_way(sim, ctx):
    request = ctx.write("/data/x", bytes(1000), 0)
    await asyncio.sleep(0.25)
    sim.fail(at=range(100))  # The write has passed these bytes.
    await asyncio.sleep(0.25)
    sim.fail(code=errno.EROFS)
    assert (await end_of(request), ctx.time()) == ("EROFS", 0.5)
    assert sim.get("/data/x")[:500] == bytes(500) != sim.get("/data/x")[500:]


@pytest.mark.parametrize("call", ["open", "write", "sync", "commit"])
async def test_a_replacement_can_fail_at_each_step_and_the_old_file_stays(sim, ctx, call):
    old = sim.get("/data/x")
    sim.fail(on=call)
    assert await end_of(ctx.write("/data/x", b"new", durable=True)) == "EIO"
    assert (sim.get("/data/x"), sim.files()) == (old, ["/data/x"])


async def test_a_short_read(sim, ctx):
    out = blank(100)
    with sim.short_read("/data/x"):
        assert await ctx.read("/data/x", out, partial=True) == 50
        assert same(out, sim.get("/data/x", 0, 50) + bytes(blank(50)))
        assert await ctx.write("/data/x", out, 0) == 100
    with sim.short_read(at=30), pytest.raises(gpuio.ShortReadError, match="after 20 of the 100"):
        await ctx.read("/data/x", out, 10)


async def test_a_delay_adds_its_time_and_yields_to_a_deadline(sim, ctx):
    sim.delay("/data", 100)
    await ctx.read("/data/x", blank(1000))
    await ctx.stat("/data/x")
    assert ctx.time() == 201
    assert await end_of(ctx.read("/data/x", blank(1), timeout=5)) == "ETIMEDOUT"
    assert await end_of(ctx.remove("/data/x", timeout=5)) == "ETIMEDOUT"
    await asyncio.sleep(1000)
    assert sim.files() == ["/data/x"]


@pytest.mark.parametrize("call", ["open", "read"])
async def test_a_stall_cannot_be_stopped_and_its_bytes_land_late(sim, ctx, call):
    sim.target("/other")
    sim.put("/other/y", b"1")
    with sim.stall("/data/x", on=call):
        request = ctx.read("/data/x", out := blank(10), timeout=1)
        assert await end_of(request) == "StalledError"
        assert (ctx.time(), ctx.stats()["stalled"]) == (31, ["/"])
        assert await end_of(ctx.stat("/data")) == "StalledError"
        assert await ctx.read("/other/y", blank(1)) == 1
        assert same(out, blank(10))
    await asyncio.sleep(1)
    assert same(out, sim.get("/data/x", 0, 10) if call == "read" else blank(10))
    assert await ctx.read("/data/x", blank(10)) == 10


async def test_hundreds_of_stuck_requests_cost_another_target_no_time(sim, ctx):
    sim.target("/hung")
    sim.put("/hung/x", size=1)
    with sim.stall("/hung"):
        stuck = [ctx.read("/hung/x", blank(1), timeout=0.1) for _ in range(500)]
        for _ in range(100):
            await ctx.read("/data/x", blank(1000))
        assert ctx.time() == 100
    assert {await end_of(request) for request in stuck} == {"StalledError", "ETIMEDOUT"}


async def test_a_short_stall_only_holds_a_cancel_up(sim, ctx):
    sim.stall(seconds=7, count=1)
    assert await end_of(ctx.read("/data/x", blank(1000), timeout=1)) == "ETIMEDOUT"
    assert ctx.time() == 8


async def test_leaving_a_context_does_not_wait_for_a_stall(sim):
    sim.stall()
    with pytest.raises(gpuio.StalledError):
        async with gpuio.Context(stall_timeout=10) as ctx:
            ctx.read("/data/x", blank(1))
    assert sim.time() < 30


@pytest.mark.parametrize("nbytes", [1, 5 * MiB])
async def test_one_file_that_hangs_holds_up_no_other_though_it_was_preempted(sim, ctx, nbytes):
    sim.target("/", bandwidth=1e9)
    for name in ("/hung", "/fine"):
        sim.put(name, size=nbytes)
    with sim.stall("/hung"):
        hung = ctx.read("/hung", blank(nbytes))
        await ctx.read("/fine", blank(nbytes), timeout=100)
        await ctx.read("/fine", blank(nbytes))
        assert ctx.time() < 0.2
    assert await hung == nbytes


async def test_a_lost_connection_resets_its_target_and_refuses_for_a_time(sim, ctx):
    sim.target("rdma://a", bandwidth=10, latency=0)
    sim.put("rdma://a/x", size=100)
    async with ctx.open("rdma://a/x") as handle:
        requests = [handle.read(blank(100)), ctx.read("rdma://a/x", blank(100))]
        other = ctx.read("/data/x", blank(1000))
        await asyncio.sleep(0.5)
        sim.disconnect("rdma://a", 5)
        assert [await end_of(each) for each in (*requests, other)] == [*["ECONNRESET"] * 2, 1000]
        assert await end_of(ctx.stat("rdma://a/x")) == "ECONNREFUSED"
        assert await end_of(handle.read(blank(1))) == "ECONNREFUSED"
        await asyncio.sleep(4.5)
        assert await handle.read(blank(1)) == 1


async def test_with_conditions_it_waits_for_a_request_and_happens_once(sim, ctx):
    sim.disconnect("/data/x", at=300)
    request = ctx.read("/data/x", blank(1000))
    assert (await end_of(request), request.transferred) == ("ECONNRESET", 300)
    assert await ctx.read("/data/x", blank(1000)) == 1000


def test_an_outage_ends_in_real_time_too(sim):
    with gpuio.Context() as ctx:
        with sim.disconnect(seconds=float("inf")), pytest.raises(ConnectionRefusedError):
            ctx.stat("/data/x")
        sim.disconnect(seconds=1e-6)
        assert ctx.stat("/data/x").size == 1000


async def test_a_full_disk_takes_what_fits_and_a_removal_makes_room(sim, ctx):
    sim.fill_disk("/data", room=100)
    assert await ctx.write("/data/x", bytes(1000), 0) == 1000
    assert await end_of(ctx.write("/data/new", bytes(101))) == "ENOSPC"
    assert await end_of(ctx.write("/data/log", bytes(101), 0)) == "ENOSPC"
    assert (sim.files(), sim.get("/data/log")) == (["/data/log", "/data/x"], bytes(100))
    assert await ctx.write("/elsewhere", bytes(5000)) == 5000
    await ctx.remove("/data/x")
    assert await ctx.write("/data/new", bytes(1000)) == 1000
    assert await end_of(ctx.write("/data/one-more", b"1")) == "ENOSPC"


async def test_a_power_cut_drops_just_what_was_not_durable(sim, ctx):
    for name in "abcdef":
        sim.put(f"/{name}/x", b"old")
    await ctx.write("/a/x", b"new", durable=True)
    await ctx.write("/b/x", b"new")
    await ctx.write("/c/x", b"N", 0, durable=True)
    await ctx.write("/c/x", b"EWER", 1)
    await ctx.write("/d/tmp", b"new", durable=True)
    await ctx.rename("/d/tmp", "/d/x")
    await ctx.remove("/e/x")
    await ctx.write("/f/created", b"new", 0)
    await ctx.write("rdma://elsewhere/x", b"new")
    sim.cut_power("/data")
    assert {name: sim.get(name) for name in sim.files() if name != "/data/x"} == {
        "/a/x": b"new",
        "/b/x": b"old",
        "/c/x": b"Nld",
        "/d/tmp": b"new",
        "/d/x": b"old",
        "/e/x": b"old",
        "/f/x": b"old",
        "rdma://elsewhere/x": b"new",
    }


async def test_a_name_can_outlive_its_bytes_as_on_a_real_disk(sim, ctx):
    await ctx.write("/run/weights", b"not durable")
    await ctx.write("/tmp/state", b"moved", durable=True)
    await ctx.rename("/tmp/state", "/run/state")
    await ctx.write("/run/DONE", b"1", durable=True)
    sim.cut_power()
    assert [sim.get(f"/run/{name}") for name in ("weights", "state")] == [b"", b"moved"]
    assert await ctx.list("/tmp") == []


@pytest.mark.parametrize("when", [{"at": 2}, {"on": "sync"}, {"on": "commit"}])
async def test_a_durable_replacement_is_all_or_nothing_wherever_the_power_fails(sim, ctx, when):
    old = sim.get("/data/x")
    sim.cut_power(**when)
    assert await end_of(ctx.write("/data/x", b"new", durable=True)) == "EIO"
    assert sim.get("/data/x") == old
    await ctx.write("/data/x", b"new", durable=True)
    sim.cut_power()
    assert sim.get("/data/x") == b"new"


async def test_a_power_cut_ends_requests_and_handles(sim, ctx):
    handle = await ctx.open("/data/new", "w")
    await handle.write(b"1")
    reading = ctx.read("/data/x", blank(1000))
    sim.cut_power()
    ends = [await end_of(each) for each in (reading, handle.write(b"2"), handle.aclose())]
    assert (ends, sim.files()) == (["EIO"] * 3, ["/data/x"])


@pytest.mark.parametrize("synced", [False, True])
async def test_a_folder_that_was_rotated_is_under_one_of_its_names(sim, ctx, synced):
    await ctx.write("/ckpt/latest/w", b"old", durable=True)
    await ctx.rename("/ckpt/latest", "/ckpt/prev")
    await ctx.write("/ckpt/latest/w", b"new", durable=synced)
    sim.cut_power()
    expected = {"latest": b"new", "prev": b"old"} if synced else {"latest": b"old"}
    assert {name: sim.get(f"/ckpt/{name}/w") for name in await ctx.list("/ckpt")} == expected


@pytest.mark.parametrize(
    ("call", "source", "reached"),
    [
        ("disconnect", None, "1111"),
        ("disconnect", "/mnt/a/y", "0100"),
        ("disconnect", "/mnt/*", "0100"),
        ("disconnect", "rdma://n*", "0010"),
        ("cut_power", "/mnt/*", "1100"),
        ("cut_power", "rdma://n*", "0010"),
        ("cut_power", "rdma://*", "0011"),
    ],
)
async def test_an_outage_reaches_what_it_names(sim, ctx, call, source, reached):
    names = ["/data/x", "/mnt/a/x", "rdma://n1/x", "rdma://other/x"]
    sim.target("/mnt/a")
    for name in names:
        sim.put(name, b"1")
    getattr(sim, call)(source, 100)
    ends = [await end_of(ctx.read(name, blank(1))) for name in names]
    assert "".join(str(int(end != 1)) for end in ends) == reached


async def test_a_disk_fills_up_at_a_byte_and_a_power_cut_gives_its_room_back(sim, ctx):
    with sim.fill_disk(at=40):
        assert await end_of(ctx.write("/data/log", bytes(80), 0)) == "ENOSPC"
        assert len(sim.get("/data/log")) == 40
    sim.fill_disk(room=100)
    for _ in range(3):
        assert await ctx.write("/data/new", bytes(80)) == 80
        sim.cut_power()


async def test_a_short_read_halves_what_the_file_has(sim, ctx):
    sim.short_read()
    assert await ctx.read("/data/x", blank(MiB), 200, partial=True) == 400
