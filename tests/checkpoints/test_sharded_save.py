"""Saves to a folder, as shards and an index: what they write, and what a fault leaves."""

import asyncio
import collections
import errno
import itertools
import json
import os
import random
import weakref

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import gpuio
from gpuio.checkpoints import _sharded_save
from gpuio.testing import Simulator
from tests.checkpoints.files import assert_same, random_array, write_shards
from tests.support import KiB, MiB

INDEX = "model.safetensors.index.json"


def state_of(version, count=5):
    """Two of its tensors fit in a shard of 10,000 bytes."""
    model = collections.OrderedDict((f"w{n}", np.full(501, version)) for n in range(count))
    model._metadata = {"": {"version": version}}
    return {"model": model, "step": version, "seen": {b"a"}}


def version_of(state):
    """Return the version of a state, all of which must be of that one."""
    (version,) = {state["step"], *np.concatenate(list(state["model"].values())).tolist()}
    assert state["model"]._metadata == {"": {"version": version}}
    return version


def shards_in(names):
    return [name for name in names if name.endswith(".safetensors")]


@pytest.mark.parametrize("capture_bytes", [0, "64KiB", None])
def test_the_library_reads_the_shards_that_the_index_names(side, tmp_path, capture_bytes):
    sizes = [30_000, 9_999, 1, 0, 100_003, 0, 5, 39_995, 40_000]
    saved = {f"t{n}": random_array((size,), "u1", n) for n, size in enumerate(sizes)}
    saved |= {"strided": np.arange(2000.0)[::2], "odd": np.ones(3, "u1"), "é": np.ones(7, "f4")}
    folder, reports = tmp_path / "new/model", []
    with side.context(capture_bytes=capture_bytes) as ctx:
        given = saved | {name: side.put(saved[name]) for name in ("t1", "t4")}
        options = {"metadata": {"a": "b"}, "progress": lambda *report: reports.append(report)}
        nbytes = ctx.save(folder, given, max_shard_bytes="40kB", **options)
        assert_same(found := ctx.load(folder, device=side.device), saved, side.get)
        assert list(found) == list(saved)
        assert ctx.inspect(folder).metadata == {"format": "pt", "a": "b"}

    assert nbytes == sum(file.stat().st_size for file in folder.iterdir())
    assert reports[-1] == (nbytes, nbytes) and all(n <= total == nbytes for n, total in reports)
    index, shards = json.loads((folder / INDEX).read_text()), sorted(shards_in(os.listdir(folder)))
    assert bool(index["metadata"].pop("gpuio.state", None)) == (side.device != "cpu")
    assert index["metadata"] == {"total_size": sum(each.nbytes for each in saved.values())}
    contents = [load_file(folder / name) for name in shards]
    assert list(map(len, contents)) == [4, 1, 3, 1, 3]
    assert index["weight_map"] == {
        n: s for s, its in zip(shards, contents, strict=True) for n in its
    }
    assert_same({name: each for its in contents for name, each in its.items()}, saved)
    with safe_open(folder / shards[-1], "np") as opened:
        assert opened.metadata() == {"format": "pt", "a": "b"}


@pytest.fixture(params=["path", "nvme", "rdma", "region", "all regions", "simulator"])
def folder(request, tmp_path):
    if "region" in request.param:
        request.getfixturevalue("shm")
        return "mem://localhost/" + ("" if "all" in request.param else "a model")
    if request.param == "simulator":
        request.getfixturevalue("sim")
    base = request.getfixturevalue("remote") if request.param == "rdma" else tmp_path
    return f"{'nvme://' if request.param == 'nvme' else ''}{base}/a model"


async def check_saves_replace_each_other(ctx, folder):
    listed = "mem://localhost/" if folder.startswith("mem") else folder
    for version, (count, shards) in enumerate([(5, 3), (9, 5), (1, 1)]):
        await ctx.save(folder, state_of(version, count), max_shard_bytes=10_000)
        assert version_of(found := await ctx.load(folder)) == version and found["seen"] == {b"a"}
        assert len(await ctx.list(listed)) == shards + 1
    into = await ctx.load(folder, into=state_of(7, 1))
    assert into["step"] == 2 and (into["model"]["w0"] == 2).all()


async def test_nested_state_is_saved_and_replaced_over_every_transport(folder):
    async with gpuio.Context(device="cpu") as ctx:
        await check_saves_replace_each_other(ctx, folder)


