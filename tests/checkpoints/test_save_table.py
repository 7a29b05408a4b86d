"""Saves of many tensors: the bytes that they write, and what is left to the save's thread."""

import asyncio
import collections
import cProfile
import enum
import errno
import gc
import json
import math
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load, load_file

import gpuio
from gpuio.checkpoints import _checkpoint_layout, _save, _save_table
from gpuio.device import _snapshot_pool
from gpuio.formats import _state_snapshot, safetensors_writer, state_writer
from tests import gpu
from tests.checkpoints.files import assert_same
from tests.support import LONG_S, KiB, MiB, pass_deadlines, run_python, until

MANY = 2 * _checkpoint_layout.MAX_SMALL_TENSORS
CODES = {"u1": "U8", "i2": "I16", "f4": "F32", "f8": "F64"}
KINDS = {collections.OrderedDict: "ordered_dict", collections.Counter: "counter"}


class Level(enum.IntEnum):
    HIGH = 3


class Part(str, enum.Enum):  # noqa: UP042 (Its `str` must differ from its value.)
    HEAD = "head"


def many(count=MANY):
    return {f"t.{n}": np.full(n % 5, n % 100, [*CODES][n % 4]) for n in range(count)}


def dumps(value, **options):
    return json.dumps(value, separators=(",", ":"), **options)


def expected_file(state, metadata):
    """Make the file as gpuio/formats/state.py describes it, by the standard library's JSON."""
    tensors, modules, numbers = {}, [], iter(range(1 << 30))

    def node(value, path, counts=True):
        if isinstance(value, np.ndarray):
            joined = ".".join(map(str, path))
            names = (f"{joined}~{n}" if n else joined for n in range(len(tensors) + 1))
            tensors[name := next(each for each in names if each not in tensors)] = value
            return {"tensor": name}
        number = next(numbers) if counts and isinstance(value, dict | list | tuple) else None
        if isinstance(value, dict):
            if counts and hasattr(value, "_metadata"):
                modules.append([number, node(value._metadata, (), False)])
            pairs = [[node(k, (), False), node(v, (*path, k), counts)] for k, v in value.items()]
            return {KINDS.get(type(value), "dict"): pairs}
        if isinstance(value, list | tuple):
            items = [node(item, (*path, n), counts) for n, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, np.generic):
            return {"numpy": [value.dtype.str, value.tobytes().hex()]}
        is_plain = not isinstance(value, float) or math.isfinite(value)
        return value if is_plain else {"float": repr(value)}

    tree = node(state, ())
    if modules:
        text = dumps({"version": 1, "dicts": modules})
        metadata = {**(metadata or {"format": "pt"}), "gpuio.modules": text}
    is_flat = isinstance(state, dict) and all(
        isinstance(key, str) and isinstance(value, np.ndarray) for key, value in state.items()
    )
    if not is_flat:
        metadata = {**metadata, "gpuio.state": dumps({"version": 1, "tree": tree, "host": []})}
    header, data = {"__metadata__": metadata} if metadata else {}, b""
    header |= dict.fromkeys(tensors)
    for name in sorted(tensors, key=lambda name: -tensors[name].itemsize):
        start, code = len(data), tensors[name].dtype.str[1:]
        data += tensors[name].astype(code).tobytes()
        shape, ends = tensors[name].shape, (start, len(data))
        header[name] = {"dtype": CODES[code], "shape": shape, "data_offsets": ends}
    text = dumps(header, ensure_ascii=False).encode()
    text += b" " * (-(8 + len(text)) % 4096)
    return len(text).to_bytes(8, "little") + text + data


def with_modules(items):
    made = collections.OrderedDict(items)
    made._metadata = {"": {"version": len(made)}} if made else {}
    return made


TEXT = st.text('a.0~1"\\\né😀', max_size=3)
SCALARS = (
    TEXT
    | st.integers()
    | st.floats()
    | st.sampled_from([None, True, False, Level.HIGH, Part.HEAD, np.float64(0.5), np.bool_(1)])
)
KEYS = TEXT | SCALARS | st.tuples(TEXT, st.integers(0, 1))
ARRAYS = st.builds(
    lambda dtype, key: np.arange(24).astype(dtype).reshape(4, 6)[key],
    st.sampled_from([*CODES, ">i2"]),
    st.sampled_from([np.s_[:], np.s_[:], np.s_[1], np.s_[:0], np.s_[:, ::2], np.s_[1, 2, ...]]),
)


def containers(values):
    dicts = st.dictionaries(TEXT, values, max_size=8) | st.dictionaries(KEYS, values, max_size=4)
    lists = st.lists(values, max_size=8)
    return dicts | dicts.map(with_modules) | lists | lists.map(tuple)


