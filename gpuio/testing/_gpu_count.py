"""Finds out whether a test has the GPUs that it needs."""

from gpuio._base.errors import UnavailableError
from gpuio.device import count_gpus, default_vendor


def why_too_few(count: int = 1) -> str | None:
    wanted = "a GPU" if count == 1 else f"{count} GPUs"
    try:
        found = count_gpus(default_vendor())
    except UnavailableError as error:
        return f"needs {wanted}: {error}"
    return None if found >= count else f"needs {wanted}: this machine has {found}"
