import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuio.arrays import _coalesce
from gpuio.device._gpu import KEY_BITS, LINE_BYTES, MAX_PIECES


def pieces_at(firsts, lines):
    return np.stack((firsts * LINE_BYTES, np.arange(len(firsts)), lines * LINE_BYTES))


@pytest.mark.parametrize("count", [0, 1, 2, 300, MAX_PIECES])
@pytest.mark.parametrize("spacing", [16, 1000, (1 << KEY_BITS) // MAX_PIECES - 1])
def test_pieces_are_set_apart_only_if_they_would_be_a_run_to_themselves(count, spacing):
    random = np.random.default_rng(count)
    firsts = random.integers(0, spacing * count + 1, count)
    pieces = pieces_at(firsts, random.integers(1, 9, count))
    alone, rest = _coalesce.set_apart(pieces)

    starts = _coalesce.lines_around(pieces)[0] if count else firsts
    run = starts.searchsorted(pieces[0], side="right") - 1
    is_alone, is_apart = np.bincount(run)[run] == 1, np.isin(pieces[1], alone[1])
    assert is_alone[is_apart].all() and (count < 300 or is_apart.sum() > 0.6 * is_alone.sum())
    assert_array_equal(alone, pieces[:, is_apart])
    assert_array_equal(rest, pieces[:, ~is_apart])


@pytest.mark.parametrize("row", [0, 2])
def test_none_is_set_apart_if_any_is_not_whole_lines(row):
    pieces = pieces_at(np.array([0, 100]), np.array([1, 1]))
    pieces[row, 1] += 8
    alone, rest = _coalesce.set_apart(pieces)
    assert not alone.size
    assert_array_equal(rest, pieces)
