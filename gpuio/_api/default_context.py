"""`gpuio.open`, and the blocking context that it uses."""

from typing import TYPE_CHECKING, Any, Literal, Unpack

from gpuio._api.context import Context, Framework
from gpuio._api.context_ref import default_reference
from gpuio._base.source import SourceLike
from gpuio._core import RequestOptions

if TYPE_CHECKING:
    from gpuio.arrays import Array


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
) -> "Array":
    """As `Context.array`, on one blocking context for the process, which `GPUIO_<NAME>` sets up."""
    context: Context = default_reference(Context).context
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
