"""A training run's folder has one safetensors file for each *step*, such as `step-100.safetensors`.

A step has checksums, and takes its name atomically. There is no index, so there is nothing that a
crash could leave at odds with the files. Only a run writes checksums, and that is how it knows its
own files. Files with other names are left alone, so a copy named `best.safetensors` stays.

| A file with a step's name | Counts as a step | Is removed when old | A save of that step |
|---|---|---|---|
| Whole, with a sound header and its full length | Yes | Yes | Replaces it |
| Cut short, or with a damaged header | No | Yes | Replaces it |
| Safetensors that no run has written | No | No | Raises `FileExistsError` |
| Anything else | No | No | Replaces it |

While a higher step is whole, a save raises `FileExistsError` whatever has its name.
A file that does not count gets a warning in the log. One that cannot be read is an error, so a
passing fault never resumes an older step. After a kill, the next save removes the surplus steps and
any temporary file. On S3 and Google it also aborts the run's unfinished uploads, if the identity
may list those.

The folder may be a path, or on `nvme://`, `rdma://` or a bucket. The steps of
`mem://localhost/name` are regions such as `name.step-100.safetensors`, which end with the context
that made them.
"""

import enum
import functools
import logging
import operator
import posixpath
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from gpuio._base.errors import FormatError
from gpuio._base.source import Source, file_in, folder_of
from gpuio._core import Core, Operation, OperationGroup, io_ops
from gpuio._runtime.gil import paced, sort_paced
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._files import CheckpointFile, CheckpointFiles
from gpuio.checkpoints._verification import read_verified_header
from gpuio.formats import PREFIX_BYTES, checksums, naming, safetensors
from gpuio.transports import Capability, Transport

MAX_STEP = (1 << 63) - 1
MAX_INFLIGHT_CHECKS = 16
NOT_A_STEP = "it has no checksums, so no run has written it"


class StepState(enum.Enum):
    """What has a step's name."""

    MISSING = enum.auto()
    FOREIGN = enum.auto()
    """A safetensors file that no run has written."""
    UNKNOWN = enum.auto()
    """A folder, or a file that shows neither that it is a step nor that it is anything else."""
    DAMAGED = enum.auto()
    """A step that is cut short, or whose header does not match its checksum."""
    WHOLE = enum.auto()
    """A step with a sound header and all its bytes. Only a load verifies those."""

    @property
    def is_ours(self) -> bool:
        return self in (StepState.DAMAGED, StepState.WHOLE)


def checked_step(step: Any) -> int:
    """Return a step as an int, or raise TypeError or ValueError."""
    if isinstance(step, bool) or not hasattr(step, "__index__"):
        raise TypeError(f"a step is an integer, not {type(step).__name__}")
    if not 0 <= (number := operator.index(step)) <= MAX_STEP:
        raise ValueError(f"a step is at least 0 and less than 2**63, not {number}")
    return number


class RunFolder(NamedTuple):
    """Where a run's steps are."""

    source: Source
    transport: Transport
    prefix: str
    """Each step's name starts with this."""

    @classmethod
    def of(cls, core: Core, given: Source) -> "RunFolder":
        """Regions have no folders, so there the run's name becomes a part of each step's."""
        folder, transport = core.resolve(given)
        name = posixpath.basename(folder.path)
        if name and transport.fixed_size and Capability.FOLDERS not in transport.capabilities:
            return cls(folder_of(folder), transport, f"{name}.step-")
        return cls(folder, transport, "step-")

    def file_of(self, step: int) -> Source:
        return file_in(self.source, f"{self.prefix}{step}.safetensors")

    def step_of(self, name: str) -> int | None:
        """Return the step that has this name, if one may have it."""
        found = re.fullmatch(rf"{re.escape(self.prefix)}(0|[1-9][0-9]{{0,18}})\.safetensors", name)
        return int(found[1]) if found and int(found[1]) <= MAX_STEP else None


