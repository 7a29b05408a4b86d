"""`read_many` and `write_many` with a source for each column of their offsets."""

import asyncio
import errno
import os
import sys
import time

import numpy as np
import pytest

import gpuio
from gpuio.server._client import ClientSession
from gpuio.transports.engine import _engine
from gpuio.transports.local import _atomic_file
from gpuio.transports.remote.wire import Kind
from tests.gpu import GpuArray, Stream, fetch, pinned
from tests.support import (
    KiB,
    MiB,
    blank,
    is_open,
    noise,
    run_python,
    threads_and_descriptors,
    until,
)

each_side = pytest.mark.parametrize("put", [np.array, GpuArray], ids=["host", "gpu"])


def make_files(folder, count, nbytes):
    content = noise(count * nbytes).reshape(count, nbytes)
    paths = [str(folder / f"{number}") for number in range(count)]
    for path, row in zip(paths, content, strict=True):
        row.tofile(path)
    return paths, content


def zeros(sources):
    return np.zeros(len(sources), int)


def held_by(path):
    with open(path, "rb") as file:
        return file.read()


# Bytes


@each_side
@pytest.mark.parametrize(("count", "page"), [(1, 7), (5, 300 * KiB), (200, 100), (3, 3 * MiB)])
async def test_each_file_has_one_row_of_every_layer(ctx, tmp_path, put, count, page):
    content = noise(3 * (count + 2) * page).reshape(3, count + 2, page)
    rows = np.random.default_rng(0).permutation(count + 2)[:count]
    paths = [tmp_path / f"{number}" for number in range(count)]
    offsets = np.repeat([[2 * page], [0], [page]], count, axis=1)
    layers = [put(layer) for layer in content]
    assert await ctx.write_many(paths, layers, offsets, rows=rows) == 3 * count * page
    for path, row in zip(paths, rows, strict=True):
        assert path.read_bytes() == content[[1, 2, 0], row].tobytes()

    layers, expected = [put(layer) for layer in blank(*content.shape)], blank(*content.shape)
    request = ctx.read_many(paths, layers, offsets, rows=rows)
    assert await request == request.transferred == 3 * count * page
    expected[:, rows] = content[:, rows]
    assert np.array_equal([fetch(layer) for layer in layers], expected)


@pytest.mark.parametrize("seed", range(12))
async def test_any_mix_of_sources_and_buffers_matches_a_model(ctx, server, shm, tmp_path, seed):
    rng, model = np.random.default_rng(seed), {}
    count, kinds = int(rng.choice([3, 20, 90])), rng.choice(7, rng.integers(1, 5))
    (tmp_path / "real").mkdir()
    (tmp_path / "linked").symlink_to("real")

    def spelling(name, kind):
        if kind == 6 and not os.path.lexists(link := tmp_path / f"link-{name}"):
            link.symlink_to(f"real/{name}")
        return [
            f"{tmp_path}/real/{name}",
            tmp_path / "linked" / name,
            f"file://{tmp_path}/real/{name}",
            f"nvme://{tmp_path}/real/{name}",
            f"{server.url}/real/{name}",
            os.fsencode(shm.parent / name),
            tmp_path / f"link-{name}",
        ][kind]

    kind_of = {
        f"é{number}" if number % 3 else f"{number}": rng.choice(kinds) for number in range(count)
    }
    names = [str(name) for name in rng.choice(list(kind_of), count)]
    sources = [spelling(name, kind_of[name]) for name in names]
    for name, source in zip(names, sources, strict=True):
        if name not in model:
            model[name] = bytearray(b"old" * 700 if rng.random() < 0.3 else b"")
            if model[name]:
                await ctx.write(source, model[name])
    offsets = rng.permutation(count) * 5000 + rng.integers(0, 500, count)
    pieces = [noise(rng.choice([0, 1, 4000]), seed=number) for number in range(count)]
    puts = [[np.array], [GpuArray], [np.array, GpuArray]][seed % 3]
    for name, offset, piece in zip(names, offsets, pieces, strict=True):
        if piece.size:
            model[name] += bytes(max(offset + piece.size - len(model[name]), 0))
            model[name][offset : offset + piece.size] = piece.tobytes()

    buffers = [rng.choice(puts)(piece) for piece in pieces]
    await ctx.write_many(sources, buffers, offsets, durable=seed % 4 == 3)
    for name, expected in model.items():
        folder = shm.parent if kind_of[name] == 5 else tmp_path / "real"
        assert held_by(folder / name) == expected
    buffers = [rng.choice(puts)(blank(piece.size)) for piece in pieces]
    assert await ctx.read_many(sources, buffers, offsets) == sum(piece.size for piece in pieces)
    assert [bytes(fetch(each)) for each in buffers] == [piece.tobytes() for piece in pieces]


