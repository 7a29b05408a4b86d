"""A bad file is refused at once, with its name and the likely cause."""

import contextlib
import json
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

import gpuio
from gpuio import FormatError
from gpuio.formats import sharded, state
from tests.checkpoints.files import (
    archive,
    random_array,
    saved,
    weights,
    write_safetensors,
    write_shards,
)
from tests.support import MiB

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
PAGE = b"\n<!DOCTYPE html><html>403</html>"


GOOD = {
    "x.safetensors": save(weights(2, (3, 4))),
    "x.npy": saved(np.save, np.arange(30)),
    "x.npz": saved(np.savez, a=np.arange(9), b=np.eye(2)),
    "y.npz": saved(np.savez_compressed, a=np.arange(90), b=np.eye(2)),
}


def refused(ctx, source, words):
    tracemalloc.start()
    try:
        for call in (ctx.load, ctx.inspect):
            with pytest.raises(FormatError, match=words):
                call(source)
        assert tracemalloc.get_traced_memory()[1] < 8 * MiB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["x.safetensors", "x.npy", "x.npz", "x.index.json", "x.bin"])
@pytest.mark.parametrize(
    ("data", "cause"),
    [(POINTER, "git lfs pull"), (PAGE, "HTML"), (pickle.dumps({}), "a pickle"), (b"", "empty")],
)
def test_another_kind_of_file_is_named(blocking, tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    refused(blocking, tmp_path / name, f"{name}: .*{cause}")


@pytest.mark.parametrize("name", ["x.safetensors", "x.npz"])
def test_what_torch_saves_is_named_under_another_format_s_suffix(blocking, tmp_path, name):
    (tmp_path / name).write_bytes(archive(**{"x/data.pkl": pickle.dumps({})}))
    refused(blocking, tmp_path / name, r"torch.save.*under the suffix \.pt")


@pytest.mark.parametrize("name", GOOD)
def test_a_download_that_is_cut_short_says_so(blocking, tmp_path, name):
    for length in (20, len(GOOD[name]) // 2, len(GOOD[name]) - 1):
        (tmp_path / name).write_bytes(GOOD[name][:length])
        refused(blocking, tmp_path / name, f"{name}: .*cut short")


def test_absurd_sizes_and_overlaps_allocate_nothing(blocking, tmp_path):
    path, entry = tmp_path / "x.safetensors", {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}
    refused(blocking, write_safetensors(path, {"a": entry, "b": entry}, b"1234"), "overlap")
    huge = {"dtype": "U8", "shape": [1 << 40], "data_offsets": [0, 1 << 40]}
    refused(blocking, write_safetensors(path, {"a": huge}), "cut short")
    path.write_bytes((1 << 50).to_bytes(8, "little") + b"{}")
    refused(blocking, path, "the limit is")

    data = bytearray(GOOD["y.npz"])
    at = data.index(b"PK\x01\x02") + 24
    data[at : at + 4] = (1 << 31).to_bytes(4, "little")
    (tmp_path / "y.npz").write_bytes(data)
    refused(blocking, tmp_path / "y.npz", "cannot hold")


def test_compressed_bytes_that_are_damaged_are_not_returned(blocking, tmp_path):
    data = bytearray(saved(np.savez_compressed, a=random_array(50_000, "u1")))
    data[30_000] ^= 1
    (tmp_path / "x.npz").write_bytes(data)
    with pytest.raises(FormatError, match=r"x\.npz: its member 'a': .*damaged"):
        blocking.load(tmp_path / "x.npz")


def test_a_shard_that_is_missing_or_wrong_is_named_before_any_data_is_read(blocking, tmp_path):
    index, shard = write_shards(tmp_path, weights()), tmp_path / "model-00002-of-00003.safetensors"
    shard.write_bytes(save({"other": np.zeros(1)}))
    refused(blocking, index, "'layers.1.weight' in 'model-00002.*lacks")
    shard.write_bytes(POINTER)
    refused(blocking, tmp_path, "00002-of-00003.safetensors: .*LFS")
    shard.unlink()
    refused(blocking, index, "'model-00002-of-00003.safetensors' is missing")
    index.unlink()
    refused(blocking, tmp_path, "'model-00002-of-00003.safetensors' is missing")
    assert blocking.stats()["bytes"] < 100_000


@pytest.mark.parametrize("file", ["../x", "/etc/passwd", "a/../../x", "", "a/", "x\0", "\ud800"])
def test_an_index_cannot_name_a_file_outside_its_folder(blocking, tmp_path, file):
    (tmp_path / "x").write_bytes(GOOD["x.safetensors"])
    (index := tmp_path / "m/index.json").parent.mkdir()
    index.write_text(json.dumps({"weight_map": {"layers.0.weight": file}}))
    refused(blocking, index, "no file within its folder")


@pytest.mark.parametrize("file", ["rdma://127.0.0.1:1/x", "..%2Fx", "x?via=tcp"])
def test_a_name_in_an_index_is_not_taken_for_a_uri(blocking, tmp_path, file):
    (tmp_path / "x").write_bytes(GOOD["x.safetensors"])
    (index := tmp_path / "m/index.json").parent.mkdir()
    index.write_text(json.dumps({"weight_map": {"layers.0.weight": file}}))
    refused(blocking, f"file://{index}", "is missing")


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ([], "no safetensors file"),
        (["training_args.bin", "optimizer.pt"], "no safetensors file"),
        (["a.safetensors", "b.safetensors"], "several models"),
    ],
)
def test_a_folder_that_is_no_one_model_says_what_it_holds(blocking, tmp_path, names, words):
    for name in names:
        (tmp_path / name).touch()
    refused(blocking, tmp_path, words)


