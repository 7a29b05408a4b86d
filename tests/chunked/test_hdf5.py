"""What h5py, netCDF4 and xarray write is read as h5py reads it."""

import asyncio
import ctypes
import errno
import zlib

import numpy as np
import pytest

import gpuio
from gpuio.chunked import _hdf5, _pausing_file, _reader
from gpuio.formats import hdf5
from tests.chunked.writing import assert_same, check_keys, counting, random_shapes
from tests.transports.objects.conftest import hub, plain_network, proxy, quick_retries  # noqa: F401

h5py = pytest.importorskip("h5py")
pytestmark = pytest.mark.frameworks

VALUES = counting(40, 300)
DTYPES = ["u1", "?", "<i2", ">u4", "<f2", ">f8", "<c8", "S3", [("a", "u1"), ("b", ">f4")]]


@pytest.fixture
def ctx():
    with gpuio.Context(device="cpu") as ctx:
        yield ctx


def write(path, values=VALUES, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("group/a", data=values, **options)
    return path


def test_random_data_sets_read_as_h5py_reads_them(ctx, tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5, "BLOCK_BYTES", 100)
    random = np.random.default_rng(3)
    for number in range(45):
        shape, chunks = random_shapes(random)
        values, options = counting(*shape, dtype=DTYPES[number % len(DTYPES)]), {}
        if shape and number % 4:
            options = {name: random.random() < 0.6 for name in ("shuffle", "fletcher32")}
            options |= {"chunks": chunks, "maxshape": (None,) * len(shape)}
            options["compression"] = "gzip" if random.random() < 0.7 else None
        if values.dtype.kind in "iuf":
            options["fillvalue"] = 7
        path, block = tmp_path / str(number), int(random.choice([0, 512, 8192]))
        with h5py.File(
            path, "w", userblock_size=block, libver=(None, "latest")[number % 2]
        ) as file:
            stored = file.create_dataset("g/a", shape, values.dtype, **options)
            written = tuple(slice(random.integers(0, n // 2 + 1), None) for n in shape)
            if number % 8:
                stored[written] = values[written]
        with h5py.File(path) as file, ctx.array(path, name="g/a", check_changes=False) as data:
            assert data.chunks == file["g/a"].chunks
            check_keys(data, file["g/a"][...], random, count=3)


@pytest.mark.parametrize("options", [{}, {"chunks": (16, 128), "compression": "gzip"}])
def test_a_data_set_reaches_either_side(side, tmp_path, options):
    path = write(tmp_path / "a.h5", **options)
    with side.context() as ctx, ctx.array(path) as data:
        check_keys(data, VALUES, np.random.default_rng(0), side.get)
        assert_same(side.get(data[[30, 2, 2]]), VALUES[[30, 2, 2]])
        assert_same(side.get(ctx.load(path)["group/a"]), VALUES)


@pytest.mark.parametrize("version", ["earliest", "v110", "latest"])
def test_any_axis_may_be_unlimited(ctx, tmp_path, version):
    random = np.random.default_rng(4)
    with h5py.File(path := tmp_path / "a.h5", "w", libver=version, userblock_size=512) as file:
        for number in range(40):
            shape, chunks = random_shapes(random, min_axes=2)
            limits = [
                max(n, step) + int(random.choice([0, 9]))
                for n, step in zip(shape, chunks, strict=True)
            ]
            limits[random.integers(len(shape))] = None
            stored = file.create_dataset(
                str(number), shape, "i4", chunks=chunks, maxshape=tuple(limits), fillvalue=-1
            )
            written = tuple(slice(*sorted(random.integers(0, n + 1, 2))) for n in shape)
            written = written if number % 2 else ...
            stored[written] = counting(*shape)[written]
            if number % 5 == 0:
                stored.resize([n // 2 + 1 for n in shape])
    with h5py.File(path) as file:
        for name, got in ctx.load(path).items():
            assert_same(got, file[name][...])


@pytest.mark.parametrize("skips", [0, 2])
@pytest.mark.parametrize("options", [{"shuffle": True}, {"compression": "gzip"}])
def test_the_chunks_at_the_edge_may_skip_the_filters(ctx, tmp_path, options, skips):
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_chunk((16, 100))
    settings.set_shuffle() if "shuffle" in options else settings.set_deflate(4)
    ctypes.PyDLL(h5py.h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(settings.id), skips)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        space = h5py.h5s.create_simple(VALUES.shape)
        h5py.Dataset(h5py.h5d.create(file.id, b"a", h5py.h5t.STD_I32LE, space, settings))[:] = (
            VALUES
        )
    assert_same(ctx.load(path)["a"], VALUES)


def test_a_null_byte_ends_the_text_that_a_program_in_c_wrote(ctx, tmp_path):
    (text := h5py.h5t.C_S1.copy()).set_size(6)
    record = h5py.h5t.create(h5py.h5t.COMPOUND, 14)
    record.insert(b"number", 0, h5py.h5t.STD_U16BE)
    record.insert(b"texts", 2, h5py.h5t.array_create(text, (2,)))
    texts = np.array([b"ab\0old", b"abcdef"] * 50)
    records = np.array([(1, texts[:2])] * 100, record.dtype)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for name, kind, values in ((b"texts", text, texts), (b"records", record, records)):
            stored = h5py.h5d.create(file.id, name, kind, h5py.h5s.create_simple((100,)))
            stored.write(h5py.h5s.ALL, h5py.h5s.ALL, values, kind)
    with h5py.File(path) as file:
        assert file["texts"][0] == b"ab"
        for name in file:
            with ctx.array(path, name=name) as data:
                assert_same(data[:], file[name][:])


def test_each_chunk_follows_its_own_filter_mask(ctx, tmp_path):
    values = counting(3, 100)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        stored = file.create_dataset("a", data=values, chunks=(1, 100), shuffle=True, compression=4)
        stored.id.write_direct_chunk((0, 0), values[0].tobytes(), filter_mask=0b11)
        stored.id.write_direct_chunk((1, 0), zlib.compress(values[1].tobytes()), filter_mask=0b01)
    assert_same(ctx.load(path)["a"], values)


@pytest.mark.parametrize("byte", [0, 255, 77])
def test_fletcher32_is_verified(ctx, tmp_path, byte):
    values = np.full((2, 300_001), byte, np.uint8)
    path = write(tmp_path / "a.h5", values, chunks=(1, 300_001), fletcher32=True)
    assert_same(ctx.load(path)["group/a"], values)
    with h5py.File(path) as file:
        offset = file["group/a"].id.get_chunk_info(1).byte_offset
    ctx.write(path, b"\1", offset + 1234)
    with pytest.raises(gpuio.FormatError, match=r"chunk \(1, 0\) of 'group/a' .* checksum"):
        ctx.load(path)


@pytest.mark.parametrize("name", ["Zstd", "Blosc"])
def test_the_filters_of_plug_ins(ctx, tmp_path, name):
    options = getattr(pytest.importorskip("hdf5plugin"), name)()
    values = VALUES.copy()
    values[:10] = np.random.default_rng(0).integers(-(2**31), 2**31, (10, 300))  # It cannot shrink.
    path = write(tmp_path / "a.h5", values, chunks=(10, 128), **options)
    assert_same(ctx.load(path)["group/a"], values)


def test_the_hub_holds_a_file(ctx, tmp_path, hub):  # noqa: F811
    path = write(tmp_path / "a.h5", VALUES, chunks=(10, 128), compression="gzip")
    hub.push("ada/fields", {"a.h5": path.read_bytes()})
    with ctx.array("hf://ada/fields/a.h5") as data:
        assert_same(data[5:25, 100:], VALUES[5:25, 100:])


def test_compact_data_sets_and_soft_links(ctx, tmp_path):
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_layout(h5py.h5d.COMPACT)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=VALUES[:3], dcpl=settings)
        file.create_dataset("empty", (0, 4), "f4")
        file["link"] = h5py.SoftLink("group/near")
        file["group/near"], file["group/far"] = h5py.SoftLink("./far"), h5py.SoftLink("/a")
    with ctx.array(path, name="/link") as data:
        assert_same(data[1:], VALUES[1:3])
    assert ctx.load(path)["empty"].shape == (0, 4)


def test_what_only_h5py_can_read_is_refused_by_name(ctx, tmp_path):
    write(tmp_path / "other.h5")
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["group/a"] = -VALUES
        file.create_dataset("lzf", data=np.zeros(999), compression="lzf")
        file["text"] = ["a", "bc"]
        file["outside"] = h5py.ExternalLink("other.h5", "/group")
        file["by_link"] = h5py.SoftLink("/outside/a")
        file["loop"] = h5py.SoftLink("loop")
        layout = h5py.VirtualLayout(VALUES.shape, "i4")
        layout[:] = h5py.VirtualSource("other.h5", "group/a", VALUES.shape)
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("raw", (4,), "i4", external=[("values.bin", 0, 16)])
        (narrow := h5py.h5t.STD_I16LE.copy()).set_precision(12)
        h5py.h5d.create(file.id, b"narrow", narrow, h5py.h5s.create_simple((4,)))
    for name, words in {
        "lzf": "encoded with 'lzf",
        "text": "type object",
        "outside/a": "link to the file 'other.h5'",
        "by_link": "link to the file 'other.h5'",
        "loop": "16 soft links",
        "virtual": "virtual",
        "raw": "external",
        "narrow": "only h5py",
    }.items():
        with pytest.raises(gpuio.FormatError, match=words):
            ctx.array(path, name=name)
    with pytest.raises(KeyError, match=r"no array 'group'.*group/a"):
        ctx.array(path, name="group")
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(gpuio.FormatError, match="truncated"):
        ctx.array(path, name="group/a")


def test_netcdf_gives_stored_values_and_attributes(ctx, tmp_path):
    xarray, netcdf = pytest.importorskip("xarray"), pytest.importorskip("netCDF4")
    dataset = xarray.Dataset({"heat": (("t", "x"), VALUES / 100, {"units": "K"})}, {"t": range(40)})
    packing = {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -1, "zlib": True}
    dataset.to_netcdf(path := tmp_path / "a.nc", encoding={"heat": packing}, unlimited_dims=["t"])
    with netcdf.Dataset(path) as theirs, ctx.array(path, name="heat") as data:
        theirs.set_auto_maskandscale(False)
        assert_same(data[:], theirs["heat"][:])
        assert (data.attrs["units"], data.attrs["scale_factor"]) == (b"K", 0.01)
        assert "DIMENSION_LIST" not in data.attrs
    assert sorted(ctx.load(path)) == ["heat", "t"]


@pytest.mark.parametrize("check_changes", [True, False])
def test_a_new_file_is_never_read_by_the_old_index(ctx, tmp_path, check_changes):
    path = write(tmp_path / "a.h5", chunks=(10, 100))
    with ctx.array(path, check_changes=check_changes) as data:
        assert_same(data[0], VALUES[0])
        write(path, -VALUES, chunks=(7, 50), compression="gzip")
        assert_same(data[:], -VALUES)


def test_a_load_never_mixes_two_versions_of_a_file(ctx, tmp_path, monkeypatch):
    for name, values in (("a.h5", VALUES), ("new.h5", -VALUES)):
        with h5py.File(tmp_path / name, "w") as file:
            file["first"] = file["second"] = values

    async def read_and_replace(*arguments, read=_reader.ChunkedReader.read):
        if (tmp_path / "new.h5").exists():
            (tmp_path / "new.h5").replace(tmp_path / "a.h5")
        await read(*arguments)

    monkeypatch.setattr(_reader.ChunkedReader, "read", read_and_replace)
    with pytest.raises(OSError, match="has changed") as raised:
        ctx.load(tmp_path / "a.h5")
    assert raised.value.errno == errno.ESTALE


def test_servers_and_a_region_hold_a_file(ctx, tmp_path, remote, proxy):  # noqa: F811
    path = write(tmp_path / "a.h5", chunks=(10, 100), compression="gzip")
    ctx.write("mem://localhost/hdf5", path.read_bytes())
    for source in (f"{remote}/a.h5", "mem://localhost/hdf5", proxy.put("/a", path.read_bytes())):
        with ctx.array(source) as data:
            assert_same(data[5:], VALUES[5:])
        assert_same(ctx.load(source)["group/a"], VALUES)


async def test_an_io_error_in_the_metadata_keeps_its_errno(sim, tmp_path, monkeypatch):
    monkeypatch.setattr(_hdf5, "METADATA_BLOCK_BYTES", 1)
    sim.put("/data/a.h5", write(tmp_path / "a.h5", chunks=(10, 100)).read_bytes())
    async with gpuio.Context(device="cpu") as ctx:
        sim.fail("/data/a.h5", errno.EIO, on="read", skip=6, count=1)
        with pytest.raises(OSError) as raised:
            await ctx.array("/data/a.h5")
        assert raised.value.errno == errno.EIO
        assert_same((await ctx.load("/data/a.h5"))["group/a"], VALUES)


async def test_the_loop_may_use_h5py_while_a_file_is_being_opened(tmp_path, monkeypatch):
    monkeypatch.setattr(_hdf5, "METADATA_BLOCK_BYTES", 1)
    monkeypatch.setattr(_pausing_file, "MIN_PATIENCE_S", 0.002)
    path = write(tmp_path / "a.h5", chunks=(10, 100))
    async with gpuio.Context(device="cpu") as ctx:
        loading = ctx.load(path)
        while not loading.done():
            h5py.File(path).close()
            await asyncio.sleep(0)
        assert_same((await loading)["group/a"], VALUES)
