"""Sources, files, the record, and the simulator's own life."""

import asyncio
import errno
import gc
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuio
from gpuio.testing import FakeGpuBuffer, Simulator
from gpuio.testing._sparse_file import PAGE, SparseFile
from tests.support import blank, run_python, same, threads_and_descriptors


async def test_the_application_keeps_its_uris_and_nothing_real_is_touched(sim, ctx, tmp_path):
    await ctx.write(tmp_path / "a b", b"local")
    for source in (
        f"file://{tmp_path}/a%20b",
        f"nvme://localhost{tmp_path}/x/../a b?fallback=false",
    ):
        await ctx.read(source, out := blank(5))
        assert bytes(out) == b"local"
    remote = ["mem://localhost/kv", "rdma://a/?region=1", "rdma://a/?region=2", "s3://bucket/x"]
    for source in remote:
        await ctx.write(source, source.encode())
    assert [sim.get(source).decode() for source in remote] == remote
    assert sim.files() == [f"{tmp_path}/a b", *remote]
    assert not list(tmp_path.iterdir())
    assert list(ctx.stats()["targets"]) == ["/", "mem://localhost", "rdma://a", "s3://bucket"]


@pytest.mark.parametrize("source", ["file://data/x", "nvme:///x?speed=11", "/x\0"])
async def test_a_local_source_is_as_wrong_as_it_would_be_for_real(sim, ctx, source):
    with pytest.raises(ValueError):
        ctx.read(source, blank(1))


def test_a_context_from_before_is_served_and_is_real_again_afterwards(path, content):
    with gpuio.Context() as ctx:
        ctx.read(str(path), out := blank(3))
        with Simulator() as sim:
            sim.put(path, b"sim")
            ctx.read(str(path), out)
            assert bytes(out) == b"sim"
        ctx.read(str(path), out, timeout=60)
        assert same(out, content[:3])
    assert len(sim.requests) == 1


def test_a_context_that_outlives_a_simulation_does_not_keep_its_files():
    with gpuio.Context() as ctx:
        with Simulator() as sim:
            ctx.write("/data/x", b"simulated")
        files = weakref.ref(sim._sim.files)
        del sim
        gc.collect()
        assert files() is None


def test_a_context_that_closes_in_a_simulation_closes_its_real_transports_too():
    ctx = gpuio.Context(blocking=True)
    ctx.expose("mem://localhost/from-before", array := np.zeros(4))
    exposed = weakref.ref(array)
    del array
    with Simulator():
        ctx.close()
    gc.collect()
    assert exposed() is None


async def test_it_refuses_to_begin_under_a_real_request_or_twice(ctx, device):
    request = ctx.read("manual://a/x", blank(1))
    with pytest.raises(RuntimeError, match="manual://a/x is under way"), Simulator():
        pass
    device.finish()
    await request
    with Simulator() as sim, pytest.raises(RuntimeError, match="one at a time"), Simulator():
        pass
    with pytest.raises(RuntimeError, match="has ended"), sim:
        pass


async def test_leaving_it_ends_what_is_under_way_even_if_stalled(ctx):
    with Simulator() as sim:
        sim.put("/x", b"1")
        sim.stall()
        requests = [ctx.read("/x", blank(1)) for _ in range(300)]
        await asyncio.sleep(1)
    assert {str(request.exception().strerror) for request in requests} == {
        "The simulation has ended"
    }
    assert {request.state for request in sim.requests} == {"running", "queued"}


def test_it_leaves_no_thread_and_names_its_seed_on_an_error():
    before = threads_and_descriptors()
    with pytest.raises(KeyError) as caught, Simulator(seed=41) as sim, gpuio.Context() as ctx:
        sim.put("/x", b"1")
        ctx.read("/x", blank(1))
        raise KeyError
    assert "seed 41" in caught.value.__notes__[0]
    assert np.all(np.less_equal(threads_and_descriptors(), before))


def test_a_forked_child_goes_on_with_a_copy():
    program = """
        import os, warnings, gpuio
        from gpuio.testing import Simulator
        warnings.simplefilter("ignore")
        with Simulator() as sim, gpuio.Context() as ctx:
            ctx.write("/nowhere/x", b"parent")
            if not (pid := os.fork()):
                ctx.write("/nowhere/x", b"child!", 6)
                os._exit(sim.get("/nowhere/x") != b"parentchild!")
            print(os.waitpid(pid, 0)[1], sim.get("/nowhere/x"))
    """
    assert run_python(program) == "0 b'parent'"


async def test_folders_can_be_made_listed_and_renamed(sim, ctx):
    sim.mkdir("/runs/empty")
    sim.target("/other")
    await ctx.write("/runs/tmp/weights", b"1")
    await ctx.rename("/runs/tmp", "/runs/step-1")
    assert await ctx.list("/runs") == ["empty", "step-1"]
    assert await ctx.list("/runs/empty") == await ctx.list("/other") == []
    for old, new, code in [
        ("/runs/empty", "/runs/step-1", errno.ENOTEMPTY),
        ("/runs", "/runs/inside", errno.EINVAL),
        ("/runs/step-1/weights", "/runs/empty", errno.EISDIR),
        ("/runs/empty", "/runs/step-1/weights", errno.ENOTDIR),
        ("/runs/step-1/weights", "/other/weights", errno.EXDEV),
    ]:
        with pytest.raises(OSError) as caught:
            await ctx.rename(old, new)
        assert caught.value.errno == code
    assert sim.files() == ["/runs/step-1/weights"]


async def test_a_file_that_changes_has_a_later_time(sim, ctx):
    sim.target("/", latency=0, bandwidth=float("inf"))
    times = []
    for offset in (None, 0, 0, None):
        await ctx.write("/x", b"1", offset)
        times.append((await ctx.stat("/x")).mtime_ns)
    assert times == sorted(set(times))


