"""Several tensors of a file that are loaded into the same memory."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import gpuio
from gpuio.checkpoints import _fill, _overlaps, _shard
from tests.checkpoints.files import bytes_read, write_shards
from tests.support import KiB

WEIGHT = np.arange(1, 1 + 40 * 50, dtype=np.float32).reshape(40, 50)
DIFFER = "'embed' and 'head' .*share their memory|'head' and 'embed' .*share their memory"


def write(kind, folder, tensors):
    tensors = {name: array.copy() for name, array in tensors.items()}
    if kind == "shards":
        return write_shards(folder, tensors, len(tensors))
    if kind == "npz":
        np.savez_compressed(path := folder / "x.npz", **tensors)
    else:
        save_file(tensors, path := folder / "x.safetensors")
    return path


@pytest.mark.parametrize("kind", ["safetensors", "shards", "npz"])
@pytest.mark.parametrize("key", [np.s_[:], np.s_[7:], np.s_[::-2, 1::3]])
def test_tied_tensors_load_only_if_they_are_equal(side, tmp_path, monkeypatch, kind, key):
    monkeypatch.setattr(_fill, "HOST_CHUNK_BYTES", KiB)
    monkeypatch.setattr(_shard, "MAX_SHARDS_KEPT_OPEN", 0)
    embed, other = side.put(np.zeros_like(WEIGHT)), side.put(np.zeros(3))
    into = {"other": other, "embed": embed, "head": embed[key]}
    tensors = {"other": np.ones(3), "embed": WEIGHT, "head": WEIGHT[key].copy()}
    with side.context() as ctx:
        tensors["head"][-1, -1] += 1
        with pytest.raises(ValueError, match=DIFFER):
            ctx.load(write(kind, tmp_path, tensors), into=into, strict=False)
        assert not side.get(embed).any() and not side.get(other).any()

        tensors["head"][-1, -1] -= 1
        ctx.load(write(kind, tmp_path, tensors), into=into)
    assert_array_equal(side.get(embed), WEIGHT)


def test_names_chooses_one_of_two_tied_tensors(tmp_path):
    path = write("safetensors", tmp_path, {"embed": WEIGHT, "head": -WEIGHT})
    into = dict.fromkeys(["embed", "head"], np.zeros_like(WEIGHT))
    with gpuio.Context() as ctx:
        assert_array_equal(ctx.load(path, into=into, names=["embed"])["head"], WEIGHT)


def test_every_name_of_a_tied_weight_is_compared(tmp_path):
    tensors = {"head": -WEIGHT, "encoder": WEIGHT, "embed": WEIGHT}
    into = dict.fromkeys(tensors, np.zeros_like(WEIGHT))
    with gpuio.Context() as ctx, pytest.raises(ValueError, match=DIFFER):
        ctx.load(write("safetensors", tmp_path, tensors), into=into)


def test_tied_tensors_are_compared_as_they_would_be_loaded(tmp_path):
    embed = np.array([np.nan, 0.0, 1.5], np.float32)
    head = np.array([9, -np.nan, -0.0, 1.5], np.float64)
    path = write("safetensors", tmp_path, {"embed": embed, "head": head})
    into = dict.fromkeys(["embed", "head"], np.zeros(3, np.float16))
    with gpuio.Context() as ctx:
        with pytest.raises(ValueError, match=DIFFER):
            ctx.load(path, into=into, cast=True, slices={"head": np.s_[:3]})
        ctx.load(path, into=into, cast=True, slices={"head": np.s_[1:]})
    assert_array_equal(into["embed"], embed)


@pytest.mark.parametrize("view", [np.transpose, np.ravel, lambda weight: weight.view(np.int32)])
def test_a_tie_through_another_layout_is_compared(tmp_path, view):
    embed = np.zeros_like(WEIGHT)
    into = {"embed": embed, "head": view(embed)}
    with gpuio.Context() as ctx:
        ctx.load(write("safetensors", tmp_path, {"embed": WEIGHT, "head": view(WEIGHT)}), into=into)
        assert_array_equal(embed, WEIGHT)
        path = write("safetensors", tmp_path, {"embed": WEIGHT, "head": view(-WEIGHT)})
        with pytest.raises(ValueError, match=DIFFER):
            ctx.load(path, into=into)


def test_the_columns_of_a_fused_weight_are_not_compared(tmp_path, monkeypatch):
    fused, tensors = (
        np.zeros((64, 400), np.float32),
        {f"c{n}": np.ones(64, "f4") for n in range(400)},
    )
    path = write("safetensors", tmp_path, tensors)
    monkeypatch.delattr(_overlaps, "_share_bytes")
    with gpuio.Context() as ctx:
        ctx.load(path, into={name: fused[:, n] for n, name in enumerate(tensors)})
        assert fused.all() and bytes_read(ctx) <= path.stat().st_size


def test_a_destination_that_overlaps_itself_is_refused(tmp_path):
    windows = np.lib.stride_tricks.sliding_window_view(np.zeros(89, "f4"), 50, writeable=True)
    with gpuio.Context() as ctx, pytest.raises(ValueError, match=r"'w'.*share their memory"):
        ctx.load(write("safetensors", tmp_path, {"w": WEIGHT}), into={"w": windows})


def test_any_views_raise_just_when_one_would_overwrite_another(tmp_path, monkeypatch):
    monkeypatch.setattr(_fill, "HOST_CHUNK_BYTES", 32)
    shapes = st.sampled_from([(6, 8), (8, 6), (4, 12), (48, 1)])
    views = st.tuples(shapes, st.slices(6), st.slices(8), st.booleans())

    @settings(max_examples=60, deadline=None, derandomize=True)
    @given(st.lists(views, min_size=2, max_size=4), st.integers(0, 47))
    def check(views, changed):
        def views_of(memory):
            made = (memory.reshape(shape)[rows, columns] for shape, rows, columns, _ in views)
            return {str(n): view.T if views[n][3] else view for n, view in enumerate(made)}

        values = np.arange(48, dtype=np.int16)
        tensors = views_of(values) | {"0": views_of(np.where(values == changed, -1, values))["0"]}
        users = [name for name, view in views_of(values).items() if changed in view]
        path, into = write("safetensors", tmp_path, tensors), views_of(np.zeros(48, np.int16))
        if "0" in users and len(users) > 1:
            with pytest.raises(ValueError, match="share their memory"):
                ctx.load(path, into=into)
        else:
            for name, array in ctx.load(path, into=into).items():
                assert_array_equal(array, tensors[name])

    with gpuio.Context() as ctx:
        check()
