"""`gpuio bench`, on the smallest file. These check that the rows run, and not how fast."""

import ctypes
import itertools
import json
import platform
import re
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import gpuio
from gpuio.cli import bench, main
from gpuio.cli.bench import _cuda_baseline, _libfabric, _row_process
from gpuio.cli.bench._cuda_baseline import DRIVER_FUNCTIONS
from gpuio.cli.bench._fixture import MIN_FILE_BYTES, BenchFixture, BenchSettings, WrongBytesError
from gpuio.cli.bench._load_generator import add_urgent_latency, measure_latencies, percentile
from gpuio.cli.bench._many_files import ManyFiles
from gpuio.cli.bench._model_file import ModelFile
from gpuio.cli.bench._report import RowResults
from tests.support import ROOT

QUICK = ["--size", "16MiB", "--runs", "1", "--samples", "20"]
# The rows that need more than this are tested one by one below, or beside what they measure.
PLAIN_ROWS = [
    name
    for name, row in bench.ROWS.items()
    if not (row.packages or row.needs_ucx or row.needs_libfabric or row.needs_loop_device)
]


def measure_on_the_host(name, folder, in_new_process=False):
    """Run one row on host memory, and return its figures."""
    fixture = BenchFixture(BenchSettings(folder, MIN_FILE_BYTES, 1, 1, gpu=False))
    fixture.make_file()
    if in_new_process:
        *_, results = _row_process.measure("", bench.ROWS[name].measure, fixture.settings, 600)
    else:
        gpuio.run(bench.ROWS[name].measure(fixture, results := RowResults("")))
    assert results.error is None
    assert_can_be_published(name, results.figures)
    return results.figures


def assert_can_be_published(name, figures):
    """Each line that the manual has for the row must find its figure."""
    for line in json.loads((ROOT / "docs/figures.json").read_text())["lines"]:
        if line["row"] == name:
            assert any(re.fullmatch(line["gpuio"][0], each["name"]) for each in figures), line


@pytest.fixture
def fixture(tmp_path):
    """A file of two blocks, because each block of the pattern is made from the one before."""
    fixture = BenchFixture(BenchSettings(tmp_path, 2 * MIN_FILE_BYTES, 1, 5, gpu=False))
    fixture.make_file()
    return fixture


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(bench, "why_no_gpu", lambda: "there is none")


@pytest.mark.parametrize("name", [name for name in PLAIN_ROWS if not bench.ROWS[name].needs_gpu])
def test_a_row_that_needs_no_gpu_gives_its_figures(tmp_path, name):
    assert any("met" in figure for figure in measure_on_the_host(name, tmp_path))


@pytest.mark.parametrize("name", [name for name in PLAIN_ROWS if bench.ROWS[name].needs_gpu])
def test_a_row_that_needs_a_gpu_gives_its_figures(tmp_path, capsys, name):
    if reason := bench.ROWS[name].why_unavailable(bench.why_no_gpu()):
        pytest.skip(reason)
    assert main(["bench", name, "--json", "--dir", str(tmp_path), *QUICK]) == 0
    figures = json.loads(capsys.readouterr().out)["rows"][name]["figures"]
    assert_can_be_published(name, figures)
    assert any("met" in figure for figure in figures)


@pytest.mark.ucx
def test_the_row_for_ucx_works_on_host_memory_too(tmp_path):
    pytest.importorskip("libucx")
    figures = measure_on_the_host("remote-gpu-array", tmp_path)
    shares = [figure["value"] for figure in figures if figure["name"].endswith("/ UCXX")]
    assert len(shares) == 2 and min(shares) > 0


@pytest.mark.libfabric
def test_the_row_for_libfabric_holds_a_region_and_a_file_to_fi_pingpong(tmp_path, monkeypatch):
    monkeypatch.setattr(_libfabric, "MIN_ROUND_TRIPS", 1)
    if reason := bench.ROWS["remote-libfabric"].why_unavailable(None):
        pytest.skip(reason)
    figures = measure_on_the_host("remote-libfabric", tmp_path)
    shares = [figure["value"] for figure in figures if figure.get("at_least") == 80]
    assert len(shares) == 2 and min(shares) > 0


@pytest.mark.parametrize(
    "name", ["model-load", "model-load-cold", "model-save", "shuffled-batches", "from-pretrained"]
)
def test_the_rows_for_pytorch_work_on_host_memory_too(tmp_path, name):
    pytest.importorskip("accelerate" if name == "from-pretrained" else "torch")
    figures = measure_on_the_host(name, tmp_path)
    assert any(figure.get("at_least") and figure["value"] > 0 for figure in figures)