def test_put_takes_any_buffer_and_noise_differs_by_file_and_place(sim):
    array = np.arange(6, dtype=np.float16).reshape(2, 3)
    for data in (array, FakeGpuBuffer.of(array), array.tobytes()):
        sim.put("/x", data)
        assert sim.get("/x") == array.tobytes()
    sim.put("/a", size="1TiB")
    sim.put("/b", size="1TiB")
    blocks = {sim.get(name, at, 64) for name in ("/a", "/b") for at in (0, 1 << 20, 1 << 39)}
    assert len(blocks) == 6


@pytest.mark.parametrize(
    ("mistake", "error", "text"),
    [
        (lambda sim: sim.put("/x"), TypeError, "either data or a size"),
        (lambda sim: sim.put("/x", "text"), TypeError, "not a buffer"),
        (lambda sim: sim.put("/", b""), IsADirectoryError, "'/'"),
        (lambda sim: sim.get("/missing"), FileNotFoundError, "/missing"),
        (lambda sim: sim.target("/", bandwidth="fast"), ValueError, "not a size"),
        (lambda sim: sim.target("/", bandwidth=0), ValueError, "bandwidth"),
        (lambda sim: sim.target("/", latency=float("nan")), ValueError, "latency"),
        (lambda sim: sim.target("/", queue_depth=0), ValueError, "queue_depth"),
        (lambda sim: sim.target("/", latency="1ms"), TypeError, "number of seconds"),
        (lambda sim: sim.target("rdma://*"), ValueError, "no pattern"),
        (lambda sim: sim.put("/x", size=-1), ValueError, "size: must be"),
        (lambda sim: sim.fail("/x", "EIO"), ValueError, "no errno"),
        (lambda sim: sim.fail(on="raed"), ValueError, "one or more of read"),
        (lambda sim: sim.fail(on="stat", at=5), ValueError, "reads and writes"),
        (lambda sim: sim.fail(at=range(9, 0)), ValueError, "range"),
        (lambda sim: sim.fail(at=(0, 9)), TypeError, "range"),
        (lambda sim: sim.fail(probability=10), ValueError, "from 0 to 1"),
        (lambda sim: sim.fail(count=-1), ValueError, "negative"),
        (lambda sim: sim.short_read(on="write"), ValueError, "only a read"),
        (lambda sim: sim.delay("/x", -1), ValueError, "seconds"),
    ],
)
def test_a_mistake_is_named(sim, mistake, error, text):
    with pytest.raises(error, match=text):
        mistake(sim)


async def test_the_record_tells_order_bytes_and_missed_deadlines(sim, ctx):
    sim.target("/data", bandwidth=100, latency=1, queue_depth=1)
    sim.put("/data/x", size=1000)
    late = ctx.read("/data/x", blank(500), 100, timeout=3)
    writing = ctx.write("/data/x", b"12345" * 20, 0, user_data="patch")
    await asyncio.sleep(2)
    assert [(r.state, r.transferred) for r in sim.requests] == [("running", 100), ("queued", 0)]
    await asyncio.gather(late, writing, return_exceptions=True)

    first, second = sim.requests
    assert first[:8] == ("read", "/data/x", "/data", gpuio.Priority.NORMAL, 100, 500, 200, "failed")
    assert (first.deadline, first.done_at, first.missed_deadline) == (3, 3, True)
    assert isinstance(first.error, gpuio.DeadlineError) and first.id == late.id
    assert (second.queued_at, second.started_at, second.done_at) == (0, 3, 5)
    assert (second.verb, second.user_data, second.missed_deadline) == ("write", "patch", False)


EDGES = st.builds(lambda pages, more: pages * PAGE + more, st.integers(0, 3), st.integers(-2, 9))
EDGES = EDGES.map(abs)


@given(EDGES, st.lists(st.tuples(EDGES, EDGES) | st.sampled_from(["sync", "cut"]), max_size=8))
def test_a_sparse_file_agrees_with_two_bytearrays(noise_bytes, steps):
    file = SparseFile(0, noise_bytes, 5)
    durable = b"".join(file.read(0, 1 << 30))
    model = bytearray(durable)
    for number, step in enumerate(steps, 1):
        if step == "sync":
            file.sync()
            durable = bytes(model)
        elif step == "cut":
            file.roll_back()
            model = bytearray(durable)
        elif data := bytes([number]) * step[1]:
            file.write(step[0], data)
            model = model.ljust(step[0], b"\0")
            model[step[0] : step[0] + len(data)] = data
        assert same(b"".join(file.read(0, 1 << 30)), model)
        assert same(b"".join(file.read(PAGE - 3, PAGE)), model[PAGE - 3 :][:PAGE])


async def test_regions_can_be_put_mapped_and_exposed_and_go_with_their_context(sim):
    sim.put("mem://localhost/given", b"abcd")
    async with gpuio.Context() as ctx:
        view = await ctx.map("mem:///given?pin=true")
        ctx.expose("mem://localhost/exposed", exposed := FakeGpuBuffer.of(b"1234"))
        await ctx.write("mem://localhost/given", b"A")
        await ctx.write("mem://localhost/exposed", view[:2])
        await ctx.write("mem://localhost/made", exposed)
        assert (bytes(view), sim.get("mem://localhost/made")) == (b"Abcd", b"Ab34")
        with pytest.raises(FileExistsError):
            ctx.expose("mem://localhost/made", view)
        with pytest.raises(ValueError, match="cannot hold"):
            ctx.read("mem://localhost/../x", view)
    assert sim.files() == ["mem://localhost/given"]
