"""The device layer: everything in gpuio that knows about GPUs, their drivers and their frameworks.

It may import `_runtime` and `_base`. Importing it neither loads nor initialises a driver. Other
packages use only the names below, except that transports may also call the C extension `_gpu`.

Every buffer becomes a `Memory`: an address, a size, the device that owns the bytes, and the GPU
whose streams may be using them. The streams and events that a transfer must follow are its *sync
points*. If their work is not done, the context makes a *fence*, and one thread polls the events of
all its fences. A GPU's number selects a table of driver functions, which is libcuda's own or an
implementation of the same calls with HIP. The latter loads no kernel, so the copy engine makes all
of an AMD GPU's copies.

Every call of a driver is made in the relaxed capture mode. gpuio's own threads stay in that mode,
and the application's get theirs back: see csrc/driver.h, and `RelaxedCapture` for the calls of a
framework. A failed query ends a wait only if the error is fatal to the CUDA context. After any
other error, gpuio waits for the copy's whole stream.

Devices
    _vendors        The numbering of devices: the host, NVIDIA's GPUs and AMD's.
    _gpu_lookup     Counts GPUs, and resolves names such as "cuda:1".
    _frameworks     Imports CuPy and PyTorch, and knows which vendor each was built for.
    _errors         Turns the driver's errors into OSError.
    numa            Reads NUMA nodes from sysfs.
From arrays to addresses
    _buffers        Finds the `Memory` of any buffer. Start here.
    _array_table    Does so for many arrays at once, and numbers their kinds.
    _adapters       Reads each framework's arrays, with the help of `_dlpack` and `_torch`.
    _tensor_state   Finds the bytes that show whether a tensor has changed.
    _extents        Checks that an array lies within its memory.
From addresses to arrays
    _array_spec     Parses a shape, a dtype and a framework.
    _arrays         Wraps memory in a framework's array.
    _placement      Chooses the device and the framework of results.
Memory
    _allocations    Mapped, pinned, managed and GPU memory that frees itself.
    _pool           The memory behind `Context.empty`.
    _slab           One allocation that many small results of a load share.
    _snapshot_pool  The memory for a checkpoint's snapshots.
    _scratch_pool   The memory through which permuted rows are moved.
    _release        Holds a dropped array's memory back until the GPU is done with it.
    _reclaimer      The thread that frees memory.
Streams and copies
    _streams        Finds the GPU work that a transfer must follow.
    _caller_streams Notes the caller's streams, for arrays that are looked at later.
    _resources      What one context holds: staging, pools and fences.
    _capture        Waits for a whole GPU without breaking a graph capture.
    _copies         Simple blocking copies.
    _permute        Copies between permuted rows and scratch memory.
    _crc32          Checksums, which are computed where the bytes are.
    _pattern        A buffer that holds a test pattern.
Compiled code
    _gpu.pyi        Documents the C extension. csrc/module.c lists its source files.
    _kernels        Reads the PTX of the kernels, whose sources are the .cu files.
"""

