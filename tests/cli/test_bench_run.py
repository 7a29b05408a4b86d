"""A run of `gpuio bench` keeps its figures, whatever a row does. The rows here are stand-ins."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import gpuio
from gpuio.cli import bench, main
from gpuio.cli.bench._fixture import region_uri
from gpuio.cli.bench._rows import ROWS, choose

SCRIPT = """
import multiprocessing, os, signal, subprocess, sys
import gpuio
from gpuio.cli import bench, main
from gpuio.cli.bench._fixture import WrongBytesError, region_uri
from gpuio.cli.bench._rows import BenchRow

async def works(fixture, results):
    print("a peer's chatter")
    assert os.listdir(fixture.settings.folder) == ["data"]
    assert multiprocessing.get_start_method() != "spawn"
    results.add("cores", len(os.sched_getaffinity(0)), "x", at_least=1000)

async def raises(fixture, results):
    results.add("before", 1, "x")
    raise WrongBytesError("one bit is wrong")

async def dies(fixture, results):
    (fixture.settings.folder / "model").mkdir()
    async with gpuio.Context(device="cpu") as ctx:
        await ctx.map(region_uri(), 4096, create=True)
        results.notes.append(str(os.getpid()))
        results.add("before", 2, "x")
        os.kill(os.getpid(), signal.SIGKILL)

async def hangs(fixture, results):
    server = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
    results.notes.append(f"{os.getpid()} {server.pid}")
    results.add("before", 3, "x")
    server.wait()

if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):  # Whatever started the tests may ignore these.
        signal.signal(number, signal.SIG_DFL)
    bench.why_no_gpu = lambda: "there is none"
    for row in (works, raises, dies, hangs):
        bench.ROWS[row.__name__] = BenchRow("A stand-in", row, needs_gpu=False, cores=1)
    sys.exit(main())
"""


@pytest.fixture
def command(tmp_path):
    (tmp_path / "main.py").write_text(SCRIPT)
    (tmp_path / "disk").mkdir()
    options = ["--size=16MiB", "--dir", tmp_path / "disk", "--output", tmp_path / "run.json"]
    return [sys.executable, tmp_path / "main.py", "bench", *options]


def values(row):
    return [figure["value"] for figure in row["figures"]]


def test_rows_that_fail_are_reported_and_cost_no_other_figure(tmp_path, command):
    done = subprocess.run([*command, "--json", "raises", "dies", "works"], capture_output=True)
    report = json.loads(done.stdout)
    raised, died, worked = report["rows"].values()
    assert done.returncode == 1 and b"these failed: raises, dies\n" in done.stderr
    assert (values(raised), raised["error"]) == ([1], "WrongBytesError: one bit is wrong")
    assert values(died) == [2] and "signal 9" in died["error"]
    assert (values(worked), worked["error"]) == ([1], None)
    assert json.loads((tmp_path / "run.json").read_text()) == report
    assert not list((tmp_path / "disk").iterdir())
    with gpuio.Context(blocking=True, device="cpu") as ctx, pytest.raises(FileNotFoundError):
        ctx.stat(region_uri(int(died["notes"][0])))


def test_a_row_that_hangs_is_ended_by_the_timeout(tmp_path, command):
    done = subprocess.run([*command, "--timeout=0.01", "hangs"], capture_output=True, text=True)
    assert done.returncode == 1 and "hangs failed: it took longer than --timeout" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_stopped_keeps_its_figures_and_leaves_no_process(tmp_path, command, number):
    with (
        subprocess.Popen([*command, "hangs"], stdout=subprocess.PIPE, text=True) as run,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(run.kill)
        assert any("before" in line for line in run.stdout)
        row = json.loads((tmp_path / "run.json").read_text())["rows"]["hangs"]
        processes = [os.pidfd_open(int(pid)) for pid in row["notes"][0].split()]
        run.send_signal(number)
        for process in processes:
            stack.callback(os.close, process)
            assert select.select([process], [], [], 120)[0]
        run.wait()
    assert values(row) == [3] and "stopped" in row["error"]
    if number == signal.SIGTERM:
        assert run.returncode == 128 + number and not list((tmp_path / "disk").iterdir())


def test_a_resumed_run_measures_only_what_is_missing_and_only_in_the_same_way(tmp_path, command):
    def run(*arguments):
        return subprocess.run([*command, "--resume", *arguments], capture_output=True, text=True)

    first = run("works")
    assert first.returncode == 0 and "MISSED" in first.stdout
    second = run("works", "raises")
    assert "[1/1] Measuring raises" in second.stderr
    written = (tmp_path / "run.json").read_text()
    assert list(json.loads(written)["rows"]) == ["works", "raises"]
    assert "has runs 5, but this run has 3" in run("--runs=3", "raises").stderr
    assert (tmp_path / "run.json").read_text() == written


def test_a_resumed_run_tries_a_row_that_has_failed_after_the_others(command):
    subprocess.run([*command, "--timeout=0.01", "hangs"], capture_output=True)
    again = [*command, "--resume", "--timeout=0.01", "hangs", "works"]
    said = subprocess.run(again, capture_output=True, text=True).stderr
    assert "[1/2] Measuring works" in said and "[2/2] Measuring hangs" in said


@pytest.mark.parametrize("text", ["", "[]", '{"rows": {"disk": 1}}'])
def test_a_file_that_is_no_report_is_not_resumed(tmp_path, capsys, monkeypatch, text):
    monkeypatch.setattr(bench, "why_no_gpu", lambda: "there is none")
    Path(output := f"{tmp_path}/notes").write_text(text)
    assert main(["bench", "disk", f"--dir={tmp_path}", "--resume", "--output", output]) == 1
    assert "is not a report" in capsys.readouterr().err and Path(output).read_text() == text


def test_a_pattern_chooses_the_rows_that_can_run_and_says_why_not_the_others():
    assert choose(["stream", "small-reads*", "stream"], "there is none") == (
        ["stream", "small-reads-host"],
        {"small-reads": "needs a GPU: there is none"},
    )


def test_the_help_lists_every_row(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--help"])
    shown = capsys.readouterr().out
    assert all(f" {name:22}{row.title}\n" in shown for name, row in ROWS.items())
