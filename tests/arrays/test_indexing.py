"""Keys select what they select in NumPy, and raise what they raise there."""

import hypothesis.extra.numpy as hnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import gpuio
from gpuio.arrays._indexing import select
from gpuio.formats import TensorLayout
from tests import gpu
from tests.support import KiB, MiB, noise

SHAPES = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6)


@st.composite
def keys(draw, shape, slack=0):
    """Draw a key of any mixture of items. With `slack`, some are out of range."""
    items, axis = [], 0
    while axis < len(shape) + slack and draw(st.integers(0, 5)):
        length = shape[axis] if axis < len(shape) else 1
        kind = draw(
            st.sampled_from(["int", "slice", "slice", "array", "mask", "none", "dots", "bool"])
        )
        index = st.integers(-length - slack, length - 1 + slack) if length + slack else None
        if kind == "int" and index is not None:
            items.append(draw(index | index.map(np.int64) | index.map(np.array)))
        elif kind == "array" and index is not None:
            form = draw(st.sampled_from([(3,), (3,), (1,), (2, 1), (2, 3), (0,)]))
            array = draw(hnp.arrays(st.sampled_from(["i8", "i4", "i2"]), form, elements=index))
            items.append(array.tolist() if draw(st.booleans()) else array)
        elif kind == "mask":
            items.append(draw(hnp.arrays(bool, shape[axis : axis + draw(st.integers(1, 2))])))
            axis += items[-1].ndim - 1
        elif kind in ("none", "bool"):
            items.append(None if kind == "none" else draw(st.booleans()))
            axis -= 1
        elif kind == "dots" and not any(item is ... for item in items):
            items.append(...)
            axis = draw(st.integers(min(axis, len(shape)), len(shape))) - 1
        else:
            items.append(draw(st.slices(length + 2)))
        axis += 1
    return items[0] if len(items) == 1 and draw(st.booleans()) else tuple(items)


def outcome(index):
    try:
        return index()
    except IndexError as error:
        return error


@settings(max_examples=1500)
@given(st.data(), SHAPES, st.sampled_from("CF"), st.integers(0, 1), st.integers(1, 9))
@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_a_key_selects_the_bytes_that_numpy_would(data, shape, order, slack, piece_bytes):
    stored = np.arange(int(np.prod(shape)), dtype=np.int32)
    array, key = stored.reshape(shape, order=order), data.draw(keys(shape, slack))
    layout = TensorLayout(shape, stored.dtype, 0, order == "F")
    expected = outcome(lambda: array[key])
    selection = outcome(lambda: select(layout, key, np.asarray))
    if isinstance(expected, IndexError) or isinstance(selection, IndexError):
        assert type(selection) is type(expected)
        return
    assert (selection.shape, selection.is_scalar) == (expected.shape, np.isscalar(expected))
    result = bytearray(selection.nbytes)
    for pieces in selection.batches(0, piece_bytes, 7):
        for offset, at, size in pieces.T.tolist():
            result[at : at + size] = stored.tobytes()[offset : offset + size]
    assert result == expected.tobytes()


@pytest.mark.parametrize("cache_bytes", [0, 64 * KiB, 4 * MiB])
def test_reads_and_writes_of_any_key_match_numpy(side, tmp_path, cache_bytes):
    shape = (23, 9, 171)  # These rows are not aligned to cache lines.
    model = noise(2 * int(np.prod(shape))).view(np.int16).reshape(shape)
    model.tofile(path := tmp_path / "raw")
    with (
        side.context(cache_bytes=cache_bytes) as ctx,
        ctx.array(path, shape, "i2", mode="r+") as data,
    ):

        @settings(max_examples=80)
        @given(keys(shape), st.sampled_from(["read", "read", "write", "fill"]), st.booleans())
        def check(key, verb, moves_key):
            if isinstance(expected := outcome(lambda: model[key]), IndexError):
                return
            given_key = key
            if moves_key and isinstance(key, np.ndarray) and key.ndim:
                given_key = side.put(key)
            if verb != "read":
                value = expected + 1 if verb == "write" else np.int16(expected.size % 999)
                model[key] = value
                data[given_key] = side.put(value) if value.ndim else value
            assert_array_equal(side.get(data[given_key]), model[key], strict=True)

        check()
    assert path.read_bytes() == model.tobytes()


@pytest.mark.parametrize("row_bytes", [1, 64, 100, 512, 784, 4096, 10_001])
@pytest.mark.parametrize("dtype", ["i8", "i4", "u2"])
def test_rows_come_right_when_missing_cached_and_partly_cached(
    side, path, content, row_bytes, dtype
):
    rows = content[7 : 7 + 900 * row_bytes].reshape(900, row_bytes)
    ids = (
        np.random.default_rng(0).integers(0 if dtype == "u2" else -900, 900, (2, 60)).astype(dtype)
    )
    with side.context(cache_bytes="16MiB") as ctx, ctx.array(path, rows.shape, offset=7) as data:
        for chosen in (ids[0], ids[0], ids, ids):
            assert_array_equal(side.get(data[side.put(chosen)]), rows[chosen], strict=True)


@pytest.mark.parametrize("bad", [4096, -4097, 2**62, -(2**63)])
def test_a_row_out_of_range_is_an_index_error_cached_or_not(side, table, bad):
    with side.context() as ctx, ctx.array(table[1]) as data:
        for _ in range(2):
            with pytest.raises(IndexError, match=f"index {bad} is out of bounds for axis 0"):
                data[side.put(np.array([0, bad, 1]))]
            assert_array_equal(side.get(data[side.put(np.arange(2))]), table[0][:2])


@pytest.mark.parametrize(
    "key",
    [1.5, "a", [0.5], (0, 0, 0), (..., ...), 2**70, ([0, 1], [0, 1, 2]), np.ones(5, bool), [2**63]],
    ids=repr,
)
def test_a_bad_key_is_an_index_error_from_the_call(table, key):
    with on_the_host(table) as data, pytest.raises(IndexError):
        data.fetch(key, wait=False)


def on_the_host(table):
    return gpuio.open(table[1], framework="numpy")


def test_keys_on_a_gpu_work_anywhere_in_a_tuple_and_with_any_strides(table):
    rows, ids = table[0], np.arange(40).reshape(8, 5)
    with on_the_host(table) as data:
        assert_array_equal(data[3:5, gpu.GpuArray(ids)[::-2, 1]], rows[3:5, ids[::-2, 1]])
        assert_array_equal(data[gpu.GpuArray(rows[:, 0] < 999)], rows[rows[:, 0] < 999])


@pytest.mark.parametrize("value", [7, [1.5] * 128, np.ones((3, 1)), np.ones((1, 1, 3, 128), "i1")])
def test_a_value_is_cast_and_broadcast(side, table, value):
    rows, path = table
    rows[4:10:2] = value
    with side.context() as ctx, ctx.array(path, mode="r+") as data:
        data[4:10:2] = side.put(value) if isinstance(value, np.ndarray) else value
        with pytest.raises(ValueError, match=r"broadcast input array from shape \(2,\)"):
            data[0] = [1, 2]
    assert_array_equal(np.load(path), rows)


def test_a_row_that_is_stored_twice_keeps_the_last(side, table):
    with side.context() as ctx, ctx.array(table[1], mode="r+") as data:
        data[np.arange(3000) % 3] = table[0][:3000]
        assert_array_equal(side.get(data[:3]), table[0][2997:3000])
