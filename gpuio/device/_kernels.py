"""gpuio's own GPU kernels. Each is a .cu file in this folder, and is shipped compiled to PTX."""

from pathlib import Path

from gpuio.device._vendors import AMD


def has_kernels(gpu: int) -> bool:
    """Return whether gpuio's kernels run on this GPU. Only NVIDIA's GPUs can run PTX."""
    return gpu < AMD


def read_ptx(name: str) -> bytes:
    """Return the PTX of a kernel, such as "cache_kernel"."""
    return Path(__file__).with_name(f"{name}.ptx").read_bytes()