def test_what_is_not_there_or_is_other_json_is_told_apart(blocking, tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        blocking.load(tmp_path / "x")
    assert caught.value.filename == str(tmp_path / "x")
    (tmp_path / "config.json").write_text('{"n_layer": 6}')
    refused(blocking, tmp_path / "config.json", "no .weight_map")
    (tmp_path / "index.json").write_text('// edited\n{"weight_map": {}}')
    refused(blocking, tmp_path / "index.json", "it starts with '// edited")


@pytest.mark.parametrize("name", GOOD)
def test_a_mangled_file_loads_or_is_refused(sim, name):
    @settings(max_examples=200)
    @given(
        st.lists(
            st.tuples(st.integers(0, len(GOOD[name]) - 1), st.integers(0, 255)),
            min_size=1,
            max_size=4,
        )
    )
    def check(changes):
        data = bytearray(GOOD[name])
        for at, byte in changes:
            data[at] = byte
        sim.put(f"/data/{name}", data)
        with contextlib.suppress(FormatError):
            found = ctx.load(f"/data/{name}")
            arrays = found.values() if isinstance(found, dict) else [found]
            assert sum(array.nbytes for array in arrays) <= 1032 * len(data)

    with gpuio.Context(device="cpu") as ctx:
        check()


WORDS = st.sampled_from(
    ["tensor", "tuple", "dict", "float", "numpy", "w", "<f2", "O8", "0000", "weight_map"]
)
JSON = st.recursive(
    WORDS | st.none() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
)


@settings(max_examples=300)
@given(JSON)
def test_any_json_is_an_index_and_a_tree_or_is_refused(value):
    with contextlib.suppress(FormatError):
        files, _ = sharded.parse_index(json.dumps({"weight_map": value}).encode())
        assert all(file and not file.startswith("/") for file in files.values())
    with contextlib.suppress(FormatError):
        text = json.dumps({"version": 1, "host": [], "tree": value})
        layout = state.tree_of({"gpuio.state": text}, {"w": 0})
        layout.rebuild({"w": np.zeros(1)})
