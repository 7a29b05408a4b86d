"""Pieces are joined into runs, and tables of either are split."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from gpuio.arrays import _coalesce
from gpuio.device import KEY_BITS, LINE_BYTES, MAX_TABLE_PIECES


def pieces_at(firsts, lines):
    return np.stack((firsts * LINE_BYTES, np.arange(len(firsts)), lines * LINE_BYTES))


@pytest.mark.parametrize("count", [0, 1, 2, 300, MAX_TABLE_PIECES])
@pytest.mark.parametrize("spacing", [16, 1000, (1 << KEY_BITS) // MAX_TABLE_PIECES - 1])
def test_pieces_are_isolated_only_if_they_would_be_a_run_to_themselves(count, spacing):
    random = np.random.default_rng(count)
    firsts = random.integers(0, spacing * count + 1, count)
    pieces = pieces_at(firsts, random.integers(1, 9, count))
    isolated, rest = _coalesce.partition_by_isolation(pieces)

    starts = _coalesce.lines_around(pieces)[0] if count else firsts
    run = starts.searchsorted(pieces[0], side="right") - 1
    is_alone, is_isolated = np.bincount(run)[run] == 1, np.isin(pieces[1], isolated[1])
    assert is_alone[is_isolated].all() and (count < 300 or is_isolated.sum() > 0.6 * is_alone.sum())
    assert_array_equal(isolated, pieces[:, is_isolated])
    assert_array_equal(rest, pieces[:, ~is_isolated])


@pytest.mark.parametrize("row", [0, 2])
def test_none_is_isolated_if_any_is_not_whole_lines(row):
    pieces = pieces_at(np.array([0, 100]), np.array([1, 1]))
    pieces[row, 1] += 8
    isolated, rest = _coalesce.partition_by_isolation(pieces)
    assert not isolated.size
    assert_array_equal(rest, pieces)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=9), st.integers(1, 12))
def test_runs_that_are_cut_into_steps_cover_the_same_bytes(sizes, step_bytes):
    def places(runs):
        return [
            (offset + at, address + at)
            for offset, address, size in zip(*runs[:2], _coalesce.sizes_of(runs), strict=True)
            for at in range(size)
        ]

    numbers = np.arange(len(sizes))
    runs = np.stack((numbers * 100, numbers * -50, np.cumsum(sizes)))
    parts = _coalesce.split_runs(runs, step_bytes)
    assert [place for part in parts for place in places(part)] == places(runs)
    assert max(part[2, -1] for part in parts) <= step_bytes
