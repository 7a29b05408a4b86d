"""A check's report as text."""

from typing import Any

import gpuio
from gpuio.cli import _output


def show(report: dict[str, Any]) -> None:
    output = _output.console()

    def say(line: str, style: str | None = None) -> None:
        output.print(_output.printable(line), style=style)

    memory = "host memory" if report["device"] == "cpu" else report["device"]
    say(f"{_output.size_text(report['bytes'])} between {memory} and {report['source']}", "bold")
    routes = {verb: gpuio.Route(**report[verb]["route"]) for verb in ("write", "read")}
    for verb, route in routes.items():
        rate = report[verb]["bytes_per_second"] / 1e9
        say(f"  {verb:5} {rate:7.3g} GB/s  {_output.route_text(route)}")
    notes = {
        "On the host": [report["why_no_gpu"]],
        "Why not faster": [route.reason for route in routes.values()],
        "The read may be from a cache": [report["why_maybe_cached"]],
    }
    for heading, reasons in notes.items():
        for reason in dict.fromkeys(filter(None, reasons)):
            say(f"  {heading}: {reason}", "dim")
    if wrong := report["mismatch"]:
        say(
            f"MISMATCH at offset {wrong['first_offset']}: expected {wrong['expected']}, "
            f"found {wrong['found']}; {wrong['wrong_bytes']} byte(s) differ in all",
            "bold red",
        )
    else:
        where = {"cuda": " on the GPU", "rocm": ", as copied back from the GPU"}
        say(f"OK: every byte matches{where.get(memory.partition(':')[0], '')}", "green")
