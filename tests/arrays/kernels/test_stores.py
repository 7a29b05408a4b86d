"""What a kernel stores, and how a view shares the file and the cache with its array."""

import errno
import io
import os

import hypothesis.extra.numpy as hnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import gpuio
from gpuio.arrays.kernels import _frames
from tests.arrays.kernels.conftest import PAGE, SMALL, faults_of, some
from tests.support import KiB, MiB, noise, same


@pytest.mark.parametrize("cache_bytes", [48 * KiB, SMALL, None])
@pytest.mark.parametrize("size", [1, 4, 12])
def test_stores_reach_the_file_whatever_the_cache(blocking, run, tmp_path, size, cache_bytes):
    (path := tmp_path / "raw").write_bytes(b"odd" + (content := noise(MiB + 77).copy()).tobytes())
    elements = content[: content.size // size * size].view(f"V{size}")
    edges = np.arange(PAGE, content.size - size, 16 * PAGE) // size
    ids = np.unique([len(elements) - 1, *edges, *some(200, len(elements)), *range(0, 300, 2)])
    elements[ids] = values = noise(ids.size * size, seed=1).view(elements.dtype)
    with blocking.array(path, offset=3, mode="r+").kernel_view(cache_bytes=cache_bytes) as view:
        run.scatter(view, ids, values)
    assert path.read_bytes() == b"odd" + content.tobytes()


def test_a_store_outlasts_the_eviction_of_its_page(blocking, run, words):
    words, path = words
    ids = some(400, 60 * 1024)
    with blocking.array(path, mode="r+").kernel_view(cache_bytes=48 * KiB) as view:
        run("increment", view, ids, ids.size, 4)
    words[ids] += 4
    assert_array_equal(np.load(path), words)


@pytest.mark.parametrize("cache_bytes", [SMALL, None])
@pytest.mark.parametrize("scheme", ["file", "nvme"])
def test_a_warp_writes_a_range(blocking, run, words, scheme, cache_bytes):
    content, path = words[0].view(np.uint8), words[1]
    cuts = np.sort([0, 64, 128, PAGE, *some(57, content.size), content.size])
    ranges = np.stack((cuts[:-1:2], np.diff(cuts)[::2], cuts[:-1:2] // 16 * 16), axis=1)
    new = noise(content.size, seed=1)
    with blocking.array(f"{scheme}://{path}", mode="r+") as data:
        with data.kernel_view(cache_bytes=cache_bytes) as view:
            run("write_ranges", view, ranges, len(ranges), new)
    for first, length, at in ranges:
        content[first : first + length] = new[at : at + length]
    assert same(np.load(path), content)


@pytest.mark.parametrize("cache_bytes", [48 * KiB, None])
def test_only_the_bytes_that_were_stored_are_written(blocking, run, words, cache_bytes):
    """Another writer changes every other byte of the same pages meanwhile."""
    content, path = words[0].view(np.uint8), words[1]
    ours = np.arange(0, 2 * PAGE, 2)
    with blocking.array(path, mode="r+").kernel_view(cache_bytes=cache_bytes) as view:
        run.scatter(view, ours, np.full(ours.size, 1, np.uint8))
        run.wait()
        theirs = np.load(path, mmap_mode="r+").view(np.uint8)
        theirs[ours + 1] = 2
        run.gather(view, np.arange(2, 100) * 1024)
    content[ours], content[ours + 1] = 1, 2
    assert same(np.load(path), content)


@pytest.mark.parametrize("cache_bytes", [SMALL, 2 * MiB])
async def test_a_view_sees_earlier_stores_and_arrays_see_the_kernel_s(run, words, cache_bytes):
    words, path = words
    ids = some(200, words.size)
    async with gpuio.Context(cache_bytes="16MiB") as ctx:
        data, other = await ctx.array(path, mode="r+"), await ctx.array(path, device="cpu")
        for array in (data, other):
            await array.fetch(...)
        data.store(ids, 5, priority="background")
        async with data.kernel_view(cache_bytes=cache_bytes) as view:
            run("increment", view, ids, ids.size, 1)
        words[ids] = 6
        assert_array_equal((await data.fetch(...)).get(), words)
        assert_array_equal(await other.fetch(...), words)


def test_sync_makes_a_kernel_s_stores_durable(blocking, run, words, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    with blocking.array(words[1], mode="r+") as data:
        with data.kernel_view(cache_bytes=48 * KiB) as view:
            run.scatter(view, [0], np.ones(1, np.uint32))
            run.gather(view, np.arange(1, 100) * 1024)  # This evicts the stored page.
        assert not synced
        data.sync()
        assert len(synced) == 1


def test_a_store_to_an_array_that_is_read_only_is_refused(blocking, run, words):
    with pytest.raises(io.UnsupportedOperation, match=r'mode="r\+"'):
        with blocking.array(words[1]).kernel_view() as view:
            run.scatter(view, [0], np.ones(1, np.uint32))
    assert_array_equal(np.load(words[1]), words[0])


def test_a_kernel_takes_two_views(blocking, run, words, tmp_path):
    words, path = words
    with blocking.array(tmp_path / "copy.npy", words.shape, words.dtype, mode="w+") as copy:
        with blocking.array(path).kernel_view(cache_bytes=SMALL) as one, copy.kernel_view() as two:
            run("copy_across", one, two, 500)
        expected = np.zeros_like(words)
        expected[:-500:500] = words[:-500:500]
        assert_array_equal(copy[...].get(), expected)


def test_a_view_borrows_from_the_cache_and_gives_it_back(blocking, run, words, cuda):
    words, path = words
    ids, rows = some(200, words.size), slice(0, 200_000)

    def misses_of_a_second_fetch():
        for _ in range(2):
            before = blocking.stats()["cache"]["misses"]
            assert_array_equal(data[rows].get(), words[rows])
        return blocking.stats()["cache"]["misses"] - before

    with (
        blocking.array(path) as data,
        blocking.array(path.with_name("big"), 64 * MiB, mode="w+") as big,
    ):
        assert misses_of_a_second_fetch() == 0
        held = blocking.stats()["memory"]["cache_bytes"]
        for cache_bytes, has_room in ((3 * MiB, True), (5800 * KiB, False)):
            allocations = cuda.allocations
            with big.kernel_view(cache_bytes=cache_bytes) as view:
                assert cuda.allocations == allocations
                zeros = run.gather(view, ids * 50)
                assert (misses_of_a_second_fetch() == 0) == has_room
                again = run.gather(view, ids * 50)
            assert not zeros.get().any() and not again.get().any()
        assert misses_of_a_second_fetch() == 0
        assert blocking.stats()["memory"]["cache_bytes"] == held <= 8 * MiB


def test_a_view_that_the_cache_cannot_afford_says_so(blocking, run, words):
    with blocking.array(words[1].with_name("big"), 64 * MiB, mode="w+") as big:
        with big.kernel_view(cache_bytes="5MiB"):
            with pytest.raises(OSError, match="Raise the context's cache_bytes") as caught:
                big.kernel_view(cache_bytes="5MiB").__enter__()
            assert caught.value.errno == errno.ENOMEM
        with pytest.raises(ValueError, match="cache_bytes is under"):
            big.kernel_view(cache_bytes=1000).__enter__()
        with big.kernel_view(cache_bytes="5MiB") as view:
            run.gather(view, [0])
    assert faults_of(blocking) == 1


@given(st.integers(0, 2**36), st.integers(0, 2**52), st.booleans())
def test_a_frame_layout_keeps_to_its_budget_and_wastes_little(budget, array_bytes, writable):
    layout = _frames.FrameLayout.within(budget, array_bytes, writable)
    assert layout.nbytes <= budget or layout.frame_count == _frames.FRAMES_PER_SET
    assert layout.frame_count * PAGE >= array_bytes or layout.nbytes > budget // 2
    assert layout.frame_count * PAGE <= array_bytes + _frames.FRAMES_PER_SET * PAGE


@given(
    hnp.arrays(np.uint64, (5, 64), elements=st.sampled_from([0, 2**64 - 1, 2**63, 1, 0x5A << 56]))
)
def test_the_runs_of_a_mask_are_just_its_bits(masks):
    bits = np.zeros((5, PAGE + 1), np.uint8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_frames, "EDGE_WORDS_PER_WRITE", 20)
        for batch in _frames.runs_of_set_bits(masks):
            for row, start, end in zip(*batch, strict=True):
                assert not bits[row, max(start - 1, 0) : end + 1].any()
                bits[row, start:end] = 1
    assert same(np.packbits(bits[:, :PAGE], bitorder="little"), masks)
