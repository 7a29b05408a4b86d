"""Reshaped arrays, ranges of rows and windows, against NumPy."""

import io
import pickle

import numpy as np
import pytest

import gpuio
from gpuio.arrays._intervals import Intervals
from tests.arrays.test_shards import save_shards


def windows_of(parts, length, step):
    starts = [(part, i) for part in parts for i in range(0, len(part) - length + 1, step)]
    rows = [part[i : i + length] for part, i in starts]
    return np.array(rows, parts[0].dtype).reshape(len(rows), length, *parts[0].shape[1:])


def random_key(random, shape):
    def item(length):
        ends = random.integers(-length - 1, length + 2, 2).tolist()
        choices = [slice(*ends, int(random.choice([1, 2, -1]))), slice(None), slice(*ends)]
        if length:
            choices += [int(random.integers(-length, length)), random.integers(0, length, 3)]
        return choices[random.integers(len(choices))]

    key = tuple(map(item, shape[: random.integers(1, len(shape) + 1)]))
    return key[0] if len(key) == 1 else key


def check(view, expected, random):
    assert (view.shape, view.nbytes) == (expected.shape, expected.nbytes)
    np.testing.assert_array_equal(np.asarray(view), expected)
    for key in (random_key(random, expected.shape) for _ in range(6)):
        for found in (view[key], view.fetch(key, cache=False)):
            assert np.shape(found) == np.shape(expected[key])
            np.testing.assert_array_equal(found, expected[key])


@pytest.mark.parametrize("lengths", [[48], [5, 0, 17, 1, 22, 3]])
def test_views_of_views_match_numpy(tmp_path, lengths):
    whole, paths = save_shards(tmp_path, lengths, row=(2,))
    random, ends = np.random.default_rng(0), np.cumsum(lengths)[:-1]
    with gpuio.open(paths if len(paths) > 1 else paths[0], device="cpu") as data:
        check(data.reshape(-1, 3, 4), whole.reshape(-1, 3, 4), random)
        check(
            data.reshape((96,)).windows(3),
            windows_of(np.split(whole.ravel(), ends * 2), 3, 3),
            random,
        )
        for _ in range(15):
            start, stop, length, step = random.integers([0, 20, 1, 1], [25, 49, 9, 6]).tolist()
            check(rows := data.rows(start, stop), whole[start:stop], random)
            parts = np.split(whole[start:stop], (ends - start).clip(0))
            expected, windows = windows_of(parts, length, step), rows.windows(length, step)
            check(windows, expected, random)
            check(windows.rows(1, -2), expected[1:-2], random)
            flat = (len(expected), 2 * length)
            check(windows.reshape(flat), expected.reshape(flat), random)
            windows.prefetch(0, 3).result()
            batches = [expected[:0], *gpuio.batches(windows, 4)]
            np.testing.assert_array_equal(np.concatenate(batches), expected)
        with pickle.loads(pickle.dumps(windows.rows(1, None))) as copy:
            check(copy, expected[1:], random)


def test_windows_of_a_fortran_file(tmp_path):
    whole = np.arange(60).reshape(20, 3)
    np.save(tmp_path / "f.npy", np.asfortranarray(whole))
    with gpuio.open(tmp_path / "f.npy", device="cpu") as data:
        check(
            data.rows(2, None).windows(4, 3),
            windows_of([whole[2:]], 4, 3),
            np.random.default_rng(0),
        )
        with pytest.raises(ValueError, match="C order"):
            data.reshape(-1)


async def test_views_read_nothing_and_refuse_what_they_cannot_do(disk):
    async with gpuio.Context(device="cpu") as ctx, disk.open(ctx, mode="r+") as data:
        before = disk.bytes_read()
        windows = data.reshape(-1).rows(5, None).windows(9, 4)
        assert disk.bytes_read() == before
        for bad in (lambda: windows.reshape(-1), lambda: data.reshape(7, -1)):
            with pytest.raises(ValueError, match="cannot"):
                bad()
        with pytest.raises(ValueError, match="positive"):
            data.windows(0)
        with pytest.raises(ValueError, match="too large"):
            data.windows(2**70)
        with pytest.raises(io.UnsupportedOperation, match="view"):
            windows.store(0, 1)
    assert windows.closed


def test_intervals_agree_with_a_binary_search():
    random = np.random.default_rng(0)
    bounds = np.append(0, random.choice([0, 1, 7, 5000], 300).cumsum())
    numbers = np.append(random.integers(0, bounds[-1], 2000), bounds[bounds < bounds[-1]])
    assert np.array_equal(
        Intervals(bounds).find(numbers), bounds.searchsorted(numbers, "right") - 1
    )
