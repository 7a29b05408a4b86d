"""One tensor of a load, and the allocation of its result."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuio._core import Core
from gpuio.checkpoints import _packed
from gpuio.checkpoints._shard import Shard
from gpuio.checkpoints._strides import StridedLayout
from gpuio.checkpoints._tensor_ref import TORCH_FP4, TensorRef, native_order
from gpuio.device import (
    HOST,
    LEGACY_STREAM,
    Placement,
    SyncPoint,
    cupy_on,
    imported_for,
    vendor_index,
)
from gpuio.formats import TensorLayout


@dataclasses.dataclass(slots=True, eq=False)
class TensorRead:
    """One tensor to read. It has a `destination` in `into`, or else a `placement`."""

    name: str
    shard: Shard
    stored: TensorLayout
    """The whole tensor, as its file's header describes it."""
    in_file: StridedLayout
    """The elements to read, which are fewer if the load has a slice for the tensor."""
    destination: TensorRef | None = None
    placement: Placement | None = None
    """Where to allocate the destination."""
    result: Any = None
    """The array that the application gets."""


class ResultAllocator(NamedTuple):
    """Allocates results on any thread. They belong to the stream that was current at the call."""

    placement: Placement
    stream: Any
    """The framework's object for that stream, or None for the default stream."""
    sync_points: list[SyncPoint]
    """A framework reuses memory that this stream may still be using, so a read waits for these."""

    @classmethod
    def for_caller(cls, placement: Placement) -> "ResultAllocator":
        """Note the current stream. This must run on the caller's thread."""
        if placement.device == HOST:
            return cls(placement, None, [])
        stream, handle, gpu = None, 0, placement.device
        if placement.framework != "torch":
            if cupy := imported_for("cupy", gpu):
                handle = (stream := cupy.cuda.get_current_stream(vendor_index(gpu))).ptr
        elif (torch := imported_for("torch", gpu)) and torch.cuda.is_initialized():
            handle = (stream := torch.cuda.current_stream(vendor_index(gpu))).cuda_stream
        return cls(placement, stream if handle else None, [(gpu, handle or LEGACY_STREAM, False)])

    def allocate(self, core: Core, reads: list[TensorRead]) -> None:
        """Give each read its result and its destination."""
        with self._on_callers_stream():
            for read in reads:
                assert read.placement
                dtype = native_order(read.stored.dtype)
                read.result = read.placement.empty(core.gpus.pool, read.in_file.shape, dtype)
                read.destination = TensorRef.of(read.result, writable=True)._replace(dtype=dtype)

    @contextlib.contextmanager
    def _on_callers_stream(self) -> Iterator[None]:
        if self.stream is None:
            yield
        elif self.placement.framework == "torch":
            cuda = sys.modules["torch"].cuda
            with cuda.device(vendor_index(self.placement.device)), cuda.stream(self.stream):
                yield
        else:
            with cupy_on(self.placement.device), self.stream:
                yield


def needs_finish(read: TensorRead) -> bool:
    """Return whether `finish` would do anything."""
    return read.placement is not None and (
        read.placement.framework == "jax" or _comes_as_bytes(read)
    )


def finish(read: TensorRead) -> None:
    """Turn a filled array into its result: convert it for JAX, or note that it is packed."""
    if read.placement:
        read.result = read.placement.finish(read.result, native_order(read.stored.dtype))
        if read.stored.packed == "F4" and read.placement.framework == "torch":
            read.result = read.result.view(
                getattr(sys.modules["torch"], TORCH_FP4, read.result.dtype)
            )
        if _comes_as_bytes(read):
            read.result = _packed.mark(read.result, read.stored)


def _comes_as_bytes(read: TensorRead) -> bool:
    """Return whether the result's dtype and shape may not say what the file had."""
    assert read.placement
    dtype = read.stored.dtype
    is_cupys_fp8 = (
        read.placement.framework == "cupy" and read.placement.storage_dtype(dtype) != dtype
    )
    return bool(read.stored.packed) or is_cupys_fp8
