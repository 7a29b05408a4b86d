"""The examples and the manual's programs run."""

import re

import pytest

import gpuio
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


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_a_program_in_the_manual_runs(tmp_path, program):
    assert run_python(f"import os, sys; os.chdir(sys.argv[1])\n{program}", tmp_path)


def test_the_reference_covers_every_public_name():
    reference = (ROOT / "docs/api.md").read_text()
    members = [name for kind in (gpuio.Context, gpuio.Handle, gpuio.Request) for name in vars(kind)]
    names = [name for name in [*gpuio.__all__, *members] if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", reference)] == []
