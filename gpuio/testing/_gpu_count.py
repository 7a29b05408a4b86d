"""Asks the driver how many GPUs there are."""

import ctypes
import functools


def why_too_few(count: int = 1) -> str | None:
    found, why = _count()
    wanted = "a GPU" if count == 1 else f"{count} GPUs"
    return None if found >= count else f"needs {wanted}: {why}"


@functools.cache
def _count() -> tuple[int, str]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0, "there is no NVIDIA driver (libcuda.so.1)"
    count, name = ctypes.c_int(), ctypes.c_char_p()
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        driver.cuGetErrorName(status, ctypes.byref(name))
        return 0, f"the NVIDIA driver reports {name.value.decode() if name.value else status}"
    return count.value, f"this machine has {count.value}"
