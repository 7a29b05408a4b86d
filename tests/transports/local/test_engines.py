"""Every engine, scheme and kind of memory, under the same tests."""

import asyncio
import errno
import itertools
import mmap
import os
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuio
from tests.gpu import fetch
from tests.support import GiB, KiB, MiB, blank, evict, kernel_threads, noise, same, until


async def test_a_file_of_many_slices_comes_back_as_it_was_written(way, tmp_path):
    data, path = noise(70 * MiB + 5), tmp_path / "x"
    out = way.put(blank(data.size))
    async with way.context() as ctx:
        assert await ctx.write(way.uri(path), way.put(data), durable=True) == data.size
        assert same(path.read_bytes(), data)
        evict(path)
        request = ctx.read(way.uri(path), out)
        assert await request == request.nbytes == request.transferred == data.size
    assert same(fetch(out), data)
    assert request.route.transport == way.scheme
    assert request.route.engine == ("native" if way.engine == "native" else "kvikio")


def near_edges(most):
    """Return a strategy for sizes that are small, or close to where the engines split IO."""
    edges = [edge for edge in (0, 512, 4 * KiB, 64 * KiB, 2 * MiB, 4 * MiB) if edge <= most]
    close = st.builds(
        lambda edge, by: max(edge + by, 0), st.sampled_from(edges), st.integers(-2, 2)
    )
    return close | st.integers(0, 20 * KiB)


STEPS = st.tuples(
    st.sampled_from(["read", "patch", "replace", "evict"]),
    near_edges(2 * MiB),
    near_edges(4 * MiB),
    st.sampled_from([0, 1, 4, 16, 511]),
)


@settings(max_examples=20)
@given(steps=st.lists(STEPS, min_size=3, max_size=8))
def test_reads_and_writes_agree_with_a_bytearray(way, tmp_path, content, steps):
    path, model = tmp_path / "x", bytearray(content[: 3 * MiB + 7])
    path.write_bytes(model)
    with way.context() as ctx:
        for number, (verb, offset, size, lead) in enumerate(steps):
            before = content[number + 1 :][: lead + size + 9]
            whole = way.put(before)
            buffer, data = whole[lead : lead + size], bytes(before[lead : lead + size])
            expected = bytearray(before)
            if verb == "read":
                in_file = model[offset : offset + size]
                assert ctx.read(way.uri(path), buffer, offset, partial=True) == len(in_file)
                expected[lead : lead + len(in_file)] = in_file
            elif verb == "patch":
                assert ctx.write(way.uri(path), buffer, offset) == size
                model += bytes(max(offset - len(model), 0) if size else 0)
                model[offset : offset + size] = data
            elif verb == "replace":
                assert ctx.write(way.uri(path), buffer) == size
                model[:] = data
            else:
                evict(path)
            assert same(fetch(whole), expected)
    assert same(path.read_bytes(), model)


@settings(max_examples=12)
@given(
    row_bytes=st.sampled_from([1, 13, 512, 4 * KiB, 4 * KiB + 4]),
    count=st.sampled_from([1, 2, 513, 1100]),
    padding=st.sampled_from([0, 3]),
    seed=st.integers(0, 99),
)
def test_scattered_rows_agree_with_numpy(way, path, content, row_bytes, count, padding, seed):
    content.tofile(path)
    random = np.random.default_rng(seed)
    offsets = random.integers(0, content.size - row_bytes, count)
    rows = random.permutation(count + 5)[:count]
    expected = blank(count + 5, row_bytes + padding)
    whole = way.put(expected)
    expected[rows, :row_bytes] = content[offsets[:, None] + np.arange(row_bytes)]

    places = random.permutation(count) * (row_bytes + padding) + seed
    patched = content.copy()
    patched[places[:, None] + np.arange(row_bytes)] = expected[rows, :row_bytes]
    with way.context() as ctx:
        blocks = whole[:, :row_bytes]
        assert ctx.read_many(way.uri(path), blocks, offsets, rows=rows) == count * row_bytes
        assert same(fetch(whole), expected)
        assert ctx.write_many(way.uri(path), blocks, places, rows=rows) == count * row_bytes
    assert same(path.read_bytes(), patched)


