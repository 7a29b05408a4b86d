"""The checksums of a run's steps: how they are stored, computed and verified."""

import json
import logging
import zlib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

import gpuio
from gpuio.checkpoints import _files, _fill
from gpuio.device import copy_in, memory_of
from gpuio.formats import checksums
from tests import gpu
from tests.checkpoints.files import assert_same, bytes_read, random_array, weights

FIXTURE = Path(__file__).with_name("fixtures") / "step_v1.safetensors"
SMALL_SEGMENTS = {"capture_bytes": 16 * 8192}


def header_of(path):
    content = Path(path).read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), end, content


def assert_checksums_as_documented(path):
    entries, start, content = header_of(path)
    version, digits = entries.pop("__metadata__")["gpuio.checksums"].split(":")
    records = [(digits[n : n + 16], digits[n + 16 : n + 24]) for n in range(0, len(digits), 24)]
    header = content[8:start].replace("".join(records[0]).encode(), b"%016x00000000" % start, 1)
    ranges = sorted(entry["data_offsets"] for entry in entries.values())
    expected = [(start + b, zlib.crc32(content[start + a : start + b])) for a, b in ranges if a < b]
    assert version == "1"
    assert [(int(end, 16), int(crc, 16)) for end, crc in records] == [
        (start, zlib.crc32(header)),
        *expected,
    ]


def flip(path, name, index):
    """Flip a bit of this byte of a tensor."""
    entries, start, _ = header_of(path)
    with open(path, "r+b") as file:
        at = file.seek(start + range(*entries[name]["data_offsets"])[index])
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 4]))


def mixed_state(side):
    sizes = 1, 3, 4095, 70_001, 0, 17
    arrays = {f"t{size}": random_array((size,), np.uint8, size) for size in sizes}
    arrays |= weights(2, (8, 300)) | {"wide": np.array([2.5])}
    state = {name: side.put(array) if array.size else array for name, array in arrays.items()}
    state["strided"] = side.put(arrays["layers.0.weight"])[:, 1:200]
    state["tied"], state["on the host"] = state["layers.1.weight"], arrays["t4095"]
    expected = {"strided": arrays["layers.0.weight"][:, 1:200], "tied": arrays["layers.1.weight"]}
    return state, arrays | expected | {"on the host": arrays["t4095"]}


@pytest.mark.parametrize(
    ("options", "capture"), [({}, True), (SMALL_SEGMENTS, True), ({}, False)], ids=str
)
def test_every_tensor_has_zlib_s_crc_and_other_readers_read_it(side, tmp_path, options, capture):
    state, expected = mixed_state(side)
    with side.context(**options) as ctx:
        run = ctx.checkpoints(tmp_path)
        assert run.save(1, state, metadata={"a": "b"}, capture=capture) > 0
        assert_checksums_as_documented(run.source(1))
        assert_same(run.load(device="cpu"), expected)
        assert ctx.inspect(run.source(1)).metadata == {"a": "b"}
    assert_array_equal(load_file(run.source(1))["t70001"], expected["t70001"])


def test_a_gpu_s_tensors_are_checksummed_there(on_gpu, cuda, tmp_path):
    with on_gpu.context() as ctx:
        run, before = ctx.checkpoints(tmp_path), cuda.checksummed_pieces
        run.save(1, {"a": on_gpu.put(np.arange(9)), "b": on_gpu.put(np.arange(9))})
        assert cuda.checksummed_pieces == before + 4  # That is before and after the capture.
        run.load()
        assert cuda.checksummed_pieces == before + 6


@pytest.mark.parametrize("state", [{}, {"step": 3}, {"empty": np.zeros((0, 2))}], ids=str)
async def test_a_state_without_bytes_is_a_step_too(tmp_path, state):
    async with gpuio.Context(device="cpu") as ctx:
        saving = (run := ctx.checkpoints(tmp_path)).save(0, state)
        await saving.captured
        await saving
        assert await run.latest() == 0
        assert (await run.load()).keys() == state.keys()
    assert_checksums_as_documented(run.source(0))


