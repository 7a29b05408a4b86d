"""Files as people really have them. NumPy and the safetensors library say what is right."""

import asyncio
import json
import os
import resource
import sys
import zipfile

import hypothesis.extra.numpy as hnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

import gpuio
from gpuio.checkpoints import _fill, _shard, _strides
from gpuio.formats import safetensors
from tests.checkpoints.files import (
    assert_same,
    bytes_read,
    random_array,
    weights,
    write_safetensors,
    write_shards,
)
from tests.support import KiB, MiB, evict, same, threads_and_descriptors, wait_until


@pytest.fixture
def model(tmp_path):
    save_file(tensors := weights(), path := tmp_path / "model.safetensors", {"by": "a test"})
    return tensors, path


def test_each_tensor_is_aligned_and_its_own(side, model):
    with side.context() as ctx:
        found = ctx.load(model[1])
    assert_same(found, model[0], side.get)
    for array in found.values():
        interface = getattr(array, "__cuda_array_interface__", None) or array.__array_interface__
        assert interface["data"][0] % 16 == 0
        assert side.device != "cpu" or array.flags.owndata


def test_every_dtype_arrives_with_scalars_and_empty_tensors(tmp_path):
    arrays = {
        f"{name} {shape}": random_array(shape, getattr(ml_dtypes, name, name))
        for name in safetensors.DTYPES.values()
        for shape in ((), (0,), (3, 0, 2), (7, 5))
    }
    codes, entries, end = {v: k for k, v in safetensors.DTYPES.items()}, {}, 0
    for name, array in arrays.items():
        span = [end, end := end + array.nbytes]
        entries[name] = {
            "dtype": codes[array.dtype.name],
            "shape": array.shape,
            "data_offsets": span,
        }
    entries["fp4"] = {"dtype": "F4", "shape": [2, 6], "data_offsets": [end, end + 6]}
    arrays["fp4"] = random_array((2, 3), np.uint8)
    path = write_safetensors(
        tmp_path / "x", entries, b"".join(array.tobytes() for array in arrays.values())
    )
    with gpuio.Context(device="cpu") as ctx:
        found, info = ctx.load(path), ctx.inspect(path).tensors
        with pytest.raises(IndexError, match="counts bytes, and has 3"):
            ctx.load(path, slices={"fp4": np.s_[:, 3:6]})
    for name, array in arrays.items():
        assert info[name] == (array.shape, array.dtype, array.nbytes)
        assert (found[name].shape, found[name].dtype) == (array.shape, array.dtype)
        assert found[name].tobytes() == array.tobytes()


@pytest.mark.parametrize("padding", [0, 1, 2, 3, 5])
@pytest.mark.parametrize("scheme", ["file", "nvme"])
def test_a_header_of_any_length_misaligns_nothing(side, tmp_path, padding, scheme):
    array = np.arange(5000.0)
    entries = {"x": {"dtype": "F64", "shape": [5000], "data_offsets": [0, 40_000]}}
    path = write_safetensors(tmp_path / "x.safetensors", entries, array.tobytes(), padding)
    with side.context() as ctx:
        assert_same(ctx.load(f"{scheme}://{path}"), load_file(path), side.get)


@pytest.mark.parametrize("length", [123, 0x7B20, 0x0280, 0x4B50])
def test_a_header_s_length_is_not_taken_for_another_format_s_magic(tmp_path, length):
    entries = {"x": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}
    path = write_safetensors(tmp_path / "blob", entries, b"\7", length - len(json.dumps(entries)))
    with gpuio.Context(device="cpu") as ctx:
        assert ctx.load(path)["x"] == 7


