import asyncio
import errno
import gc
import itertools

import numpy as np
import pytest

import gpuio
from gpuio.pipelines import _buffer_recycler
from tests import gpu
from tests.support import KiB, MiB, blank, noise, run_python, same, threads_and_descriptors, until

PATH = "/data/x"


@pytest.fixture
def disk(sim):
    """A chunk of 8 MiB takes a second."""
    sim.put(PATH, size=160 * MiB)
    sim.target("/data", bandwidth=8 * MiB, latency=0)
    return sim


def bytes_read(sim):
    return sum(record.transferred for record in sim.requests if record.verb == "read")


async def consume(stream, seconds=0):
    async for _ in stream:
        await asyncio.sleep(seconds)


@pytest.mark.parametrize("depth", [1, 4])
def test_chunks_come_in_order_and_are_safe_to_keep(side, tmp_path, remote, depth):
    contents = {name: noise(size) for name, size in {"a": 2500, "b": 0, "c": 2000, "d": 1}.items()}
    for name, content in contents.items():
        content.tofile(tmp_path / name)
    sources = [tmp_path / "a", tmp_path / "b", f"nvme://{tmp_path}/c", f"{remote}/d"]
    with side.context() as ctx:
        stream = ctx.stream(sources, chunk_bytes=1000, depth=depth)
        chunks, again = list(stream), list(stream)
        assert not list(ctx.stream([])) and not ctx._dispatcher.resources
    places = [(0, 0), (0, 1000), (0, 2000), (2, 0), (2, 1000), (3, 0)]
    for found in (chunks, again):
        assert [chunk[1:] for chunk in found] == [(sources[n], offset) for n, offset in places]
        assert same(
            np.concatenate([side.get(c.data) for c in found]), np.concatenate([*contents.values()])
        )


async def test_io_overlaps_compute(disk):
    async with gpuio.Context(device="cpu") as ctx:
        await consume(ctx.stream(PATH, chunk_bytes=8 * MiB), seconds=1)
    assert disk.time() == pytest.approx(21, abs=0.1)


async def test_io_waits_for_a_slow_consumer_and_stops_when_that_leaves(disk):
    async with gpuio.Context(device="cpu") as ctx:
        async for chunk in ctx.stream(PATH, chunk_bytes="8MiB", depth=3):
            if chunk.offset:
                break
            await asyncio.sleep(100)
            assert bytes_read(disk) == 4 * 8 * MiB
        left_at = disk.time()
    assert disk.time() - left_at < 0.5 and bytes_read(disk) < 5 * 8 * MiB


@pytest.mark.parametrize("how", ["break", "raise", "close", "cycle"])
def test_a_blocking_loop_that_is_left_holds_nothing(path, how):
    with gpuio.Context(device="cpu") as ctx:
        ctx.read(path, blank(MiB))
        before = threads_and_descriptors()[1]
        stream = ctx.stream(itertools.repeat(path), chunk_bytes=MiB)
        if how == "break":
            for _ in stream:
                break
        elif how == "raise":
            with pytest.raises(ZeroDivisionError):
                [1 / chunk.offset for chunk in stream]
        else:
            (held := [iter(stream)]).append(held)
            next(held[0])
            if how == "close":
                stream.close()
            else:
                del held
                gc.collect()
        asyncio.run(
            until(lambda: threads_and_descriptors()[1] <= before + 3 and not ctx._dispatcher.live)
        )
        assert not ctx._dispatcher.resources


async def test_a_cancelled_consumer_stops_its_io(disk):
    async with gpuio.Context(device="cpu") as ctx:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(consume(ctx.stream(PATH, chunk_bytes=8 * MiB)), 2.5)
    assert disk.time() < 3


async def test_streams_share_by_priority_and_a_stalled_one_holds_up_none(disk):
    ends = {}

    async def run(priority):
        await consume(ctx.stream(PATH, chunk_bytes=8 * MiB, priority=priority))
        ends[priority] = disk.time()

    async with gpuio.Context(device="cpu") as ctx:
        await anext(
            stalled := aiter(ctx.stream(PATH, chunk_bytes=8 * MiB, depth=1, priority="urgent"))
        )
        await asyncio.gather(run("background"), run("normal"))
        await stalled.aclose()
    assert ends["normal"] < 26 and ends["background"] == pytest.approx(42, abs=0.2)


async def test_a_failure_comes_in_its_turn_and_only_if_it_is_reached(disk):
    disk.put("/data/small", b"abc")
    disk.fail(PATH, errno.EIO, at=20 * MiB)
    async with gpuio.Context(device="cpu") as ctx:
        for second, error, count in (
            (PATH, OSError, 3),
            ("/data/none", FileNotFoundError, 1),
            ("/data", IsADirectoryError, 1),
        ):
            stream, chunks = ctx.stream(["/data/small", second], chunk_bytes=8 * MiB), []
            with pytest.raises(error) as caught:
                async for chunk in stream:
                    chunks.append(chunk)
            assert caught.value.filename == second and len(chunks) == count
            async for _ in stream:
                await asyncio.sleep(10)
                break
        with pytest.raises(gpuio.DeadlineError):
            await consume(ctx.stream(PATH, chunk_bytes=MiB, timeout=1))


def test_a_stream_stays_on_the_version_that_it_opened(path, content):
    with gpuio.Context(device="cpu") as ctx:
        parts = []
        for chunk in ctx.stream(path, chunk_bytes=MiB, depth=1):
            parts.append(chunk.data)
            ctx.write(path, b"new")
    assert same(np.concatenate(parts), content)


