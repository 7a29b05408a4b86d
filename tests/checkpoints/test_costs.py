"""A small file is loaded or refused within a second and 100 MB, whatever it holds."""

import contextlib
import copy
import io
import json
import random
import re
import subprocess
import sys
import time
import tracemalloc
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save

import gpuio
from gpuio import FormatError
from gpuio.formats import npy
from tests.checkpoints.files import bytes_read, saved, weights
from tests.support import MiB

MAX_SECONDS, MAX_BYTES = 1, 100_000_000


@contextlib.contextmanager
def within_the_limits():
    """Limit the block's CPU time and memory. Each case here needs a tenth of that or less."""
    tracemalloc.start()
    try:
        began = time.process_time()
        yield
        assert time.process_time() - began < MAX_SECONDS
        assert tracemalloc.get_traced_memory()[1] < MAX_BYTES
    finally:
        tracemalloc.stop()


def npy_file(descr="'<f4'", shape=(0,), header_bytes=0, data=b""):
    text = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}".ljust(header_bytes)
    return npy.MAGIC + b"\2\0" + (len(text) + 1).to_bytes(4, "little") + f"{text}\n".encode() + data


def compressed(members, more_names=()):
    """Each of `more_names` is a directory entry for the bytes of the first member."""
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as writer:
        for number, data in enumerate(members):
            writer.writestr(f"{number}.npy", data)
        for name in more_names:
            writer.filelist.append(entry := copy.copy(writer.filelist[0]))
            entry.filename = name
    return file.getvalue()


def record(fields, prefix="f"):
    return repr([(f"{prefix}{n}", "<f4") for n in range(fields)])


LONG = MiB - 100
EMPTY_RECORDS = [("a", [("b", [("c", ">u2", (0,))], (2**31 - 1,))], (2**31 - 1,)), ("d", ">u2")]
COSTLY = {
    "long-headers.npz": (lambda: compressed([npy_file(header_bytes=LONG)] * 30), "long ones"),
    "zeros-after-the-array.npz": (lambda: compressed([npy_file(data=bytes(MiB))]), "follow"),
    "shared-bytes.npz": (
        lambda: compressed([npy_file(header_bytes=9000)], (f"x{n}.npy" for n in range(500))),
        "overlap",
    ),
    "many-numbers.npy": (lambda: npy_file(f"[{'0,' * 500_000}]"), "too many fields"),
    "fields-in-one-string.npy": (lambda: npy_file(repr("?," * 290_000)), "no dtype"),
    "empty-records.npy": (lambda: npy_file(EMPTY_RECORDS, (2,), data=bytes(4)), "more parts"),
    "long-path.json": (
        lambda: json.dumps({"weight_map": {"a": "x/" * 500_000 + "a"}}).encode(),
        "no file within",
    ),
    "long-name.json": (lambda: json.dumps({"weight_map": {"a": "x" * 300}}).encode(), "is missing"),
}


@pytest.mark.parametrize("name", COSTLY)
def test_a_file_that_would_cost_too_much_is_refused(blocking, tmp_path, name):
    make, words = COSTLY[name]
    (path := tmp_path / name).write_bytes(make())
    for call in (blocking.load, blocking.inspect):
        with within_the_limits(), pytest.raises(FormatError, match=words):
            call(path)


def test_a_member_with_a_long_header_loads_by_itself(blocking, tmp_path):
    (path := tmp_path / "x.npz").write_bytes(compressed([npy_file(header_bytes=LONG)] * 3))
    assert blocking.load(path, names=["2"])["2"].shape == (0,)


def test_a_header_takes_memory_in_proportion_to_its_length():
    data = npy_file(record(5000))
    tracemalloc.start()
    try:
        assert len(npy.parse(data, len(data)).dtype) == 5000
        assert tracemalloc.get_traced_memory()[1] < 50 * len(data)
    finally:
        tracemalloc.stop()


def test_members_share_a_limit_on_fields_and_repeats_count_less(blocking, tmp_path, monkeypatch):
    monkeypatch.setattr(npy, "MAX_ITEMS", 3000)
    path = tmp_path / "x.npz"
    path.write_bytes(compressed(npy_file(record(100), (0, n)) for n in range(30)))
    assert len(blocking.load(path)) == 30
    path.write_bytes(compressed(npy_file(record(100, f"{n}_")) for n in range(30)))
    with pytest.raises(FormatError, match="too many fields"):
        blocking.load(path)


def test_a_shard_is_read_once_however_an_index_spells_it(blocking, tmp_path):
    (tmp_path / "x").write_bytes(save(tensors := weights(50, (1,))))
    files = {name: "./" * number + "x" for number, name in enumerate(tensors)}
    (index := tmp_path / "index.json").write_text(json.dumps({"weight_map": files}))
    assert list(blocking.inspect(index).tensors) == list(tensors)
    assert bytes_read(blocking) <= sum(file.stat().st_size for file in tmp_path.iterdir())


