"""Benchmarks of compressed zarr and HDF5 arrays, whose files are in the page cache."""

import concurrent.futures
import contextlib
import functools
import importlib
import itertools
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpuio._base.cgroup import usable_cores
from gpuio.cli.bench._direct_io import delete_and_sync
from gpuio.cli.bench._fixture import BenchFixture, GiB, MiB, Trial, WrongBytesError, timed
from gpuio.cli.bench._report import RowResults

SIDE = 1024
"""The array is a stack of square planes of float32, each with this side."""
CHUNK, SHARD = (4, 256, 256), (16, SIDE, SIDE)
BOX = (2, 64, 64)
MAX_ZARR_BYTES, MAX_HDF5_BYTES = GiB, 512 * MiB
BOXES_AT_ONCE = 32


async def whole_zarr(fixture: BenchFixture, results: RowResults) -> None:
    """Read all of a warm, sharded zstd zarr to the GPU, beside TensorStore.

    The array is float32, of up to 1 GiB, in chunks of 1 MiB (4 x 256 x 256) and shards of 64 MiB.
    It holds waves with noise, which zstd's level 3 makes 2.3 times smaller. The time is from the
    call until the values are in an array that was allocated before, and they are then verified.

    TensorStore does not check the files for changes, and has the best of three ways: shard by
    shard into pinned memory, with each copied to the GPU while later ones are read; all at once
    into pinned memory; and all at once into memory of its own. Its time includes the copy.
    """
    values = _field(min(fixture.size, MAX_ZARR_BYTES))
    tensorstore, host = importlib.import_module("tensorstore"), _host_buffer(fixture, values)
    out = fixture.xp.empty_like(expected := fixture.xp.asarray(values))
    host = host if fixture.settings.gpu else out

    def by_peer(planes: int) -> None:
        """Read slabs into pinned memory, and copy each to the GPU while later ones are read."""
        slabs = [slice(at, min(at + planes, len(out))) for at in range(0, len(out), planes)]
        views = (tensorstore.array(host[slab], copy=False, write=True) for slab in slabs)
        reads = [
            view.write(stored[slab].translate_to[0])
            for view, slab in zip(views, slabs, strict=True)
        ]
        for read, slab in zip(reads, slabs, strict=True):
            read.result()
            _upload(fixture, host[slab], out[slab])

    with _zarr_of(fixture, results, values) as path, fixture.blocking_context() as ctx:
        stored = _open_by_peer(path)
        trial = functools.partial(_whole_trial, fixture, out, expected)
        ways: list[Callable[[], None]] = [lambda: by_peer(SHARD[0]), lambda: by_peer(len(values))]
        ways.append(lambda: _upload(fixture, stored.read().result(), out, even_on_host=True))
        with ctx.array(path) as data:
            trials = {
                "gpuio": trial(lambda: data.fetch(..., out, cache=False)),
                "TensorStore": await fixture.fastest([trial(way) for way in ways]),
            }
            rates = await fixture.median_rates(trials)
    _compare(results, rates, "TensorStore", "GB/s", 1.7)


async def zarr_boxes(fixture: BenchFixture, results: RowResults) -> None:
    """Read random boxes of 2 x 64 x 64 from the array of `zarr-read`, beside TensorStore.

    The boxes are read one at a time, and then 32 at once, each into a new array on the GPU. A box
    touches about two chunks. gpuio may cache an eighth of the array, and checks the files for
    changes at each fetch. TensorStore does not check, and has the better of no cache and a cache of
    the same size. Every box is verified afterwards. gpuio decodes with `backports.zstd` if that is
    installed, as it is with the extra `chunked`.
    """
    values = _field(min(fixture.size, MAX_ZARR_BYTES))
    cache_bytes = values.nbytes // 8

    def trial(start: Callable[[Any], Any], at_once: int) -> Trial:
        async def run() -> float:
            room = np.subtract(values.shape, BOX) + 1
            corners = fixture.random.integers(0, room, (fixture.settings.samples, 3)).tolist()
            keys = [tuple(map(slice, corner, np.add(corner, BOX).tolist())) for corner in corners]
            boxes: list[Any] = []

            def read() -> None:
                for first in range(0, len(keys), at_once):
                    reads = [start(key) for key in keys[first : first + at_once]]
                    boxes.extend(fixture.xp.asarray(each.result()) for each in reads)
                fixture.synchronize()

            seconds = await timed(read)
            for key, box in zip(keys, boxes, strict=True):
                _verify(box, fixture.xp.asarray(values[key]))
            return len(keys) / seconds

        return run

    with (
        _zarr_of(fixture, results, values) as path,
        fixture.blocking_context(cache_bytes=cache_bytes) as ctx,
        ctx.array(path) as data,
    ):
        peers = [_open_by_peer(path), _open_by_peer(path, cache_bytes)]
        for at_once in (1, BOXES_AT_ONCE):
            ways = [trial(functools.partial(_start_read, each), at_once) for each in peers]
            ours = trial(functools.partial(data.fetch, wait=False), at_once)
            trials = {"gpuio": ours, "TensorStore": await fixture.fastest(ways)}
            rates = await fixture.median_rates(trials)
            _compare(results, rates, "TensorStore", "k/s", 1, f"{at_once} at once: ")