@pytest.mark.parametrize("is_small", [True, False])
def test_any_state_is_stored_byte_for_byte_as_documented(sim, monkeypatch, is_small):
    if not is_small:
        monkeypatch.setattr(_checkpoint_layout, "MAX_SMALL_TENSORS", -1)
        monkeypatch.setattr(_checkpoint_layout, "MAX_TRANSFER_PIECES", 3)
        monkeypatch.setattr(_save_table, "_TENSORS_PER_SLICE", 2)
        monkeypatch.setattr(safetensors_writer, "_CHARACTERS_PER_SLICE", 5)
        monkeypatch.setattr(state_writer, "_PARTS_PER_CHUNK", 2)
        monkeypatch.setattr(state_writer, "_TENSORS_PER_SLICE", 2)
        monkeypatch.setattr(_state_snapshot, "_VALUES_PER_SLICE", 2)

    @settings(max_examples=60, derandomize=True, deadline=None)
    @given(
        containers(ARRAYS) | containers(st.recursive(ARRAYS | SCALARS, containers, max_leaves=6)),
        st.dictionaries(TEXT, TEXT, max_size=2),
    )
    def check(state, metadata):
        ctx.save("/data/x", state, metadata=metadata)
        assert sim.get("/data/x") == expected_file(state, metadata)

    with gpuio.Context() as ctx:
        check()


@pytest.mark.parametrize("capture_bytes", [0, "64KiB", None])
def test_many_tensors_of_every_kind_are_saved_together(side, tmp_path, monkeypatch, capture_bytes):
    monkeypatch.setattr(_checkpoint_layout, "MAX_QUICK_SECTIONS", 50)
    monkeypatch.setattr(_checkpoint_layout, "MAX_TRANSFER_PIECES", 100)
    arrays = many() | {"t.700": np.arange(9000.0)[::3]}
    state = arrays | {name: side.put(arrays[name]) for name in ("t.1", "t.403", "t.404")}
    with side.context(capture_bytes=capture_bytes) as ctx:
        ctx.save(tmp_path / "x", state)
    with safe_open(tmp_path / "x", "np") as opened:
        metadata = dict(sorted((opened.metadata() or {}).items()))
    assert list(metadata) == ([] if side.device == "cpu" else ["format", "gpuio.state"])
    assert (tmp_path / "x").read_bytes() == expected_file(arrays, metadata)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("bad", np.array([None]), "'bad'.*Python objects"),
        ("bad", np.ones(1, "U2"), "cannot hold 'bad'"),
        ("bad", np.lib.stride_tricks.as_strided(np.ones(1), (4,), (8,)), "'bad'.*has only 8"),
        ("bad", object(), r"state\['bad'\] is of the type object"),
        ("__metadata__", np.ones(1), "keeps the name"),
        ("\ud800", np.ones(1), "must be Unicode"),
    ],
    ids=range(6),
)
async def test_one_bad_tensor_among_many_raises_from_the_call(ctx, tmp_path, name, value, words):
    with pytest.raises((TypeError, ValueError), match=f"x: .*{words}"):
        ctx.save(tmp_path / "x", {**many(), name: value, "last": np.ones(1)})


async def test_a_header_that_is_too_long_fails_the_save_and_leaves_the_old_file(
    ctx, tmp_path, monkeypatch
):
    monkeypatch.setattr(safetensors_writer, "MAX_JSON_BYTES", 8 * KiB)
    (tmp_path / "x").write_bytes(b"old")
    with pytest.raises(ValueError, match="x: its header would have"):
        await ctx.save(tmp_path / "x", many()).captured
    assert (tmp_path / "x").read_bytes() == b"old"


@pytest.fixture
def held_header(monkeypatch):
    """Keeps a thread from making a header until `go` is set."""
    header_for, began, go = safetensors_writer.header_for, threading.Event(), threading.Event()

    def held(*arguments):
        assert threading.current_thread() is not threading.main_thread()
        began.set()
        go.wait(10)
        return header_for(*arguments)

    monkeypatch.setattr(safetensors_writer, "header_for", held)
    yield collections.namedtuple("Held", "began go")(began, go)
    go.set()


async def test_all_but_the_tensors_bytes_may_change_once_the_call_returns(
    ctx, tmp_path, held_header
):
    torch = pytest.importorskip("torch")
    weights = [torch.full((3,), float(n)) for n in range(MANY)]
    state, metadata = with_modules({"w": weights, "step": [1]}), {"a": "b"}
    arrays = with_modules({**state, "w": [each.detach().numpy() for each in weights]})
    expected = expected_file(arrays, dict(metadata))
    del arrays
    saving = ctx.save(tmp_path / "x", state, metadata=metadata)
    assert saving.nbytes == 12 * MANY
    for each in weights:
        each.requires_grad_().data = torch.zeros(3)
    for container in (weights, state["step"], state._metadata[""], state, metadata):
        container.clear()
    held_header.go.set()
    assert await saving == saving.nbytes
    assert (tmp_path / "x").read_bytes() == expected


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("fault", ["cancel", "deadline"])
async def test_a_save_that_is_stopped_at_its_header_leaves_nothing(
    ctx, tmp_path, held_header, fault
):
    last = weakref.ref((state := many())["t.1"])
    saving = ctx.save(tmp_path / "x", state, timeout=LONG_S if fault == "deadline" else None)
    del state
    await until(held_header.began.is_set)
    if fault == "cancel":
        saving.cancel()
    else:
        pass_deadlines(ctx)
    held_header.go.set()
    (outcome,) = await asyncio.gather(saving, return_exceptions=True)
    assert isinstance(outcome, asyncio.CancelledError | gpuio.DeadlineError)
    assert not list(tmp_path.iterdir()) and not ctx.stats()["memory"]["capture_bytes"]
    del saving, outcome
    await until(lambda: last() is None)


