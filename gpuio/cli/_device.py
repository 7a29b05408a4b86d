"""Chooses the memory that a command reads into: a GPU's, or the host's."""

from gpuio._base.errors import UnavailableError
from gpuio._base.options import resolve_options
from gpuio.device import HOST, expects_amd, resolve_gpu


def choose_device(given: str | None) -> tuple[int, str | None]:
    """Return the device that --device or GPUIO_DEVICE names, or else the first GPU.

    The second result is None, unless the host was chosen for lack of a GPU. Then it says why.
    """
    name = resolve_options(device=given).device
    if name == "cpu":
        return HOST, None
    if name:
        return resolve_gpu(name), None
    reasons = []
    # A command imports no framework that would have loaded HIP, so "rocm" is tried explicitly.
    for kind in ("cuda", "rocm") if expects_amd() else ("cuda",):
        try:
            return resolve_gpu(kind), None
        except UnavailableError as error:
            reasons.append(str(error))
    return HOST, "; ".join(dict.fromkeys(reasons))
