"""The zarr store, by zarr's own tests and under zarr, xarray and Dask."""

import asyncio
import copy
import errno
import os
import pickle
import shutil

import numpy as np
import pytest

import gpuio
from gpuio._core import io_ops
from tests import gpu
from tests.support import MiB, run_python, until
from tests.transports.objects.proxy import status
from tests.transports.objects.servers import Bucket

zarr = pytest.importorskip("zarr")

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest  # noqa: E402
from zarr.core.buffer import cpu  # noqa: E402
from zarr.testing.store import StoreTests  # noqa: E402

from gpuio.integrations.zarr import Store  # noqa: E402

pytestmark = pytest.mark.frameworks

VALUES = np.random.default_rng(0).integers(1, 1000, (40, 30)).astype(np.int32)


def buffer_of(data):
    return cpu.Buffer.from_bytes(bytes(data))


def write_array(store, **options):
    """Write `VALUES` but for the last ten rows, which stay missing. Return what a reader sees."""
    options = {"shape": VALUES.shape, "chunks": (10, 15), "fill_value": -1, **options}
    zarr.create_array(store, dtype=VALUES.dtype, **options)[:30] = VALUES[:30]
    return np.concatenate([VALUES[:30], np.full((10, 30), -1)])


class TestByZarr(StoreTests):
    store_cls, buffer_cls = Store, cpu.Buffer

    @pytest.fixture(params=["path", "rdma", "s3"])
    def store_kwargs(self, request, tmp_path):
        get, self.folder = request.getfixturevalue, tmp_path / "root"
        if request.param == "s3":
            get("no_cloud")
            bucket, self.folder = Bucket(get("s3_server")), None
            (settings,) = bucket.options["stores"].values()
            return {"root": bucket.uri("root"), "settings": settings}
        return {"root": self.folder if request.param == "path" else f"{get('remote')}/root"}

    async def set(self, store, key, value):
        if not self.folder:
            return store._ctx.write(gpuio.join(str(store), key), value.to_bytes())
        (self.folder / key).parent.mkdir(parents=True, exist_ok=True)
        return (self.folder / key).write_bytes(value.to_bytes())

    async def get(self, store, key):
        if self.folder:
            return buffer_of((self.folder / key).read_bytes())
        with gpuio.open_file(gpuio.join(str(store), key), context=store._ctx) as file:
            return buffer_of(file.read())

    def test_store_repr(self, store):
        assert repr(store) == f"gpuio.integrations.zarr.Store({str(store)!r})"

    def test_store_supports_writes(self, store):
        assert store.supports_writes and store.supports_deletes

    def test_store_supports_listing(self, store):
        assert store.supports_listing


@pytest.mark.parametrize("store", ["nvme", "rdma", "simulator", "s3"], indirect=True)
@pytest.mark.parametrize("options", [{"zarr_format": 2}, {"shards": (20, 30)}], ids=str)
def test_zarr_writes_reads_and_overwrites(store, options):
    ours = Store(store.uri, context=store.ctx)
    expected = write_array(ours, name="a group/50%", **options)
    array = zarr.open_group(ours, mode="r")["a group/50%"]
    assert np.array_equal(array[:], expected) and array[13, 17] == expected[13, 17]
    assert [name for name, _ in zarr.open_group(ours).members(None)] == ["a group", "a group/50%"]
    assert list(zarr.open_group(ours, mode="w")) == []


@pytest.mark.parametrize("store", ["mem", "http", "hf"], indirect=True)
def test_zarr_reads_a_transport_that_takes_no_values(store, tmp_path):
    expected = write_array(tmp_path / "original", zarr_format=2)
    ours = Store(store.publish(tmp_path / "original"), context=store.ctx)
    assert np.array_equal(zarr.open(ours)[:], expected)
    with pytest.raises(ValueError, match="can only be read"):
        ours.with_read_only(False)


