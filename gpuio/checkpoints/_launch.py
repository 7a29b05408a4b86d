"""The entry points. Each checks its arguments on the caller's thread, and launches one operation.

`Context.load`, `inspect` and `save` document the arguments. `options` holds the keywords that every
request takes, as `Operation` names them. The caller defers signals.
"""

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

from gpuio._base.errors import ARGUMENT_ERRORS, with_source_name
from gpuio._base.source import SourceLike
from gpuio._core import Core, Outcome, Progress
from gpuio._runtime.gil import taking_turns
from gpuio.checkpoints._catalog import run_inspect
from gpuio.checkpoints._checkpoint_layout import CheckpointLayout
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._file_list import resolve_model
from gpuio.checkpoints._load import run_load
from gpuio.checkpoints._load_args import LoadArgs
from gpuio.checkpoints._requests import LoadOp, SaveOp
from gpuio.checkpoints._save import run_save


def launch_load(
    core: Core,
    source: SourceLike | Iterable[SourceLike],
    *,
    names: Iterable[str] | None,
    slices: Any,
    into: Any,
    strict: bool,
    cast: bool,
    variant: str | None,
    subfolder: str | os.PathLike[str] | None,
    framework: str | None,
    device: object,
    progress: Progress,
    options: Mapping[str, Any],
) -> Outcome:
    """Launch a load, whose request is a `Loading`."""
    parsed, transport = resolve_model(core, source, variant, subfolder)
    op = LoadOp(core, parsed.text, progress, options)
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
    overwrite: bool,
    progress: Progress,
    options: Mapping[str, Any],
) -> Outcome:
    """Launch a save, whose request is a `Saving`."""
    parsed, transport = core.resolve(target)
    op = SaveOp(core, parsed.text, progress, options)
    op.raise_earlier_failure()
    try:
        # A blocking context's loop is on another thread, and runs whenever this one lets it.
        with taking_turns() if core.is_blocking else contextlib.nullcontext():
            layout = CheckpointLayout.of(parsed.path, state, metadata)
        op.follow_streams(layout.streams)
    except ARGUMENT_ERRORS as error:
        raise with_source_name(parsed.text, error) from None
    for gpu in transport.backing_gpus(parsed):  # Kernels may still be using an exposed array.
        op.follow_gpu(gpu)
    return core.launch(op, run_save, transport, parsed, layout, overwrite)
