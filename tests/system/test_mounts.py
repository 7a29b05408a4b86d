"""Real disks and mounts that are full, strict, slow or failing."""

import asyncio
import contextlib
import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpuio
from gpuio.transports.local import _temporaries
from gpuio.transports.memory import _shm
from tests.gpu import GpuArray, fetch
from tests.support import (
    LONG_S,
    ROOT,
    KiB,
    MiB,
    blank,
    evict,
    pass_deadlines,
    same,
    threads_and_descriptors,
    until,
)
from tests.system.conftest import system

pytestmark = pytest.mark.system


@pytest.mark.parametrize("offset", [None, 0])
async def test_a_full_disk_is_enospc_and_a_replaced_file_stays_whole(way, mount, offset):
    path = mount("-t", "tmpfs", "-o", "size=1m", "tmpfs") / "x"
    path.write_bytes(b"old")
    async with way.context() as ctx:
        with pytest.raises(OSError) as caught:
            await ctx.write(way.uri(path), way.put(blank(6 * MiB)), offset)
        assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, way.uri(path))
        await ctx.read(way.uri(path), out := way.put(blank(3)))
    assert same(fetch(out), b"old" if offset is None else blank(3))
    assert os.listdir(path.parent) == ["x"]


async def test_a_list_that_fills_the_disk_leaves_only_whole_files(ctx, mount):
    folder = mount("-t", "tmpfs", "-o", "size=1m", "tmpfs")
    paths = [str(folder / f"{number}") for number in range(8)]
    with pytest.raises(OSError) as caught:
        await ctx.write_many(paths, blank(8, 300 * KiB), [0] * 8)
    assert caught.value.errno == errno.ENOSPC and caught.value.filename in paths
    assert {path.stat().st_size for path in folder.iterdir()} <= {300 * KiB}


async def test_values_that_a_full_disk_has_dropped_are_never_reported_as_synced(ctx, mount):
    # The disk is thinly provisioned: ext4 has room, but the tmpfs that holds its image fills up
    # during write-back.
    root = mount("-t", "tmpfs", "-o", "size=8m", "tmpfs")
    system("truncate", "--size=64M", image := root / "image")
    system("mkfs.ext4", "-q", "-O", "^has_journal", image)
    (folder := root / "disk").mkdir()
    system("mount", "-o", "loop", image, folder)  # It is unmounted together with the root.
    data = await ctx.array(folder / "x", 4 * MiB, np.uint8, mode="w+")
    with pytest.raises(OSError, match="No space"):
        (root / "filler").write_bytes(bytes(8 * MiB))

    await data.store(slice(None), np.ones(4 * MiB, np.uint8))
    with pytest.raises(OSError):
        await data.sync()
    (root / "filler").unlink()
    for call in (data.sync, data.aclose):
        with pytest.raises(OSError, match="An earlier sync failed"):
            await call()


@pytest.fixture
async def mirrors(tmp_path):
    """Two FUSE mounts of one folder. Like some hosts, they do not see each other's locks."""
    if not os.access("/dev/fuse", os.W_OK):
        pytest.skip("needs /dev/fuse")
    (folder := tmp_path / "folder").mkdir()
    points, program = [tmp_path / "a", tmp_path / "b"], Path(__file__).with_name("mirror_fs.py")
    with contextlib.ExitStack() as stack:
        for point in points:
            point.mkdir()
            server = stack.enter_context(subprocess.Popen([sys.executable, program, point, folder]))
            stack.callback(server.kill)
            await until(point.is_mount)
            stack.callback(subprocess.run, ["umount", "--lazy", point], check=True)
        yield points


async def test_without_o_tmpfile_only_a_killed_writer_s_file_is_removed(ctx, mirrors, monkeypatch):
    program = """if True:
        import sys, gpuio
        with gpuio.Context() as ctx, ctx.open(sys.argv[1], "w") as handle:
            handle.write(b"never committed")
            print(flush=True)
            sys.stdin.read()
    """
    here, elsewhere = mirrors

    async def count_after_a_write(point):
        monkeypatch.setattr(_temporaries, "_next_listing", {})
        await ctx.write(point / "x", b"new")
        return sum(name.startswith(".gpuio-") for name in os.listdir(here))

    (here / "x").touch(0o640)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, here / "x"], cwd=ROOT, **pipes) as child:
        child.stdout.readline()
        counts = [await count_after_a_write(point) for point in (here, elsewhere)]
        child.kill()
    assert (counts, await count_after_a_write(here)) == ([1, 1], 0)
    assert ((here / "x").read_bytes(), (here / "x").stat().st_mode) == (b"new", 0o100640)


async def test_a_list_creates_its_files_without_o_tmpfile(ctx, mirrors):
    paths = [mirrors[0] / name for name in "ab"]
    await ctx.write_many(paths, [b"x", b"y"], [0, 1], durable=True)
    found = {path.name: path.read_bytes() for path in mirrors[1].iterdir()}
    assert found == {"a": b"x", "b": b"\0y"}