async def test_regions_and_files_may_share_a_list(ctx, shm, tmp_path):
    sources, out = ["mem://localhost/a", tmp_path / "b", "mem://localhost/a"], blank(3, 2)
    await ctx.write_many(sources, [b"12", b"34", b"56"], [0, 0, 2])
    await ctx.read_many(sources, out, [2, 0, 0])
    assert out.tobytes() == b"563412"


@pytest.mark.parametrize("count", [2, 100])
async def test_a_relative_path_starts_from_the_folder_of_the_call(
    ctx, tmp_path, monkeypatch, count
):
    monkeypatch.chdir(tmp_path)
    names = [f"{'xé'[number % 2]}{number}" for number in range(count)]
    request = ctx.write_many(given := list(names), blank(count, 1), zeros(names))
    monkeypatch.chdir("/proc")
    given.clear()
    await request
    assert sorted(os.listdir(tmp_path)) == sorted(names)


async def test_an_empty_list_moves_nothing(ctx):
    assert await ctx.read_many([], blank(2, 2), []) == await ctx.write_many([], [], []) == 0


def test_a_blocking_context_takes_lists_too(tmp_path):
    paths, content = make_files(tmp_path, 100, 10)
    with gpuio.Context() as ctx:
        assert ctx.read_many(tuple(paths), out := blank(100, 10), zeros(paths)) == 1000
    assert np.array_equal(out, content)


async def test_a_list_follows_earlier_work_on_the_gpu(ctx, tmp_path):
    paths, array = [tmp_path / f"{number}" for number in range(70)], GpuArray(blank(70, 10))
    ones = pinned(np.ones((70, 10), np.uint8))
    with Stream() as stream:
        array.stream = stream.handle.value
        stream.hold()
        stream.upload(array, ones)
        request = ctx.write_many(paths, array, zeros(paths))
        await asyncio.sleep(0.02)
        assert not os.listdir(tmp_path)
        stream.release()
        await request
    assert paths[-1].read_bytes() == bytes([1] * 10)


# Errors


@pytest.mark.parametrize(
    ("sources", "offsets", "kind", "words"),
    [
        (["a", "b"], [0], ValueError, "2 sources need a column each"),
        (["a", 7], [0, 0], TypeError, "not int"),
        (["a", ["b"]], [0, 0], TypeError, "not list"),
        (["a", "b\0"], [0, 0], ValueError, "null byte"),
        (["a", "nope://b"], [0, 0], ValueError, "unknown scheme"),
        (["a", "b"], [0, -1], ValueError, "negative"),
        (["a", "b"], [1 << 61, 0], ValueError, "too large for 2 sources"),
        (["a", "b"], [1 << 60, 0], ValueError, "too large for 2 sources"),
        (["a", "b"], [0, (1 << 60) - 1], ValueError, "too large for 2 sources"),
        (["a", "b"], [0.0, 0.0], TypeError, "integers"),
        (["a", "a"], [0, 3], ValueError, "a: a destination is named twice"),
    ],
)
async def test_a_bad_argument_raises_from_the_call(
    ctx, tmp_path, monkeypatch, sources, offsets, kind, words
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kind, match=words):
        ctx.write_many(sources, blank(2, 4), offsets)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("last", ["0", "b\0", "file:///x?what=1"])
async def test_a_bad_source_in_a_long_list_fails_it_before_any_write(
    ctx, tmp_path, monkeypatch, last
):
    monkeypatch.chdir(tmp_path)
    sources = [*map(str, range(100)), last]
    with pytest.raises(ValueError, match=r"twice|null byte|unknown option"):
        await ctx.write_many(sources, blank(101, 4), zeros(sources))
    assert not os.listdir(tmp_path)