async def test_many_files_are_opened_ahead_but_not_all_at_once(sim):
    for number in range(100):
        sim.put(f"/data/{number}", size=KiB)
    sim.target("/data", latency=1)
    reports = []
    async with gpuio.Context(device="cpu") as ctx:
        sources = (f"/data/{number}" for number in range(100))
        async for _ in ctx.stream(sources, depth=10, progress=lambda *given: reports.append(given)):
            assert len(ctx._dispatcher.resources) <= 22
    assert sim.time() < 35 and reports[0] == (KiB, None) and reports[-1] == (100 * KiB,) * 2


def test_an_iterator_of_sources_is_never_asked_for_its_length(path):
    class Unsized(itertools.repeat):
        def __len__(self):
            raise TypeError("as a loader's does, if its data set has no length")

    with gpuio.Context(device="cpu") as ctx:
        chunks = ctx.stream(Unsized(path, 2))
        assert sum(len(chunk.data) for chunk in chunks) == 2 * path.stat().st_size


async def test_memory_in_use_on_any_stream_is_not_read_into_and_is_bounded(
    cuda, on_gpu, path, content, monkeypatch
):
    monkeypatch.setattr(_buffer_recycler, "MAX_PENDING_BYTES", 2 * MiB)
    copies = []

    async def run():
        async for chunk in ctx.stream(path, chunk_bytes=MiB, depth=1):
            copies.append(gpu.pinned(blank(len(chunk.data))))
            side_stream.download(copies[-1], chunk.data)

    async with on_gpu.context() as ctx:
        with gpu.Stream() as side_stream:
            side_stream.hold()
            running = asyncio.create_task(run())
            await until(lambda: len(copies) > 2)
            await asyncio.sleep(0.1)
            assert len(copies) <= 6
            side_stream.release()
            await running
    assert same(np.concatenate(copies), content)


async def test_mistakes_raise_from_the_call(ctx, path):
    for options, words in [
        ({"depth": 0}, "depth"),
        ({"chunk_bytes": 0}, "chunk_bytes"),
        ({"priority": "x"}, "priority"),
        ({"size": 1}, "size"),
        ({"progress": 3}, "progress"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            ctx.stream(path, **options)
    with pytest.raises(ValueError, match="unknown scheme"):
        ctx.stream([path, "ftp://x/y"])
    with pytest.raises(TypeError, match="async for"):
        iter(ctx.stream(path))


async def test_a_pass_that_was_cut_off_never_seems_complete(disk):
    async with gpuio.Context(device="cpu") as ctx:
        chunks = aiter(stream := ctx.stream(iter([PATH]), chunk_bytes=8 * MiB))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(chunks), 0.1)
        with pytest.raises(RuntimeError, match="was stopped"):
            await anext(chunks)
        with pytest.raises(RuntimeError, match="used up"):
            await consume(stream)


def test_ctrl_c_at_any_moment_leaves_the_context_working(path):
    program = """
        import os, random, signal, sys, gpuio
        sys.unraisablehook = lambda _: None  # Python drops a Ctrl-C in a finalizer.
        signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
        with gpuio.Context(device="cpu") as ctx:
            for _ in range(300):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.001 + random.random() / 300)
                    for _ in range(3):
                        for chunk in ctx.stream(sys.argv[1], chunk_bytes=1 << 17):
                            pass
                except KeyboardInterrupt:
                    pass
            print(sum(len(chunk.data) for chunk in ctx.stream(sys.argv[1])))
    """
    assert int(run_python(program, path, seconds=60)) == path.stat().st_size


def test_relative_paths_mean_what_they_did_at_the_call(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    (tmp_path / "x").write_text("top")
    (tmp_path / "run/x").write_text("run")
    monkeypatch.chdir(tmp_path)
    with gpuio.Context() as ctx:
        stream = ctx.stream(["x", "x"], device="cpu")
        monkeypatch.chdir("run")
        assert [(bytes(chunk.data), chunk.source) for chunk in stream] == [(b"top", "x")] * 2


def test_a_deep_stream_of_many_files_fits_a_low_limit_on_descriptors(tmp_path):
    for number in range(400):
        (tmp_path / str(number)).write_text(str(number))
    program = """
        import resource, sys, gpuio
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        with gpuio.Context(device="cpu") as ctx:
            stream = ctx.stream([f"{sys.argv[1]}/{number}" for number in range(400)], depth=1024)
            print([int(chunk.data.tobytes()) for chunk in stream] == list(range(400)))
    """
    assert run_python(program, tmp_path) == "True"


async def test_an_iterable_of_sources_that_raises_does_so_in_its_turn(disk):
    def sources():
        yield PATH
        raise KeyError("no more")

    async with gpuio.Context(device="cpu") as ctx:
        offsets = []
        with pytest.raises(KeyError, match="no more"):
            async for chunk in ctx.stream(sources(), chunk_bytes=80 * MiB):
                offsets.append(chunk.offset)
        assert offsets == [0, 80 * MiB]


def test_ctrl_c_reaches_an_iterable_of_sources_that_blocks():
    program = """
        import os, signal, threading, gpuio
        def sources():
            os.kill(os.getpid(), signal.SIGINT)
            threading.Event().wait()
            yield
        with gpuio.Context(device="cpu") as ctx:
            try:
                list(ctx.stream(sources()))
            except KeyboardInterrupt:
                print("interrupted")
    """
    assert run_python(program, seconds=60) == "interrupted"
