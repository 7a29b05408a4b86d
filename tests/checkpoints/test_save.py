"""Checkpoints: what others read of them, when their tensors are free, and what a crash leaves."""

import asyncio
import collections
import cProfile
import errno
import gc
import json
import os
import signal
import subprocess
import sys
import weakref

import hypothesis.extra.numpy as hnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal, assert_equal
from safetensors import safe_open
from safetensors.numpy import load, load_file, save_file

import gpuio
from gpuio._core import open_limit
from gpuio.checkpoints import _save
from gpuio.transports.local import LocalTransport
from tests import gpu
from tests.checkpoints.files import assert_same, random_array, weights
from tests.support import ROOT, KiB, MiB, run_python, until

PATH = "/data/step.safetensors"


@pytest.mark.parametrize("capture_bytes", [0, "100KiB", None])
def test_the_library_reads_any_tensors_that_we_save(side, tmp_path, monkeypatch, capture_bytes):
    monkeypatch.setattr(_save, "UNCAPTURED_WRITE_BYTES", 12 * KiB)
    arrays = {
        f"é {dtype}": random_array((33, 101), dtype) for dtype in ("u1", "i8", "?", "i2", "u4")
    }
    arrays |= {"scalar": np.array(2.5), "empty": np.empty((0, 3), "f2"), "c": np.ones(3, "c8")}
    given = {name: side.put(array)[...] for name, array in arrays.items()}
    given["scalar"], given["tied"] = arrays["scalar"], given["é i8"]
    arrays["tied"] = arrays["é i8"]
    for name, key in {
        "strided": np.s_[::2, 5:],
        "backwards": np.s_[::-1],
        "column": np.s_[:, 3],
    }.items():
        given[name], arrays[name] = given["é u4"][key], arrays["é u4"][key]
    given["transposed"] = arrays["transposed"] = arrays["é i2"].T
    given["big"], arrays["big"] = np.arange(3000, dtype=">i4"), np.arange(3000, dtype="<i4")

    path = tmp_path / "x.safetensors"
    with side.context(capture_bytes=capture_bytes) as ctx:
        assert ctx.save(path, given, metadata={"step": "1"}) == path.stat().st_size
        assert list(ctx.load(path)) == list(given)
        assert ctx.stats()["memory"]["capture_bytes"] == 0
    assert_same(load_file(path), arrays)
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    assert bool(metadata.pop("gpuio.state", None)) == (side.device != "cpu")  # It is mixed.
    assert metadata == {"step": "1"}


def test_numpy_reads_any_array_that_we_save(tmp_path):
    @settings(max_examples=60)
    @given(st.data(), hnp.array_shapes(min_dims=0, min_side=0, max_side=20))
    def check(data, shape):
        dtype = data.draw(st.sampled_from(["u1", ">i4", "S7", "<c16", "M8[s]"]))
        array = random_array(shape, dtype).transpose(data.draw(st.permutations(range(len(shape)))))
        array = array[(*(data.draw(st.slices(n)) for n in array.shape), ...)]
        ctx.save(path := tmp_path / "x.NPY", array)
        found = np.load(path)
        assert (found.shape, found.dtype, found.tobytes()) == (
            array.shape,
            array.dtype,
            array.tobytes(),
        )

    with gpuio.Context(capture_bytes="16KiB") as ctx:
        check()


def test_nested_state_comes_back_as_it_went_in(side, tmp_path):
    step, moment = np.array(3.0, np.float32), np.arange(6.0).reshape(2, 3)
    state = {
        "state": {0: {"step": step, "m": side.put(moment)}, "0": {"m": side.put(-moment)}},
        "groups": [{"lr": 1e-3, "betas": (0.9, 0.999), "fused": None, "on": True, "ids": [0, 1]}],
        "part_futures": collections.Counter([3, 3, 9]),
        "odd": [float("inf"), -0.0, 2**80, "\ud800", np.float16(1.5), np.int64(4), {}, [], ()],
        "tensor": collections.OrderedDict({(1, "a"): 2, None: 3, 1.5: 4, False: {"tuple": 5}}),
    }
    with side.context() as ctx:
        ctx.save(path := tmp_path / "x.safetensors", state, metadata={"a": "b"})
        found = ctx.load(path)
        assert ctx.inspect(path).metadata == {"a": "b"}
        into = {"state": {0: {"m": np.zeros((2, 3))}}}
        found_part = ctx.load(path, names=["state.0.m"], into=into)
        assert_array_equal(found_part["state"][0]["m"], moment)
    moments = found.pop("state")
    assert_array_equal(moments[0]["step"], step, strict=True)  # It is on the host, as it was.
    assert_equal([side.get(moments[key]["m"]) for key in (0, "0")], [moment, -moment])
    del state["state"]
    assert repr(found) == repr(state)
    assert load_file(path).keys() == {"state.0.step", "state.0.m", "state.0.m~1"}