@each_side
@pytest.mark.parametrize("scheme", ["", "nvme://"])
@pytest.mark.parametrize("fault", ["missing", "short", "folder", "fifo", "loop"])
async def test_a_failed_read_names_its_first_bad_file(ctx, tmp_path, put, scheme, fault):
    paths, _ = make_files(tmp_path, 100, 1000)
    for path in (paths[41], paths[90]):
        os.unlink(path)
        if fault == "short":
            noise(999).tofile(path)
        elif fault != "missing":
            {"folder": os.mkdir, "fifo": os.mkfifo, "loop": lambda to: os.symlink(to, to)}[fault](
                path
            )
    sources = [scheme + path for path in paths]
    with pytest.raises(gpuio.ShortReadError if fault == "short" else OSError) as caught:
        await ctx.read_many(sources, put(blank(100, 1000)), zeros(paths))
    assert caught.value.filename == sources[41]
    assert sources[41] in str(caught.value)


async def test_a_failed_write_names_its_file(ctx, tmp_path):
    paths = [f"{tmp_path}/a", f"{tmp_path}/missing/b", f"{tmp_path}/c"]
    with pytest.raises(FileNotFoundError) as caught:
        await ctx.write_many(paths, blank(3, 4), zeros(paths))
    assert caught.value.filename == paths[1]


def test_a_new_file_that_cannot_be_written_in_full_never_appears(tmp_path):
    program = """
    import resource, signal, sys, numpy, gpuio

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))
    layers = [numpy.ones((2, 1000), "u1")] * 2
    with gpuio.Context() as ctx:
        try:
            ctx.write_many([sys.argv[1] + "/a", sys.argv[1] + "/b"], layers, [[0, 0], [1000, 1000]])
        except OSError as error:
            print(error.errno, error.filename)
    """
    assert run_python(program, tmp_path) == f"{errno.EFBIG} {tmp_path}/a"
    assert not os.listdir(tmp_path)


# New files


@pytest.mark.parametrize("scheme", ["", "nvme://", "rdma"])
async def test_requests_that_create_the_same_files_keep_each_other_s_bytes(
    ctx, server, tmp_path, scheme
):
    folder = server.url if scheme == "rdma" else f"{scheme}{tmp_path}"
    sources, parts = [f"{folder}/{number}" for number in range(20)], noise(4 * 100).reshape(4, 100)
    await asyncio.gather(
        *(
            ctx.write_many(sources, [part] * 20, zeros(sources) + 100 * number)
            for number, part in enumerate(parts)
        )
    )
    assert {path.read_bytes() for path in tmp_path.iterdir()} == {parts.tobytes()}


async def test_contexts_that_create_one_remote_file_keep_each_other_s_bytes(
    server, tmp_path, monkeypatch
):
    async def commit_together(client, frame, commit=ClientSession.HANDLERS[Kind.COMMIT]):
        await everyone.wait()  # Each has seen by now that the file is missing.
        return await commit(client, frame)

    async def write(offset):
        async with gpuio.Context() as ctx:
            await ctx.write_many([f"{server.url}/x"], [b"abc"[offset:][:1]], [offset])

    everyone = asyncio.Barrier(3)
    monkeypatch.setitem(ClientSession.HANDLERS, Kind.COMMIT, commit_together)
    await asyncio.gather(*map(write, range(3)))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"abc"]


@pytest.fixture
def no_tmpfile(monkeypatch):
    """Have each new file of `nvme://` written under a temporary name, as it is on NFS."""
    monkeypatch.setattr(_atomic_file, "O_TMPFILE", 0)


async def test_contexts_keep_each_other_s_bytes_without_o_tmpfile(
    tmp_path, no_tmpfile, monkeypatch
):
    def slow_rename(*paths, rename=os.rename):
        time.sleep(0.05)
        rename(*paths)

    async def write(offset):
        async with gpuio.Context() as ctx:
            await ctx.write_many([f"nvme://{tmp_path}/x"], [b"abc"[offset:][:1]], [offset])

    monkeypatch.setattr(os, "rename", slow_rename)
    await asyncio.gather(*map(write, range(3)))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"abc"]


async def test_a_file_system_without_hard_links_takes_new_files(
    ctx, tmp_path, no_tmpfile, monkeypatch
):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(_engine.NativeFile, "link", refuse)
    await ctx.write_many([f"nvme://{tmp_path}/x"], [b"abc"], [0])
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("x", b"abc")]


