"""Loads of tensors that are files within larger files."""

import io
import tarfile

import numpy as np
import pytest

import gpuio
from gpuio import FileRange
from gpuio.checkpoints import _file_ranges


def npy_bytes(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def end_to_end(path, files):
    """Write these files after an odd number of other bytes, and return the range of each."""
    ranges = {}
    with open(path, "wb") as outer:
        for name, content in files.items():
            outer.write(b"gap")
            ranges[name] = FileRange(path, outer.tell(), len(content))
            outer.write(content)
    return ranges


async def test_the_members_of_a_tar_file_load(side, tmp_path):
    arrays = {
        "a": np.arange(3000, dtype=np.int32).reshape(50, 60),
        "b": np.asfortranarray(np.arange(12.0).reshape(3, 4)),
        "empty": np.zeros((0, 3), np.uint8),
    }
    with tarfile.open(path := tmp_path / "samples.tar", "w") as archive:
        for name, array in arrays.items():
            (member := tarfile.TarInfo(name)).size = len(content := npy_bytes(array))
            archive.addfile(member, io.BytesIO(content))
    with tarfile.open(path) as archive:
        ranges = {each.name: FileRange(path, each.offset_data, each.size) for each in archive}
    async with side.context() as ctx:
        loaded, contents = await ctx.load(ranges), await ctx.inspect(ranges)
    assert list(loaded) == list(contents.tensors) == list(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(side.get(loaded[name]), array, strict=True)


async def test_ranges_of_several_files_take_names_slices_and_casts(ctx, tmp_path, remote):
    table = np.arange(600, dtype=np.int16).reshape(20, 30)
    ranges = end_to_end(tmp_path / "one", {"a": npy_bytes(table), "b": npy_bytes(-table)})
    ranges["b"] = ranges["b"]._replace(source=f"{remote}/one")
    ranges["not opened"] = FileRange(tmp_path / "missing", 0, 100)
    into = {"a": np.zeros((20, 5), np.float32), "b": np.zeros((30, 20), np.int16).T}
    await ctx.load(ranges, into=into, names=["a", "b"], slices={"a": np.s_[:, 5:10]}, cast=True)
    assert (into["a"] == table[:, 5:10]).all() and (into["b"] == -table).all()
    with pytest.raises(KeyError, match="into lacks its tensor 'b'"):
        await ctx.load({name: ranges[name] for name in "ab"}, into={"a": np.empty_like(table)})


async def test_only_equal_headers_share_a_parse(ctx, tmp_path, monkeypatch):
    parses, real = [], _file_ranges.HeaderParser
    monkeypatch.setattr(_file_ranges, "HeaderParser", lambda *a: parses.append(a) or real(*a))
    monkeypatch.setattr(_file_ranges, "_KEY_BYTES", 8)  # All of these ranges then have one key.
    monkeypatch.setattr(_file_ranges, "RANGES_PER_STEP", 7)
    arrays = {f"same {n}": np.full((4, 6), n, np.int32) for n in range(20)}
    arrays |= {"shape": np.ones((6, 4), np.int32), "dtype": np.ones((4, 6), np.float32)}
    ranges = end_to_end(tmp_path / "all", {name: npy_bytes(a) for name, a in arrays.items()})
    loaded = await ctx.load(ranges, device="cpu")
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)
    assert len(parses) <= 4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"nbytes": 10**6}, gpuio.FormatError, "all: it is cut short: 'a' should end"),
        ({"nbytes": 200}, gpuio.FormatError, "all: 'a', at byte 3: .*cut short"),
        ({"offset": 2}, gpuio.FormatError, "all: 'a', at byte 2: "),
        ({"nbytes": 0}, gpuio.FormatError, "all: 'a', at byte 3: "),
        ({"offset": -1}, ValueError, "negative"),
        ({"offset": 1.5}, TypeError, "integer"),
    ],
)
async def test_a_wrong_range_is_refused_by_name(ctx, tmp_path, change, error, message):
    ranges = end_to_end(tmp_path / "all", {"a": npy_bytes(np.arange(100)), "b": bytes(1000)})
    with pytest.raises(error, match=message):
        await ctx.load({"a": ranges["a"]._replace(**change)})


async def test_a_range_must_hold_one_tensor(ctx, tmp_path):
    size = await ctx.save(path := tmp_path / "two", {"a": np.ones(2), "b": np.ones(2)})
    with pytest.raises(gpuio.FormatError, match="must hold one tensor"):
        await ctx.load({"x": FileRange(path, 0, size)})
    with pytest.raises(TypeError, match=r"gpuio\.FileRange"):
        ctx.load({"x": path})
