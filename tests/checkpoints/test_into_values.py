"""What `into` holds besides arrays: plain values, and objects that have a state dict."""

import collections
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import gpuio
from tests.checkpoints.files import write_safetensors

Point = collections.namedtuple("Point", "x y")


class Stateful:
    def __init__(self):
        self.loaded = []

    def state_dict(self):
        raise AssertionError("a load has no need of it")

    def load_state_dict(self, state):
        self.loaded.append(state)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "x.safetensors"


def test_plain_values_are_filled_beside_arrays(side, file):
    weights = np.arange(6.0)
    saved = {"w": weights, "epoch": 7, "best": 0.5, "losses": [3, 2, 1], "by": {"a": 1}}
    saved |= {"config": {"lr": 0.1, "betas": (0.9, 0.99), "other": 1}}
    losses, by = [], {}
    into = {"w": side.put(np.zeros(6)), "epoch": 0, "best": None, "losses": losses, "by": by}
    into |= {"config": {"lr": 1.0, "betas": (0, 0)}, "not saved": None}
    with side.context() as ctx:
        ctx.save(file, saved)
        assert ctx.load(file, into=into) is into
    assert_array_equal(side.get(into.pop("w")), weights)
    assert into == {
        "epoch": 7,
        "best": 0.5,
        "losses": [3, 2, 1],
        "by": {"a": 1},
        "not saved": None,
        "config": {"lr": 0.1, "betas": (0.9, 0.99)},
    }
    assert into["losses"] is losses and into["by"] is by


def test_a_tuple_is_replaced_and_its_arrays_are_filled_in_place(blocking, file):
    source, other = np.random.RandomState(1), np.random.RandomState(2)
    source.standard_normal(3)
    blocking.save(file, ({"rng": source.get_state()}, (5, (np.ones(2), 6))))
    into = {"rng": other.get_state()}, Point(0, (array := np.zeros(2), 0))
    found = blocking.load(file, into=into)
    other.set_state(into[0]["rng"])
    assert other.standard_normal() == source.standard_normal()
    assert found[0] is into[0] and found[1].x == 5 and found[1].y[1] == 6
    assert found[1].y[0] is array and array.all()


def test_an_object_gets_all_that_was_saved_at_its_place(side, file):
    into = {"w": side.put(np.zeros(2)), "optimizer": Stateful()}
    with side.context() as ctx:
        ctx.save(file, {"w": side.put(np.ones(2)), "optimizer": {0: side.put(np.ones(3)), "lr": 2}})
        ctx.load(file, into=into)
    (found,) = into["optimizer"].loaded
    assert list(found) == [0, "lr"] and found["lr"] == 2
    assert_array_equal(side.get(found[0]), np.ones(3))


def test_in_a_flat_file_an_object_gets_the_names_that_start_with_its_own(blocking, file):
    save_file({"a.x": np.ones(1), "a.y.z": np.ones(2), "ab": np.ones(3)}, file)
    blocking.load(file, into={"a": (inner := Stateful()), "ab": np.zeros(3)})
    blocking.load(file, into=(top := Stateful()))
    assert {key: each.size for key, each in inner.loaded[0].items()} == {"x": 1, "y.z": 2}
    assert sorted(top.loaded[0]) == ["a.x", "a.y.z", "ab"]


@pytest.mark.parametrize(
    ("wrong", "error", "words"),
    [
        ({"lacking": 0}, KeyError, "'lacking'"),
        ({"lacking": Stateful()}, KeyError, "'lacking'"),
        ({"v": 0}, TypeError, "'v', which is no tensor, where the file has one"),
        ({"v": None}, TypeError, "'v', which is no tensor, where the file has one"),
        ({"v": np.zeros(9)}, ValueError, "shape"),
        ({"c": types.MappingProxyType({"n": 0})}, TypeError, "'c.n'.*cannot be changed"),
    ],
)
def test_a_mistake_is_raised_before_any_value_changes(blocking, file, wrong, error, words):
    blocking.save(
        file, {"epoch": 3, "w": np.ones(2), "v": np.ones(2), "c": {"n": 1}, "o": {"a": 1}}
    )
    into = {"epoch": 0, "w": np.zeros(2), "v": np.zeros(2), "o": Stateful()} | wrong
    with pytest.raises(error, match=words):
        blocking.load(file, into=into)
    assert into["epoch"] == 0 and not into["w"].any() and not into["o"].loaded


