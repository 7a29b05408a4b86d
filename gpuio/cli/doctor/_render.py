"""The chart as text: the facts, then the verdict, then what to change."""

import textwrap

from rich.text import Text

import gpuio
from gpuio.cli import _output
from gpuio.cli.doctor._findings import Chart

HEADING_WIDTH = 9


def show(chart: Chart, required: dict[str, str | None]) -> None:
    output = _output.console()

    def row(heading: str, text: str, style: str = "bold") -> None:
        lines = [_output.printable(text)]
        if output.is_terminal:  # in a pipe a row is one line, for grep
            width = max(output.width - HEADING_WIDTH, 20)
            lines = textwrap.wrap(lines[0], width, break_long_words=False, break_on_hyphens=False)
        body = ("\n" + " " * HEADING_WIDTH).join(lines)
        output.print(Text.assemble((heading.ljust(HEADING_WIDTH), style), body))

    for heading, text in chart.lines:
        row(heading, text)
    output.print()
    for heading, text in _routes(chart):
        row(heading, text, "bold cyan")
    if chart.problems:
        output.print()
    for problem in chart.problems:
        row("Problem", problem.what, "bold yellow")
        row("    fix", problem.fix, "dim")
    for name, obstacle in required.items():
        if obstacle:
            row("FAILED", f"{name} is required, but {obstacle}", "bold red")
        else:
            row("OK", f"{name} works", "bold green")


def _routes(chart: Chart) -> list[tuple[str, str]]:
    if not chart.routes:
        return [("Verdict", f"{chart.source} could not be read")]
    device = chart.routes[0]["device"]
    rows = [("Verdict", f"from {chart.source} to {'host memory' if device == 'cpu' else device}")]
    for found in chart.routes:
        route = gpuio.Route(*(found[field] for field in gpuio.Route._fields))
        cached = route[:3] == ("file", "native", "page-cache") and chart.routes[0]["path"] == "gds"
        note = ", as the bytes were cached" * (cached and not route.reason)
        rows.append((f"{route.transport}://", _output.route_text(route) + note))
    return rows + [("Why", reason) for reason in chart.reasons]
