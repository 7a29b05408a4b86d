"""`gpuio doctor`: which path bytes take, why not a faster one, and what to change.

A topic's module has an `examine`, which adds to the chart. Most also have an `attempt`: a trial,
whose outcome `examine` reads.

- _probes.py     lists the trials
- _isolation.py      runs each in a process of its own
- _findings.py      the findings and problems
- _render.py     the chart as text
- _transfers.py  the trial of the source itself
- _sysfs.py (/sys and /proc), _gpus.py and _loopback.py are what the topics share
- the others are the topics, which are examined in the order of EXAMINERS
"""

import argparse
import math

from gpuio._base.options import resolve_options
from gpuio.cli import _arguments, _output
from gpuio.cli.doctor import (
    _drives,
    _gds,
    _isolation,
    _libfabric,
    _memory,
    _network,
    _nvidia,
    _render,
    _rocm,
    _storage,
    _verdict,
)
from gpuio.cli.doctor._findings import Chart, Outcomes
from gpuio.cli.doctor._probes import TRIALS, Question

EXAMINERS = (_nvidia, _rocm, _storage, _drives, _gds, _network, _libfabric, _memory, _verdict)


def configure(parser: _arguments.Parser) -> None:
    parser.explain(
        "Tell which path the bytes of PATH take, why not a faster one, and what to change. The "
        "verdict comes from a small real transfer. It changes no setting and leaves no file.",
        {
            "gpuio doctor": "this machine, and this folder",
            "gpuio doctor /data --require gds": "exit with 1 unless GDS works there",
            "gpuio doctor rdma://server/x.bin": "the way to a server",
            "gpuio doctor --require gpu,rdma --json": "for a cluster's health check",
        },
    )
    add = parser.add_argument
    add(
        "path",
        nargs="?",
        type=_arguments.source,
        default=".",
        metavar="PATH",
        help="a folder, file or URI (default: .)",
    )
    add(
        "--require",
        action="extend",
        type=_requirements,
        default=[],
        metavar="WHAT",
        help=f"{', '.join(_verdict.REQUIREMENTS)}: exit with 1 unless it works",
    )
    add(
        "--timeout",
        type=float,
        default=60.0,
        metavar="SECONDS",
        help="for the trials (default: 60)",
    )
    parser.add_device()
    parser.add_json()


def run(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.timeout < math.inf:
        raise ValueError("--timeout must be a positive number of seconds")
    question = Question(arguments.path, resolve_options(device=arguments.device).device)
    with _output.working("Trying"):
        outcomes = _isolation.run(TRIALS, question, arguments.timeout)
    chart = examine(question, outcomes)
    required = {name: chart.obstacles[name] for name in arguments.require}
    if arguments.json:
        _output.print_json(chart.as_json(required))
    else:
        _render.show(chart, required)
    return 1 if any(required.values()) else 0


def examine(question: Question, outcomes: Outcomes) -> Chart:
    chart = Chart(question.source, outcomes)
    for examiner in EXAMINERS:
        examiner.examine(chart)
    return chart


def _requirements(text: str) -> list[str]:
    names = text.lower().split(",")
    if unknown := [name for name in names if name not in _verdict.REQUIREMENTS]:
        known = ", ".join(_verdict.REQUIREMENTS)
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {known}")
    return names
