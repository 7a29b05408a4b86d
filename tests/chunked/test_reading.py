"""Keys, views, loads, the cache and faults. These need none of the formats' libraries."""

import asyncio
import concurrent.futures
import errno
import gzip
import io
import json
import os
import pickle
import shutil
import threading
import time
import traceback
import types
import zlib

import numpy as np
import pytest

import gpuio
from gpuio._base.timestamps import USUAL_TICK_S
from gpuio.chunked import _assembly, _decoders, _files, _reader, _resources, _staging, _tiles
from gpuio.chunked._native import BufferPool, HostBuffer
from gpuio.formats import chunk_codecs
from gpuio.transports.local._observer import LocalObserver
from tests import gpu
from tests.chunked.writing import (
    assert_same,
    check_keys,
    counting,
    random_shapes,
    write_zarr,
    zarr_files,
)
from tests.support import run_python
from tests.transports.objects.conftest import (  # noqa: F401
    hub,
    plain_network,
    quick_retries,
)

VALUES = counting(40, 30)


@pytest.fixture
def folder(tmp_path):
    return write_zarr(tmp_path / "a.zarr", VALUES, (10, 10))


@pytest.fixture
def ctx():
    with gpuio.Context(device="cpu") as ctx:
        yield ctx


def put(sim, values=VALUES, chunks=(10, 10), **options):
    for name, data in zarr_files(values, chunks, **options).items():
        sim.put(f"/data/a/{name}", data)
    return "/data/a"


