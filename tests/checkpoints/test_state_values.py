"""The values of Python and NumPy that nested state may hold, and each version of its format."""

import argparse
import collections
import contextlib
import enum
import io
import json
import os
import pathlib
import random
import sys
import types
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import gpuio
from gpuio.formats import _collisions, python_values, state, state_writer

FIXTURES = pathlib.Path(__file__).parent / "fixtures"
LONG = bytes(range(256)) * 257


class Point(NamedTuple):
    x: object
    shape: object = None
    dtype: object = None


class Noisy(collections.namedtuple("Noisy", "a")):
    def __hash__(self):
        raise AssertionError("a load has run this")


class Color(enum.Enum):
    RED = 1


@pytest.fixture
def file(tmp_path):
    return tmp_path / "x.safetensors"


def with_tree(file, tree, **tensors):
    stored = {"version": 2, "tree": tree, "host": [], "framework": "numpy", "others": {}}
    save_file(tensors, file, {"gpuio.state": json.dumps(stored)})
    return file


HASHABLE = [
    b"",
    b"\0\xff",
    frozenset({1, "a", (2, b"b"), frozenset({None})}),
    complex(1.5, float("-inf")),
    range(1, 10**30, 3),
    pathlib.Path("/data/run 1"),
    pathlib.PureWindowsPath("C:/data"),
    np.dtype(">f4"),
    np.dtype("M8[ns]"),
    Point(1, (2,), "f4"),
]
MUTABLE = [
    LONG,
    bytearray(b"abc"),
    bytearray(LONG),
    set(),
    {0.5, np.int8(3)},
    slice(None, 4, 2),
    collections.deque([np.ones(2), [b"a"]], maxlen=5),
    argparse.Namespace(lr=0.1, dtype="bf16", shape=[1], mean=np.zeros(2)),
    types.SimpleNamespace(a={"b": (1,)}),
    Point(np.arange(3), [Point(np.ones(1))]),
]


def test_every_kind_of_value_comes_back_and_the_library_opens_the_file(blocking, file):
    saved = {"values": HASHABLE + MUTABLE, "keys": dict.fromkeys(HASHABLE, np.ones(1))}
    blocking.save(file, saved)
    found = blocking.load(file)
    assert list(found["keys"]) == HASHABLE
    for new, old in zip(found["values"], saved["values"], strict=True):
        assert type(new) is type(old)
        assert new == old if isinstance(old, set | frozenset) else repr(new) == repr(old)
    assert load_file(file)["values.10.bytes"].tobytes() == LONG


@pytest.mark.parametrize("data", [b"short", LONG], ids=len)
def test_a_bytes_io_keeps_its_position_and_may_change_after_the_call(blocking, file, data):
    saved = {"io": io.BytesIO(data), "array": bytearray(data), "set": {1}}
    saved["io"].seek(3)
    saving = blocking.save(file, saved, wait=False)
    saved["io"].write(b"x")
    saved["array"].clear()
    saved["set"].add(2)
    saving.result()
    found = blocking.load(file)
    assert (found["io"].tell(), found["io"].getvalue()) == (3, data)
    assert (found["array"], found["set"]) == (data, {1})


def test_module_metadata_holds_such_values_and_finds_its_dict_among_them(blocking, file):
    (inner := collections.OrderedDict(w=np.ones(1)))._metadata = {"": {"id": b"a", "seen": {1}}}
    before = [Point((), {}), {(1,), 2}, collections.deque([[]]), {Point(()): 0}]
    blocking.save(file, [*before, argparse.Namespace(model=inner)])
    assert blocking.load(file)[-1].model._metadata == inner._metadata


def test_a_named_tuple_is_filled_in_place_by_position(blocking, file):
    blocking.save(file, {"p": Point(np.arange(3))})
    assert list(blocking.inspect(file).tensors) == ["p.0"]
    into = {"p": Point(np.zeros(3, int))}
    assert blocking.load(file, into=into)["p"].x.tolist() == [0, 1, 2]


def test_a_named_tuple_whose_class_is_not_imported_keeps_its_fields(blocking, file, monkeypatch):
    monkeypatch.delitem(sys.modules, "this", raising=False)
    nodes = [{"named_tuple": ["this Outer.Pair a b", 1, b]} for b in ({"tensor": "w"}, 2)]
    first, second = blocking.load(with_tree(file, nodes, w=np.ones(1)))
    assert (first.a, first.b, first._fields) == (1, 1, ("a", "b")) and type(first) is type(second)
    assert repr(first).startswith("Pair(a=1") and "this" not in sys.modules

    blocking.save(file, [first])  # The class that it stands for is not forgotten.
    with safe_open(file, "np") as opened:
        assert "this Outer.Pair a b" in opened.metadata()["gpuio.state"]