def test_50_000_tiny_tensors_take_few_requests(tmp_path):
    tensors = {f"t{n}": np.full(n % 5, n, np.int32) for n in range(50_000)}
    save_file(tensors, path := tmp_path / "x.safetensors")
    with gpuio.Context(device="cpu") as ctx:
        found = ctx.load(path)
        assert ctx.stats()["requests"] < 50
    assert all(found[name].tolist() == array.tolist() for name, array in tensors.items())


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize(
    ("dtype", "order"), [("<f4", "C"), (">i2", "C"), ("<c16", "F"), (">f8", "F")]
)
def test_any_npy_gives_its_values(side, tmp_path, version, dtype, order):
    array = np.arange(70 * 90).reshape(70, 1, 90).astype(dtype, order=order)
    with open(path := tmp_path / "X.NPY", "wb") as file:
        np.lib.format.write_array(file, array, version)
    with side.context() as ctx:
        found = side.get(ctx.load(path))
    assert_array_equal(found, array)
    assert found.dtype == array.dtype.newbyteorder("=") and found.flags.c_contiguous


@pytest.mark.parametrize("dtype", ["<U3", "S5", ">M8[s]", [("a", ">i4"), ("é", "<f8", (2,))]])
def test_an_npy_of_text_dates_or_records_gives_its_values(tmp_path, dtype):
    np.save(path := tmp_path / "x.npy", array := np.arange(6).astype(dtype))
    with gpuio.Context(device="cpu") as ctx:
        assert_array_equal(ctx.load(path), array)


def test_a_record_s_array_field_comes_in_the_host_s_byte_order(tmp_path):
    np.save(path := tmp_path / "x.npy", np.ones(3, [("a", ">u2", (2,))]))
    with gpuio.Context(device="cpu") as ctx:
        assert_array_equal(ctx.load(path)["a"], np.ones((3, 2), np.uint16), strict=True)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_gives_its_arrays(side, tmp_path, monkeypatch, save):
    monkeypatch.setattr(_fill, "HOST_CHUNK_BYTES", 16 * KiB)
    arrays = {"a/é": random_array((300, 70), "u4"), "zeros": np.zeros(MiB), "one": np.array(1.5)}
    arrays |= {
        "f": random_array((30, 70), "i2").T,
        "none": np.empty((0, 2)),
        "n" * 900: np.arange(3),
    }
    save(path := tmp_path / "x.npz", **arrays)
    with side.context() as ctx:
        assert_same(ctx.load(path), arrays, side.get)
        assert_array_equal(
            side.get(ctx.load(path, slices={"f": np.s_[3:, ::-2]})["f"]), arrays["f"][3:, ::-2]
        )


def test_an_npz_with_many_members_a_comment_and_other_files_loads(tmp_path):
    arrays = {f"arr_{n}": np.arange(n % 7) for n in range(5000)}
    wide = np.zeros(1, [(f"field{n}", "u1") for n in range(400)])
    np.savez_compressed(path := tmp_path / "x.npz", **arrays, wide=wide)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("README", "not an array")
        archive.comment = b"c" * 9000
    with gpuio.Context(device="cpu") as ctx:
        assert_same(ctx.load(path), {**arrays, "wide": wide})
        np.savez(path)
        assert ctx.load(path) == {}