async def whole_hdf5(fixture: BenchFixture, results: RowResults) -> None:
    """Read all of a warm gzip data set of HDF5 to the GPU, beside h5py.

    It has the values and the chunks of `zarr-read`, up to 512 MiB, at gzip's level 4. h5py reads
    it into pinned memory, and one copy takes that to the GPU. gpuio decodes with `isal` if that is
    installed, as it is with the extra `chunked`.
    """
    values = _field(min(fixture.size, MAX_HDF5_BYTES))
    h5py, host = importlib.import_module("h5py"), _host_buffer(fixture, values)
    out = fixture.xp.empty_like(expected := fixture.xp.asarray(values))
    host, path = host if fixture.settings.gpu else out, str(fixture.settings.folder / "field.h5")

    def by_peer() -> None:
        file["field"].read_direct(host)
        _upload(fixture, host, out)

    _write_hdf5(h5py, path, values)
    try:
        _note_ratio(results, values, os.path.getsize(path))
        with h5py.File(path) as file, fixture.blocking_context() as ctx, ctx.array(path) as data:
            trial = functools.partial(_whole_trial, fixture, out, expected)
            ours = trial(lambda: data.fetch(..., out, cache=False))
            rates = await fixture.median_rates({"gpuio": ours, "h5py": trial(by_peer)})
    finally:
        delete_and_sync(path)
    _compare(results, rates, "h5py", "GB/s", 8)


def _field(nbytes: int) -> Any:
    """Return waves with noise, rounded as measurements are. No two chunks are equal."""
    wave = np.sin(np.arange(SIDE, dtype=np.float32) / 50)
    noise = np.random.default_rng(0).standard_normal((SIDE, SIDE), np.float32)
    plane = np.round((280 + 20 * np.outer(wave, wave) + noise) * 64) / 64
    count = nbytes // plane.nbytes
    return plane + np.arange(count, dtype=np.float32)[:, None, None] / 16


@contextlib.contextmanager
def _zarr_of(fixture: BenchFixture, results: RowResults, values: Any) -> Iterator[Path]:
    path = fixture.settings.folder / "field.zarr"
    zstd = {"name": "zstd", "configuration": {"level": 3}}
    sharding = {"chunk_shape": CHUNK, "codecs": ["bytes", zstd]}
    metadata = {
        "shape": values.shape,
        "data_type": "float32",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": SHARD}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }
    spec = {**_spec_of(path), "metadata": metadata}
    try:
        importlib.import_module("tensorstore").open(spec, create=True).result().write(
            values
        ).result()
        _note_ratio(results, values, sum(each.stat().st_size for each in path.glob("c/*/*/*")))
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def _spec_of(path: Path) -> dict[str, Any]:
    return {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}


def _open_by_peer(path: Path, cache_bytes: int = 0) -> Any:
    """Open the array with TensorStore, which is told not to check the files for changes."""
    context = {"cache_pool": {"total_bytes_limit": cache_bytes}}
    spec = {**_spec_of(path), "context": context, "recheck_cached_data": False}
    return importlib.import_module("tensorstore").open(spec).result()


def _start_read(stored: Any, key: Any) -> Any:
    return stored[key].read()


def _write_hdf5(h5py: Any, path: str, values: Any) -> None:
    """Write the file as h5py would, but compress on every core."""

    def compress(corner: tuple[int, ...]) -> bytes:
        return zlib.compress(values[tuple(map(slice, corner, np.add(corner, CHUNK)))].tobytes(), 4)

    corners = list(itertools.product(*map(range, (0, 0, 0), values.shape, CHUNK)))
    with (
        h5py.File(path, "w") as file,
        concurrent.futures.ThreadPoolExecutor(usable_cores()) as pool,
    ):
        field = file.create_dataset("field", values.shape, "f4", chunks=CHUNK, compression="gzip")
        for corner, data in zip(corners, pool.map(compress, corners), strict=True):
            field.id.write_direct_chunk(corner, data)
    with open(path, "rb") as written:
        os.fsync(written.fileno())


def _host_buffer(fixture: BenchFixture, values: Any) -> Any:
    """Return pinned memory for a peer's result, if there is a GPU."""
    if not fixture.settings.gpu:
        return None
    return importlib.import_module("cupyx").empty_pinned(values.shape, values.dtype)


def _upload(fixture: BenchFixture, host: Any, out: Any, even_on_host: bool = False) -> None:
    if fixture.settings.gpu:
        out.set(host)
        fixture.synchronize()
    elif even_on_host:
        out[...] = host


def _whole_trial(fixture: BenchFixture, out: Any, expected: Any, read: Callable[[], Any]) -> Trial:
    async def trial() -> float:
        fixture.clear(out)
        seconds = await timed(read)
        _verify(out, expected)
        return float(out.nbytes / seconds)

    return trial


def _verify(got: Any, expected: Any) -> None:
    if got.shape != expected.shape or not (got == expected).all():
        raise WrongBytesError("the values that arrived are not the array's")


def _note_ratio(results: RowResults, values: Any, stored_bytes: int) -> None:
    results.add("the array's size over its files'", values.nbytes / stored_bytes, "x")


def _compare(
    results: RowResults, rates: dict[str, float], peer: str, unit: str, bar: float, label: str = ""
) -> None:
    for name, rate in rates.items():
        results.add(label + name, rate, unit)
    results.add(f"{label}gpuio / {peer}", rates["gpuio"] / rates[peer], "x", at_least=bar)
