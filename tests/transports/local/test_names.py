"""Paths, URIs, replacement, and the calls that move no data."""

import asyncio
import errno
import os
import stat
from urllib.parse import quote

import numpy as np
import pytest

from gpuio.transports.local._mount_lookup import resolve_mount_point
from tests.support import blank, run_python, same, until
from tests.transports.posix.test_mounts import mount_table

ODD_NAMES = ["a b%20c", "what?x=1#y", "naïve ☃", "line\nbreak", os.fsdecode(b"\xff"), "n" * 255]


@pytest.mark.parametrize("name", ODD_NAMES, ids=range(len(ODD_NAMES)))
async def test_a_path_is_literal_and_a_uri_is_decoded(ctx, tmp_path, name):
    path = tmp_path / name
    await ctx.write(str(path), b"abc")
    quoted = quote(os.fsencode(path))
    for source in (path, os.fsencode(path), f"FILE://localhost{quoted}", f"nvme://{quoted}"):
        await ctx.read(source, out := bytearray(3))
        assert out == b"abc"
    assert await ctx.list(tmp_path) == [name]


async def test_a_relative_path_is_fixed_at_the_call(ctx, tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        ctx.write("x", name.encode())
    await ctx.aclose()
    assert [(tmp_path / name / "x").read_text() for name in "ab"] == ["a", "b"]


async def test_stat_list_rename_and_remove(ctx, path):
    found, folder = await ctx.stat(path), path.parent
    assert found == (path.stat().st_size, path.stat().st_mtime_ns, False)
    assert (await ctx.stat(folder)).is_dir
    for name in ("z", "B", "a"):
        (folder / name).touch()
    await ctx.rename(f"nvme://{path}", folder / "z")
    await ctx.remove(folder / "a")
    assert await ctx.list(folder) == ["B", "z"]
    assert (await ctx.stat(folder / "z")).size == found.size
    for request in (
        ctx.stat(path),
        ctx.list(path),
        ctx.remove(path),
        ctx.rename(path, folder / "y"),
    ):
        with pytest.raises(FileNotFoundError) as caught:
            await request
        assert caught.value.filename == str(path)


async def test_a_read_by_name_sees_the_file_that_has_the_name_now(ctx, path):
    offsets = np.arange(2000) * 8
    for version in range(4):
        path.with_name("next").write_bytes(bytes([version]) * 20_000)
        path.with_name("next").rename(path)
        await ctx.read(path, one := blank(1))
        await ctx.read_many(path, rows := blank(2000, 4), offsets)
        assert one[0] == version and np.all(rows == version)
        with open(path, "r+b") as file:
            file.write(b"\x55" * 20_000)
        await ctx.read_many(path, rows, offsets)
        assert np.all(rows == 0x55)


async def test_a_gather_s_mapping_is_unmapped_soon(ctx, path):
    def is_mapped():
        with open("/proc/self/maps") as maps:
            return str(path) in maps.read()

    for _ in range(3):
        await ctx.read_many(path, blank(2000, 4), np.arange(2000) * 8)
    await until(lambda: not is_mapped())
    await ctx.read_many(path, blank(2000, 4), np.arange(2000) * 8)
    await ctx.aclose()
    await until(lambda: not is_mapped())


async def test_a_replacement_keeps_the_mode_and_a_new_file_obeys_the_umask(ctx, path, temporaries):
    path.chmod(0o751)
    before = os.umask(0o027)
    try:
        await asyncio.gather(
            ctx.write(path, b"x"),
            ctx.write(f"{path}.new", b"x"),
            ctx.write(f"{path}.patch", b"x", 0),
        )
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(file.stat().st_mode) for file in sorted(path.parent.iterdir())]
    assert modes == [0o751, 0o640, 0o640]


@pytest.mark.parametrize("dangling", [False, True])
async def test_a_replacement_follows_a_symlink(ctx, path, temporaries, dangling):
    link = path.parent / "folder/link"
    link.parent.mkdir()
    link.symlink_to(f"../{path.name}")
    if dangling:
        path.unlink()
    await ctx.write(link, b"new")
    assert link.is_symlink() and path.read_bytes() == b"new"


def chain_of_links(folder, target):
    """Return the longest chain of symlinks that the kernel follows, and one that is longer."""
    for number in range(41):
        (folder / f"link{number}").symlink_to(f"link{number - 1}" if number else target)
    return folder / "link39", folder / "link40"


