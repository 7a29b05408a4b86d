"""Loads in place, and tensors that are ready before the rest."""

import asyncio
import contextlib
import errno
import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save, save_file

import gpuio
from gpuio.checkpoints import _batches, _fill, _load
from tests import gpu
from tests.checkpoints.files import assert_same, weights, write_shards
from tests.support import KiB, MiB, until

PATH = "/data/model.safetensors"


@pytest.fixture
def model(tmp_path):
    save_file(tensors := weights(3), path := tmp_path / "model.safetensors")
    return tensors, path


@pytest.fixture
def slow(sim, monkeypatch):
    """Twelve tensors, of which each takes a second to come."""
    monkeypatch.setattr(_batches, "MAX_BATCH_BYTES", 5 * MiB)
    monkeypatch.setattr(_load, "READ_AHEAD_BYTES", 5 * MiB)
    sim.put(PATH, save(tensors := {f"t{n}": np.full(5 * MiB, n, np.uint8) for n in range(12)}))
    sim.target("/data", bandwidth=5 * MiB)
    return tensors


def zeros_like(tensors, put=np.array):
    return {name: put(np.zeros_like(array)) for name, array in tensors.items()}


def test_views_of_a_fused_weight_are_filled_and_nothing_beside_them(side, model):
    tensors, fused = model[0], side.put(np.zeros((128, 601), np.float32))
    keys = dict(zip(tensors, (np.s_[:64, :300], np.s_[:64, 301:], np.s_[64:, :600:2]), strict=True))
    with side.context() as ctx:
        into = {name: fused[key] for name, key in keys.items()}
        assert ctx.load(model[1], into=into) is into
    expected = np.zeros((128, 601), np.float32)
    for name, key in keys.items():
        expected[key] = tensors[name]
    assert_array_equal(side.get(fused), expected)


@pytest.mark.parametrize(
    ("wrong", "options", "kind", "words"),
    [
        ({"layers.9.weight": np.zeros(1)}, {}, KeyError, "no tensor 'layers.9.weight'.*nearest"),
        (
            {"layers.2.weight": np.zeros((300, 64), "f4")},
            {},
            ValueError,
            r"\(64, 300\), and into has",
        ),
        ({"layers.2.weight": np.zeros((64, 300), "f8")}, {}, ValueError, "float64.*cast=True"),
        (
            {"layers.2.weight": np.zeros((64, 300), "S4")},
            {"cast": True},
            ValueError,
            "cannot be cast",
        ),
        (
            {"layers.2.weight": np.broadcast_to(np.float32(0), (64, 300))},
            {},
            ValueError,
            "read-only",
        ),
        ({}, {"slices": {"layers.2.weight": np.s_[64]}}, IndexError, "out of bounds"),
        ({}, {"slices": {"layers.2.weight": [1, 2]}}, TypeError, "integers, slices"),
        ({}, {"slices": {"layers.2.wait": np.s_[:]}}, KeyError, "no tensor 'layers.2.wait'"),
        ({"step": 0}, {}, KeyError, "no tensor 'step'"),
        ({}, {"slices": np.s_[:1]}, TypeError, "take dicts"),
        ({}, {"names": ["x"]}, ValueError, "not in into"),
    ],
)
def test_a_mistake_is_reported_before_any_tensor_changes(model, wrong, options, kind, words):
    into = zeros_like(model[0]) | wrong
    with gpuio.Context() as ctx, pytest.raises(kind, match=rf"model\.safetensors.*{words}"):
        ctx.load(model[1], into=into, **options)
    assert not into["layers.0.weight"].any()


def test_what_is_not_named_is_skipped_and_strict_false_skips_what_is_missing(model):
    into = {"layers.1.weight": np.zeros((64, 300), "f4"), "new": np.ones(2), "note": "no tensor"}
    with gpuio.Context() as ctx:
        ctx.load(model[1], into=into, strict=False)
    assert_array_equal(into["layers.1.weight"], model[0]["layers.1.weight"])
    assert into["new"].tolist() == [1, 1]


@pytest.fixture(params=["safetensors", "npz", "index", "nested"])
def any_model(request, model, tmp_path):
    tensors, path = model
    if request.param == "npz":
        np.savez(path := tmp_path / "model.npz", **tensors)
    elif request.param == "index":
        path = write_shards(tmp_path / "shards", tensors)
    elif request.param == "nested":
        with gpuio.Context() as ctx:
            ctx.save(path, {"layers": [{"weight": array} for array in tensors.values()]})
    return tensors, path