def test_a_pickle_in_an_npz_is_refused_only_if_it_is_wanted(tmp_path):
    np.savez(path := tmp_path / "x.npz", good=np.arange(3), bad=np.array([{}]))
    with gpuio.Context(device="cpu") as ctx:
        assert ctx.load(path, names=["good"])["good"].tolist() == [0, 1, 2]
        with pytest.raises(gpuio.FormatError, match=r"x\.npz: its member 'bad': .*pickle"):
            ctx.load(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_or_its_folder_gives_the_shards_tensors(side, tmp_path, encoding):
    index = write_shards(tmp_path / "a model?", tensors := weights())
    index.write_bytes(index.read_text().replace("\n", "\r\n").encode(encoding))
    with side.context() as ctx:
        for source in (index, index.parent, f"nvme://{tmp_path}/a%20model%3F/"):
            assert_same(found := ctx.load(source), tensors, side.get)
            assert list(ctx.inspect(source).tensors) == list(tensors)
            assert list(found) == list(tensors)
        assert ctx.inspect(index).metadata == {"format": "pt"}


def test_the_index_wins_over_a_stale_tensor_in_a_shard(tmp_path):
    index = write_shards(tmp_path, tensors := weights())
    for shard in tmp_path.glob("*.safetensors"):
        stale = {name: np.zeros(1) for name in (*tensors, "forgotten")}
        save_file(stale | load_file(shard), shard)
    with gpuio.Context(device="cpu") as ctx:
        assert_same(ctx.load(index), tensors)


def test_a_hugging_face_cache_s_links_are_followed(tmp_path, monkeypatch):
    write_shards(blobs := tmp_path / "blobs", tensors := weights())
    (snapshot := tmp_path / "snapshots/main").mkdir(parents=True)
    for number, file in enumerate(list(blobs.iterdir())):
        file.rename(blobs / str(number))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    (snapshot / "pytorch_model.bin").write_bytes(b"\x80\x02")
    monkeypatch.chdir(snapshot)
    with gpuio.Context(device="cpu") as ctx:
        for source in (snapshot, ".", "model.safetensors.index.json"):
            assert_same(ctx.load(source), tensors)
        os.unlink("model.safetensors.index.json")
        assert_same(ctx.load("."), tensors)


def test_more_shards_than_descriptors_load(tmp_path):
    index = write_shards(tmp_path, tensors := weights(300, (2,)), count=300)
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    with gpuio.Context(device="cpu") as ctx:
        resource.setrlimit(resource.RLIMIT_NOFILE, (threads_and_descriptors()[1] + 100, before[1]))
        try:
            assert_same(ctx.load(index), tensors)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, before)


async def test_a_shard_that_is_replaced_after_its_header_was_read_is_refused(sim, monkeypatch):
    monkeypatch.setattr(_shard, "MAX_SHARDS_KEPT_OPEN", 0)
    async with gpuio.Context(device="cpu") as ctx:
        await ctx.save("/data/x", weights())
        sim.target("/data", latency=1)
        loading = ctx.load("/data/x")
        while not any(record.nbytes for record in sim.requests if record.verb == "read"):
            await asyncio.sleep(0.01)
        sim.put("/data/x", sim.get("/data/x") + b" ")
        with pytest.raises(OSError, match="has changed"):
            await loading


def test_names_and_inspect_read_only_their_bytes(tmp_path):
    index = write_shards(tmp_path, tensors := weights(shape=(512, 512)))
    with gpuio.Context(device="cpu") as ctx:
        assert ctx.inspect(index).tensors["layers.2.weight"].shape == (512, 512)
        assert (headers := bytes_read(ctx)) <= 16 * KiB
        (tmp_path / "model-00001-of-00003.safetensors").unlink()
        names = ["layers.4.weight", "layers.1.weight"]
        assert_same(found := ctx.load(index, names=iter(names)), {n: tensors[n] for n in names})
        assert list(found) == names and bytes_read(ctx) - headers <= 2 * MiB + 8 * KiB
        assert ctx.load(index, names=["x"], strict=False) == ctx.load(index, names=[]) == {}


@pytest.mark.parametrize(
    "key", [np.s_[:, 1024:2048], np.s_[100:200], np.s_[::4], np.s_[..., 7], np.s_[:, 8:40]]
)
def test_a_slice_reads_little_else(side, tmp_path, key):
    save_file({"w": (array := random_array((512, 4096), "u4"))}, path := tmp_path / "x.safetensors")
    with side.context() as ctx:
        assert_array_equal(side.get(ctx.load(path, slices={"w": key})["w"]), array[key])
        assert bytes_read(ctx) <= array[key].nbytes + 4 * KiB


