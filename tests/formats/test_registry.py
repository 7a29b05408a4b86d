"""A row in the table of formats is all that loads, inspections and arrays need."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuio
from gpuio import FormatError, formats
from gpuio.formats import FileFormat, Header, HeaderParser, TensorLayout, npy
from tests.checkpoints.files import saved

MAGIC = b"TOY1"
VALUES = np.arange(3000, dtype="<i4")
CONTENT = MAGIC + VALUES.tobytes() + len(VALUES).to_bytes(4, "little")
"""A format whose length is at its end, so that its parser must ask for more than the prefix."""


def scan_toy(prefix, size, wanted):
    if not prefix.startswith(MAGIC):
        raise FormatError("it is no toy")
    (footer,) = yield [(size - 4, 4)]
    layout = TensorLayout((int.from_bytes(footer, "little"),), VALUES.dtype, len(MAGIC))
    return Header({"values": layout}, {"by": "a test"})


@pytest.fixture
def blocking():
    """A blocking context, while the table has the format above."""
    toy = FileFormat("toy", ".toy", lambda prefix: prefix.startswith(MAGIC), scan_toy)
    formats.FORMATS.insert(0, toy)
    try:
        with gpuio.Context(device="cpu") as ctx:
            yield ctx
    finally:
        formats.FORMATS.remove(toy)


@pytest.mark.parametrize("name", ["x.TOY", "blob"])
def test_a_new_format_is_loaded_and_inspected(blocking, tmp_path, name):
    (path := tmp_path / name).write_bytes(CONTENT)
    assert_array_equal(blocking.load(path)["values"], VALUES)
    assert_array_equal(
        blocking.load([path], slices={"values": np.s_[7::2]})["values"], VALUES[7::2]
    )
    assert blocking.inspect(path) == ({"values": ((3000,), VALUES.dtype, 12000)}, {"by": "a test"})


@pytest.mark.parametrize("name", ["x.toy", "blob"])
def test_a_new_format_opens_as_an_array(blocking, tmp_path, name):
    (path := tmp_path / name).write_bytes(CONTENT)
    with blocking.array(path, name="values") as array:
        assert_array_equal(array[5:9], VALUES[5:9])


@pytest.mark.parametrize("name", ["blob", "x.npy", "x.npz", "x.json"])
def test_a_tensor_of_safetensors_opens_as_an_array_under_any_suffix(blocking, tmp_path, name):
    blocking.save(tmp_path / "saved", {"values": VALUES})
    with blocking.array((tmp_path / "saved").rename(tmp_path / name), name="values") as array:
        assert_array_equal(array[5:9], VALUES[5:9])


@pytest.mark.parametrize(
    ("name", "content", "why"),
    [
        ("x.npy", saved(np.save, VALUES), "holds one array: leave out name="),
        ("blob", saved(np.save, VALUES), "holds one array: leave out name="),
        ("x.npz", saved(np.savez, VALUES), r"only load\(\) reads the \.npz format"),
        ("x.json", b'{"weight_map": {}}', r"only load\(\) reads the index format"),
        ("blob", bytes(100), "not a safetensors file"),
    ],
    ids=["npy", "npy with no suffix", "npz", "index", "zeros"],
)
def test_an_array_s_name_is_refused_with_the_real_cause(blocking, tmp_path, name, content, why):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(FormatError, match=f"{name}: .*{why}"):
        blocking.array(path, name="arr_0")


def test_a_new_format_s_refusal_names_the_file(blocking, tmp_path):
    (path := tmp_path / "x.toy").write_bytes(b"other")
    with pytest.raises(FormatError, match=r"x\.toy: it is no toy"):
        blocking.load(path)


def test_no_other_format_is_saved_under_a_new_format_s_suffix(blocking, tmp_path):
    with pytest.raises(ValueError, match=r"several as \.safetensors"):
        blocking.save(tmp_path / "x.toy", {"values": VALUES})


def test_room_admits_tensors_beyond_the_end_but_no_header():
    data = saved(np.save, VALUES)
    assert HeaderParser(npy.FORMAT, data[:200], 200, room=len(data)).header.tensors
    with pytest.raises(FormatError, match="it is 50 bytes long"):
        HeaderParser(npy.FORMAT, data[:50], 50, room=len(data))


@pytest.mark.parametrize(
    ("start", "size", "expected"),
    [
        (saved(np.save, VALUES), 20000, True),
        (saved(np.savez, VALUES), 20000, True),
        (b'\x10\0\0\0\0\0\0\0{"a"', 100, True),
        (b'{\0\0\0\0\0\0\0{"a"', 200, True),
        (b'\x10\0\0\0\0\0\0\0{"a"', 12, False),
        (b'\0\0\0\0\0\0\0\0{"a"', 100, False),
        (b'{"weight_map": {}}', 100, False),
        (bytes(64), 100, False),
    ],
    ids=["npy", "npz", "safetensors", "brace", "too short", "uncommitted", "index", "zeros"],
)
def test_a_checkpoint_is_known_by_its_start(start, size, expected):
    assert formats.starts_like_tensors(start[: formats.PREFIX_BYTES], size) == expected