def test_the_first_version_of_the_layout_is_written_and_opens(tmp_path):
    text = (
        '{"version":1,"tree":{"dict":[["w",{"tensor":"w"}],[1,[{"tuple":[{"float":"-inf"}]},'
        '{"ordered_dict":[]},{"numpy":["<i2","0500"]},null]]]},"host":[]}'
    )
    state = {"w": np.ones(2), 1: [(-np.inf,), collections.OrderedDict(), np.int16(5), None]}
    path = tmp_path / "x.safetensors"
    with gpuio.Context(device="cpu") as ctx:
        ctx.save(path, state)
        with safe_open(path, "np") as file:
            assert file.metadata() == {"gpuio.state": text}
        save_file({"w": state["w"]}, path, {"gpuio.state": text})
        assert repr(ctx.load(path)) == repr(state)

        save_file({"w": state["w"]}, path, {"gpuio.state": json.dumps({"version": 3})})
        with pytest.raises(gpuio.FormatError, match=r"version 3.*upgrade"):
            ctx.load(path)
        assert ctx.load(path, names=["w"])["w"].tolist() == [1, 1]


def _holding_itself():
    (state := []).append(state)
    return state


@pytest.mark.parametrize(
    ("name", "state", "options", "words"),
    [
        ("x.safetensors", {"a": [object()]}, {}, r"state\['a'\]\[0\] is of the type object"),
        ("x.safetensors", {"a": np.ones(1, "U2")}, {}, "cannot hold 'a'"),
        ("x.safetensors", {"a": np.array([None])}, {}, "'a'.*Python objects"),
        ("x.safetensors", {"__metadata__": np.ones(1)}, {}, "keeps the name"),
        ("x.safetensors", {"\ud800": np.ones(1)}, {}, "must be Unicode"),
        ("x.safetensors", {}, {"metadata": {"step": 1}}, "text to text"),
        ("x.safetensors", _holding_itself(), {}, "holds itself"),
        ("x.safetensors", np.ones(1), {}, "a dict or a list"),
        ("x.npy", {"a": np.ones(1)}, {}, "takes one array"),
        ("x.npy", np.ones(1), {"metadata": {"a": "b"}}, "no metadata"),
        ("x.npz", {}, {}, "several as .safetensors"),
    ],
    ids=range(11),
)
async def test_what_cannot_be_saved_raises_from_the_call(
    ctx, tmp_path, name, state, options, words
):
    with pytest.raises((TypeError, ValueError), match=f"{name}: .*{words}"):
        ctx.save(tmp_path / name, state, **options)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(("capture_bytes", "seconds"), [("32MiB", 0), ("16MiB", 8), (0, 24)])
async def test_tensors_may_change_once_captured_which_a_limit_puts_off(sim, capture_bytes, seconds):
    tensors = weights(shape=(MiB,))
    sim.target("/data", bandwidth=MiB)
    async with gpuio.Context(capture_bytes=capture_bytes) as ctx:
        saving = ctx.save(PATH, changing := {name: array.copy() for name, array in tensors.items()})
        await saving.captured
        assert sim.time() == pytest.approx(seconds, abs=1.1)
        assert ctx.stats()["memory"]["capture_bytes"] <= gpuio._base.options.parse_size(
            capture_bytes
        )
        for array in changing.values():
            array.fill(0)
        await saving
        assert saving.captured.done() and saving.transferred == saving.nbytes
        sim.cut_power()
    assert_same(load(sim.get(PATH)), tensors)


async def test_saves_share_the_limit_and_reuse_its_memory(tmp_path):
    tensors, held = weights(shape=(256 * KiB,)), []
    async with gpuio.Context(capture_bytes="8MiB") as ctx:
        for _ in range(2):
            savings = [ctx.save(tmp_path / f"{n}", tensors) for n in range(3)]
            held.append(ctx.stats()["memory"]["capture_bytes"])
            await asyncio.gather(*savings)
        assert held == [8 * MiB] * 2 and ctx.stats()["memory"]["capture_idle_bytes"] == 8 * MiB
    for n in range(3):
        assert_same(load_file(tmp_path / f"{n}"), tensors)


