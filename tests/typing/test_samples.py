"""Type checkers find the types that the programs in samples/ assert, and those types are true."""

import runpy
import subprocess
import sys
import types
import typing

import pytest

from tests.support import ROOT

SAMPLES = ROOT / "tests/typing/samples"
CHECKER_OPTIONS = {
    # With these options, mypy would overwrite the cache that `make lint` uses.
    "mypy": ["--follow-imports=silent", "--cache-dir=.mypy_cache/samples"],
    "pyright": ["--pythonpath", sys.executable],
}


@pytest.mark.parametrize("checker", CHECKER_OPTIONS)
def test_a_type_checker_accepts_the_samples(checker):
    pytest.importorskip(checker)
    command = [sys.executable, "-m", checker, *CHECKER_OPTIONS[checker], *SAMPLES.glob("*.py")]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def has_type(value, hint):
    """Check a value against a type, and against the parts of a union, a dict or a TypedDict."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(has_type(value, each) for each in arguments)
    if typing.is_typeddict(hint):
        fields = typing.get_type_hints(hint)
        return value.keys() == fields.keys() and all(has_type(value[k], fields[k]) for k in fields)
    if origin is dict:
        return all(has_type(each, arguments[1]) for each in value.values())
    return hint is typing.Any or isinstance(value, origin or hint or types.NoneType)


@pytest.mark.parametrize("sample", ["async_context.py", "blocking_context.py"])
def test_the_values_have_the_types_that_a_sample_asserts(sample, tmp_path, monkeypatch):
    def assert_type(value, hint):
        assert has_type(value, hint)
        return value

    monkeypatch.setattr(typing, "assert_type", assert_type)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(SAMPLES / sample))
