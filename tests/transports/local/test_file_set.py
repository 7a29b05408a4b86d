"""A small `write` to a new name, which the engine's workers create as a file set of one."""

import asyncio
import errno
import os
import stat

import numpy as np
import pytest

from gpuio.transports.local import _temporaries, _transport
from tests.gpu import GpuArray
from tests.support import KiB, MiB, noise, run_python, until


@pytest.fixture(autouse=True)
async def replacements(ctx, tmp_path, monkeypatch):
    """List the paths that Python opens as replacements, once the folder has had its first write."""
    monkeypatch.setattr(_temporaries, "MIN_PAUSE_S", 1000)
    monkeypatch.setattr(_temporaries, "_next_listing", {})  # A table that fills up is cleared.
    await ctx.write(tmp_path / "first", GpuArray(noise(1)))
    os.unlink(tmp_path / "first")
    paths, real = [], _transport._open_replacement

    def open_replacement(source, path, *others):
        paths.append(path)
        return real(source, path, *others)

    monkeypatch.setattr(_transport, "_open_replacement", open_replacement)
    return paths


@pytest.mark.parametrize("put", [np.array, GpuArray])
@pytest.mark.parametrize("nbytes", [1, 128 * KiB, 4 * MiB])
async def test_a_new_file_needs_no_thread_of_python_s(ctx, tmp_path, replacements, put, nbytes):
    request = ctx.write(path := tmp_path / "x", put(content := noise(nbytes)))
    assert await request == request.transferred == nbytes
    assert path.read_bytes() == content.tobytes()
    assert (replacements, os.listdir(tmp_path)) == ([], ["x"])


async def test_a_new_file_obeys_the_umask(ctx, tmp_path):
    before = os.umask(0o027)
    try:
        await ctx.write(tmp_path / "x", b"new")
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "x").stat().st_mode) == 0o640


async def test_a_file_that_exists_is_replaced_and_keeps_its_mode(ctx, tmp_path):
    (path := tmp_path / "x").write_bytes(b"the old bytes")
    path.chmod(0o604)
    os.link(path, tmp_path / "other")
    request = ctx.write(path, b"new")
    assert await request == request.transferred == 3
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", 0o604)
    assert (tmp_path / "other").read_bytes() == b"the old bytes"


async def test_a_dangling_symlink_is_followed(ctx, tmp_path):
    (tmp_path / "link").symlink_to("x")
    await ctx.write(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "x").read_bytes() == b"new"


@pytest.mark.parametrize(
    ("name", "code"), [("x/", errno.ENOENT), (".", errno.EISDIR), ("x" * 300, errno.ENAMETOOLONG)]
)
async def test_a_bad_name_has_the_usual_error(ctx, tmp_path, name, code):
    with pytest.raises(OSError) as caught:
        await ctx.write(f"{tmp_path}/{name}", b"new")
    assert (caught.value.errno, os.listdir(tmp_path)) == (code, [])


async def test_of_writes_that_race_for_a_new_name_one_is_left_whole(ctx, tmp_path):
    versions = [bytes([number]) * (MiB + number) for number in range(4)]
    for attempt in range(5):
        path = tmp_path / f"{attempt}"
        await asyncio.gather(*(ctx.write(path, version) for version in versions))
        assert path.read_bytes() in versions
    assert len(os.listdir(tmp_path)) == 5


async def test_a_cancelled_write_leaves_its_file_whole_or_absent(ctx, tmp_path):
    content, descriptors = noise(3 * MiB), len(os.listdir("/proc/self/fd"))
    for attempt in range(20):
        request = ctx.write(tmp_path / f"{attempt}", content)
        for _ in range(attempt * 3):
            await asyncio.sleep(0)
        request.cancel()
        await until(request.done)
    assert {path.read_bytes() for path in tmp_path.iterdir()} <= {content.tobytes()}
    assert len(os.listdir("/proc/self/fd")) <= descriptors


async def test_an_array_notices_a_new_file_under_its_name(ctx, tmp_path):
    (path := tmp_path / "x").write_bytes(b"old")
    async with ctx.array(path, 3, np.uint8, framework="numpy") as array:
        await array.fetch(slice(None))
        path.unlink()
        await ctx.write(path, b"new")
        assert (await array.fetch(slice(None))).tobytes() == b"new"


def test_a_writer_that_is_killed_leaves_only_whole_files(tmp_path):
    program = """
    import os, sys, time, numpy, gpuio

    if not (writer := os.fork()):
        paths = [f"{sys.argv[1]}/{number}" for number in range(4000)]
        pieces = [numpy.broadcast_to(numpy.ones(300_000, "u1"), (4000, 300_000))] * 2
        gpuio.Context(blocking=True).write_many(paths, pieces, [[0] * 4000, [300_000] * 4000])
        os._exit(0)
    while len(os.listdir(sys.argv[1])) < 3 and not os.waitpid(writer, os.WNOHANG)[0]:
        time.sleep(0.001)
    os.kill(writer, 9)
    os.waitpid(writer, 0)
    """
    run_python(program, tmp_path)
    assert {path.stat().st_size for path in tmp_path.iterdir()} == {600_000}
