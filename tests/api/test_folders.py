"""Making, removing and scanning folders: local, on a server and simulated, beside pathlib."""

import asyncio
import errno
import gc
import os
import stat
import threading
from pathlib import Path

import numpy as np
import pytest

import gpuio
from gpuio.testing import Simulator
from gpuio.transports.remote import wire

BROKEN = {"broken": "gone/away", "loop": "loop", "through-file": "file/x"}


def populate(folder):
    (folder / "full/sub").mkdir(parents=True)
    (folder / "file").write_bytes(b"12345")
    for name, target in {"to-file": "file", "to-folder": "full", **BROKEN}.items():
        (folder / name).symlink_to(target)
    return folder


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


async def outcome(call):
    try:
        result = call()
        return await result if isinstance(result, gpuio.Request) else result
    except OSError as error:
        return errno.errorcode[error.errno]


@pytest.fixture(params=["local", "remote"])
def top(request, tmp_path, server):
    """The source of the folder `tmp_path / "ours"`."""
    return f"{tmp_path}/ours" if request.param == "local" else f"{server.url}/ours"


NAMES = ["new", "new/", "a/b/c", "a//b/./c/", "full", "full/sub", "file", "file/x", "file/x/y"]
NAMES += ["dot/.", "two/dots/./", "file/", "file/."]
LINKS = ["to-file", "to-folder", "to-folder/x/y", *BROKEN]


@pytest.mark.parametrize("exist_ok", [False, True])
@pytest.mark.parametrize("parents", [False, True])
async def test_mkdir_does_what_pathlib_does(ctx, tmp_path, top, parents, exist_ok):
    ours, theirs = populate(tmp_path / "ours"), populate(tmp_path / "theirs")
    keywords = {"parents": parents, "exist_ok": exist_ok}
    for name in NAMES + LINKS:
        expected = await outcome(lambda name=name: (theirs / name).mkdir(**keywords))
        found = await outcome(lambda name=name: ctx.mkdir(f"{top}/{name}", **keywords))
        assert (name, found, tree(ours)) == (name, expected, tree(theirs))


async def test_mkdir_makes_nothing_through_a_broken_symlink(ctx, tmp_path, top):
    before = tree(populate(tmp_path / "ours"))
    with pytest.raises(FileNotFoundError):
        await ctx.mkdir(f"{top}/broken/x", parents=True)
    assert tree(tmp_path / "ours") == before


@pytest.mark.parametrize("mangle", [Path, os.path.abspath])
@pytest.mark.parametrize("scheme", ["s3", "https", "mem"])
async def test_a_uri_that_has_lost_a_slash_says_so(ctx, tmp_path, monkeypatch, scheme, mangle):
    monkeypatch.chdir(tmp_path)
    path = mangle(f"{scheme}://bucket/x.safetensors")
    for call in (
        lambda: ctx.read(path, bytearray(1)),
        lambda: ctx.read_many([path], [bytearray(1)], [0]),
        lambda: ctx.write(path, b"x"),
        lambda: ctx.stat(path),
        lambda: ctx.load(path, framework="numpy"),
        lambda: ctx.save(path, {"x": np.zeros(1)}),
        lambda: ctx.mkdir(path, parents=True),
    ):
        with pytest.raises(FileNotFoundError, match=f"starts with {scheme}:// as a str"):
            await call()
    assert tree(tmp_path) == []

    await ctx.mkdir(f"{scheme}:")  # A folder that really has this name works as any other does.
    await ctx.mkdir(path, parents=True)
    assert os.path.isdir(path)


async def test_a_path_that_is_too_long_makes_no_parents(ctx, tmp_path, top):
    with pytest.raises(OSError, match="too long"):
        await ctx.mkdir(top + f"/{'a' * 200}" * 30, parents=True)
    assert tree(tmp_path) == []


async def test_rmdir_does_what_pathlib_does(ctx, tmp_path, top):
    ours, theirs = populate(tmp_path / "ours"), populate(tmp_path / "theirs")
    for name in [*LINKS, "missing", "file", "full", "full/sub", "full"]:
        expected = await outcome((theirs / name).rmdir)
        found = await outcome(lambda name=name: ctx.rmdir(f"{top}/{name}"))
        assert (name, found, tree(ours)) == (name, expected, tree(theirs))


async def test_many_requests_may_make_the_same_parents_at_once(ctx, tmp_path, top):
    await asyncio.gather(*(ctx.mkdir(f"{top}/a/b/{n}", parents=True) for n in range(40)))
    assert len(os.listdir(tmp_path / "ours/a/b")) == 40