@pytest.mark.parametrize(
    "text",
    [f"{__name__} Noisy a", f"{__name__} Point a", "os system a", "lazy Pair a", "os x a=print()"],
)
def test_the_class_of_a_named_tuple_makes_a_load_run_nothing(blocking, file, monkeypatch, text):
    monkeypatch.setitem(sys.modules, "lazy", lazy := types.ModuleType("lazy"))
    lazy.__getattr__ = pytest.fail
    (key,) = blocking.load(with_tree(file, {"dict": [[{"named_tuple": [text, 5]}, 0]]}))
    assert key == (5,) and type(key) not in (Noisy, Point)


def test_the_classes_of_named_tuples_are_limited_in_both_directions(blocking, file, monkeypatch):
    monkeypatch.setattr(python_values, "MAX_NAMED_TUPLE_FIELDS", 100)
    with pytest.raises(gpuio.FormatError, match="named tuples whose classes"):
        blocking.load(with_tree(file, [{"named_tuple": [f"m T{n} a", 0]} for n in range(10)]))
    with pytest.raises(ValueError, match="named tuples whose classes"):
        blocking.save(file, [collections.namedtuple(f"T{n}", "a")(0) for n in range(10)])
    blocking.save(file, saved := [Point(n) for n in range(200)])
    assert blocking.load(file) == saved


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (Color.RED, r"state\['a'\]\[0\] is of the type Color"),
        (len, "builtin_function_or_method, which only a pickle can hold"),
        (np.random.default_rng(), "Generator.*the state of its bit_generator"),
        (random.Random(), r"Random.*getstate\(\)"),
        (np.dtype([("a", "f4")]), "VoidDType"),
        (np.datetime64("2020"), "datetime64"),
        ({LONG: 1}, "very long bytes, in a key or a set"),
        ({(object(),)}, "of the type object"),
        (np.array(["text"]), "cannot hold 'a.0', of the dtype <U4"),
    ],
    ids=range(9),
)
def test_anything_else_is_refused_by_name(blocking, tmp_path, value, words):
    with pytest.raises((TypeError, ValueError), match=words):
        blocking.save(tmp_path / "x", {"a": [value]})
    assert not os.listdir(tmp_path)


def test_a_small_file_cannot_have_a_tensor_copied_many_times(blocking, file):
    with pytest.raises(gpuio.FormatError, match="damaged"):
        blocking.load(with_tree(file, [{"bytes": [{"tensor": "w"}]}] * 2, w=np.ones(1, "u1")))


def test_the_deepest_state_that_is_saved_loads(blocking, file):
    for wrap in (lambda v: {"a": v}, Point, lambda v: types.SimpleNamespace(a=v), lambda v: (v,)):
        value = deepest = frozenset({b"a"})
        with pytest.raises(ValueError, match="levels deep"):
            while True:
                state_writer.EncodedState([value := wrap(value)])
                deepest = value
        blocking.save(file, [deepest])
        assert blocking.load(file) == [deepest]


@pytest.mark.parametrize("count", [1000, 2100])
def test_members_that_collide_in_a_set_are_refused_in_both_directions(blocking, file, count):
    members = [n * sys.hash_info.modulus for n in range(count)]
    with pytest.raises(gpuio.FormatError, match="hashes collide"):
        blocking.load(with_tree(file, [{"set": members}]))
    with pytest.raises(ValueError, match=r"state\['ids'\].*hashes collide"):
        blocking.save(file, {"ids": set(members)})


@pytest.mark.parametrize("shift", [0, 11, 44])
def test_the_slots_of_a_set_are_counted_as_python_fills_them(monkeypatch, shift):
    count_probes, tables = _collisions._count_probes, []

    def noting(hashes, *rest):
        probes, owners = count_probes(hashes, *rest)
        tables.append(hashes[owners[owners < hashes.size]].tolist())
        return probes, owners

    monkeypatch.setattr(_collisions, "_count_probes", noting)
    first = random.Random(0).sample(range(2038), 1229)  # These have their own slots in any table.
    members = sorted(first) + [
        n + 1 << shift for n in random.Random(1).sample(range(2048, 99999), 9000)
    ]
    assert _collisions.CollisionBudget().admits(members, is_set=True)
    assert tables[-1] == list(set(iter(members)))


WORDS = st.sampled_from([*state._MAKERS, "set", "frozenset", "named_tuple", "tuple", "dict"])
LEAVES = st.sampled_from([None, 0, -1, 1.5, "", "YQ==", "m T a", "PosixPath", {"tensor": "w"}])
NODES = st.recursive(
    LEAVES,
    lambda inner: (
        st.builds(lambda *pair: dict([pair]), WORDS, st.lists(inner, max_size=3))
        | st.lists(inner, max_size=2)
    ),
    max_leaves=6,
)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(NODES)
def test_any_node_is_a_value_or_is_refused(node):
    stored = {"version": 2, "tree": [node], "host": [], "framework": None, "others": {}}
    with contextlib.suppress(gpuio.FormatError, gpuio.UnavailableError):
        tree = state.tree_of({"gpuio.state": json.dumps(stored)}, {"w"})
        assert len(tree.rebuild({"w": np.zeros(1)})) == 1


