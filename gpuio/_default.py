"""`gpuio.open`, and the blocking context that it uses."""

import os
import threading
from typing import Any, Literal, Unpack

import gpuio
from gpuio._context import Context, Framework
from gpuio._interrupts import HeldBack
from gpuio._operation import RequestOptions
from gpuio._source import SourceLike

_making = threading.Lock()
_context: Context | None = None


def open(
    source: SourceLike,
    shape: Any = None,
    dtype: Any = None,
    offset: int | None = None,
    *,
    name: str | None = None,
    mode: Literal["r", "r+", "w+"] = "r",
    framework: Framework | Literal["jax"] | None = None,
    device: object = None,
    check_changes: bool = True,
    **options: Unpack[RequestOptions],
) -> "gpuio.Array":
    """As `Context.array`, on one blocking context for the process, which `GPUIO_<NAME>` sets up."""
    global _context
    with HeldBack(), _making:
        context = _context = _context or Context(blocking=True)
    return context.array(
        source,
        shape,
        dtype,
        offset,
        name=name,
        mode=mode,
        framework=framework,
        device=device,
        check_changes=check_changes,
        **options,
    )


def _in_child() -> None:
    global _making
    _making = threading.Lock()


os.register_at_fork(after_in_child=_in_child)
