"""One tensor of a load, and the making of its result."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuio._core import Core
from gpuio.checkpoints import _packed
from gpuio.checkpoints._arrays import TORCH_FP4, Placed, native
from gpuio.checkpoints._shard import Shard
from gpuio.checkpoints._strides import Grid
from gpuio.device import HOST
from gpuio.device._arrays import cupy_on
from gpuio.device._framework_vendor import imported_for
from gpuio.device._placement import Placement
from gpuio.device._streams import LEGACY_STREAM, SyncPoint
from gpuio.device._vendors import index_of
from gpuio.formats import TensorLayout


@dataclasses.dataclass(slots=True, eq=False)
class Item:
    """One tensor to read."""

    name: str
    shard: Shard
    tensor: TensorLayout
    source: Grid
    out: Placed | None = None
    home: Placement | None = None
    """Where to allocate it, if it has no `out` yet."""
    result: Any = None


class Allocator(NamedTuple):
    """Makes results on any thread, as if on the caller's: they belong to its current stream."""

    home: Placement
    stream: Any
    sync_points: list[SyncPoint]
    """The work that may still be using memory which it hands out."""

    @classmethod
    def here(cls, home: Placement) -> "Allocator":
        if home.device == HOST:
            return cls(home, None, [])
        stream, handle, gpu = None, 0, home.device
        if home.framework != "torch":
            if cupy := imported_for("cupy", gpu):
                handle = (stream := cupy.cuda.get_current_stream(index_of(gpu))).ptr
        elif (torch := imported_for("torch", gpu)) and torch.cuda.is_initialized():
            handle = (stream := torch.cuda.current_stream(index_of(gpu))).cuda_stream
        return cls(home, stream if handle else None, [(gpu, handle or LEGACY_STREAM, False)])

    def provide(self, core: Core, items: list[Item]) -> None:
        with self._on_its_stream():
            for item in items:
                assert item.home
                dtype = native(item.tensor.dtype)
                item.result = item.home.empty(core.gpus.pool, item.source.shape, dtype)
                item.out = Placed.of(item.result, True)._replace(dtype=dtype)

    @contextlib.contextmanager
    def _on_its_stream(self) -> Iterator[None]:
        if self.stream is None:
            yield
        elif self.home.framework == "torch":
            cuda = sys.modules["torch"].cuda
            with cuda.device(index_of(self.home.device)), cuda.stream(self.stream):
                yield
        else:
            with cupy_on(self.home.device), self.stream:
                yield


def needs_finish(item: Item) -> bool:
    return item.home is not None and (item.home.framework == "jax" or _comes_as_bytes(item))


def finish(item: Item) -> None:
    """Make a result of an array that has been filled."""
    if item.home:
        item.result = item.home.finish(item.result, native(item.tensor.dtype))
        if item.tensor.packed == "F4" and item.home.framework == "torch":
            item.result = item.result.view(
                getattr(sys.modules["torch"], TORCH_FP4, item.result.dtype)
            )
        if _comes_as_bytes(item):
            item.result = _packed.mark(item.result, item.tensor)


def _comes_as_bytes(item: Item) -> bool:
    """Whether the result's dtype and shape may not say what the file had."""
    assert item.home
    dtype = item.tensor.dtype
    is_cupys_fp8 = item.home.framework == "cupy" and item.home.fillable(dtype) != dtype
    return bool(item.tensor.packed) or is_cupys_fp8