async def test_a_save_follows_the_work_on_its_tensors(ctx, tmp_path):
    array = gpu.GpuArray(np.zeros(1000))
    with gpu.Stream() as stream:
        stream.hold()
        stream.upload(array, gpu.pinned(np.ones(1000)))
        saving = ctx.save(tmp_path / "x.npy", array, after=gpu_stream(stream))
        await asyncio.sleep(0.05)
        assert not saving.captured.done()
        stream.release()
        await saving
    assert np.load(tmp_path / "x.npy").all()


def gpu_stream(stream):
    return type("Foreign", (), {"__cuda_stream__": lambda _: (0, stream.handle.value)})()


@pytest.mark.parametrize("capture_bytes", [0, None])
@pytest.mark.parametrize("fault", ["full", "cancel", "deadline", "power", "hang"])
async def test_a_save_that_does_not_end_well_leaves_the_old_file(sim, fault, capture_bytes):
    sim.put(PATH, b"old")
    sim.target("/data", bandwidth=MiB)
    async with gpuio.Context(capture_bytes=capture_bytes, stall_timeout=2) as ctx:
        saving = ctx.save(
            PATH, weights(shape=(MiB,)), timeout=10 if fault in ("deadline", "hang") else None
        )
        captured = saving.captured
        if fault == "hang":
            sim.stall(PATH, at=MiB, seconds=50)
        elif fault == "full":
            sim.fail(PATH, errno.ENOSPC, at=20 * MiB)
        await asyncio.sleep(5)
        if fault == "cancel":
            saving.cancel()
        elif fault == "power":
            sim.cut_power()
        (outcome,) = await asyncio.gather(saving, return_exceptions=True)
        assert isinstance(outcome, OSError | asyncio.CancelledError | gpuio.StalledError)
        assert captured.done()
        await asyncio.sleep(100)
        assert ctx.stats()["memory"]["capture_bytes"] == 0
    assert sim.files() == [PATH] and sim.get(PATH) == b"old"


def test_a_missing_folder_is_an_error_of_the_request(tmp_path):
    with gpuio.Context() as ctx, pytest.raises(FileNotFoundError, match="nowhere"):
        ctx.save(tmp_path / "nowhere/x.npy", np.ones(MiB))


def test_leaving_a_context_finishes_a_save_and_a_large_one_skips_the_page_cache(tmp_path):
    array = np.arange(9 * MiB)
    with gpuio.Context() as ctx:
        saving = ctx.save(tmp_path / "x.npy", array, wait=False)
    assert saving.route.transport == "nvme" and isinstance(saving, gpuio.Saving)
    assert_array_equal(np.load(tmp_path / "x.npy"), array)


@pytest.mark.parametrize("delay_s", [0, 0.01, 0.04])
def test_kill_9_leaves_a_whole_file_and_nothing_else(tmp_path, delay_s):
    program = """if True:
        import itertools, sys, numpy as np, gpuio
        with gpuio.Context() as ctx:
            for step in itertools.count():
                ctx.save(sys.argv[1], {name: np.full(1 << 20, step) for name in "abc"})
                print(flush=True)
    """
    path = tmp_path / "x.safetensors"
    with subprocess.Popen(
        [sys.executable, "-c", program, path], stdout=subprocess.PIPE, cwd=ROOT
    ) as child:
        child.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            child.wait(delay_s)
        child.send_signal(signal.SIGKILL)
    for file in tmp_path.iterdir():  # A temporary name exists only once all is written.
        assert len(np.unique(np.concatenate(list(load_file(file).values())))) == 1
    assert path.exists()


async def test_an_older_save_never_takes_the_name_from_a_newer_one(sim):
    sim.target("/data", bandwidth=MiB)
    async with gpuio.Context(device="cpu") as ctx:
        await ctx.save(PATH, {"step": 1, **weights(shape=(MiB,))}, priority="background").captured
        await ctx.save(PATH, {"step": 2})
        await asyncio.sleep(100)
        assert await ctx.load(PATH) == {"step": 2}