from gpuio._runtime import fork
from gpuio.device import _gpu, numa
from gpuio.device._adapters import has_adapter, register_adapter
from gpuio.device._allocations import GpuMemory, ManagedMemory, Pages, PinnedPages, aligned_empty
from gpuio.device._array_spec import ArraySpec, numpy_dtype, parse_shape, parse_spec
from gpuio.device._array_table import array_table
from gpuio.device._arrays import array_at, wrap_address
from gpuio.device._buffers import (
    LAYER,
    Memory,
    check_bounds,
    copy_to_host,
    dtype_of,
    exposed_memory_of,
    gpu_indices_of,
    is_contiguous,
    is_gpu_array,
    is_writable,
    mark_modified,
    mark_tensors_modified,
    memories_of,
    memory_of,
    shape_of,
    strided_memory_of,
)
from gpuio.device._caller_streams import CallerStreams
from gpuio.device._capture import side_stream, synchronize_gpu
from gpuio.device._copies import copy_in, copy_out
from gpuio.device._crc32 import Crc32Pieces, crc32_parts, uses_crc32_kernel
from gpuio.device._errors import driver_errors, status_error
from gpuio.device._frameworks import cupy_on, imported_for
from gpuio.device._gpu import (
    FRAME_COST,
    KEY_BITS,
    LINE_BYTES,
    MAX_PIECE_BYTES,
    MAX_TABLE_PIECES,
    SCRATCH_BYTES,
    WAYS,
    LineCache,
    RelaxedCapture,
    Staging,
    can_reach_peer,
    describe_gpu,
    driver_version,
    has_hip,
    is_capturing,
    locate,
    pci_bus_id,
    split_isolated,
)
from gpuio.device._gpu_lookup import count_gpus, default_vendor, resolve_gpu
from gpuio.device._kernels import has_kernels, read_ptx
from gpuio.device._pattern import PatternBuffer
from gpuio.device._permute import (
    PermutedPieces,
    load_permute_kernel,
    needs_whole_rows,
    permute,
    permutes_by_kernel,
    start_permuting,
)
from gpuio.device._placement import Placement
from gpuio.device._pool import MemoryPool
from gpuio.device._reclaimer import flush_reclaimer
from gpuio.device._release import release_after_all_streams
from gpuio.device._resources import DeviceResources, Fence
from gpuio.device._scratch_pool import Scratch, ScratchSize
from gpuio.device._slab import SLAB_ALIGNMENT, Slab
from gpuio.device._snapshot_pool import Segment
from gpuio.device._streams import (
    LEGACY_STREAM,
    SyncPoint,
    current_sync_points,
    named_sync_points,
    wait_for_sync_points,
)
from gpuio.device._vendors import (
    AMD,
    HOST,
    NVIDIA,
    expects_amd,
    format_device,
    vendor_index,
    vendor_of,
)

__all__ = [
    "AMD",
    "FRAME_COST",
    "HOST",
    "KEY_BITS",
    "LAYER",
    "LEGACY_STREAM",
    "LINE_BYTES",
    "MAX_PIECE_BYTES",
    "MAX_TABLE_PIECES",
    "NVIDIA",
    "SCRATCH_BYTES",
    "SLAB_ALIGNMENT",
    "WAYS",
    "ArraySpec",
    "CallerStreams",
    "Crc32Pieces",
    "DeviceResources",
    "Fence",
    "GpuMemory",
    "LineCache",
    "ManagedMemory",
    "Memory",
    "MemoryPool",
    "Pages",
    "PatternBuffer",
    "PermutedPieces",
    "PinnedPages",
    "Placement",
    "RelaxedCapture",
    "Scratch",
    "ScratchSize",
    "Segment",
    "Slab",
    "Staging",
    "SyncPoint",
    "aligned_empty",
    "array_at",
    "array_table",
    "can_reach_peer",
    "check_bounds",
    "copy_in",
    "copy_out",
    "copy_to_host",
    "count_gpus",
    "crc32_parts",
    "cupy_on",
    "current_sync_points",
    "default_vendor",
    "describe_gpu",
    "driver_errors",
    "driver_version",
    "dtype_of",
    "expects_amd",
    "exposed_memory_of",
    "flush_reclaimer",
    "format_device",
    "gpu_indices_of",
    "has_adapter",
    "has_hip",
    "has_kernels",
    "imported_for",
    "is_capturing",
    "is_contiguous",
    "is_gpu_array",
    "is_writable",
    "load_permute_kernel",
    "locate",
    "mark_modified",
    "mark_tensors_modified",
    "memories_of",
    "memory_of",
    "named_sync_points",
    "needs_whole_rows",
    "numa",
    "numpy_dtype",
    "parse_shape",
    "parse_spec",
    "pci_bus_id",
    "permute",
    "permutes_by_kernel",
    "read_ptx",
    "register_adapter",
    "release_after_all_streams",
    "resolve_gpu",
    "shape_of",
    "side_stream",
    "split_isolated",
    "start_permuting",
    "status_error",
    "strided_memory_of",
    "synchronize_gpu",
    "uses_crc32_kernel",
    "vendor_index",
    "vendor_of",
    "wait_for_sync_points",
    "wrap_address",
]

fork.before_fork(_gpu.before_fork)
fork.after_fork(_gpu.after_fork)
