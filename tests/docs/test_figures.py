"""The manual's figures are those of docs/figures.json, and a report can be merged into that."""

import json
import runpy
import types
from xml.etree import ElementTree

import pytest

from gpuio.cli.bench import ROWS
from tests.support import ROOT

figures = types.SimpleNamespace(**runpy.run_path(str(ROOT / "docs/figures.py")))
PAGE = (ROOT / "docs/performance.md").read_text()


@pytest.fixture
def data():
    return json.loads((ROOT / "docs/figures.json").read_text())


def report_of(name, values, gpu="NVIDIA B200", error=None):
    found = [{"name": each, "value": value, "unit": "GB/s"} for each, value in values.items()]
    return {
        "machine": {"cores": 8, "gpu": gpu, "python": "3.13.1"},
        "file_bytes": 1 << 30,
        "runs": 5,
        "samples": 100,
        "rows": {name: {"figures": found, "error": error}},
    }


def test_every_row_is_published(data):
    assert {line["row"] for line in data["lines"]} == set(data["machines"]) == set(ROWS)


def test_the_tables_and_the_chart_show_the_data(data):
    assert figures.with_tables(PAGE, data) == PAGE, "run python docs/figures.py"
    drawn = set(ElementTree.parse(ROOT / "docs/chart.svg").getroot().itertext())
    labels = {label for bars in figures.chart_panels(data).values() for label, _ in bars}
    assert labels and labels <= drawn


def test_a_report_replaces_a_whole_line_and_its_machine(data):
    report = report_of(
        "file-read", {"gpuio": 40.04, "KvikIO, 2 threads": 9, "KvikIO, 8 threads": 41}
    )
    assert figures.merge(data, report, "a quiet host") == []
    page = figures.with_tables(PAGE, data)
    assert "<sup>1</sup> | A warm 4 GiB file | **40 GB/s** | KvikIO: 41 GB/s ||\n" in page
    assert "\n1. NVIDIA B200, 8 cores, a quiet host; `--size 1024MiB --runs 5" in page


@pytest.mark.parametrize(
    ("report", "why"),
    [
        (report_of("remote-read", {"gpuio": 1}, error="a wrong byte"), "a wrong byte"),
        (report_of("remote-read", {"gpuio": 1}, gpu=None), "figures from a GPU"),
        (report_of("remote-read", {"renamed": 1}), "no figure that matches 'gpuio'"),
        (report_of("unknown", {"gpuio": 1}), "no line"),
    ],
)
def test_a_row_that_cannot_stand_for_the_published_one_changes_nothing(data, report, why):
    before = figures.dumps(data)
    (reason,) = figures.merge(data, report)
    assert why in reason and figures.dumps(data) == before