def test_complex128_and_a_state_with_no_tensors_are_kept(blocking, tmp_path):
    blocking.save(tmp_path, saved := {"a": np.ones(2), "c": np.full(2, 1j)}, max_shard_bytes=1)
    assert_same(blocking.load(tmp_path), saved)
    assert blocking.inspect(tmp_path).metadata == {"format": "pt"}
    for saved in ({}, [1, "a"]):
        blocking.save(tmp_path, saved, max_shard_bytes=1, metadata={"a": "b"})
        assert blocking.load(tmp_path) == saved and blocking.inspect(tmp_path).metadata["a"] == "b"
        assert len(os.listdir(tmp_path)) == 2


def test_only_the_old_weights_and_leftovers_are_removed(blocking, tmp_path):
    write_shards(tmp_path, dict.fromkeys("abc", np.ones(1)))
    index = json.loads((tmp_path / INDEX).read_text())
    index["weight_map"] |= {"d": "odd name.safetensors", "e": "config.json"}
    (tmp_path / INDEX).write_text(json.dumps(index))
    gone = ["model.safetensors", "odd name.safetensors", "model-00007-of-00009.safetensors"]
    gone.append("model-save-0123456789ab-00001-of-00002.safetensors")
    kept = ["config.json", "adapter.safetensors", "model.fp16-00001-of-00001.safetensors"]
    kept += ["pytorch_model.bin", "ema-save-0123456789ab-00001-of-00002.safetensors"]
    for name in gone + kept:
        (tmp_path / name).write_text(name)
    blocking.save(tmp_path, state_of(1), max_shard_bytes=MiB)
    (shard,) = set(json.loads((tmp_path / INDEX).read_text())["weight_map"].values())
    assert sorted(os.listdir(tmp_path)) == sorted([*kept, INDEX, shard])
    assert all((tmp_path / name).read_text() == name for name in kept)


@pytest.mark.parametrize(
    ("fault", "old"),
    [
        ("power", "single file and shards"),
        ("kill", "more shards"),
        ("kill", "nothing"),
        ("error", "single file"),
    ],
)
def test_a_fault_at_any_step_leaves_one_whole_save(old, fault):
    """After a kill, every call fails, but what is not yet durable stays."""
    steps = ["open", "write", "sync", "commit", "remove", "list", "mkdir"]

    async def outcome_of(sim, skip):
        async with gpuio.Context(device="cpu") as ctx:
            sim.put("/m/config.json", b"{}")
            if "shards" in old:
                await ctx.save("/m", state_of(int(old == "more shards"), 7), max_shard_bytes=10_000)
            if "single" in old:
                await ctx.save("/m/model.safetensors", state_of(1))
            if fault == "power":
                struck = sim.cut_power(on=steps, skip=skip, seconds=1)
            else:
                struck = sim.fail(on=steps, skip=skip, **{"count": 1} if fault == "error" else {})
            with struck:
                saving = ctx.save("/m", state_of(2), max_shard_bytes=10_000)
                (result,) = await asyncio.gather(saving, return_exceptions=True)
            await asyncio.sleep(2)
            if not isinstance(result, OSError):
                sim.cut_power()
            try:
                version = version_of(await ctx.load("/m"))
            except gpuio.FormatError as error:
                assert old == "nothing" and "no safetensors file" in str(error)
                version = 1
            assert version == 2 or (version == 1 and isinstance(result, OSError))

            if version == 1 and any(name.endswith(".publishing") for name in sim.files()):
                await asyncio.sleep(3600)  # Until then, the dead save might only be slow.
            await ctx.save("/m", state_of(3, 1), max_shard_bytes=10_000)
            assert len(sim.files()) == 3 and sim.get("/m/config.json") == b"{}"
            return struck.hits, version

    versions = set()
    for skip in itertools.count():
        with Simulator() as sim:
            hits, version = asyncio.run(outcome_of(sim, skip))
        versions.add(version)
        if not hits:
            break
    assert versions == {1, 2} and skip > 12


def test_a_simulation_s_seed_decides_the_names():
    def names(seed):
        with Simulator(seed=seed) as sim, gpuio.Context() as ctx:
            ctx.save("/m", state_of(1), max_shard_bytes=10_000)
            return sim.files()

    assert names(1) == names(1) != names(2)