async def test_files_on_two_devices_are_told_apart_though_they_have_one_inode_number(
    ctx, mount, tmp_path
):
    root = mount("-t", "tmpfs", "tmpfs")
    paths = [root / "first/x.npy", root / "second/x.npy"]
    for value, path in enumerate(paths):
        path.parent.mkdir()
        system("mount", "-t", "tmpfs", "tmpfs", path.parent)  # It is unmounted with the root.
        np.save(path, np.full(4, value))
    if paths[0].stat().st_ino != paths[1].stat().st_ino:
        pytest.skip("before Linux 5.9, all tmpfs mounts share one series of inode numbers")

    (link := tmp_path / "link.npy").symlink_to(paths[0])
    async with ctx.array(link) as data:
        assert await data.fetch(0) == 0
        (new_link := tmp_path / "new").symlink_to(paths[1])
        await ctx.rename(new_link, link)
        assert await data.fetch(0) == 1


async def test_direct_io_is_exact_on_a_strict_disk_named_by_its_device(
    ctx, loop_device, mount, content
):
    path, source = mount(loop_device) / "x", f"nvme://{loop_device}/x?fallback=false"
    await ctx.write(source, content[::-1].copy(), durable=True)
    await asyncio.gather(ctx.write(source, content[:777], 0), ctx.write(source, content[777:], 777))
    evict(path)
    request = ctx.read(source, out := blank(5 * MiB + 1), 513)
    await request
    assert request.route == ("nvme", "native", "io_uring", None)
    assert same(out, content[513:][: out.size])
    assert same(path.read_bytes(), content)
    assert list(ctx.stats()["targets"]) == [str(path.parent)]

    with pytest.raises(OSError) as caught:
        await ctx.write(source, blank(40 * MiB))
    assert caught.value.errno == errno.ENOSPC
    assert same(path.read_bytes(), content)


async def test_where_direct_io_is_refused_the_page_cache_serves_and_says_why(ctx, mount, content):
    source = f"nvme://{mount('-t', 'ramfs', 'ramfs')}/x"
    await ctx.write(source, content)
    await (request := ctx.read(source, out := blank(content.size)))
    assert (request.route.path, same(out, content)) == ("page-cache", True)
    assert "O_DIRECT is refused" in request.route.reason
    with pytest.raises(gpuio.UnavailableError, match="O_DIRECT"):
        await ctx.read(f"{source}?fallback=false", out)


async def test_short_reads_are_continued_and_a_failing_one_is_eio(way, slow, content):
    out = way.put(blank(100 * KiB))
    async with way.context() as ctx:
        await ctx.read(way.uri(slow.file), out, 3)
        assert same(fetch(out), content[3:][: 100 * KiB])
        with pytest.raises(OSError) as caught:
            await ctx.read(f"file://{slow.file}", out[:1], content.size - 1)
    assert caught.value.errno == errno.EIO


@contextlib.contextmanager
def hung(slow, call):
    (slow.flags / call).touch()
    try:
        yield
    finally:
        (slow.flags / call).unlink()


@pytest.mark.parametrize("call", ["getattr", "open", "read", "flush"])
@pytest.mark.parametrize("through_symlink", [False, True])
async def test_a_hung_mount_blocks_neither_the_loop_nor_other_mounts(
    ctx, slow, path, content, call, through_symlink
):
    source, other, outs = slow.file, path.with_name("other"), blank(300, 100)
    if through_symlink:
        (source := path.with_name("link")).symlink_to(slow.file)
    await ctx.read(path, blank(1))
    await ctx.read(source, blank(1))
    with hung(slow, call):
        stuck = [ctx.read(source, out) for out in outs]
        await until((slow.flags / "held").exists)
        await ctx.write(other, b"abc")
        await ctx.read(other, blank(3))
        await ctx.stat(other)
        for _ in range(200):
            await ctx.read(f"nvme://{path}", blank(64 * KiB), timeout=5)
        assert not any(request.done() for request in stuck)
    await asyncio.gather(*stuck)
    assert (outs == content[:100]).all()


