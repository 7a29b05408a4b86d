"""mem:// on the kernel's own DAX devices, checked through a mapping that is not gpuio's."""

import errno
import mmap
import os
import stat
import types
from pathlib import Path

import numpy as np
import pytest

import gpuio
from tests.gpu import GpuArray
from tests.support import KiB, MiB, blank, noise, run_python, same

ALIGNMENTS = {"dax0.0": 2 * MiB, "dax1.0": 4 * KiB}
ABSENT = Path("/dev/dax9.0")

one_device = pytest.mark.parametrize("dax", ["dax0.0"], indirect=True)


@pytest.fixture(scope="module", params=ALIGNMENTS)
def dax(request):
    folder = Path("/sys/bus/dax/devices", request.param)
    assert int((folder / "align").read_text()) == ALIGNMENTS[request.param]
    path, size = Path("/dev", request.param), int((folder / "size").read_text())
    with open(path, "r+b", buffering=0) as file:
        memory = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
    memory[:] = noise(size, seed=1)
    return types.SimpleNamespace(path=path, uri=f"mem://localhost{path}", size=size, memory=memory)


def different_bytes(dax, offset, nbytes):
    """Return bytes that all differ from those in the device now, whatever other tests left."""
    return ~dax.memory[offset : offset + nbytes]


async def test_stat_gives_the_size_that_the_node_itself_hides(ctx, dax):
    info = await ctx.stat(dax.uri)
    assert (info.size, info.is_dir, dax.path.stat().st_size) == (dax.size, False, 0)


@pytest.mark.parametrize(
    ("offset", "nbytes"),
    [(0, 1), (4096, 4096), (4097, 13), (2 * MiB - 5, 11), (MiB + 3, 5 * MiB + 1), (-1, 1)],
)
async def test_any_range_is_read_and_written_exactly(ctx, dax, offset, nbytes):
    offset %= dax.size
    assert await ctx.read(dax.uri, out := blank(nbytes + 1)[1:], offset) == nbytes
    assert same(out, dax.memory[offset:][:nbytes])

    expected = dax.memory.copy()
    expected[offset:][:nbytes] = data = different_bytes(dax, offset, nbytes)
    assert await ctx.write(dax.uri, data, offset) == nbytes
    assert np.array_equal(dax.memory, expected)


async def test_the_whole_device_moves_in_one_request(ctx, dax):
    await ctx.write(dax.uri, data := different_bytes(dax, 0, dax.size))
    await ctx.read(dax.uri, out := blank(dax.size))
    assert same(dax.memory, data) and same(out, data)


async def test_a_write_without_an_offset_leaves_the_rest(ctx, dax):
    expected = dax.memory.copy()
    expected[:100] = data = different_bytes(dax, 0, 100)
    await ctx.write(dax.uri, data)
    assert np.array_equal(dax.memory, expected)


async def test_scattered_blocks_are_exact(ctx, dax):
    offsets = [dax.size - 5000, 4096, 2 * MiB - 2500, 7 * MiB + 1]
    await ctx.read_many(dax.uri, out := blank(4, 5000), offsets)
    assert same(out, np.stack([dax.memory[offset:][:5000] for offset in offsets]))

    expected, blocks, rows = dax.memory.copy(), noise(4 * 5000).reshape(4, -1), [2, 0, 3, 1]
    for offset, row in zip(offsets, rows, strict=True):
        expected[offset:][:5000] = blocks[row]
    await ctx.write_many(dax.uri, blocks, offsets, rows=rows)
    assert np.array_equal(dax.memory, expected)


@pytest.mark.parametrize(("left", "nbytes"), [(0, 1), (10, 11), (MiB, 4 * MiB), (-4 * MiB, 1)])
async def test_past_the_end_a_read_is_short_and_a_write_is_refused_whole(ctx, dax, left, nbytes):
    offset, before = dax.size - left, dax.memory.copy()
    with pytest.raises(gpuio.ShortReadError):
        await ctx.read(dax.uri, blank(nbytes), offset)
    with pytest.raises(gpuio.ShortReadError):
        await ctx.read_many(dax.uri, blank(2, nbytes), [0, offset])
    count = await ctx.read(dax.uri, out := blank(nbytes), offset, partial=True)
    assert same(out[:count], before[offset:])

    with pytest.raises(OSError) as one:
        await ctx.write(dax.uri, blank(nbytes), offset)
    with pytest.raises(OSError) as many:
        await ctx.write_many(dax.uri, blank(2, nbytes), [0, offset])
    assert one.value.errno == many.value.errno == errno.EFBIG
    assert np.array_equal(dax.memory, before)