@pytest.mark.usefixtures("no_collector")
async def test_tensors_are_freed_without_the_collector(ctx, tmp_path):
    given = weakref.ref(array := np.ones(MiB))
    await ctx.save(tmp_path / "x", {"a": [array]})
    await asyncio.gather(ctx.save(tmp_path / "no/x", {"a": array}), return_exceptions=True)
    loaded = weakref.ref((await ctx.load(tmp_path / "x", device="cpu"))["a"][0])
    del array
    await until(lambda: given() is None and loaded() is None)


def test_hundreds_of_saves_and_loads_at_once_fit_a_low_limit_on_descriptors(tmp_path):
    program = """
        import asyncio, resource, sys, numpy, gpuio
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

        async def main():
            names = [f"nvme://{sys.argv[1]}/{i}.npy" for i in range(200)]
            async with gpuio.Context() as ctx:
                await asyncio.gather(*(ctx.save(name, numpy.array([7])) for name in names))
                print(sum(await asyncio.gather(*map(ctx.load, names))))

        gpuio.run(main())
    """
    assert run_python(program, tmp_path) == "[1400]"


async def test_a_save_never_takes_the_permit_that_an_earlier_one_to_its_name_needs(
    sim, ctx, monkeypatch
):
    monkeypatch.setattr(open_limit, "MAX_PERMITS", 1)
    await asyncio.gather(
        ctx.save("/data/other", {"step": 0}),
        ctx.save(PATH, {"step": 1}),
        ctx.save(PATH, {"step": 2}, timeout=100),  # Its deadline puts it first in the queue.
    )
    assert await ctx.load(PATH) == {"step": 2}


def test_saves_to_one_name_go_in_the_order_in_which_they_were_launched(tmp_path, monkeypatch):
    """A save that was called first, but is slow to launch, must not be waited for."""
    lay_out, target, later = _save.CheckpointLayout.of, tmp_path / "x.npy", []

    def slowly(*arguments):
        monkeypatch.setattr(_save.CheckpointLayout, "of", lay_out)
        later.append(ctx.save(target, np.zeros(32 * MiB, np.uint8), wait=False))
        later[0].captured.result()
        return lay_out(*arguments)

    monkeypatch.setattr(gpuio._core.open_limit, "MAX_PERMITS", 1)
    monkeypatch.setattr(_save.CheckpointLayout, "of", slowly)
    with gpuio.Context() as ctx:
        ctx.save(target, np.ones(3), timeout=20)
    assert_equal(np.load(target), np.ones(3))


async def test_a_save_is_captured_while_an_earlier_one_to_its_name_is_written(sim):
    sim.target("/data", bandwidth="100MB")
    async with gpuio.Context(capture_bytes=0) as ctx:
        first = ctx.save("/data/x.npy", np.zeros(32 * MiB, np.uint8), priority="background")
        await (second := ctx.save("/data/x.npy", np.ones(3), priority="background")).captured
        assert not first.done()
        await asyncio.gather(first, second)


@pytest.mark.parametrize("name", ["/data/{}.npy", "/data/x.npy"])
async def test_a_save_costs_no_more_among_many(sim, ctx, name):
    async def calls_for_each(count):
        with cProfile.Profile() as profile:
            await asyncio.gather(*(ctx.save(name.format(n), np.ones(1)) for n in range(count)))
        return sum(entry.callcount for entry in profile.getstats()) / count

    assert await calls_for_each(400) < 1.2 * await calls_for_each(20)


@pytest.mark.parametrize("is_last", [False, True])
async def test_a_cancelled_save_leaves_those_around_it_in_order(sim, ctx, is_last):
    sim.target("/data", bandwidth=MiB)
    savings = [ctx.save(PATH, {"step": 1, **weights(shape=(MiB,))}), ctx.save(PATH, {"step": 2})]
    if not is_last:
        savings.append(ctx.save(PATH, {"step": 3}))
    savings.pop(1).cancel()
    await asyncio.sleep(1)
    gc.collect()
    if is_last:
        savings.append(ctx.save(PATH, {"step": 3}))
    await asyncio.gather(*savings)
    assert await ctx.load(PATH) == {"step": 3}


async def test_a_save_and_a_load_each_look_for_their_mount_once(ctx, tmp_path, monkeypatch):
    locate, asked = LocalTransport.locate, []
    monkeypatch.setattr(LocalTransport, "locate", lambda *how: asked.append(how) or locate(*how))
    await ctx.save(tmp_path / "x.npy", np.ones(3))
    await ctx.load(tmp_path / "x.npy", device="cpu")
    assert len(asked) == 2
