"""Loads of thousands of tensors: what they give, and how little they do on the event loop."""

import asyncio
import collections
import errno
import gc
import random
import sys
import threading
import tracemalloc
import types
import weakref

import numpy as np
import pytest
from safetensors.numpy import save, save_file

import gpuio
from gpuio._runtime import gil
from gpuio.checkpoints import _batches, _composite_op, _fill, _load_args
from tests import gpu
from tests.checkpoints.files import assert_same, write_shards
from tests.support import until


def many(count, shape=(2, 4)):
    return {f"layers.{n}.bias": np.full(shape, n, np.float32) for n in range(count)}


def blank(tensors, dtype=None):
    return {name: np.zeros_like(array, dtype) for name, array in tensors.items()}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder, tensors = tmp_path_factory.mktemp("many"), many(10_000)
    save_file(tensors, folder / "x.safetensors")
    return tensors, folder / "x.safetensors", write_shards(folder / "shards", tensors)


CALLS = {
    "new": lambda tensors: {},
    "names": lambda tensors: {"names": list(tensors)},
    "slices": lambda tensors: {"slices": dict.fromkeys(tensors, np.s_[:, 1:3])},
    "into": lambda tensors: {"into": collections.OrderedDict(blank(tensors))},
    "nested into": lambda tensors: {
        "into": {"layers": [{"bias": a} for a in blank(tensors).values()]}
    },
    "state in a dict": lambda tensors: {
        "into": {"layers": blank({n[7:]: a for n, a in tensors.items()})}
    },
    "cast": lambda tensors: {"into": blank(tensors, np.float64), "cast": True},
}


@pytest.mark.parametrize("call", [*CALLS, "shards", "inspect"])
async def test_the_loop_does_nothing_for_each_tensor(large, call):
    tensors, path, index = large
    options, events = CALLS.get(call, CALLS["new"])(tensors), collections.Counter()
    async with gpuio.Context(device="cpu") as ctx:
        start = ctx.inspect if call == "inspect" else ctx.load
        await ctx.load(path, names=[])
        gc.collect(0)
        collections_before = gc.get_stats()[0]["collections"]
        sys.setprofile(lambda _frame, event, _: events.update([event]))
        try:
            found = await start(index if call == "shards" else path, **options)
        finally:
            sys.setprofile(None)
    assert events["call"] < len(tensors)
    if call not in ("nested into", "state in a dict"):  # Their paths are tuples.
        assert gc.get_stats()[0]["collections"] - collections_before < 10
    if call == "inspect":
        assert found.tensors == dict.fromkeys(tensors, ((2, 4), np.float32, 32))
    elif call == "state in a dict":
        assert [array[1, 1] for array in found["layers"].values()] == list(range(len(tensors)))
    else:
        arrays = (
            [a["bias"] for a in found["layers"]] if "layers" in found else map(found.get, tensors)
        )
        assert [array[1, 1] for array in arrays] == list(range(len(tensors)))


@pytest.mark.parametrize("call", [*CALLS, "shards"])
def test_the_thread_offers_the_gil_again_and_again(blocking, large, monkeypatch, call):
    """The work between two looks at the clock is counted in calls, of Python and of C."""
    tensors, path, index = large
    tensors = dict(list(tensors.items())[:3000])
    calls, longest = [0], [0]

    def count(*_):
        calls[0] += 1

    def clock():
        longest[0], calls[0] = max(longest[0], calls[0]), 0
        return 0

    options = {"names": list(tensors)} | CALLS.get(call, CALLS["new"])(tensors)
    monkeypatch.setattr(gil, "perf_counter", clock)
    threading.setprofile(count)
    try:
        blocking.load(index if call == "shards" else path, **options)
    finally:
        threading.setprofile(None)
    assert 0 < longest[0] < 2500


