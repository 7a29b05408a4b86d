"""The core of a context: operations, their states, and the scheduling of their transfers.

docs/architecture.md leads through one read. The core knows no concrete transport or scheme. It may
import the transport protocol, `device`, `_runtime` and `_base`.

The names below are all that a feature may use, and `interface` explains how it uses them. Only
`_api` and the tools import the core's modules directly.

- A request: `request.py`, `blocking_future.py`, `part_futures.py` and `unretrieved.py` are the
  futures. `operation.py`, `operation_info.py`, `states.py` and `protection.py` are their inside.
- Running it: `dispatcher.py` steps operations, `fair_queue.py` orders their transfers, and
  `reactor.py`, `timers.py`, `stalls.py` and `shutdown.py` deal with the loop, time and the end.
- Its coroutine: `io_ops.py` for one source; `list_ops.py`, `source_list.py` and `file_sets.py` for
  a list of them; and `permuted_rows.py`, `syncs.py`, `crc32.py` and `task_group.py` for its steps.
- What stays open: `resource.py`, `closable.py`, `open_file.py`, `inflight.py` and `open_limit.py`.
- `observe/` has the statistics, logs and traces, and `csrc/` the records that C keeps.
"""

from gpuio._core import io_ops, protection, syncs
from gpuio._core.blocking_future import BlockingFuture
from gpuio._core.closable import Closable
from gpuio._core.crc32 import Checksums, terms_of
from gpuio._core.inflight import InflightSet
from gpuio._core.interface import ContextRef, Core, CoroutineFunction, Outcome
from gpuio._core.observe.progress import Progress, ProgressReporter, check_progress
from gpuio._core.observe.stats import Stats
from gpuio._core.open_file import OpenFile
from gpuio._core.open_limit import OpenKind, OpenSemaphore, max_open_files
from gpuio._core.operation import PAUSE, Operation, Protection
from gpuio._core.operation_info import ANY_NAME, OperationInfo
from gpuio._core.part_futures import PartFuture, PartTable
from gpuio._core.request import Request, request_classes_for
from gpuio._core.resource import Resource, close_file
from gpuio._core.states import WaitingFor
from gpuio._core.task_group import OperationGroup, join_all
from gpuio._core.unretrieved import UnretrievedErrors, mark_retrieved

__all__ = [
    "ANY_NAME",
    "PAUSE",
    "BlockingFuture",
    "Checksums",
    "Closable",
    "ContextRef",
    "Core",
    "CoroutineFunction",
    "InflightSet",
    "OpenFile",
    "OpenKind",
    "OpenSemaphore",
    "Operation",
    "OperationGroup",
    "OperationInfo",
    "Outcome",
    "PartFuture",
    "PartTable",
    "Progress",
    "ProgressReporter",
    "Protection",
    "Request",
    "Resource",
    "Stats",
    "UnretrievedErrors",
    "WaitingFor",
    "check_progress",
    "close_file",
    "io_ops",
    "join_all",
    "mark_retrieved",
    "max_open_files",
    "protection",
    "request_classes_for",
    "syncs",
    "terms_of",
]