def test_the_first_version_still_opens(blocking, tmp_path):
    (tmp_path / "step-7.safetensors").write_bytes(FIXTURE.read_bytes())
    state = blocking.checkpoints(tmp_path).load()
    assert (state["step"], state["model"]["w"].tolist()) == (7, [[0, 1, 2], [3, 4, 5]])
    flip(tmp_path / "step-7.safetensors", "model.w", 0)
    with pytest.raises(gpuio.FormatError, match=r"model\.w"):
        blocking.checkpoints(tmp_path).load()


W = random_array((40, 3000), np.int32)
WAYS_TO_LOAD = {
    "whole": lambda side: ({}, W),
    "into": lambda side: ({"into": {"w": side.put(W * 0)}}, W),
    "rows": lambda side: ({"slices": {"w": np.s_[3:9]}}, W[3:9]),
    "columns": lambda side: ({"slices": {"w": np.s_[:, 500:2500]}}, W[:, 500:2500]),
    "sparse": lambda side: ({"slices": {"w": np.s_[::-3, 5::7]}}, W[::-3, 5::7]),
    "cast": lambda side: ({"into": {"w": side.put(W * 0.0)}, "cast": True}, W * 1.0),
    "gaps": lambda side: ({"into": {"w": side.put(np.zeros((40, 3100), W.dtype))[:, :3000]}}, W),
    "strided": lambda side: (
        {"into": {"w": side.put(W * 0)[:2, :90:2]}, "slices": {"w": np.s_[5:7, :45]}},
        W[5:7, :45],
    ),
}


@pytest.mark.parametrize("way", WAYS_TO_LOAD)
def test_damage_is_found_however_a_tensor_is_loaded(side, tmp_path, way, monkeypatch):
    monkeypatch.setattr(_fill, "HOST_CHUNK_BYTES", 100_000)
    with side.context() as ctx:
        run = ctx.checkpoints(tmp_path)
        run.save(5, {"before": W[0], "w": W, "after": W[1]})
        keywords, expected = WAYS_TO_LOAD[way](side)
        assert_array_equal(side.get(run.load(names=["w"], **keywords)["w"]), expected)
        for index in (0, 5 * 12000 + 4000, -1):
            flip(run.source(5), "w", index)
            with pytest.raises(gpuio.FormatError, match=r"step-5\.safetensors: the tensor 'w' do"):
                run.load(names=["w"], **keywords)
            assert run.load(names=["before", "after"]).keys() == {"before", "after"}
            run.load(names=["w"], verify=False, **keywords)
            flip(run.source(5), "w", index)


@pytest.mark.parametrize("name", ["embed", "head"])
def test_damage_to_a_tied_weight_is_not_blamed_on_the_tie(blocking, tmp_path, name):
    run, tied = blocking.checkpoints(tmp_path), W * 0
    run.save(1, {"embed": W, "head": W})
    flip(run.source(1), name, -1)
    with pytest.raises(gpuio.FormatError, match=f"the tensor '{name}' does not match"):
        run.load(into={"embed": tied, "head": tied})
    run.save(1, {"embed": W, "head": W + 1})
    with pytest.raises(ValueError, match="share their memory"):
        run.load(into={"embed": tied, "head": tied})


def test_verifying_reads_no_byte_twice(blocking, tmp_path):
    run = blocking.checkpoints(tmp_path)
    size = run.save(1, {"w": W})
    for way in ("whole", "rows", "columns", "cast"):
        before = bytes_read(blocking)
        run.load(1, **WAYS_TO_LOAD[way](type("Host", (), {"put": np.array}))[0])
        assert bytes_read(blocking) - before == size


def test_what_is_verified_is_what_has_arrived(side, tmp_path, monkeypatch):
    """The file is sound, but a byte goes wrong on its way."""
    real = _files.CheckpointFile.transfer

    async def garbling(self, op, transfers):
        await real(self, op, transfers)
        if transfers[0].nbytes == W.nbytes:
            copy_in(transfers[0].device, transfers[0].address + 9, b"no")

    with side.context() as ctx:
        (run := ctx.checkpoints(tmp_path)).save(1, {"w": W})
        monkeypatch.setattr(_files.CheckpointFile, "transfer", garbling)
        with pytest.raises(gpuio.FormatError, match="'w' does not match"):
            run.load()