@pytest.mark.parametrize("scheme", ["", "nvme://"])
async def test_the_holes_of_a_new_file_take_no_room(ctx, tmp_path, scheme):
    await ctx.write_many([f"{scheme}{tmp_path}/x"], [b"abc"], [64 * MiB])
    status = (tmp_path / "x").stat()
    assert status.st_size == 64 * MiB + 3 and status.st_blocks * 512 < 8 * MiB


@each_side
@pytest.mark.parametrize("scheme", ["", "nvme://"])
async def test_a_stopped_write_leaves_only_whole_files_and_no_descriptor(tmp_path, put, scheme):
    content, rng = noise(6 * 5 * MiB).reshape(6, -1), np.random.default_rng(0)
    array = put(content)
    async with gpuio.Context(threads=2) as ctx:
        await ctx.write_many([f"{scheme}{tmp_path}/first"], array[:1], [0])
        for attempt in range(6):
            (folder := tmp_path / f"{attempt}").mkdir()
            sources = [f"{scheme}{folder}/{number}" for number in range(6)]
            request = ctx.write_many(sources, array, zeros(sources))
            stop_at = rng.integers(1, content.size // 2)
            while not request.done() and request.transferred < stop_at:
                await asyncio.sleep(0)
            request.cancel()
            await until(request.done)
            for path in folder.iterdir():
                assert path.read_bytes() == content[int(path.name)].tobytes()
            assert not is_open(f"{tmp_path}/")


@each_side
async def test_a_list_that_is_preempted_again_and_again_moves_each_byte_once(tmp_path, put):
    content = noise(9 * 5 * MiB + 9).reshape(9, -1)
    paths, array, out = (
        [tmp_path / f"{n}" for n in range(9)],
        put(content),
        put(blank(*content.shape)),
    )
    (other := tmp_path / "other").write_bytes(bytes(5 * MiB))
    async with gpuio.Context(threads=3) as ctx:
        for call, buffer in ((ctx.write_many, array), (ctx.read_many, out)):
            request = call(paths, buffer, zeros(paths), priority="background")
            for _ in range(8):
                await ctx.read(other, blank(5 * MiB), priority="urgent")
                await asyncio.sleep(0.001)
            assert await request == request.transferred == content.size
    assert np.array_equal(fetch(out), content)


async def test_a_file_that_is_replaced_during_a_read_gives_one_version(ctx, tmp_path):
    path, out = tmp_path / "x", blank(1, 9 * MiB)
    await ctx.write(path, bytes(9 * MiB))
    for version in range(1, 4):
        (new := tmp_path / "new").write_bytes(bytes([version]) * 9 * MiB)
        request = ctx.read_many([path], out, [0])
        while not request.transferred:
            await asyncio.sleep(0)
        new.rename(path)
        await request
        assert (out == version - 1).all()


async def test_a_durable_list_syncs_each_file_and_its_folder(ctx, tmp_path, monkeypatch):
    synced, paths = set(), [tmp_path / "old", tmp_path / "new"]
    paths[0].touch()
    monkeypatch.setattr(os, "fsync", lambda fd: synced.add(os.fstat(fd).st_ino))
    await ctx.write_many(paths, blank(2, 4), [0, 0], durable=True)
    assert synced == {path.stat().st_ino for path in (*paths, tmp_path)}


@pytest.mark.parametrize("scheme", ["", "nvme://"])
async def test_an_array_sees_a_list_s_write(ctx, tmp_path, scheme):
    paths, _ = make_files(tmp_path, 3, 1000)
    async with ctx.array(paths[1], 1000, np.uint8, framework="numpy") as array:
        array._state.file.snapshot.monitor.is_enabled = False
        await array.fetch(slice(0, 4))
        await ctx.write_many([scheme + path for path in paths], [b"abcd"] * 3, zeros(paths))
        assert (await array.fetch(slice(0, 4))).tobytes() == b"abcd"


# As one request


async def test_files_on_one_mount_count_as_one_request(ctx, tmp_path):
    paths, _ = make_files(tmp_path, 100, 10)
    with ctx.trace() as trace:
        request = ctx.read_many(paths, blank(100, 10), zeros(paths), user_data=7)
        await request
    (record,) = trace.requests
    assert (record.source, record.transferred) == (f"{paths[0]} and 99 more", 1000)
    assert (ctx.stats()["requests"], ctx.stats()["bytes"]) == (1, 1000)
    assert request.route == ("file", "native", "page-cache", None)


async def test_the_bytes_of_a_mixed_list_are_counted_once(ctx, tmp_path, shm):
    sources = [tmp_path / "a", shm.parent / "b", tmp_path / "link", f"nvme://{tmp_path}/c"]
    sources[2].symlink_to("d")
    request = ctx.write_many(sources, blank(4, 10), zeros(sources))
    assert await request == request.transferred == ctx.stats()["bytes"] == 40


@pytest.mark.parametrize("scheme", ["", "nvme://"])
def test_a_list_keeps_within_a_low_limit_on_open_files(tmp_path, scheme):
    program = """
    import resource, sys, numpy, gpuio

    resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
    sources, rows = [f"{sys.argv[1]}/{n}" for n in range(150)], numpy.ones((150, 9), "u1")
    with gpuio.Context() as ctx:
        print(ctx.write_many(sources, rows, [0] * 150), ctx.read_many(sources, rows, [0] * 150))
    """
    assert run_python(program, f"{scheme}{tmp_path}") == "1350 1350"


async def test_a_list_leaks_no_thread_or_descriptor(tmp_path):
    paths, _ = make_files(tmp_path, 100, 10)
    before = threads_and_descriptors()
    async with gpuio.Context() as ctx:
        with pytest.raises(gpuio.ShortReadError):
            await ctx.read_many(paths, blank(100, 10), np.arange(100) // 50)
    await until(lambda: all(np.less_equal(threads_and_descriptors(), before)))


async def test_a_local_file_costs_only_the_few_calls_that_parse_its_path(ctx, tmp_path):
    async def calls_for(count):
        (folder := tmp_path / f"{count}").mkdir()
        paths, rows, calls = [f"{folder}/{n}" for n in range(count)], blank(count, 1), []
        sys.setprofile(lambda _, event, __: event == "call" and calls.append(None))
        try:
            await ctx.write_many(paths, rows, zeros(paths))
            await ctx.read_many(paths, rows, zeros(paths))
        finally:
            sys.setprofile(None)
        return len(calls)

    await calls_for(1)
    assert await calls_for(2000) - await calls_for(200) < 2 * 1800 * 2


async def test_the_loop_gets_turns_while_many_sources_end_at_once(ctx, shm):
    sources, turns = [f"mem://localhost/{number}" for number in range(80)], 0
    await ctx.write_many(sources, out := blank(80, 1), zeros(sources))
    request = ctx.read_many(sources, out, zeros(sources))
    while not request.done():
        turns += 1
        await asyncio.sleep(0)
    assert turns >= 8


# In the simulator


def simulated(sim, count=100):
    sources = [f"{'rdma://store' if n % 2 else ''}/data/{n}" for n in range(count)]
    for source in sources:
        sim.put(source, size=MiB)
    return sources, blank(count, MiB)


async def test_a_deadline_stops_a_list(sim, ctx):
    sources, out = simulated(sim)
    sim.delay(sources[50], 10)
    with pytest.raises(gpuio.DeadlineError):
        await ctx.read_many(sources, out, zeros(sources), timeout=1)
    assert sim.time() < 1.1


async def test_a_source_that_hangs_stalls_the_list(sim, ctx):
    sources, out = simulated(sim)
    sim.stall(sources[51], 100)
    with pytest.raises(gpuio.StalledError):
        await ctx.read_many(sources, out, zeros(sources), timeout=1)
    await asyncio.sleep(100)


async def test_a_promotion_reaches_every_source(sim, ctx):
    sources, out = simulated(sim)
    request = ctx.read_many(sources, out, zeros(sources), priority="background")
    request.promote("urgent")
    await request
    assert {record.priority for record in sim.requests} == {gpuio.Priority.URGENT}


async def test_a_power_cut_leaves_a_durable_list_s_files(sim, ctx):
    sources = ["/run/a", "rdma://store/run/b"]
    await ctx.write_many(sources, [b"a", b"b"], [0, 1], durable=True)
    sim.cut_power()
    assert [sim.get(source) for source in sources] == [b"a", b"\0b"]


async def test_a_simulated_failure_leaves_no_part_of_a_new_file(sim, ctx):
    sim.fail("/run/b", errno.ENOSPC, at=5)
    with pytest.raises(OSError, match="/run/b"):
        await ctx.write_many(["/run/a", "/run/b"], blank(2, 10), [0, 0])
    assert "/run/b" not in sim.files()
