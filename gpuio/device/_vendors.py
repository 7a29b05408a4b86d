"""Whose GPU a number stands for.

GPUs have one numbering, NVIDIA's from 0 and AMD's from `AMD`, so a vendor is the number of its
first GPU.
"""

import os

from gpuio.device import _gpu

NVIDIA, AMD = 0, _gpu.FIRST_AMD
AMD_DEVICE_FILES = ("/dev/kfd", "/dev/dxg")  # the second is WSL's

amd_is_expected = False
"""Until it is, nothing looks for HIP. Hot paths test this before they make any call."""


def expect_amd() -> None:
    global amd_is_expected
    amd_is_expected = True
    _gpu.expect_hip()


def hip_is_loaded() -> bool:
    """Until it is, every GPU, stream and framework is NVIDIA's."""
    return amd_is_expected and _gpu.has_hip()


def vendor_of(gpu: int) -> int:
    return AMD if gpu >= AMD else NVIDIA


def index_of(gpu: int) -> int:
    """Among its vendor's."""
    return gpu - vendor_of(gpu)


def name_of(device: int) -> str:
    return "cpu" if device < 0 else f"{'rocm' if device >= AMD else 'cuda'}:{index_of(device)}"


def has_kernels(gpu: int) -> bool:
    """gpuio's are PTX."""
    return gpu < AMD


if any(map(os.path.exists, AMD_DEVICE_FILES)):
    expect_amd()
