"""What zarr, xarray and TensorStore write is read as they read it."""

import tracemalloc
import warnings

import numpy as np
import pytest

import gpuio
from gpuio.formats import chunk_codecs
from gpuio.transports.objects import _hub
from tests.chunked.writing import assert_same, check_keys, counting, random_shapes
from tests.support import run_python
from tests.transports.objects.conftest import (  # noqa: F401
    az_server,
    bucket,
    gs_server,
    no_cloud,
    plain_network,
    proxy,
    quick_retries,
    s3_server,
)
from tests.transports.objects.proxy import status

zarr = pytest.importorskip("zarr")
numcodecs = pytest.importorskip("numcodecs")
pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore:::zarr")]
codecs = zarr.codecs

DTYPES = ["u1", "?", "<i2", ">u4", "<f2", ">f8", "<c8", "<M8[s]", "S3", "<U2"]


@pytest.fixture
def ctx():
    with gpuio.Context(device="cpu") as ctx:
        yield ctx


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def v2_options(random, chunks, dtype):
    compressors = [None, numcodecs.Zstd(), numcodecs.Blosc(), numcodecs.LZ4(), numcodecs.GZip()]
    filters = [
        None,
        [numcodecs.Shuffle(dtype.itemsize)],
        [numcodecs.CRC32()],
        [numcodecs.Adler32()],
    ]
    filters += [[numcodecs.Delta(dtype)]] * 4 * (dtype.kind == "i")
    return {
        "zarr_format": 2,
        "compressors": pick(random, *compressors),
        "filters": pick(random, *filters) if dtype.kind in "iuf" and chunks else None,
        "order": pick(random, "C", "F"),
        "chunk_key_encoding": {"name": "v2", "separator": pick(random, ".", "/")},
    }


def v3_options(random, chunks, dtype):
    zstd, crc = codecs.ZstdCodec(checksum=True), codecs.Crc32cCodec()
    chains = [[], [zstd], [codecs.BloscCodec()], [codecs.GzipCodec(), crc], [crc, zstd]]
    options = {
        "compressors": pick(random, *chains, [zstd, codecs.GzipCodec()]),
        "filters": [codecs.TransposeCodec(order=random.permutation(len(chunks)).tolist())],
        "serializer": codecs.BytesCodec(endian=pick(random, "little", "big")),
        "chunk_key_encoding": {
            "name": pick(random, "default", "v2"),
            "separator": pick(random, ".", "/"),
        },
    }
    if chunks and random.random() < 0.6:
        shape = tuple(n * int(random.integers(1, 4)) for n in chunks)
        options["shards"] = {"shape": shape, "index_location": pick(random, "start", "end")}
    return options


