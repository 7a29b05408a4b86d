"""Nested state: its stored layouts, the matching of its paths, and the cost of a bad one."""

import collections
import contextlib
import itertools
import json
import sys
import time
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import gpuio
from gpuio.formats import state
from gpuio.formats._collisions import CollisionBudget

MODULUS = sys.hash_info.modulus
"""Numbers that differ by a multiple of this have the same hash."""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "x.safetensors"


def state_dict(version=2, **tensors):
    """A dict with the attribute that PyTorch's `state_dict()` has."""
    made = collections.OrderedDict(tensors)
    made._metadata = collections.OrderedDict({"": {"version": 1}, "norm": {"version": version}})
    return made


def tree_text(tree, host=()):
    return json.dumps({"version": 1, "tree": tree, "host": host}, separators=(",", ":"))


def tree_of(text, names):
    return state.tree_of({"gpuio.state": text}, names)


def test_a_state_dict_keeps_its_module_metadata(blocking, file):
    blocking.save(file, saved := state_dict(b=np.ones(1, "u1"), a=np.ones(2)))
    found = blocking.load(file)
    assert repr(found) == repr(saved) and found._metadata == saved._metadata
    assert blocking.load(file, names=["a"])._metadata == saved._metadata
    assert load_file(file).keys() == {"a", "b"}


def test_each_nested_state_dict_keeps_its_own_module_metadata(blocking, file):
    saved = [{(1, 2): (state_dict(3, w=np.ones(1)), {})}, state_dict(4, step=7)]
    blocking.save(file, saved)
    found = blocking.load(file)
    assert repr(found) == repr(saved)
    assert found[0][1, 2][0]._metadata["norm"] == {"version": 3}
    assert found[1]._metadata["norm"] == {"version": 4}
    assert not hasattr(blocking.load(file, names=["0.(1, 2).0.w"]), "_metadata")


def test_the_module_metadata_of_shards_is_joined(blocking, tmp_path):
    first, second = state_dict(a=np.ones(1)), state_dict(b=np.ones(1))
    second._metadata = {"head": {"version": 5}}
    blocking.save(tmp_path / "m-1-of-2.safetensors", first)
    blocking.save(tmp_path / "m-2-of-2.safetensors", second)
    assert blocking.load(tmp_path)._metadata == first._metadata | second._metadata


def test_the_first_version_of_module_metadata_is_written_and_opens(blocking, file):
    text = (
        '{"version":1,"dicts":[[0,{"ordered_dict":[["",{"dict":[["version",1]]}],'
        '["norm",{"dict":[["version",2]]}]]}]]}'
    )
    blocking.save(file, saved := state_dict(w=np.ones(2)))
    with safe_open(file, "np") as opened:
        assert opened.metadata() == {"format": "pt", "gpuio.modules": text}
    save_file(dict(saved), file, {"gpuio.modules": text})
    assert blocking.load(file)._metadata == saved._metadata

    for wrong, words in (('{"version":3}', "version 3.*upgrade"), (text[:-9], "damaged")):
        save_file(dict(saved), file, {"gpuio.modules": wrong})
        with pytest.raises(gpuio.FormatError, match=words):
            blocking.load(file)
        assert blocking.load(file, names=["w"])["w"].tolist() == [1, 1]


@pytest.mark.parametrize("value", [object(), np.ones(1)])
def test_module_metadata_that_cannot_be_kept_is_refused(blocking, file, value):
    with pytest.raises(TypeError, match=r"state\['model'\]\._metadata"):
        blocking.save(file, {"model": state_dict(value)})


def test_a_file_with_the_first_layout_is_matched_by_path(blocking, file):
    text = (
        '{"version":1,"tree":{"dict":[["a.b",{"tensor":"a.b"}],'
        '["a",{"dict":[["b",{"tensor":"a.b~1"}]]}]]},"host":[]}'
    )
    save_file({"a.b": np.ones(1), "a.b~1": np.full(1, 2.0)}, file, {"gpuio.state": text})
    into = {"a": {"b": np.zeros(1)}, "a.b": np.zeros(1)}
    loading = blocking.load(file, into=into, wait=False)
    assert loading.ready("a.b~1").result() is into["a"]["b"]
    loading.result()
    assert (into["a.b"], into["a"]["b"]) == (1, 2)


