"""The reference shows every public name, and each of those has a docstring.

The sources are only parsed, since an integration cannot be imported without its library.
"""

import ast
import collections
import functools
import itertools
import re

import pytest

from gpuio import cli
from tests.support import ROOT

PAGES = "\n".join(page.read_text() for page in sorted(ROOT.glob("docs/reference/*.md")))
INTEGRATIONS = sorted(
    f"gpuio.integrations.{path.stem}"
    for path in (ROOT / "gpuio/integrations").iterdir()
    if not path.name.startswith("_")
)
MODULES = ["gpuio", "gpuio.testing", "gpuio.testing.conformance", "gpuio.transports", *INTEGRATIONS]
DEFINITIONS = ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef


@functools.cache
def tree_of(module):
    path = ROOT / module.replace(".", "/")
    files = path / "__init__.py", path.with_suffix(".py"), path.with_suffix(".pyi")
    return ast.parse(next(file for file in files if file.exists()).read_text())


def name_of(node):
    match node:
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            return name
    return node.name if isinstance(node, DEFINITIONS) else None


def public_names(module):
    names = {name_of(node): node for node in tree_of(module).body}
    if "__all__" in names:
        return ast.literal_eval(names["__all__"].value)
    return [x for x, node in names.items() if isinstance(node, DEFINITIONS) and x[0] != "_"]


def home_of(module, name):
    """Follow imports to the module that defines a name. Return that module, and the name there."""
    if name not in map(name_of, tree_of(module).body):
        for node in ast.walk(tree_of(module)):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                if name == (alias.asname or alias.name):
                    return home_of(node.module, alias.name)
    return module, name


def undocumented(body, wanted=None, owner_s_docstring=""):
    """Return the public names of a module's or a class's body that nothing describes."""
    is_described, members = collections.defaultdict(bool), []
    for node, following in itertools.pairwise([*body, None]):
        name = name_of(node)
        if not name or name.startswith("_") or wanted not in (None, name):
            continue
        if isinstance(node, DEFINITIONS):
            is_described[name] |= bool(ast.get_docstring(node))
        else:
            has_a_string = isinstance(following, ast.Expr)
            is_described[name] |= has_a_string or bool(re.search(rf"\b{name}\b", owner_s_docstring))
        if isinstance(node, ast.ClassDef):
            lacking = undocumented(node.body, None, ast.get_docstring(node) or "")
            members += [f"{name}.{member}" for member in lacking]
    return [name for name, described in is_described.items() if not described] + members


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_is_in_the_reference(module):
    shown = {
        home_of(owner, name)
        for owner, name in re.findall(r"^::: ([\w.]+)\.(\w+)$", PAGES, re.M)
        if owner in MODULES
    }
    is_shown_whole = re.search(rf"^::: {module}$(?!(\n .*)*members: false)", PAGES, re.M)
    missing = [name for name in public_names(module) if home_of(module, name) not in shown]
    assert is_shown_whole or missing == []


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_and_member_has_a_docstring(module):
    # The blocking types are only listed, and `Context` and the like describe their members.
    homes = [home_of(module, x) for x in public_names(module) if not x.startswith("Blocking")]
    assert homes
    lacking = [each for home, name in homes for each in undocumented(tree_of(home).body, name)]
    if module in INTEGRATIONS:  # An adapter's methods are those that its library documents.
        lacking = [name for name in lacking if "." not in name]
    assert lacking == []


def test_every_command_s_help_is_in_the_reference():
    assert set(re.findall(r"<!-- help: gpuio (\w+) -->", PAGES)) == set(cli.COMMANDS)
