"""A file that takes the name of another is old or new after any crash."""

import errno
import os

import numpy as np
import pytest

from gpuio.transports.engine import _engine


async def by_write(ctx, source):
    await ctx.write(source, b"new")


async def by_handle(ctx, source):
    async with ctx.open(source, "w") as handle:
        await handle.write(b"new")


async def by_array(ctx, source):
    await (await ctx.array(source, 3, np.uint8, mode="w+")).aclose()


async def by_rename(ctx, source):
    await ctx.write(f"{source}.next", b"new")
    await ctx.rename(f"{source}.next", source)


each_method = pytest.mark.parametrize("replace", [by_write, by_handle, by_array, by_rename])


@pytest.fixture
def syncs(tmp_path, monkeypatch):
    """Record each fsync's inode and size, and what the file "x" held at that moment."""
    calls, path, real_fsync = [], tmp_path / "x", os.fsync

    def fsync(fd):
        found = os.fstat(fd)
        calls.append((found.st_ino, found.st_size, path.read_bytes() if path.exists() else None))
        real_fsync(fd)

    monkeypatch.setattr(os, "fsync", fsync)
    return calls


@each_method
@pytest.mark.parametrize("remotely", [False, True])
async def test_the_bytes_are_synced_before_they_take_another_file_s_name(
    ctx, server, tmp_path, temporaries, syncs, replace, remotely
):
    (path := tmp_path / "x").write_bytes(b"old")
    await replace(ctx, f"{server.url}/x" if remotely else path)
    assert syncs[:1] == [(path.stat().st_ino, 3, b"old")]


@pytest.mark.parametrize("replace", [by_write, by_handle, by_rename])
async def test_a_new_name_needs_no_sync(ctx, tmp_path, temporaries, syncs, replace):
    await replace(ctx, path := tmp_path / "x")
    assert (syncs, path.read_bytes(), os.listdir(tmp_path)) == ([], b"new", ["x"])


async def test_a_file_that_appears_meanwhile_is_replaced_as_safely(
    ctx, tmp_path, temporaries, syncs
):
    async with ctx.open(path := tmp_path / "x", "w") as handle:
        await handle.write(b"new")
        path.write_bytes(b"old")
    assert (syncs[:1], path.read_bytes()) == ([(path.stat().st_ino, 3, b"old")], b"new")


@pytest.mark.parametrize("temporaries", ["named"], indirect=True)
async def test_without_hard_links_a_list_s_new_file_replaces_none_that_has_just_appeared(
    ctx, tmp_path, temporaries, monkeypatch
):
    path = tmp_path / "x"

    def refuse(*_):
        path.write_bytes(b"T..")  # Another program creates the file at the last moment.
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(_engine.NativeFile, "link", refuse)
    monkeypatch.setattr(os.path, "lexists", lambda _: False)  # A check comes too early to see it.
    await ctx.write_many([f"nvme://{path}"], [b"us"], [1])
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"Tus", ["x"])


@pytest.mark.parametrize("replace", [by_write, by_handle, by_rename])
@pytest.mark.parametrize(("code", "is_replaced"), [(errno.EIO, False), (errno.EINVAL, True)])
async def test_a_failed_sync_leaves_the_old_file_unless_the_file_system_has_no_sync(
    ctx, tmp_path, temporaries, monkeypatch, replace, code, is_replaced
):
    def fsync(_):
        raise OSError(code, os.strerror(code))

    (path := tmp_path / "x").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fsync)
    if is_replaced:
        await replace(ctx, path)
    else:
        with pytest.raises(OSError, match="Input/output"):
            await replace(ctx, path)
    assert (path.read_bytes() != b"old") == is_replaced
    assert set(os.listdir(tmp_path)) <= {"x", "x.next"}


async def test_a_link_or_a_fifo_is_renamed_without_being_opened(ctx, tmp_path, syncs):
    (path := tmp_path / "target").touch()
    (tmp_path / "link").symlink_to("nowhere")
    os.mkfifo(tmp_path / "fifo")
    for name in ("link", "fifo"):
        await ctx.rename(tmp_path / name, path)
    assert path.is_fifo() and syncs == []


@each_method
@pytest.mark.parametrize("folder", ["/run", "rdma://store/run"])
async def test_a_simulated_power_cut_leaves_the_old_file_or_the_new(sim, ctx, replace, folder):
    sim.put(source := f"{folder}/x", b"old")
    await replace(ctx, source)
    new = sim.get(source)
    await ctx.write(f"{folder}/other", b"syncs the folder", durable=True)
    sim.cut_power()
    assert sim.get(source) == new != b""
