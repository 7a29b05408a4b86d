"""CRC-32 on the host, by the kernel, and through the host. zlib is the oracle."""

import itertools
import zlib

import numpy as np
import pytest

from gpuio.device import _crc32, crc32_parts, memory_of
from tests import gpu

DATA = np.random.default_rng(1).integers(0, 256, 300_000, np.uint8)


@pytest.fixture
def pool():
    pool = _crc32.Crc32Pool(2)
    yield pool
    pool.close()


def terms(pool, array, pieces):
    address, _, device, *_ = memory_of(array, False)
    pieces = np.array(pieces, np.int64) + np.array([address, 0, 0])
    found = np.zeros(len(pieces), np.uint32)
    for first, part in crc32_parts(device, pieces):
        found[first : first + len(part)] ^= pool.terms(device, part)
    return found


def assert_each_matches(pool, array, ranges):
    found = terms(pool, array, [(start, size, 0) for start, size in ranges])
    assert found.tolist() == [zlib.crc32(DATA[start : start + size]) for start, size in ranges]


def test_every_alignment_and_size_matches_zlib(pool, side):
    sizes = *range(36), 127, 128, 129, 255, 256, 511, 512, 513, 1040, 32767, 32768, 32769
    assert_each_matches(pool, side.put(DATA), list(itertools.product(range(17), sizes)))


def test_more_pieces_than_a_part_or_a_launch_holds(pool, side):
    ranges = [(start, start % 5) for start in range(4000)] + [(3, 299_000)]
    assert_each_matches(pool, side.put(DATA), ranges + [(start, 1) for start in range(9000)])


@pytest.mark.parametrize("part_bytes", [1 << 30, 1000])
def test_the_terms_of_any_pieces_add_up_to_the_whole(pool, side, monkeypatch, part_bytes):
    monkeypatch.setattr(_crc32, "HOST_PART_BYTES", part_bytes)
    monkeypatch.setattr(_crc32, "KERNEL_PART_BYTES", part_bytes * 20)
    random = np.random.default_rng(2)
    cuts = np.sort([0, 0, DATA.size, *random.integers(0, DATA.size, 40)])
    pieces = [(a, b - a, DATA.size - b) for a, b in itertools.pairwise(cuts)]
    found = terms(pool, side.put(DATA), random.permutation(pieces))
    assert np.bitwise_xor.reduce(found) == zlib.crc32(DATA)


def test_a_term_is_shifted_by_more_than_32_bits_of_bytes(pool, side):
    # x^(2^32 - 1) is 1 modulo the polynomial, so a shift by that many bytes changes nothing.
    period = (1 << 32) - 1
    found = terms(pool, side.put(DATA), [(1, 999, n * period + 5) for n in (0, 1, 300, 1 << 30)])
    tail = bytes(5)
    assert set(found.tolist()) == {zlib.crc32(DATA[1:1000].tobytes() + tail) ^ zlib.crc32(tail)}


def test_a_gpu_s_bytes_stay_on_it(pool, cuda):
    array = gpu.GpuArray(DATA)
    copies = cuda.copies
    assert_each_matches(pool, array, [(0, DATA.size)])
    assert cuda.copies == copies


def test_the_host_does_the_work_if_pinning_is_refused(pool, cuda):
    cuda.refuse_pinning = 1
    launches = cuda.launches
    assert_each_matches(pool, gpu.GpuArray(DATA), [(0, 0), (5, 70_000), (0, 0), (1, 3)])
    assert cuda.launches == launches


def test_a_failed_kernel_is_an_error(pool, cuda):
    array = gpu.GpuArray(DATA)
    cuda.fail_copies = 1
    with pytest.raises(OSError, match="The GPU reported"):
        terms(pool, array, [(0, 10, 0)])
    _crc32._load_kernel.cache_clear()  # The stand-in's stream keeps its error.


def test_closing_unpins_the_tables(cuda):
    pool, array, before = _crc32.Crc32Pool(1), gpu.GpuArray(DATA), cuda.registrations
    for _ in range(3):
        terms(pool, array, [(0, 10, 0)])
    assert cuda.registrations == before + 1
    pool.close()
    assert cuda.registrations == before
