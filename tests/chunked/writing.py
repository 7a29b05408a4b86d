"""Random keys, and a small writer of zarr, for the tests that run without zarr's own library."""

import itertools
import json
import zlib

import numpy as np


def zarr_files(values, chunks, order="C", fill_value=0, compress=True):
    """Return the files of a zarr 2 array, by name."""
    document = {
        "zarr_format": 2,
        "shape": values.shape,
        "chunks": chunks,
        "dtype": values.dtype.str,
        "order": order,
        "fill_value": fill_value,
        "filters": None,
        "compressor": {"id": "zlib", "level": 1} if compress else None,
    }
    files = {".zarray": json.dumps(document).encode()}
    counts = [-(-length // step) for length, step in zip(values.shape, chunks, strict=True)]
    for index in itertools.product(*map(range, counts)):
        part = values[
            (*(slice(i * n, (i + 1) * n) for i, n in zip(index, chunks, strict=True)), ...)
        ]
        chunk = np.zeros(chunks, values.dtype)
        chunk[tuple(map(slice, part.shape))] = part
        data = chunk.tobytes(order)
        files[".".join(map(str, index)) or "0"] = zlib.compress(data, 1) if compress else data
    return files


def write_zarr(folder, values, chunks, **options):
    folder.mkdir(exist_ok=True)
    for name, data in zarr_files(values, chunks, **options).items():
        (folder / name).write_bytes(data)
    return folder


def counting(*shape, dtype="<i4"):
    return np.arange(1, np.prod(shape, dtype=int) + 1).astype(dtype).reshape(shape)


def random_shapes(random, min_axes=0):
    """Return a shape, and a shape of chunks."""
    shape = tuple(random.integers(1, 14, random.integers(min_axes, 5)).tolist())
    return shape, tuple(int(random.integers(2 if n > 7 else 1, n + 3)) for n in shape)


def random_key(random, shape):
    count, key = int(random.integers(0, 6)), []
    for length in shape[: random.integers(0, len(shape) + 1)]:
        ends = [
            None if random.random() < 0.4 else int(n) for n in random.integers(-length, length, 2)
        ]
        choices = [
            int(random.integers(-length, length)),
            slice(None),
            slice(*ends),
            slice(*ends, int(random.choice([-5, -2, -1, 2, 3, 7]))),
            random.integers(-length, length, count),
            random.integers(0, length, (2, 1)),
        ]
        key += [None] * (random.random() < 0.1) + [choices[random.integers(len(choices))]]
    if shape and random.random() < 0.1:
        return random.random(shape[: random.integers(1, len(shape) + 1)]) < 0.3
    return tuple(key)


def assert_same(got, expected):
    expected = np.asarray(expected)
    native = expected.dtype if expected.dtype.names else expected.dtype.newbyteorder("=")
    assert (np.shape(got), np.asarray(got).dtype) == (expected.shape, native)
    assert np.asarray(got).tobytes() == expected.astype(native).tobytes()


def check_keys(data, expected, random, get=np.asarray, count=6):
    assert_same(get(data[...]), expected)
    for _ in range(count):
        key = random_key(random, expected.shape)
        assert_same(get(data.fetch(key, cache=random.random() < 0.5)), expected[key])
