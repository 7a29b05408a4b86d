"""An inspection: what a load would find in a model, by its headers alone."""

import functools
import sys
from typing import Any, NamedTuple

import numpy as np

from gpuio._runtime.gil import paced
from gpuio.checkpoints._catalog import Catalog, read_catalog
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._file_list import Model
from gpuio.checkpoints._files import CheckpointFiles
from gpuio.checkpoints._tensor_ref import native_order
from gpuio.formats import (
    TensorLayout,
    items_at,
    safetensors,
    state,
)
from gpuio.transports import Transport


class _TensorFields(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int


class TensorInfo(_TensorFields):
    """One tensor of a file, as `Context.inspect` describes it. As a tuple it has the first three.

    Attributes:
        shape: Its shape. For packed elements, such as fp4, the last axis counts bytes.
        dtype: Its NumPy dtype, in the host's byte order. For packed elements that is uint8.
        nbytes: Its size once it is loaded.
        packed: For elements that are described as bytes, the file's name for their type, such as
            "F4", "Q4_K", or one that gpuio cannot load. Otherwise None.
        packed_shape: The shape in those elements, or None.
    """

    packed: str | None = None
    packed_shape: tuple[int, ...] | None = None


class Contents(NamedTuple):
    """The result of `Context.inspect`: what a load would find, by the headers alone.

    Attributes:
        tensors: Each tensor, by its name in the file. That of a .npy file's array is "arr_0".
        metadata: What the files say of themselves, without the keys that gpuio keeps for itself.
            The values are text, but those of GGUF may also be numbers and lists.

    Example:
        ```python
        contents = await ctx.inspect("model.safetensors")
        assert contents.tensors["weight"].shape == (4, 8)
        ```
    """

    tensors: dict[str, TensorInfo]
    metadata: dict[str, Any]


async def run_inspect(op: CompositeOp, transport: Transport, source: Model) -> Contents:
    """The coroutine of an inspection."""
    with op.running():
        async with CheckpointFiles(op, transport) as files:
            catalog = await read_catalog(op, files, source, None)
        # Even a few values of the metadata can take long to decode.
        return await op.conclude(functools.partial(_contents_of, catalog), sys.maxsize)


def _contents_of(catalog: Catalog) -> Contents:
    tensors = catalog.tensors
    infos = [_info_of(kind) for kind in paced(tensors.kinds)]
    metadata = paced(catalog.metadata.items())
    return Contents(
        dict(paced(zip(tensors.names, items_at(infos, tensors.kind_numbers), strict=True))),
        {key: text for key, text in metadata if key not in state.RESERVED_KEYS},
    )


def _info_of(stored: TensorLayout) -> TensorInfo:
    info = TensorInfo(stored.shape, native_order(stored.dtype), stored.nbytes)
    if packed := stored.packed or stored.unknown_dtype:
        info.packed, info.packed_shape = packed, stored.packed_shape
        if stored.packed_shape is None and (bits := safetensors.PACKED_BITS.get(packed)):
            info.packed_shape = (*stored.shape[:-1], stored.shape[-1] * 8 // bits)
    return info