@pytest.mark.parametrize("name", ["array-lookup", "array-lookup-cached"])
def test_the_rows_for_lookups_work_on_host_memory_too(tmp_path, name):
    figures = measure_on_the_host(name, tmp_path)
    values = {figure["name"]: figure["value"] for figure in figures}
    assert values["512 B: gpuio / that"] > 0 < values["4096 B: gpuio / that"]
    assert not values.get("not cached")


@pytest.mark.parametrize("name", ["blocks-memory", "blocks-warm", "blocks-latency"])
def test_the_rows_for_a_block_store_work_on_host_memory_too(tmp_path, name):
    figures = measure_on_the_host(name, tmp_path)
    assert {figure["name"][:3] for figure in figures if figure["value"] > 0} == {"2 M", "256"}


@pytest.mark.parametrize(
    ("name", "bar"),
    [
        ("medium-reads", 20),
        ("kv-read", 40),
        ("kv-read-per-file", 15),
        ("kv-write", 22),
        ("model-load-experts", 1.2),
        ("model-load-tiny", 1),
        ("checkpoint-capture", 1),
    ],
)
def test_a_row_of_many_small_items_has_its_bar_and_urgent_reads_beside_it(tmp_path, name, bar):
    for package in {
        "model-load-experts": ["torch", "safetensors"],
        "model-load-tiny": ["safetensors"],
        "checkpoint-capture": ["torch"],
    }.get(name, []):
        pytest.importorskip(package)
    figures = measure_on_the_host(name, tmp_path)
    assert any(bar in (figure.get("at_least"), figure.get("at_most")) for figure in figures)
    urgent = [figure for figure in figures if figure["name"].endswith("urgent p99")]
    assert urgent and all(figure["at_most"] == 2 for figure in urgent)
    assert all(figure["value"] > 0 for figure in figures)


def test_a_row_says_when_its_shapes_are_scaled_down(tmp_path):
    def scale(size):
        fixture, results = BenchFixture(BenchSettings(tmp_path, size, 1, 1, False)), RowResults("")
        return results.scale(fixture, 1024, "files", 2 << 30), results.notes

    assert scale(4 << 30) == scale(2 << 30) == (1024, [])
    assert scale(1 << 30) == (512, ["Scaled down to 512 of 1,024 files. --size 2GiB gives all."])


