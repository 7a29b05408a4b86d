"""Draws the README's chart from what `gpuio bench D --json` prints. It needs matplotlib.

python docs/chart.py docs/chart.json docs/chart.svg
"""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

OURS, PEER, QUIET = "#0969da", "#bc4c00", "#57606a"


class Contender(NamedTuple):
    label: str
    colour: str
    prefix: str
    """Of the names of its figures."""


CONTENDERS = (
    Contender("gpuio", OURS, ""),
    Contender("KvikIO, raw_read on a kept thread", PEER, "KvikIO raw_read on a kept thread: "),
    Contender("KvikIO, read", PEER, "KvikIO read: "),
)


def point_of(report: dict[str, Any], contender: Contender) -> tuple[tuple[float, float], str]:
    """And its label."""
    values = {each["name"]: each["value"] for each in report["rows"]["D"]["figures"]}
    rate, p99_ms = values[f"{contender.prefix}bulk"], values[f"{contender.prefix}p99"]
    return (rate, p99_ms), f"{contender.label}: {p99_ms:.3g} ms, {rate:.0f} GB/s"


def draw(report: dict[str, Any], target: str) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "gpuio", "font.size": 10}
    figure, axes = pyplot.subplots(figsize=(7, 3.4), layout="constrained")
    for contender in CONTENDERS:
        point, text = point_of(report, contender)
        axes.scatter(*point, s=70, color=contender.colour, zorder=2)
        side = "top" if contender.colour == OURS else "bottom"  # to keep near labels apart
        axes.annotate(text, point, (-7, 0), textcoords="offset points", ha="right", va=side)

    machine = report["machine"]
    where = f"{machine['gpu']}, {machine['cores']} cores, KvikIO {machine['kvikio']} tuned, no GDS"
    figure.suptitle("Urgent 64 KiB reads beside a bulk read, from the page cache to the GPU")
    axes.set_title(where, color=QUIET, fontsize=9)
    axes.set(xlabel="Bulk rate, GB/s (more is better)", ylabel="Urgent p99, ms (less is better)")
    axes.set_yscale("log")
    axes.margins(y=0.12)
    axes.set_xlim(0, axes.get_xlim()[1] * 1.05)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(color="#eaeef2")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(target, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
