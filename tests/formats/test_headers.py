"""NumPy and the safetensors library are the oracles."""

import ast
import contextlib
import gzip
import io
import json
import pickle
import re
import warnings

import hypothesis.extra.numpy as hnp
import numpy as np
import pytest
import safetensors as library
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save as save_safetensors

import gpuio
from gpuio import FormatError
from gpuio.formats import PREFIX_BYTES, _json, _literals, npy, safetensors


def parse(kind, data):
    return kind.parse(data[: kind.header_bytes(data[:PREFIX_BYTES], len(data))], len(data))


def values(data, tensor):
    return np.ndarray(tensor.shape, tensor.dtype, data, tensor.offset, tensor.strides)


def saved(array, version=None):
    np.lib.format.write_array(file := io.BytesIO(), array, version)
    return file.getvalue()


def npy_with(text, data=b""):
    return npy.MAGIC + b"\2\0" + len(text).to_bytes(4, "little") + text.encode() + data


def safetensors_with(header, data=b""):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(dtype="U8", shape=(4,), span=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": span}


@given(
    hnp.arrays(hnp.scalar_dtypes() | hnp.array_dtypes(), hnp.array_shapes(min_dims=0, min_side=0)),
    st.sampled_from("CF"),
    st.sampled_from([(1, 0), (2, 0), (3, 0)]),
)
def test_what_numpy_saves_is_found(array, order, version):
    data = saved(np.asarray(array, order=order), (3, 0) if array.dtype.names else version)
    found = values(data, parse(npy, data))
    assert (found.shape, found.dtype) == (array.shape, array.dtype)
    assert found.tobytes() == array.tobytes()


def test_a_header_from_python_2_is_understood():
    text = "{'descr': [('a1L', '<i2')], 'fortran_order': False, 'shape': (2L, 1L), }"
    tensor = parse(npy, npy_with(text, bytes(4)))
    assert (tensor.shape, tensor.dtype.names) == ((2, 1), ("a1L",))


@pytest.mark.parametrize("dtype", ["<f4", ">i8", "?", [("größe", "f2"), ("名", "u1", (3,))]])
def test_numpy_loads_the_header_that_we_write(dtype):
    array = np.ones((3, 2), dtype)
    header = npy.header_for(array.shape, array.dtype)
    assert len(header) % npy.DATA_ALIGNMENT == 0
    assert np.array_equal(np.load(io.BytesIO(header + array.tobytes())), array)


def numpy_loads(data):
    try:
        return np.load(io.BytesIO(data))
    except ValueError:
        return None


@pytest.mark.parametrize("letter", ["f", "é", "名"])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_numpy_loads_our_header_whenever_it_loads_its_own(letter, shape):
    outcomes = set()
    for length in [*range(8000, 9800, 75), *range(9860, 9960)]:
        array = np.ones(shape, [(letter * length, "u1")])
        with warnings.catch_warnings(action="ignore"):  # NumPy warns when it writes version 3.
            is_loadable = numpy_loads(saved(array)) is not None
        header = npy.header_for(shape, array.dtype)
        assert len(header) % npy.NUMPY_ALIGNMENT == 0
        assert not is_loadable or np.array_equal(numpy_loads(header + array.tobytes()), array)
        outcomes.add(is_loadable)
    assert outcomes == {True, False}


def test_numpy_loads_a_record_of_400_fields_from_save_and_from_open(tmp_path):
    array = np.ones(3, [(f"field_{n}", "<f4") for n in range(400)])
    with gpuio.Context(device="cpu") as ctx:
        ctx.save(tmp_path / "saved.npy", array)
    with gpuio.open(tmp_path / "made.npy", (3,), array.dtype, mode="w+", device="cpu") as made:
        made[:] = array
    for name in ("saved.npy", "made.npy"):
        assert np.array_equal(np.load(tmp_path / name), array)


@settings(max_examples=30)
@given(hnp.nested_dtypes(max_leaves=5))
def test_any_record_goes_both_ways_between_numpy_and_us(dtype):
    with warnings.catch_warnings(action="ignore"):
        data = saved(array := np.zeros(2, dtype))
    assert parse(npy, data).dtype == dtype
    assert np.load(io.BytesIO(npy.header_for((2,), dtype) + array.tobytes())).dtype == dtype


def test_a_header_that_we_could_not_read_is_not_written():
    with pytest.raises(ValueError, match="so many fields"):
        npy.header_for((1,), np.dtype([("f" * npy.MAX_HEADER_BYTES, "u1")]))
    with pytest.raises(ValueError, match="cannot hold"):
        npy.header_for((1,), np.dtype([((frozenset(), "title that is no literal"), "u1")]))


LITERALS = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.binary(max_size=4)
    | st.text(st.characters() | st.sampled_from("'\"\\\ud800"), max_size=6),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@given(LITERALS)
def test_a_literal_is_read_as_python_reads_it(value):
    assert repr(_literals.parse(repr(value))) == repr(ast.literal_eval(repr(value)))


@given(
    st.text('[]{}"\\a', max_size=8), st.integers(_json.MAX_JSON_DEPTH - 1, _json.MAX_JSON_DEPTH + 1)
)
def test_brackets_in_json_s_strings_do_not_count_as_depth(string, depth):
    text = f"[{json.dumps(string)}," * depth + "0" + "]" * depth
    if depth <= _json.MAX_JSON_DEPTH:
        _json.check_depth(text.encode())
    else:
        with pytest.raises(ValueError, match="levels deep"):
            _json.check_depth(text.encode())


def test_what_the_safetensors_library_saves_is_found():
    names = [name for name in safetensors.DTYPES.values() if not re.match("bfloat|float8", name)]
    arrays = {name: np.arange(6).reshape(2, 3).astype(name) for name in names}
    arrays |= {"scalar": np.array(1.5), "empty": np.zeros((0, 3)), 'a "name"\n名': np.ones(1)}
    data = save_safetensors(arrays, {"format": "np"})
    header = parse(safetensors, data)
    assert (header.metadata, header.tensors.keys()) == ({"format": "np"}, arrays.keys())
    for name, tensor in header.tensors.items():
        np.testing.assert_array_equal(values(data, tensor), arrays[name], strict=True)


def test_every_dtype_of_the_library_is_known_and_has_its_size():
    with pytest.raises(library.SafetensorError) as refusal:
        library.deserialize(safetensors_with({"x": entry("?")}))
    codes = re.findall(r"`(\w+)`", str(refusal.value))
    assert "BF16" in codes
    for code in codes:
        nbytes = safetensors.PACKED_BITS.get(code) or 8 * _itemsize(code)
        data = safetensors_with({"x": entry(code, (2, 4), (0, nbytes))}, bytes(nbytes))
        assert library.deserialize(data)
        tensor = parse(safetensors, data).tensors["x"]
        assert (tensor.nbytes, tensor.shape[0]) == (nbytes, 2)


def _itemsize(code):
    return int(re.search(r"\d+|$", code)[0] or 8) // 8


def test_50_000_tensors_are_parsed():
    header = {f"t{i}": entry(shape=(1,), span=(i, i + 1)) for i in range(50_000)}
    assert len(parse(safetensors, safetensors_with(header, bytes(50_000))).tensors) == 50_000


@pytest.mark.parametrize("kind", [npy, safetensors])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>404</html>", "HTML"),
        (b"<?xml version='1.0'?><Error/>", "XML"),
        (b'{"error": "Entry not found"}', "JSON"),
        (pickle.dumps({"a": 1}), "pickle"),
        (b"PK\3\4" + bytes(99), "zip"),
        (gzip.compress(b"x", mtime=0), "gzip"),
        (b"", "empty"),
        (bytes(100), "is not a"),
    ],
)
def test_another_kind_of_file_is_named(kind, data, cause):
    with pytest.raises(FormatError, match=cause):
        parse(kind, data)


