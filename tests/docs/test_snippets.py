"""Every snippet of the manual and of the docstrings runs. snippets.py says how to write one."""

import ast
import dataclasses
import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from gpuio import cli
from tests.docs import snippets
from tests.transports.objects.conftest import no_cloud, plain_network  # noqa: F401
from tests.transports.objects.servers import Minio

DOCSTRINGS = list(snippets.docstrings())
# Each file's snippets, in the groups that share a folder and their names.
GROUPS = {path: [found] for path, found in snippets.pages().items()}
for path, line, text in DOCSTRINGS:
    GROUPS.setdefault(path, []).append(snippets.parse(text, path, line))


def groups_to_run(groups, needs):
    """Return the groups that have a snippet with these needs, less what cannot run beside it."""
    runnable = (
        [each for each in group if not each.why_not_run and each.needs in (None, needs)]
        for group in groups
    )
    return [group for group in runnable if any(each.needs == needs for each in group)]


def cases():
    for path, groups in GROUPS.items():
        for needs in (None, *snippets.NEEDS):
            if chosen := groups_to_run(groups, needs):
                mark = getattr(pytest.mark, needs) if needs else ()
                yield pytest.param(chosen, needs, id=f"{path}-{needs or 'plain'}", marks=mark)


def run(groups, folder, **variables):
    """Run the snippets in a new process, as on a machine with no GPU, and check their output."""
    job = {
        "groups": [[dataclasses.asdict(each) for each in group] for group in groups],
        "are_docstrings": not groups[0][0].path.endswith(".md"),
    }
    (folder / "job.json").write_text(json.dumps(job))
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")},
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, _python_path())),
        "CUDA_VISIBLE_DEVICES": "",
        "HIP_VISIBLE_DEVICES": "-1",
        "HF_HUB_OFFLINE": "1",
        "PIP_NO_INDEX": "1",
        "COLUMNS": "100",
        **variables,
    }
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("runner.py"), folder / "job.json"],
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    printed = {file.stem: file.read_text() for file in sorted(folder.glob("*.out"))}
    if done.returncode or "Traceback" in done.stderr:
        pytest.fail("".join(printed.values())[-4000:] + done.stderr, pytrace=False)
    for group_number, group in enumerate(groups):
        for number, snippet in enumerate(group):
            said = printed[f"{group_number}-{number}"]
            if snippet.output is not None and not snippets.matches(snippet.output, said):
                pytest.fail(f"{snippet} printed\n{said}\nand not\n{snippet.output}", pytrace=False)


def _python_path():
    return filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))


@pytest.fixture
def s3_variables(tmp_path, no_cloud):  # noqa: F811
    """The environment in which s3://my-bucket is an empty bucket of a server on this machine."""
    (tmp_path / "server").mkdir()
    with Minio(tmp_path / "server") as server:
        server.make_bucket("my-bucket")
        yield {
            "AWS_ENDPOINT_URL": server.url,
            "AWS_ACCESS_KEY_ID": server.ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": server.SECRET_KEY,
            "AWS_REGION": "us-east-1",
        }


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("groups", "needs"), list(cases()))
def test_the_snippets_run_and_print_what_is_shown(request, tmp_path, groups, needs):
    if needs == "frameworks" and not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch: run `make test-frameworks`")
    run(groups, tmp_path, **(request.getfixturevalue("s3_variables") if needs == "objects" else {}))


@pytest.mark.parametrize("path", GROUPS)
def test_a_snippet_that_is_not_run_says_why_and_has_the_right_syntax(path):
    for snippet in (each for group in GROUPS[path] for each in group):
        assert snippet.needs in (None, *snippets.NEEDS), str(snippet)
        if snippet.language == "python":
            compile(snippet.code, str(snippet), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        elif snippet.language != "sh":
            assert snippet.file_name or snippet.why_not_run, f"{snippet} cannot be run"
        elif snippet.why_not_run:
            subprocess.run(["bash", "-n", "-c", snippet.code], check=True)
            for arguments in re.findall(r"^gpuio (.*)", snippet.code.replace("\\\n", ""), re.M):
                cli._parser().parse_args(shlex.split(arguments, comments=True))


def test_every_example_in_a_docstring_is_in_a_fence():
    bare = re.compile(r"^ *Examples?:\n(?!.*```)", re.M | re.S)
    assert [f"{path}:{line}" for path, line, text in DOCSTRINGS if bare.search(text)] == []


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        ('```sh\necho 12\n```\n```text title="Output"\n1\n```', "page.md:2 printed\n12"),
        ("```sh\nfalse | cat\ntrue\n```", "snippet at page.md:2"),
        ("```python\nx = 0\n```\nSome words.\n```python\n1 / x\n```", "snippet at page.md:6"),
        ("```python\nraise SystemExit(0)\n```", "snippet at page.md:2"),
    ],
)
def test_a_wrong_snippet_fails(tmp_path, page, complaint):
    with pytest.raises(pytest.fail.Exception, match=complaint):
        run([snippets.parse(page, "page.md")], tmp_path)


@pytest.mark.parametrize(
    "page",
    [
        "```python\n1 / 0\n",
        "> ```python\n> 1 / 0\n> ```",
        "~~~python\n1 / 0\n~~~",
        '```sh\necho 1\n```\n```text title="output"\n2\n```',
        '```sh\necho 1\n```\n```text title="Output"\n2\n```\n```text title="Output"\n1\n```',
        '<!-- not run: why -->\n```sh\necho 1\n```\n```text title="Output"\n2\n```',
        '```python title="x.py"\nprint(1)\n```\n```text title="Output"\n2\n```',
    ],
)
def test_a_block_that_nothing_would_check_is_refused(page):
    with pytest.raises(ValueError, match=r"page\.md"):
        snippets.parse(page, "page.md")