async def test_each_new_folder_is_synced_in_its_parent(ctx, tmp_path, top, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.readlink(f"/proc/self/fd/{fd}")))
    await ctx.mkdir(f"{top}/a/b/", parents=True)
    assert synced == [str(tmp_path / name) for name in ("", "ours", "ours/a")]


async def test_a_scan_follows_symlinks_and_shows_a_broken_one_as_empty(ctx, tmp_path, top):
    folder = populate(tmp_path / "ours")
    os.mkfifo(folder / "fifo")
    (folder / os.fsdecode(b"\xff\n")).touch()
    expected = [(name, 0, (folder / name).lstat().st_mtime_ns, False) for name in BROKEN]
    for path in set(folder.iterdir()) - {folder / name for name in BROKEN}:
        status = path.stat()
        expected += [(path.name, status.st_size, status.st_mtime_ns, stat.S_ISDIR(status.st_mode))]
    assert await ctx.scandir(top) == sorted(expected)


async def test_a_scan_takes_entries_whose_whole_paths_are_too_long(ctx, tmp_path, monkeypatch):
    folder = tmp_path
    while len(str(folder)) < 3900:
        folder /= "a" * 100
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    os.mkdir("b" * 250)
    os.symlink("b" * 250, "c" * 250)
    assert [entry.is_dir for entry in await ctx.scandir(folder)] == [True, True]