async def test_a_replacement_follows_as_many_links_as_the_kernel(ctx, path):
    longest, too_long = chain_of_links(path.parent.resolve(), path.name)
    await ctx.write(longest, b"new")
    assert longest.read_bytes() == path.read_bytes() == b"new"
    with pytest.raises(OSError) as caught:
        await ctx.write(too_long, b"newer")
    assert caught.value.errno == errno.ELOOP


async def test_a_failed_rename_leaves_no_temporary_file(
    ctx, path, content, temporaries, monkeypatch
):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "rename", refuse)
    with pytest.raises(OSError, match="cross-device"):
        await ctx.write(path, b"new")
    assert same(path.read_bytes(), content)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("offset", [None, 0])
async def test_durable_syncs_the_bytes_before_the_name_and_then_the_folder(
    ctx, tmp_path, monkeypatch, offset
):
    path, events, real_fsync = tmp_path / "x", [], os.fsync

    def fsync(fd):
        found = os.fstat(fd)
        events.append(("folder" if stat.S_ISDIR(found.st_mode) else found.st_size, path.exists()))
        real_fsync(fd)

    monkeypatch.setattr(os, "fsync", fsync)
    await ctx.write(tmp_path / "not-durable", b"abc", offset)
    assert events == []
    await ctx.write(path, b"abc", offset, durable=True)
    assert (events[0], events[-1]) == ((3, offset is not None), ("folder", True))


async def test_a_fifo_is_refused_without_blocking_and_is_not_replaced(ctx, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    for request in (ctx.read(fifo, blank(1)), ctx.write(fifo, b"x"), ctx.write(fifo, b"x", 0)):
        with pytest.raises(OSError, match="Not a regular file"):
            await request
    assert fifo.is_fifo()


def test_an_open_waits_for_a_lease_to_be_given_up(path):
    program = """
        import fcntl, signal, sys, gpuio
        holder = open(sys.argv[1])
        signal.signal(signal.SIGIO, lambda *_: holder.close())
        fcntl.fcntl(holder, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        with gpuio.Context() as ctx:
            print(ctx.write(sys.argv[1], b"abc", 0))
    """
    assert run_python(program, path) == "3"


def test_a_thousand_files_at_once_fit_a_low_descriptor_limit(tmp_path):
    program = """
        import asyncio, resource, sys, gpuio
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

        async def main():
            classes = list(gpuio.Priority)
            names = [f"{('file', 'nvme')[i % 2]}://{sys.argv[1]}/{i}" for i in range(1000)]
            outs = [bytearray(len(name)) for name in names]
            async with gpuio.Context() as ctx:
                await asyncio.gather(*(
                    ctx.write(name, name.encode(), priority=classes[i % 3])
                    for i, name in enumerate(names)
                ))
                await asyncio.gather(*(
                    ctx.read(name, outs[i], priority=classes[i % 3]) for i, name in enumerate(names)
                ))
            print([out.decode() for out in outs] == names)

        gpuio.run(main())
    """
    assert run_python(program, tmp_path) == "True"


def test_symlinks_are_followed_as_far_as_a_mount_that_could_hang(tmp_path):
    here = tmp_path.resolve()
    table = mount_table(
        here, ("8:1", "/", "/", "/dev/sda1"), ("8:2", "/", f"{here}/disk", "/dev/sda2")
    )
    with open(here / "proc/self/mountinfo", "a") as file:
        file.write(f"1 1 0:9 / {here}/far rw - nfs server:/ rw\n")
    for folder in ("disk/sub", "far"):
        (here / folder).mkdir(parents=True)
    links = {"a": "disk/sub", "disk/b": f"{here}/far/x", "far/back": here, "loop": "loop"}
    for name, target in links.items():
        (here / name).symlink_to(target)
    longest, _ = chain_of_links(here, "far/x")
    for path, point in [
        ("a/new", f"{here}/disk"),
        ("a/../b", f"{here}/far"),
        ("a/../../plain", "/"),
        ("far/back/a", f"{here}/far"),
        ("loop", "/"),
        (longest.name, f"{here}/far"),
    ]:
        assert resolve_mount_point(f"{here}/{path}", table) == point