async def test_read_many_fills_buffers_of_any_sizes(way, path, content):
    sizes, offsets = [5, 0, 5 * MiB + 1, 4 * KiB], [7, 99 * MiB, 3, 4 * KiB]
    buffers = [way.put(blank(size)) for size in sizes]
    async with way.context() as ctx:
        assert await ctx.read_many(way.uri(path), buffers, offsets) == sum(sizes)
    for buffer, size, offset in zip(buffers, sizes, offsets, strict=True):
        assert same(fetch(buffer), content[offset : offset + size])


async def test_read_many_fills_the_same_rows_of_each_layer(way, path, content):
    sizes, rows = (100, 4 * KiB), [3, 0]
    layers = [way.put(blank(4, size)) for size in sizes]
    offsets = [[10, 9000], [77, 1 * MiB]]
    async with way.context() as ctx:
        await ctx.read_many(way.uri(path), layers, offsets, rows=rows)
    for layer, size, starts in zip(layers, sizes, offsets, strict=True):
        expected = blank(4, size)
        expected[rows] = [content[start : start + size] for start in starts]
        assert same(fetch(layer), expected)


@pytest.mark.parametrize("edge", [2 * GiB, 4 * GiB])
async def test_ranges_across_the_edges_of_32_bits_are_exact(way, tmp_path, edge):
    data, path, start = noise(5 * MiB), tmp_path / "sparse", edge - 2 * MiB - 3
    out, rows = way.put(blank(data.size)), way.put(blank(2, 100))
    async with way.context() as ctx:
        await ctx.write(way.uri(path), way.put(data), start)
        await ctx.read(way.uri(path), out, start)
        await ctx.read_many(way.uri(path), rows, [edge - 50, edge + 1])
    with open(path, "rb") as file:
        file.seek(start - 10)
        assert same(file.read(), bytes(10) + bytes(data))
    assert same(fetch(out), data)
    assert same(
        fetch(rows), bytes(data[edge - 50 - start :][:100]) + bytes(data[edge + 1 - start :][:100])
    )


async def test_neighbouring_writes_that_share_a_sector_keep_each_other(way, path, content):
    cuts = np.cumsum([77, *np.random.default_rng(1).choice([1, 100, 700, 9000], 150)]).tolist()
    expected = content.copy()
    expected[cuts[0] : cuts[-1]] ^= 0xFF
    source = way.put(expected[: cuts[-1]])
    evict(path)
    async with way.context() as ctx, asyncio.TaskGroup() as group:
        for start, end in itertools.pairwise(cuts):
            group.create_task(ctx.write(way.uri(path), source[start:end], start))
    evict(path)
    assert same(path.read_bytes(), expected)


@pytest.mark.parametrize("size", [100, 80 * MiB])
async def test_a_short_file_is_an_error_unless_partial(way, path, content, size):
    out, offset = way.put(blank(size)), content.size - 10
    async with way.context() as ctx:
        with pytest.raises(gpuio.ShortReadError, match=f"data.bin is {content.size} bytes long"):
            await ctx.read(way.uri(path), out, offset)
        with pytest.raises(EOFError, match=f"goes on to byte {offset + 50}"):
            await ctx.read_many(way.uri(path), [out[:50], out[50:100]], [offset, 0])
        assert await ctx.read(way.uri(path), out, content.size + 9, partial=True) == 0
        assert await ctx.read(way.uri(path), out, offset, partial=True) == 10
    assert same(fetch(out)[:10], content[offset:])


async def test_a_partial_read_leaves_the_rest_of_an_aligned_buffer_alone(way, path, content):
    content[:5000].tofile(path)
    evict(path)
    out = np.frombuffer(mmap.mmap(-1, 16 * KiB), np.uint8)
    out[:] = 0xEE
    async with way.context() as ctx:
        assert await ctx.read(way.uri(path), out, partial=True) == 5000
    assert same(out, np.concatenate([content[:5000], blank(out.size - 5000)]))


