"""How gpuio numbers devices.

A *device* is HOST or a GPU. The GPUs of both vendors share one numbering: NVIDIA's start at 0, and
AMD's at `AMD`. A *vendor* is represented by the number of its first GPU, so a GPU's number is its
vendor plus its index.
"""

import os

from gpuio.device import _gpu

HOST = -1
"""The device of memory that no GPU owns."""
NVIDIA, AMD = 0, _gpu.FIRST_AMD
AMD_DEVICE_FILES = ("/dev/kfd", "/dev/dxg")  # The second is WSL's.

amd_is_expected = False
"""Until this is set, nothing looks for HIP. Hot paths test it first, to save a call."""


def expect_amd() -> None:
    """From now on, look for HIP and for memory on AMD's GPUs."""
    global amd_is_expected
    amd_is_expected = True
    _gpu.expect_hip()


def expects_amd() -> bool:
    """Return whether this machine shows any sign of an AMD GPU."""
    return amd_is_expected


def hip_is_loaded() -> bool:
    """Return whether HIP is loaded. Until it is, every GPU, stream and framework is NVIDIA's."""
    return amd_is_expected and _gpu.has_hip()


def vendor_of(gpu: int) -> int:
    return AMD if gpu >= AMD else NVIDIA


def vendor_index(gpu: int) -> int:
    """Return a GPU's index among those of its vendor."""
    return gpu - vendor_of(gpu)


def format_device(device: int) -> str:
    """Return a device's name: "cpu", "cuda:N" or "rocm:N"."""
    if device < 0:
        return "cpu"
    return f"{'rocm' if device >= AMD else 'cuda'}:{vendor_index(device)}"


if any(map(os.path.exists, AMD_DEVICE_FILES)):
    expect_amd()
