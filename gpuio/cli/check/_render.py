"""Prints the report of `gpuio check` as text."""

from typing import Any

import gpuio
from gpuio.cli import _output


def show(report: dict[str, Any]) -> None:
    output = _output.console()

    def print_line(line: str, style: str | None = None) -> None:
        output.print(_output.printable(line), style=style)

    memory = "host memory" if report["device"] == "cpu" else report["device"]
    print_line(
        f"{_output.format_size(report['bytes'])} between {memory} and {report['source']}", "bold"
    )
    routes = {verb: gpuio.Route(**report[verb]["route"]) for verb in ("write", "read")}
    for verb, route in routes.items():
        rate = report[verb]["bytes_per_second"] / 1e9
        print_line(f"  {verb:5} {rate:7.3g} GB/s  {_output.format_route(route)}")
    notes = {
        "On the host": [report["why_no_gpu"]],
        "Why not faster": [route.reason for route in routes.values()],
        "The read may be from a cache": [report["why_maybe_cached"]],
    }
    for heading, reasons in notes.items():
        for reason in dict.fromkeys(filter(None, reasons)):
            print_line(f"  {heading}: {reason}", "dim")
    if mismatch := report["mismatch"]:
        print_line(
            f"MISMATCH at offset {mismatch['first_offset']}: expected {mismatch['expected']}, "
            f"found {mismatch['found']}; {mismatch['wrong_bytes']} byte(s) differ in all",
            "bold red",
        )
    else:
        where = {"cuda": " on the GPU", "rocm": ", as copied back from the GPU"}
        print_line(f"OK: every byte matches{where.get(memory.partition(':')[0], '')}", "green")
