"""The trials: what only real calls and transfers can tell.

Any of it may hang or crash, so each trial yields its facts as it learns them.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpuio.cli.doctor import _drives, _gds, _libfabric, _network, _nvidia, _rocm, _transfers
from gpuio.cli.doctor._findings import Facts


class Question(NamedTuple):
    source: str
    device: str | None


TRIALS: dict[str, Callable[[Question], Iterator[Facts]]] = {
    "gpus": lambda question: _nvidia.attempt(question.device),
    "rocm": lambda question: _rocm.attempt(question.device),
    "storage": lambda question: _transfers.attempt(question.source, question.device),
    "drives": lambda _: _drives.attempt(),
    "kvikio": lambda _: _gds.attempt(),
    "network": lambda _: _network.attempt(),
    "libfabric": lambda _: _libfabric.attempt(),
}
ASKED = ("gpus", "rocm", "storage")
"""The trials that read the question, so that a ValueError in one is the user's mistake."""