async def test_a_handle_keeps_within_the_device(ctx, dax):
    last = dax.size - 1
    async with ctx.open(dax.uri, "r+") as handle:
        await handle.write(data := different_bytes(dax, last, 1), last)
        await handle.read(out := blank(1), last)
        assert same(out, data) and same(dax.memory[last:], data)
        with pytest.raises(gpuio.ShortReadError):
            await handle.read(blank(2), last)
        with pytest.raises(OSError) as caught:
            await handle.write(blank(2), last)
    assert caught.value.errno == errno.EFBIG


async def test_a_view_is_the_device_and_outlives_its_context(dax):
    async with gpuio.Context() as ctx:
        whole, part = await ctx.map(dax.uri), await ctx.map(dax.uri, (3, 5), np.int32, create=True)
        with pytest.raises(ValueError, match=f"the region has {dax.size}"):
            await ctx.map(dax.uri, dax.size + 1)
    part[:] = np.arange(15).reshape(3, 5)
    dax.memory[-4:] = data = different_bytes(dax, dax.size - 4, 4)
    assert same(dax.memory[:60], np.arange(15, dtype=np.int32))
    assert whole.size == dax.size and same(whole[-4:], data)


@one_device
async def test_another_process_sees_the_bytes_and_answers(ctx, dax):
    await ctx.write(dax.uri, b"ping", 4096)
    program = """
        import sys, gpuio
        with gpuio.Context(blocking=True) as ctx:
            ctx.read(sys.argv[1], out := bytearray(4), 4096)
            ctx.write(sys.argv[1], out.upper(), 4100)
    """
    run_python(program, dax.uri)
    await ctx.read(dax.uri, out := bytearray(8), 4096)
    assert out == b"pingPING" == bytes(dax.memory[4096:4104])


@pytest.mark.parametrize(("option", "route"), [("", "staged"), ("?pin=true", "dma")])
async def test_gpu_buffers_are_exact_whether_or_not_it_is_pinned(ctx, dax, option, route):
    offset, nbytes = dax.size - 3 * MiB - 1, 3 * MiB + 1
    await ctx.write(
        dax.uri + option, GpuArray(data := different_bytes(dax, offset, nbytes)), offset
    )
    await (request := ctx.read(dax.uri + option, out := GpuArray(blank(nbytes)), offset))
    assert same(dax.memory[offset:], data) and same(out.get(), data)
    assert request.route.path == route


async def test_a_device_cannot_be_removed(ctx, dax):
    with pytest.raises(PermissionError, match="cannot be removed"):
        await ctx.remove(dax.uri)
    assert dax.path.is_char_device()


async def errnos_of_every_call(ctx, path):
    """Try every way to use the path as a region, and return the set of errnos."""
    uri, errors = f"mem://localhost{path}", set()
    for call in (
        lambda: ctx.stat(uri),
        lambda: ctx.read(uri, blank(1)),
        lambda: ctx.write(uri, b"1"),
        lambda: ctx.map(uri, 1, create=True),
    ):
        with pytest.raises(OSError) as caught:
            await call()
        assert caught.value.filename == uri
        errors.add(caught.value.errno)
    return errors


async def test_a_missing_device_is_not_created(ctx, shm):
    assert await errnos_of_every_call(ctx, ABSENT) == {errno.ENOENT}
    assert not ABSENT.exists() and await ctx.list("mem://localhost/") == []


@pytest.mark.parametrize("kind", [stat.S_IFREG, stat.S_IFIFO, stat.S_IFCHR], ids=stat.filemode)
async def test_a_node_that_only_has_the_name_is_refused(ctx, kind):
    # The character device is /dev/zero, which could be mapped.
    os.mknod(ABSENT, kind | 0o600, os.stat("/dev/zero").st_rdev)
    try:
        assert await errnos_of_every_call(ctx, ABSENT) == {errno.ENODEV}
    finally:
        ABSENT.unlink()
