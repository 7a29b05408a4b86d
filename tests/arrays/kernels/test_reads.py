"""What a kernel reads, and how many faults that takes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuio
from tests import gpu
from tests.arrays.kernels.conftest import PAGE, SMALL, faults_of, some
from tests.support import KiB, MiB, noise, same


@pytest.mark.parametrize("cache_bytes", [48 * KiB, SMALL, None])
@pytest.mark.parametrize("size", [1, 4, 12, 16, 127])
def test_any_element_is_read_whatever_the_cache(blocking, run, tmp_path, size, cache_bytes):
    (path := tmp_path / "raw").write_bytes(b"odd" + (content := noise(MiB + 77)).tobytes())
    elements = content[: content.size // size * size].view(f"V{size}")
    edges = np.arange(PAGE, content.size - size, 16 * PAGE) // size
    ids = [0, len(elements) - 1, *edges, *some(200, len(elements)), *range(150)]
    with blocking.array(path, offset=3).kernel_view(cache_bytes=cache_bytes) as view:
        out = run.gather(view, ids, elements.dtype)
    assert out.get().tobytes() == elements[ids].tobytes()


def test_lanes_that_share_a_pin_have_their_page_until_the_last_is_done(blocking, run, words):
    words, path = words
    ids = np.repeat(np.random.default_rng(0).integers(0, 12, 1200) * 1024, 32) + [*range(32)] * 1200
    with blocking.array(path).kernel_view(cache_bytes=48 * KiB) as view:
        out = run.gather(view, ids)
    assert_array_equal(out.get(), words[ids])


@pytest.mark.parametrize("cache_bytes", [SMALL, 2 * MiB])
def test_lanes_of_a_warp_may_use_different_views(blocking, run, words, cache_bytes):
    words, path = words
    np.save(path.with_name("other.npy"), ~words)
    with blocking.array(path).kernel_view(cache_bytes=SMALL) as even:
        with blocking.array(path.with_name("other.npy")).kernel_view(
            cache_bytes=cache_bytes
        ) as odd:
            run.gather(odd, some(30, words.size))
            out = run("gather_from_either", even, odd, 3000, np.zeros(3000, np.uint32))
    expected = words[: 3000 * 50 : 50]
    assert_array_equal(out.get(), np.where(np.arange(3000) % 2, ~expected, expected))


def test_a_miss_is_served_though_every_frame_is_always_in_use(blocking, run, words):
    with blocking.array(words[1], mode="r+").kernel_view(cache_bytes=48 * KiB) as view:
        done = run("compete_for_frames", view, 20_000, np.zeros(2, np.uint32), grid=(3, 256))
    assert done.get().tolist() == [32, 0]
    assert_array_equal(np.load(words[1]), words[0])


def test_warps_that_diverge_each_get_their_own(blocking, run, tmp_path):
    np.save(tmp_path / "next.npy", links := some(MiB // 4, MiB // 4).astype(np.uint32))
    steps = some(300, 300) % 5
    expected = np.arange(steps.size)
    for step in range(5):
        hops = np.where(
            step % 2 == np.arange(steps.size) % 2, links[expected], links[links[expected]]
        )
        expected = np.where(step < steps, hops, expected)
    with blocking.array(tmp_path / "next.npy").kernel_view(cache_bytes=SMALL) as view:
        out = run("chase", view, steps, steps.size, np.zeros(steps.size, np.uint32))
    assert_array_equal(out.get(), expected)


@pytest.mark.parametrize("cache_bytes", [512 * KiB, None])
def test_a_page_is_read_once_by_all_who_miss_it_and_then_causes_no_fault(
    blocking, run, words, cache_bytes
):
    words, path = words
    ids = some(20, 256)[np.arange(1500) % 20] * 1024 + some(1500, 1500) % 1024
    with blocking.array(path).kernel_view(cache_bytes=cache_bytes) as view:
        for _ in range(2):
            out = run.gather(view, ids)
            run.wait()
            assert faults_of(blocking) == 20
            assert_array_equal(out.get(), words[ids])


def test_pages_that_are_in_use_outlast_those_that_pass_through(blocking, run, words):
    hot = some(12, 256) * 1024
    with blocking.array(words[1]).kernel_view(cache_bytes=256 * KiB) as view:
        for first in range(0, 256, 4):
            run.gather(view, [*hot, *range(first * 1024, (first + 4) * 1024, 1024)], grid=(1, 32))
    assert faults_of(blocking) < 256 + 2 * hot.size


@pytest.mark.parametrize("kernel", ["read_ranges", "read_by_halves"])
@pytest.mark.parametrize("grain", [1, 4, 16])
def test_a_warp_reads_a_range(blocking, run, words, kernel, grain):
    content = words[0].view(np.uint8)
    lengths = np.array([0, 50 * PAGE, PAGE, *some(40, 3 * PAGE)]) // grain * grain
    firsts = np.array([content.size, *some(42, 200 * PAGE)]) // grain * grain
    ranges = np.stack((firsts, lengths, lengths.cumsum() - lengths), axis=1)
    grid = (5, 72 if kernel == "read_ranges" else 64)
    with blocking.array(words[1]).kernel_view(cache_bytes=SMALL) as view:
        out = run(kernel, view, ranges, len(ranges), np.zeros(lengths.sum(), np.uint8), grid=grid)
    assert same(out.get(), np.concatenate([content[at : at + n] for at, n, _ in ranges]))


def test_the_far_end_of_a_tebibyte_is_read(blocking, run, tmp_path):
    ids = [2**38 - 1, 2**32 + 5, 2**37]
    with blocking.array(tmp_path / "sparse", 2**38, np.uint32, mode="w+") as data:
        data[ids] = [7, 8, 9]
        with data.kernel_view() as view:
            out = run.gather(view, [*ids, 5])
    assert out.get().tolist() == [7, 8, 9, 0]


@pytest.mark.parametrize("mode", ["blocking", "async"])
@pytest.mark.parametrize("transport", ["file", "nvme", "mem", "rdma"])
async def test_every_transport_serves_a_kernel_while_its_thread_is_blocked(
    request, run, words, transport, mode
):
    words, path = words
    source = "mem://localhost/words" if transport == "mem" else f"{transport}://{path}"
    if transport == "rdma":
        source = f"{request.getfixturevalue('remote')}/{path.name}"
    elif transport == "mem":
        request.getfixturevalue("shm")
        request.getfixturevalue("blocking").expose(source, np.fromfile(path, np.uint8))
    ids = some(250, 250) * 1024 + some(250, 1024)

    def use(view):
        run("increment", view, ids, ids.size, 2)
        out = run.gather(view, ids)
        run.wait()
        assert_array_equal(out.get(), words[ids] + 2)

    if mode == "blocking":
        with gpuio.Context(blocking=True, cache_bytes="8MiB") as ctx:
            data = ctx.array(source, mode="r+")
            with data.kernel_view(cache_bytes=SMALL, timeout=20) as view:
                use(view)
            found, stats = data[...], ctx.stats()
    else:
        async with gpuio.Context(cache_bytes="8MiB") as ctx, ctx.array(source, mode="r+") as data:
            async with data.kernel_view(cache_bytes=SMALL, timeout=20) as view:
                use(view)
            found, stats = await data.fetch(...), ctx.stats()
    words[ids] += 2
    assert_array_equal(found.get(), words)

    counts, (urgent,) = stats["cache"], (target["urgent"] for target in stats["targets"].values())
    assert counts["faults"] > 400 and counts["fault_bytes"] == counts["faults"] * PAGE
    assert 4 * ids.size <= counts["written_back_bytes"] <= 2 * 4 * ids.size
    assert 0 < urgent["bytes"] - counts["fault_bytes"] <= counts["written_back_bytes"]


def test_kernels_on_several_streams_share_a_view_and_are_all_waited_for(blocking, run, words):
    words, path = words
    keys = [some(300, words.size, seed) for seed in range(2)]
    with gpu.Stream() as one, gpu.Stream() as two:
        with blocking.array(path).kernel_view(cache_bytes=SMALL) as view:
            outs = [
                run.gather(view, ids, stream=s) for ids, s in zip(keys, (one, two), strict=True)
            ]
        for ids, out in zip(keys, outs, strict=True):
            assert_array_equal(out.get(), words[ids])
