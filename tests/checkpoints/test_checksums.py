"""Damage to a .npz file that NumPy notices is noticed by a load too."""

import io
import tracemalloc
import zipfile

import hypothesis.extra.numpy as hnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import gpuio
from gpuio import FormatError
from gpuio.checkpoints import _fill
from tests.checkpoints.files import assert_same, bytes_read, random_array, saved
from tests.support import KiB, MiB

both_kinds = pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
ARRAY = random_array((200, 100), "i4")


@pytest.fixture(params=[np.savez, np.savez_compressed])
def damaged(request, tmp_path, monkeypatch):
    """A file with one bit flipped in the middle rows of its member `a`, which is several chunks."""
    monkeypatch.setattr(_fill, "HOST_CHUNK_BYTES", 16 * KiB)
    data = bytearray(saved(request.param, a=ARRAY, b=np.arange(5)))
    data[ARRAY.nbytes // 2] ^= 1
    (path := tmp_path / "x.npz").write_bytes(data)
    with pytest.raises(zipfile.BadZipFile):
        np.load(io.BytesIO(data))["a"]
    return path


@pytest.mark.parametrize("how", ["whole", "into", "cast", "slice"])
def test_a_flipped_bit_in_a_member_fails_the_load(side, damaged, how):
    keywords = {
        "whole": {},
        "into": {"into": {"a": side.put(np.zeros_like(ARRAY))}, "names": ["a"]},
        "cast": {"into": {"a": side.put(np.zeros(ARRAY.shape))}, "names": ["a"], "cast": True},
        "slice": {"slices": {"a": np.s_[:2]}},
    }[how]
    with side.context() as ctx, pytest.raises(FormatError, match=r"x\.npz: its member 'a': .*CRC"):
        ctx.load(damaged, **keywords)


async def test_a_damaged_member_is_never_ready(damaged):
    async with gpuio.Context(device="cpu") as ctx:
        with pytest.raises(FormatError, match="CRC"):
            await ctx.load(damaged).ready("a")


def test_the_other_members_of_a_damaged_file_load(damaged):
    with gpuio.Context(device="cpu") as ctx:
        assert_same(ctx.load(damaged, names=["b"]), {"b": np.arange(5)})
        assert bytes_read(ctx) < ARRAY.nbytes // 4


@pytest.mark.parametrize("change", [(b"<i8", b">i8"), (b"(5,)", b"(4,)"), (b"(5,)", b"(0,)")])
def test_the_checksum_covers_a_member_s_header(tmp_path, change):
    (path := tmp_path / "x.npz").write_bytes(saved(np.savez, a=np.arange(5)).replace(*change))
    with gpuio.Context(device="cpu") as ctx, pytest.raises(FormatError, match="CRC"):
        ctx.load(path)


@both_kinds
def test_no_flipped_byte_changes_a_name_or_a_value(sim, save):
    arrays = {"a": np.arange(4, dtype="u2")}
    good = saved(save, **arrays)
    with gpuio.Context(device="cpu") as ctx:
        for at in range(len(good)):
            sim.put("/data/x.npz", good[:at] + bytes([good[at] ^ 2]) + good[at + 1 :])
            try:
                found = ctx.load("/data/x.npz")
            except FormatError:
                continue
            assert_same(found, arrays)


@both_kinds
def test_any_slice_of_a_member_matches_numpy(sim, monkeypatch, save):
    @settings(max_examples=60)
    @given(
        st.data(),
        hnp.array_shapes(min_dims=0, min_side=0, max_side=7),
        st.sampled_from("CF"),
        st.sampled_from(["<i2", ">f8", "S40"]),
    )
    def check(data, shape, order, dtype):
        monkeypatch.setattr(_fill, "HOST_CHUNK_BYTES", data.draw(st.sampled_from([31, 100, MiB])))
        array = np.arange(np.prod(shape)).reshape(shape).astype(dtype, order=order)
        sim.put("/data/x.npz", saved(save, a=array, b=array))
        key = data.draw(hnp.basic_indices(shape))
        found = ctx.load("/data/x.npz", slices={"a": key})
        assert_array_equal(found["a"], array[key])
        assert_array_equal(found["b"], array)

    with gpuio.Context(device="cpu") as ctx:
        check()


@both_kinds
def test_a_slice_of_a_member_takes_memory_for_chunks_only(tmp_path, monkeypatch, save):
    monkeypatch.setattr(_fill, "HOST_CHUNK_BYTES", 256 * KiB)
    save(path := tmp_path / "x.npz", a=np.ones((16, MiB), "u1"))
    with gpuio.Context(device="cpu") as ctx:
        tracemalloc.start()
        try:
            assert ctx.load(path, slices={"a": np.s_[:, 7]})["a"].tolist() == [1] * 16
            assert tracemalloc.get_traced_memory()[1] < 4 * MiB
        finally:
            tracemalloc.stop()