async def test_a_later_small_save_keeps_the_name(ctx, tmp_path, held_header, monkeypatch):
    first = ctx.save(tmp_path / "x", many())
    await until(held_header.began.is_set)
    monkeypatch.undo()
    await (second := ctx.save(tmp_path / "x", {"a": np.ones(1)})).captured
    held_header.go.set()
    await asyncio.gather(first, second)
    assert load_file(tmp_path / "x").keys() == {"a"}


async def test_many_tensors_follow_the_work_that_was_queued_at_the_call(ctx, tmp_path):
    array = gpu.GpuArray(np.zeros(1000))
    with gpu.Stream() as stream:
        stream.hold()
        stream.upload(array, gpu.pinned(np.ones(1000)))
        array.stream = stream.handle.value
        saving = ctx.save(tmp_path / "x", {**many(), "late": array})
        await asyncio.sleep(0.05)
        assert not saving.captured.done()
        stream.release()
        await saving
    assert load_file(tmp_path / "x")["late"].all()


@pytest.mark.usefixtures("no_collector")
async def test_many_tensors_are_freed_once_they_are_captured(sim):
    sim.target("/data", bandwidth=KiB)
    last = weakref.ref((state := many())["t.1"])
    async with gpuio.Context() as ctx:
        saving = ctx.save("/data/x", state)
        del state
        await saving.captured
        assert last() is None and not saving.done()


async def test_a_call_starts_one_capture_and_makes_no_container_for_each_tensor(
    ctx, tmp_path, monkeypatch
):
    monkeypatch.setattr(_snapshot_pool, "MAX_SEGMENT_BYTES", 128 * KiB)
    capture, started = _save.CheckpointWriter._capture, []
    monkeypatch.setattr(
        _save.CheckpointWriter, "_capture", lambda *how: started.append(1) or capture(*how)
    )
    saving = ctx.save(tmp_path / "x.npy", np.ones(MiB))
    assert len(started) == 1
    await saving

    state = {"model": with_modules(many(10 * MANY)), "ids": [{"n": n} for n in range(10 * MANY)]}
    before = len(gc.get_objects())
    layout = _checkpoint_layout.CheckpointLayout.of("x", state, None)
    assert len(gc.get_objects()) - before < 200 and not layout.is_arranged


@pytest.mark.parametrize("failing", [{0}, {2, 3}, {8}, set(range(9))])
async def test_a_range_with_no_memory_for_its_segment_is_written_from_the_tensors(
    sim, monkeypatch, failing
):
    pages, numbers = _snapshot_pool.Pages, iter(range(100))

    def refusing(nbytes):
        if next(numbers) in failing:
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        return pages(nbytes)

    monkeypatch.setattr(_snapshot_pool, "Pages", refusing)
    sim.target("/data", bandwidth=MiB)
    array = np.arange(16 * KiB)
    async with gpuio.Context(capture_bytes="256KiB") as ctx:
        saving = ctx.save("/data/x", {"a": (changing := array.copy())})
        await saving.captured
        changing.fill(0)
        await saving
        assert not ctx.stats()["memory"]["capture_bytes"]
    assert_same(load(sim.get("/data/x")), {"a": array})


@pytest.mark.scale
@pytest.mark.parametrize("nest", [dict, lambda flat: {n: {"m": flat[n], "step": 1} for n in flat}])
def test_work_and_memory_grow_in_proportion(nest):
    def cost_for_each(count):
        state = nest(many(count))
        tracemalloc.start()
        with cProfile.Profile() as profile:
            layout = _checkpoint_layout.CheckpointLayout.of("x", state, None)
            layout.arrange("x")
            layout.transfers(0, layout.nbytes, 0)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([sum(entry.callcount for entry in profile.getstats()), peak_bytes]) / count

    assert (cost_for_each(30_000) < 1.5 * cost_for_each(3000)).all()


def test_a_save_of_bfloat16_tensors_needs_no_slow_import(tmp_path):
    pytest.importorskip("torch")
    program = """
        import sys, torch, gpuio
        with gpuio.Context() as ctx:
            ctx.save(sys.argv[1], {"w": torch.ones(3, dtype=torch.bfloat16)})
        print("ml_dtypes" in sys.modules, b'"BF16"' in open(sys.argv[1], "rb").read())
    """
    assert run_python(program, tmp_path / "x") == "False True"


def test_an_array_whose_dtype_has_no_hash_is_saved(blocking, tmp_path):
    array = np.ones(3, [((["a list as a title"], "a"), ">i2")])
    blocking.save(tmp_path / "x.npy", array)
    assert np.load(tmp_path / "x.npy").tobytes() == array.tobytes()
    with pytest.raises(ValueError, match="safetensors cannot hold 'a'"):
        blocking.save(tmp_path / "x", {"a": array})
