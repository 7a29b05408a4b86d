"""Prints the findings as text: the facts, then the verdict, then what to change."""

import textwrap

from rich.text import Text

import gpuio
from gpuio.cli import _output
from gpuio.cli.doctor._findings import Findings

HEADING_WIDTH = 9


def show(findings: Findings, required: dict[str, str | None]) -> None:
    output = _output.console()

    def print_row(heading: str, text: str, style: str = "bold") -> None:
        lines = [_output.printable(text)]
        if output.is_terminal:  # In a pipe, each row stays on one line for grep.
            width = max(output.width - HEADING_WIDTH, 20)
            lines = textwrap.wrap(lines[0], width, break_long_words=False, break_on_hyphens=False)
        body = ("\n" + " " * HEADING_WIDTH).join(lines)
        output.print(Text.assemble((heading.ljust(HEADING_WIDTH), style), body))

    for heading, text in findings.rows:
        print_row(heading, text)
    output.print()
    for heading, text in _route_rows(findings):
        print_row(heading, text, "bold cyan")
    if findings.problems:
        output.print()
    for problem in findings.problems:
        print_row("Problem", problem.what, "bold yellow")
        print_row("    fix", problem.fix, "dim")
    for name, obstacle in required.items():
        if obstacle:
            print_row("FAILED", f"{name} is required, but {obstacle}", "bold red")
        else:
            print_row("OK", f"{name} works", "bold green")


def _route_rows(findings: Findings) -> list[tuple[str, str]]:
    if not findings.routes:
        return [("Verdict", f"{findings.source} could not be read")]
    device = findings.routes[0]["device"]
    rows = [
        ("Verdict", f"from {findings.source} to {'host memory' if device == 'cpu' else device}")
    ]
    for found in findings.routes:
        route = gpuio.Route(*(found[field] for field in gpuio.Route._fields))
        cached = (
            route[:3] == ("file", "native", "page-cache") and findings.routes[0]["path"] == "gds"
        )
        note = ", as the bytes were cached" * (cached and not route.reason)
        rows.append((f"{route.transport}://", _output.format_route(route) + note))
    return rows + [("Why", reason) for reason in findings.reasons]