async def test_a_failure_to_follow_a_symlink_is_no_empty_file(ctx, tmp_path, server, monkeypatch):
    def readlink(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    populate(tmp_path)
    await ctx.scandir(server.url)
    with monkeypatch.context() as patch:
        patch.setattr(os, "readlink", readlink)
        assert await outcome(lambda: ctx.scandir(server.url)) == "EIO"


@pytest.mark.parametrize(
    "tail", [b"", b"x", b"\0", b"..\0", b"../x\0", b"/x\0", b"x\0y\0", b"x" * 5000 + b"\0"], ids=len
)
async def test_a_malformed_scan_fails_that_request_alone(ctx, server, monkeypatch, tail):
    body = wire.encode_stat(gpuio.Stat(1, 2, False)) + tail
    with monkeypatch.context() as patch:
        patch.setattr(wire, "encode_entries", lambda _: [body] * 3)
        assert await outcome(lambda: ctx.scandir(server.url)) == "EPROTO"
    assert await ctx.scandir(server.url) == []


@pytest.mark.parametrize(
    "body", [b"x", b"\0", b".\0", b"..\0", b"../x\0", b"x" * 5000 + b"\0"], ids=len
)
async def test_a_malformed_list_fails_that_request_alone(ctx, server, monkeypatch, body):
    with monkeypatch.context() as patch:
        patch.setattr(wire, "encode_list", lambda _: [b"fine\0", body])
        assert await outcome(lambda: ctx.list(server.url)) == "EPROTO"
    assert await ctx.list(server.url) == []


async def test_a_long_listing_is_whole_and_sorted_and_starts_no_full_collection(ctx, tmp_path, top):
    # Sorting the bytes would put the last two the other way round.
    names = [*(f"{number:x}" for number in range(3000)), "x" * 255, "\udcff", "\U0001f600"]
    (tmp_path / "ours").mkdir()
    for name in names:
        (tmp_path / "ours" / name).touch()
    os.utime(tmp_path / "ours/0", ns=(0, -1_500_000_001))
    entries = await ctx.scandir(top)
    assert await ctx.list(top) == [entry.name for entry in entries] == sorted(names)
    assert entries[0].mtime_ns == (tmp_path / "ours/0").stat().st_mtime_ns
    assert not any(map(gc.is_tracked, entries))


@pytest.mark.parametrize("call", ["list", "scandir"])
async def test_no_event_loop_encodes_or_decodes_a_listing(ctx, path, server, monkeypatch, call):
    def note_thread(function):
        return lambda item: threads.append(threading.current_thread().name) or function(item)

    threads = []
    for name in ("_pack", "_entry_name"):
        monkeypatch.setattr(wire, name, note_thread(getattr(wire, name)))
    assert len(await getattr(ctx, call)(server.url)) == 1
    assert threads == ["gpuio-pool"] * 2


@pytest.mark.parametrize("call", ["list", "scandir"])
async def test_a_listing_of_what_is_no_folder_fails_as_the_system_s_does(ctx, tmp_path, top, call):
    populate(tmp_path / "ours")
    os.mkfifo(tmp_path / "ours/fifo")
    for name, code in {"fifo": "ENOTDIR", "broken": "ENOENT", "loop": "ELOOP"}.items():
        assert await outcome(lambda: getattr(ctx, call)(f"{top}/{name}")) == code  # noqa: B023


async def test_deep_parents_are_made_without_walking_the_whole_path_for_each(
    ctx, tmp_path, top, monkeypatch
):
    def counting(function):
        return lambda path, *a, **k: walked.append(path.count("/")) or function(path, *a, **k)

    walked, depth = [], 200
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        for name in ("mkdir", "open", "lstat"):
            patch.setattr(os, name, counting(getattr(os, name)))
        await ctx.mkdir(f"{top}{'/d' * depth}", parents=True)
    assert (tmp_path / f"ours{'/d' * depth}").is_dir() and sum(walked) < 30 * depth


async def test_a_scan_of_many_frames_is_one_request_on_each_side(ctx, tmp_path, server):
    names = sorted(f"{number:0200}" for number in range(1000))
    for size, name in enumerate(names):
        (tmp_path / name).write_bytes(bytes(size))
    entries = await ctx.scandir(server.url)
    assert [(each.name, each.size) for each in entries] == [(x, n) for n, x in enumerate(names)]
    assert ctx.stats()["requests"] == server.ctx.stats()["requests"] == 1


async def test_a_server_shows_only_the_regions_that_it_exports(ctx, shm):
    for name in ("shared", "private"):
        await ctx.write(f"mem://localhost/{name}", b"123")
    async with gpuio.serve(ctx, regions=["shared", "missing"]) as server:
        (entry,) = await ctx.scandir(f"{server.url}/?region=")
    assert (entry.name, entry.size, entry.is_dir) == ("shared", 3, False)


async def test_a_read_only_server_makes_and_removes_no_folder(ctx, tmp_path):
    (tmp_path / "old").mkdir()
    async with gpuio.serve(ctx, tmp_path) as server:
        assert await outcome(lambda: ctx.mkdir(f"{server.url}/new")) == "EROFS"
        assert await outcome(lambda: ctx.rmdir(f"{server.url}/old")) == "EROFS"
    assert tree(tmp_path) == ["old"]


async def test_a_server_s_root_cannot_be_removed(ctx, tmp_path, server):
    for name in ("", "/", "/.", "//"):
        assert await outcome(lambda name=name: ctx.rmdir(server.url + name)) == "EINVAL"
    assert tmp_path.is_dir()


def test_a_simulated_power_cut_keeps_a_new_folder_and_undoes_a_removal():
    with Simulator() as sim, gpuio.Context() as ctx:
        ctx.mkdir("/run/old", parents=True)
        ctx.mkdir("/run/new")
        ctx.rmdir("/run/old")
        sim.cut_power()
        assert [(each.name, each.is_dir) for each in ctx.scandir("/run")] == [
            ("new", True),
            ("old", True),
        ]


def test_a_simulated_mkdir_changes_and_syncs_the_parent():
    with Simulator() as sim, gpuio.Context() as ctx:
        ctx.write("/run/x", b"1", durable=True)
        ctx.remove("/run/x")
        before = ctx.stat("/run").mtime_ns
        ctx.mkdir("/run/x")
        assert ctx.stat("/run").mtime_ns > before
        sim.cut_power()
        assert ctx.stat("/run/x").is_dir


def test_a_simulated_power_cut_takes_folders_of_any_depth():
    with Simulator() as sim, gpuio.Context() as ctx:
        ctx.mkdir("/a" * 1500, parents=True)
        sim.cut_power()
        assert ctx.stat("/a" * 1500).is_dir


def test_a_simulated_target_is_a_folder_that_exists_and_stays():
    with Simulator() as sim, gpuio.Context() as ctx:
        sim.target("/mnt/disk")
        with pytest.raises(FileExistsError):
            ctx.mkdir("/mnt/disk", parents=True)
        ctx.mkdir("/mnt/disk", exist_ok=True)
        ctx.mkdir("/mnt/disk/x")
        ctx.rmdir("/mnt/disk/x")
        with pytest.raises(OSError, match="busy"):
            ctx.rmdir("/mnt/disk")


@pytest.mark.parametrize("call", ["mkdir", "rmdir"])
def test_a_simulated_server_s_region_can_be_no_folder(call):
    with Simulator(), gpuio.Context() as ctx, pytest.raises(OSError, match="folders") as caught:
        getattr(ctx, call)("rdma://simulated/?region=x")
    assert caught.value.errno == errno.ENOTSUP


@pytest.mark.parametrize(("call", "on"), [("mkdir",) * 2, ("rmdir",) * 2, ("scandir", "list")])
def test_a_simulated_fault_can_pick_each_call(call, on):
    with Simulator() as sim, gpuio.Context() as ctx:
        sim.fail("/run", errno.EACCES, on=on)
        with pytest.raises(PermissionError):
            getattr(ctx, call)("/run/x")
