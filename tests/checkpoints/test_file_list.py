"""Shards with no index: a folder must be surely whole, and a list of files is taken as given."""

import numpy as np
import pytest
from safetensors.numpy import save, save_file

from gpuio import FormatError
from gpuio.checkpoints import _shard
from tests.checkpoints.files import assert_same, weights


def numbered(folder, numbers, total, pattern="model-{:05}-of-{:05}.safetensors"):
    """Write a shard of one tensor for each number. Return their paths, and the tensors."""
    tensors = weights(len(numbers), (3,))
    paths = [folder / pattern.format(number, total) for number in numbers]
    for path, name in zip(paths, tensors, strict=True):
        save_file({name: tensors[name]}, path, {name: "here"})
    return paths, tensors


@pytest.mark.parametrize(("numbers", "total"), [([0, 1], 2), ([0], 1), ([1, 2, 3], 2)])
def test_shards_that_may_not_be_all_are_ambiguous(blocking, tmp_path, numbers, total):
    paths, tensors = numbered(tmp_path, numbers, total)
    for call in (blocking.load, blocking.inspect):
        with pytest.raises(FormatError, match=r"ambiguous.*list of files"):
            call(tmp_path)
    assert_same(blocking.load(paths), tensors)


@pytest.mark.parametrize("numbers", [[1, 2], [0, 1, 2]])
def test_shards_that_reach_their_count_load(blocking, tmp_path, numbers):
    _, tensors = numbered(tmp_path, numbers, 2)
    assert_same(blocking.load(tmp_path), tensors)


@pytest.mark.parametrize(
    "pattern",
    ["m-{:05}-of-{:05}.fp16.safetensors", "m_{}_of_{}.safetensors", "{}-of-{}.safetensors"],
)
def test_one_shard_of_two_is_not_taken_for_the_model(blocking, tmp_path, pattern):
    numbered(tmp_path, [1], 2, pattern)
    with pytest.raises(FormatError, match=f"{pattern.format(2, 2)}' is missing"):
        blocking.load(tmp_path)


def test_a_list_gives_the_tensors_of_its_files_in_order(side, tmp_path):
    paths, tensors = numbered(tmp_path, range(40), 40)
    with side.context() as ctx:
        assert_same(found := ctx.load(paths), tensors, side.get)
        contents = ctx.inspect(iter(paths))
        assert list(found) == list(contents.tensors) == list(contents.metadata) == list(tensors)
        into = {name: side.put(np.zeros_like(array)) for name, array in tensors.items()}
        assert_same(ctx.load(tuple(paths), into=into), tensors, side.get)


def test_a_list_may_mix_formats_and_transports(blocking, tmp_path, monkeypatch):
    monkeypatch.setattr(_shard, "MAX_SHARDS_KEPT_OPEN", 0)
    np.savez(path := tmp_path / "x.npz", a=np.arange(3), b=np.arange(4))
    blocking.expose("mem://localhost/c", np.frombuffer(bytearray(save({"c": np.arange(5)})), "u1"))
    found = blocking.load(
        [path, "mem://localhost/c"], names=["c", "a"], slices={"b": 0, "c": np.s_[3:]}
    )
    assert_same(found, {"a": np.arange(3), "c": np.arange(3, 5)})


def test_a_wrong_list_names_the_cause(blocking, tmp_path):
    (first, second), _ = numbered(tmp_path, [1, 2], 2)
    with pytest.raises(ValueError, match="empty"):
        blocking.load(tmp_path.glob("*.none"))
    with pytest.raises(TypeError, match="a path or a URI, not int"):
        blocking.load([first, 7])
    with pytest.raises(KeyError, match=r"00001-of-00002.safetensors \(and 1 more\) has no tensor"):
        blocking.load([first, second], names=["x"])
    with pytest.raises(FormatError, match=r"'layers\.0\.weight' is in two shards"):
        blocking.load([first, second, first])
    for wrong, error in [(tmp_path / "x", FileNotFoundError), (tmp_path, IsADirectoryError)]:
        with pytest.raises(error) as caught:
            blocking.load([first, wrong])
        assert caught.value.filename == str(wrong)
    (index := tmp_path / "index.json").write_text('{"weight_map": {}}')
    with pytest.raises(FormatError, match="pass it alone"):
        blocking.load([first, index])