@pytest.mark.parametrize("fault", ["cancel", "deadline", "full"])
async def test_a_save_that_fails_removes_its_own_shards(sim, fault):
    async with gpuio.Context(device="cpu", capture_bytes="64KiB") as ctx:
        await ctx.save("/m", state_of(1), max_shard_bytes=10_000)
        before = sim.files()
        sim.target("/m", bandwidth=100 * KiB)
        if fault == "full":
            sim.fill_disk("/m", room=500 * KiB)
        timeout = 5 if fault == "deadline" else None
        saving = ctx.save("/m", state_of(2, 200), max_shard_bytes=10_000, timeout=timeout)
        await asyncio.sleep(3)
        assert len(sim.files()) > len(before)
        if fault == "cancel":
            saving.cancel()
        (outcome,) = await asyncio.gather(saving, return_exceptions=True)
        assert isinstance(outcome, OSError | asyncio.CancelledError)
        assert sim.files() == before and version_of(await ctx.load("/m")) == 1
        assert not ctx.stats()["memory"]["capture_bytes"]


@pytest.mark.usefixtures("no_collector")
async def test_the_tensors_are_free_once_they_are_captured_and_saves_keep_their_order(sim):
    sim.target("/m", bandwidth=10 * KiB)
    async with gpuio.Context(device="cpu") as ctx:
        array = weakref.ref((state := state_of(1))["model"]["w0"])
        first = ctx.save("/m", state, max_shard_bytes=10_000, priority="background")
        second = ctx.save("/m/", changing := state_of(2, 3), max_shard_bytes=10_000)
        del state
        await asyncio.gather(first.captured, second.captured)
        assert array() is None and not first.done()
        changing["model"]["w0"].fill(-1)
        await asyncio.gather(first, second)
        assert version_of(await ctx.load("/m")) == 2 and len(sim.files()) == 3