@pytest.mark.parametrize(
    ("name", "code"),
    [("missing/x", errno.ENOENT), ("", errno.EISDIR), ("data.bin/x", errno.ENOTDIR)],
)
async def test_a_bad_name_gives_its_errno_and_the_source(way, path, content, name, code):
    source, out = way.uri(path.parent / name), way.put(blank(100))
    async with way.context() as ctx:
        for request in (ctx.read(source, out), ctx.write(source, out), ctx.write(source, out, 0)):
            with pytest.raises(OSError) as caught:
                await request
            assert (caught.value.errno, caught.value.filename) == (code, source)
        await ctx.read(way.uri(path), out)
    assert same(fetch(out), content[:100])
    assert os.listdir(path.parent) == [path.name]


async def test_a_cancelled_read_leaves_its_buffer_alone_once_it_is_done(way, tmp_path):
    path = tmp_path / "x"
    path.write_bytes(b"\1" * 150 * MiB)
    out = way.put(np.zeros(150 * MiB, np.uint8))
    async with way.context(threads=2) as ctx:
        request = ctx.read(way.uri(path), out)
        while request.state == "queued":
            await asyncio.sleep(0)
        assert request.cancel()
        with pytest.raises(asyncio.CancelledError):
            await request
        written = np.count_nonzero(fetch(out))
    assert np.count_nonzero(fetch(out)) == written >= request.transferred


async def test_a_cancelled_replacement_leaves_the_old_file_and_nothing_else(way, path, content):
    data = way.put(np.zeros(150 * MiB, np.uint8))
    async with way.context(threads=1) as ctx:
        request = ctx.write(way.uri(path), data)
        await until(lambda: request.state != "queued")
        assert request.cancel()
        with pytest.raises(asyncio.CancelledError):
            await request
    assert same(path.read_bytes(), content)
    assert os.listdir(path.parent) == [path.name]


async def test_a_write_with_no_room_gives_the_errno_and_keeps_the_old_file(
    way, path, content, limit_file_size
):
    data = way.put(blank(12 * MiB))
    limit_file_size(10 * MiB)
    async with way.context() as ctx:
        with pytest.raises(OSError) as caught:
            await ctx.write(way.uri(path), data)
        assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, way.uri(path))
        assert await ctx.read(way.uri(path), data[:100]) == 100
    assert same(path.read_bytes(), content)
    assert os.listdir(path.parent) == [path.name]


async def test_large_reads_that_preempt_each_other_all_get_their_bytes(way, tmp_path):
    data, path = noise(40 * MiB), tmp_path / "x"
    data.tofile(path)
    outs = [way.put(blank(data.size)) for _ in range(4)]
    options = [{"priority": "background"}, {}, {"timeout": 100}, {"priority": "urgent"}]
    async with way.context(threads=2) as ctx:
        for out, option in zip(outs, options, strict=True):
            request = ctx.read(way.uri(path), out, **option)
            await until(lambda request=request: request.state != "queued")
    assert all(same(fetch(out), data) for out in outs)


def _time_slice_ns(task):
    found = re.search(r"se\.slice +: +(\d+)", (task / "sched").read_text())
    return found and int(found[1])


async def test_workers_have_long_time_slices_only_while_they_are_in_bulk(path):
    ours = Path("/proc/thread-self")
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (6, 12):
        pytest.skip("needs Linux 6.12")
    if not (ours / "sched").exists() or not (usual := _time_slice_ns(ours)):
        pytest.skip("the kernel does not show time slices")

    def slices():
        threads = kernel_threads()
        workers = (task for task in threads.keys() - before if threads[task] == "gpuio-worker")
        return set(map(_time_slice_ns, workers))

    before, outs = set(kernel_threads()), blank(8, 8 * MiB)
    async with gpuio.Context(engine="native") as ctx, ctx.open(path) as handle:
        longest = 0
        while longest <= usual:
            reads = [handle.read(out) for out in outs]
            await reads[0]
            longest = max(slices())
            await asyncio.gather(*reads)
        await until(lambda: slices() == {usual})
    assert _time_slice_ns(ours) == usual
