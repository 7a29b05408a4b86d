"""Saves of files that are other files end to end. The tests of the dcp adapter ask PyTorch too."""

import io
import os
import zipfile

import numpy as np
import pytest

import gpuio
from gpuio.checkpoints import _framing_checksums, _save
from tests.support import noise


@pytest.mark.parametrize("scheme", ["file", "mem"])
async def test_each_item_is_a_whole_file_at_its_range(side, tmp_path, shm, scheme):
    table = np.arange(24, dtype=np.int16).reshape(4, 6)
    items = [b"abc", table, -table, noise(4096), bytearray(), table[:0], memoryview(table)]
    given = [side.put(item) if isinstance(item, np.ndarray) else item for item in items]
    file = gpuio.Concatenation([*given, table.T])
    target = tmp_path / "all" if scheme == "file" else "mem://localhost/all"
    async with side.context() as ctx:
        await ctx.read(target, content := bytearray(await ctx.save(target, file)))
        for item, (offset, nbytes) in zip([*items, table.T], file.ranges, strict=True):
            stored = content[offset : offset + nbytes]
            if not isinstance(item, np.ndarray):
                assert stored == bytes(item)
                continue
            with zipfile.ZipFile(io.BytesIO(stored)) as archive:  # It verifies the CRC-32.
                assert archive.read("archive/data/0") == item.tobytes()
            loaded = await ctx.load({"x": gpuio.FileRange(target, offset, nbytes)})
            np.testing.assert_array_equal(side.get(loaded["x"]), item, strict=True)
    assert content.find(items[3].tobytes()) % 4096 == 0


@pytest.mark.parametrize("write_bytes", [1000, 4099])
async def test_checksums_that_are_computed_during_the_writing_are_the_same(
    ctx, tmp_path, monkeypatch, write_bytes
):
    items = [noise(nbytes) for nbytes in (0, 5000, 1, 30_000, 700, 0, 2500)]
    file = gpuio.Concatenation([*items, items[3][::2]])
    await ctx.save(tmp_path / "captured", file)
    monkeypatch.setattr(_save, "UNCAPTURED_WRITE_BYTES", write_bytes)
    monkeypatch.setattr(_framing_checksums, "STEP_BYTES", 0)
    await ctx.save(tmp_path / "direct", file, capture=False)
    assert (tmp_path / "direct").read_bytes() == (tmp_path / "captured").read_bytes()


@pytest.mark.parametrize("items", [[], [b""], [b"only bytes"], [b"x"] * 3000 + [np.ones(2)] * 600])
async def test_any_number_of_items_is_saved(ctx, tmp_path, items):
    size = await ctx.save(tmp_path / "all", file := gpuio.Concatenation(items))
    assert len(file.ranges) == len(items)
    assert size == os.path.getsize(tmp_path / "all") == sum(nbytes for _, nbytes in file.ranges)


@pytest.mark.parametrize("item", [3, np.array(["text"])])
async def test_an_item_that_cannot_be_saved_is_named(ctx, tmp_path, item):
    with pytest.raises((TypeError, ValueError), match="item 1"):
        ctx.save(tmp_path / "all", gpuio.Concatenation([b"fine", item]))
    assert not list(tmp_path.iterdir())
