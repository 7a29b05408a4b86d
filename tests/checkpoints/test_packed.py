"""Tensors that come as their bytes, because a framework lacks their dtype."""

import gc
import pickle
import weakref

import ml_dtypes
import numpy as np
import pytest

import gpuio
from tests.checkpoints.files import entry_of, write_safetensors

DATA = bytes(range(12))


def packed_file(folder, code, shape):
    entry = {"dtype": code, "shape": shape, "data_offsets": [0, len(DATA)]}
    return write_safetensors(folder / "x.safetensors", {"w": entry}, DATA)


@pytest.mark.parametrize(
    ("code", "shape"),
    [("F4", [4, 6]), ("F4", [8, 3]), ("F6_E2M3", [2, 8]), ("F6_E3M2", [8, 2]), ("F8_E4M3", [3, 4])],
)
def test_a_tensor_is_saved_with_the_dtype_and_shape_that_it_had(side, tmp_path, code, shape):
    with side.context() as ctx:
        ctx.save(copy := tmp_path / "y", ctx.load(packed_file(tmp_path, code, shape)))
    assert entry_of(copy, "w") == (code, shape, DATA)


def test_a_slice_or_copy_stays_packed_and_a_computed_array_does_not(tmp_path):
    with gpuio.Context(device="cpu") as ctx:
        found = ctx.load(path := packed_file(tmp_path, "F4", [4, 6]))["w"]
        kept = {"copy": found.copy(), "rows": found[1:3], **ctx.load(path, slices={"w": np.s_[2:]})}
        plain = {"low": found & 15, "bytes": np.asarray(found), "bits": np.unpackbits(found)}
        ctx.save(copy := tmp_path / "y", kept | plain | {"fp8": found.view(ml_dtypes.float8_e5m2)})
    assert entry_of(copy, "copy") == ("F4", [4, 6], DATA)
    assert entry_of(copy, "rows") == ("F4", [2, 6], DATA[3:9])
    assert entry_of(copy, "w") == ("F4", [2, 6], DATA[6:])
    assert [entry_of(copy, name)[0] for name in (*plain, "fp8")] == ["U8", "U8", "U8", "F8_E5M2"]
    assert type(found.max()) is np.uint8


def test_a_pickled_result_stays_packed(tmp_path):
    with gpuio.Context(device="cpu") as ctx:
        found = ctx.load(packed_file(tmp_path, "F4", [4, 6]))["w"]
        sent = pickle.dumps({"w": found, "signed": found.view(np.int8)})
        ctx.save(copy := tmp_path / "y", pickle.loads(sent))
    assert entry_of(copy, "w") == ("F4", [4, 6], DATA)
    assert entry_of(copy, "signed") == ("I8", [4, 3], DATA)


def test_what_would_lose_its_packing_is_not_saved(tmp_path):
    with gpuio.Context(device="cpu") as ctx:
        found = ctx.load(packed_file(tmp_path, "F6_E2M3", [2, 8]))["w"]
        with pytest.raises(ValueError, match="'w' end within an element"):
            ctx.save(tmp_path / "y", {"w": found[:, :4]})
        with pytest.raises(ValueError, match="cannot hold packed F6_E2M3"):
            ctx.save(tmp_path / "y.npy", found)


def test_a_packed_result_is_freed(side, tmp_path):
    with side.context() as ctx:
        result = weakref.ref(ctx.load(packed_file(tmp_path, "F4", [4, 6]))["w"])
    gc.collect()
    assert result() is None
