"""A list of sources as one array."""

import os
import pickle
import resource
import time

import numpy as np
import pytest

import gpuio

LENGTHS = [5, 0, 17, 1, 0, 40, 3]


def settle():
    time.sleep(0.03)  # The files' timestamps are then old enough to show any change.


def save_shards(folder, lengths=LENGTHS, row=(3, 4), dtype="<i4"):
    whole = np.arange(sum(lengths) * int(np.prod(row))).astype(dtype).reshape(-1, *row)
    paths = [folder / f"{number}.npy" for number in range(len(lengths))]
    for path, part in zip(paths, np.split(whole, np.cumsum(lengths)[:-1]), strict=True):
        np.save(path, part)
    settle()
    return whole, paths


KEYS = [0, -1, 22, ..., slice(3, 30), slice(None, None, -3), [65, 0, 5, 5, 22], (..., 1), (7, 2, 3)]


def check_keys(data, whole):
    assert (data.shape, data.dtype) == (whole.shape, whole.dtype.newbyteorder("="))
    for key in KEYS:
        for found in (data[key], data.fetch(key), data.fetch(key, cache=False)):
            assert np.shape(found) == np.shape(whole[key])
            np.testing.assert_array_equal(found, whole[key])


@pytest.mark.parametrize("dtype", ["<i4", ">i2"])
def test_shards_are_joined_along_the_first_axis(tmp_path, dtype):
    whole, paths = save_shards(tmp_path, dtype=dtype)
    with gpuio.open(paths, device="cpu") as data:
        check_keys(data, whole)
        data.prefetch(2, 40).result()
        with pickle.loads(pickle.dumps(data)) as copy:
            check_keys(copy, whole)


def test_shards_may_differ_in_order_format_and_transport(tmp_path):
    whole, paths = save_shards(tmp_path)
    np.save(paths[2], np.asfortranarray(whole[5:22]))
    np.save(paths[1], np.array([]))
    paths[0].rename(tmp_path / "blob")
    paths[0].symlink_to("blob")
    with gpuio.Context(device="cpu") as ctx:
        ctx.write(region := f"mem://localhost/shard-{os.getpid()}.npy", paths[5].read_bytes())
        paths[5] = region
        with ctx.array(paths) as data:
            check_keys(data, whole)
        ctx.remove(region)


async def test_an_async_context_reads_simulated_shards(sim):
    whole = np.arange(300 * 7, dtype=np.uint16)
    for number, part in enumerate(whole.reshape(300, 7)):
        sim.put(f"/data/{number}", part)

    async with gpuio.Context(device="cpu") as ctx:
        data = await ctx.array([f"/data/{n}" for n in range(300)], dtype=np.uint16)
        assert np.array_equal(await data.fetch(slice(3, 2000)), whole[3:2000])
        found = [batch async for batch in gpuio.batches(data.windows(7), 64)]
        assert np.array_equal(np.concatenate(found).ravel(), whole)


@pytest.mark.parametrize("misfit", [np.zeros((2, 4, 3), "i4"), np.zeros((2, 3, 4), "f4"), 7])
def test_a_shard_that_does_not_fit_is_named(tmp_path, misfit):
    _, paths = save_shards(tmp_path)
    np.save(paths[3], misfit)
    with pytest.raises(gpuio.FormatError, match=r"/3\.npy "):
        gpuio.open(paths, device="cpu")


def test_bad_lists_are_refused(tmp_path):
    _, paths = save_shards(tmp_path)
    with pytest.raises(FileNotFoundError, match="missing"):
        gpuio.open([*paths, tmp_path / "missing.npy"], device="cpu")
    with pytest.raises(ValueError, match="empty"):
        gpuio.open([])
    with pytest.raises(ValueError, match="read-only"):
        gpuio.open(paths, mode="r+")
    with gpuio.open(paths, device="cpu") as data, pytest.raises(OSError, match="read-only"):
        data[0] = 1


def test_many_shards_past_2_to_the_32_items_fit_a_low_limit_on_open_files(tmp_path):
    count, length = 600, 8_000_000
    paths = [tmp_path / f"{number}.bin" for number in range(count)]
    for number, path in enumerate(paths):
        with path.open("wb") as file:
            file.seek(2 * (length - 1))
            file.write(np.uint16(number).tobytes())
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    before = len(os.listdir("/proc/self/fd"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + 128, limits[1]))
    try:
        with gpuio.Context(device="cpu") as ctx, ctx.array(paths, dtype="uint16") as data:
            assert len(data) == count * length > 2**32
            lasts = slice(length - 1, None, length)
            for found in (data[lasts], data.fetch(lasts, cache=False)):
                assert found.tolist() == list(range(count))
            assert data.windows(2, 1)[-1].tolist() == [0, count - 1]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(os.listdir("/proc/self/fd")) <= before


@pytest.mark.parametrize("how", ["index", "fetch", "uncached"])
def test_a_changed_shard_is_read_again_or_named(tmp_path, how):
    whole, paths = save_shards(tmp_path)
    with gpuio.open(paths, device="cpu") as data:
        read = data.__getitem__ if how == "index" else lambda k: data.fetch(k, cache=how == "fetch")
        assert np.array_equal(read([0, 6]), whole[[0, 6]])
        whole[5:22] *= -1
        np.save(paths[2], whole[5:22])
        assert np.array_equal(read([0, 6]), whole[[0, 6]])
        whole[5:22] += 1
        np.save(tmp_path / "new.npy", whole[5:22])
        os.replace(tmp_path / "new.npy", paths[2])
        assert np.array_equal(read([0, 6]), whole[[0, 6]])
        np.save(paths[2], whole[5:8])
        settle()
        with pytest.raises(gpuio.FormatError, match=r"/2\.npy "):
            read([0, 6])


def test_a_shard_is_read_by_its_name_though_its_folder_was_renamed(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "shard").write_text(name * 8)
    (link := tmp_path / "link").symlink_to("a")
    settle()
    with gpuio.open([link / "shard"], device="cpu") as data:
        (tmp_path / "a").rename(tmp_path / "old")
        (tmp_path / "b").rename(tmp_path / "a")
        link.unlink()
        link.symlink_to("old")
        assert data.fetch(..., cache=False).tobytes() == b"a" * 8


def test_a_pickle_notices_rows_that_moved_between_shards(tmp_path):
    _, paths = save_shards(tmp_path)
    with gpuio.open(paths, device="cpu") as data:
        pickled = pickle.dumps(data.windows(4))
    save_shards(tmp_path, LENGTHS[::-1])
    with pytest.raises(gpuio.FormatError, match="lengths"):
        pickle.loads(pickled)


def test_shuffled_windows_of_shards_reach_either_device(tmp_path, side):
    whole, paths = save_shards(tmp_path, [3000, 0, 6, 9000] * 20, row=())
    expected = whole.reshape(-1, 6)
    with side.context(cache_bytes="1MiB") as ctx, ctx.array(paths) as data:
        windows, rows = data.windows(6), np.arange(len(expected))
        for batch, numbers in gpuio.batches((windows, rows), 20_000, shuffle=True, epoch=0):
            assert np.array_equal(side.get(batch), expected[numbers])
        assert np.array_equal(side.get(data[2990:3010]), whole[2990:3010])
