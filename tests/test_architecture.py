"""What docs/architecture.md says of the code, beyond the layers that import-linter checks."""

import ast
import collections
import os
import re
import sys
from pathlib import Path

import gpuio
from gpuio import _core
from tests.support import ROOT, MiB, blank

PAGE = (ROOT / "docs/architecture.md").read_text()
CORE = Path(_core.__file__).parent
SOURCES = [
    path
    for folder in ("gpuio", "transports")
    for path in sorted((ROOT / folder).rglob("*.py*"))
    if path.suffix in (".py", ".pyi") and not path.is_relative_to(ROOT / "gpuio/transports")
]


def section(title):
    return PAGE.partition(f"## {title}\n")[2].partition("\n## ")[0]


async def test_a_read_takes_the_way_that_the_page_describes(ctx, path):
    out, called = blank(40 * MiB), collections.defaultdict(set)  # This takes two slices.
    os.truncate(path, out.nbytes)
    await ctx.read(path, out)

    def note_call(frame, event, _):
        file = Path(frame.f_code.co_filename)
        if event == "call" and file.is_relative_to(CORE):
            called[str(file.relative_to(CORE))].add(frame.f_code.co_name)

    sys.setprofile(note_call)
    try:
        await ctx.read(path, out)
    finally:
        sys.setprofile(None)

    steps, _, bookkeeping = section("One read").partition("Bookkeeping")
    named = re.findall(r"\| `(\w+\.(?:py|c))` \| (.*?) \|", steps)
    assert len({file for file, _ in named}) == 5
    for file, functions in named:
        if file.endswith(".c"):  # The profiler does not see these, so they need only exist.
            called[file] = set(re.findall(r"(\w+)\(", (CORE / "csrc" / file).read_text()))
        assert set(re.findall(r"`(?:\w+\.)?(\w+)`", functions)) <= called[file]
    others = set(re.findall(r"`([\w/]+\.py)`", bookkeeping))
    assert called.keys() - {file for file, _ in named} <= others


def test_every_file_that_the_page_names_exists():
    paths = [
        str(path) for top in ("gpuio", "transports", "tests") for path in (ROOT / top).rglob("*")
    ]
    names = re.findall(r"`([\w./]+\.(?:py|c|h|cuh))`", PAGE)
    assert [name for name in names if not any(p.endswith(f"/{name}") for p in paths)] == []


def test_no_class_name_is_defined_twice():
    places = collections.defaultdict(list)
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(str(path.relative_to(ROOT)))
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_every_package_says_what_it_may_import():
    packages = [path for path in SOURCES if path.name == "__init__.py"]
    packages.remove(ROOT / "gpuio/__init__.py")
    docstrings = {path: ast.get_docstring(ast.parse(path.read_text())) or "" for path in packages}
    assert [path for path, text in docstrings.items() if "import" not in text] == []


def test_only_the_test_tools_know_of_the_simulator():
    testing = Path(gpuio.__file__).resolve().with_name("testing")
    for path in SOURCES:
        if not path.resolve().is_relative_to(testing):
            nodes = ast.walk(ast.parse(path.read_text()))
            names = {getattr(node, "id", "") or getattr(node, "attr", "") for node in nodes}
            assert not [name for name in names if "simulat" in name.lower()], path
