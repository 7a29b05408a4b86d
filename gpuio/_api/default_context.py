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

    This is [`ctx.array`][gpuio.Context.array] on one blocking context that the whole process
    shares. The first call makes that context, with [the options][context-options] in the variables
    `GPUIO_<NAME>`, such as `GPUIO_CACHE_BYTES`. Only a header is read. Ctrl-C cancels the opening.

    | The source holds | Give | Notes |
    |---|---|---|
    | Raw bytes | `shape`, `dtype`, `offset` | With an `offset`, any file is raw |
    | A .npy file | Nothing | Of any version, order and endianness |
    | safetensors, GGUF or `torch.save` | `name` | A .pt file of one bare tensor needs no name |
    | zarr, HDF5 or NetCDF-4 | `name` | These can only be read |

    A .npy file is recognised by its suffix, or with no arguments by its first bytes. With a `name`,
    a file may have any suffix. bfloat16 and float8 are those of `ml_dtypes`. Packed tensors of 4 or
    6 bits come as uint8, and so does float8 in CuPy.

    The first array that needs a framework or `ml_dtypes` imports it. That can hold the GIL for a
    second, so a program with deadlines should import them first.

    Args:
        source: A path or a URI. A list of them is one read-only array of [shards][array-shards],
            joined along the first axis. The other arguments then apply to each.
        shape: The shape of raw bytes, or of a new array. The default is all the rest, flat.
        dtype: The dtype of raw bytes, or of a new array. The default is uint8.
        offset: Where raw bytes begin. If this is given, any file is taken as raw.
        name: The tensor or data set to open, in a source that has several.
        mode: "r" reads, and "r+" allows writes too. "w+" first replaces the source with a raw or
            .npy array of zeros, which in a file is a hole. A region is built beside the old one,
            so there must be room for both.
        framework: Whose arrays the results are. The default is CuPy on a GPU and NumPy on the host.
            Without CuPy, JAX's results are on the host.
        device: Where the results are: "cuda:N", "rocm:N" or "cpu". The default is `GPUIO_DEVICE`,
            or else the current GPU, or else the host.
        check_changes: Whether every fetch and store [checks][array-changes] if another writer has
            changed the source.
        priority, timeout, deadline, user_data: As for [any request][request-keywords]. They apply
            only to the opening.
        wait: This changes nothing, because the call always waits for the opening.
        store: The settings for a source's bucket, as in the option `stores` of `Context`. Arrays
            with equal settings share a context, which lasts as long as the process.

    Returns:
        An open [`Array`][gpuio.Array] whose calls block. Close it, or use it in a `with` block.

    Raises:
        FormatError: The header is wrong or holds objects, or the shape is larger than the file. Or
            the file has another well-known format, such as .npz or Parquet, and neither `dtype`
            nor `offset` was given. With only a `shape`, just the suffix is looked at.
        KeyError: The file has no tensor of that name.
        OSError: The source cannot be opened. For the other errors, see `Context.read`.

    Example:
        ```python
        with gpuio.open("table.npy", (1_000_000, 64), np.float32, mode="w+") as table:
            table[[5, 999_999], :8] = np.arange(8)

        with gpuio.open("table.npy") as table:
            assert table[[999_999, 12]].sum(axis=1).tolist() == [28, 0]
        ```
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
