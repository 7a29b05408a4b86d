import json
import subprocess
import sys

import numpy as np
import pytest

import gpuio
from gpuio.cli import bench, main
from gpuio.cli.bench._fixture import MIN_FILE_BYTES, BenchFixture, BenchSettings, WrongBytesError
from gpuio.cli.bench._load_generator import measure_latencies, percentile
from gpuio.cli.bench._report import RowResults

QUICK = ["--size", "16MiB", "--runs", "1", "--samples", "20"]


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(bench, "why_no_gpu", lambda: "there is none")


def test_every_row_that_can_run_gives_its_figures_as_json_and_cleans_up(tmp_path):
    command = [sys.executable, "-m", "gpuio", "bench", "--json", "--dir", tmp_path, *QUICK]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    report = json.loads(done.stdout)
    optional = {"J1", "O1", "P", *(key for key, row in bench.ROWS.items() if row.peers)}
    rows = "".join(key for key in report["rows"] if key not in optional)
    assert rows == (
        "AA1BCDEFGHIJKLMNOQRSTUVWXYZ4Z5" if report["machine"]["gpu"] else "A1JKOQRUVZ4Z5"
    )
    for row in report["rows"].values():
        assert any("met" in figure for figure in row["figures"])
    assert "Measuring K" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.ucx
def test_the_row_for_ucx_works_on_host_memory_too(tmp_path):
    pytest.importorskip("libucx")
    fixture, results = (
        BenchFixture(BenchSettings(tmp_path, MIN_FILE_BYTES, 1, 1, gpu=False)),
        RowResults(""),
    )
    fixture.make_file()
    gpuio.run(bench.ROWS["P"].measure(fixture, results))
    shares = [figure["value"] for figure in results.figures if figure["name"].endswith("/ UCXX")]
    assert len(shares) == 2 and min(shares) > 0


@pytest.mark.libfabric
def test_the_row_for_libfabric_holds_a_region_and_a_file_to_fi_pingpong(tmp_path):
    if obstacle := bench.ROWS["O1"].why_unavailable(None):
        pytest.skip(obstacle)
    fixture, results = (
        BenchFixture(BenchSettings(tmp_path, MIN_FILE_BYTES, 1, 1, gpu=False)),
        RowResults(""),
    )
    fixture.make_file()
    gpuio.run(bench.ROWS["O1"].measure(fixture, results))
    shares = [figure["value"] for figure in results.figures if figure.get("at_least") == 80]
    assert len(shares) == 2 and min(shares) > 0


@pytest.mark.parametrize("key", ["Z1", "Z2", "Z3", "Z6"])
def test_the_rows_for_pytorch_work_on_host_memory_too(tmp_path, key):
    pytest.importorskip("torch")
    fixture, results = (
        BenchFixture(BenchSettings(tmp_path, MIN_FILE_BYTES, 1, 1, gpu=False)),
        RowResults(""),
    )
    fixture.make_file()
    gpuio.run(bench.ROWS[key].measure(fixture, results))
    assert any(figure.get("at_least") and figure["value"] > 0 for figure in results.figures)


@pytest.mark.parametrize("key", "ST")
def test_the_rows_for_lookups_work_on_host_memory_too(tmp_path, key):
    fixture, results = (
        BenchFixture(BenchSettings(tmp_path, MIN_FILE_BYTES, 1, 1, gpu=False)),
        RowResults(""),
    )
    fixture.make_file()
    gpuio.run(bench.ROWS[key].measure(fixture, results))
    figures = {figure["name"]: figure["value"] for figure in results.figures}
    assert figures["512 B: gpuio / that"] > 0 < figures["4096 B: gpuio / that"]
    assert not figures.get("not cached")


def test_the_table_shows_the_peer_and_the_bar(tmp_path, capsys, no_gpu):
    assert main(["bench", "k", "--dir", str(tmp_path), *QUICK]) == 0
    table = capsys.readouterr().out
    assert all(text in table for text in ("Host memory only", "to_thread(os.preadv)", ">= 4"))


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (["Z"], "unknown row"),
        (["A"], "needs a GPU"),
        (["--size", "1"], "at least 16MiB"),
        (["--dir", "missing"], "not a folder"),
    ],
)
def test_a_mistake_is_one_line(capsys, no_gpu, arguments, why):
    assert main(["bench", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert why in line


def test_one_wrong_bit_fails_a_run(tmp_path):
    fixture = BenchFixture(BenchSettings(tmp_path, MIN_FILE_BYTES, 1, 1, gpu=False))
    fixture.make_file()
    data = np.fromfile(fixture.path, np.uint8)
    fixture.verify_start(data)
    data[-1] ^= 1
    with pytest.raises(WrongBytesError):
        fixture.verify_start(data)


async def test_the_pacer_times_from_when_a_request_was_due(ctx, path):
    dues = []

    def send(index, due):
        dues.append(due)
        assert ctx.time() >= due
        return ctx.read(path, bytearray(1), timeout=0 if index == 2 else None)

    taken = await measure_latencies([-1, 0.002, 0.004], send)
    assert dues[1] - dues[0] == pytest.approx(1.002)
    assert taken[0] > 0.9 and taken[2] == percentile(taken, 99) == float("inf")