def test_a_model_with_too_few_layers_is_refused_unless_names_chooses_them(any_model):
    tensors, path = any_model
    del tensors["layers.2.weight"]
    into = zeros_like(tensors)
    with gpuio.Context() as ctx:
        with pytest.raises(KeyError, match=r"into lacks .*'layers\.2\.weight'.*names="):
            ctx.load(path, into=into)
        assert not into["layers.0.weight"].any()
        assert_same(ctx.load(path, names=into, into=into), tensors)


def test_a_lenient_load_reports_what_is_missing_and_unexpected(any_model):
    first = np.zeros((64, 300), "f4")
    into = {"new": np.ones(2), "layers.1.weight": first, "tied": first}
    with gpuio.Context() as ctx:
        (loading := ctx.load(any_model[1], into=into, strict=False, wait=False)).result()
        assert loading.missing == ["new"]
        assert sorted(loading.unexpected) == ["layers.0.weight", "layers.2.weight"]

        names = ["layers.1.weight", "new"]
        (loading := ctx.load(any_model[1], names=names, strict=False, wait=False)).result()
        assert (loading.missing, loading.unexpected) == (["new"], [])


@pytest.mark.parametrize("into", [{"module.layers.0.weight": np.ones(2)}, {}, {"step": 0}])
def test_a_lenient_load_that_fills_nothing_raises(any_model, into):
    with gpuio.Context() as ctx:
        loading = ctx.load(any_model[1], into=into, strict=False, wait=False)
        with pytest.raises(KeyError, match="fill nothing"):
            loading.result()
    assert len(loading.unexpected) == 3


def test_a_name_that_is_tied_to_a_loaded_one_may_be_missing(side, model):
    into = zeros_like(model[0], side.put)
    into |= {"head": into["layers.0.weight"], "a part": into["layers.1.weight"][3:5, ::2]}
    with side.context() as ctx:
        loading = ctx.load(model[1], into=into, wait=False)
        assert_array_equal(side.get(loading.ready("head").result()), model[0]["layers.0.weight"])
        assert loading.ready("a part").result() is into["a part"]


def test_a_name_that_only_lies_between_loaded_elements_is_not_tied(model):
    fused = np.zeros((64, 600), np.float32)
    with gpuio.Context() as ctx, pytest.raises(KeyError, match="'odd'"):
        ctx.load(model[1], into={"layers.0.weight": fused[:, ::2], "odd": fused[:9, 1::2]})


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int8])
def test_cast_converts_as_numpy_does(side, model, monkeypatch, dtype):
    monkeypatch.setattr(_fill, "HOST_CHUNK_BYTES", 20 * KiB)
    expected = {name: array.astype(dtype) for name, array in model[0].items()}
    with side.context() as ctx:
        found = ctx.load(model[1], into=zeros_like(expected, side.put), cast=True)
    assert_same(found, expected, side.get)


async def test_a_load_follows_the_work_on_its_tensors(ctx, model):
    into = zeros_like(model[0], gpu.GpuArray)
    with gpu.Stream() as stream:
        stream.hold()
        stream.upload(first := into["layers.0.weight"], gpu.pinned(np.ones((64, 300), np.float32)))
        first.stream = stream.handle.value
        loading = ctx.load(model[1], into=into)
        await asyncio.sleep(0.05)
        assert not loading.done()
        stream.release()
        await loading
    assert_same(into, model[0], gpu.fetch)


async def test_tensors_are_ready_in_the_order_of_into_unless_one_is_asked_for(sim, slow):
    into = zeros_like(slow)
    async with gpuio.Context() as ctx:
        loading = ctx.load(PATH, into=into)
        assert await loading.ready("t0") is into["t0"] and sim.time() < 2.1
        assert (await loading.ready("t11") == 11).all() and sim.time() < 5.1
        assert not loading.done() and 0 < loading.transferred < loading.nbytes
        with pytest.raises(KeyError, match="'t99' is not among"):
            await loading.ready("t99")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(loading.ready("t9"), 0.01)
        assert (await loading.ready("t9") == 9).all()
    assert_same(into, slow)
    assert loading.ready("t3").done()