def test_complex128_is_a_dtype_like_any_other(side, file):
    values = np.arange(24).reshape(4, 6) * (1 + 2j)
    saved = {"a": values, "strided": values[:, ::2], "one": np.array(3j), "pairs": np.ones((4, 2))}
    with side.context() as ctx:
        ctx.save(file, saved | {"a": side.put(values)})
        for name, found in ctx.load(file, device=side.device).items():
            np.testing.assert_array_equal(side.get(found), saved[name], strict=True)
        assert ctx.inspect(file) == (
            {name: (a.shape, a.dtype, a.nbytes) for name, a in saved.items()},
            {"format": "pt"},
        )
        into = {"a": side.put(np.zeros((4, 2), "c16"))}
        ctx.load(file, names=["a"], slices={"a": np.s_[..., 1:3]}, into=into)
        assert (side.get(into["a"]) == values[:, 1:3]).all()
    assert (load_file(file)["a"] == np.stack((values.real, values.imag), -1)).all()


def test_the_list_of_complex128_tensors_is_checked(blocking, file):
    tensors = {"a": np.ones(2), "b": np.ones(3)}
    save_file(tensors, file, {"gpuio.dtypes": '{"version":1,"complex128":["a","b","gone"]}'})
    assert [each.dtype for each in blocking.load(file).values()] == ["c16", "f8"]
    for text, words in (
        ('{"version":2}', "upgrade"),
        ('{"version":1}', "damaged"),
        ("[", "damaged"),
    ):
        save_file(tensors, file, {"gpuio.dtypes": text})
        with pytest.raises(gpuio.FormatError, match=words):
            blocking.load(file)


def test_numpy_s_random_states_stay_on_the_host_wherever_the_rest_goes(on_gpu, file):
    legacy, philox = np.random.RandomState(1), np.random.Philox(2)
    saved = {"w": on_gpu.put(np.ones(2)), "python": random.Random(3).getstate()}
    saved |= {"legacy": legacy.get_state(), "philox": philox.state, "mean": np.ones(2)}
    with on_gpu.context() as ctx:
        ctx.save(file, saved)
        assert type(ctx.load(file)["mean"]) is np.ndarray
        found = ctx.load(file, device="cuda:0")
    assert on_gpu.get(found["w"]).all() and on_gpu.get(found["mean"]).all()
    (new_legacy := np.random.RandomState()).set_state(found["legacy"])
    (new_philox := np.random.Philox()).state = found["philox"]
    assert new_legacy.rand() == legacy.rand() and new_philox.random_raw() == philox.random_raw()
    assert found["python"] == saved["python"]


@pytest.mark.parametrize("options", [{}, {"max_shard_bytes": 1}])
def test_a_flat_dict_keeps_what_was_on_the_host_there(on_gpu, tmp_path, options):
    with on_gpu.context() as ctx:
        ctx.save(tmp_path / "x", {"w": on_gpu.put(np.ones(2)), "rng": np.arange(3)}, **options)
        found = ctx.load(tmp_path / "x")
        assert ctx.inspect(tmp_path / "x").metadata["format"] == "pt"
    assert type(found["rng"]) is np.ndarray and found["rng"].tolist() == [0, 1, 2]
    assert type(found["w"]) is not np.ndarray and on_gpu.get(found["w"]).all()


def test_an_empty_tensor_does_not_make_a_flat_dict_mixed(on_gpu, file):
    with on_gpu.context() as ctx:
        ctx.save(file, {"w": on_gpu.put(np.ones(2)), "empty": on_gpu.put(np.ones(0))})
        assert not ctx.inspect(file).metadata


def state_of_version(version):
    model = collections.OrderedDict(w=np.arange(6, dtype="f4").reshape(2, 3))
    model._metadata = collections.OrderedDict({"": {"version": 1}})
    made = {"model": model, "model.w": np.arange(2, dtype="i2"), "step": 7}
    made[1, None] = [0.5, float("inf"), "text", True]
    made |= {"best": np.float32(0.25), "seen": collections.Counter(a=2), "shape": (2, (3,))}
    if version > 1:
        made["values"] = [*HASHABLE[:2], frozenset({1}), *HASHABLE[3:-1], bytearray(b"a"), {2}]
        made["more"] = [*MUTABLE[5:-1], np.array([1 + 2j]), os.terminal_size((3, 4))]
    return made


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_each_version_opens_and_is_written_as_it_was(blocking, file, version):
    fixture, saved = FIXTURES / f"state_v{version}.safetensors", state_of_version(version)
    found = blocking.load(fixture)
    assert repr(found) == repr(saved).replace("os.terminal_size", "terminal_size")
    assert found["model"]._metadata == saved["model"]._metadata
    blocking.save(file, saved)
    assert file.read_bytes() == fixture.read_bytes()