@pytest.mark.parametrize("store", ["nvme", "rdma", "http"], indirect=True)
async def test_every_range_is_that_slice_of_the_value(store, tmp_path, content):
    (folder := tmp_path / "original").mkdir()
    values = {str(size): content[:size].tobytes() for size in (0, 9, MiB, 3 * MiB, 1)}
    for key, value in values.items():
        (folder / key).write_bytes(value)
    ours = Store(store.publish(folder), context=store.ctx)
    for key, value in values.items():
        for part, expected in [
            (None, value),
            *((RangeByteRequest(a, b), value[a:b]) for a, b in [(2, 9), (4, 4), (5, 1 << 62)]),
            (RangeByteRequest(20, 30), value[20:30]),
            (OffsetByteRequest(9), value[9:]),
            (SuffixByteRequest(0), b""),
            (SuffixByteRequest(10), value[-10:]),
        ]:
            assert (await ours.get(key, None, part)).to_bytes() == expected, (key, part)
            assert await ours.get("missing", None, part) is None


async def test_a_chunk_takes_one_request(proxy):
    proxy.put("/z/chunk", b"value")
    assert (await Store(f"{proxy.url}/z").get("chunk")).to_bytes() == b"value"
    assert len(proxy.seen) == 1


@pytest.mark.parametrize("new", [b"ab", b"abcdefghijklmnop"])
async def test_a_suffix_is_of_one_version(tmp_path, monkeypatch, new):
    ours = Store(tmp_path)
    await ours.set("key", buffer_of(b"01234567"))

    async def size_then_replace(source, size=ours._size):
        found = await size(source)
        await ours.set("key", buffer_of(new))
        return found

    monkeypatch.setattr(ours, "_size", size_then_replace)
    assert (await ours.get("key", None, SuffixByteRequest(4))).to_bytes() == new[-4:]


@pytest.mark.parametrize(("code", "number"), [(403, errno.EACCES), (500, errno.EIO)])
def test_an_io_error_is_no_missing_chunk(proxy, tmp_path, code, number):
    write_array(tmp_path, zarr_format=2)
    for path in tmp_path.iterdir():
        proxy.put(f"/z/{path.name}", path.read_bytes())
    proxy.inject(status(code), times=None, when=lambda seen: seen.target == "/z/1.1")
    with gpuio.Context() as ctx:
        ours = Store(f"{proxy.url}/z", context=ctx)
        for call in (lambda: zarr.open(ours)[:], lambda: asyncio.run(ours.exists("1.1"))):
            with pytest.raises(OSError) as raised:
                call()
            assert raised.value.errno == number


async def test_making_a_group_never_replaces_another_writer_s(tmp_path, monkeypatch):
    commit = io_ops.commit

    async def commit_after_another_writer(*arguments):
        (tmp_path / "zarr.json").write_text("theirs")
        await commit(*arguments)

    monkeypatch.setattr(io_ops, "commit", commit_after_another_writer)
    await Store(tmp_path).set_if_not_exists("zarr.json", buffer_of(b"ours"))
    assert (tmp_path / "zarr.json").read_text() == "theirs"


def test_a_broken_symlink_is_no_missing_chunk(tmp_path):
    write_array(ours := Store(tmp_path), shards=(20, 30))
    (tmp_path / "c/0/0").unlink()
    (tmp_path / "c/0/0").symlink_to("not-fetched")
    for key in (np.s_[:], np.s_[0, 0]):  # The second reads only the end of the shard at first.
        with pytest.raises(FileNotFoundError, match="broken symlink"):
            zarr.open(ours)[key]
    asyncio.run(ours.delete_dir("c/0/0"))
    assert (zarr.open(ours)[:20] == -1).all()


@pytest.mark.parametrize(("version", "name"), [(2, ".zattrs"), (2, ".zarray"), (3, "zarr.json")])
def test_metadata_behind_a_broken_symlink_is_not_left_out(tmp_path, version, name):
    zarr.create_array(tmp_path, data=np.arange(3), attributes={"scale": 2}, zarr_format=version)
    (tmp_path / name).unlink()
    (tmp_path / name).symlink_to("not-fetched")
    with pytest.raises(FileNotFoundError, match="broken symlink"):
        asyncio.run(Store(tmp_path).get(name))
    with pytest.raises(FileNotFoundError):  # zarr raises an error of its own in that one's place.
        zarr.open_array(Store(tmp_path), mode="r")