def test_the_table_shows_the_peer_and_the_bar(tmp_path, capsys, no_gpu):
    assert main(["bench", "small-reads-host", "--dir", str(tmp_path), *QUICK]) == 0
    table = capsys.readouterr().out
    assert all(text in table for text in ("Host memory only", "to_thread(os.preadv)", ">= 4"))
    assert f"python {platform.python_version()}" in table and "turbofile" in table
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (["model-laod"], "did you mean model-load"),
        (["file-read"], "needs a GPU"),
        (["--size", "1"], "at least 16MiB"),
        (["--dir", "missing"], "not a folder"),
        (["Z1"], "--help lists the rows"),
        (["kernel-*"], "needs a GPU"),
        (["--timeout", "nan"], "more than 0"),
        (["--resume"], "needs --output"),
        (["--output", "missing/run.json"], "not a folder"),
        (["--output", __file__], "add --resume"),
    ],
)
def test_a_bad_argument_is_one_line(capsys, no_gpu, arguments, why):
    assert main(["bench", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert why in line


def test_one_wrong_bit_fails_a_run(fixture):
    data = np.fromfile(fixture.path, np.uint8)
    fixture.verify_start(data)
    data[-1] ^= 1
    with pytest.raises(WrongBytesError):
        fixture.verify_start(data)


@pytest.mark.parametrize("number", [0, 255, 256, 299])
async def test_one_wrong_bit_in_any_tensor_fails_a_load(ctx, fixture, number):
    tensors = {str(each): ("float32", (2, 3)) for each in range(300)}
    with ModelFile(fixture, "model", tensors, "numpy").written() as model:
        loaded = await ctx.load(model.path, framework="numpy", device="cpu")
    model.verify(loaded)
    loaded[str(number)].view(np.uint8)[-1, -1] ^= 1
    with pytest.raises(WrongBytesError):
        model.verify(loaded)


@pytest.mark.parametrize("damage", [lambda data: data[:-8], lambda data: data[::-1]])
async def test_a_wrong_file_fails_a_write_and_none_is_left(fixture, damage):
    files = ManyFiles(fixture, 5, 4096)

    def write(paths):
        for path, words in zip(paths, files.contents, strict=True):
            Path(path).write_bytes(words.tobytes())
        Path(paths[3]).write_bytes(damage(files.contents[3].tobytes()))

    with pytest.raises(WrongBytesError):
        await files.write_trial(write)()
    assert list(fixture.settings.folder.iterdir()) == [Path(fixture.path)]


def test_plain_cuda_uses_a_slot_only_once_its_kernel_is_done(tmp_path):
    """The stand-ins for CuPy and the driver run a kernel only when its event is waited for."""
    layers, rows = np.arange(3 * 9 * 2).reshape(3, 9, 2), np.array([4, 2, 0, 1, 3, 8, 6, 7, 5])
    original, launched, recorded, numbers = layers.copy(), {}, {}, itertools.count(1)
    paths = [tmp_path / str(number) for number in range(9)]
    status, address = ctypes.c_int, ctypes.c_void_p
    words = ctypes.POINTER(ctypes.POINTER(ctypes.c_int64))

    @ctypes.CFUNCTYPE(status, address, *[ctypes.c_uint] * 7, address, words, address)
    def launch(*arguments):
        launched[arguments[8]] = [arguments[9][index][0] for index in (1, 2, 4)]
        return 0

    @ctypes.CFUNCTYPE(status, address, address)
    def record(event, stream):
        recorded[event] = launched.pop(stream)
        return 0

    @ctypes.CFUNCTYPE(status, address)
    def synchronize(event):
        slot_address, row, to_gpu = recorded.pop(event)
        slot = np.ctypeslib.as_array((ctypes.c_int64 * 2 * 3).from_address(slot_address))
        np.copyto(*(layers[:, row], slot)[:: 1 if to_gpu else -1])
        return 0

    def new_handle(**_):
        return mock.Mock(ptr=next(numbers))

    def pinned_memory(nbytes):
        return mock.Mock(memory=(memory := np.zeros(nbytes, np.uint8)), ptr=memory.ctypes.data)

    cupy = mock.MagicMock()
    cupy.RawKernel().kernel.ptr = cupy.asarray().data.ptr = 1
    cupy.asarray().__len__.return_value = len(layers)
    cupy.cuda = mock.Mock(Stream=new_handle, Event=new_handle, PinnedMemory=pinned_memory)
    driver = mock.MagicMock()
    set_context = ctypes.CFUNCTYPE(status, address)(lambda _: 0)
    functions = set_context, launch, record, synchronize
    driver.__getitem__.side_effect = dict(zip(DRIVER_FUNCTIONS, functions, strict=True)).get
    layer = mock.MagicMock()
    layer[0].nbytes = layers[0, 0].nbytes
    libraries = [_cuda_baseline.load_library(tmp_path), driver]
    with mock.patch("ctypes.CDLL", side_effect=libraries):
        fixture = mock.Mock(xp=cupy, **{"settings.folder": tmp_path})
        plain = _cuda_baseline.PlainCuda(fixture, [layer] * len(layers), rows, max_threads=3)

    assert plain.move(3, paths, to_gpu=False) > 0
    assert [path.read_bytes() for path in paths] == [layers[:, row].tobytes() for row in rows]
    layers.fill(0)
    plain.move(2, paths, to_gpu=True)
    assert (layers == original).all() and not recorded
    paths[4].unlink()
    with pytest.raises(FileNotFoundError):
        plain.move(3, paths, to_gpu=True)
    assert not recorded


async def test_urgent_reads_count_the_pauses_of_the_work_and_no_others(ctx, fixture):
    async def slowest_urgent_s(in_work_s, around_work_s):
        async def trial(stopwatch):
            time.sleep(around_work_s)
            await stopwatch(lambda: time.sleep(in_work_s))
            time.sleep(around_work_s)

        await add_urgent_latency(fixture, results := RowResults(""), ctx, "work", trial)
        return results.figures[1]["value"] / 1000

    assert await slowest_urgent_s(0.05, 0) > 0.045
    assert await slowest_urgent_s(0.012, 0.5) < 0.5


async def test_a_latency_counts_from_when_its_request_was_due(ctx, path):
    due_times = []

    def send(index, due):
        due_times.append(due)
        assert ctx.time() >= due
        return ctx.read(path, bytearray(1), timeout=0 if index == 2 else None)

    latencies = await measure_latencies([-1, 0.002, 0.004], send)
    assert due_times[1] - due_times[0] == pytest.approx(1.002)
    assert latencies[0] > 0.9 and latencies[2] == percentile(latencies, 99) == float("inf")


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=pytest.mark.objects) for name in ("http-read", "https-read")),
        "object-read",
        "object-urgent-read",
    ],
)
def test_the_rows_for_object_storage_work_on_host_memory_too(
    tmp_path, name, with_a_gpu, monkeypatch
):
    for variable, value in with_a_gpu.items():  # KvikIO's reactors need a driver in any case.
        monkeypatch.setenv(variable, value)
    if reason := bench.ROWS[name].why_unavailable(None):
        pytest.skip(reason)
    figures = measure_on_the_host(name, tmp_path, in_new_process=name.startswith("http"))
    assert any("met" in figure and figure["value"] > 0 for figure in figures)