def test_a_failed_read_changes_no_value(sim):
    with gpuio.Context(device="cpu") as ctx:
        ctx.save("/data/x.safetensors", {"epoch": 3, "w": np.ones(1 << 14)})
        sim.fail("/data/x.safetensors", on="read", at=1 << 16)
        with pytest.raises(OSError, match="Input/output"):
            ctx.load("/data/x.safetensors", into=(into := {"epoch": 0, "w": np.zeros(1 << 14)}))
    assert into["epoch"] == 0


def test_names_and_strictness_choose_among_values(blocking, file):
    blocking.save(file, {"epoch": 3, "step": 4, "w": np.ones(2)})
    into = {"epoch": 0, "step": 0, "w": np.zeros(2), "new": 5}
    blocking.load(file, into=into, names=["step"])
    assert (into["epoch"], into["step"]) == (0, 4) and not into["w"].any()
    (loading := blocking.load(file, into=into, strict=False, wait=False)).result()
    assert (loading.missing, into["epoch"], into["new"]) == (["new"], 3, 5)


@pytest.mark.parametrize("count", [2, 200])
def test_the_name_of_a_container_chooses_all_that_is_in_it(blocking, file, count):
    def state(fill):
        weights = {f"w{number}": np.full(2, fill) for number in range(count)}
        return {"model": {"layers": weights, "version": fill}, "other": np.full(2, fill), "n": fill}

    blocking.save(file, state(1))
    blocking.load(file, into=(into := state(0)), names=["model", "model.layers.w1", "n"])
    np.testing.assert_equal(into, state(1) | {"other": np.zeros(2)})
    part = {"model": state(0)["model"]}
    np.testing.assert_equal(
        blocking.load(file, into=part, names=list(part))["model"], into["model"]
    )
    part["model"]["layers"]["new"] = np.zeros(2)
    with pytest.raises(KeyError, match=r"no tensor 'model\.layers\.new'"):
        blocking.load(file, into=part, names=list(part))


def test_one_element_fits_a_scalar(side, file):
    save_file({"one": np.array([3.0]), "two": np.ones(2), "deep": np.ones((1, 1))}, file)
    with side.context() as ctx:
        ctx.load(file, into={"one": (scalar := side.put(np.zeros(())))}, names=["one"])
        assert side.get(scalar) == 3
        for name in ("two", "deep"):
            with pytest.raises(ValueError, match="shape"):
                ctx.load(file, into={name: scalar}, names=[name])


def test_an_unknown_dtype_fails_by_name_and_only_if_it_is_asked_for(blocking, file):
    entries = {
        "odd": {"dtype": "F3_E1M1", "shape": [2, 4], "data_offsets": [0, 3]},
        "w": {"dtype": "U8", "shape": [2], "data_offsets": [3, 5]},
        "longer": {"dtype": "F3_E1M1", "shape": [2, 4], "data_offsets": [5, 9]},
    }
    write_safetensors(file, entries, range(9))
    assert blocking.load(file, names=["w"])["w"].tolist() == [3, 4]
    assert blocking.load(file, into={"w": np.zeros(2, "u1")}, strict=False)["w"].tolist() == [3, 4]
    infos = blocking.inspect(file).tensors
    assert (infos["odd"].packed, infos["odd"].packed_shape) == ("F3_E1M1", (2, 4))
    assert infos["w"] == ((2,), np.uint8, 2) and infos["w"].packed is None
    for keywords in ({}, {"names": ["odd"]}, {"into": {"odd": np.zeros(3, "u1")}, "strict": False}):
        with pytest.raises(gpuio.FormatError, match="'odd' has the dtype 'F3_E1M1'"):
            blocking.load(file, **keywords)


def test_a_device_may_be_spelled_as_in_pytorch(on_gpu, file):
    save_file({"w": np.ones(2)}, file)
    with gpuio.Context(device="cpu:0") as ctx:
        assert type(ctx.load(file, device="cpu:0")["w"]) is np.ndarray
        assert type(ctx.empty(1, device="cpu:0")) is np.ndarray
        assert on_gpu.get(ctx.load(file, device=0)["w"]).all()
        for wrong in (True, -1, "mps", "cpu:", 0.0):
            with pytest.raises(ValueError, match="unknown device"):
                ctx.load(file, device=wrong)