def test_random_keys_give_what_numpy_gives(side, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    with side.context() as ctx:
        for number in range(24):
            monkeypatch.setattr(_reader, "MIN_TILE_BYTES", int(random.choice([0, 1 << 18])))
            monkeypatch.setattr(_tiles, "MAX_QUICK_POINTS", int(random.choice([1, 2048])))
            monkeypatch.setattr(_staging, "RUNS_PER_COPY", int(random.choice([50, 1 << 15])))
            shape, chunks = random_shapes(random)
            values = counting(*shape, dtype=random.choice(["u1", ">i2", "<f4", ">c16"]))
            folder = write_zarr(
                tmp_path / str(number), values, chunks, order=random.choice([*"CF"])
            )
            with ctx.array(folder, check_changes=False) as data:
                assert (data.shape, data.chunks) == (shape, chunks)
                check_keys(data, values, random, side.get)


@pytest.mark.parametrize("dtype", [">u2", ">f4", ">i8", ">c8", ">c16", ">U3", ">M8[s]", ">g", "S3"])
def test_each_kind_of_element_gets_the_host_s_byte_order(ctx, tmp_path, dtype):
    values = counting(5, 6, dtype=dtype)
    got = ctx.load(write_zarr(tmp_path / "a", values, (2, 6), compress=False))
    assert got.dtype.isnative and got.tolist() == values.astype(got.dtype).tolist()


def test_large_tiles_reach_their_places(side, tmp_path):
    values = counting(1100, 1500)
    folder = write_zarr(tmp_path / "a", values, (512, 256), compress=False)
    rows = np.random.default_rng(0).integers(0, 1100, 3000)
    with side.context() as ctx, ctx.array(folder) as data:
        assert_same(side.get(data.fetch(..., cache=False)), values)
        assert_same(side.get(data[rows, 3:1400]), values[rows, 3:1400])


@pytest.mark.parametrize("long_run", [1, 1 << 14])
def test_views_cross_chunks(ctx, tmp_path, monkeypatch, long_run):
    monkeypatch.setattr(_tiles, "MIN_LONG_RUN_ITEMS", long_run)
    values, random = counting(6, 10, 7), np.random.default_rng(1)
    with ctx.array(write_zarr(tmp_path / "a", values, (4, 3, 5)), check_changes=False) as data:
        for shape in [(420,), (21, 20), (2, 3, 70)]:
            check_keys(data.reshape(*shape), values.reshape(shape), random, count=12)
        windows = np.lib.stride_tricks.sliding_window_view(values.reshape(-1), 33)[::9]
        check_keys(data.reshape(-1).windows(33, 9), windows, random)


def test_a_load_takes_its_usual_keywords(side, folder):
    with side.context() as ctx:
        assert_same(side.get(ctx.load(folder)), VALUES)
        for key in (np.s_[5:25], np.s_[::-3, 4:28], np.s_[:, 7]):
            assert_same(side.get(ctx.load(folder, slices=key)), VALUES[key])
        assert ctx.inspect(folder).tensors["arr_0"].shape == VALUES.shape
        wider = np.zeros(VALUES.shape, np.float64, order="F")
        ctx.load(folder, into=wider, cast=True)
        assert (wider == VALUES).all()
    assert not _resources._of_context


def test_a_missing_chunk_is_the_fill_value(ctx, tmp_path):
    folder = write_zarr(
        tmp_path / "a", values := counting(4, 4, dtype=">f4"), (2, 2), fill_value="NaN"
    )
    (folder / "1.0").unlink()
    values[2:, :2] = np.nan
    with ctx.array(folder) as data:
        assert_same(data[:], values)


@pytest.mark.parametrize(
    ("dtype", "given", "expected"),
    [
        ("<i8", str(2**53 + 1), 2**53 + 1),
        (">M8[s]", None, "NaT"),
        ("<U2", 0, ""),
        ("S3", "YWI=", b"ab"),
    ],
)
def test_a_fill_value_has_many_spellings(ctx, tmp_path, dtype, given, expected):
    folder = write_zarr(tmp_path / "a", np.zeros(2, dtype), (2,), fill_value=given)
    (folder / "0").unlink()
    assert_same(ctx.load(folder), np.array([expected] * 2, dtype))


def test_many_members_of_gzip_cost_in_proportion():
    given = []

    class Inflater:
        def __init__(self, bits):
            self.inner = zlib.decompressobj(bits)

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def decompress(self, data, limit):
            given.append(len(data))
            return self.inner.decompress(data, limit)

    content = np.random.default_rng(0).bytes(3 << 20)
    stored = gzip.compress(b"") * 2000 + gzip.compress(content, 0)
    module, out = types.SimpleNamespace(decompressobj=Inflater), np.empty(len(content), np.uint8)
    chunk_codecs._inflate(module, True, np.frombuffer(stored, np.uint8), out, True)
    assert out.tobytes() == content and sum(given) < 2 * len(stored)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-5],
        lambda data: b"",
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: zlib.compress(bytes(396)),
        lambda data: zlib.compress(bytes(1 << 20)),
        lambda data: data + bytes(1 << 16),
    ],
)
def test_a_damaged_chunk_is_named_and_the_others_still_read(ctx, folder, damage):
    (folder / "2.1").write_bytes(damage((folder / "2.1").read_bytes()))
    with ctx.array(folder) as data:
        with pytest.raises(gpuio.FormatError, match=r"a.zarr/2.1: the chunk \(2, 1\) is damaged"):
            data[:]
        assert_same(data[:20], VALUES[:20])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"compressor": {"id": "pickle"}}, "encoded with 'pickle'"),
        ({"dtype": "|O"}, "type object"),
        ({"chunks": [0, 10]}, "do not fit"),
        ({"chunks": [1 << 20, 1 << 20]}, "larger than 4 GiB"),
        ({"shape": [1 << 40, 1 << 40]}, "too large"),
        ({"shape": "40"}, "no shape"),
        ({"fill_value": "many"}, "damaged"),
        ({"fill_value": 1.5}, "no integer"),
        ({"filters": [{"id": "shuffle"}] * 40}, "41 codecs"),
        ({"filters": [{"id": "zlib"}] * 30}, "times as large"),
        ({"zarr_format": 4}, "zarr 4"),
    ],
)
def test_bad_metadata_is_refused_at_the_opening(ctx, folder, change, words):
    (folder / ".zarray").write_text(
        json.dumps(json.loads((folder / ".zarray").read_text()) | change)
    )
    with pytest.raises(gpuio.FormatError, match=words):
        ctx.array(folder)
    assert not _resources._of_context