async def test_a_damaged_tensor_is_never_ready(side, tmp_path):
    async with side.context() as ctx:
        await (run := ctx.checkpoints(tmp_path)).save(1, {"w": W})
        flip(run.source(1), "w", 77)
        for loading in (run.load(), ctx.load(run.source(1)), ctx.load([run.source(1)])):
            with pytest.raises(gpuio.FormatError, match="checksum"):
                await loading.ready("w")


def test_tied_destinations_are_verified(side, tmp_path):
    with side.context() as ctx:
        (run := ctx.checkpoints(tmp_path)).save(1, dict.fromkeys("ab", side.put(W)))
        into = dict.fromkeys("ab", side.put(W * 0))
        assert_array_equal(side.get(run.load(into=into)["b"]), W)
        for name in header_of(run.source(1))[0].keys() & into:
            flip(run.source(1), name, 3)
        with pytest.raises(gpuio.FormatError, match="checksum"):
            run.load(into=into)


def test_one_damaged_tensor_among_many_is_named(side, tmp_path):
    rows = side.put(array := random_array((3000, 24), np.uint8))
    with side.context() as ctx:
        (run := ctx.checkpoints(tmp_path)).save(1, {f"t{n}": rows[n] for n in range(len(array))})
        assert_checksums_as_documented(run.source(1))
        rows = side.put(array * 0)
        run.load(into=(into := {f"t{n}": rows[n] for n in range(len(array))}))
        assert_array_equal(side.get(rows), array)
        flip(run.source(1), "t2345", -1)
        with pytest.raises(gpuio.FormatError, match="'t2345' does"):
            run.load(into=into)


def test_no_flipped_bit_of_the_header_goes_unnoticed(blocking, tmp_path):
    run = blocking.checkpoints(tmp_path)
    run.save(1, {"w": np.arange(3), "epoch": 12})
    path, random = Path(run.source(1)), np.random.default_rng(0)
    sound = path.read_bytes()
    for at in [*range(sound.index(b"    ") + 2), 4095]:
        damaged = bytearray(sound)
        damaged[at] ^= 1 << random.integers(8)
        with path.open("r+b") as file:
            file.write(damaged)
        with pytest.raises(gpuio.FormatError):
            run.load(1)


def test_a_later_version_is_refused_and_not_skipped(blocking, tmp_path):
    run = blocking.checkpoints(tmp_path)
    for step in (1, 2):
        run.save(step, {"w": W})
    path = Path(run.source(2))
    path.write_bytes(path.read_bytes().replace(b'checksums": "1:', b'checksums": "2:'))
    for call in (run.latest, run.load):
        with pytest.raises(gpuio.FormatError, match="of version 2"):
            call()
    assert_array_equal(run.load(2, verify=False)["w"], W)


@pytest.mark.parametrize(
    "ends", [[4096, 4100], [4096, 4120, 4110], [4000, 4120], [4096, 4100, 9999]]
)
def test_a_sound_header_with_the_wrong_sections_is_refused(blocking, tmp_path, ends):
    (run := blocking.checkpoints(tmp_path)).save(1, dict.fromkeys("ab"[: len(ends) - 1], W[0, :6]))
    content = bytearray(Path(run.source(1)).read_bytes())
    sections = checksums.SectionChecksums(np.array(ends), np.zeros(len(ends), np.uint32))
    checksums.fill_in(memoryview(content)[:4096], sections)
    Path(run.source(1)).write_bytes(content)
    with pytest.raises(gpuio.FormatError):
        run.load(1)


def test_stale_checksums_in_a_file_that_another_library_rewrote_are_ignored(blocking, tmp_path):
    (run := blocking.checkpoints(tmp_path)).save(1, {"w": W})
    kept = header_of(run.source(1))[0]["__metadata__"]["gpuio.checksums"]
    save_file({"w": W + 1}, tmp_path / "edited.safetensors", {"gpuio.checksums": kept})
    assert_array_equal(blocking.load(tmp_path / "edited.safetensors")["w"], W + 1)
    with pytest.raises(ValueError, match="keeps the metadata"):
        run.save(2, {"w": W}, metadata={"gpuio.checksums": kept})


