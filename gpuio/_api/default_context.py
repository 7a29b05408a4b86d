"""`gpuio.open`, which opens an array on the process's default context."""

from typing import TYPE_CHECKING, Any, Literal, cast

from gpuio._api.context import Context
from gpuio._api.context_ref import default_reference
from gpuio._base.priority import Priority
from gpuio._base.source import Sources, parse
from gpuio._base.store_settings import SETTINGS_OF_SCHEME, StoreSettings
from gpuio.arrays import Array

if TYPE_CHECKING:
    from gpuio._api.blocking import BlockingArray, BlockingContext
else:
    BlockingArray = Array  # The two differ only for a type checker.


def open(
    source: Sources,
    shape: Any = None,
    dtype: Any = None,
    offset: int | None = None,
    *,
    name: str | None = None,
    mode: Literal["r", "r+", "w+"] = "r",
    framework: Literal["cupy", "numpy", "torch", "jax"] | None = None,
    device: object = None,
    check_changes: bool = True,
    priority: Priority | str = Priority.NORMAL,
    timeout: float | None = None,
    deadline: float | None = None,
    user_data: object = None,
    wait: bool = True,
    store: StoreSettings | None = None,
) -> BlockingArray:
    """Open a source as an array whose bytes are fetched, and cached, as they are indexed.

    This is `Context.array` on one blocking context that the whole process shares. The first call
    makes that context, with the options in the variables `GPUIO_<NAME>`. Ctrl-C cancels the
    opening.

    Args:
        source: The path or URI of raw bytes, or of a .npy, safetensors, .pt or GGUF file.
            Or that of a zarr folder, or of an HDF5 or NetCDF-4 file, which can only be read.
            A list of them is one read-only array, joined along the first axis. The other arguments
            then apply to each.
        shape: The shape of raw bytes, or of a new array. The default is all the rest, flat.
        dtype: The dtype of raw bytes, or of a new array. The default is uint8.
        offset: Where raw bytes begin. If this is given, any file is taken as raw.
        name: The tensor to open, in a file that has several.
        mode: "r" reads, "r+" allows writes too, and "w+" replaces the source with zeros first.
        framework: Whose arrays the results are. The default is CuPy on a GPU and NumPy on the host.
        device: Where the results are: "cuda:N", "rocm:N" or "cpu". The default is `GPUIO_DEVICE`,
            or else the current GPU, or else the host.
        check_changes: Whether every fetch and store checks if another writer has changed the
            source.
        priority, timeout, deadline, user_data: As for `Context.read`. They apply only to the
            opening.
        wait: This changes nothing, because the call always waits for the opening.
        store: The settings for a source's bucket, as in the option `stores` of `Context`. Arrays
            with equal settings share a context, which lasts as long as the process.

    Returns:
        An open `Array` whose calls block. Close it, or use it in a `with` block.

    Raises:
        FormatError: The header is wrong, the shape is larger than the file, or the file has another
            format.
        OSError: The source cannot be opened. For the other errors, see `Context.read`.

    Example:
        with gpuio.open("features.npy") as features:
            rows = features[[7, 99]]
    """
    if store is not None:
        for each in map(parse, source if isinstance(source, list | tuple) else [source]):
            if type(store) is not SETTINGS_OF_SCHEME.get(each.scheme):
                raise TypeError(f"{each.text}: {type(store).__name__} is not for this source")
    context = cast("BlockingContext", default_reference(Context, store).context)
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
        priority=priority,
        timeout=timeout,
        deadline=deadline,
        user_data=user_data,
        wait=wait,
    )