def test_what_cannot_be_done_says_so(ctx, folder, tmp_path):
    with pytest.raises(io.UnsupportedOperation, match="only reads"):
        ctx.array(folder, mode="r+")
    with pytest.raises(gpuio.FormatError, match="leave out name="):
        ctx.array(folder, name="x")
    with pytest.raises(gpuio.FormatError, match="not what was asked for"):
        ctx.array(folder, dtype="f4")
    with pytest.raises(IsADirectoryError):
        ctx.array(tmp_path)
    with pytest.raises(FileNotFoundError):
        ctx.array(tmp_path / "missing.zarr")
    with ctx.array(folder) as data, pytest.raises(io.UnsupportedOperation):
        data[0] = 1


def test_a_fetch_sees_every_earlier_change(ctx, folder):
    with ctx.array(folder) as data:
        for number in range(1, 6):
            time.sleep(0.03 * (number % 2))  # Only every other version is old enough to be cached.
            data[:]
            write_zarr(folder, VALUES + number, (10, 10 + number // 3), compress=False)
            assert_same(data[:], VALUES + number)
        write_zarr(folder, VALUES[:20], (10, 10))
        with pytest.raises(gpuio.FormatError, match="now holds the shape"):
            data[:]
        shutil.rmtree(folder)
        with pytest.raises(OSError, match="removed") as raised:
            data[:]
        assert raised.value.errno == errno.ESTALE


def test_without_checks_a_change_shows_after_invalidate(ctx, folder):
    with ctx.array(folder, check_changes=False) as data:
        data[:]
        write_zarr(folder, -VALUES, (10, 10))
        assert_same(data[:], VALUES)
        data.invalidate()
        assert_same(data[:], -VALUES)


def test_a_removed_array_is_not_all_fill_values(ctx, folder):
    with ctx.array(folder, check_changes=False) as data:
        shutil.rmtree(folder)
        for _ in range(2):
            with pytest.raises(OSError, match="removed"):
                data[:]


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("link", ["1", "1/2"])
def test_a_broken_symlink_is_not_an_unwritten_chunk(ctx, tmp_path, request, is_remote, link):
    (folder := tmp_path / "a").mkdir()
    document = json.loads(zarr_files(VALUES, (10, 10))[".zarray"]) | {"dimension_separator": "/"}
    (folder / ".zarray").write_text(json.dumps(document))
    (folder / link).parent.mkdir(exist_ok=True)
    (folder / link).symlink_to("not-fetched")
    with ctx.array(f"{request.getfixturevalue('remote')}/a" if is_remote else folder) as data:
        assert not data[20:].any()
        with pytest.raises(FileNotFoundError, match="broken symlink"):
            data[:]


@pytest.fixture
def in_page_cache(ctx, folder, monkeypatch):
    """Give an array whose chunks the decoding threads can read by themselves."""
    opens, opened = [], _files.StoreFiles.opened
    monkeypatch.setattr(_files.StoreFiles, "opened", lambda *a: opens.append(1) or opened(*a))
    with ctx.array(folder, check_changes=False) as data:
        for _ in range(100):  # The kernel may refuse a lookup without a wait at any time.
            opens.clear()
            data.fetch(..., cache=False)
            if not opens:
                break
        else:
            assert not reads_within_the_call(ctx, folder / "0.0")
            pytest.skip("this file system cannot be read without a wait")
        yield data


def reads_within_the_call(ctx, path):
    before = ctx.stats()["cache"]["hits"]
    for _ in range(20):
        ctx.read(path, np.empty(1, np.uint8))
    return ctx.stats()["cache"]["hits"] == before + 20


def test_chunks_from_the_page_cache_are_counted_and_have_a_route(ctx, folder, in_page_cache):
    before = ctx.stats()["bytes"]
    fetch = in_page_cache.fetch(np.s_[:10, 5:15], wait=False)
    assert_same(fetch.result(), VALUES[:10, 5:15])
    assert fetch.route.path == "page-cache"
    stored_bytes = sum((folder / name).stat().st_size for name in ("0.0", "0.1"))
    assert ctx.stats()["bytes"] - before == stored_bytes


@pytest.mark.parametrize("event", ["rewritten", "replaced", "removed", "evicted"])
def test_a_chunk_may_go_between_its_lookup_and_its_read(folder, in_page_cache, monkeypatch, event):
    path, expected, add = folder / "1.1", VALUES.copy(), _decoders.DecoderThreads.add
    expected[10:20, 10:20] *= {"removed": 0, "evicted": 1}.get(event, -1)
    new = zlib.compress(expected[10:20, 10:20].tobytes(), 0)
    assert event == "evicted" or len(new) != path.stat().st_size  # The time may stay the same.

    def add_after_the_event(threads, job):
        monkeypatch.setattr(_decoders.DecoderThreads, "add", add)
        places.append(job._contents[job._indices.index((1, 1))][0])
        if event in ("replaced", "removed"):
            path.unlink()
        if event == "evicted":
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        elif event != "removed":
            path.write_bytes(new)
        add(threads, job)

    places = []
    monkeypatch.setattr(_decoders.DecoderThreads, "add", add_after_the_event)
    got = in_page_cache[:]
    if isinstance(places[0], HostBuffer):
        pytest.skip("the kernel has refused the lookup, so the chunk was read before the event")
    assert_same(got, expected)
    assert_same(in_page_cache[:], expected)  # This is what the first fetch has cached.


def test_a_long_write_is_not_cached_half_done(ctx, tmp_path, monkeypatch):
    """A write sets the timestamps only as it begins, as stores to a dirty page of a mapping do."""
    folder = write_zarr(tmp_path / "a", VALUES, VALUES.shape, compress=False)
    chunk = np.memmap(folder / "0.0", VALUES.dtype, "r+", shape=VALUES.shape)
    chunk[:, :15] = -VALUES[:, :15]

    def finish_the_write(*_):
        chunk[:] = -VALUES

    with ctx.array(folder) as data:
        monkeypatch.setattr(LocalObserver, "_take_inode_lock", finish_the_write)
        time.sleep(2 * USUAL_TICK_S)
        data[:]
        finish_the_write()
        assert_same(data[:], -VALUES)


def test_an_own_write_is_seen_without_checks_even_if_it_sets_no_timestamp(ctx, folder, monkeypatch):
    async def same_stamp(file):
        return (await take_stamp(file))[:2]

    take_stamp, path = _files.StoreFile.take_stamp, folder / "0.0"
    write_zarr(folder, VALUES, (10, 10), compress=False)
    monkeypatch.setattr(_files.StoreFile, "take_stamp", same_stamp)
    monkeypatch.setattr(_files.StoreFiles, "try_find", lambda *_: None)
    monkeypatch.setattr(_files, "_seconds_to_settle", lambda *_: 1e6)
    with ctx.array(folder, check_changes=False) as data:
        assert data[0, 0] == 1
        ctx.write(path, np.array([7], VALUES.dtype), offset=0)
        assert data[0, 0] == 7


def test_a_thread_needs_no_gil_to_take_a_tile(tmp_path):
    program = """
        import sys
        import numpy as np
        import gpuio
        from gpuio.chunked import _decoders

        _decoders.LINGER_S = 1000
        with gpuio.open(sys.argv[1], device="cpu", check_changes=False) as data:
            data[:]
            sys.setswitchinterval(1000)
            while True:  # A thread that is still on its way to the queue does need the GIL.
                out = bytearray(data.nbytes)
                fetch = data.fetch(..., out, wait=False)
                has_arrived = any(out[-4] for _ in range(1 << 20))
                fetch.result()
                if has_arrived:
                    break
            print(out == np.ones(data.shape, data.dtype).tobytes())
    """
    folder = write_zarr(tmp_path / "a", np.ones(1 << 16, "<i4"), (1 << 16,))
    assert run_python(program, folder).split() == ["True"]


@pytest.mark.parametrize("step", ["decode", "reserve", "upload"])
def test_a_failure_on_a_thread_fails_only_its_fetch(on_gpu, tmp_path, monkeypatch, step):
    def fail(*_):
        raise MemoryError(step)

    values = counting(300, 300)
    with on_gpu.context() as ctx, ctx.array(write_zarr(tmp_path / "a", values, (150, 300))) as data:
        with monkeypatch.context() as patch, pytest.raises(MemoryError, match=step):
            kind = chunk_codecs.CodecChain if step == "decode" else _staging.TileStaging
            patch.setattr(kind, step, fail)
            data[:]
        assert_same(on_gpu.get(data[:]), values)


def test_a_decoder_s_failure_holds_no_view_of_its_thread_s_memory(ctx, folder, monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(chunk_codecs.CodecChain, "decode", fail)
    with ctx.array(folder) as data, pytest.raises(MemoryError) as raised:
        data[0]
    frames = [frame for frame, _ in traceback.walk_tb(raised.tb)]
    frames = frames[[frame.f_code for frame in frames].index(_assembly.TileJob.decode.__code__) :]
    held = {type(value) for frame in frames for value in frame.f_locals.values()}
    assert not held & {memoryview, np.ndarray}


def test_a_finished_fetch_holds_no_export_of_its_buffer(ctx, folder, monkeypatch):
    """The thread that has reported a tile may be slow to drop it."""
    tiles, add = [], _decoders.DecoderThreads.add
    monkeypatch.setattr(_decoders.DecoderThreads, "add", lambda *a: tiles.append(a) or add(*a))
    with ctx.array(folder) as data:
        data.fetch(..., out := bytearray(VALUES.nbytes))
        assert tiles and out == VALUES.tobytes()
        out.clear()


def test_numpy_s_integers_may_shape_a_view(side, folder):
    start, length, step = np.array([3, 30, 60])
    with side.context() as ctx, ctx.array(folder) as data:
        assert_same(side.get(data[start:length:start]), VALUES[3:30:3])
        assert_same(side.get(data.reshape(length + 10, length)[start]), VALUES[3])
        assert_same(side.get(data.reshape(-1).windows(length, step)[start:]), VALUES[6::2])


def test_threads_share_a_tile(side, tmp_path, monkeypatch):
    """Each of the first two chunks is decoded only once another thread has the other."""
    monkeypatch.setattr("gpuio._base.options.usable_cores", lambda: 2)
    monkeypatch.setattr(_decoders, "MIN_SHARE_BYTES", 1)
    # A thread that missed the page cache would leave the other alone at the barrier.
    monkeypatch.setattr(_files.StoreFiles, "try_find", lambda *_: None)
    both, decode = threading.Barrier(2, timeout=60), chunk_codecs.CodecChain.decode

    def decode_together(*arguments):
        both.wait()
        return decode(*arguments)

    monkeypatch.setattr(chunk_codecs.CodecChain, "decode", decode_together)
    with side.context() as ctx, ctx.array(write_zarr(tmp_path / "a", VALUES, (40, 16))) as data:
        assert_same(side.get(data[:]), VALUES)


class HeldDecoder:
    """Holds the first chunk that is decoded, and counts them all."""

    def __init__(self, monkeypatch):
        self.began, self.go_on, self.count = threading.Event(), threading.Event(), 0
        decode = chunk_codecs.CodecChain.decode

        def held(*arguments):
            self.count += 1
            if not self.began.is_set():
                self.began.set()
                assert self.go_on.wait(60)
            return decode(*arguments)

        monkeypatch.setattr(chunk_codecs.CodecChain, "decode", held)


def test_a_cancel_waits_for_the_chunk_in_hand_and_drops_the_rest(folder, monkeypatch):
    held, out = HeldDecoder(monkeypatch), np.zeros_like(VALUES)
    stopped, stop = threading.Event(), _assembly.TileJob.stop
    monkeypatch.setattr(_assembly.TileJob, "stop", lambda job: stop(job) or stopped.set())
    with gpuio.Context(device="cpu", threads=1) as ctx, ctx.array(folder) as data:
        fetch = data.fetch(..., out, wait=False)
        assert held.began.wait(60)
        fetch.cancel()
        assert stopped.wait(60) and not fetch.done()
        held.go_on.set()
        with pytest.raises(concurrent.futures.CancelledError):
            fetch.result()
        assert held.count == 1 and not out[10:].any()
        assert_same(data[:], VALUES)  # No chunk that was left out has reached the cache.


def test_an_urgent_fetch_does_not_wait_for_a_busy_decoder(folder, monkeypatch):
    held = HeldDecoder(monkeypatch)
    with (
        gpuio.Context(device="cpu", threads=1) as ctx,
        ctx.array(folder, check_changes=False) as data,
    ):
        slow = data.fetch(0, wait=False)
        assert held.began.wait(60)
        queued = data.fetch(39, wait=False)
        assert_same(data.fetch(38, priority="urgent"), VALUES[38])  # It shares the queued chunks.
        assert_same(queued.result(), VALUES[39])
        held.go_on.set()
        assert_same(slow.result(), VALUES[0])


def test_a_forked_child_reads_while_its_parent_is_decoding(folder):
    program = """
        import os, sys, threading
        import gpuio
        from gpuio.formats.chunk_codecs import CodecChain

        began, go_on, decode = threading.Event(), threading.Event(), CodecChain.decode

        def held(*arguments):
            began.set()
            go_on.wait()
            return decode(*arguments)

        CodecChain.decode = held
        with gpuio.open(sys.argv[1], device="cpu") as data:
            fetch = data.fetch(..., wait=False)
            began.wait()
            if not (child := os.fork()):
                CodecChain.decode = decode
                print(data[:].sum(), flush=True)
                data.close()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            go_on.set()
            print(fetch.result().sum())
    """
    assert run_python(program, folder).split() == [str(VALUES.sum())] * 2


def test_a_pool_reuses_its_buffers_and_keeps_to_its_size():
    pool = BufferPool(2 << 20, 100)
    address = pool.take(1 << 20).address
    view = np.frombuffer(pool.take(1 << 20), np.uint8)
    assert view.ctypes.data == address and pool.idle_bytes == 0
    others = [pool.take(nbytes << 20) for nbytes in (1, 1, 1, 3)]
    del others
    assert pool.idle_bytes == 2 << 20
    pool.close()
    view[:] = 1
    del view
    assert pool.idle_bytes == 0
    with pytest.raises(MemoryError):
        pool.take(1 << 62)


def test_a_pool_keeps_to_its_number_of_mappings():
    pool = BufferPool(1 << 20, 3)
    views = [np.frombuffer(pool.take(64 << 10), np.uint8) for _ in range(5)]
    for number in range(5):
        views[number][:] = number
    assert pool.mapping_count == 3
    assert [set(view.tolist()) for view in views] == [{0}, {1}, {2}, {3}, {4}]
    del views
    assert (pool.mapping_count, pool.idle_bytes) == (3, 3 * (64 << 10))
    pool.close()
    assert pool.mapping_count == 0


def test_the_hub_holds_a_group(ctx, hub):  # noqa: F811
    files = {f"all.zarr/a/{name}": data for name, data in zarr_files(VALUES, (20, 20)).items()}
    files["all.zarr/.zgroup"] = b'{"zarr_format": 2}'
    del files["all.zarr/a/1.1"]
    expected = VALUES.copy()
    expected[20:, 20:] = 0
    hub.push("ada/fields", files, kind="datasets")
    source = "hf://datasets/ada/fields/all.zarr"
    assert_same(ctx.load(source)["a"], expected)
    with ctx.array(source, name="a") as data:
        hub.push("ada/fields", files | {"all.zarr/a/0.0": b"damaged"}, kind="datasets")
        assert_same(data[:], expected)  # It stays on the commit that it opened.


def test_a_gpu_without_kernels_gets_its_runs_by_copies(on_gpu, folder, monkeypatch):
    monkeypatch.setattr("gpuio.device._permute.has_kernels", lambda _: False)
    monkeypatch.setattr(_reader, "MIN_TILE_BYTES", 0)
    with on_gpu.context() as ctx, ctx.array(folder) as data:
        assert_same(on_gpu.get(data[3:12, 5:]), VALUES[3:12, 5:])


def test_an_array_is_pickled_by_its_source(ctx, folder):
    with ctx.array(folder) as data, pickle.loads(pickle.dumps(data)) as copy:
        assert_same(copy[7], VALUES[7])


def test_a_server_holds_an_array(ctx, folder, remote):
    assert_same(ctx.load(f"{remote}/a.zarr"), VALUES)


@pytest.mark.parametrize("number", [errno.EIO, errno.EACCES])
async def test_an_io_error_is_never_taken_for_a_missing_chunk(sim, number):
    source = put(sim)
    async with gpuio.Context(device="cpu") as ctx, ctx.array(source) as data:
        for verb in ("open", "read"):
            sim.fail(f"{source}/1.1", number, on=verb, count=1)
            with pytest.raises(OSError) as raised:
                await data.fetch(...)
            assert (raised.value.errno, raised.value.filename) == (number, f"{source}/1.1")
        assert_same(await data.fetch(...), VALUES)


async def test_concurrent_fetches_decode_a_chunk_once(sim):
    source = put(sim)
    async with gpuio.Context(device="cpu") as ctx, ctx.array(source) as data:
        fetches = [data.fetch(row) for row in range(40)]
        fetches[0].cancel()
        assert_same(np.stack(await asyncio.gather(*fetches[1:])), VALUES[1:])
        assert ctx.stats()["cache"]["misses"] == 12


async def test_a_prefetch_fills_the_cache_which_keeps_to_its_size(sim):
    source = put(sim, values := counting(64, 4096), (4, 4096))
    async with gpuio.Context(device="cpu", cache_bytes="300KiB") as ctx, ctx.array(source) as data:
        await data.prefetch(8, 8)
        assert_same(await data.fetch(slice(8, 16)), values[8:16])
        assert ctx.stats()["cache"]["misses"] == 0
        for row in range(64):
            await data.fetch(row)
        (resources,) = _resources._of_context.values()
        assert 4 << 16 <= resources.cache.nbytes <= 300 << 10


async def test_a_deadline_stops_a_fetch_and_frees_its_budget(sim, monkeypatch):
    monkeypatch.setattr(_resources, "MIN_BUDGET_BYTES", 800)
    monkeypatch.setattr(_resources, "MAX_TILE_BYTES", 0)
    monkeypatch.setattr(_reader, "MIN_TILE_BYTES", 0)
    source = put(sim)
    async with gpuio.Context(device="cpu") as ctx, ctx.array(source) as data:
        sim.delay(f"{source}/0.0", 5.0, on="read", count=1)
        out = np.zeros_like(VALUES)
        slow = data.fetch(..., out, timeout=1)
        assert_same(await data.fetch(39, priority="urgent", timeout=0.5), VALUES[39])
        with pytest.raises(gpuio.DeadlineError):
            await slow
        assert not out[20:].any()  # The budget has held those tiles back.
        out[:] = 0
        assert_same(await data.fetch(...), VALUES)
        assert not out.any()


def test_a_fetch_fills_an_out_on_the_gpu(ctx, folder):
    out = gpu.GpuArray(np.zeros_like(VALUES))
    with ctx.array(folder) as data:
        data.fetch(..., out)
    assert_same(out.get(), VALUES)
