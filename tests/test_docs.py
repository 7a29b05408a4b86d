"""The first examples run, and the manual's tests and figures exist."""

import json
import re
import runpy
from xml.etree import ElementTree

from tests.support import ROOT, run_python


def test_the_demo_reads_a_file_and_says_where_to(path):
    program = "import runpy; runpy.run_path('examples/read_file.py', run_name='__main__')"
    said = run_python(program, path)
    assert re.search("host memory|the memory of", said)
    assert said.endswith("Every byte matches the file.")


def test_the_embedding_example_is_mostly_served_by_its_cache():
    said = run_python("import runpy; runpy.run_path('examples/embeddings.py', run_name='__main__')")
    assert int(re.search(r"(\d+)% cached", said)[1]) > 60
    assert said.endswith("updated rows in the file.")


def test_every_test_that_holds_a_promise_exists():
    files = [*ROOT.glob("tests/**/*.py"), *ROOT.glob("gpuio/testing/conformance/*.py")]
    defined = {name for file in files for name in re.findall(r"def (test_\w+)", file.read_text())}
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/guarantees.md").read_text()))
    assert len(named) > 30 and named - defined == set()


def test_the_readme_s_chart_shows_what_the_benchmark_printed():
    chart = runpy.run_path(str(ROOT / "docs/chart.py"))
    report = json.loads((ROOT / "docs/chart.json").read_text())
    drawn = set(ElementTree.parse(ROOT / "docs/chart.svg").getroot().itertext())
    assert {chart["point_of"](report, each)[1] for each in chart["CONTENDERS"]} <= drawn
