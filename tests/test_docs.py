"""The first examples run, and the manual's tests and figures exist."""

import re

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
