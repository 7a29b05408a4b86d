"""The examples and the manual's programs run."""

import json
import re
import runpy
from xml.etree import ElementTree

import pytest

import gpuio
from gpuio import testing
from gpuio._base.store_settings import SETTINGS_OF_SCHEME
from gpuio.transports import Capability
from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = {
    f"{page.name}-{number}": program
    for page in PAGES
    for number, program in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


def test_the_demo_reads_a_file_and_says_where_to(path):
    program = "import runpy; runpy.run_path('examples/read_file.py', run_name='__main__')"
    said = run_python(program, path)
    assert re.search("host memory|the memory of", said)
    assert said.endswith("Every byte matches the file.")


def test_the_embedding_example_is_mostly_served_by_its_cache():
    said = run_python("import runpy; runpy.run_path('examples/embeddings.py', run_name='__main__')")
    assert int(re.search(r"(\d+)% cached", said)[1]) > 60
    assert said.endswith("updated rows in the file.")


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_a_program_in_the_manual_runs(pytester, tmp_path, program):
    if "def pytest_" in program:
        pytester.makeconftest(program)
        program = "import pytest\n@pytest.mark.asyncio\nasync def test(gpuio_ctx): pass"
    if "import pytest" in program:
        pytester.makepyfile(program)
        assert pytester.runpytest_subprocess().ret == 0
    else:
        assert run_python(f"import os, sys; os.chdir(sys.argv[1])\n{program}", tmp_path)


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("api", [gpuio.__all__, *map(dir, (gpuio.Context, gpuio.Handle, gpuio.Request))]),
        ("arrays", [vars(gpuio.Array)]),
        ("objects", [vars(kind()) for kind in SETTINGS_OF_SCHEME.values()]),
        ("observing", [vars(gpuio.Trace), gpuio.Record._fields]),
        ("testing", [testing.__all__, *(vars(getattr(testing, x)) for x in testing.__all__)]),
        ("transports", [Capability.__members__]),
    ],
)
def test_the_manual_covers_every_public_name(page, names):
    text = (ROOT / f"docs/{page}.md").read_text()
    public = [name for each in names for name in each if not name.startswith("_")]
    assert [name for name in public if not re.search(rf"[`.]{name}\b", text)] == []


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
