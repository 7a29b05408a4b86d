"""Finds the snippets of the manual's pages and of docstrings.

The snippets of a page run in order, in one empty folder. It has a copy of `examples/` if they name
that. The language and the title of a fenced block say what is done with it.

    ```python                  Runs. A page's Python blocks share their names, as the cells of a
                               notebook do, and may use `await`.
    ```sh                      Runs in `bash -e`.
    ```text title="Output"     Is compared with what the block before it printed. `...` stands for
                               any text, and so does a change in the amount of white space.
    ```c title="name.c"        Is saved under that name, for a later block to use. Any language.
    ```text, toml, json        Is only shown.

A comment on the line before a block changes that.

    <!-- needs: frameworks -->     It needs PyTorch or a like library: `make test-frameworks`.
    <!-- needs: objects -->        It needs s3://my-bucket: `make test-objects`.
    <!-- not run: THE REASON -->   It cannot run in CI, so only its syntax is checked.
    <!-- background: TEXT -->      The command keeps running until the end of the page, and the
                                   next block starts once it has printed that text.

Python between a line `<!-- setup` and a line `-->` runs, and is not shown.

Each docstring is like a page of its own. It begins with `asyncio`, `gpuio` and `np` imported, an
open context `ctx`, and the sample files that docs/reference/index.md describes.
"""

import ast
import dataclasses
import re
import textwrap
from pathlib import Path

from tests.support import ROOT

NEEDS = ("frameworks", "objects")
ONLY_SHOWN = ("text", "toml", "json")

_BLOCK = re.compile(
    r"(?:^ *<!-- (?P<mark>needs|not run|background): (?P<note>[^\n]+?) -->\n+)?"
    r"(?:^(?P<indent> *)```(?P<info>[^\n]*)\n(?P<code>.*?)^(?P=indent)```$"
    r"|^ *<!-- setup\n(?P<setup>.*?)^ *-->$)",
    re.M | re.S,
)


@dataclasses.dataclass
class Snippet:
    path: str
    line: int
    language: str
    code: str
    file_name: str | None = None
    needs: str | None = None
    why_not_run: str | None = None
    ready_text: str | None = None
    output: str | None = None

    def __str__(self):
        return f"{self.path}:{self.line}"


def parse(text, path, first_line=1):
    """Return the snippets of some Markdown, which begins on `first_line` of the file `path`.

    Raise ValueError for a block that would otherwise be left unchecked.
    """
    if stray := re.search(r"^[ >]*(```|~~~).*", _BLOCK.sub("", text), re.M):
        raise ValueError(f"{path}: the fence {stray[0]!r} is unclosed, quoted or misspelt")
    snippets = []
    for block in _BLOCK.finditer(text):
        part = "code" if block["setup"] is None else "setup"
        line = first_line + text.count("\n", 0, block.start(part))
        code = textwrap.dedent(block[part])
        language, _, attributes = ("python" if part == "setup" else block["info"]).partition(" ")
        title = next(iter(re.findall(r'title="(.*?)"', attributes)), None)
        if title == "Output":
            last = snippets[-1] if snippets else None
            if not last or last.output is not None or last.why_not_run or last.file_name:
                raise ValueError(f"{path}:{line}: this output follows no block that runs")
            last.output = code
        elif title and "." not in title:
            raise ValueError(f'{path}:{line}: a title is "Output" or the name of a file')
        elif title or language not in ONLY_SHOWN:
            marks = {block["mark"]: block["note"]}
            notes = (marks.get(mark) for mark in ("needs", "not run", "background"))
            snippets.append(Snippet(path, line, language, code, title, *notes))
    return snippets


def matches(shown, printed):
    """Say whether a snippet printed the output that its page shows."""
    parts = (re.escape(" ".join(part.split())) for part in shown.split("..."))
    return re.fullmatch(".*".join(parts), " ".join(printed.split())) is not None


def pages():
    """Return the snippets of each page, by its path."""
    navigation = re.findall(r"[\w/-]+\.md", (ROOT / "mkdocs.yml").read_text())
    files = [ROOT / "README.md", *filter(Path.exists, (ROOT / "docs" / x for x in navigation))]
    paths = {str(file.relative_to(ROOT)): file for file in files}
    return {path: parse(file.read_text(), path) for path, file in paths.items()}


def docstrings():
    """Yield the path, first line and text of each docstring that may have an example."""
    for file in sorted([*ROOT.glob("gpuio/**/*.py*"), *ROOT.glob("transports/**/*.py*")]):
        path = str(file.relative_to(ROOT))
        if file.suffix not in (".py", ".pyi") or path.startswith("gpuio/transports/"):
            continue
        source = file.read_text()
        if "```" not in source and "Example" not in source:
            continue
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Expr(ast.Constant(str(text))):
                    yield path, node.lineno, text
