"""Allocates the results of a load, and turns them into what the application gets."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpuio.checkpoints import _packed
from gpuio.checkpoints._read_table import ReadKind, ReadTable
from gpuio.checkpoints._slab_plan import OWN_MEMORY, SlabPlan
from gpuio.checkpoints._tensor_ref import TORCH_FP4
from gpuio.device import (
    HOST,
    LEGACY_STREAM,
    MemoryPool,
    Placement,
    Slab,
    SyncPoint,
    cupy_on,
    imported_for,
    vendor_index,
)
from gpuio.formats import Column, runs_of, safetensors


class Targets(NamedTuple):
    """The arrays into which some rows are read, and where the first element of each is."""

    arrays: list[Any]
    addresses: Column
    devices: Column


class ResultAllocator:
    """Allocates results on any thread. They belong to the streams that were current at the call."""

    def __init__(self, gpus: Iterable[int]) -> None:
        """Note the current streams of these GPUs. This must run on the caller's thread."""
        self._streams: dict[Placement, tuple[Any, int]] = {}
        """The framework's object and the handle of each of those that is not a default stream."""
        for gpu in gpus:
            index, torch = vendor_index(gpu), imported_for("torch", gpu)
            if hasattr(cupy := imported_for("cupy", gpu), "cuda"):
                stream = cupy.cuda.get_current_stream(index)
                self._note(Placement("cupy", gpu), stream, stream.ptr)
            if hasattr(torch, "cuda") and torch.cuda.is_initialized():
                stream = torch.cuda.current_stream(index)
                self._note(Placement("torch", gpu), stream, stream.cuda_stream)
        self._slabs: dict[int, Slab] = {}

    def allocate(
        self, pool: MemoryPool, table: ReadTable, slabs: SlabPlan, rows: Column
    ) -> Targets:
        """Make an array for each of these rows. Call this within `on_callers_streams`."""
        targets = Targets([], *np.empty((2, rows.size), np.int64))
        slab_numbers, offsets = slabs.slab_numbers[rows], slabs.offsets[rows]
        for run in runs_of(table.kind_numbers[rows], slab_numbers):
            kind = table.kind_at(rows.item(run.start))
            placement, shape, dtype = kind.placement, kind.in_file.shape, kind.result_dtype
            assert placement
            if (number := slab_numbers.item(run.start)) == OWN_MEMORY:
                made = placement.empty_many(pool, shape, dtype, run.stop - run.start)
                arrays, targets.addresses[run], targets.devices[run] = made
            else:
                if not (slab := self._slabs.get(number)):
                    slab = self._slabs[number] = Slab(placement, pool, slabs.sizes[number])
                arrays = slab.arrays_at(offsets[run].tolist(), shape, dtype)
                targets.addresses[run] = slab.address + offsets[run]
                targets.devices[run] = slab.device
            targets.arrays.extend(arrays)
        return targets

    def sync_points(self, placements: Iterable[Placement]) -> list[SyncPoint]:
        """A framework reuses memory that its stream may still be using, so reads wait for these."""
        points = set()
        for framework, gpu in placements:
            if gpu != HOST:
                allocator = Placement("torch" if framework == "torch" else "cupy", gpu)
                points.add((gpu, self._streams.get(allocator, (None, LEGACY_STREAM))[1], False))
        return list(points)

    def close(self) -> None:
        """Leave each slab to its arrays."""
        self._slabs = {}

    @contextlib.contextmanager
    def on_callers_streams(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for (framework, gpu), (stream, _) in self._streams.items():
                if framework == "torch":
                    cuda = sys.modules["torch"].cuda
                    stack.enter_context(cuda.device(vendor_index(gpu)))
                    stack.enter_context(cuda.stream(stream))
                else:
                    stack.enter_context(cupy_on(gpu))
                    stack.enter_context(stream)
            yield

    def _note(self, placement: Placement, stream: Any, handle: int) -> None:
        if handle:
            self._streams[placement] = stream, handle


def needs_finish(kind: ReadKind) -> bool:
    """Return whether `finish` would do anything."""
    return kind.placement is not None and (
        kind.placement.framework == "jax" or _comes_as_bytes(kind)
    )


def finish(kind: ReadKind, array: Any) -> Any:
    """Turn a filled array into its result: convert it for JAX, or note that it is packed."""
    assert kind.placement
    result = kind.placement.finish(array, kind.result_dtype)
    if kind.stored.packed == "F4" and kind.placement.framework == "torch":
        result = result.view(getattr(sys.modules["torch"], TORCH_FP4, result.dtype))
    return _packed.mark(result, kind.stored) if _comes_as_bytes(kind) else result


def _comes_as_bytes(kind: ReadKind) -> bool:
    """Return whether the result may not show a dtype of safetensors that a save could restore."""
    assert kind.placement
    dtype = kind.stored.dtype
    is_cupys_fp8 = (
        kind.placement.framework == "cupy" and kind.placement.storage_dtype(dtype) != dtype
    )
    return kind.stored.packed in safetensors.PACKED_BITS or is_cupys_fp8