def test_a_worker_that_lacks_the_folder_gets_no_fill_values(tmp_path):
    write_array(ours := Store(tmp_path / "z"))
    pickled = pickle.dumps(zarr.open(ours, mode="r"))
    shutil.rmtree(tmp_path / "z")
    with pytest.raises(FileNotFoundError, match="folder is gone"):
        pickle.loads(pickled)[:]
    expected = write_array(ours)
    assert np.array_equal(pickle.loads(pickled)[:], expected)


async def test_a_chunk_that_the_offline_hub_has_not_cached_is_not_missing(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with gpuio.Context() as ctx, pytest.raises(FileNotFoundError, match="HF_HUB_OFFLINE"):
        await Store("hf://org/data", context=ctx).get("c/0")


async def test_nothing_outside_the_store_is_touched(tmp_path):
    (tmp_path / "outside").mkdir()
    (kept := tmp_path / "outside/kept").touch()
    ours = Store(tmp_path / "z")
    await ours.set("a/key", buffer_of(b"x"))
    for link in ("z/link", "z/a/link"):
        (tmp_path / link).symlink_to(kept.parent)
    for key in ("../outside/kept", str(kept)):
        with pytest.raises(ValueError, match=r"out of the store|slash"):
            await ours.delete(key)
    await ours.delete_dir("link")
    await ours.clear()
    assert kept.exists() and os.listdir(tmp_path / "z") == []


async def test_a_cancel_waits_until_the_buffer_is_free(device):
    with gpuio.Context() as ctx:
        task = asyncio.create_task(Store("manual://disk/z", context=ctx).get("key"))
        await until(lambda: device.in_flight)
        device.stops_at_once = False
        task.cancel()
        await asyncio.wait([task], timeout=0.05)
        was_done = task.done()
        ctx._dispatcher.call_from_application(device.finish)
        await asyncio.wait([task])
    assert task.cancelled() and not was_done


def test_a_pickle_has_no_secret_and_leads_to_the_same_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pickled = pickle.dumps(Store("z", read_only=True))
    monkeypatch.chdir("/")
    assert pickle.loads(pickled) == Store(tmp_path / "z") and pickle.loads(pickled).read_only

    settings = gpuio.S3Settings(endpoint="http://127.0.0.1:1", access_key="a", secret_key="hidden")
    pickled = pickle.dumps(Store("s3://bucket/z", settings=settings))
    assert b"127.0.0.1:1" in pickled and b"hidden" not in pickled
    signed = Store("http://127.0.0.1:1/z?signature=hidden")
    assert "hidden" not in f"{signed} {signed!r}" and copy.deepcopy(signed) == signed
    with pytest.raises(TypeError, match="secret"):
        pickle.dumps(signed)
    with gpuio.Context() as ctx, pytest.raises(TypeError, match="settings="):
        pickle.dumps(Store("s3://bucket/z", context=ctx))


def test_xarray_writes_and_reads_by_dask_in_threads_and_in_processes(remote, tmp_path):
    xarray, _ = pytest.importorskip("xarray"), pytest.importorskip("dask")
    program = """
        import sys, warnings, dask, numpy as np, xarray
        from gpuio.integrations.zarr import Store

        warnings.filterwarnings("ignore", "Consolidated metadata")
        data = xarray.Dataset({"t": (("y", "x"), np.arange(600.0).reshape(20, 30))})
        dask.config.set({"scheduler": "processes", "num_workers": 2})
        with dask.config.set({"multiprocessing.context": "fork"}):
            data.chunk(y=5).to_zarr(Store(sys.argv[1]))
        opened = xarray.open_zarr(Store(sys.argv[1]))
        print(opened.t.sum().compute(scheduler="threads").item())
        print(opened.t.sum().compute(num_workers=1).item())
    """
    assert run_python(program, f"{remote}/z").split() == ["179700.0"] * 2
    assert np.array_equal(xarray.open_zarr(tmp_path / "z").t, np.arange(600).reshape(20, 30))


def test_zarr_s_gpu_buffers_are_filled_on_the_gpu(tmp_path):
    cupy = gpu.framework_on_a_real_gpu("cupy")
    with zarr.config.enable_gpu():
        ours = Store(tmp_path)
        array = zarr.create_array(
            ours, shape=(40, 30), chunks=(10, 15), dtype="i4", compressors=None
        )
        array[:] = cupy.asarray(VALUES)
        assert np.array_equal(array[:].get(), VALUES)