@pytest.mark.parametrize("options_for", [v2_options, v3_options])
def test_random_arrays_read_as_zarr_reads_them(ctx, tmp_path, options_for):
    random = np.random.default_rng(2)
    for number in range(30):
        shape, chunks = random_shapes(random)
        values = counting(*shape, dtype=DTYPES[number % len(DTYPES)])
        fill = np.nan if values.dtype.kind == "f" else values.flat[-1]
        path = tmp_path / str(number)
        with warnings.catch_warnings(action="ignore"):
            options = options_for(random, chunks, values.dtype)
            stored = zarr.create_array(
                path, shape=shape, chunks=chunks, dtype=values.dtype, fill_value=fill, **options
            )
            written = tuple(slice(random.integers(0, n // 2 + 1), None) for n in shape)
            stored[written] = values[written]
            expected = np.asarray(zarr.open_array(path)[...], values.dtype)
        with ctx.array(path, check_changes=False) as data:
            check_keys(data, expected, random, count=3)


def test_records_and_scaled_numbers(ctx, tmp_path):
    records = np.array([(1, 2.5), (3, 4.5), (5, 6.5)], [("a", ">i2"), ("b", "<f8")])
    zarr.create_array(tmp_path / "r", data=records, chunks=(2,), zarr_format=2)
    with ctx.array(tmp_path / "r") as data:
        assert_same(data[:], records)
    assert ctx.load(tmp_path / "r").tolist() == records.tolist()
    scale = numcodecs.FixedScaleOffset(10, 4, "f8", "u1")
    values = counting(9, dtype="f8") / 3 + 10
    stored = zarr.create_array(tmp_path / "s", data=values, filters=[scale], zarr_format=2)
    assert_same(ctx.load(tmp_path / "s"), stored[:])


def test_tensorstore_may_transpose_whole_shards(ctx, tmp_path):
    tensorstore = pytest.importorskip("tensorstore")
    ml_dtypes = pytest.importorskip("ml_dtypes")
    values = counting(7, 9, 11, dtype=ml_dtypes.bfloat16)
    inner = [{"name": "transpose", "configuration": {"order": [0, 2, 1]}}, "bytes", "zstd"]
    metadata = {
        "shape": values.shape,
        "data_type": "bfloat16",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [4, 6, 10]}},
        "codecs": [
            {"name": "transpose", "configuration": {"order": [2, 0, 1]}},
            {
                "name": "sharding_indexed",
                "configuration": {"chunk_shape": [5, 2, 2], "codecs": inner},
            },
        ],
    }
    spec = {"driver": "zarr3", "kvstore": f"file://{tmp_path}", "metadata": metadata}
    tensorstore.open(spec, create=True).result().write(values).result()
    with ctx.array(tmp_path) as data:
        assert data.chunks == (2, 2, 5)
        check_keys(data, values, np.random.default_rng(0))


@pytest.mark.parametrize("version", [2, 3])
def test_a_group_of_xarray_s_gives_its_arrays_by_name(ctx, tmp_path, version):
    xarray = pytest.importorskip("xarray")
    heat = counting(6, 5, dtype="f4")
    dataset = xarray.Dataset({"heat": (("t", "x"), heat, {"units": "K"})}, {"x": np.arange(5)})
    with warnings.catch_warnings(action="ignore"):
        dataset.to_zarr(tmp_path, zarr_format=version, encoding={"heat": {"chunks": (4, 2)}})
        dataset.to_zarr(tmp_path, group="run/1", zarr_format=version, mode="a")
    with ctx.array(tmp_path, name="run/1/heat") as data:
        assert_same(data[:], heat)
        assert data.attrs["units"] == "K"
    assert list(ctx.load(tmp_path)) == ["heat", "run/1/heat", "run/1/x", "x"]
    part = ctx.load(tmp_path, names=["heat"], slices={"heat": np.s_[1:5, 3]})
    assert_same(part["heat"], heat[1:5, 3])
    with pytest.raises(KeyError, match=r"no array 'run'.*run/1/x"):
        ctx.array(tmp_path, name="run")
    with pytest.raises(ValueError, match="say which array"):
        ctx.array(tmp_path)


def sharded(path, **options):
    values = np.random.default_rng(0).integers(0, 1 << 20, (256, 256), np.int32)
    zarr.create_array(path, data=values, chunks=(32, 32), shards=(128, 256), **options)
    return values


def bytes_read(ctx):
    return sum(each["normal"]["bytes"] for each in ctx.stats()["targets"].values())


def test_only_the_needed_chunks_of_a_shard_are_read(ctx, tmp_path):
    values = sharded(tmp_path, compressors=None)
    with ctx.array(tmp_path, check_changes=False) as data:
        before = bytes_read(ctx)
        assert_same(data[40:50, 60:70], values[40:50, 60:70])
    read = bytes_read(ctx) - before
    assert read == 2 * 32 * 32 * 4 + 32 * 16 + 4


@pytest.mark.parametrize(
    "compressors",
    [[codecs.ZstdCodec(checksum=True)], [codecs.Crc32cCodec()], [codecs.GzipCodec()]],
)
def test_checksums_are_verified(ctx, tmp_path, compressors):
    sharded(tmp_path, compressors=compressors)
    content = bytearray((shard := tmp_path / "c/1/0").read_bytes())
    for place, words in ((500, r"the chunk \(4, 0\)"), (-30, "the shard's index")):
        content[place] ^= 1
        shard.write_bytes(content)
        with pytest.raises(gpuio.FormatError, match=f"c/1/0: {words} is damaged"):
            ctx.load(tmp_path)


@pytest.mark.parametrize("name", ["zstd", "blosc", "lz4", "gzip"])
def test_a_chunk_of_the_wrong_size_is_refused(ctx, tmp_path, name):
    codec, values = numcodecs.get_codec({"id": name}), counting(1000)
    zarr.create_array(tmp_path, data=values, chunks=(1000,), compressors=codec, zarr_format=2)
    good = bytes(codec.encode(values))
    twice = bytes(codec.encode(values[1:])) * 2
    for content in (
        twice,
        codec.encode(values[1:]),
        codec.encode(counting(1001)),
        good[:-9],
        good[:3],
    ):
        (tmp_path / "0").write_bytes(content)
        with pytest.raises(gpuio.FormatError, match=r"chunk \(0,\) is damaged"):
            ctx.load(tmp_path)


@pytest.mark.parametrize("is_native", [True, False])
def test_zstd_needs_python_only_if_its_function_is_hidden(ctx, tmp_path, monkeypatch, is_native):
    values, calls, decode = sharded(tmp_path), [], chunk_codecs._decode_zstd
    monkeypatch.setattr(chunk_codecs, "_decode_zstd", lambda *a: calls.append(1) or decode(*a))
    if not is_native:
        monkeypatch.setattr(chunk_codecs, "_c_functions", lambda *_: b"")
    assert_same(ctx.load(tmp_path), values)
    assert len(calls) == (0 if is_native else 64)


def test_zstd_is_taken_from_its_backport_if_that_is_installed():
    backport = pytest.importorskip("backports.zstd._zstd")
    table = chunk_codecs._c_functions(backport, chunk_codecs._ZSTD_FUNCTIONS)
    assert table and chunk_codecs.codec_named("zstd", {}).native_decoder == table


def test_a_zstd_frame_need_not_give_its_size(ctx, tmp_path):
    values = counting(10, dtype="u1")
    zarr.create_array(tmp_path, data=values, chunks=(10,))

    def store(content):
        header = b"\x28\xb5\x2f\xfd\0\0" + (len(content) << 3 | 1).to_bytes(3, "little")
        (tmp_path / "c/0").write_bytes(header + content)

    store(values.tobytes())
    assert_same(ctx.load(tmp_path), values)
    for count in (9, 11):
        store(bytes(count))
        with pytest.raises(gpuio.FormatError, match="damaged"):
            ctx.load(tmp_path)


def test_a_frame_that_zstd_skips_hides_no_short_chunk(ctx, tmp_path):
    zarr.create_array(tmp_path, data=(values := counting(10, dtype="u1")), chunks=(10,))
    skipped, encode = b"\x50\x2a\x4d\x18\0\0\0\0", numcodecs.Zstd().encode
    (tmp_path / "c/0").write_bytes(skipped + encode(values))
    assert_same(ctx.load(tmp_path), values)
    (tmp_path / "c/0").write_bytes(skipped + encode(values[:3]))
    with pytest.raises(gpuio.FormatError, match="decodes to 3 bytes"):
        ctx.load(tmp_path)


def test_an_outer_zstd_frame_without_a_size_takes_little_memory(ctx, tmp_path):
    chain, values = [codecs.GzipCodec(), codecs.ZstdCodec()], counting(10, dtype="u1")
    zarr.create_array(tmp_path, data=values, chunks=(10,), compressors=chain)
    header, inner = b"\x28\xb5\x2f\xfd\0\x38", numcodecs.GZip().encode(values)
    (tmp_path / "c/0").write_bytes(header + (len(inner) << 3 | 1).to_bytes(3, "little") + inner)
    assert_same(ctx.load(tmp_path), values)
    run = (128 << 13 | 2).to_bytes(3, "little") + b"x"  # This block is 128 KiB of one byte.
    (tmp_path / "c/0").write_bytes(header + run * 800 + b"\1\0\0")
    tracemalloc.start()
    try:
        with pytest.raises(gpuio.FormatError, match="damaged"):
            ctx.load(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_text_of_any_length_is_refused_by_name(ctx, tmp_path):
    zarr.create_array(tmp_path, shape=(3,), dtype=str)
    with pytest.raises(gpuio.FormatError, match="data type 'string'"):
        ctx.array(tmp_path)


def group_files(path):
    """Write a group, of whose array one shard is missing. Return the array and the files."""
    zarr.create_group(path)
    values = sharded(path, name="inner/a")
    (path / "inner/a/c/0/0").unlink()
    values[:128] = 0
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(path)
    files = [each for each in path.rglob("*") if each.is_file()]
    return values, {str(each.relative_to(path)): each.read_bytes() for each in files}


def test_a_web_server_s_errors_are_not_missing_chunks(ctx, tmp_path, proxy):  # noqa: F811
    values, files = group_files(tmp_path)
    for name, content in files.items():
        url = proxy.put(f"/group.zarr/{name}", content).removesuffix(f"/{name}")
    assert_same(ctx.load(url)["inner/a"], values)
    assert_same(ctx.load(f"{url}/inner/a"), values)
    with ctx.array(f"{url}/inner/a") as data:
        proxy.inject(status(403), times=100, when=lambda seen: "/c/1/" in seen.target)
        with pytest.raises(PermissionError):
            data[:]
        proxy.heal()
        assert_same(data[:], values)


@pytest.mark.objects
def test_a_bucket_holds_a_group(tmp_path, bucket):  # noqa: F811
    values, files = group_files(tmp_path / "group")
    for name, content in files.items():
        bucket.put(f"group/{name}", content)
    with gpuio.Context(device="cpu", **bucket.options_with()) as ctx:
        assert_same(ctx.load(bucket.uri("group"))["inner/a"], values)
        with ctx.array(bucket.uri("group")) as data:
            check_keys(data, values, np.random.default_rng(0))


def test_the_climate_example_agrees_with_zarr():
    said = run_python("import runpy; runpy.run_path('examples/climate.py', run_name='__main__')")
    assert "5 x the cache" in said and said.endswith("those of zarr and NumPy.")


def test_a_chunk_that_the_hub_s_cache_lacks_is_not_unwritten(ctx, tmp_path, monkeypatch):
    sharded(tmp_path)
    with ctx.array(tmp_path, check_changes=False) as data:
        transport = ctx._dispatcher.resolve(tmp_path)[1]

        def offline(target, source, mode, size, open_file=transport.open):
            if "/c/" in source.path:
                raise _hub._offline_error()
            return open_file(target, source, mode, size)

        monkeypatch.setattr(transport, "open", offline)
        with pytest.raises(FileNotFoundError, match="HF_HUB_OFFLINE"):
            data[:]