@pytest.mark.parametrize("call", ["open", "read", "flush"])
@pytest.mark.parametrize("way_there", ["plain", "linked file", "linked folder"])
async def test_a_list_on_a_hung_mount_stalls_and_holds_up_no_other_mount(
    slow, path, content, call, way_there
):
    source = slow.file
    if way_there == "linked file":
        (source := path.with_name("link")).symlink_to(slow.file)
    elif way_there == "linked folder":
        path.with_name("link").symlink_to(slow.file.parent)
        source = path.with_name("link") / slow.file.name
    async with gpuio.Context(threads=1, stall_timeout=0.2) as ctx:
        await ctx.read_many([path, source], out := blank(2, 100), [0, 1])
        assert same(out[1], content[1:101])
        with hung(slow, call):
            stuck = [ctx.read_many([path, source], blank(2, 100), [0, 0]) for _ in range(3)]
            await until((slow.flags / "held").exists)
            await ctx.read_many([path], blank(1, 100), [0], timeout=5)
            await ctx.write_many([path.with_name("new")], blank(1, 100), [0], timeout=5)
            assert not any(request.done() for request in stuck)
            for request in stuck:
                request.cancel()
            ends = await asyncio.gather(*stuck, return_exceptions=True)
            assert any(isinstance(end, gpuio.StalledError) for end in ends)
        await until(lambda: not ctx.stats()["stalled"])


async def test_a_hung_mount_leaves_others_their_staging_and_their_threads(way, slow, path, content):
    outs, out = way.put(blank(8, 100 * KiB)), way.put(blank(content.size))
    async with way.context(staging_bytes="256KiB", threads=8) as ctx:
        async with ctx.open(way.uri(slow.file)) as handle:
            await handle.read(outs[0])
            with hung(slow, "read"):
                for row in range(8):
                    handle.read(outs[row], row)
                await until((slow.flags / "held").exists)
                await ctx.read(way.uri(path), out)
        assert same(fetch(out), content)
    assert all(same(row, content[at:][: row.size]) for at, row in enumerate(fetch(outs)))


async def test_writes_to_a_mount_that_could_hang_are_exact_with_little_staging(mount, content):
    path, data = mount("-t", "ramfs", "ramfs") / "x", GpuArray(content)
    async with gpuio.Context(staging_bytes="256KiB", threads=8) as ctx:
        await ctx.write(path, data)
    assert same(path.read_bytes(), content)


@pytest.mark.parametrize(("call", "timeout"), [("open", None), ("read", None), ("read", LONG_S)])
async def test_a_hang_ends_in_a_stall_and_the_mount_is_used_again(
    way, slow, path, content, call, timeout
):
    source, out = way.uri(slow.file), way.put(blank(100))
    async with way.context(stall_timeout=0.2) as ctx:
        await ctx.read(source, out)
        with hung(slow, call):
            request = ctx.read(source, out, timeout=timeout)
            await until((slow.flags / "held").exists)
            if timeout:
                pass_deadlines(ctx)
            else:
                request.cancel()
            with pytest.raises(gpuio.StalledError):
                await request
            with pytest.raises(gpuio.StalledError, match="does not answer"):
                await ctx.stat(source)
            await ctx.stat(path)
        await until(lambda: not ctx.stats()["stalled"])
        await ctx.read(source, out, 1)
    assert same(fetch(out), content[1:101])


@pytest.mark.parametrize("call", ["getattr", "open", "read", "flush"])
@pytest.mark.parametrize("blocking", [False, True])
async def test_leaving_a_context_does_not_hang_and_leaks_nothing_once_the_mount_answers(
    slow, call, blocking
):
    gpuio.Context(blocking=True).close()  # libuv opens a pipe with its first loop, for good.
    out = GpuArray(blank(300, 100))
    before = threads_and_descriptors()
    ctx = gpuio.Context(blocking=blocking, stall_timeout=0.2, engine="native")
    with hung(slow, call):
        requests = [ctx.read(slow.file, out[row], wait=False) for row in range(300)]
        await until((slow.flags / "held").exists)
        with pytest.raises(gpuio.StalledError):
            ctx.close() if blocking else await ctx.aclose()
        assert all(isinstance(each.exception(), gpuio.StalledError) for each in requests)
    await until(lambda: np.all(np.less_equal(threads_and_descriptors(), before)))
    assert ctx.stats()["memory"]["staging_bytes"] == 0


async def test_a_region_too_large_for_shm_fails_when_it_is_made_and_names_the_limit(
    ctx, mount, monkeypatch
):
    monkeypatch.setattr(_shm, "SHM_ROOT", str(mount("-t", "tmpfs", "-o", "size=64m", "tmpfs")))
    first = await ctx.map("mem://localhost/first", 40 * MiB, create=True)
    with pytest.raises(
        OSError, match=r"needs 40 MiB, .* limited to 64 MiB and has 24 MiB"
    ) as caught:
        await ctx.write("mem://localhost/second", blank(40 * MiB))
    assert caught.value.errno == errno.ENOSPC
    with open(_shm.path_of("sparse"), "wb") as file:
        file.truncate(40 * MiB)
    with pytest.raises(OSError, match="limited to 64 MiB"):
        await ctx.map("mem://localhost/sparse")

    await ctx.map("mem://localhost/rest", 24 * MiB, create=True)
    first[:] = 1  # This must not raise SIGBUS, though the mount is now full.
    assert await ctx.list("mem://localhost/") == ["first", "rest", "sparse"]
