"""Publishes figures: python docs/figures.py [--note "a quiet host"] [REPORT.json ...]

It merges reports of `gpuio bench --output` into figures.json. From that file it then makes the
tables of performance.md, and the README's chart, which needs matplotlib. The figures in the prose
of those two pages are written by hand, so read them again afterwards.

figures.json says on which machine each row ran, and has an entry for each line of a table:

- "row" and "work" name the line, and "chart", if present, is the title of its panel in the chart.
- "gpuio" is [pattern, value], and "peers" and "ceiling" are lists of [label, pattern, value].
  The pattern is a regular expression for a figure's name in a report. If it matches several, the
  best counts. A value that begins with "~" was worked out from a ratio.
- "unit" is that of all the line's values.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from gpuio.cli.bench._rows import JOBS

DOCS = Path(__file__).resolve().parent
LESS_IS_BETTER = ("ms", "us", "%")
UNIT_NAMES = {"us": "µs", "x": "\N{MULTIPLICATION SIGN}"}
NO_GPU = "No GPU"

Json = dict[str, Any]


def merge(data: Json, report: Json, note: str | None = None) -> list[str]:
    """Replace the figures of the rows that the report has. Return why any row was left alone."""
    machine, left_alone = describe_machine(report, note), []
    for name, row in report["rows"].items():
        lines = [line for line in data["lines"] if line["row"] == name]
        if row["error"]:
            left_alone.append(f"{name} failed: {row['error']}")
        elif not lines:
            left_alone.append(f"{name} has no line in figures.json")
        elif machine.startswith(NO_GPU) and not data["machines"][name].startswith(NO_GPU):
            left_alone.append(f"{name} has figures from a GPU, and this run had none")
        elif missing := [line["gpuio"][0] for line in lines if not matches(row, line["gpuio"])]:
            left_alone.append(f"{name} has no figure that matches {missing[0]!r}")
        else:
            data["machines"][name] = machine
            for line in lines:
                _update(line, row)
    return left_alone


def matches(row: Json, cell: list[Any]) -> list[Json]:
    return [figure for figure in row["figures"] if re.fullmatch(cell[-2], figure["name"])]


def _update(line: Json, row: Json) -> None:
    """Set every value of the line, so that no peer keeps a figure from another run."""
    line["unit"] = matches(row, line["gpuio"])[0]["unit"]
    best = min if line["unit"] in LESS_IS_BETTER else max
    for cell in (line["gpuio"], *line["peers"], *line["ceiling"]):
        values = [each["value"] for each in matches(row, cell) if each["unit"] == line["unit"]]
        cell[-1] = best(values, default=None)


def describe_machine(report: Json, note: str | None) -> str:
    versions = dict(report["machine"])
    gpu, cores = versions.pop("gpu") or NO_GPU, versions.pop("cores")
    size = report["file_bytes"] >> 20
    options = f"`--size {size}MiB --runs {report['runs']} --samples {report['samples']}`"
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    return f"{gpu}, {cores} cores{f', {note}' if note else ''}; {options}; {software}."


def number(value: float | str) -> float:
    return float(str(value).lstrip("~").replace(",", ""))


def shown(value: float | str, unit: str) -> str:
    text = value if isinstance(value, str) else f"{float(f'{value:.3g}'):,g}"
    return f"{text}%" if unit == "%" else f"{text} {UNIT_NAMES.get(unit, unit)}"


def best_peer(line: Json) -> list[Any] | None:
    peers = [peer for peer in line["peers"] if peer[-1] is not None]
    best = min if line["unit"] in LESS_IS_BETTER else max
    return best(peers, key=lambda peer: number(peer[-1]), default=None)


def _loses(line: Json) -> bool:
    if not (peer := best_peer(line)):
        return False
    ours, theirs = number(line["gpuio"][-1]), number(peer[-1])
    return ours > theirs if line["unit"] in LESS_IS_BETTER else ours < theirs


def with_tables(page: str, data: Json) -> str:
    """Return the page with a new table under each job's heading, and a new list of machines."""
    machines = list(dict.fromkeys(data["machines"][n] for rows in JOBS.values() for n in rows))
    for job, rows in JOBS.items():
        table = ["| Row | Work | gpuio | Peer | Ceiling |", "|---|---|---|---|---|"]
        for name in rows:
            label = f"`{name}`<sup>{machines.index(data['machines'][name]) + 1}</sup>"
            for line in (line for line in data["lines"] if line["row"] == name):
                ours = shown(line["gpuio"][-1], line["unit"])
                others = [_labelled(line[key], line["unit"]) for key in ("peers", "ceiling")]
                cells = [label, line["work"], f"**{ours}**" if _loses(line) else ours, *others]
                table.append("|" + "|".join(f" {cell} " if cell else "" for cell in cells) + "|")
                label = ""
        page = _replace_block(page, job, r"\|", table)
    listing = [f"{place}. {machine}" for place, machine in enumerate(machines, 1)]
    return _replace_block(page, "Machines", r"\d+\. ", listing)


def _labelled(cells: list[list[Any]], unit: str) -> str:
    known = [(label, value) for label, _, value in cells if value is not None]
    return "; ".join(f"{label}: {shown(value, unit)}" for label, value in known)


def _replace_block(page: str, heading: str, line_start: str, lines: list[str]) -> str:
    """Replace the first run of lines after a heading that all begin with `line_start`."""
    block = re.compile(rf"(^{line_start}.*\n)+", re.M).search(page, page.index(f"## {heading}\n"))
    assert block, heading
    return page[: block.start()] + "\n".join(lines) + "\n" + page[block.end() :]


def chart_panels(data: Json) -> dict[str, list[tuple[str, float]]]:
    """Return, by each panel's title, the labels and lengths of gpuio's bar and its best peer's."""
    panels = {}
    for line in data["lines"]:
        if "chart" in line and (peer := best_peer(line)):
            better = "shorter" if line["unit"] in LESS_IS_BETTER else "longer"
            panels[f"{line['chart']}\n{better} is better"] = [
                (f"{label}: {shown(value, line['unit'])}".replace("`", ""), number(value))
                for label, value in (("gpuio", line["gpuio"][-1]), (peer[0], peer[-1]))
            ]
    return panels


def dumps(data: Json) -> str:
    """Format the data with an entry on each line, so that a change is easy to review."""
    lines = ",\n".join(f" {json.dumps(line)}" for line in data["lines"])
    return f'{{"machines": {json.dumps(data["machines"], indent=1)},\n"lines": [\n{lines}\n]}}\n'


def main() -> None:
    import chart

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("reports", nargs="*", type=Path, metavar="REPORT")
    parser.add_argument("--note", help="what else to say of the machine")
    arguments = parser.parse_args()
    data = json.loads((DOCS / "figures.json").read_text())
    for path in arguments.reports:
        for reason in merge(data, json.loads(path.read_text()), arguments.note):
            print(f"Not published: {reason}")
    page = with_tables((DOCS / "performance.md").read_text(), data)
    chart.draw(chart_panels(data), DOCS / "chart.svg")
    (DOCS / "figures.json").write_text(dumps(data))
    (DOCS / "performance.md").write_text(page)


if __name__ == "__main__":
    main()
