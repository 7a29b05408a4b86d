"""The arguments of a kernel view, checked against its array."""

from typing import Any, NamedTuple

from gpuio._base.errors import UnavailableError
from gpuio._base.options import parse_size
from gpuio.arrays._array_file import ArrayFile
from gpuio.arrays.kernels._frames import MAX_ARRAY_BYTES
from gpuio.device import HOST, format_device, has_kernels

MAX_VIEW_TIMEOUT_S = 86_400.0


class ViewArgs(NamedTuple):
    """The arguments of `Array.kernel_view`, and the array's GPU."""

    gpu: int
    cache_bytes: int | None
    timeout_s: float

    @classmethod
    def checked(
        cls, file: ArrayFile, device: int, cache_bytes: Any, timeout: float | None
    ) -> "ViewArgs":
        """Check what the application gave, and that a kernel can index this array."""
        layout, name = file.snapshot.layout, file.source.text
        if device == HOST:
            raise UnavailableError(f"{name}: a kernel view needs an array whose device is a GPU")
        if not has_kernels(device):
            raise UnavailableError(
                f"{name}: a kernel view needs an NVIDIA GPU, and the array is on "
                f"{format_device(device)}: fetch the rows, and give those to the kernel"
            )
        is_transposed = layout.fortran_order and sum(length > 1 for length in layout.shape) > 1
        if is_transposed or not layout.dtype.isnative:
            raise ValueError(
                f"{name} is {'in Fortran order' if is_transposed else 'big-endian'}, and a kernel "
                f"sees bytes as they are stored. For those, open it with offset={layout.offset}"
            )
        if layout.nbytes > MAX_ARRAY_BYTES:
            raise ValueError(f"{name}: a kernel view covers less than 4 PiB")
        if timeout is None:
            timeout = min(file.core.options.stall_timeout, MAX_VIEW_TIMEOUT_S)
        if not 0 < timeout <= MAX_VIEW_TIMEOUT_S:
            raise ValueError(f"timeout must be above 0 and at most a day, not {timeout} s")
        return cls(device, None if cache_bytes is None else parse_size(cache_bytes), timeout)