@pytest.mark.parametrize("few_pieces", [0, 4096])
def test_any_slice_of_any_layout_into_any_view_matches_numpy(tmp_path, monkeypatch, few_pieces):
    monkeypatch.setattr(_strides, "FEW_PIECES", few_pieces)
    monkeypatch.setattr(_strides, "PIECE_COST_BYTES", 16)
    monkeypatch.setattr(_strides, "MAX_PIECES_PER_TABLE", 7)
    monkeypatch.setattr(_fill, "HOST_CHUNK_BYTES", 64)
    path = tmp_path / "x.npy"

    @settings(max_examples=150)
    @given(st.data(), hnp.array_shapes(min_dims=0, min_side=0, max_side=7), st.sampled_from("CF"))
    def check(data, shape, order):
        stored, wanted = (data.draw(st.sampled_from(["<i2", ">i2", "<f4"])) for _ in range(2))
        array = np.arange(np.prod(shape)).reshape(shape).astype(stored, order=order)
        np.save(path, array)
        expected = array[key := data.draw(hnp.basic_indices(shape))]
        assert_array_equal(ctx.load(path, slices=key), expected)

        steps = [data.draw(st.sampled_from([1, 1, 2, -1])) for _ in expected.shape]
        whole = np.full(
            [2 * n for n in expected.shape], -1, wanted, data.draw(st.sampled_from("CF"))
        )
        view = whole[(*(slice(None, None, s) for s in steps), ...)][
            (*map(slice, expected.shape), ...)
        ]
        assert ctx.load(path, slices=key, into=view, cast=True) is view
        assert_array_equal(view, expected)
        assert (whole != -1).sum() == expected.size

    with gpuio.Context(device="cpu") as ctx:
        check()


async def test_every_transport_serves_a_model(ctx, tmp_path, remote, via, shm):
    write_shards(tmp_path / "m", tensors := weights())
    assert_same(await ctx.load(f"{remote}/m?{via}", device="cpu"), tensors)
    for target in (f"{remote}/x.safetensors?{via}", "mem://localhost/x"):
        await ctx.save(target, tensors)
        assert_same(await ctx.load(target, device="cpu"), tensors)


def test_loads_saves_streams_and_batches_reach_gds(gds, on_gpu, tmp_path):
    save_file(tensors := weights(), path := tmp_path / "x.safetensors")
    with on_gpu.context(capture_bytes=0) as ctx:
        evict(path)
        loading = ctx.load(source := f"nvme://{path}", wait=False)
        assert_same(found := loading.result(), tensors, on_gpu.get)
        assert loading.route.path == "gds" and gds.reads >= len(tensors)

        ctx.save(copy := tmp_path / "copy.safetensors", found)
        assert gds.writes >= len(tensors)
        assert_same(load_file(copy), tensors)

        gds.reads = 0
        chunks = [chunk.data.get() for chunk in ctx.stream(source, chunk_bytes=100 * KiB)]
        assert same(np.concatenate(chunks), path.read_bytes()) and gds.reads >= len(chunks)

        gds.reads, rows = 0, ctx.array(source, name="layers.0.weight")
        batches = [batch.get() for batch in gpuio.batches(rows, 16)]
        assert_array_equal(np.concatenate(batches), tensors["layers.0.weight"])
        assert gds.reads >= len(batches)


async def test_progress_rises_to_the_total(sim):
    seen = []
    async with gpuio.Context(device="cpu") as ctx:
        await ctx.save("/data/x", tensors := weights(shape=(MiB,)))
        sim.target("/data", bandwidth=20 * MiB)
        await ctx.load("/data/x", progress=lambda *report: seen.append(report))
    total = sum(array.nbytes for array in tensors.values())
    assert seen[0] == (0, total) and seen[-1] == (total, total) and seen == sorted(set(seen))
    assert len(seen) > 5


def test_a_bar_shows_a_name_as_text_and_a_broken_callback_loses_nothing(tmp_path, capsys, caplog):
    path = tmp_path / "\x1b[31m[red]{x}.npy"
    with gpuio.Context(device="cpu") as ctx:
        ctx.save(path, np.arange(1000), progress=lambda *_: sys.exit())
        assert "progress callback" in caplog.text
        capsys.readouterr()
        assert ctx.load(path, progress=True)[-1] == 999
    shown = capsys.readouterr().err
    assert "?[31m[red]{x}.npy: 100%" in shown and "\x1b" not in shown


def test_a_load_leaves_no_thread_or_descriptor(model):
    with gpuio.Context(device="cpu") as ctx:
        ctx.load(model[1])
        before = threads_and_descriptors()
        for _ in range(30):
            ctx.load(model[1])
        most = before[0] + ctx._dispatcher.options.threads, before[1]
        wait_until(lambda: all(np.less_equal(threads_and_descriptors(), most)))
