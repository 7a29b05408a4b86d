"""The test pattern, as the kernel and the host each make and compare it."""

import numpy as np
import pytest

from gpuio.device import HOST, PatternBuffer, copy_in, memory_of
from tests.support import MiB, same

pytestmark = pytest.mark.parametrize("device", [HOST, 0])


def overwrite(memory, offset, data):
    copy_in(memory.device, memory_of(memory.buffer(), True)[0] + offset, data)


@pytest.mark.parametrize("nbytes", [1, 7, 8, 9, 3 * MiB + 5])
def test_the_kernel_and_numpy_agree_and_the_inverse_is_wrong_everywhere(device, nbytes):
    memory = PatternBuffer(nbytes, device)
    memory.fill()
    assert same(memory.found(0, nbytes), memory.expected(0, nbytes))
    assert memory.mismatch() is None
    memory.fill(inverted=True)
    assert memory.mismatch() == (0, nbytes)


@pytest.mark.parametrize("offsets", [[0], [13], [3 * MiB + 4], [2 * MiB + 7, 3 * MiB, 2 * MiB + 8]])
def test_one_wrong_bit_is_found_to_the_byte(device, offsets):
    memory = PatternBuffer(3 * MiB + 5, device)
    memory.fill()
    for offset in offsets:
        overwrite(memory, offset, bytes([memory.expected(offset, 1)[0] ^ 16]))
    assert memory.mismatch() == (min(offsets), len(offsets))


def test_no_word_repeats_within_a_buffer_or_in_the_next(device):
    runs = [PatternBuffer(MiB, device) for _ in range(2)]
    for memory in runs:
        memory.fill()
    words = np.frombuffer(b"".join(memory.found(0, MiB) for memory in runs), np.uint64)
    assert np.unique(words).size == words.size