async def test_ready_ends_with_the_load_s_failure_or_cancel(sim, slow):
    async with gpuio.Context(device="cpu") as ctx:
        loading = ctx.load(PATH)
        unknown, last = loading.ready("t99"), loading.ready("t9")
        await asyncio.sleep(0.5)
        loading.cancel()
        await asyncio.wait([last])
        assert (
            last.cancelled() and loading.cancelled() and isinstance(unknown.exception(), KeyError)
        )

        sim.fail(PATH, errno.EIO, at=MiB)
        loading = ctx.load(PATH)
        for future in (loading.ready("t0"), loading, loading.ready("t1")):
            with pytest.raises(OSError, match="Input/output"):
                await future


def request_that_fails(ctx, verb, folder, **options):
    if verb == "load":
        return (request := ctx.load(folder / "missing", **options)), lambda: request.ready("t0")
    request = ctx.save(folder / "missing/x.npy", np.ones(3), **options)
    return request, lambda: request.captured


@pytest.mark.parametrize("verb", ["load", "save"])
@pytest.mark.parametrize("when", ["pending", "failed", "asked late", "gathered"])
async def test_a_failure_that_a_part_future_has_raised_is_retrieved(tmp_path, caplog, verb, when):
    async with gpuio.Context(device="cpu", capture_bytes=0) as ctx:
        request, get_future = request_that_fails(ctx, verb, tmp_path)
        future = None if when == "asked late" else get_future()
        if when in ("failed", "asked late"):
            await until(request.done)
        future = future or get_future()
        del request, get_future
        with pytest.raises(FileNotFoundError):
            await (asyncio.gather(future) if when == "gathered" else future)
    del future
    gc.collect()
    assert not caplog.records


@pytest.mark.parametrize("verb", ["load", "save"])
def test_a_failure_that_a_blocking_part_future_has_raised_is_retrieved(tmp_path, verb):
    with gpuio.Context(device="cpu", capture_bytes=0) as ctx:
        _, get_future = request_that_fails(ctx, verb, tmp_path, wait=False)
        with pytest.raises(FileNotFoundError):
            get_future().result()


async def test_a_failure_is_not_retrieved_by_a_part_future_that_nobody_awaits(tmp_path):
    with pytest.raises(FileNotFoundError):
        async with gpuio.Context(device="cpu") as ctx:
            future = ctx.load(tmp_path / "missing").ready("t0")
            await asyncio.wait([future])


@pytest.mark.usefixtures("no_collector")
async def test_a_part_future_that_has_raised_keeps_no_frame_alive(ctx, tmp_path):
    async def load(array):
        with contextlib.suppress(FileNotFoundError):
            await ctx.load(tmp_path / "missing", into={"t0": array}).ready("t0")

    given = weakref.ref(array := np.ones(3))
    await load(array)
    del array
    await until(lambda: given() is None)


async def test_a_load_and_a_save_are_running_once_they_move_bytes(sim, slow):
    async with gpuio.Context(device="cpu") as ctx:
        requests = ctx.load(PATH), ctx.save("/data/copy", slow)
        await asyncio.sleep(2)
        assert [request.state for request in requests] == ["running", "running"]


async def test_a_deadline_stops_a_load_and_nothing_changes_afterwards(sim, slow):
    into = zeros_like(slow)
    async with gpuio.Context() as ctx:
        with pytest.raises(gpuio.DeadlineError):
            await ctx.load(PATH, into=into, timeout=3.5)
        then = {name: array.copy() for name, array in into.items()}
        await asyncio.sleep(100)
    assert_same(into, then)
    assert into["t1"].all() and not into["t11"].any()


@pytest.mark.parametrize("at", [0, 7 * MiB])
async def test_a_load_from_a_target_that_hangs_is_given_up(sim, slow, at):
    async with gpuio.Context(device="cpu", stall_timeout=2) as ctx:
        with sim.stall(PATH, at=at), pytest.raises(gpuio.StalledError):
            await ctx.load(PATH, timeout=20)
        await asyncio.sleep(10)
        assert_same(await ctx.load(PATH), slow)


async def test_a_load_in_the_background_yields_and_can_be_promoted(sim, slow):
    sim.put("/data/other", size=60 * MiB)
    async with gpuio.Context(device="cpu") as ctx:
        loading = ctx.load(PATH, priority="background")
        other = ctx.read("/data/other", np.empty(60 * MiB, np.uint8))
        await asyncio.sleep(5)
        assert loading.transferred < other.transferred
        loading.promote("urgent")
        await loading
        assert loading.state == "done" and sim.time() < 24.5
