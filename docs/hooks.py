"""What MkDocs does for this site beyond its settings.

- A page may link to any file or folder of the repository, by its relative path. The site gets a
  copy of it under repository/, so the link works both there and in a checkout.
- A line `<!-- help: gpuio doctor -->` becomes that command's own help.
- The line `<!-- benchmark rows -->` becomes a section for each row of `gpuio bench`.
- A line `<!-- include: PATH -->` becomes a listing of that file of the repository.
- A public name in backticks, such as `Context.read`, becomes a link to its reference.
- A heading that ends with `{#name}`, in a page or a docstring, can be linked to from anywhere as
  `[text][name]`. Other headings cannot, since several pages may have the same one.
"""

import functools
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import gpuio
from gpuio import testing

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
COPIES = "repository"
RELATIVE_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=(#[\w.-]*)?\))")
NAMED_HEADING = re.compile(r"\{ ?#([\w-]+) ?\}$", re.M)
BENCHMARK_ROWS = re.compile(r"^<!-- benchmark rows -->$", re.M)
INCLUDE = re.compile(r"^<!-- include: (\S+) -->$", re.M)
HELP = re.compile(r"^<!-- help: (gpuio.*) -->$", re.M)
# The first alternative passes over the elements within which there must be no link.
CODE = re.compile(r"<(a|autoref|pre|h\d)\b.*?</\1>|<code>(?P<name>[\w.]+)(\(\))?</code>", re.S)


def on_config(config: MkDocsConfig) -> None:
    config.plugins["autorefs"].scan_toc = False


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the copies. The README is among them, so that its links are checked too."""
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS.rglob("*.md")]
    linked = {
        (page.parent / link[0]).resolve()
        for page in pages
        for link in RELATIVE_LINK.finditer(page.read_text())
    }
    for path in sorted(filter(_needs_a_copy, {*pages, *linked})):
        uri = _uri_of(path)
        files.append(File.generated(config, uri, content=_as_markdown(path)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    uri = Path(page.file.src_uri)
    is_a_copy = uri.is_relative_to(COPIES)
    folder = (ROOT / uri.relative_to(COPIES) if is_a_copy else DOCS / uri).parent

    def link_in_the_site(link: re.Match[str]) -> str:
        path = (folder / link[0]).resolve()
        if not path.is_relative_to(DOCS) and not _needs_a_copy(path):
            return link[0]  # MkDocs reports it as broken.
        return os.path.relpath(_uri_of(path), uri.parent)

    markdown = BENCHMARK_ROWS.sub(_benchmark_rows, markdown)
    markdown = HELP.sub(_help_of, RELATIVE_LINK.sub(link_in_the_site, markdown))
    return INCLUDE.sub(lambda line: _listing(ROOT / line[1]), markdown)


def on_page_content(html: str, page: Page, config: MkDocsConfig, **_: object) -> str:
    # A heading in a docstring has the object's name and two dashes before its own.
    for anchor, owner, name in re.findall(r'<h\d id="((?:([\w.]+)--)?([\w-]+))"', html):
        if name in (_names_in_docstrings() if owner else NAMED_HEADING.findall(page.markdown)):
            config.plugins["autorefs"].register_anchor(page, name, anchor)
    return CODE.sub(_linked, html)


@functools.cache
def _names_in_docstrings() -> set[str]:
    sources = [*ROOT.glob("gpuio/**/*.py"), *ROOT.glob("transports/**/*.py")]
    return {name for source in sources for name in NAMED_HEADING.findall(source.read_text())}


def _linked(code: re.Match[str]) -> str:
    name = re.sub(r"^ctx\.", "Context.", code["name"] or "")
    first = name.partition(".")[0]
    if first in testing.__all__:
        name = f"gpuio.testing.{name}"
    elif first in gpuio.__all__ and first[0].isupper():
        name = f"gpuio.{name}"
    elif not name.startswith("gpuio."):
        return code[0]
    return f'<autoref identifier="{name}" optional>{code[0]}</autoref>'


def _needs_a_copy(path: Path) -> bool:
    is_in_the_site = path.is_relative_to(DOCS) and path.suffix != ".py"
    return path.exists() and path.is_relative_to(ROOT) and not is_in_the_site


def _uri_of(path: Path) -> str:
    if not _needs_a_copy(path):
        return str(path.relative_to(DOCS))
    return f"{COPIES}/{path.relative_to(ROOT)}".removesuffix(".md") + ".md"


def _as_markdown(path: Path) -> str:
    if path.suffix == ".md":
        return path.read_text()
    if path.is_file():
        return f"# {path.relative_to(ROOT)}\n\n{_listing(path)}"
    files = sorted(file for file in path.iterdir() if file.is_file() and file.suffix != ".so")
    sections = (f"## {file.name}\n\n{_listing(file)}" for file in files)
    return "\n".join([f"# {path.relative_to(ROOT)}/\n", *sections])


def _listing(file: Path) -> str:
    suffix = file.suffix[1:] or "text"
    language = {"cuh": "cuda", "h": "c", "hpp": "cpp"}.get(suffix, suffix)
    return f"````{language}\n{file.read_text(errors='replace')}````\n"


def _help_of(line: re.Match[str]) -> str:
    command = [sys.executable, "-m", *line[1].split(), "--help"]
    environment = {**os.environ, "COLUMNS": "80", "NO_COLOR": "1"}
    return f"```text\n{subprocess.check_output(command, env=environment, text=True)}```"


def _benchmark_rows(_: re.Match[str]) -> str:
    """Describe each row by its function's docstring, which gives the method."""
    from gpuio.cli.bench._rows import JOBS

    parts = []
    for job, rows in JOBS.items():
        parts.append(f"## {job}")
        for name, row in rows.items():
            parts += [f"### `{name}`", inspect.getdoc(row.measure) or row.title]
            if needs := row.needs():
                parts.append(f"It needs {needs}.")
    return "\n\n".join(parts)