def test_memory_grows_in_proportion(blocking, large, tmp_path):
    save_file(many(1000), small := tmp_path / "x.safetensors")
    peaks = []
    for path in (small, small, large[1]):
        tracemalloc.start()
        blocking.load(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 12 * peaks[1]


@pytest.mark.parametrize("seed", range(6))
def test_a_mixed_model_matches_numpy(side, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(_batches, "MAX_BATCH_TENSORS", 40)
    monkeypatch.setattr(_batches, "MAX_BATCH_BYTES", 3000)
    monkeypatch.setattr(_fill, "HOST_CHUNK_BYTES", 200)
    monkeypatch.setattr(_fill, "PIECES_PER_TRANSFER", 9)
    monkeypatch.setattr(_load_args, "MAX_ITEMS_IN_CALL", 5)
    choose, tensors, slices = random.Random(seed).choice, {}, {}
    for n in range(120):
        shape = choose([(4, 6), (4, 6), (9, 9), (0, 3), (1, 1)])
        tensors[f"t{n}"] = (
            (n + np.arange(np.prod(shape))).reshape(shape).astype(choose(["i2", "f4"]))
        )
        if key := choose([None, None, np.s_[1:], np.s_[:, 1:4], np.s_[::-1, ::2]]):
            slices[f"t{n}"] = key
    path = write_shards(tmp_path, tensors, count=1 + seed % 3)
    names = random.Random(seed).sample(list(tensors), 100)
    expected = {name: tensors[name][slices.get(name, ...)] for name in names}
    with side.context() as ctx:
        found = ctx.load(path, names=names, slices=slices)
        assert list(found) == names
        assert_same(found, expected, side.get)

        expected = {name: a.astype(choose([a.dtype, "f8"])) for name, a in expected.items()}
        into = {
            name: choose([side.put, np.array])(np.zeros((len(a), 2 * a.shape[1]), a.dtype))[
                :, choose([np.s_[::2], np.s_[: a.shape[1]]])
            ]
            for name, a in expected.items()
        }
        ctx.load(path, names=names, slices=slices, into=into, cast=True)
    assert_same(into, expected, lambda a: a if isinstance(a, np.ndarray) else a.get())


@pytest.mark.parametrize(
    ("wrong", "kind", "words"),
    [
        (np.broadcast_to(np.float32(0), (2, 4)), ValueError, "read-only"),
        (np.frombuffer(bytes(32), "f4").reshape(2, 4), ValueError, "read-only"),
        (np.ma.zeros((2, 4), "f4"), ValueError, "masked"),
        (np.zeros((4, 2), "f4"), ValueError, "has the shape"),
        ("text", TypeError, "no tensor"),
    ],
)
def test_a_mistake_far_into_a_state_is_named_before_any_tensor_changes(
    blocking, large, wrong, kind, words
):
    into = blank(large[0]) | {"layers.9000.bias": wrong}
    with pytest.raises(kind, match=rf"x\.safetensors: .*'layers\.9000\.bias'.*{words}"):
        blocking.load(large[1], into=into)
    assert not into["layers.1.bias"].any()


async def test_a_dict_may_be_used_again_once_the_call_returns(ctx, large):
    into = collections.OrderedDict(blank(large[0]))
    last = into["layers.9999.bias"]
    loading = ctx.load(large[1], into=into)
    into.clear()
    assert await loading is into and (last == 9999).all()
    assert await loading.ready("layers.9999.bias") is last
    with pytest.raises(KeyError, match="not among"):
        await loading.ready("other")


def test_ties_are_found_among_thousands(blocking, large):
    into = blank(large[0])
    into["head"], into["row"] = into["layers.7.bias"], into["layers.9000.bias"][1]
    loading = blocking.load(large[1], into=into, wait=False)
    assert loading.ready("row").result().tolist() == [9000] * 4
    into["layers.8000.bias"] = loading.result()["head"]
    with pytest.raises(ValueError, match=r"'layers\.7\.bias' and 'layers\.8000\.bias' differ"):
        blocking.load(large[1], into=into)


async def test_a_load_follows_the_stream_of_an_array_that_the_call_has_not_seen(ctx, tmp_path):
    save_file(tensors := many(300), path := tmp_path / "x.safetensors")
    into = blank(tensors)
    last = into["layers.299.bias"] = gpu.GpuArray(into["layers.299.bias"])
    with gpu.Stream() as stream:
        stream.hold()
        stream.upload(last, gpu.pinned(np.ones((2, 4), np.float32)))
        last.stream = stream.handle.value
        loading = ctx.load(path, into=into)
        await asyncio.sleep(0.05)
        assert not loading.done()
        stream.release()
        await loading
    assert (last.get() == 299).all()


async def test_the_stream_that_counts_is_the_caller_s(ctx, on_gpu, tmp_path, monkeypatch):
    save_file(tensors := many(300), path := tmp_path / "x.safetensors")
    into = blank(tensors)
    last = into["layers.299.bias"] = gpu.GpuArray(into["layers.299.bias"])
    cuda, caller = pytest.importorskip("cupy").cuda, threading.current_thread()
    with gpu.Stream() as stream, gpu.on_device(0):

        def current_stream(_):
            is_caller = threading.current_thread() is caller
            return types.SimpleNamespace(ptr=stream.handle.value if is_caller else 0)

        monkeypatch.setattr(cuda, "get_current_stream", current_stream)
        stream.hold()
        stream.upload(last, gpu.pinned(np.ones((2, 4), np.float32)))
        loading = ctx.load(path, into=into)
        await asyncio.sleep(0.05)
        assert not loading.done()
        stream.release()
        await loading
    assert (last.get() == 299).all()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("delay_s", [0, 0.002, 0.01, None])
async def test_a_load_lets_go_of_its_arrays_however_it_ends(ctx, large, delay_s):
    into = blank(large[0])
    last = weakref.ref(into["layers.9999.bias"])
    loading = ctx.load(large[1], into=into)
    if delay_s is not None:
        await asyncio.sleep(delay_s)
        loading.cancel()
    await until(loading.done)
    then = [array[0, 0] for array in into.values()]
    await asyncio.sleep(0.01)
    assert [array[0, 0] for array in into.values()] == then
    del into, loading
    await until(lambda: last() is None)


@pytest.mark.parametrize("in_place", [False, True])
async def test_thousands_of_tensors_fail_stall_and_load(sim, in_place):
    sim.put("/data/x", data := save(tensors := many(5000)))
    into = blank(tensors) if in_place else None
    async with gpuio.Context(device="cpu", stall_timeout=2) as ctx:
        with sim.stall("/data/x", at=len(data) - 9), pytest.raises(gpuio.StalledError):
            await ctx.load("/data/x", into=into, timeout=20)
        await asyncio.sleep(10)
        found = await ctx.load("/data/x", into=into)
        assert all((found[name] == array).all() for name, array in tensors.items())
        sim.fail("/data/x", errno.EIO, at=len(data) - 9)
        loading = ctx.load("/data/x", into=into)
        await asyncio.sleep(10)
        with pytest.raises(OSError, match="Input/output"):
            await loading.ready(max(tensors))


def test_a_cast_goes_to_the_memory_that_a_parameter_had_at_the_call(tmp_path):
    torch = pytest.importorskip("torch")
    save_file({"w": np.ones((2, 3))}, path := tmp_path / "x.safetensors")
    weight = torch.nn.Parameter((old := torch.zeros(4, 4))[1:, 2:].T)

    async def load():
        async with gpuio.Context() as ctx:
            loading = ctx.load(path, into={"w": weight}, cast=True)
            weight.data = torch.zeros(1)
            await loading

    gpuio.run(load())
    assert old.sum() == old[1:, 2:].sum() == 6 and not weight.any()


def test_every_parameter_of_a_large_state_is_filled_and_gets_a_new_version(blocking, tmp_path):
    torch = pytest.importorskip("torch")
    save_file(tensors := many(400), path := tmp_path / "x.safetensors")
    into = {name: torch.nn.Parameter(torch.zeros(2, 4)) for name in tensors}
    into["layers.300.bias"] = torch.zeros(4, 2).T
    blocking.load(path, into=into)
    assert_same(into, tensors, lambda tensor: tensor.detach().clone().numpy())
    assert all(tensor._version for tensor in into.values())
    into["layers.399.bias"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"'layers\.399\.bias'.*freed"):
        blocking.load(path, into=into)


def test_arrays_whose_dtype_has_no_hash_are_loaded(blocking, tmp_path):
    dtypes = [np.dtype([((["a list as a title"], "a"), code)]) for code in ("i2", "f2")]
    arrays = {f"t{n}": np.full(3, n, dtypes[n % 2]) for n in range(200)}
    np.savez(archive := tmp_path / "x.npz", **arrays)
    np.save(single := tmp_path / "x.npy", arrays["t1"])
    for found in (
        blocking.load(archive),
        blocking.load([archive, single]),
        blocking.load(archive, into=blank(arrays)),
    ):
        for name, array in arrays.items():
            assert (found[name].dtype, found[name].tobytes()) == (array.dtype, array.tobytes())
    assert blocking.array(single)[:].tobytes() == arrays["t1"].tobytes()


def test_only_the_comparison_of_a_tied_pair_waits_for_the_thread(blocking, tmp_path, monkeypatch):
    offload, calls = _composite_op.CompositeOp.offload, []
    monkeypatch.setattr(
        _composite_op.CompositeOp, "offload", lambda *how: calls.append(1) or offload(*how)
    )
    save_file({name: np.ones(4) for name in many(30)}, path := tmp_path / "x.safetensors")
    blocking.load(path, into=dict.fromkeys(many(30), shared := np.zeros(4)))
    assert shared.all() and len(calls) < 40
