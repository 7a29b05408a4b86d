"""Draws the README's chart for figures.py: a small panel of two bars for each job."""

from pathlib import Path

from matplotlib import pyplot

OURS, PEER, TEXT, QUIET = "#0969da", "#afb8c1", "#1f2328", "#57606a"
COLUMNS = 4


def draw(panels: dict[str, list[tuple[str, float]]], target: Path) -> None:
    """Draw the panels. A title's last line is its hint, and a panel's first bar is gpuio's."""
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "gpuio", "font.size": 9}
    rows = -(-len(panels) // COLUMNS)
    figure, grid = pyplot.subplots(rows, COLUMNS, figsize=(9, 1.45 * rows), squeeze=False)
    figure.subplots_adjust(0.015, 0.02, 0.985, 0.97, wspace=0.12, hspace=0.15)
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, (heading, bars) in zip(grid.flat, panels.items(), strict=False):
        title, hint = heading.rsplit("\n", 1)
        axes.set(xlim=(0, max(length for _, length in bars)), ylim=(6.2, 0))
        axes.text(0, 0.7, title, weight="bold", color=TEXT)
        axes.text(0, 1.45, hint, color=QUIET, size=7.5)
        for (label, length), y, colour in zip(bars, (2.6, 4.6), (OURS, PEER), strict=True):
            axes.text(0, y, label, color=TEXT)
            axes.barh(y + 0.6, length, height=0.7, color=colour)
    figure.savefig(target, metadata={"Date": None, "Creator": None}, dpi=120)