def test_paths_with_one_name_are_told_apart_in_any_order(blocking, file):
    def nested(order, values):
        branches = [
            ("0.1", values[0]),
            ("0", {"1": values[1], 1: values[2]}),
            (0, [None, values[3]]),
            ("0.1~1", values[4]),
        ]
        return dict(branches[index] for index in order)

    blocking.save(file, nested(range(4), [np.full(1, n) for n in range(5)]))
    for order in itertools.permutations(range(4)):
        blocking.load(file, into=nested(order, outs := [np.full(1, -1) for _ in range(5)]))
        assert np.concatenate(outs).tolist() == [0, 1, 2, 3, 4]


def test_a_part_is_matched_by_path_and_chosen_by_the_file_s_names(blocking, file):
    blocking.save(file, {"a.b": np.ones(1), "a": {"b": np.full(1, 2.0)}})
    loading = blocking.load(file, into={"a": {"b": np.zeros(1)}}, strict=False, wait=False)
    assert loading.result()["a"]["b"] == 2 and loading.unexpected == ["a.b"]
    assert blocking.load(file, into={"a": {"b": np.zeros(1)}}, names=["a.b~1"])["a"]["b"] == 2

    into = blocking.load(file, into={"a": {"b": np.zeros(1)}, "a.b": np.zeros(1)}, names=["a.b"])
    assert (into["a.b"], into["a"]["b"]) == (1, 0)
    with pytest.raises(ValueError, match=r"'a\.b': it is among the names, but not in into"):
        blocking.load(file, into={"a": {"b": np.zeros(1)}}, names=["a.b"])


def test_flat_and_nested_names_fill_each_other(blocking, file):
    blocking.save(file, {"a.0": np.ones(1)})
    assert blocking.load(file, into={"a": [np.zeros(1)]})["a"][0] == 1

    blocking.save(file, {"a": {"b": np.ones(1)}, "a.b": np.full(1, 2.0), "c": [np.full(1, 3.0)]})
    into = {name: np.zeros(1) for name in blocking.inspect(file).tensors}
    assert blocking.load(file, into=into) == load_file(file)


def test_a_name_that_two_paths_could_mean_fills_only_the_exact_one(blocking, file):
    blocking.save(file, {"a.b": np.ones(1), "a.b.c": np.ones(1)})
    into = {"a": {"b": np.zeros(1), "b.c": np.zeros(1)}, "a.b": np.zeros(1)}
    loading = blocking.load(file, into=into, strict=False, wait=False)
    loading.result()
    assert (into["a.b"], into["a"]["b"], into["a"]["b.c"]) == (1, 0, 1)
    assert loading.missing == ["a.b~1"]

    blocking.save(file, {"a": {"b.c": np.ones(1), "b": {"c": np.full(1, 2.0)}}})
    with pytest.raises(KeyError, match="has no tensor"):
        blocking.load(file, into={"a.b": {"c": np.zeros(1)}}, strict=False)