class StepSearch:
    """Looks at a run's folder for one operation."""

    def __init__(self, parent: CompositeOp, files: CheckpointFiles, folder: RunFolder) -> None:
        self._parent, self._files, self.folder = parent, files, folder

    async def named_steps(self) -> list[int]:
        """Return the steps whose names are taken, highest first. A missing folder has none."""
        source, transport, _ = self.folder
        call = functools.partial(transport.list, source=source)
        try:
            names: list[str] = await self._parent.run_child(
                "list", source, io_ops.metadata_op, transport, source, call
            )
        except FileNotFoundError:
            return []

        def parse() -> list[int]:
            steps = [step for step in map(self.folder.step_of, paced(names)) if step is not None]
            sort_paced(steps)
            return steps[::-1]

        self._parent.free_later(names)
        return await self._parent.compute(self._parent, parse, len(names))

    async def whole_steps(self, steps: Sequence[int], most: int | None = None) -> list[int]:
        """Return the first of these steps that are whole, and warn of the others before them."""
        whole: list[int] = []
        checked, most = 0, len(steps) if most is None else most
        while checked < len(steps) and len(whole) < most:
            count = min(most - len(whole), MAX_INFLIGHT_CHECKS) if self._files.has_permit else 1
            some, children = steps[checked : checked + count], []
            async with OperationGroup(self._parent) as group:
                for step in some:
                    source = self.folder.file_of(step).text
                    children.append(group.start("read", (), self._is_whole, step, source=source))
            whole += (step for step, child in zip(some, children, strict=True) if child.result)
            checked += count
        return whole

    async def latest(self) -> int | None:
        """Return the highest whole step, even while another process saves and removes steps."""
        steps = await self.named_steps()
        while True:
            found = await self.whole_steps(steps, 1)
            if not steps or found == steps[:1]:
                return found[0] if found else None
            # A step that was listed may have been removed since, in favour of a new one.
            if (listed := await self.named_steps()) == steps:
                return found[0] if found else None
            steps = listed

    async def state_of(self, op: Operation, step: int) -> StepState:
        """Examine a step in a child of `op`, which is the parent or one of its children."""
        source = self.folder.file_of(step).text
        async with OperationGroup(op) as group:
            child = group.start("read", (), self._examine, step, source=source)
        return cast(tuple[StepState, str], child.result)[0]

    async def _examine(self, op: Operation, step: int) -> tuple[StepState, str]:
        """As the child `op`, return a step's state, and why it is not whole.

        A failure of IO is raised, because to skip the step would silently resume an older one.
        """
        try:
            opened = await self._files.open(op, self.folder.file_of(step))
        except FileNotFoundError:
            return StepState.MISSING, ""
        except IsADirectoryError:
            return StepState.UNKNOWN, "it is a folder"
        try:
            found = await self._examine_file(op, opened)
        except FileNotFoundError:  # An object does not outlive its name.
            found = StepState.MISSING, ""
        await self._files.close(op, opened)
        return found

    async def _examine_file(self, op: Operation, opened: CheckpointFile) -> tuple[StepState, str]:
        size = opened.stat.size
        (prefix,) = map(bytes, await opened.read(op, [(0, min(size, PREFIX_BYTES))]))
        if not checksums.are_in(prefix):
            is_foreign = safetensors.matches(prefix) and 8 + safetensors.json_bytes(prefix) <= size
            return StepState.FOREIGN if is_foreign else StepState.UNKNOWN, NOT_A_STEP
        with naming(opened.source.text):
            checksums.check_version(prefix)
        try:
            _, sections = await read_verified_header(op, self._parent, opened, prefix)
        except FormatError as error:
            return StepState.DAMAGED, str(error)
        if (needed := sections.ends.item(-1)) > size:
            return StepState.DAMAGED, f"it has only {size} of its {needed} bytes"
        return StepState.WHOLE, ""

    async def _is_whole(self, op: Operation, step: int) -> bool:
        state, why = await self._examine(op, step)
        if why:
            op.core.log.add(logging.WARNING, "%r does not count as a step: %s", op.source, why)
        return state is StepState.WHOLE
