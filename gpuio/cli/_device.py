"""Chooses the memory that a command reads into: a GPU's, or the host's."""

from gpuio._base.errors import UnavailableError
from gpuio._base.options import resolve_options
from gpuio.device import HOST, _vendors, gpu_named


def choose_device(given: str | None) -> tuple[int, str | None]:
    """Return the device that --device or GPUIO_DEVICE names, or else the first GPU.

    The second result is None, unless the host was chosen for lack of a GPU. Then it says why.
    """
    name = resolve_options(device=given).device
    if name == "cpu":
        return HOST, None
    if name:
        return gpu_named(name), None
    reasons = []
    # A command imports no framework that would have loaded HIP, so "rocm" is tried explicitly.
    for kind in ("cuda", "rocm") if _vendors.amd_is_expected else ("cuda",):
        try:
            return gpu_named(kind), None
        except UnavailableError as error:
            reasons.append(str(error))
    return HOST, "; ".join(dict.fromkeys(reasons))
