"""Thousands of small results on a GPU share allocations, which are called *slabs*.

That happens if a load makes 1,024 or more PyTorch or CuPy tensors of up to 8 MiB. A slab has up to
64 MiB, and holds tensors of one dtype and of similar sizes, each aligned to 512 bytes.

Such a PyTorch tensor is no view, and its storage has only its own bytes. So `torch.save`, pickling,
`deepcopy`, safetensors' `save_file`, `load_state_dict(assign=True)` and autograd treat it as they
do any tensor. It differs in these ways:

- The slab is freed with its last tensor. Until then `torch.cuda.memory_allocated` counts all of it.
- It needs no `record_stream`. PyTorch gets a slab back only once all streams have done the work
  that they had when it was dropped.
- Growing it with `resize_`, or resizing its storage, is a `RuntimeError`. So is passing it to
  another process by `torch.multiprocessing`, for all but the first tensor of a slab. Use a
  `clone()`, or load with `into`.
"""

from typing import NamedTuple

import numpy as np

from gpuio._runtime.gil import paced, share_gil
from gpuio.checkpoints._read_table import ReadKind, ReadTable
from gpuio.device import HOST, SLAB_ALIGNMENT
from gpuio.formats import Column, distinct_rows, dtype_key

MAX_SHARING_TENSOR_BYTES = 8 << 20
MIN_SHARING_TENSORS = 1024
"""With fewer small tensors than this, sharing gains little, so each has memory of its own. PyTorch
can resize only such a tensor, or pass it to another process."""
MAX_SLAB_BYTES = 64 << 20
ALLOCATION_UNIT_BYTES = 2 << 20
"""The driver rounds a large allocation up to this."""
SIZE_CLASS_BITS = 3

OWN_MEMORY = -1


class SlabPlan(NamedTuple):
    slab_numbers: Column
    """For each row of the table, its slab, or `OWN_MEMORY`."""
    offsets: Column
    sizes: list[int]
    """The size of each slab."""


def plan_slabs(table: ReadTable, order: Column) -> SlabPlan:
    """Lay out the small results, whose rows are among `order`, in that order.

    A slab holds tensors of one dtype, and of similar sizes. Applications often replace a model's
    weights and keep its scales, which would otherwise keep every slab alive.
    """
    plan = SlabPlan(np.full_like(table.sizes, OWN_MEMORY), np.zeros_like(table.sizes), [])
    number_of: dict[object, int] = {}
    groups = table.by_kind(
        number_of.setdefault(_group_of(kind), len(number_of) + 1) if _may_share(kind) else 0
        for kind in paced(table.kinds)
    )
    rows = order[groups[order] != 0]
    if rows.size < MIN_SHARING_TENSORS:
        return plan

    _, groups = distinct_rows(groups[rows])
    rows, group_ends = rows[groups.argsort(kind="stable")], np.bincount(groups).cumsum()
    sizes = table.by_kind(kind.result_bytes for kind in paced(table.kinds))[rows]
    ends = (sizes + -sizes % SLAB_ALIGNMENT).cumsum()
    starts, first = np.append(0, ends), 0
    for group_end in group_ends.tolist():
        while first < group_end:
            last = first + _tensors_for_a_slab(ends[first:group_end], starts[first])
            plan.slab_numbers[rows[first:last]] = len(plan.sizes)
            plan.offsets[rows[first:last]] = starts[first:last] - starts[first]
            plan.sizes.append(int(starts[last] - starts[first]))
            first = last
            share_gil()
    return plan


def _may_share(kind: ReadKind) -> bool:
    # JAX copies some results and not others, and those would keep the whole slab alive.
    return (
        kind.placement is not None
        and kind.placement.device != HOST
        and kind.placement.framework != "jax"
        and 0 < kind.result_bytes <= MAX_SHARING_TENSOR_BYTES
    )


def _group_of(kind: ReadKind) -> object:
    size_class = kind.result_bytes.bit_length() // SIZE_CLASS_BITS
    return kind.placement, dtype_key(kind.result_dtype), size_class


def _tensors_for_a_slab(ends: Column, start: int) -> int:
    """Return how many tensors to put in a slab that begins at `start`, given where each ends.

    Of the counts that fill at least half a slab, this is the one that wastes least to rounding.
    """
    fewest, most = ends.searchsorted([start + MAX_SLAB_BYTES // 2, start + MAX_SLAB_BYTES], "right")
    if most == ends.size or most == fewest:
        return max(int(most), 1)
    sizes = ends[fewest:most] - start
    return int(most - (-sizes % ALLOCATION_UNIT_BYTES / sizes)[::-1].argmin())
