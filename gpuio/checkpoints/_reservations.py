"""For results of over 1 MiB on a GPU, a load has PyTorch's allocator take blocks of about 256 MiB.

Left alone, the allocator calls the driver for each large tensor, and rounds that up to 2 MiB. It
puts tensors of 1 to 10 MiB in blocks of 20 MiB, of which they may leave a fifth or more unused. But
it splits any block that it has cached. So a load allocates one of the right size, and frees it.

Dropping a tensor gives its memory back to PyTorch at once, but `torch.cuda.empty_cache` can release
only a block whose tensors have all been dropped. A load takes no such blocks if
`PYTORCH_ALLOC_CONF` or one of its older spellings is set, or with a pluggable allocator.
"""

import contextlib
import os
import sys
from typing import Any

from gpuio._runtime.gil import paced
from gpuio.checkpoints._batches import TensorBatch
from gpuio.checkpoints._read_table import ReadKind, ReadTable
from gpuio.checkpoints._slab_plan import OWN_MEMORY, SlabPlan
from gpuio.device import HOST, SLAB_ALIGNMENT, RelaxedCapture
from gpuio.formats import Column

MAX_SMALL_BYTES = 1 << 20
"""PyTorch keeps tensors of up to this size in blocks of their own kind, which they fill well."""
MIN_BLOCK_BYTES, ENOUGH_BLOCK_BYTES = 20 << 20, 256 << 20
"""PyTorch can give a block back to the driver only when all of its tensors have been freed."""
_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


class Reservations:
    """The blocks of one load. Each is for a run of batches, and is reserved before their first."""

    def __init__(self, table: ReadTable, slabs: SlabPlan, batches: list[TensorBatch]) -> None:
        self._block_of: dict[int, int] = {}
        """For the first row of a batch, the number of its block."""
        self._sizes: dict[int, int] = {}
        """The size of each block that has not been reserved."""
        self._placement = next((kind.placement for kind in table.kinds if _is_large(kind)), None)
        # With settings of its own, the allocator may not split a block, or may have no blocks.
        if not self._placement or any(map(os.environ.get, _SETTINGS)):
            return
        sizes = table.by_kind(
            kind.result_bytes if _is_large(kind) and kind.placement == self._placement else 0
            for kind in paced(table.kinds)
        )
        sizes = (sizes + -sizes % SLAB_ALIGNMENT) * (slabs.slab_numbers == OWN_MEMORY)
        number = 0
        for batch in paced(batches):
            number += self._sizes.get(number, 0) >= ENOUGH_BLOCK_BYTES
            self._block_of[batch.rows.item(0)] = number
            self._sizes[number] = self._sizes.get(number, 0) + int(sizes[batch.rows].sum())

    def reserve_for(self, rows: Column) -> None:
        """Call this before allocating a batch's arrays, on the stream that they will belong to."""
        nbytes = self._sizes.pop(self._block_of.get(rows.item(0), -1), 0)
        if not self._placement or nbytes < MIN_BLOCK_BYTES:
            return
        torch, device = sys.modules["torch"], self._placement.torch_device
        # If memory is short, the tensors may still fit one by one. An allocator that has replaced
        # PyTorch's, such as RMM's, raises when it is asked for statistics.
        with contextlib.suppress(RuntimeError):
            if _cached_bytes(torch, device) < nbytes:
                with RelaxedCapture(self._placement.device):
                    torch.empty(nbytes, dtype=torch.uint8, device=device)


def _is_large(kind: ReadKind) -> bool:
    """Return whether a kind's results are PyTorch's, on a GPU, and not small."""
    placement = kind.placement
    is_on_gpu = (
        placement is not None and placement.framework == "torch" and placement.device != HOST
    )
    return is_on_gpu and kind.result_bytes > MAX_SMALL_BYTES


def _cached_bytes(torch: Any, device: str) -> int:
    """Return how much memory the allocator has free for large tensors."""
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    if not stats:  # PyTorch has not used the GPU yet.
        return 0
    reserved, active = (stats[f"{kind}_bytes"]["large_pool"] for kind in ("reserved", "active"))
    return int(reserved["current"] - active["current"])