def keys_of_one_probe_sequence(count):
    """Integers with different hashes, for which a dict nevertheless tries the same slots."""
    mask = (1 << (count * 3 // 2).bit_length()) - 1
    chain = [1]
    while len(chain) < count // 2:
        chain.append((chain[-1] * 5 + 1) & mask)
    in_chain = np.zeros(mask + 1, bool)
    in_chain[chain] = True
    keys = perturb = np.arange(mask + 1, 1 << 22)
    slots = keys & mask
    for _ in range(6):
        keys, perturb, slots = (each[in_chain[slots]] for each in (keys, perturb, slots))
        perturb = perturb >> 5
        slots = (slots * 5 + perturb + 1) & mask
    return chain + keys[: count // 2].tolist()


def complex_keys(count):
    numbers = (np.complex128(complex(-sys.hash_info.imag * n, n)) for n in range(count))
    return [{"numpy": ["<c16", number.tobytes().hex()]} for number in numbers]


SLOW_KEYS = {
    "integers": lambda: [n * MODULUS for n in range(40_000)],
    "tuples": lambda: [{"tuple": ["a", n * MODULUS]} for n in range(20_000)],
    "floats": lambda: [
        {"tuple": list(floats)}
        for floats in itertools.product([2.0 ** (61 * n) for n in range(-12, 12)], repeat=3)
    ],
    "long tuples": lambda: [{"tuple": [0.5] * 500 + [n * MODULUS]} for n in range(400)],
    "complex numbers": lambda: complex_keys(15_000),
    "one probe sequence": lambda: keys_of_one_probe_sequence(80_000),
}


@pytest.mark.parametrize("keys", SLOW_KEYS)
def test_keys_that_collide_in_a_dict_are_refused(blocking, file, keys):
    tree = {"dict": [[key, 0] for key in SLOW_KEYS[keys]()]}
    save_file({"w": np.ones(1)}, file, {"gpuio.state": tree_text(tree)})
    with pytest.raises(gpuio.FormatError, match=r"x\.safetensors: .*hashes collide.*names="):
        blocking.load(file)
    assert blocking.load(file, names=["w"], into={"w": np.zeros(1)})["w"] == 1


def test_many_small_dicts_share_one_limit():
    with pytest.raises(gpuio.FormatError, match="hashes collide"):
        tree_of(tree_text([{"dict": [[n * MODULUS, 0] for n in range(200)]}] * 200), ())


def test_the_names_on_the_host_are_text():
    with pytest.raises(gpuio.FormatError, match="damaged"):
        tree_of(tree_text([], host=[0, MODULUS]), ())


def test_a_save_refuses_the_keys_that_a_load_would(blocking, file):
    with pytest.raises(ValueError, match=r"state\['ids'\].*hashes collide"):
        blocking.save(file, {"ids": {n * MODULUS: 0 for n in range(1000)}})


@pytest.mark.parametrize(
    "key_of",
    [
        lambda n: n,
        lambda n: -n << 20,
        lambda n: n << 44,
        lambda n: n / 1024,
        lambda n: divmod(n - 5000, 100),
        lambda n: 1 << n % 1000,
    ],
)
def test_many_regular_keys_are_no_collision(blocking, file, key_of):
    blocking.save(file, saved := {key_of(n): n for n in range(10_000)})
    assert blocking.load(file) == saved


@pytest.mark.parametrize("shift", [33, 42])
def test_very_many_keys_that_differ_in_their_high_bits_are_no_collision(shift):
    assert CollisionBudget().admits([n << shift for n in range(100_000)])


WORDS = st.sampled_from(
    ["tensor", "tuple", "dict", "counter", "ordered_dict", "float", "numpy", "w", "<f2", "0000"]
)
LEAVES = WORDS | st.none() | st.integers() | st.floats() | st.just({"tensor": "w"})
NODES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=1),
    max_leaves=6,
)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(NODES, st.sampled_from([1, 1 << 45, MODULUS]), st.integers(0, 3), st.integers(0, 120))
def test_any_repeated_node_costs_in_proportion_to_its_size(node, step, place, depth):
    """The limits are 1 s and 100 MB for each MB. Tracing the memory takes several times as long."""
    count = 30_000 // (len(json.dumps(node)) + 20)
    tree = [
        [node] * count * 4,
        {"dict": [[n * step, node] for n in range(count)]},
        {"counter": [[{"tuple": [node, n * step]}, 0] for n in range(count)]},
        {"ordered_dict": [[node, n] for n in range(count)]},
    ][place]
    for _ in range(depth):
        tree = [tree]
    texts = tree_text(tree), json.dumps({"version": 1, "dicts": [[0, {"dict": [["", tree]]}]]})

    def parse():
        with contextlib.suppress(gpuio.FormatError):
            tree_of(texts[0], {"w"}).rebuild({"w": np.zeros(1)})
        with contextlib.suppress(gpuio.FormatError):
            state.module_metadata(texts[1])

    began = time.thread_time()
    parse()
    assert time.thread_time() - began < 1
    if len(texts[0]) > 2000 and step == 1:
        tracemalloc.start()
        try:
            parse()
            assert tracemalloc.get_traced_memory()[1] < 100 * len(texts[0])
        finally:
            tracemalloc.stop()