async def test_saves_by_two_spellings_leave_the_last(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    async with gpuio.Context(device="cpu") as ctx:
        folders = [tmp_path / "m", tmp_path / "link/m"] * 4
        await asyncio.gather(
            *(ctx.save(each, state_of(n), max_shard_bytes=10_000) for n, each in enumerate(folders))
        )
        assert version_of(await ctx.load(tmp_path / "m")) == 7
    assert len(os.listdir(tmp_path / "m")) == 4


async def test_a_reader_beside_the_saves_gets_one_of_them_each_time(sim):
    sim.target("/m", latency=0.01, jitter=0.05)
    async with gpuio.Context(device="cpu") as writer, gpuio.Context(device="cpu") as reader:
        await writer.save("/m/model.safetensors", state_of(0))
        states = (state_of(n, 1 + n % 6) for n in range(1, 20))
        saves, seen = [writer.save("/m", each, max_shard_bytes=10_000) for each in states], []
        while not saves[-1].done():
            seen.append(version_of(await reader.load("/m")))
        assert seen == sorted(seen) and len(set(seen)) > 10


async def test_a_save_whose_shards_another_process_has_cleared_fails(sim):
    async with gpuio.Context(device="cpu") as ours, gpuio.Context(device="cpu") as theirs:
        sim.delay("*-00003-of-00003.safetensors", 10, on="write")
        slow = ours.save("/m", state_of(1), max_shard_bytes=10_000)
        await asyncio.sleep(1)
        await theirs.save("/m", state_of(2, 3), max_shard_bytes=10_000)
        with pytest.raises(OSError, match="is another process saving here") as raised:
            await slow
        assert raised.value.errno == errno.ESTALE
        assert version_of(await ours.load("/m")) == 2 and len(sim.files()) == 3


@pytest.mark.parametrize("second_takes_s", [1, 100])
@pytest.mark.parametrize("old", ["m", "m/model.safetensors"])
async def test_a_save_that_stalls_as_it_publishes_keeps_its_shards(sim, old, second_takes_s):
    async with gpuio.Context(device="cpu") as ours, gpuio.Context(device="cpu") as theirs:
        sim.put("/m/config.json", b"{}")
        await ours.save(f"/{old}", state_of(0), max_shard_bytes=10_000 if old == "m" else None)
        with sim.delay(f"/m/{INDEX}", 10, on="write"):
            first = ours.save("/m", state_of(1), max_shard_bytes=10_000)
            await asyncio.sleep(1)
        sim.delay("*-of-00002.safetensors", second_takes_s, on="write")
        second = theirs.save("/m", state_of(2, 3), max_shard_bytes=10_000)
        await first
        assert version_of(await ours.load("/m")) == 1
        await second
        version, shards = (1, 3) if second_takes_s == 1 else (2, 2)
        assert version_of(await ours.load("/m")) == version and len(sim.files()) == 2 + shards


@pytest.mark.parametrize("seed", range(20))
def test_however_the_saves_of_several_processes_interleave_the_index_has_its_shards(seed):
    chance = random.Random(seed)

    async def save(version):
        await asyncio.sleep(chance.random() * chance.choice([0, 3, 30]))
        async with gpuio.Context(device="cpu") as ctx:
            try:
                await ctx.save("/m", state_of(version, 3), max_shard_bytes=10_000)
            except OSError as error:
                assert error.errno == errno.ESTALE
                return None
            return version

    async def main():
        await save(0)
        sim.target("/m", latency=0.01, jitter=0.1)
        sim.delay("/m", 10, on=["write", "commit", "remove", "list", "stat"], probability=0.1)
        saving = asyncio.gather(*map(save, (1, 2, 3)))
        while not saving.done():
            shards = set(json.loads(sim.get(f"/m/{INDEX}"))["weight_map"].values())
            assert {f"/m/{name}" for name in shards} <= set(sim.files())
            await asyncio.sleep(0.5)
        async with gpuio.Context(device="cpu") as ctx:
            assert version_of(await ctx.load("/m")) in saving.result()
        assert len(sim.files()) == 3

    with Simulator(seed=seed) as sim:
        asyncio.run(main())


async def test_a_save_that_begins_as_another_ends_does_not_clear_that_one(sim):
    async with gpuio.Context(device="cpu") as ours, gpuio.Context(device="cpu") as theirs:
        await ours.save("/m", state_of(0), max_shard_bytes=10_000)
        with sim.delay("/m", 10, on="list"):
            second = theirs.save("/m", state_of(2, 3), max_shard_bytes=10_000)
            await asyncio.sleep(1)
        await ours.save("/m", state_of(1), max_shard_bytes=10_000)
        sim.fail("*-of-00002.safetensors", on="write")
        with pytest.raises(OSError):
            await second
        assert version_of(await ours.load("/m")) == 1


async def test_few_files_are_open_however_many_shards_there_are(sim, monkeypatch):
    open_file, counts = _sharded_save.CheckpointFiles.open, []
    monkeypatch.setattr(
        _sharded_save.CheckpointFiles,
        "open",
        lambda files, *rest: counts.append(len(files)) or open_file(files, *rest),
    )
    sim.delay("/m", 1, on="sync")
    async with gpuio.Context(device="cpu") as ctx:
        await ctx.save("/m", state_of(1, 300), max_shard_bytes=1)
    assert len(sim.files()) == 301 and max(counts) < 50


def test_a_large_save_skips_the_page_cache(blocking, tmp_path, monkeypatch):
    monkeypatch.setattr(_sharded_save, "MIN_UNCACHED_SAVE_BYTES", MiB)
    saved = {name: random_array((MiB + 77,), "u1", ord(name)) for name in "abc"}
    saving = blocking.save(tmp_path, saved, max_shard_bytes=MiB, wait=False)
    saving.result()
    assert saving.route.transport == "nvme"
    assert_same(blocking.load(tmp_path), saved)


@pytest.mark.parametrize(
    ("name", "state", "size", "words"),
    [
        ("m", {}, 0, "max_shard_bytes: must be at least 1"),
        ("m", {}, -1, "max_shard_bytes"),
        ("m", {}, True, "max_shard_bytes"),
        ("m", {}, "large", "max_shard_bytes: 'large' is not a size"),
        ("m", np.ones(1), 1, "shards take a dict or a list"),
        ("m", {"a": object()}, 1, "of the type object"),
        ("m.safetensors", {}, 1, "the target is a folder"),
    ],
    ids=range(7),
)
async def test_wrong_arguments_raise_from_the_call(ctx, tmp_path, name, state, size, words):
    with pytest.raises((TypeError, ValueError), match=words):
        ctx.save(tmp_path / name, state, max_shard_bytes=size)
    assert not os.listdir(tmp_path)


def test_a_file_in_place_of_the_folder_is_left_alone(blocking, tmp_path):
    save_file({"a": np.ones(1)}, tmp_path / "m")
    with pytest.raises((FileExistsError, NotADirectoryError)):
        blocking.save(tmp_path / "m", state_of(1), max_shard_bytes=1)
    assert list(load_file(tmp_path / "m")) == ["a"]


@pytest.mark.frameworks
def test_transformers_loads_the_new_weights_in_place_of_its_own(blocking, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=64, n_positions=8)
    tokens = torch.arange(8)[None]
    for old_shard_size in ("1GB", "10KB"):
        old, new = (transformers.GPT2LMHeadModel(config).eval() for _ in range(2))
        old.save_pretrained(folder := tmp_path / old_shard_size, max_shard_size=old_shard_size)
        blocking.save(folder, new.state_dict(), max_shard_bytes="20kB")
        found, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, output_loading_info=True
        )
        assert not any(report.values()) and torch.equal(found(tokens).logits, new(tokens).logits)
        assert len(shards_in(os.listdir(folder))) == 2
