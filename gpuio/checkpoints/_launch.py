"""The entry points. Each checks its arguments on the caller's thread, and launches one operation.

`Context` and `Checkpoints` document the arguments. `options` holds the keywords that every
request takes, as `Operation` names them. The caller defers signals.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gpuio._base.errors import ARGUMENT_ERRORS, with_source_name
from gpuio._base.source import Source, SourceLike
from gpuio._core import Core, Outcome, Progress
from gpuio._runtime import lazy_import
from gpuio._runtime.gil import taking_turns
from gpuio.checkpoints import _run
from gpuio.checkpoints._checkpoint_layout import CheckpointLayout
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._file_list import Model, resolve_model
from gpuio.checkpoints._inspect import run_inspect
from gpuio.checkpoints._load import run_load
from gpuio.checkpoints._load_args import LoadArgs
from gpuio.checkpoints._requests import LoadOp, SaveOp
from gpuio.checkpoints._run_folder import RunFolder
from gpuio.checkpoints._safetensors_draft import SafetensorsState
from gpuio.checkpoints._save import run_save
from gpuio.transports import Transport


def launch_load(
    core: Core,
    source: Source | SourceLike | Iterable[SourceLike],
    *,
    names: Iterable[str] | None,
    slices: Any,
    into: Any,
    strict: bool,
    cast: bool,
    verify: bool,
    variant: str | None = None,
    subfolder: str | os.PathLike[str] | None = None,
    framework: str | None,
    device: object,
    progress: Progress,
    options: Mapping[str, Any],
    run: tuple[RunFolder, int | None] | None = None,
) -> Outcome:
    """Launch a load, whose request is a `Loading`.

    With `run`, the source is the file of that step, or for the latest, the run's folder.
    """
    parsed: Model
    if isinstance(source, Source):
        parsed, transport = core.resolve(source)
    else:
        parsed, transport = resolve_model(core, source, variant, subfolder)
    op = LoadOp(core, parsed.text, progress, options)
    op.verifies = verify
    try:
        args = LoadArgs(
            names=names,
            slices=slices,
            into=into,
            strict=strict,
            cast=cast,
            framework=framework,
            device=device,
            default_device=core.options.device,
        )
        op.follow_streams(args.destinations.table.streams if args.destinations else ())
    except ARGUMENT_ERRORS as error:
        raise with_source_name(parsed.text, error) from None
    if run:
        return core.launch(op, _run.load_step, transport, parsed, args, *run)
    return core.launch(op, run_load, transport, parsed, args)


def launch_inspect(
    core: Core,
    source: SourceLike | Iterable[SourceLike],
    *,
    variant: str | None,
    subfolder: str | os.PathLike[str] | None,
    options: Mapping[str, Any],
) -> Outcome:
    """Launch the reading of a model's headers, whose result is a `Contents`."""
    parsed, transport = resolve_model(core, source, variant, subfolder)
    op = CompositeOp(core, "inspect", parsed.text, None, options)
    return core.launch(op, run_inspect, transport, parsed)


def launch_save(
    core: Core,
    target: SourceLike,
    state: Any,
    *,
    metadata: Mapping[str, str] | None,
    max_shard_bytes: int | str | None,
    overwrite: bool,
    capture: bool,
    progress: Progress,
    options: Mapping[str, Any],
) -> Outcome:
    """Launch a save, whose request is a `Saving`."""
    parsed, transport = core.resolve(target)
    op = SaveOp(core, parsed.text, progress, options)
    op.captures = capture
    if max_shard_bytes is not None:
        sharded = lazy_import.module("gpuio.checkpoints._sharded_save")
        with _noting_state(op, parsed, transport):
            shards = sharded.ShardedState.of(
                op, parsed, transport, state, metadata, max_shard_bytes
            )
            op.follow_streams(shards.layout.streams)
        return core.launch(op, sharded.run_sharded_save, transport, shards)
    with _noting_state(op, parsed, transport):
        layout = CheckpointLayout.of(parsed.path, state, metadata)
        op.follow_streams(layout.streams)
    return core.launch(op, run_save, transport, parsed, layout, overwrite)


def launch_step_save(
    core: Core,
    folder: RunFolder,
    step: int,
    state: Any,
    *,
    keep: int | None,
    metadata: Mapping[str, str] | None,
    capture: bool,
    progress: Progress,
    options: Mapping[str, Any],
) -> Outcome:
    """Launch the save of a run's step, whose request is a `Saving`."""
    parsed, transport = core.resolve(folder.file_of(step))
    op = SaveOp(core, parsed.text, progress, options)
    op.captures = capture
    with _noting_state(op, parsed, transport):
        if not isinstance(state, Mapping | list | tuple):
            raise TypeError(f"a step's state is a dict or a list, not {type(state).__name__}")
        layout = CheckpointLayout(SafetensorsState(state, metadata or {}).as_one_file(True))
        op.follow_streams(layout.streams)
    return core.launch(op, _run.save_step, transport, parsed, layout, folder, step, keep)


def launch_latest(core: Core, folder: RunFolder, options: Mapping[str, Any]) -> Outcome:
    op = CompositeOp(core, "inspect", folder.source.text, None, options)
    return core.launch(op, _run.latest_step, folder)


def launch_steps(core: Core, folder: RunFolder, options: Mapping[str, Any]) -> Outcome:
    op = CompositeOp(core, "inspect", folder.source.text, None, options)
    return core.launch(op, _run.list_steps, folder)


def launch_step_removal(
    core: Core, folder: RunFolder, step: int, options: Mapping[str, Any]
) -> Outcome:
    op = CompositeOp(core, "remove", folder.file_of(step).text, None, options)
    return core.launch(op, _run.remove_step, folder, step)


def launch_rollback(
    core: Core, folder: RunFolder, step: int, options: Mapping[str, Any]
) -> Outcome:
    op = CompositeOp(core, "remove", folder.file_of(step).text, None, options)
    return core.launch(op, _run.roll_back, folder, step)


@contextlib.contextmanager
def _noting_state(op: SaveOp, target: Source, transport: Transport) -> Iterator[None]:
    """Enclose the part of a save's call that takes the state apart, and follows its streams."""
    op.raise_earlier_failure()
    try:
        # A blocking context's loop is on another thread, and runs whenever this one lets it.
        with taking_turns() if op.core.is_blocking else contextlib.nullcontext():
            yield
    except ARGUMENT_ERRORS as error:
        raise with_source_name(target.text, error) from None
    for gpu in transport.backing_gpus(target):  # Kernels may still be using an exposed array.
        op.follow_gpu(gpu)