DEEP_JSON = """
import sys, gpuio
sys.setrecursionlimit(10**8)
with gpuio.Context(device="cpu") as ctx:
    for path in sys.argv[1:]:
        try:
            ctx.load(path)
        except gpuio.FormatError as error:
            print(error)
"""


def test_deep_json_is_refused_whatever_the_recursion_limit(tmp_path):
    text = b'{"a":' + b"[" * MiB + b"]" * MiB + b"}"
    (tmp_path / "x.json").write_bytes(text)
    (tmp_path / "x.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    command = [sys.executable, "-c", DEEP_JSON, *tmp_path.iterdir()]
    assert subprocess.check_output(command, text=True, timeout=60).count("levels deep") == 2


EXTREMES = [0, 1, 255, 2**16 - 1, 2**31 - 1, 2**32 - 1, 2**63 - 1, 2**64 - 1]
PIECES = [*(bytes([c]) for c in b"()[]{},:'\"\\ -.0"), b"[],", b"(0,)", b"('a', ", b"./", b"null"]


def mutated(data, generator, max_repeats):
    """Change a few bytes, numbers or lengths, or repeat a part many times."""
    data = bytearray(data)
    for _ in range(generator.randint(1, 2)):
        at = generator.randrange(len(data))
        repeats = int(max_repeats ** generator.random())
        match generator.randrange(5):
            case 0:
                data[at] = generator.randrange(256)
            case 1:
                width = generator.choice([2, 4, 8])
                data[at : at + width] = generator.choice(EXTREMES).to_bytes(8, "little")[:width]
            case 2 if numbers := list(re.finditer(rb"\d+", data[:4096])):
                start, end = generator.choice(numbers).span()
                data[start:end] = b"%d" % generator.choice(EXTREMES)
            case 3:
                data[at:at] = generator.choice(PIECES) * repeats
            case _:
                data[at:at] = data[at : at + generator.randint(1, 20)] * repeats
    return bytes(data)


def fuzzed_file(suffix, generator, max_repeats=2000):
    """Lengths and checksums are mostly made to fit, so that a change reaches the parsers."""

    def change(data):
        return mutated(data, generator, max_repeats)

    def npy_changed():
        descr = generator.choice(
            ["'>f4'", [("a", ">u2", (2,)), (("t", "b"), [("c", "<U1")], (3,))]]
        )
        text = change(npy_file(descr, (2, 3))[12:])
        return npy.MAGIC + b"\2\0" + len(text).to_bytes(4, "little") + text + bytes(96)

    if suffix == ".json":
        return change(json.dumps({"metadata": {"n": 1}, "weight_map": {"a": "shard"}}).encode())
    if suffix == ".safetensors":
        data = save(weights(2, (2, 3)), {"format": "np"})
        text = change(data[8:-48])
        return len(text).to_bytes(8, "little") + text + data[-48:]
    if suffix == ".npy":
        return npy_changed()
    if generator.randrange(2):
        return compressed([npy_changed()] * generator.choice([1, 30]))
    return change(saved(generator.choice([np.savez, np.savez_compressed]), np.eye(2), np.ones(1)))


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors", ".json"])
def test_a_fuzzed_file_is_loaded_or_refused_within_the_limits(sim, suffix):
    generator, refusals = random.Random(0), 0
    sim.put("/data/shard", save({"a": np.ones(1)}))
    with gpuio.Context(device="cpu") as ctx:
        for _ in range(100):
            sim.put(f"/data/x{suffix}", fuzzed_file(suffix, generator))
            with within_the_limits():
                try:
                    ctx.load(f"/data/x{suffix}")
                except FormatError:
                    refusals += 1
    assert 0 < refusals < 100


@pytest.mark.parametrize("wrapper", ["[('a', {})]", "[('a', {}, (1,))]", "[('a', ({}, (1,)))]"])
def test_deeply_nested_fields_count_in_every_member(blocking, tmp_path, monkeypatch, wrapper):
    monkeypatch.setattr(npy, "MAX_ITEMS", 5000)
    descr = record(100)
    for _ in range(12):
        descr = wrapper.format(descr)
    (path := tmp_path / "x.npz").write_bytes(compressed([npy_file(descr)]))
    assert blocking.load(path)["0"].itemsize == 400
    path.write_bytes(compressed([npy_file(descr)] * 10))
    with pytest.raises(FormatError, match="too deeply"):
        blocking.load(path)


def test_a_wide_record_in_thousands_of_small_members_is_refused(blocking, tmp_path):
    (path := tmp_path / "x.npz").write_bytes(compressed([npy_file(record(500))] * 1000))
    with pytest.raises(FormatError, match="load fewer at a time"):
        blocking.load(path)
    assert len(blocking.load(path, names=["0", "999"])) == 2