GOOD = {npy: saved(np.arange(9)), safetensors: save_safetensors({"a": np.arange(9)})}


@pytest.mark.parametrize("kind", GOOD)
def test_a_file_that_is_cut_anywhere_is_refused(kind):
    for size in range(len(GOOD[kind])):
        with pytest.raises(FormatError, match="cut short" if size > 12 else None):
            parse(kind, GOOD[kind][:size])


@pytest.mark.parametrize(
    ("kind", "data", "cause"),
    [
        (npy, saved(np.array([{}], object)), "Python objects"),
        (npy, npy.MAGIC + b"\4\0" + bytes(9), "version 4"),
        (npy, npy.MAGIC + b"\2\0\xff\xff\xff\xff", "limit"),
        (npy, npy_with("__import__('os')"), "no Python literal"),
        (npy, npy_with("(" * 100_000), "no Python literal"),
        (npy, npy_with("-" * 100_000 + "1"), "no Python literal"),
        (npy, npy_with("{'descr': 'f4', 'fortran_order': False, 'shape': (-1,)}"), "shape"),
        (npy, npy_with("{'descr': 'x9', 'fortran_order': False, 'shape': ()}"), "no dtype"),
        (safetensors, (1 << 62).to_bytes(8, "little") + b"{}", "limit"),
        (safetensors, safetensors_with({"a": entry(), "b": entry(span=(2, 6))}), "overlap"),
        (safetensors, safetensors_with({"a": entry(span=(0, 5))}, bytes(5)), "do not fit"),
        (safetensors, safetensors_with({"a": entry(span=(-4, 0))}), "do not fit"),
        (safetensors, safetensors_with({"a": entry(shape=(1 << 40, 1 << 40))}), "shape"),
        (safetensors, safetensors_with({"a": entry("F128", span=(4, 0))}), "no range of bytes"),
        (safetensors, safetensors_with('{"a": {}, "a": {}}'), "twice"),
        (safetensors, safetensors_with('{"a":' + "[" * 100_000), "not JSON"),
        (safetensors, safetensors_with({"__metadata__": {"a": 1}}), "metadata"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_says_what_is_wrong(kind, data, cause):
    with pytest.raises(FormatError, match=cause):
        parse(kind, data)


def _lies_within(kind, data):
    with contextlib.suppress(FormatError):
        found = parse(kind, data)
        tensors = [found] if kind is npy else found.tensors.values()
        return all(t.offset + t.nbytes <= len(data) for t in tensors if t.nbytes)
    return True


@pytest.mark.parametrize("kind", GOOD)
@settings(max_examples=500)
@given(st.lists(st.tuples(st.integers(0, 127), st.sampled_from(b"\0\xff09-.,:'\"{}[]()eL\\ "))))
def test_a_mangled_header_is_refused_or_stays_within_the_file(kind, changes):
    data = bytearray(GOOD[kind])
    for at, byte in changes:
        data[at] = byte
    assert _lies_within(kind, bytes(data))


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.sampled_from(["U8", "F4", "<f4", "O", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("a"), inner),
    max_leaves=5,
)


@settings(max_examples=300)
@given(ANYTHING, ANYTHING, ANYTHING)
def test_a_header_with_any_fields_is_refused_or_stays_within_the_file(a, b, c):
    text = repr({"descr": a, "shape": b, "fortran_order": bool(c)})
    assert _lies_within(npy, npy_with(text, bytes(64)))
    for header in ({"x": entry(a, b, c)}, {"x": a, "__metadata__": b}):
        assert _lies_within(safetensors, safetensors_with(header, bytes(64)))
