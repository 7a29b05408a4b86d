"""How the commands print sizes, routes, progress and JSON."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Mapping

from rich import progress
from rich.console import Console

import gpuio


def format_size(nbytes: int) -> str:
    """Format a size in the unit, decimal or binary, that it was most likely given in."""
    if nbytes < 1000:
        return f"{nbytes} B"
    base, suffix = (1000, "B") if nbytes % 1000 == 0 and nbytes % (1 << 20) else (1024, "iB")
    power = max(power for power in range(1, 5) if power == 1 or nbytes >= base**power)
    return f"{nbytes / base**power:.4g} {'KMGT'[power - 1]}{suffix}"


def printable(text: object) -> str:
    """Escape newlines and control characters, so that a name cannot control the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def console(stderr: bool = False) -> Console:
    """Return a console that uses styles only on a terminal, and never interprets markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_json(report: Mapping[str, object]) -> None:
    print(json.dumps({"gpuio": gpuio.__version__, **report}, indent=2))


@contextlib.contextmanager
def progress_bar(text: str, total_bytes: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show a bar if standard error is a terminal. Yield a function that sets the bytes done."""
    amounts = [progress.DownloadColumn()] if total_bytes else []
    with progress.Progress(
        progress.TextColumn(text, markup=False),
        progress.BarColumn(),
        *amounts,
        console=console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task(text, total=total_bytes)
        yield lambda done: bar.update(task, completed=done)


def format_route(route: gpuio.Route) -> str:
    return route.path if route.engine == route.path else f"{route.path} ({route.engine})"