async def test_tensors_may_change_once_they_are_captured(side, tmp_path):
    async with side.context() as ctx:
        saving = (run := ctx.checkpoints(tmp_path)).save(1, {"w": (tensor := side.put(W))})
        await saving.captured
        address, _, device, *_ = memory_of(tensor, True)
        copy_in(device, address, W * 0)
        await saving
        assert_array_equal(side.get((await run.load())["w"]), W)


@pytest.fixture(params=["before", "after"])
def changes_too_early(request, monkeypatch):
    """Call this with a tensor, which is then zeroed just before or after it is first copied."""
    real, tensors = _files.CheckpointFile.transfer, []

    def zero(when):
        if when == request.param and tensors:
            address, nbytes, device, *_ = memory_of(tensors.pop(), True)
            copy_in(device, address, bytes(nbytes))

    async def transfer(self, op, transfers):
        zero("before" if transfers[0].write else None)
        await real(self, op, transfers)
        zero("after" if transfers[0].write else None)

    monkeypatch.setattr(_files.CheckpointFile, "transfer", transfer)
    return tensors.append


def test_a_tensor_that_changes_too_early_still_gives_a_step_that_loads(
    side, tmp_path, changes_too_early, caplog
):
    changes_too_early(tensor := side.put(W))
    with side.context() as ctx, caplog.at_level(logging.WARNING, "gpuio"):
        (run := ctx.checkpoints(tmp_path)).save(1, {"a": side.put(W[0]), "w": tensor})
        assert_checksums_as_documented(run.source(1))
    assert ("'w' changed before it was captured" in caplog.text) == (side.device != "cpu")


def test_without_a_capture_such_a_change_fails_the_save(side, tmp_path, changes_too_early):
    with side.context() as ctx:
        (run := ctx.checkpoints(tmp_path, keep=1)).save(1, {"w": W})
        changes_too_early(tensor := side.put(W))
        with pytest.raises(RuntimeError, match="'w' changed before it was captured"):
            run.save(2, {"a": side.put(W[0]), "w": tensor}, capture=False)
        assert run.steps() == [1]


def test_checksums_follow_the_application_s_stream(on_gpu, tmp_path):
    tensor, source = on_gpu.put(W * 0), gpu.pinned(W)
    with on_gpu.context() as ctx, gpu.Stream() as stream:
        run = ctx.checkpoints(tmp_path)
        run.save(0, {"w": tensor})
        stream.hold()
        stream.upload(tensor, source)
        saving = run.save(1, {"w": tensor}, after=stream, wait=False)
        stream.release()
        saving.result()
        assert_array_equal(run.load(device="cpu")["w"], W)


@pytest.mark.frameworks
def test_a_model_and_its_optimizer_resume_from_a_verified_step(tmp_path):
    torch = pytest.importorskip("torch")
    device = "cuda" if gpu.IS_REAL and torch.cuda.is_available() else "cpu"

    def new():
        layers = torch.nn.Embedding(99, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 99)
        model = torch.nn.Sequential(*layers).to(device, torch.bfloat16)
        model[2].weight = model[0].weight
        return model, torch.optim.AdamW(model.parameters())

    model, optimizer = new()
    model(torch.arange(9, device=device)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}
    with gpuio.Context(device=device) as ctx:
        (run := ctx.checkpoints(tmp_path)).save(torch.tensor(1), state)
        assert_checksums_as_documented(run.source(1))
        model, optimizer = new()
        assert run.load(into={"model": model, "optimizer": optimizer, "step": 0})["step"] == 1
        torch.testing.assert_close(model.state_dict(), state["model"], rtol=0, atol=0)
        torch.testing.assert_close(optimizer.state_dict(), state["optimizer"], rtol=0, atol=0)
        flip(run.source(1), "optimizer.state.0.exp_avg", 5)
        with pytest.raises(gpuio.FormatError, match=r"optimizer\.state\.0\.exp_avg"):
            run.load(framework="torch")
